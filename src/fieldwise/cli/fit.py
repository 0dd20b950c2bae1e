"""``fieldwise fit``."""

from pathlib import Path
from typing import Any

import click

from fieldwise.cli._options import OUTPUT, atomic_outputs, check_plot_path, dataset_options
from fieldwise.cli.evaluate import boundary_width_option
from fieldwise.core.class_ids import IGNORE_INDEX
from fieldwise.dense.model.parameters import Parameters
from fieldwise.io.rasters.registry import check_suffix
from fieldwise.learn.fit import fit
from fieldwise.learn.initialization import COMPATIBILITIES, KERNELS
from fieldwise.learn.losses import LOSSES
from fieldwise.pipeline.dataset import SampleDirectory
from fieldwise.plot import plot_report

_FIT_OPTIONS = ("loss", "compatibility", "kernels", "max_iter", "holdout", "boundary_width", "seed")


@click.command("fit")
@dataset_options
@click.option("-o", "--output", type=OUTPUT, required=True, help="The parameter file: .json.")
@click.option("--loss", type=click.Choice(list(LOSSES)), help="By default, combined.")
@click.option("--compatibility", type=click.Choice(COMPATIBILITIES), help="By default, per-label.")
@click.option("--kernels", type=click.Choice(KERNELS), help="By default, bandwidths.")
@click.option("--max-iter", type=int, metavar="N", help="The number of steps, of one image each.")
@click.option("--holdout", type=float, metavar="FRACTION", help="For validation. By default, 0.2.")
@boundary_width_option
@click.option("--seed", type=int, metavar="N", help="Selects the held-out images and the order.")
def command(
    images: Path,
    truths: Path,
    output: Path,
    plot: Path | None,
    parameters: Parameters | None,
    device: str | None,
    threads: int | None,
    force: bool,
    **options: Any,
) -> None:
    """Learn parameters from directories of IMAGES, their TRUTHS and scores, paired by name.

    Learning starts from --parameters, or from the defaults.
    """
    keywords = {name: value for name in _FIT_OPTIONS if (value := options.pop(name)) is not None}
    check_suffix(output, (".json",), "parameters")
    check_plot_path(plot)
    samples = SampleDirectory(images, truths, **options)
    with atomic_outputs([output, plot], samples.paths, force) as get_temporary_path:
        result = fit(
            samples,
            ignore=IGNORE_INDEX,
            init=parameters,
            threads=threads,
            device=device,
            **keywords,
        )
        result.parameters.save(get_temporary_path(output))
        if plot:
            plot_report(result.report.metrics, result.losses).savefig(get_temporary_path(plot))
    click.echo(result)
    for path in filter(None, (output, plot)):
        click.echo(f"Wrote {path}")
