"""The blur, the preprocessed unary and the boundary sample, against independent references."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import fieldwise as fw
from fieldwise.dense.backends.numba.operations import NumbaOperations
from fieldwise.dense.model.blur import Blur, get_blur_radius
from fieldwise.dense.model.boundary_sample import (
    MAX_PROFILES,
    PROFILE_RADIUS,
    BoundarySample,
    merge_samples,
    sample_boundaries,
)
from fieldwise.dense.model.domain import Domain, TileContext
from fieldwise.dense.model.guide import compute_image_gradient, prepare_image
from fieldwise.dense.model.operations import ArrayOperations, BandedMatrix
from fieldwise.dense.model.statistics import measure_statistics
from fieldwise.dense.model.unary import prepare_unary

REFERENCE = ArrayOperations()


def make_smooth_field(shape, sigma, seed=0):
    noise = np.random.default_rng(seed).normal(size=shape)
    field = ndimage.gaussian_filter(noise, sigma, axes=range(len(shape) - 1))
    return (field / field.std()).astype(np.float32)


@pytest.mark.checked
@pytest.mark.parametrize("seed", range(12))
def test_banded_product_matches_dense_matrix(seed):
    rng = np.random.default_rng(seed)
    shape, axis = rng.choice([1, 2, 3, 17, 40], 3), seed % 3
    n_taps = rng.integers(1, 6)
    if seed >= 9:
        # Many taps on long rows are read by tiles of columns.
        shape[2], axis, n_taps = 500 + 37 * (seed - 9), seed % 2, 20
    indices = np.sort(rng.integers(0, shape[axis], (rng.integers(1, 30), n_taps)))
    matrix = BandedMatrix(indices, rng.normal(size=indices.shape))
    dense = np.einsum("rt,rtc->rc", matrix.weights, np.eye(shape[axis])[indices])
    values = rng.normal(size=shape).astype(np.float32)
    expected = np.moveaxis(np.tensordot(dense, values, (1, axis)), 0, axis)
    for operations in (REFERENCE, NumbaOperations(1)):
        product = operations.multiply_axis(values, matrix, axis)
        assert_allclose(product, expected, rtol=1e-5, atol=1e-5)
        operations.multiply_axis(values, matrix, axis, addend=product, addend_scale=2, out=product)
        assert_allclose(product, 3 * expected, rtol=1e-5, atol=3e-5)


@pytest.mark.checked
@pytest.mark.parametrize("n_labels", [2, 3, 9])
def test_numba_softmax_and_argmax_match_reference(n_labels):
    rows = np.random.default_rng(0).integers(-3, 3, (33, n_labels)).astype(np.float32)
    operations = NumbaOperations(1)
    assert_array_equal(operations.compute_argmax(rows), rows.argmax(1))
    expected = REFERENCE.compute_softmax(rows)
    assert_allclose(operations.compute_softmax(rows)[:32], expected[:32], atol=1e-6)


@pytest.mark.parametrize("sigmas", [(0.1, 1), (2.5, 2.5), (7, 12), (300, 4)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_blur_approximates_masked_gaussian_mean(sigmas, is_masked):
    values = make_smooth_field((50, 70, 2), 3)
    mask = (make_smooth_field((50, 70, 1), 4, seed=1) > (-0.5 if is_masked else -9))[..., 0]
    sums, weights = (
        ndimage.gaussian_filter(array * mask[..., None], sigmas, mode="constant", axes=(0, 1))
        for array in (values, np.ones_like(values))
    )
    blur = Blur(Domain((50, 70), mask=mask), sigmas, REFERENCE)
    actual = blur.apply(np.where(mask[..., None], values, np.nan))
    assert_allclose(actual[mask], sums[mask] / weights[mask], atol=0.12)


@pytest.mark.parametrize("sigma", [1, 4.6, 10])
def test_blur_of_tile_equals_untiled_blur_inside_radius(sigma):
    values, radius = make_smooth_field((200, 3), 1), int(get_blur_radius(sigma))
    untiled = Blur(Domain((200,)), [sigma], REFERENCE).apply(values)
    domain = Domain((120,), tile=TileContext((37,), None))
    tiled = Blur(domain, [sigma], REFERENCE).apply(values[37:157])
    assert_allclose(tiled[radius:-radius], untiled[37 + radius : 157 - radius], atol=1e-6)


@pytest.mark.parametrize("is_masked", [False, True])
def test_unary_gradient_matches_finite_differences(is_masked):
    rng = np.random.default_rng(0)
    domain = Domain((9, 14), spacing=(2, 1), mask=rng.random((9, 14)) < 0.8 if is_masked else None)
    domain.is_unknown = rng.random((9, 14)) < 0.1
    options = {"centering_sigma": 4, "score_gain": 1.5, "score_blur": 0.6, "score_sigma": 3.2}
    rows, direction, grad_logits, grad_start = rng.normal(size=(4, 9 * 14, 3))
    rows[5, 1], centering = -50, np.array([1.0, 2, 3])

    def prepare(rows, centering):
        parameters = fw.Parameters([], centering=centering, **options)
        return prepare_unary(rows, domain, parameters, REFERENCE)

    def compute_loss(step):
        unary = prepare(rows + step * direction, centering + step * direction[0])
        return np.sum(unary.logits * grad_logits + unary.start * grad_start)

    grad_rows, grad_centering = prepare(rows, centering).backward(grad_logits, grad_start)
    actual = np.sum(grad_rows * direction) + grad_centering @ direction[0]
    assert actual == pytest.approx((compute_loss(1e-5) - compute_loss(-1e-5)) / 2e-5, rel=1e-6)


@pytest.mark.parametrize("gain", [[2, 0, 900], [[1, 2, 3], [0, -1, 1]]])
def test_image_gradient_matches_finite_differences(gain):
    image, direction, gradient = np.random.default_rng(0).normal(size=(3, 5, 6, 3))
    parameters, domain = fw.Parameters([], image_offset=0.2, image_gain=gain), Domain((5, 6))
    lower, upper = (
        prepare_image(image + step * direction, domain, parameters, np.float64)
        for step in (-1e-6, 1e-6)
    )
    gradient = gradient[..., : upper.shape[-1]]
    actual = np.sum(compute_image_gradient(gradient, image, domain, parameters) * direction)
    assert actual == pytest.approx(np.sum(gradient * (upper - lower)) / 2e-6, rel=1e-5)


def test_samples_of_tiles_merge_into_untiled_sample():
    logits, image = make_smooth_field((150, 220, 3), 5), make_smooth_field((150, 220, 2), 2, seed=1)
    mask = image[..., 0] > -1.5
    (expected,) = sample_boundaries(logits[None], image[None], REFERENCE, mask)
    samples = []
    for corner in itertools.product(range(0, 150, 75), range(0, 220, 75)):
        offset = tuple(max(start - PROFILE_RADIUS, 0) for start in corner)
        window = tuple(map(slice, offset, np.add(corner, 75 + PROFILE_RADIUS), strict=True))
        core = tuple(slice(start, start + 75) for start in np.subtract(corner, offset))
        arrays = logits[None, *window], image[None, *window]
        samples += sample_boundaries(*arrays, REFERENCE, mask[window], offset, core)
    assert len(expected.axes) == MAX_PROFILES
    for actual_field, expected_field in zip(merge_samples(samples), expected, strict=True):
        assert_array_equal(actual_field, expected_field)


@pytest.mark.parametrize("stride", [4, 8, 16])
@pytest.mark.parametrize("order", [0, 1])
def test_estimated_stride_follows_upsampling(stride, order):
    coarse = np.random.default_rng(0).normal(size=(12, 12, 3))
    logits = ndimage.zoom(coarse, (stride, stride, 1), order=order, mode="nearest", grid_mode=True)
    template = replace(fw.Parameters.automatic(), max_iter=0)
    parameters = fw.refine(logits[..., 0], logits=logits, parameters=template).parameters
    estimate = parameters.centering_sigma / template.centering_sigma
    assert estimate == pytest.approx(max(stride, 8), rel=0.2)
    assert parameters.score_blur == 1 - order


def test_statistics_of_tensor_batch_match_each_array():
    torch = pytest.importorskip("torch")
    logits = np.stack([make_smooth_field((40, 50, 3), sigma) for sigma in (0.5, 3, 20)])
    samples = sample_boundaries(logits, make_smooth_field((3, 40, 50, 16), 1), REFERENCE)
    padded = zip(*(sample.pad_rows(MAX_PROFILES) for sample in samples), strict=True)
    batch = BoundarySample(*(torch.from_numpy(np.stack(field)) for field in padded))
    actual = measure_statistics(batch, np.ones(2))
    for index, sample in enumerate(samples):
        expected = measure_statistics(BoundarySample(*(a[None] for a in sample)), np.ones(2))
        for actual_field, expected_field in zip(actual, expected, strict=True):
            assert_allclose(actual_field[index], expected_field[0], rtol=1e-3, atol=1e-3)
