"""``fieldwise solve``."""

import json
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from fieldwise.cli._options import (
    INPUT,
    OUTPUT,
    atomic_outputs,
    evidence_option,
    force_option,
    group_option,
    threads_option,
)
from fieldwise.cli.convert import table_order_option
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.results import Status, compute_gap
from fieldwise.io.models import read_model
from fieldwise.io.models.table_order import TableOrder
from fieldwise.sparse.model.factor_graph import FactorGraph
from fieldwise.sparse.solvers.automatic import minimize
from fieldwise.sparse.solvers.belief_propagation import belief_propagation
from fieldwise.sparse.solvers.log_partition import log_partition
from fieldwise.sparse.solvers.marginals import compute_marginals
from fieldwise.sparse.solvers.trws import trws
from fieldwise.sparse.solvers.variable_elimination import variable_elimination

_MAP_TASKS = ("map", "mpe")


class _Answer(NamedTuple):
    fields: dict[str, Any]
    """The JSON object."""
    tokens: list[Any] | None
    """The line of the UAI result format, or None if there is no solution."""
    summary: str


def _get_fields(result: Any, names: str) -> dict[str, Any]:
    return {name: getattr(result, name) for name in names.split()}


def _solve_map(model: FactorGraph, method: str, max_iter: int, **options: Any) -> _Answer:
    if method == "elimination":
        result: Any = variable_elimination(model, temperature=0, progress=options["progress"])
    elif method == "trws":
        result = trws(model, max_iter=max_iter, **options)
    else:
        result = minimize(model, **options)
    fields = _get_fields(result, "energy lower_bound gap status n_iter method labels")
    fields["exact"] = result.status in (Status.OPTIMAL, Status.INFEASIBLE)
    tokens = [len(result.labels), *result.labels.tolist()] if result.energy < math.inf else None
    summary = f"Energy {result.energy:.12g}, lower bound {result.lower_bound:.12g}."
    return _Answer(fields, tokens, summary)


def _propagate_beliefs(model: FactorGraph, task: str, **options: Any) -> dict[str, Any]:
    """Return the fields of belief propagation, and for task ``pr`` the bounds on log Z too."""
    fields: dict[str, Any] = {"lower": -math.inf, "upper": math.inf, "method": "belief_propagation"}
    if task == "pr":
        options["time_limit"] = options["time_limit"] and options["time_limit"] / 2
        fields |= _get_fields(log_partition(model, **options), "lower upper status n_iter")
        if not compute_gap(fields["lower"], fields["upper"]):
            return fields | {"log_z": fields["upper"], "exact": True}
    result = belief_propagation(model, **options)
    log_z = min(max(result.log_z, fields["lower"]), fields["upper"])
    return fields | _get_fields(result, "status n_iter exact labels marginals") | {"log_z": log_z}


def _solve_sum(
    model: FactorGraph, task: str, method: str, max_iter: int, **options: Any
) -> _Answer:
    names = "log_z lower upper exact status n_iter method marginals"
    if method == "elimination":
        fields = _get_fields(variable_elimination(model, progress=options["progress"]), names)
    elif method == "bp":
        fields = _propagate_beliefs(model, task, max_iter=max_iter, **options)
    else:
        fields = _get_fields(compute_marginals(model, **options), names)
    fields["gap"] = compute_gap(fields["lower"], fields["upper"])
    log_z, lower, upper = (fields[name] / math.log(10) for name in ("log_z", "lower", "upper"))
    summary = f"log10 Z is {log_z:.12g}."
    if not fields["exact"]:
        summary = f"log10 Z is about {log_z:.12g}, and between {lower:.12g} and {upper:.12g}."
    marginals, _ = fields.pop("marginals", None), fields.pop("labels", None)
    if task == "pr" or marginals is None:
        return _Answer(fields, [f"{log_z:.12g}"] if task == "pr" else None, summary)
    tokens: list[Any] = [len(marginals)]
    for row in marginals:
        tokens += [len(row), *map("{:.9g}".format, row.tolist())]
    labels = [int(row.argmax()) for row in marginals]
    return _Answer(fields | {"labels": labels, "marginals": marginals}, tokens, summary)


def _format_json(fields: dict[str, Any]) -> str:
    """Return ``fields`` as JSON, which has no infinity: such values become null."""
    values = {
        name: None if isinstance(value, float) and math.isinf(value) else value
        for name, value in fields.items()
    }
    return json.dumps(values, default=lambda value: np.asarray(value).tolist())


@click.command("solve")
@click.argument("model", type=INPUT)
@click.option(
    "--task",
    type=click.Choice([*_MAP_TASKS, "mar", "pr"], case_sensitive=False),
    default="map",
    show_default=True,
    help="map or mpe: a labeling of minimum energy. mar: the marginals. pr: log10 Z.",
)
@click.option(
    "--method",
    type=click.Choice(["auto", "elimination", "trws", "bp"], case_sensitive=False),
    default="auto",
    show_default=True,
    help="auto is exact where it can be. trws is for map and mpe; bp is for mar and pr.",
)
@click.option(
    "--time-limit",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Work for this long at most, then give the best answer so far.",
)
@evidence_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, not the UAI result format.")
@click.option("-o", "--output", type=OUTPUT, help="Write the result here, not to stdout.")
@click.option(
    "--max-iter",
    type=click.IntRange(min=1),
    default=500,
    show_default=True,
    metavar="N",
    help="The iteration limit of --method trws and --method bp.",
)
@group_option
@table_order_option
@threads_option
@force_option
def command(
    model: Path,
    task: str,
    method: str,
    time_limit: float | None,
    evidence: Path | None,
    as_json: bool,
    output: Path | None,
    max_iter: int,
    group: str | None,
    table_order: TableOrder,
    threads: int | None,
    force: bool,
) -> None:
    """Run inference on MODEL: .uai or .LG, which may be compressed, or OpenGM's .h5.

    A line on stderr says whether the answer is exact. With --task map, Ctrl-C stops the search and
    prints the best labeling so far.
    """
    if method == ("bp" if task in _MAP_TASKS else "trws"):
        raise click.UsageError(f"--method {method} does not solve --task {task}.")
    if method == "elimination" and time_limit is not None:
        raise click.UsageError(
            "--method elimination has no answer until it ends; omit --time-limit."
        )
    options = {"time_limit": time_limit, "threads": threads, "progress": sys.stderr.isatty()}
    with atomic_outputs([output], [model, evidence], force) as get_temporary_path:
        graph = read_model(model, evidence, group=group, table_order=table_order)
        if task in _MAP_TASKS:
            fields, tokens, summary = _solve_map(graph, method, max_iter, **options)
        else:
            fields, tokens, summary = _solve_sum(graph, task, method, max_iter, **options)
        if as_json:
            text = _format_json(fields)
        elif tokens is not None:
            text = f"{task.upper()}\n{' '.join(map(str, tokens))}"
        elif fields["status"] == Status.INFEASIBLE:
            raise FieldwiseError(f"{model} forbids every labeling. Check it, and any evidence.")
        else:
            raise FieldwiseError(
                f"No labeling that {model} allows was found, though one may exist. "
                "Search longer with --time-limit."
            )
        if output:
            get_temporary_path(output).write_text(text + "\n")
        else:
            click.echo(text)
    verdict = "Exact" if fields["exact"] else f"Not proved exact (status {fields['status']})"
    click.echo(f"{summary} {verdict}, by {fields['method']}.", err=True)
