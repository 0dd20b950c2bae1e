import itertools

import numpy as np
import pytest

import fieldwise as fw
from fieldwise.vision.denoising import estimate_noise
from fieldwise.vision.total_variation import minimize_total_variation

CLEAN = np.kron([[200.0, 500], [800, 300]], np.ones((16, 20)))
NOISY = CLEAN + np.random.default_rng(0).normal(0, 30, CLEAN.shape)


def compute_energies(candidates, levels, valid, weight):
    data = (valid * (candidates - levels) ** 2).sum((-2, -1))
    return data + weight * sum(np.abs(np.diff(candidates, axis=a)).sum((-2, -1)) for a in (-2, -1))


@pytest.mark.parametrize("shape", [(2, 3), (1, 6), (6, 1)])
def test_total_variation_matches_enumeration(shape):
    candidates = np.reshape(list(itertools.product(range(6), repeat=6)), (-1, *shape))
    for seed in range(15):
        rng = np.random.default_rng(seed)
        levels, valid = rng.integers(0, 6, shape, np.int32), rng.random(shape) < 0.8
        valid[0, 0], weight = True, int(rng.integers(1, 6))
        arguments = levels, valid, weight
        actual = compute_energies(minimize_total_variation(*arguments), *arguments)
        assert actual == compute_energies(candidates, *arguments).min()


@pytest.mark.parametrize(("dtype", "outlier"), [("u2", 65_535), ("f4", 3e38), ("f8", -1e300)])
def test_denoise_is_unaffected_by_a_hot_pixel(dtype, outlier):
    image = NOISY.astype(dtype)
    image[0, 0] = outlier
    result = fw.denoise(image)
    assert result.dtype == image.dtype
    assert np.sqrt(np.mean((result - CLEAN)[2:] ** 2)) < 11
    assert result[0, 0] == pytest.approx(outlier, rel=0.01)


def test_denoise_measures_each_channel_in_its_own_units():
    scales = np.array([1e-6, 1, 1e6])
    result = fw.denoise(NOISY[..., None] * scales, threads=2) / scales
    assert (np.std(result - CLEAN[..., None], axis=(0, 1)) < 11).all()


def test_denoise_fills_a_masked_array():
    image = NOISY.copy()
    image[4:8, 5:12] = np.nan
    result = fw.denoise(np.ma.masked_invalid(image))
    np.testing.assert_array_equal(result, fw.denoise(image, mask=~np.isnan(image)))
    assert np.abs(result - CLEAN)[4:8, 5:12].max() < 30


def test_noise_estimate_ignores_constant_regions():
    padded = np.pad(NOISY, 40)
    assert estimate_noise(padded, np.ones(padded.shape, bool)) == pytest.approx(30, rel=0.15)
    assert estimate_noise(np.tri(64), np.ones((64, 64), bool)) == 0


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.zeros((3, 20, 20)), {}, "channel axis last"),
        (np.zeros(5), {}, "has shape"),
        (np.full((4, 4), np.nan), {}, "not finite"),
        (CLEAN, {"mask": np.ones((2, 2))}, "mask has shape"),
        (CLEAN, {"mask": CLEAN < 0}, "every pixel"),
        (CLEAN, {"smoothness": 0}, "smoothness"),
    ],
)
def test_denoise_rejects_invalid_input(image, options, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.denoise(image, **options)
