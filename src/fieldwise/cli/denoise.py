"""``fieldwise denoise``."""

import sys
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from fieldwise.cli._options import INPUT, OUTPUT, atomic_outputs, check_plot_path
from fieldwise.cli._vision import build_vision_options, select_data_channels
from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.pipeline.image_files import check_image_output, read_image, read_mask, write_image
from fieldwise.plot import plot_labeling
from fieldwise.vision.denoising import denoise, estimate_noise
from fieldwise.vision.images import convert_to_uint8

_MAX_BLACK_FRACTION = 0.25
"""Below this fraction, the black part of a mask is read as the missing part."""


@click.command("denoise")
@click.argument("image", type=INPUT)
@click.option("-o", "--output", type=OUTPUT, required=True, help="An image or array file.")
@click.option("--mask", type=INPUT, help="A black and white image or array of what to fill in.")
@click.option(
    "--fill",
    type=click.Choice(["white", "black"]),
    help="Which part of the mask is missing. By default the smaller, if that is unambiguous.",
)
@build_vision_options("Graph cuts for each channel, from 8 to 24. Each doubles the levels.")
def command(
    image: Path,
    output: Path,
    mask: Path | None,
    fill: str | None,
    plot: Path | None,
    force: bool,
    **options: Any,
) -> None:
    """Remove the noise from IMAGE, and fill in the parts that --mask marks."""
    if fill and not mask:
        raise click.UsageError("--fill needs --mask.")
    check_plot_path(plot)
    with atomic_outputs([output, plot], [image, mask], force) as get_temporary_path:
        source = read_image(image)
        check_image_output(output, source.values)
        channels, known = select_data_channels(source), ~source.nodata_mask
        if mask is not None:
            known &= ~_read_missing_pixels(mask, fill, channels)
        started = time.perf_counter()
        restored = denoise(channels, mask=known, progress=sys.stderr.isatty(), **options)
        seconds = time.perf_counter() - started
        values = source.values.copy()
        np.atleast_3d(values)[..., : restored.shape[2]] = restored
        write_image(get_temporary_path(output), values, source)
        if plot:
            # Stacking the images gives them one intensity range.
            valid = np.concatenate([known, np.ones_like(known)])
            before, after = np.split(
                convert_to_uint8(np.concatenate([channels, restored]), valid), 2
            )
            plot_labeling({"Before": before, "After": after}, []).savefig(get_temporary_path(plot))
    noise = np.mean([estimate_noise(channel, known) for channel in np.moveaxis(channels, 2, 0)])
    filled = "" if known.all() else f" and filled in {np.count_nonzero(~known):,} pixels"
    click.echo(f"Removed noise of about {noise:.3g}{filled} in {seconds:.2f} s.")
    click.echo("The energy of each channel is proved optimal by graph cuts.")
    for path in filter(None, (output, plot)):
        click.echo(f"Wrote {path}")


def _read_missing_pixels(path: Path, fill: str | None, channels: Array) -> Array:
    """Return the pixels that the mask at ``path`` marks as missing, in white or in black."""
    white = read_mask(path)
    if white.shape != channels.shape[:2]:
        raise FieldwiseError(
            f"{path} has shape {white.shape}, expected {channels.shape[:2]} to match the image."
        )
    if fill is None and white.mean() > 0.5:
        marked = np.nan_to_num(channels[white])
        if (marked == marked[0]).all() or white.mean() < 1 - _MAX_BLACK_FRACTION:
            raise FieldwiseError(
                f"{path} is {white.mean():.0%} white. Select the missing part with "
                "--fill white or --fill black."
            )
        fill = "black"
    missing = ~white if fill == "black" else white
    if missing.all():
        raise FieldwiseError(f"{path} marks every pixel as missing. Check --fill.")
    return missing
