"""Damaged files give a model or a clear error. A child process isolates limits and crashes."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

import fieldwise as fw
from fieldwise.core import memory
from tests.support.exact_factors import sample_factors

TOKENS = b"0 1 2 7 -1 0.5 1e9 1e12 1e400 -1e-400 inf -inf nan # 99999999999999999999 x \xff".split()
NUMBERS = [0, 1, 2, 3, 7, -1, 0.5, 16000, 16007, 1e9, 1e12, 2.0**64, 1e300, np.inf, -np.inf, np.nan]
SPARE_BYTES = 2**30


def mutate_items(rng, items, replacements):
    items = list(items)
    for _ in range(rng.integers(1, 4)):
        # Most of a file's structure is near its start.
        index = int(len(items) * rng.random() ** 2)
        new = [
            replacements[index]
            for index in rng.integers(len(replacements), size=rng.choice([0, 1, 1, 2]))
        ]
        items[index : index + rng.choice([0, 1, 1, 1, 1, 1, 10**6])] = new
    return items


def damage_tokens(rng, path):
    path.write_bytes(b" ".join(mutate_items(rng, path.read_bytes().split(), TOKENS)))


def damage_bytes(rng, path):
    data = np.frombuffer(path.read_bytes(), np.uint8).copy()
    data[rng.choice(np.flatnonzero(data), 2)] = rng.integers(256, size=2)
    path.write_bytes(data[: rng.integers(8 * len(data))].tobytes())


def damage_arrays(rng, path):
    with h5py.File(path, "a") as file:
        names = []
        file.visit(names.append)
        name = rng.choice([name for name in names if isinstance(file[name], h5py.Dataset)])
        file[name] = np.array(mutate_items(rng, file.pop(name)[:], NUMBERS), float)


DAMAGES = [
    ("m.uai", damage_tokens),
    ("m.LG", damage_tokens),
    ("m.uai", damage_bytes),
    ("m.uai.gz", damage_bytes),
    ("m.LG.xz", damage_bytes),
    ("m.h5", damage_arrays),
    ("m.h5", damage_bytes),
    ("m.evid", damage_tokens),
]


def read_damaged_files(directory, seeds):
    """Return the counts of damaged files that were read and that were rejected."""
    n_read = 0
    for seed in seeds:
        rng, (name, damage) = np.random.default_rng(seed), DAMAGES[seed % len(DAMAGES)]
        path = directory / name
        arguments = (directory / "m.uai", path) if name == "m.evid" else (path,)
        arguments[0].unlink(missing_ok=True)
        fw.write_model(fw.FactorGraph(*sample_factors(rng, "hard")), arguments[0])
        (directory / "m.evid").write_text("1 2 0 0 3 0")
        damage(rng, path)
        print(seed, flush=True)
        try:
            model = fw.read_model(*arguments)
        except fw.FieldwiseError as error:
            message = str(error)
        else:
            assert model.energy(model.n_labels - 1) > -np.inf
            n_read += 1
            continue
        assert message.startswith(str(path))
        assert "\n" not in message
    return n_read, len(seeds) - n_read


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced only on Linux")
@pytest.mark.checked
def test_read_model_returns_model_or_clear_error_for_damaged_files(tmp_path):
    paths = [str(Path(__file__).parents[3]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    child = subprocess.run(
        [sys.executable, "-P", __file__, tmp_path, "800"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert child.returncode == 0, child.stdout[-20:] + child.stderr
    assert min(map(int, child.stdout.split()[-2:])) > 40


if __name__ == "__main__":
    import resource

    warnings.simplefilter("error")
    # Kernels are compiled before the memory limit is set.
    read_damaged_files(Path(sys.argv[1]), range(len(DAMAGES)))
    limit = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    memory.get_available_memory = lambda: SPARE_BYTES // 2
    print(*read_damaged_files(Path(sys.argv[1]), range(int(sys.argv[2]))))
