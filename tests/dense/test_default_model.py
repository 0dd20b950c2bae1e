"""The quality of the estimated default on inputs that fixed parameters get wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage

import fieldwise as fw
from tests.support.scenes import compute_iou, make_ball, make_scene

IMAGE, TRUTH, LOGITS = make_scene()


def make_line_network(width):
    rows, columns = np.indices((160, 160))
    truth = (rows % 29 < width) | (columns % 29 < width)
    return np.where(truth, 90, 140) + np.random.default_rng(0).normal(0, 30, truth.shape), truth


@pytest.mark.parametrize(
    "scores",
    [
        {"logits": LOGITS},
        {"logits": LOGITS[2::4, 2::4], "label_axis": -1, "mask": make_ball((48, 64), 24, 30)},
        {"labels": LOGITS.argmax(-1), "spacing": (2, 1)},
        {"labels": np.where(LOGITS.max(-1) > 2, LOGITS.argmax(-1), 9), "ignore": 9},
        {"logits": LOGITS - 1.5, "multilabel": True},
    ],
)
def test_saved_result_parameters_reproduce_result(backend, scores, tmp_path):
    result = backend.refine(IMAGE, **scores)
    result.parameters.save(tmp_path / "crf.json")
    repeated = backend.refine(IMAGE, parameters=fw.Parameters.load(tmp_path / "crf.json"), **scores)
    assert not result.parameters.relative
    assert_array_equal(repeated.marginals, result.marginals)


def test_default_equals_dense_crf_on_preprocessed_inputs():
    result = fw.refine(IMAGE, logits=LOGITS)
    parameters = result.parameters
    start = np.exp(parameters.score_gain * LOGITS)
    start /= start.sum(-1, keepdims=True)
    blurred, weights = (
        ndimage.gaussian_filter(array, parameters.centering_sigma, mode="constant", axes=(0, 1))
        for array in (start, np.ones_like(start))
    )
    crf = fw.DenseCRF(
        parameters.centering * blurred / weights - np.log(start),
        parameters.terms,
        image=(IMAGE - parameters.image_offset) * parameters.image_gain,
    )
    expected = fw.mean_field(crf, init=start)
    assert_array_equal(result.labels, expected.labels)
    assert_allclose(result.marginals, expected.marginals, atol=0.03)


def test_lesion_survives_air_and_bone():
    lesion = make_ball((24, 48, 48), (12, 28, 24), 6)
    image = np.where(lesion, 50, 100) + np.random.default_rng(0).normal(0, 12, lesion.shape)
    image[:, :12], image[:, -4:] = -1000, 900
    result = fw.refine(image, probabilities=np.where(lesion, 0.9, 0.02), spacing=(1, 1, 1))
    assert compute_iou(result.labels == 1, lesion) > 0.9


def test_lesion_is_refined_despite_padding():
    lesion = make_ball((96, 96), (44, 40), 15)
    image = np.where(make_ball((96, 96), 48, 36), 40, -1000) + 60 * lesion
    image = image + np.random.default_rng(0).normal(0, 8, lesion.shape)
    image[~make_ball((96, 96), 48, 48)] = -3024
    logits = 4 * np.roll(ndimage.gaussian_filter(1.0 * lesion, 4), 3, axis=0) - 2
    assert compute_iou(fw.refine(image.astype(np.int16), logits=logits).labels == 1, lesion) > 0.9


@pytest.mark.parametrize("n_channels", [1, 3])
@pytest.mark.parametrize("radius", [3, 14], ids=["small region", "large region"])
def test_low_contrast_boundary_is_refined_beside_high_contrast_ones(radius, n_channels):
    rng = np.random.default_rng(0)
    truth = 1 * (ndimage.gaussian_filter(rng.normal(size=(128, 128)), 4) > 0)
    truth[make_ball(truth.shape, 64, radius + 8)] = 1
    truth[make_ball(truth.shape, 64, radius + 2) & (np.indices(truth.shape)[0] % 12 < 8)] = 2
    image = np.array([-1000, 40, 110])[truth, None] + rng.normal(0, 8, (128, 128, n_channels))
    probabilities = ndimage.gaussian_filter(np.eye(3)[truth], 2.5, axes=(0, 1))
    before = compute_iou(probabilities.argmax(-1) == 2, truth == 2)
    labels = fw.refine(image, probabilities=probabilities).labels
    assert compute_iou(labels == 2, truth == 2) > max(before, 0.9)


def test_channel_units_have_no_effect():
    rescaled = IMAGE * [1e-6, 1, 1e6] + [800, -1e4, 0]
    expected = fw.refine(IMAGE, logits=LOGITS).labels
    assert_array_equal(fw.refine(rescaled, logits=LOGITS).labels, expected)
    assert np.mean(expected == TRUTH) > 0.99


def test_small_object_is_refined_as_in_crop():
    truth, rough = make_ball((500, 500), 60, 20), make_ball((500, 500), (66, 64), 20)
    rng = np.random.default_rng(0)
    image = np.where(truth, rng.normal(150, 4, truth.shape), rng.normal(3, 1, truth.shape))
    crop = np.s_[:160, :160]
    expected = compute_iou(fw.refine(image[crop], labels=rough[crop]).labels == 1, truth[crop])
    assert compute_iou(fw.refine(image, labels=rough).labels == 1, truth) > expected - 0.01 > 0.95


def test_thin_structures_survive_coarse_scores():
    image, truth = make_line_network(width=4)
    coarse = truth.reshape(40, 4, 40, 4).mean((1, 3)) * 0.7 + 0.1
    before = fw.refine(image, probabilities=coarse, parameters=fw.Parameters([], max_iter=0))
    after = fw.refine(image, probabilities=coarse)
    assert compute_iou(after.labels == 1, truth) > compute_iou(before.labels == 1, truth)


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("kind", ["logits", "labels"])
def test_correct_sharp_scores_are_unharmed(kind, width):
    image, truth = make_line_network(width)
    scores = truth if kind == "labels" else ndimage.gaussian_filter(12.0 * truth - 6, 0.7)
    assert compute_iou(fw.refine(image, **{kind: scores}).labels == 1, truth) > 0.98


def test_noise_that_changes_no_label_does_not_erode_lines():
    image, truth = make_line_network(width=1)
    logits = 10 * truth - 5 + np.random.default_rng(1).normal(0, 1.4, truth.shape)
    assert compute_iou(fw.refine(image, logits=logits).labels == 1, truth) > 0.98


def test_visible_single_pixel_objects_are_preserved():
    labels = np.where(np.random.default_rng(0).random(TRUTH.shape) < 0.01, 3, TRUTH)
    image = np.where(labels[..., None] == 3, 255, IMAGE)
    assert_array_equal(fw.refine(image, labels=labels).labels, labels)


@pytest.mark.parametrize("width", [1, 3])
def test_speckle_is_removed_without_eroding_lines(width):
    image, truth = make_line_network(width)
    labels = truth ^ (np.random.default_rng(1).random(truth.shape) < 0.005)
    assert compute_iou(labels, truth) < 0.98
    assert compute_iou(fw.refine(image + 30 * ~truth, labels=labels).labels == 1, truth) > 0.98


def test_one_hot_probabilities_are_refined_as_labels():
    rough = np.roll(TRUTH, 3, axis=0)
    labels = fw.refine(IMAGE, probabilities=np.eye(3)[rough]).labels
    assert_array_equal(labels, fw.refine(IMAGE, labels=rough).labels)
    assert np.mean(labels == TRUTH) > 0.995


@pytest.mark.parametrize("resampling", ["NEAREST", "BILINEAR", "BICUBIC"])
@pytest.mark.parametrize("scale", [1, 3])
def test_labels_are_independent_of_upsampling_and_image_size(resampling, scale):
    coarse = LOGITS[2::4, 2::4]
    image = IMAGE.repeat(scale, 0).repeat(scale, 1)
    planes = [Image.fromarray(plane) for plane in np.moveaxis(coarse, -1, 0)]
    logits = [plane.resize(image.shape[1::-1], Image.Resampling[resampling]) for plane in planes]
    labels = fw.refine(image, logits=np.array(logits)).labels[scale // 2 :: scale, ::scale]
    assert np.mean(labels == fw.refine(IMAGE, logits=coarse, label_axis=-1).labels) > 0.99


def test_noisy_scores_are_denoised():
    logits = 2 * np.eye(3)[TRUTH] + np.random.default_rng(0).normal(0, 1.5, LOGITS.shape)
    assert np.mean(logits.argmax(-1) == TRUTH) < 0.75
    assert np.mean(fw.refine(IMAGE, logits=logits).labels == TRUTH) > 0.99


def test_noise_is_recognized_in_repeated_slices():
    logits = 2 * np.eye(3)[TRUTH] + np.random.default_rng(0).normal(0, 1.5, LOGITS.shape)
    result = fw.refine(np.stack([IMAGE] * 2), logits=np.stack([logits] * 2), spacing=(1, 1, 1))
    assert np.mean(result.labels == TRUTH) > 0.98


def test_anisotropic_spacing_keeps_thick_slices_independent():
    shifts = (0, 9, 18)
    images, truths, logits = (
        np.stack([np.roll(array, shift, 1) for shift in shifts]) for array in (IMAGE, TRUTH, LOGITS)
    )
    result = fw.refine(images, logits=logits, spacing=(500, 1, 1))
    assert result.parameters.terms[1].sigma_space < 100
    assert np.mean(result.labels == truths) > 0.99


def test_many_bands_are_projected(backend):
    rng = np.random.default_rng(0)
    bands = rng.random((3, 60))[TRUTH] + rng.normal(0, 0.3, (*TRUTH.shape, 60))
    result = backend.refine(bands * rng.uniform(1, 1000, 60), logits=LOGITS)
    assert np.shape(result.parameters.image_gain) == (5, 60)
    assert np.mean(result.labels == TRUTH) > 0.99


def test_scribbles_spread_to_edges():
    scribbles = np.full(TRUTH.shape, 255)
    scribbles[19, 12:26], scribbles[34, 44:54], scribbles[3], scribbles[:, 34] = 1, 2, 0, 0
    scribbles[40, :34] = 0
    assert np.mean(fw.refine(IMAGE, labels=scribbles, ignore=255).labels == TRUTH) > 0.97


def test_unknown_region_receives_no_absent_label():
    labels = np.where(TRUTH == 2, 255, TRUTH)
    assert set(fw.refine(IMAGE, labels=labels, ignore=255, n_labels=4).labels.flat) == {0, 1}


@pytest.mark.parametrize("image", [IMAGE, np.zeros((48, 64)), np.ones((48, 64, 30))])
def test_single_label_is_preserved(image):
    assert (fw.refine(image, logits=LOGITS + np.array([0, 3.1, 0])).labels == 1).all()
