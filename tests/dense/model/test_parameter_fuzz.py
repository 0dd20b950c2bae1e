import json
import random
from pathlib import Path

import numpy as np
import pytest

import fieldwise as fw

STORED = sorted((Path(__file__).parent / "stored").glob("*.json"))
ODD_VALUES = [None, True, -1, 0, 1e308, 10**400, 1e-320, "1", "", [], [[]], [1, [2]], {}, [1e9] * 3]


def mutate_one_value(entry, rng):
    if not isinstance(entry, dict | list) or not entry or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(entry) if isinstance(entry, dict) else range(len(entry)))
    if rng.random() < 0.1:
        del entry[key]
    else:
        entry[key] = mutate_one_value(entry[key], rng)
    return entry


def corrupt_file(seed):
    rng, text = random.Random(seed), STORED[seed // 2 % len(STORED)].read_bytes()
    if seed % 2:
        return json.dumps(mutate_one_value(json.loads(text), rng)).encode()
    start = rng.randrange(len(text))
    inserted = rng.choice([b"", rng.randbytes(2), b"[" * 10**5, b"9" * 5000, b"e999"])
    return text[:start] + inserted + text[start + rng.choice([0, 1, 9, len(text)]) :]


@pytest.mark.parametrize("batch", range(4))
def test_corrupt_file_round_trips_or_raises_clear_error(batch, tmp_path):
    path, is_loaded = tmp_path / "crf.json", []
    for seed in range(500 * batch, 500 * (batch + 1)):
        path.write_bytes(corrupt_file(seed))
        try:
            parameters = fw.Parameters.load(path)
        except fw.FieldwiseError as error:
            is_loaded.append(False)
            message = str(error)
        else:
            is_loaded.append(True)
            parameters.save(path)
            assert fw.Parameters.load(path) == parameters
        assert is_loaded[-1] or "crf.json" in message
    assert 0 < np.mean(is_loaded) < 1
