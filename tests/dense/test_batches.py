import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fieldwise as fw
from tests.support.scenes import make_scene

IMAGE, LOGITS = np.random.default_rng(0).random((2, 12, 16, 3), np.float32)
PLANES = np.moveaxis(LOGITS, -1, 0)
VOLUME = np.random.default_rng(1).random((5, 6, 7), np.float32)


@pytest.mark.parametrize(
    ("image", "name", "scores", "label_axis"),
    [
        (IMAGE, "logits", LOGITS, None),
        (IMAGE, "logits", PLANES, None),
        (IMAGE, "logits", PLANES[:1], None),
        (IMAGE, "logits", PLANES[:, ::2, ::2], 0),
        (IMAGE, "logits", LOGITS[::2, ::2], 2),
        (IMAGE, "labels", LOGITS.argmax(axis=-1), None),
        (IMAGE[..., 0], "probabilities", PLANES / PLANES.sum(0), None),
        (VOLUME, "logits", VOLUME[None], None),
    ],
)
def test_leading_axis_of_length_one_is_dropped(backend, image, name, scores, label_axis):
    plain = backend.refine(image, label_axis=label_axis, **{name: scores})
    axis = None if label_axis is None else label_axis + 1
    batched = backend.refine(image, label_axis=axis, **{name: scores[None]})
    assert_array_equal(batched.marginals, plain.marginals, strict=True)


SCENES = [make_scene(seed=seed, shift=shift) for seed, shift in enumerate((1, 3, 5))]
IMAGES, _, BATCH_LOGITS = map(np.stack, zip(*SCENES, strict=True))


@pytest.mark.parametrize(("batch_axis", "channel_axis"), [(0, 1), (0, -1), (-1, 0), (1, 0)])
def test_batch_equals_separate_images(backend, batch_axis, channel_axis):
    axes = (batch_axis, channel_axis)
    images, logits = (np.moveaxis(array, (0, -1), axes) for array in (IMAGES, BATCH_LOGITS))
    result = backend.refine(
        images, logits=logits, batch_axis=batch_axis, channel_axis=channel_axis, label_axis=axes[1]
    )
    marginals = np.moveaxis(result.marginals, axes, (0, -1))
    assert_array_equal(np.moveaxis(result.labels, batch_axis, 0), marginals.argmax(-1))
    for index, (image, _, logits) in enumerate(SCENES):
        assert_allclose(marginals[index], backend.refine(image, logits=logits).marginals, atol=1e-4)


def test_batch_parameters_reproduce_result(backend):
    options = {"logits": BATCH_LOGITS, "batch_axis": 0}
    result = backend.refine(IMAGES, **options)
    assert len(set(result.parameters)) == 3
    repeated = backend.refine(IMAGES, parameters=result.parameters, **options)
    assert_allclose(repeated.marginals, result.marginals, atol=1e-4)
    with pytest.raises(fw.FieldwiseError, match="parameters is for 2 images"):
        backend.refine(IMAGES, parameters=result.parameters[:2], **options)


@pytest.mark.parametrize("is_shared", [False, True])
def test_batch_accepts_shared_or_separate_masks(backend, is_shared):
    masks = np.random.default_rng(0).random(IMAGES.shape[:-1]) < 0.9
    mask = masks[1] if is_shared else masks
    result = backend.refine(IMAGES, logits=BATCH_LOGITS, mask=mask, batch_axis=0)
    expected = backend.refine(IMAGES[1], logits=BATCH_LOGITS[1], mask=masks[1])
    assert_allclose(result.marginals[1], expected.marginals, atol=1e-4)


@pytest.mark.parametrize("ids", [(0, 1, 2), (0, 1000, 26001)])
def test_batch_numbers_classes_once(backend, ids):
    truth = SCENES[0][1]
    labels = np.take(ids, [truth, truth % 2, 0 * truth])
    result = backend.refine(IMAGES, labels=labels, batch_axis=0)
    assert result.marginals.shape == (*labels.shape, 3)
    assert_array_equal(result.labels, labels)
