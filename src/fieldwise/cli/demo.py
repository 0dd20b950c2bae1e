"""``fieldwise demo``."""

import itertools
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageDraw

from fieldwise import plot
from fieldwise.api.refine import refine
from fieldwise.cli._options import OUTPUT, atomic_outputs, force_option
from fieldwise.cli._vision import format_bounds
from fieldwise.core.checks import Array
from fieldwise.core.errors import import_extra
from fieldwise.plot import plot_labeling, plot_refinement
from fieldwise.vision import match_stereo

# Rough, model-labelled outlines on scikit-image's coffee photo, from back to front.
_OUTLINES = {
    "saucer": [(70, 200), (150, 110), (430, 100), (490, 210), (440, 350), (270, 398), (110, 330)],
    "spoon": [(318, 240), (400, 170), (410, 62), (434, 70), (420, 190), (412, 300), (330, 330)],
    "cup": [(160, 100), (215, 15), (360, 10), (420, 100), (375, 235), (200, 315), (185, 210)],
    "coffee": [(196, 140), (250, 92), (335, 92), (382, 140), (330, 195), (245, 195)],
}
_MOTORCYCLE_MAX_DISPARITY = 63
_BAD_PIXEL_THRESHOLD = 2


@click.command("demo")
@click.option(
    "-o", "--output", type=OUTPUT, help="A directory for the figures. By default, a new one."
)
@force_option
def command(output: Path | None, force: bool) -> None:
    """Sharpen a rough segmentation and match a stereo pair, on real photos."""
    import_extra("skimage", "demo")
    plot.require_matplotlib()
    directory = output or _find_unused_directory()
    directory.mkdir(parents=True, exist_ok=True)
    demos = {directory / "refine.png": run_refine_demo, directory / "stereo.png": run_stereo_demo}
    with atomic_outputs(list(demos), [], force) as get_temporary_path:
        for figure_path, run_demo in demos.items():
            click.echo(run_demo(get_temporary_path(figure_path)))
            click.echo(f"  Figure: {figure_path.resolve()}")


def _find_unused_directory() -> Path:
    names = (f"fieldwise-demo{f'-{k}' if k > 1 else ''}" for k in itertools.count(1))
    return next(path for path in map(Path, names) if not path.exists())


def _draw_rough_labels(shape: tuple[int, ...]) -> Array:
    canvas = Image.new("L", (shape[1], shape[0]))
    for label, outline in enumerate(_OUTLINES.values(), start=1):
        ImageDraw.Draw(canvas).polygon(outline, fill=label)
    return np.asarray(canvas)


def run_refine_demo(figure_path: Path) -> str:
    """Refine rough outlines on scikit-image's coffee photo, save a figure and return a report."""
    image = import_extra("skimage.data", "demo").coffee()
    rough_labels = _draw_rough_labels(image.shape)
    # The first call loads or compiles the kernels, so the second is timed.
    refine(image, labels=rough_labels)
    started = time.perf_counter()
    result = refine(image, labels=rough_labels)
    milliseconds = 1000 * (time.perf_counter() - started)
    plot_refinement(image, rough_labels, result.labels).savefig(figure_path)
    return (
        f"Dense CRF: sharpened rough outlines of the {', '.join(_OUTLINES)} and table in a "
        f"{image.shape[1]}x{image.shape[0]} photo.\n"
        f"  {result.n_iter} iterations took {milliseconds:.0f} ms and relabeled "
        f"{np.mean(result.labels != rough_labels):.1%} of the pixels."
    )


def run_stereo_demo(figure_path: Path) -> str:
    """Match scikit-image's motorcycle pair, save a figure and return a report."""
    left, right, truth = import_extra("skimage.data", "demo").stereo_motorcycle()
    # The first call loads or compiles the kernels, so the second is timed.
    match_stereo(left, right, _MOTORCYCLE_MAX_DISPARITY, max_iter=2)
    started = time.perf_counter()
    result = match_stereo(left, right, _MOTORCYCLE_MAX_DISPARITY)
    milliseconds = 1000 * (time.perf_counter() - started)
    known = np.isfinite(truth)
    errors = np.abs(result.disparities - truth)[known]
    panels = {
        "Left": left,
        "Disparity": result.disparities,
        "Truth": np.where(known, truth, np.nan),
    }
    plot_labeling(panels, [result.solution]).savefig(figure_path)
    return (
        f"TRW-S: matched both views of a {left.shape[1]}x{left.shape[0]} stereo pair at "
        f"{_MOTORCYCLE_MAX_DISPARITY + 1} disparities in {milliseconds:.0f} ms.\n"
        f"  {format_bounds(result.solution)}\n"
        f"  Against the ground truth, the mean error is {errors.mean():.2f} pixels, and "
        f"{np.mean(errors > _BAD_PIXEL_THRESHOLD):.1%} are off by more than {_BAD_PIXEL_THRESHOLD}."
    )
