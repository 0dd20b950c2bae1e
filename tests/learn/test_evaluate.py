from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

import fieldwise as fw
from tests.support.blobs import create_labeled_image


def create_sample(seed, n_labels=4):
    image, truth, logits = create_labeled_image(seed, n_labels)
    return fw.Sample(image, truth, logits=logits)


def compute_boundary_iou(predictions, truths, n_labels, width):
    """Cheng et al.'s definition, by binary erosion of each class's mask."""
    counts = np.zeros((2, n_labels))
    for predicted, truth in zip(predictions, truths, strict=True):
        structure = np.ones((2 * width + 1,) * truth.ndim)
        for label in range(n_labels):
            a, b = (
                mask & ~ndimage.binary_erosion(mask, structure, border_value=1) & (truth != 255)
                for mask in (predicted == label, truth == label)
            )
            counts[:, label] += (a & b).sum(), (a | b).sum()
    return 100 * counts[0] / counts[1]


@pytest.mark.parametrize("width", [1, 3, 7])
def test_boundary_iou_matches_binary_erosion(width):
    samples = [create_sample(seed) for seed in range(3)]
    report = fw.evaluate(samples, boundary_width=width)
    predictions = {
        "no CRF": [sample.logits.argmax(-1) for sample in samples],
        "defaults": [fw.refine(sample.image, logits=sample.logits).labels for sample in samples],
    }
    for name, labels in predictions.items():
        expected = compute_boundary_iou(labels, [sample.truth for sample in samples], 4, width)
        assert_allclose(report.boundary_iou[name], expected)
        assert f"{expected.mean():.1f}" in str(report).splitlines()[-2]


def test_boundary_iou_of_a_volume_matches_binary_erosion():
    logits = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(9, 14, 12, 2)), 1.5)
    truth = np.roll(logits.argmax(-1), 1, 0)
    sample = fw.Sample(truth, truth, logits=logits, spacing=(1, 1, 1))
    expected = compute_boundary_iou([logits.argmax(-1)], [truth], 2, 1)
    assert_allclose(fw.evaluate([sample], boundary_width=1).boundary_iou["no CRF"], expected)


def test_boundary_iou_is_nan_without_boundaries():
    truth = np.zeros((8, 8), int)
    report = fw.evaluate([fw.Sample(truth, truth, logits=truth - 3.0)])
    assert report.mean_iou["defaults"] == 100
    assert np.isnan(report.mean_boundary_iou["defaults"])
    assert str(report).splitlines()[-2].split() == ["mean", "100.0", "100.0", "-", "-"]


def create_black_and_white_samples():
    """Return two-class samples with 0/1 truths, and the same with 0/255. The first is all 0."""
    samples = [create_sample(seed, 2) for seed in range(4)]
    samples = [replace(s, truth=(s.truth == 1) & (k > 0)) for k, s in enumerate(samples)]
    return samples, [replace(s, truth=s.truth * np.uint8(255)) for s in samples]


def test_truths_of_0_and_255_are_two_classes():
    samples, scaled = create_black_and_white_samples()
    assert str(fw.evaluate(scaled)) == str(fw.evaluate(samples))
    assert fw.fit(scaled, max_iter=4).parameters == fw.fit(samples, max_iter=4).parameters


def test_explicit_ignore_overrides_the_two_class_reading():
    samples, scaled = create_black_and_white_samples()
    unlabeled = [replace(s, truth=np.ma.array(0 * s.truth, mask=s.truth)) for s in samples]
    assert str(fw.evaluate(scaled, ignore=255)) == str(fw.evaluate(unlabeled))


def test_truths_of_0_and_255_are_rejected_for_more_than_two_labels():
    sample = create_sample(0)
    with pytest.raises(fw.FieldwiseError, match="ignore"):
        fw.evaluate([replace(sample, truth=(sample.truth == 1) * 255)])


@pytest.mark.parametrize("container", [list, iter])
def test_masked_truth_is_ignored(container):
    sample = create_sample(0)
    is_ignored = sample.truth == 255
    masked = replace(
        sample, truth=np.ma.array(np.where(is_ignored, 77, sample.truth), mask=is_ignored)
    )
    assert str(fw.evaluate(container([masked]))) == str(fw.evaluate([sample]))
