"""``fieldwise stereo``."""

import sys
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from fieldwise.cli._options import INPUT, OUTPUT, atomic_outputs, check_plot_path
from fieldwise.cli._vision import (
    build_vision_options,
    format_bounds,
    mask_pixels,
    select_data_channels,
)
from fieldwise.core.errors import FieldwiseError
from fieldwise.io.rasters.registry import ARRAY_SUFFIXES, check_suffix
from fieldwise.pipeline.image_files import read_image, write_image
from fieldwise.plot import plot_labeling
from fieldwise.vision.images import convert_to_uint8
from fieldwise.vision.stereo import match_stereo


@click.command("stereo")
@click.argument("left", type=INPUT)
@click.argument("right", type=INPUT)
@click.option(
    "--max-disparity",
    type=int,
    required=True,
    metavar="N",
    help="The largest number of pixels by which a point lies further left in RIGHT than in LEFT.",
)
@click.option(
    "--min-disparity",
    default=0,
    show_default=True,
    metavar="N",
    help="The smallest such number. It is negative for converged cameras.",
)
@click.option(
    "-o",
    "--output",
    type=OUTPUT,
    required=True,
    help="Disparities in pixels. A .png holds only non-negative integers; else use .tif or .npy.",
)
@click.option("--subpixel", is_flag=True, help="Write float32 disparities in place of integers.")
@click.option("--occlusions", type=OUTPUT, help="Also write a mask that is 255 on occluded pixels.")
@build_vision_options("TRW-S iterations for each view.")
def command(
    left: Path,
    right: Path,
    output: Path,
    subpixel: bool,
    occlusions: Path | None,
    plot: Path | None,
    force: bool,
    **options: Any,
) -> None:
    """Find the disparity of each pixel of LEFT, in the rectified pair LEFT and RIGHT."""
    min_disparity, max_disparity = options["min_disparity"], options["max_disparity"]
    if subpixel or min_disparity < 0:
        check_suffix(output, ARRAY_SUFFIXES, "sub-pixel or negative disparities")
    check_suffix(output, (".png", *ARRAY_SUFFIXES), "disparities")
    if occlusions:
        check_suffix(occlusions, (".png", *ARRAY_SUFFIXES), "occlusions")
    check_plot_path(plot)
    outputs = [output, occlusions, plot]
    with atomic_outputs(outputs, [left, right], force) as get_temporary_path:
        source, other = read_image(left), read_image(right)
        sizes = ["{1}x{0}".format(*view.values.shape) for view in (source, other)]
        if sizes[0] != sizes[1]:
            raise FieldwiseError(
                f"{left} is {sizes[0]} but {right} is {sizes[1]}. Pass a rectified pair."
            )
        views = [
            mask_pixels(select_data_channels(view), view.nodata_mask) for view in (source, other)
        ]
        started = time.perf_counter()
        result = match_stereo(views[0], views[1], progress=sys.stderr.isatty(), **options)
        seconds = time.perf_counter() - started
        dtype = np.int32 if min_disparity < 0 else np.min_scalar_type(max_disparity)
        disparities = result.disparities if subpixel else result.integer_disparities.astype(dtype)
        write_image(get_temporary_path(output), disparities, source, "disparities")
        if occlusions:
            mask = np.uint8(255) * result.occluded
            write_image(get_temporary_path(occlusions), mask, source, "occlusions")
        if plot:
            image = convert_to_uint8(select_data_channels(source), ~source.nodata_mask)
            figure = plot_labeling({"Left": image, "Disparity": disparities}, [result.solution])
            figure.savefig(get_temporary_path(plot))
    click.echo(
        f"Matched {sizes[0]} pixels at {max_disparity - min_disparity + 1} disparities in "
        f"{seconds:.2f} s; {result.occluded.mean():.1%} are occluded or unmatched."
    )
    click.echo(format_bounds(result.solution))
    for path in filter(None, outputs):
        click.echo(f"Wrote {path}")
