import numpy as np
import pytest

import fieldwise as fw
from fieldwise.pipeline.changes import select_best_labels


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("tile", [None, 12])
@pytest.mark.parametrize(
    ("kind", "label_axis", "stride"),
    [("logits", 0, 1), ("logits", 2, 1), ("energies", 0, 1), ("logits", 2, 2)],
)
def test_report_counts_the_differences_from_no_crf(kind, label_axis, stride, tile):
    rng = np.random.default_rng(0)
    image, mask = rng.random((20, 24)), rng.random((20, 24)) < 0.9
    scores = np.moveaxis(rng.normal(size=(20 // stride, 24 // stride, 4)), -1, label_axis)
    for name, values in (("image", image), ("mask", mask), ("scores", scores)):
        np.save(f"{name}.npy", values)
    options = {"label_axis": label_axis, "parameters": fw.Parameters([fw.Smoothness(1, 3)])}
    report = fw.refine_file(
        "image.npy", **{kind: "scores.npy"}, mask="mask.npy", output="out.npy", tile=tile, **options
    )
    options["parameters"] = fw.Parameters([], max_iter=0)
    before = fw.refine(image, **{kind: scores}, mask=mask, **options).labels[mask]
    after = np.load("out.npy")[mask]
    assert 0 < report.relabeled_fraction == np.mean(before != after)
    assert report.areas == {k: (np.sum(before == k), np.sum(after == k)) for k in range(4)}


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.uint8])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("label_axis", [0, 1, 2])
def test_best_labels_equal_the_first_argmax(dtype, order, label_axis):
    scores = np.random.default_rng(0).integers(200, size=(300, 5, 7)).astype(dtype)
    scores = np.array(np.moveaxis(scores, 0, label_axis), order=order)
    arguments = {"label_axis": label_axis, "multilabel": False, "background": None}
    for kind, select in (("logits", np.argmax), ("energies", np.argmin)):
        actual = select_best_labels(arguments | {kind: scores}, (5, 7))
        np.testing.assert_array_equal(actual, select(scores, label_axis))
