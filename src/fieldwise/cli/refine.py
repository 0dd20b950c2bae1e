"""``fieldwise refine``."""

from pathlib import Path
from typing import Any

import click

from fieldwise.cli._errors import format_error
from fieldwise.cli._options import (
    FILE_OR_DIRECTORY,
    OUTPUT,
    build_score_options,
    device_option,
    force_option,
    list_parameter_files,
    parameters_option,
    threads_option,
)
from fieldwise.core.files import check_outputs
from fieldwise.io.rasters.registry import is_directory
from fieldwise.pipeline.refine_directory import refine_directory
from fieldwise.pipeline.refine_file import refine_file


@click.command("refine")
@click.argument("image", type=FILE_OR_DIRECTORY)
@click.option(
    "-o", "--output", type=OUTPUT, required=True, help="The labels: a file or a directory."
)
@click.option("--marginals", type=OUTPUT, help="Also write the probabilities.")
@click.option("--plot", type=OUTPUT, help="Also draw the labels before and after, and the changes.")
@build_score_options(FILE_OR_DIRECTORY)
@click.option(
    "--multilabel", is_flag=True, help="Refine each channel as its own mask. Masks may overlap."
)
@click.option(
    "--batch-axis", type=int, metavar="N", help="The axis of independent images within each file."
)
@parameters_option
@click.option(
    "--tile",
    type=click.IntRange(min=1),
    metavar="N",
    help="Work in tiles N pixels across. By default, only a huge image is tiled.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Send the work to this Dask scheduler.")
@device_option
@threads_option
@force_option
@click.pass_context
def command(context: click.Context, /, image: Path, plot: Path | None, **options: Any) -> None:
    """Sharpen a segmentation along the edges of IMAGE, or of each image in that directory.

    Files may be PNG, JPEG, TIFF, GeoTIFF, NIfTI, Zarr, .npy or .npz. The files of directories are
    paired by name, and a second run writes only the outputs that are missing or out of date.
    """
    if not is_directory(image):
        outputs = list(filter(None, (options["output"], options["marginals"], plot)))
        check_outputs(outputs, list_parameter_files(), force=True)
        report = refine_file(image, plot=plot, progress=True, **options)
        click.echo(report)
        for path in report.outputs.values():
            click.echo(f"Wrote {path}")
        return
    if plot:
        raise click.UsageError("--plot draws one image, not a directory.")
    summary = refine_directory(image, progress=True, **options)
    click.echo(summary)
    if summary.failed:
        lines = [
            f"\n  {path.name}: {format_error(error, context, [path.stem])}"
            for path, error in summary.failed.items()
        ]
        raise click.ClickException(f"{len(lines)} could not be refined:{''.join(lines)}")
