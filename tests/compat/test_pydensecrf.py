import multiprocessing
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skimage import data

import fieldwise.compat.pydensecrf.densecrf as dcrf
from fieldwise import FieldwiseError
from fieldwise.compat.pydensecrf import eigen, utils

peer, peer_eigen, peer_utils = (
    pytest.importorskip(f"pydensecrf.{name}") for name in ("densecrf", "eigen", "utils")
)

IMAGE = data.chelsea()[:240:8, :288:8].copy()
HEIGHT, WIDTH, _ = IMAGE.shape
N, L = HEIGHT * WIDTH, 4
UNARY = np.random.default_rng(0).random((L, N), np.float32) * 3


def create_model(library, seed=0, normalization=3, form=0, unary=UNARY, image=IMAGE):
    rng = np.random.default_rng(seed)
    # Without normalization, sums over hundreds of points need small weights.
    size = 0.1 if normalization == 0 else 2
    vector, matrix = -size * rng.random(L, np.float32), size * rng.random((L, L), np.float32)
    compat = [size, vector, -vector, matrix][form]
    crf = library.DenseCRF2D(WIDTH, HEIGHT, L)
    crf.setUnaryEnergy(unary)
    crf.addPairwiseGaussian(tuple(rng.uniform(1, 3, 2)), compat, normalization=normalization)
    sigmas = rng.uniform(5, 30), tuple(rng.uniform(5, 20, 3))
    crf.addPairwiseBilateral(*sigmas, image, compat, library.KernelType.FULL_KERNEL, normalization)
    return crf


def assert_same_inference(model, reference):
    actual, expected = model.inference(5), reference.inference(5)
    assert_allclose(np.array(actual), np.array(expected), atol=1e-4)
    assert model.klDivergence(actual) == pytest.approx(reference.klDivergence(expected), rel=1e-4)


@pytest.mark.parametrize("normalization", range(4))
@pytest.mark.parametrize("form", range(4))
def test_inference_matches_for_each_normalization_and_form_of_compat(normalization, form):
    seed = 4 * normalization + form
    assert_same_inference(
        *(create_model(library, seed, normalization, form) for library in (dcrf, peer))
    )


@pytest.mark.parametrize("seed", range(12))
def test_inference_matches_on_random_features_and_logistic_unaries(seed):
    rng = np.random.default_rng(seed)
    n_points, n_labels = 4 * rng.integers(1, 200), rng.integers(3, 5)
    weights, inputs = rng.random((n_labels, 3), np.float32), rng.random((3, n_points), np.float32)
    features = [rng.standard_normal((d, n_points), np.float32) for d in [(2, 5), (2, 3)][seed % 2]]
    models = [library.DenseCRF(n_points, n_labels) for library in (dcrf, peer)]
    for library, crf in zip((dcrf, peer), models, strict=True):
        if seed % 3 == 1 and library is dcrf:
            crf.setUnaryEnergy(weights, inputs)
        else:
            crf.setUnary(
                library.LogisticUnary(weights, inputs)
                if seed % 3
                else library.ConstUnary(weights @ inputs)
            )
        for planes in features:
            crf.addPairwiseEnergy(planes, compat=1.5)
    assert_same_inference(*models)


def test_steps_equal_inference_and_leave_the_model_as_it_was():
    crf = create_model(dcrf)
    q, *temporaries = crf.startInference()
    for n_iter in range(4):
        assert_allclose(q, crf.inference(float(n_iter)), atol=1e-6)
        crf.stepInference(q, *temporaries)


def test_warm_start_matches_even_if_it_does_not_sum_to_one():
    actual = []
    for library, matrices in ((dcrf, eigen), (peer, peer_eigen)):
        crf, q = create_model(library, form=3), matrices.matrixXf(UNARY / 3)
        before = crf.klDivergence(q)
        crf.stepInference(q, *crf.startInference()[1:])
        actual.append((before, np.array(q)))
    assert actual[0][0] == pytest.approx(actual[1][0], rel=1e-4)
    assert_allclose(actual[0][1], actual[1][1], atol=1e-4)


def test_marginals_are_a_buffer_in_fortran_order():
    q = create_model(dcrf).inference(1)
    assert isinstance(q, eigen.MatrixXf)
    assert (memoryview(q).shape, memoryview(q).format) == ((L, N), "f")
    assert np.array(q).flags.f_contiguous
    assert type(np.argmax(q, axis=0)) is type(np.log(q)) is np.ndarray
    assert_array_equal(eigen.vectorXf([1, 2]), np.float32([1, 2]), strict=True)


@pytest.mark.parametrize("n_labels", [1, 3, 4, 21])
@pytest.mark.parametrize("n_points", [1, 5, 203])
def test_argmax_is_numpys_even_with_ties_and_nan(n_labels, n_points):
    values = [-np.inf, -1, 0, 0.5, 0.5, 1, 1, np.inf, np.nan]
    q = np.random.default_rng(0).choice(values, (n_labels, n_points))
    for axis in (0, 1, None):
        assert_array_equal(np.argmax(eigen.matrixXf(q), axis), q.argmax(axis), strict=True)


@pytest.mark.parametrize("n_labels", [3, 4, 21])
def test_first_marginals_are_the_softmax_of_any_number_of_planes(n_labels):
    unary = np.random.default_rng(0).random((n_labels, 203), np.float32)
    crf = dcrf.DenseCRF(203, n_labels)
    crf.setUnaryEnergy(unary)
    assert_allclose(crf.inference(0), np.exp(-unary) / np.exp(-unary).sum(axis=0), rtol=1e-5)


def test_constants_match_and_no_unary_means_zero():
    for constant in [*peer.KernelType, *peer.NormalizationType]:
        assert getattr(dcrf, constant.name) == constant
    assert_array_equal(dcrf.DenseCRF(3, 4).inference(2), np.full((4, 3), 0.25))


def test_any_array_is_converted_and_copied():
    unary, image = np.asfortranarray(UNARY, float), IMAGE[::-1].astype(float)[::-1]
    crf = create_model(dcrf, unary=unary, image=image)
    unary[:] = image[:] = 0
    assert_allclose(crf.inference(3), create_model(dcrf).inference(3), atol=1e-5)


def test_forbidden_label_has_no_probability_and_no_cost():
    crf = create_model(dcrf, unary=np.where(np.arange(L)[:, None] == 0, np.inf, UNARY))
    q = crf.inference(2)
    assert not q[0].any()
    assert np.isfinite(crf.klDivergence(q))


def test_model_pickles_and_runs_in_a_pool():
    crf = create_model(dcrf)
    expected = crf.inference(2)
    assert_array_equal(pickle.loads(pickle.dumps(crf)).inference(2), expected)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_array_equal(pool.apply(crf.inference, [2]), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda crf: crf.setUnaryEnergy(UNARY.T), "labels or features first"),
        (lambda crf: crf.setUnaryEnergy(UNARY * np.nan), "NaN"),
        (lambda crf: crf.setUnaryEnergy(UNARY - np.inf), "^u has -inf in column 0"),
        (lambda crf: crf.setUnaryEnergy(UNARY + np.inf), "^u has only inf in column 0"),
        (lambda crf: crf.addPairwiseGaussian(1e-12, 3), "larger sxy"),
        (lambda crf: crf.addPairwiseBilateral(3, 1e-12, IMAGE, 1), "larger srgb"),
        (lambda crf: crf.addPairwiseBilateral(3, 13, IMAGE / 255, 1), "rgbim .* srgb=13"),
        (lambda crf: crf.addPairwiseBilateral(3, 13, IMAGE * np.nan, 1), "rgbim is not finite"),
        (lambda crf: crf.setUnary(UNARY), "ConstUnary"),
        (lambda crf: crf.addPairwiseGaussian(0, 3), "sxy must be positive"),
        (lambda crf: crf.addPairwiseGaussian(3, [1, 2]), "compat has shape"),
        (lambda crf: crf.addPairwiseGaussian(3, np.nan), "finite"),
        (lambda crf: crf.addPairwiseGaussian(3, 3, normalization=4), "normalization"),
        (lambda crf: crf.addPairwiseBilateral(3, 3, IMAGE.swapaxes(0, 1), 1), "width first"),
        (lambda crf: crf.addPairwiseEnergy(UNARY * np.nan, 1), "not finite"),
        (lambda crf: crf.stepInference(UNARY.tolist(), None, None), "in place"),
        (lambda crf: crf.klDivergence(UNARY * np.nan), "finite"),
        (lambda crf: utils.unary_from_labels([0, 255], 2, 0.7), "labels has 255"),
        (lambda crf: utils.create_pairwise_bilateral((1, 1), (1, 1), IMAGE[0]), "1 channels"),
    ],
)
def test_drop_in_rejects_invalid_input(call, message):
    with pytest.raises(FieldwiseError, match=message) as error:
        call(dcrf.DenseCRF2D(WIDTH, HEIGHT, L))
    assert not re.search("mask|compatibility|sigma_|refine", str(error.value))


def test_one_label_warns_that_every_label_is_zero():
    with pytest.warns(UserWarning, match="nlabels is 1") as warnings:
        dcrf.DenseCRF2D(WIDTH, HEIGHT, 1)
    assert warnings[0].filename == __file__


@pytest.mark.parametrize(("n_features", "n_labels"), [(24, 2), (2, 1100)])
def test_inference_matches_beyond_the_limits_of_refine(n_features, n_labels):
    rng = np.random.default_rng(0)
    unary = 9 * rng.random((n_labels, 64), np.float32)
    features = rng.standard_normal((n_features, 64), np.float32) / n_features
    models = [library.DenseCRF(64, n_labels) for library in (dcrf, peer)]
    for crf in models:
        crf.setUnaryEnergy(unary)
        crf.addPairwiseEnergy(features, compat=2)
    assert_same_inference(*models)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("unary_from_softmax", (UNARY.reshape(L, HEIGHT, -1) / 3,)),
        ("unary_from_softmax", (UNARY.T.astype(float).T / 3, 0.8, 0.1)),
        ("softmax_to_unary", (UNARY / 3,)),
        ("softmax_to_unary", (UNARY / 3, 0.6)),
        ("unary_from_labels", (IMAGE[..., 0].astype(int) % 5, 4, 0.7)),
        ("unary_from_labels", (IMAGE[..., 0].astype(int) % 5, 5, 0.7, False)),
        ("compute_unary", (IMAGE[..., 0].astype(int) % 5, 4)),
        ("create_pairwise_gaussian", ((3, 1.7, 2), (4, 5, 6))),
        ("create_pairwise_bilateral", ((3, 7), (13, 5, 0.3), IMAGE, 2)),
        ("create_pairwise_bilateral", ((3, 7), 13, IMAGE.T, 0)),
        ("create_pairwise_bilateral", ((3, 7), (0.01,), IMAGE[..., 0])),
        ("create_pairwise_bilateral", ((3, 7), (0.01,), IMAGE, 2)),
        ("create_pairwise_bilateral", ((3, 7), 5, IMAGE)),
    ],
)
def test_utils_match_pydensecrf(name, arguments):
    actual, expected = (getattr(module, name)(*arguments) for module in (utils, peer_utils))
    assert_allclose(actual, expected, rtol=1e-6, atol=1e-6, strict=True)
    assert actual.flags.c_contiguous
