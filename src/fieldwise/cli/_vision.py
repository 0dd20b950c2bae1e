"""Options and input handling that ``stereo`` and ``denoise`` share."""

from collections.abc import Callable
from typing import Any

import click
import numpy as np

from fieldwise.cli._options import OUTPUT, combine_options, force_option, threads_option
from fieldwise.core.checks import Array
from fieldwise.core.results import MapResult
from fieldwise.pipeline.image_files import ImageFile


def build_vision_options(max_iter_help: str) -> Callable[[Any], Any]:
    return combine_options(
        click.option("--plot", type=OUTPUT, help="Also draw the result in this file."),
        click.option(
            "--smoothness",
            default=1.0,
            show_default=True,
            metavar="X",
            help="A factor on the cost of a difference between neighbors.",
        ),
        click.option("--max-iter", default=20, show_default=True, metavar="N", help=max_iter_help),
        threads_option,
        force_option,
    )


def select_data_channels(image: ImageFile) -> Array:
    """Return a view of shape ``(height, width, n_channels)``, without a declared alpha channel."""
    channels = np.atleast_3d(image.values)
    return channels[..., :-1] if image.has_alpha else channels


def mask_pixels(channels: Array, missing: Array) -> Array:
    """Return ``channels`` as a masked array that masks each pixel where ``missing`` is true."""
    return np.ma.array(channels, mask=np.broadcast_to(missing[..., None], channels.shape))


def format_bounds(result: MapResult) -> str:
    """Return one line with the energy, the lower bound and the gap of ``result``."""
    if result.status == "optimal":
        quality = "proved optimal"
    else:
        quality = f"within {result.gap / result.energy:.3%} of the minimum"
    return (
        f"Energy {result.energy:,.0f}, lower bound {result.lower_bound:,.1f}: "
        f"{quality} after {result.n_iter} iterations."
    )
