import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fieldwise.plot import plot_refinement, plot_report


def get_panels(figure):
    return [np.asarray(axes.images[0].get_array()) for axes in figure.axes]


def create_labels():
    before = np.zeros((12, 16), int)
    before[3:8, 3:8] = 1
    return before, np.roll(before, 2, axis=1)


def test_plot_refinement_leaves_the_background_untinted():
    image = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    labelings = create_labels()
    _, *panels, _ = get_panels(plot_refinement(image, *labelings))
    for panel, labels in zip(panels, labelings, strict=True):
        assert_array_equal(np.isclose(panel, image / 255).all(axis=-1), labels == 0)


def test_plot_refinement_highlights_exactly_the_changed_pixels():
    before, after = create_labels()
    figure = plot_refinement(np.full((12, 16), 255, np.uint8), before, after)
    assert_array_equal(get_panels(figure)[3].max(axis=-1) > 0.5, before != after)
    assert figure.axes[3].get_title() == "Changed: 10.4% of pixels"


def test_plot_refinement_shows_the_slice_of_a_volume_that_changed_most():
    before, after = np.zeros((2, 7, 12, 16), int)
    before[1], after[1] = create_labels()
    panels = get_panels(plot_refinement(np.zeros((7, 12, 16, 2)), before, after))
    assert_array_equal(panels[3].max(axis=-1) > 0.5, before[1] != after[1])


@pytest.mark.parametrize("fill", [np.nan, np.inf])
def test_plot_refinement_scales_by_finite_values_and_accepts_sparse_ids(fill):
    before, after = create_labels()
    image = 1000.0 + before
    image[0] = fill
    panel, *_ = get_panels(plot_refinement(image, before * 2**30 - 1, after * 2**30))
    assert_allclose(panel[1:, :, 0], before[1:])


def test_plot_report_draws_each_metric_and_the_losses():
    metrics = {"IoU": {"a": np.array([10, 30.0])}, "Boundary IoU": {"a": np.full(2, np.nan)}}
    iou, _, curve = plot_report(metrics, np.array([3, 2.0])).axes
    assert [bar.get_height() for bar in iou.patches] == [10, 30]
    assert iou.get_legend().get_texts()[0].get_text() == "a: mean 20.0"
    assert_array_equal(curve.lines[0].get_ydata(), [3, 2])
