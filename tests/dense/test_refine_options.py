"""Multilabel and background scores, resizing, masked arrays, class ids, init and callback."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage
from scipy.special import expit

import fieldwise as fw
from tests.support.scenes import compute_iou, make_scene

IMAGE, TRUTH, LOGITS = make_scene()
COARSE = LOGITS[2::4, 2::4]
NO_CRF = fw.Parameters([], max_iter=0)


@pytest.mark.parametrize("label_axis", [0, -1])
def test_multilabel_refines_each_channel_separately(backend, label_axis):
    masks = expit(4 * np.stack([COARSE[..., 1], COARSE[..., 2], 3 - COARSE[..., 0]]) - 6)
    options = {"label_axis": label_axis, "multilabel": True}
    result = backend.refine(IMAGE, probabilities=np.moveaxis(masks, 0, label_axis), **options)
    labels, marginals = (np.moveaxis(a, label_axis, 0) for a in (result.labels, result.marginals))
    for index, truth in enumerate([TRUTH == 1, TRUTH == 2, TRUTH > 0]):
        expected = backend.refine(IMAGE, probabilities=masks[index], parameters=result.parameters)
        assert_allclose(marginals[index], expected.marginals[..., 1], atol=1e-4)
        assert compute_iou(labels[index] == 1, truth) > 0.97


@pytest.mark.parametrize("n_maps", [1, 2])
def test_background_is_prepended_as_label_zero(backend, n_maps):
    maps = LOGITS[..., 1 : 1 + n_maps] / 3
    scores = np.dstack([np.full(TRUTH.shape, 0.4), maps])
    expected = backend.refine(IMAGE, probabilities=scores / scores.sum(-1, keepdims=True))
    actual = backend.refine(IMAGE, probabilities=maps, background=0.4)
    assert_allclose(actual.marginals, expected.marginals, atol=1e-4)
    logits = backend.refine(IMAGE, logits=maps, background=0.4, parameters=NO_CRF)
    assert_array_equal(logits.labels, scores.argmax(-1))


@pytest.mark.parametrize(("resize", "size"), [("stretch", (64, 48)), ("pad", (64, 64))])
def test_resize_matches_pillow(backend, resize, size):
    square = np.random.default_rng(0).normal(size=(3, 16, 16)).astype(np.float32)
    planes = np.array([Image.fromarray(plane).resize(size, Image.BILINEAR) for plane in square])
    actual = backend.refine(IMAGE, logits=square, label_axis=0, resize=resize, parameters=NO_CRF)
    expected = backend.refine(IMAGE, logits=planes[:, :48], parameters=NO_CRF)
    assert_allclose(actual.marginals, expected.marginals, atol=1e-5)


def test_coarse_single_map_is_upsampled(backend):
    expected = backend.refine(IMAGE, logits=COARSE[None, ..., 1] - 1.5, label_axis=0)
    assert_array_equal(backend.refine(IMAGE, logits=COARSE[..., 1] - 1.5).labels, expected.labels)


@pytest.mark.parametrize("ignore", [None, 255])
def test_coarse_labels_are_upsampled(backend, ignore):
    labels = TRUTH[2::4, 2::4].copy()
    labels[0, :3] = ignore or 0
    assert np.mean(backend.refine(IMAGE, labels=labels, ignore=ignore).labels == TRUTH) > 0.995


@pytest.mark.parametrize("nodata", [(9999, -9999, 0), np.nan, -np.inf])
def test_masked_coarse_scores_have_no_influence(backend, nodata):
    mask, logits = np.ones(TRUTH.shape, bool), COARSE.copy()
    mask[16:28, 24:40], logits[4:7, 6:10] = False, nodata
    actual = backend.refine(IMAGE, logits=logits, label_axis=-1, mask=mask)
    expected = backend.refine(IMAGE, logits=COARSE, label_axis=-1, mask=mask)
    assert_array_equal(actual.marginals[mask], expected.marginals[mask])


def test_coarse_nan_outside_mask_is_rejected(backend):
    mask, logits = np.ones(TRUTH.shape, bool), COARSE.copy()
    mask[0], logits[4, 6] = False, np.nan
    with pytest.raises(fw.FieldwiseError, match="NaN"):
        backend.refine(IMAGE, logits=logits, label_axis=-1, mask=mask)


@pytest.mark.parametrize(("kind", "sign"), [("logits", -1), ("energies", 1)])
def test_coarse_infinite_scores_are_accepted(backend, kind, sign):
    scores = np.where(np.eye(2)[np.tile([0, 0, 1, 1], (3, 1))], 0, sign * np.inf)
    labels = backend.refine(IMAGE, label_axis=-1, **{kind: scores}).labels
    assert (labels[:, :24] == 0).all()
    assert (labels[:, 40:] == 1).all()


@pytest.mark.parametrize("masked_argument", ["image", "logits", "coarse", "mask"])
def test_masked_array_equals_mask(backend, masked_argument):
    mask = np.ones(TRUTH.shape, bool)
    mask[:, 48:] = False
    plain = {"image": IMAGE, "logits": COARSE if masked_argument == "coarse" else LOGITS}
    if masked_argument == "mask":
        masked = {"mask": np.ma.array(np.ones_like(mask), mask=~mask)}
    else:
        name = "image" if masked_argument == "image" else "logits"
        values = plain[name].astype(np.float32)
        values[:, values.shape[1] * 3 // 4 :, 1] = -9999
        masked = {name: np.ma.masked_equal(values, -9999)}
    actual = backend.refine(**plain | masked, label_axis=-1)
    expected = backend.refine(**plain, mask=mask, label_axis=-1)
    assert_array_equal(actual.marginals[mask], expected.marginals[mask])


def test_masked_labels_are_unknown(backend):
    labels = TRUTH.copy()
    labels[10:30, 10:14] = 200
    actual = backend.refine(IMAGE, labels=np.ma.masked_equal(labels, 200))
    assert_array_equal(actual.marginals, backend.refine(IMAGE, labels=labels, ignore=200).marginals)


@pytest.mark.parametrize("ids", [(0, 1000, 26001), (0, 128, 255), (7, 9, 2**32 - 2)])
def test_sparse_class_ids_are_preserved(backend, ids):
    rough = np.roll(TRUTH, 3, axis=0)
    result = backend.refine(IMAGE, labels=np.array(ids, np.uint32)[rough])
    expected = backend.refine(IMAGE, labels=rough)
    assert_array_equal(result.class_ids, ids)
    assert_array_equal(result.labels, np.take(ids, expected.labels))
    assert_array_equal(result.marginals, expected.marginals)


@pytest.mark.parametrize(
    "convert",
    [lambda a: a[..., None], lambda a: a[None, ..., None], lambda a: a * 0.99998],
    ids=["trailing axis", "both axes", "rounding"],
)
def test_labels_accept_singleton_axes_and_rounding_errors(backend, convert):
    mask = np.ones((*TRUTH.shape, 1))
    assert_array_equal(backend.refine(IMAGE, labels=convert(TRUTH), mask=mask).labels, TRUTH)


def test_cubic_overshoot_is_accepted(backend):
    truth = np.zeros((48, 64), bool)
    truth[20:28, 20:28] = True
    overshot = ndimage.zoom(0.01 + 0.98 * truth[::4, ::4], 4, grid_mode=True, mode="nearest")
    assert overshot.max() > 1.2
    assert (
        compute_iou(backend.refine(150.0 * truth, probabilities=overshot).labels == 1, truth) > 0.9
    )


@pytest.mark.parametrize("multilabel", [False, True])
def test_init_continues_earlier_result(backend, multilabel):
    options = {"logits": np.moveaxis(LOGITS - 1.5, -1, 0), "multilabel": multilabel}
    two, four = (replace(fw.Parameters.automatic(), max_iter=count) for count in (2, 4))
    earlier = backend.refine(IMAGE, parameters=two, **options)
    continued = backend.refine(IMAGE, parameters=two, init=earlier, **options)
    expected = backend.refine(IMAGE, parameters=four, **options)
    assert_allclose(continued.marginals, expected.marginals, atol=1e-4)


def test_callback_receives_each_iteration_and_can_stop(backend, capsys):
    results = []

    def record_result(result):
        results.append(result)
        return result.n_iter == 3

    planes = np.moveaxis(LOGITS, -1, 0)
    final = backend.refine(IMAGE, logits=planes, callback=record_result, progress=True)
    assert (final.n_iter, final.status, len(results)) == (3, "stopped", 3)
    assert_array_equal(results[-1].marginals, final.marginals)
    first = backend.refine(IMAGE, logits=planes, parameters=replace(final.parameters, max_iter=1))
    assert_allclose(results[0].marginals, first.marginals, atol=1e-4)
    assert "mean field" in capsys.readouterr().err
