"""Run benchmarks, print their tables and, on request, save them for the manual."""

import ast
import importlib
import inspect
from pathlib import Path

import click

from benchmarks import tables

ROOT = Path(__file__).parent


def find_benchmarks():
    """Return the dotted name of each function marked ``@benchmark``, without importing any."""
    return [
        f"{path.parent.name}.{path.stem}.{node.name}"
        for path in sorted(ROOT.glob("*/*.py"))
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if "benchmark" in map(ast.unparse, getattr(node, "decorator_list", ()))
    ]


@click.command(epilog="\b\nBenchmarks:\n" + "\n".join(find_benchmarks()))
@click.argument("prefixes", nargs=-1)
@click.option("--rounds", default=3, show_default=True, help="Each time is the best of this many.")
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The directory of data sets; see docs/measurements/index.md.",
)
@click.option("--pgmax", metavar="PYTHON", help="An interpreter that has PGMax installed.")
@click.option("--save", is_flag=True, help="Save the results and update the manual's tables.")
def main(prefixes, save, **options):
    """Run the benchmarks whose names start with any of PREFIXES, or all of them."""
    names = [name for name in find_benchmarks() if name.startswith(prefixes or "")]
    if not names:
        raise click.UsageError(f"No benchmark starts with any of {prefixes}.")
    for name in names:
        module, _, function_name = name.rpartition(".")
        function = getattr(importlib.import_module(f"benchmarks.{module}"), function_name)
        parameters = inspect.signature(function).parameters
        arguments = {key: options[key] for key in parameters if options.get(key) is not None}
        required = {key for key, value in parameters.items() if value.default is value.empty}
        print(f"\n## {name}: {inspect.getdoc(function).splitlines()[0]}")
        if missing := required - arguments.keys():
            print(f"Skipped: pass --{min(missing)}.")
            continue
        with tables.record_tables() as recorded:
            function(**arguments)
        if save:
            tables.save_results(name, recorded)
    if save:
        tables.update_pages()


if __name__ == "__main__":
    main()
