import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.special import expit, softmax
from skimage import data

import fieldwise as fw

IMAGE = data.astronaut()[40:280:6, 100:400:6].copy()
GRID = IMAGE.shape[:2]
# Multiples of 1/8, which every float dtype holds exactly.
LOGITS = (np.random.default_rng(0).integers(-12, 12, (*GRID, 4)) / 8).astype(np.float32)
FIXED = fw.Parameters.default()


def assert_same_result(actual, expected, atol=0):
    assert_allclose(actual.marginals, expected.marginals, atol=atol, rtol=0)
    if not atol:
        assert_array_equal(actual.labels, expected.labels)


def make_disc(shape, radius):
    offsets = np.indices(shape).T - np.array(shape) / 2
    return (np.linalg.norm(offsets, axis=-1) < radius).T


@pytest.mark.parametrize("shape", [(48, 60), (20, 24, 28)])
@pytest.mark.parametrize("kind", ["logits", "labels"])
def test_default_moves_displaced_boundary_onto_edge(backend, kind, shape):
    truth = make_disc(shape, 9)
    image = truth * 100 + np.random.default_rng(0).normal(0, 2, shape)
    rough = np.roll(truth, 2, axis=-1)
    scores = rough if kind == "labels" else rough - 0.5
    assert_array_equal(
        backend.refine(image, spacing=[1] * len(shape), **{kind: scores}).labels, truth
    )


def test_score_kinds_give_equal_results(backend):
    expected = backend.refine(IMAGE, logits=LOGITS)
    assert_same_result(backend.refine(IMAGE, energies=-LOGITS), expected)
    assert_same_result(backend.refine(IMAGE, energies=1e9 - LOGITS.astype(float)), expected)
    assert_same_result(
        backend.refine(IMAGE, probabilities=softmax(LOGITS, axis=-1)), expected, atol=1e-5
    )
    crf = fw.DenseCRF(-LOGITS, FIXED.terms, image=IMAGE, intensity_range=255)
    assert_same_result(
        backend.mean_field(crf), backend.refine(IMAGE, logits=LOGITS, parameters=FIXED)
    )
    assert_array_equal(expected.labels, expected.marginals.argmax(-1))


LAYOUTS = {
    "float64": lambda a: a.astype(float),
    "float16": lambda a: a.astype(np.float16),
    "big-endian": lambda a: a.astype(">f4"),
    "read-only": lambda a: np.broadcast_to(a, a.shape),
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "Fortran": np.asfortranarray,
    "planes": lambda a: np.moveaxis(np.moveaxis(a, -1, 0).copy(), 0, -1),
    "float16 planes": lambda a: LAYOUTS["planes"](a.astype(np.float16)),
    "lists": np.ndarray.tolist,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_refine_ignores_dtype_and_layout_and_preserves_inputs(backend, layout):
    image, logits = layout(IMAGE), layout(LOGITS)
    assert_same_result(backend.refine(image, logits=logits), backend.refine(IMAGE, logits=LOGITS))
    assert_array_equal(image, IMAGE)
    assert_array_equal(logits, LOGITS)


@pytest.mark.parametrize("image", [IMAGE * np.uint16(257), IMAGE / 255, IMAGE * 4.0 - 1000])
@pytest.mark.parametrize("parameters", [None, FIXED])
def test_default_is_invariant_to_image_units(backend, image, parameters):
    actual = backend.refine(image, logits=LOGITS, parameters=parameters)
    expected = backend.refine(IMAGE, logits=LOGITS, parameters=parameters)
    assert_array_equal(actual.labels, expected.labels)


@pytest.mark.parametrize("parameters", [None, FIXED])
def test_outlier_does_not_set_intensity_scale(backend, parameters):
    image = IMAGE.astype(np.float32)
    image[3, 3] = 1e30
    actual = backend.refine(image, logits=LOGITS, parameters=parameters)
    expected = backend.refine(IMAGE, logits=LOGITS, parameters=parameters)
    assert np.mean(actual.labels == expected.labels) > 0.99


def test_constant_alpha_channel_has_no_effect(backend):
    rgba = np.dstack([IMAGE // 2, np.full(GRID, 255, np.uint8)])
    assert_same_result(
        backend.refine(rgba, logits=LOGITS), backend.refine(IMAGE // 2, logits=LOGITS)
    )


def run_on_explicit_features(*features):
    terms = [fw.Gaussian(np.dstack(features), 3)]
    return fw.mean_field(fw.DenseCRF(-LOGITS, terms), filter="exact")


@pytest.mark.parametrize("channels", [1, 3, 14])
def test_appearance_features_follow_sigmas_and_spacing(backend, channels):
    image = np.random.default_rng(1).random((*GRID, channels))
    sigma_color = np.linspace(1, 2, channels)
    y, x = np.indices(GRID)
    crf = fw.DenseCRF(
        -LOGITS, [fw.Appearance((4, 9), sigma_color, 3)], image=image.squeeze(), spacing=(2, 0.5)
    )
    assert_same_result(
        backend.mean_field(crf, filter="exact"),
        run_on_explicit_features(y / 2, x / 18, image / sigma_color),
        1e-9,
    )


def test_transform_multiplies_scaled_features_in_axis_order(backend):
    transform = np.random.default_rng(1).normal(size=(3, 5))
    crf = fw.DenseCRF(-LOGITS, [fw.Appearance(9, 30, 3, transform=transform)], image=IMAGE)
    scaled = np.dstack([*np.indices(GRID) / 9, IMAGE / 30])
    assert_same_result(
        backend.mean_field(crf, filter="exact"),
        run_on_explicit_features(scaled @ transform.T),
        1e-9,
    )


def test_identity_transform_has_no_effect(backend):
    plain, transformed = (
        backend.refine(
            IMAGE, logits=LOGITS, parameters=fw.Parameters([fw.Appearance(9, 30, 3, transform=t)])
        )
        for t in (None, np.eye(5))
    )
    assert_same_result(transformed, plain)


def test_default_sigmas_scale_with_spacing(backend):
    assert_same_result(
        backend.refine(IMAGE, logits=LOGITS, spacing=(32, 32)), backend.refine(IMAGE, logits=LOGITS)
    )


def test_refine_accepts_leading_label_and_channel_axes(backend):
    expected = backend.refine(IMAGE, logits=LOGITS)
    actual = backend.refine(
        IMAGE.transpose(2, 0, 1), logits=LOGITS.transpose(2, 0, 1), channel_axis=0
    )
    assert_array_equal(actual.marginals, expected.marginals.transpose(2, 0, 1))
    with pytest.raises(fw.FieldwiseError, match="label_axis"):
        backend.refine(IMAGE[:4, :4], logits=LOGITS[:4, :4])


@pytest.mark.parametrize("coarse_shape", [(5, 7), (5, 6), (20, 25), (1, 1)])
def test_upsampling_matches_pillow(backend, coarse_shape):
    coarse = LOGITS[: coarse_shape[0], : coarse_shape[1]].transpose(2, 0, 1)
    fine = np.array([Image.fromarray(p).resize(GRID[::-1], Image.BILINEAR) for p in coarse])
    actual = backend.refine(IMAGE, logits=coarse, label_axis=0, parameters=FIXED)
    assert_same_result(actual, backend.refine(IMAGE, logits=fine, parameters=FIXED), 1e-4)


def test_upsampling_keeps_forbidden_labels_forbidden(backend):
    energies = np.zeros((10, 13, 2))
    energies[:5, :, 0] = np.inf
    result = backend.refine(IMAGE, energies=energies, label_axis=-1)
    assert (result.marginals[:20, :, 0] == 0).all()
    assert (result.marginals[24:, :, 0] > 0).all()


@pytest.mark.parametrize("shape", [GRID, (6, 7, 8)])
def test_sigmoid_channel_gives_two_labels(backend, shape):
    image, z = np.random.default_rng(0).normal(size=(2, *shape))
    spacing = np.ones(len(shape))
    expected = backend.refine(image, logits=np.stack([0 * z, z], -1))
    assert_same_result(backend.refine(image, logits=z, spacing=spacing), expected)
    assert_same_result(backend.refine(image, logits=z[..., None], spacing=spacing), expected)
    assert_same_result(
        backend.refine(image, probabilities=expit(z), spacing=spacing), expected, 1e-4
    )
    assert backend.refine(image, logits=z[None], spacing=spacing).marginals.shape == (2, *shape)


def test_only_infinite_energy_forbids_label(backend):
    flat, one_hot = np.zeros((9, 9)), np.eye(2)[np.pad([[1]], 4)]
    strong = fw.Parameters([fw.Smoothness(3, 300)])
    with np.errstate(divide="ignore"):
        logs = np.log(one_hot)
    assert not backend.refine(flat, probabilities=one_hot, parameters=strong).labels.any()
    assert not backend.refine(flat, logits=logs, parameters=strong).labels.any()
    assert not backend.refine(
        flat, logits=logs[..., 1] - logs[..., 0], parameters=strong
    ).labels.any()
    assert_array_equal(backend.refine(flat, energies=-logs, parameters=strong).marginals, one_hot)


def test_unknown_labels_are_filled_at_any_distance(backend):
    image = np.zeros((8, 1500))
    labels = np.full(image.shape, 255, np.uint8)
    labels[:, :3], labels[:, -3:] = 0, 2
    actual = backend.refine(image, labels=labels, n_labels=3, ignore=255).labels
    assert (actual[:, :600] == 0).all()
    assert (actual[:, 900:] == 2).all()


@pytest.mark.parametrize("nodata", [-3.4e38, np.nan, np.inf])
def test_masked_pixels_have_no_influence(backend, nodata):
    mask = make_disc(GRID, 17)
    image, logits = IMAGE.astype(np.float32), LOGITS.copy()
    image[~mask] = logits[~mask] = nodata
    actual, clean = (
        backend.refine(image, logits=logits, mask=mask),
        backend.refine(IMAGE, logits=LOGITS, mask=mask),
    )
    assert_array_equal(actual.marginals[mask], clean.marginals[mask])
    assert_allclose(actual.marginals[~mask], 0.25)
    assert_allclose(clean.marginals[~mask], softmax(LOGITS[~mask], axis=-1), atol=1e-6)


def test_mask_equals_model_of_included_points(backend):
    mask = make_disc(GRID, 17)
    masked = fw.DenseCRF(-LOGITS, [fw.Appearance(8, 16, 5)], image=IMAGE, mask=mask)
    features = np.dstack([*np.indices(GRID)[::-1] / 8, IMAGE / 16])[mask]
    points = fw.DenseCRF(-LOGITS[mask], [fw.Gaussian(features, 5)])
    actual, expected = (
        backend.mean_field(crf, update="cccp", objective=True) for crf in (masked, points)
    )
    assert_allclose(actual.marginals[mask], expected.marginals, atol=1e-4)
    assert_allclose(actual.objective, expected.objective, rtol=1e-5)


def test_empty_mask_preserves_scores(backend):
    result = backend.refine(IMAGE, logits=LOGITS, mask=np.zeros(GRID, bool))
    assert_array_equal(result.labels, LOGITS.argmax(-1))


@pytest.mark.parametrize("shape", [(1, 1), (1, 17), (33, 1)])
def test_refine_accepts_degenerate_shapes(backend, shape):
    image = np.zeros((*shape, 3))
    assert (backend.refine(image, logits=np.tile([0, 0, 1, 0], (*shape, 1))).labels == 2).all()
    assert (backend.refine(image, energies=np.ones((*shape, 1))).marginals == 1).all()
    assert (backend.refine(image, labels=np.zeros(shape), n_labels=1).marginals == 1).all()


def replace_pixel(array, value):
    changed = array.astype(np.float32)
    changed[7, 9] = value
    return changed


def make_arguments(*terms):
    return {"logits": LOGITS, "parameters": fw.Parameters(terms)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"logits": LOGITS, "energies": LOGITS}, "exactly one"),
        ({"probabilities": LOGITS}, "logits="),
        ({"probabilities": 0 * LOGITS[::4, ::4] + 7, "label_axis": -1}, "has 7. For raw"),
        ({"logits": LOGITS, "parameters": "deeplab"}, r"Parameters\.preset.*Parameters\.load"),
        ({"logits": LOGITS, "parameters": [fw.Smoothness(1, 1)]}, r"Parameters\(terms\)"),
        (
            {"image": np.moveaxis(IMAGE, -1, 0), "logits": LOGITS[::4, ::4], "label_axis": -1},
            "Pass channel_axis=0",
        ),
        ({"logits": "scores.npy"}, "logits must be an array of real numbers"),
        ({"logits": LOGITS.transpose(1, 0, 2)}, "does not fit"),
        ({"logits": LOGITS[::4, ::4]}, "label_axis"),
        ({"logits": LOGITS[::4, ::4].transpose(1, 0, 2), "label_axis": -1}, "swapped"),
        ({"logits": LOGITS, "label_axis": 3}, "label_axis=3"),
        ({"logits": replace_pixel(LOGITS, [0, np.nan, 0, 0])}, r"NaN at pixel \(7, 9\)"),
        ({"probabilities": replace_pixel(0 * LOGITS, np.nan)}, r"NaN at pixel \(7, 9\)"),
        ({"energies": replace_pixel(LOGITS, np.inf)}, r"every label at pixel \(7, 9\)"),
        ({"energies": replace_pixel(LOGITS, -np.inf)}, r"-inf at pixel \(7, 9\)"),
        ({"logits": LOGITS, "image": replace_pixel(IMAGE, np.nan)}, r"image.*\(7, 9\)"),
        ({"logits": LOGITS, "image": np.ones((*GRID, 15)), "parameters": FIXED}, "limit is 16"),
        ({"logits": np.ones((*GRID, 1025))}, "1,025 labels"),
        ({"probabilities": np.full((*GRID, 2), 0.01)}, "multilabel.*background"),
        ({"logits": LOGITS[:16, :16], "label_axis": -1}, 'resize="stretch"'),
        ({"logits": LOGITS, "resize": "crop"}, "resize must be one of"),
        ({"probabilities": expit(LOGITS), "background": 1}, "background must be"),
        ({"logits": LOGITS, "background": 0, "multilabel": True}, "only one"),
        ({"labels": np.ones(GRID), "multilabel": True}, "not to labels"),
        ({"labels": np.ones(GRID), "ignore": 1}, "Every label is unknown"),
        ({"labels": replace_pixel(np.ones(GRID), 65535)}, "ignore=65535"),
        ({"logits": LOGITS, "init": LOGITS[..., :2]}, "init must hold"),
        ({"image": [IMAGE] * 2, "logits": [LOGITS] * 2}, "batch_axis.*spacing"),
        ({"image": [IMAGE] * 2, "logits": [LOGITS] * 3, "batch_axis": 0}, r"lengths \[2, 3\]"),
        ({"logits": LOGITS, "mask": np.ones(3)}, "mask has shape"),
        ({"logits": LOGITS, "spacing": (1, 0)}, "spacing"),
        ({"labels": replace_pixel(np.ones(GRID), 255), "n_labels": 2}, r"\(7, 9\).*ignore"),
        ({"labels": replace_pixel(np.ones(GRID), 255)}, "ignore=255"),
        ({"labels": replace_pixel(np.ones(GRID), 0.5)}, "must hold integers"),
        (make_arguments(fw.Smoothness(1e-10, 1)), "this sigma"),
        (make_arguments(fw.Smoothness((1, 2, 3), 1)), "sigma has 3 entries"),
        (make_arguments(fw.Appearance(1, (1, 2), 1)), "sigma_color has 2 entries"),
        (make_arguments(fw.Smoothness(1, [1, 2])), "for 2 labels, but logits has 4"),
        (make_arguments(fw.Smoothness(1, 1, transform=np.eye(3))), "transform has 3 columns"),
    ],
)
def test_refine_rejects_invalid_input(backend, arguments, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        backend.refine(**{"image": IMAGE} | arguments)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: fw.Smoothness(0, 1), "sigma"),
        (lambda: fw.Appearance(-1, 1, 1), "sigma_space"),
        (lambda: fw.Appearance(1, np.nan, 1), "sigma_color"),
        (lambda: fw.Smoothness(1, np.inf), "compatibility"),
        (lambda: fw.Smoothness(1, [[0, 1], [2, 0]]), "symmetric"),
        (lambda: fw.Smoothness(1, 1, normalization="both"), "normalization"),
        (lambda: fw.Parameters([], max_iter=-1), "max_iter"),
        (lambda: fw.Parameters([], update="newton"), "update"),
        (lambda: fw.Parameters(fw.Smoothness(1, 1)), "list of"),
        (lambda: fw.DenseCRF(LOGITS, [fw.Appearance(1, 1, 1)]), "needs an image"),
        (lambda: fw.DenseCRF(LOGITS.T, [], image=IMAGE), "label axis"),
        (lambda: fw.DenseCRF(replace_pixel(LOGITS, np.nan), []), r"NaN at pixel \(7, 9\)"),
    ],
)
def test_constructors_reject_invalid_arguments(create, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        create()


@pytest.mark.parametrize(
    ("image_shape", "options", "message"),
    [
        ((8, 9, 10**6), {}, "1,000,000 channels"),
        ((8, 9, 3), {"parameters": fw.Parameters([fw.Smoothness(1, 1)] * 33)}, "33 pairwise terms"),
        ((10**12, 8, 9, 3), {"batch_axis": 0}, "GB of memory"),
    ],
)
def test_refine_rejects_input_past_a_limit(image_shape, options, message):
    image, logits = np.broadcast_to(0.0, image_shape), np.broadcast_to(0.0, (*image_shape[:-1], 2))
    with pytest.raises(fw.TooLargeError, match=message):
        fw.refine(image, logits=logits, channel_axis=-1, **options)


def test_refine_rejects_job_larger_than_memory(backend):
    image = np.broadcast_to(np.uint8(0), (10**6, 10**6, 3))
    with pytest.raises(fw.TooLargeError, match=r"GB.*tiles"):
        backend.refine(image, logits=np.broadcast_to(0.0, (10**6, 10**6, 21)))


def test_model_copies_its_inputs(backend):
    image, unary = IMAGE.copy(), -LOGITS
    crf = fw.DenseCRF(unary, [fw.Appearance(8, 16, 5)], image=image)
    before = backend.mean_field(crf)
    image[:], unary[:] = 0, 0
    assert_same_result(backend.mean_field(crf), before)


@pytest.mark.parametrize("update", ["concave", "cccp"])
def test_result_is_independent_of_thread_count(backend, update):
    image = data.coffee()
    parameters = replace(fw.Parameters.automatic(), update=update, max_iter=2)
    logits = np.random.default_rng(0).normal(size=(4, 50, 75))
    one, *others = (
        backend.refine(image, logits=logits, label_axis=0, parameters=parameters, threads=threads)
        for threads in (1, 2, 7)
    )
    for other in others:
        assert_same_result(other, one)


def refine_rows(rows):
    return fw.refine(np.tile(IMAGE, (rows, 2, 1)), logits=np.tile(LOGITS, (rows, 2, 1)), threads=2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_concurrent_and_forked_calls_match_serial_calls():
    sizes = [1, 3, 3, 5] * 2
    pools = [ThreadPoolExecutor(8)]
    expected = list(map(refine_rows, sizes))
    if "fork" in multiprocessing.get_all_start_methods():
        pools.append(multiprocessing.get_context("fork").Pool(2))
    for pool in pools:
        with pool:
            for actual, expected_result in zip(pool.map(refine_rows, sizes), expected, strict=True):
                assert_same_result(actual, expected_result)
