"""Odd shapes, label counts and values through every dense function, against plain references."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax

import fieldwise as fw
import fieldwise.compat.pydensecrf.densecrf as dcrf
from fieldwise.torch import DenseCRFLayer
from tests.support.accelerator import device_for

pytestmark = pytest.mark.checked

# On each side of a block of 16 points, and of the first split into strips.
SHAPES = [(1, 1), (1, 15), (16, 1), (17, 1), (3, 11), (5, 51), (2, 4096), (3, 2731)]
# Rows that fill their vector, and rows that leave most of it empty.
LABEL_COUNTS = [1, 3, 4, 17, 20]
LAYOUTS = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda array: array[::-1].copy()[::-1],
    lambda array: np.moveaxis(np.moveaxis(array, -1, 0).copy(), 0, -1),
]


def create_inputs(seed, label_counts=LABEL_COUNTS):
    rng = np.random.default_rng(seed)
    shape, n_labels = SHAPES[seed % len(SHAPES)], int(rng.choice(label_counts))
    image = rng.integers(0, rng.choice([1, 3, 256]), (*shape, 3), np.uint8)
    dtype, scale = [(np.float16, 1e3), (np.float32, 3), (np.float32, 1e30), (float, 1e-6)][
        seed % 7 % 4
    ]
    logits = (rng.normal(size=(*shape, n_labels)) * scale).astype(dtype)
    return rng, image, LAYOUTS[rng.integers(len(LAYOUTS))](logits)


def create_terms(rng):
    sigmas = rng.choice([0.05, 2, 1e4], 3)
    return [fw.Smoothness(sigmas[0], 2), fw.Appearance(sigmas[1], 4 * sigmas[2], 3)]


@pytest.mark.parametrize("seed", range(64))
def test_refine_agrees_with_the_torch_back_end(seed):
    rng, image, logits = create_inputs(seed)
    n_labels = logits.shape[-1]
    support = (logits > 0) | (logits == logits.max(-1, keepdims=True))
    scores = [
        {"logits": logits},
        {"energies": np.where((logits > 0) & (np.arange(n_labels) > 0), np.inf, logits)},
        {"probabilities": (support / support.sum(-1, keepdims=True)).astype(logits.dtype)},
        {"labels": np.where(logits[..., 0] > logits[0, 0, 0], -1, logits.argmax(-1)), "ignore": -1},
        {"logits": logits[::3, ::3]},
    ][rng.integers(5)]
    arguments = scores | {
        "mask": rng.random(image.shape[:2]) < rng.choice([0.1, 0.9, 1, 1]),
        "parameters": fw.Parameters(
            create_terms(rng), 2, update=str(rng.choice(["concave", "cccp"]))
        ),
    }
    actual, expected = (
        fw.refine(
            image, n_labels=n_labels, label_axis=-1, backend=b, device=device_for(b), **arguments
        )
        for b in ("numba", "torch")
    )
    assert_allclose(actual.marginals, expected.marginals, atol=1e-4)
    assert 0 <= actual.labels.min() <= actual.labels.max() < n_labels


@pytest.mark.parametrize("seed", range(16))
def test_mean_field_matches_plain_filtering_under_any_matrix(seed):
    rng, image, logits = create_inputs(seed, [3, 4])
    costs = rng.normal(size=logits.shape[-1:] * 2) * rng.choice([1e-3, 1, 1e6])
    crf = fw.DenseCRF(logits, [fw.Appearance(3, 9, costs + costs.T)], image=image)
    result = fw.mean_field(crf, update="parallel", tol=1e-3, objective=True, init=logits.argmax(-1))
    assert_allclose(result.marginals.sum(-1), 1, atol=1e-5)
    assert np.isfinite(result.objective).all()

    # From one-hot marginals, one parallel update adds the costs of all other points' labels.
    one_hot = np.eye(logits.shape[-1])[logits.argmax(-1)]
    positions = np.indices(image.shape[:2], np.float32)[::-1].transpose(1, 2, 0)
    features = np.dstack([positions / np.float32(3), image / np.float32(9)])
    points = rng.choice(one_hot[..., 0].size, 3)
    impulses = (np.arange(one_hot[..., 0].size)[:, None] == points).reshape(*image.shape[:2], 3)
    kernel_rows = fw.gaussian_filter(impulses, features, normalization="symmetric", transpose=True)
    kernel_rows = kernel_rows.reshape(-1, 3).T * ~impulses.reshape(-1, 3).T
    messages = kernel_rows @ one_hot.reshape(kernel_rows.shape[1], -1) @ (costs + costs.T)
    expected = softmax(-logits.reshape(-1, logits.shape[-1])[points].astype(float) - messages, 1)
    actual = fw.mean_field(crf, update="parallel", max_iter=1, init=logits.argmax(-1)).marginals
    # Float32 rounds each logit by about 1e-7 times the largest cost.
    tolerance = 1e-5 + 1e-7 * np.abs(costs).max()
    assert_allclose(actual.reshape(-1, logits.shape[-1])[points], expected, atol=tolerance)


@pytest.mark.parametrize("seed", range(24))
def test_normalized_filter_keeps_constants_and_its_transpose_keeps_sums(seed):
    rng, image, logits = create_inputs(seed, [1, 3, 17])
    features = rng.normal(size=(*image.shape[:2], rng.choice([1, 2, 16]))) * rng.choice([0, 1, 99])
    values = rng.random(logits.shape)
    options = {"features": features, "normalization": "after"}
    assert_allclose(fw.gaussian_filter(np.ones_like(logits), **options), 1, atol=1e-3)
    spread = fw.gaussian_filter(values, transpose=True, **options)
    assert_allclose(spread.sum((0, 1), float), values.sum((0, 1)), rtol=1e-3)


@pytest.mark.parametrize("seed", range(16))
def test_drop_in_agrees_with_refine(seed):
    _, image, logits = create_inputs(seed, [3, 4, 17])
    height, width, n_labels = logits.shape
    crf = dcrf.DenseCRF2D(width, height, n_labels)
    crf.setUnaryEnergy(-logits.reshape(-1, n_labels).T)
    crf.addPairwiseGaussian(3, 3)
    crf.addPairwiseBilateral(80, 13, image, 10)
    q = crf.startInference()[0]
    crf.stepInference(q)
    parameters = fw.Parameters(fw.Parameters.preset("pydensecrf").terms, 1)
    expected = fw.refine(image, logits=logits, label_axis=-1, parameters=parameters).marginals
    for actual in (q, crf.inference(1)):
        assert_allclose(np.array(actual).T, expected.reshape(-1, n_labels), atol=1e-4)


@pytest.mark.parametrize("seed", range(16))
def test_layers_gradients_agree_with_the_torch_back_end(seed):
    rng, image, logits = create_inputs(seed, [3, 4])
    parameters, gradients = fw.Parameters(create_terms(rng), 2), []
    for backend in ("numba", "torch"):
        inputs = [
            torch.tensor(array.astype(np.float32, order="C")).movedim(-1, 0)[None].requires_grad_()
            for array in (logits, image)
        ]
        layer = DenseCRFLayer(logits.shape[-1], parameters, backend=backend)
        logs = layer(*(array.to(device_for(backend)) for array in inputs))
        gradients.append(torch.autograd.grad(logs[:, 0].exp().sum(), inputs))
    assert all(array.isfinite().all() for array in gradients[0])
    torch.testing.assert_close(gradients[0][0], gradients[1][0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_fit_losses_agree_with_the_torch_back_end(seed):
    rng, image, logits = create_inputs(seed, [3, 4])
    sample = fw.Sample(image, rng.integers(0, 3, image.shape[:2]), logits=logits, label_axis=-1)
    actual, expected = (
        fw.fit([sample], max_iter=3, backend=name, device=device_for(name)).losses
        for name in ("numba", "torch")
    )
    assert np.isfinite(actual).all()
    assert_allclose(actual, expected, rtol=0.01)
