import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import fieldwise as fw
from fieldwise.dense.model.parameters import PRESETS

STORED = Path(__file__).parent / "stored"
VERSION_1 = fw.Parameters(
    [
        fw.Smoothness(
            (1.5, 1 / 3), [1, 2, 0.1], transform=[[1, 0.25], [0, 1]], normalization="none"
        ),
        fw.Appearance(30, (4, 5, 6), [[0, 1, 2], [1, 0, 1], [2, 1, 0]]),
    ],
    max_iter=3,
    tol=1e-5,
    update="cccp",
    intensity_range=255,
    confidence=0.8,
    unary_scale=(1, 2, 0.7),
    unary_bias=(0, -0.1, 0.2),
    unary_weights=[[1, 0], [0, 1], [-1, 0.5]],
)
VERSION_2 = replace(
    VERSION_1,
    intensity_range=None,
    centering=(1, 0.5, 2),
    centering_sigma=(4, 6),
    score_gain=0.75,
    score_blur=0.5,
    score_sigma=2,
    image_offset=(10, -20, 0.5),
    image_gain=[[0.1, 0, 0], [0, 0.2, -0.3], [0, 0, 1]],
)
IMAGE, FEATURES = (np.random.default_rng(0).normal(size=(9, 11, size)) for size in (3, 2))


def test_load_reads_every_field_of_version_2():
    assert fw.Parameters.load(STORED / "version-2.json") == VERSION_2


def test_load_reads_every_field_of_version_1():
    assert fw.Parameters.load(STORED / "version-1.json") == VERSION_1


@pytest.mark.parametrize(
    "parameters",
    [
        VERSION_1,
        VERSION_2,
        fw.Parameters.automatic(),
        fw.Parameters([]),
        *map(fw.Parameters.preset, PRESETS),
    ],
)
def test_save_and_load_round_trip(parameters, tmp_path):
    parameters.save(tmp_path / "crf.json")
    assert fw.Parameters.load(tmp_path / "crf.json") == parameters


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_accepts_windows_encodings(encoding, tmp_path):
    path = tmp_path / "crf.json"
    path.write_text((STORED / "version-1.json").read_text(), encoding, newline="\r\n")
    assert fw.Parameters.load(path) == VERSION_1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "Upgrade"),
        ({"format": None}, "Parameters.save"),
        ({"max_itr": 3}, "no 'max_itr'"),
        ({"terms": 3}, "must be a list"),
        ({"terms": [{"kind": "other"}]}, "kind"),
        ({"terms": [{"kind": "smoothness", "sigma": 1}]}, "compatibility"),
        ({"terms": [{"kind": "smoothness", "sigma": "1", "compatibility": 1}]}, "sigma"),
        ({"unary_scale": 0}, "unary_scale"),
        ({"unary_bias": [1, 2]}, "same number of labels"),
        ({"centering": [1, 2]}, "same number of labels"),
        ({"relative": 1}, "True or False"),
        ({"relative": True}, "intensity_range cannot be set"),
        ({"score_blur": 2}, "score_blur"),
        ({"image_offset": 1}, "needs an image_gain"),
        ({"tol": 10**400}, "crf.json"),
        ('{"a": 1, "a": 2}', "twice"),
        ('{"format": ', "line 1"),
        pytest.param("[" * 10**5, "crf.json", id="deep"),
    ],
)
def test_load_rejects_invalid_file(change, message, tmp_path):
    valid = json.loads((STORED / "version-1.json").read_text())
    (tmp_path / "crf.json").write_text(
        change if isinstance(change, str) else json.dumps(valid | change)
    )
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.Parameters.load(tmp_path / "crf.json")


def test_save_rejects_gaussian_term(tmp_path):
    with pytest.raises(fw.FieldwiseError, match="Gaussian"):
        fw.Parameters([fw.Gaussian(FEATURES, 1)]).save(tmp_path / "crf.json")
    assert not list(tmp_path.iterdir())


def test_unary_is_scaled_and_biased_log_probability():
    logits = FEATURES @ np.transpose(VERSION_1.unary_weights)
    energies = -(log_softmax(logits, axis=-1) * VERSION_1.unary_scale + VERSION_1.unary_bias)
    plain = replace(VERSION_1, unary_scale=1, unary_bias=0)
    expected = fw.refine(IMAGE, energies=energies, parameters=plain).marginals
    for scores in ({"features": FEATURES}, {"logits": logits + 7}):
        assert_allclose(
            fw.refine(IMAGE, parameters=VERSION_1, **scores).marginals, expected, atol=1e-5
        )


def test_calibration_keeps_forbidden_label_forbidden():
    energies = np.where(np.arange(3) == 1, np.inf, IMAGE)
    assert_array_equal(
        fw.refine(IMAGE, energies=energies, parameters=VERSION_1).marginals[..., 1], 0
    )
