"""``fieldwise convert``."""

from pathlib import Path

import click

from fieldwise.cli._options import INPUT, OUTPUT, evidence_option, force_option, group_option
from fieldwise.core.files import check_outputs
from fieldwise.io.models import get_format_suffix, read_model, write_model
from fieldwise.io.models.table_order import TABLE_ORDERS, TableOrder

table_order_option = click.option(
    "--table-order",
    type=click.Choice(TABLE_ORDERS, case_sensitive=False),
    default="auto",
    show_default=True,
    help="The order of the entries in a UAI file's tables, which differs in pgmpy and pyAgrum.",
)


@click.command("convert")
@click.argument("model", type=INPUT)
@click.argument("out", type=OUTPUT)
@evidence_option
@group_option
@table_order_option
@force_option
def command(
    model: Path,
    out: Path,
    evidence: Path | None,
    group: str | None,
    table_order: TableOrder,
    force: bool,
) -> None:
    """Write MODEL in the format that OUT's name gives.

    The formats are .uai and .LG, either of which may end in .gz, .xz or .bz2, and OpenGM's .h5.
    In an existing .h5 file, --force replaces the group gm and keeps the others.
    """
    get_format_suffix(out)
    check_outputs([out], filter(None, (model, evidence)), force)
    write_model(read_model(model, evidence, group=group, table_order=table_order), out)
    click.echo(f"Wrote {out}")
