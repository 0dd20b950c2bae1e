"""Directories of photos, timed as whole processes on two cores."""

import itertools
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import fieldwise as fw
from benchmarks.dense.cases import Case, build_parameters, create_mosaic
from benchmarks.measure import measure_best_times
from benchmarks.tables import benchmark, print_header, print_row
from fieldwise.pipeline.records import FileState, OutputRecord, get_record_path

N_PHOTOS = 200
N_FINISHED = 10_000
# The most common shapes in PASCAL VOC.
SHAPES = [(375, 500), (333, 500), (375, 500), (500, 375), (375, 500), (334, 500), (500, 333)]
DROP_IN = "fieldwise.compat.pydensecrf"
POOL_SCRIPT = Path(__file__).parents[1] / "baselines" / "pydensecrf_pool.py"


def write_photos(root, count):
    """Write JPEG crops of a mosaic of real photos, and float32 logits with 21 labels first."""
    rng, image = np.random.default_rng(0), create_mosaic(1500, 2000)
    logits = np.moveaxis(Case("mosaic", image.shape[:2], 21, "README").logits(), -1, 0).copy()
    for name in ("images", "logits"):
        (root / name).mkdir(parents=True)
    for index, shape in zip(range(count), itertools.cycle(SHAPES)):
        top, left = rng.integers(np.subtract(image.shape[:2], shape))
        window = slice(top, top + shape[0]), slice(left, left + shape[1])
        Image.fromarray(image[window]).save(root / f"images/{index}.jpg", quality=90)
        np.save(root / f"logits/{index}.npy", logits[:, *window])
    build_parameters("README").save(root / "crf.json")


def compute_agreement(*directories):
    """Return the mean fraction of equal labels in the PNG files of two directories."""
    pairs = zip(*(sorted(directory.glob("*.png")) for directory in directories), strict=True)
    return np.mean([np.equal(*map(Image.open, pair)).mean() for pair in pairs])


def run_python(root, arguments):
    """Run Python with ``arguments`` in the directory ``root``."""
    # An installed package has cached bytecode, whatever this environment's settings are.
    caching = {"PYTHONPYCACHEPREFIX": str(root / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, cwd=root, env=os.environ | caching, check=True, capture_output=True)


def time_commands(root, commands, rounds):
    """Run ``commands`` in alternation, and return the best wall time of each.

    A command's last argument is its output directory, which is removed before each run.
    """
    times = [math.inf] * len(commands)
    for _, (index, command) in itertools.product(range(rounds), enumerate(commands)):
        shutil.rmtree(root / command[-1], ignore_errors=True)
        (seconds,), _ = measure_best_times([partial(run_python, root, command)], 1)
        times[index] = min(times[index], seconds)
    return times


def build_commands(images, logits):
    """Return the arguments of Python for the peer, and for each of our runs by its title."""
    refine = ["-m", "fieldwise", "refine", images, "--logits", logits, "--threads", 2]
    script = ["fork", images, logits]
    return [POOL_SCRIPT, "pydensecrf", *script, "peer"], {
        "`fieldwise refine`, the same parameters": [*refine, "--parameters=crf.json", "-o", "same"],
        "The script on the drop-in": [POOL_SCRIPT, DROP_IN, *script, "drop-in"],
        "`fieldwise refine`, the default model": [*refine, "-o", "default"],
    }


@benchmark
def refine_photo_directory(rounds):
    """200 photos with 21 labels, against a pydensecrf2 script with a pool of two processes."""
    with tempfile.TemporaryDirectory() as name:
        write_photos(root := Path(name), N_PHOTOS)
        # A run on a few photos fills the caches of bytecode and of kernels.
        write_photos(root / "few", len(SHAPES))
        peer, runs = build_commands("few/images", "few/logits")
        time_commands(root, [peer, *runs.values()], 1)
        peer, runs = build_commands("images", "logits")
        peer_seconds, *times = time_commands(root, [peer, *runs.values()], rounds)
        print_header("Run", "pydensecrf s", "Ours s", "Speed-up", "Same labels")
        for (title, (*_, output)), seconds in zip(runs.items(), times, strict=True):
            agreement = compute_agreement(root / "peer", root / output)
            cells = f"{peer_seconds:.1f}", f"{seconds:.1f}", f"{peer_seconds / seconds:.1f}×"
            print_row(title, *cells, "" if output == "default" else f"{agreement:.3%}")


def write_finished_directory(root):
    """Refine one image, then copy its inputs, output and record to ``N_FINISHED`` names."""
    for name in ("images", "labels"):
        (root / name).mkdir()
        Image.fromarray(np.uint8(np.indices((16, 16))[1] // 6)).save(root / name / "0.png")
    fw.refine_directory(root / "images", labels=root / "labels", output=root / "out")
    record = OutputRecord.load(get_record_path(root / "out", "0"))
    for index in range(1, N_FINISHED):
        *inputs, output = (
            (root / name / "0.png").copy(root / name / f"{index}.png")
            for name in ("images", "labels", "out")
        )
        states = [FileState.read(path, with_checksum=True) for path in inputs]
        replace(record, inputs=states).save(
            get_record_path(root / "out", str(index)), output, output
        )


@benchmark
def check_finished_directory(rounds):
    """A rerun on 10,000 images with hard labels, all of whose outputs are up to date."""
    with tempfile.TemporaryDirectory() as name:
        write_finished_directory(root := Path(name))
        command = shlex.split("-m fieldwise refine images --labels labels -o out")
        # The first run fills the cache of bytecode.
        (seconds,), _ = measure_best_times([partial(run_python, root, command)], 1 + rounds)
        report = fw.refine_directory(root / "images", labels=root / "labels", output=root / "out")
        print_header("Outputs kept", "Rerun s")
        print_row(f"{len(report.skipped):,}", f"{seconds:.1f}")
