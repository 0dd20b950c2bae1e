"""Figures of results, drawn with Matplotlib from the ``demo`` extra.

Each ``plot_*`` function returns a ``Figure``. None needs a display or changes pyplot's state.
"""

import colorsys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import import_extra
from fieldwise.core.results import MapResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")
_PANEL_INCHES = 4.5
_TITLE_INCHES = 0.4
_MAX_PANEL_PIXELS = 1500
_MAX_TICKS = 40
# Hues at multiples of the golden ratio are far apart for any number of labels.
_HUE_STEP = 0.618034


def require_matplotlib() -> None:
    """Raise ``MissingExtraError`` if Matplotlib is not installed."""
    import_extra("matplotlib", "demo")


def new_figure(width: float, height: float) -> Figure:
    """Return an empty figure of ``width`` by ``height`` inches."""
    return import_extra("matplotlib.figure", "demo").Figure((width, height), layout="constrained")


def plot_refinement(
    image: Array, before: Array, after: Array, background: int | None = 0
) -> Figure:
    """Draw an image, its labels before and after refinement, and the pixels that changed.

    Parameters
    ----------
    image : ndarray, shape (*spatial) or (*spatial, channels)
        A volume is drawn as the slice along its first axis in which most labels changed.
    before, after : ndarray of int, shape (*spatial)
        Negative labels are unknown, and are drawn dark.
    background : int or None
        The label that is not tinted. Pixels that changed to it are white in the last panel.

    Examples
    --------
    >>> labels = np.eye(4, dtype=int)
    >>> figure = plot_refinement(labels, labels[::-1], labels)
    >>> [axes.get_title() for axes in figure.axes]
    ['Image', 'Before', 'After', 'Changed: 50.0% of pixels']
    """
    changed_fraction = np.mean(before != after)
    while after.ndim > 2:
        counts = (before != after).reshape(len(after), -1).sum(axis=1)
        index = counts.argmax() if counts.any() else len(after) // 2
        image, before, after = image[index], before[index], after[index]
    before, after = np.atleast_2d(before, after)
    step = np.s_[:: 1 + max(after.shape) // _MAX_PANEL_PIXELS]
    rgb = _convert_to_rgb(image.reshape(*after.shape, -1)[step, step])
    before, after = before[step, step], after[step, step]
    gray = rgb.mean(axis=-1, keepdims=True)

    def compute_colors(labels: Array) -> Array:
        values, indices = np.unique(labels, return_inverse=True)
        colors = np.array([colorsys.hsv_to_rgb(v * _HUE_STEP % 1, 0.8, 1) for v in values.tolist()])
        colors[values < 0], colors[values == background] = 0, 1
        return colors[indices]

    def tint_labels(labels: Array) -> Array:
        return np.where((labels == background)[..., None], rgb, (compute_colors(labels) + gray) / 2)

    changes = np.where((before != after)[..., None], compute_colors(after), gray / 3)
    panels = {
        "Image": rgb,
        "Before": tint_labels(before),
        "After": tint_labels(after),
        f"Changed: {changed_fraction:.1%} of pixels": changes,
    }
    aspect = float(np.clip(after.shape[0] / after.shape[1], 0.2, 2))
    figure = new_figure(len(panels) * _PANEL_INCHES, aspect * _PANEL_INCHES + _TITLE_INCHES)
    for axes, (title, pixels) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(pixels)
        axes.set_title(title)
        axes.set_axis_off()
    return figure


def _convert_to_rgb(image: Array) -> Array:
    """Return RGB values in [0, 1] from the first three channels of ``image``, or the first one."""
    values = image[..., [0, 1, 2] if image.shape[-1] >= 3 else [0, 0, 0]].astype(float)
    finite = values[np.isfinite(values)]
    is_scaled = image.dtype != np.uint8 and finite.size
    low, high = np.percentile(finite, [0.5, 99.5]) if is_scaled else (0, 255)
    return np.nan_to_num(np.clip((values - low) / (high - low or 1), 0, 1))


def plot_report(metrics: Mapping[str, Mapping[str, Array]], losses: Array | None = None) -> Figure:
    """Draw a bar chart for each metric and, if given, the training ``losses`` of each step.

    ``metrics[metric][model]`` holds a score in percent for each class.
    """
    widths = [7] * len(metrics) + [4] * (losses is not None)
    figure = new_figure(sum(widths), 4)
    (panels,) = figure.subplots(1, len(widths), width_ratios=widths, squeeze=False)
    for axes, (metric, models) in zip(panels, metrics.items(), strict=False):
        bar_width = 0.8 / len(models)
        for index, (model, scores) in enumerate(models.items()):
            classes = np.arange(len(scores))
            positions = classes + (index - (len(models) - 1) / 2) * bar_width
            mean = np.ma.masked_invalid(scores).mean()
            label = model if mean is np.ma.masked else f"{model}: mean {mean:.1f}"
            axes.bar(positions, scores, bar_width, label=label)
        axes.set_xticks(classes[:: len(classes) // _MAX_TICKS + 1])
        axes.set(xlabel="Class", ylabel=f"{metric}, %", ylim=(0, 100))
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(models), frameon=False)
    if losses is not None:
        panels[-1].plot(losses)
        panels[-1].set(xlabel="Step", title="Training loss")
    return figure


def plot_labeling(panels: Mapping[str, Array], results: Sequence[MapResult]) -> Figure:
    """Draw images by title, then the energy and lower bound per iteration, summed over ``results``.

    A panel is a uint8 image with its channels last, or a 2-D map. The maps share one color scale.
    Without ``results`` there is no chart.
    """
    height, width = next(iter(panels.values())).shape[:2]
    aspect = float(np.clip(height / width, 0.7, 1.5))
    n_columns = len(panels) + bool(results)
    figure = new_figure(n_columns * _PANEL_INCHES, aspect * _PANEL_INCHES + _TITLE_INCHES)
    (columns,) = figure.subplots(1, n_columns, squeeze=False)
    maps = [pixels for pixels in panels.values() if pixels.ndim == 2]
    vmin, vmax = min([0, *map(np.nanmin, maps)]), max(map(np.nanmax, maps), default=0)
    for axes, (title, pixels) in zip(columns, panels.items(), strict=False):
        if pixels.ndim == 2:
            figure.colorbar(axes.imshow(pixels, vmin=vmin, vmax=vmax), ax=axes, shrink=0.7)
        else:
            axes.imshow(np.broadcast_to(pixels[..., :3], (height, width, 3)))
        axes.set_title(title)
        axes.set_axis_off()
    if not results:
        return figure
    chart, iterations = columns[-1], np.arange(1, 1 + max(result.n_iter for result in results))
    for field, label in (("energy", "Energy"), ("lower_bound", "Lower bound")):
        # A run that stopped early repeats its last value.
        curves = (getattr(r.history, field)[np.minimum(iterations, r.n_iter) - 1] for r in results)
        chart.plot(iterations, sum(curves), ".-", label=label)
    chart.set(title="Bounds on the minimum energy", xlabel="Iteration")
    chart.xaxis.get_major_locator().set_params(integer=True)
    chart.legend()
    return figure
