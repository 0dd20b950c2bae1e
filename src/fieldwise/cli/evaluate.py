"""``fieldwise evaluate``."""

import sys
from pathlib import Path
from typing import Any

import click

from fieldwise.cli._options import atomic_outputs, check_plot_path, dataset_options
from fieldwise.core.class_ids import IGNORE_INDEX
from fieldwise.dense.model.parameters import Parameters
from fieldwise.learn.evaluate import BOUNDARY_WIDTH, evaluate
from fieldwise.pipeline.dataset import SampleDirectory
from fieldwise.plot import plot_report

boundary_width_option = click.option(
    "--boundary-width",
    type=click.IntRange(min=1),
    default=BOUNDARY_WIDTH,
    show_default=True,
    metavar="PIXELS",
    help="The distance from a boundary within which boundary IoU counts pixels.",
)


@click.command("evaluate")
@dataset_options
@boundary_width_option
def command(
    images: Path,
    truths: Path,
    plot: Path | None,
    parameters: Parameters | None,
    device: str | None,
    threads: int | None,
    force: bool,
    boundary_width: int,
    **options: Any,
) -> None:
    """Score no CRF, the defaults and --parameters on directories of IMAGES, TRUTHS and scores."""
    check_plot_path(plot)
    samples = SampleDirectory(images, truths, **options)
    with atomic_outputs([plot], samples.paths, force) as get_temporary_path:
        report = evaluate(
            samples,
            parameters,
            ignore=IGNORE_INDEX,
            boundary_width=boundary_width,
            progress=sys.stderr.isatty(),
            threads=threads,
            device=device,
        )
        if plot:
            plot_report(report.metrics).savefig(get_temporary_path(plot))
    click.echo(f"IoU in percent, on {report.n_samples} samples:\n{report}")
    if plot:
        click.echo(f"Wrote {plot}")
