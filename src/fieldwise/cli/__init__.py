"""The ``fieldwise`` command. Each public module here defines one subcommand, as ``command``."""

import atexit
import copy
import gc
import importlib
import logging
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from fieldwise.cli._errors import format_error
from fieldwise.core.errors import FieldwiseError

_OWNS_PROCESS = object()


class _LazyGroup(click.Group):
    """Imports only the subcommand that is run, and reports a user's mistake in one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command = copy.copy(importlib.import_module(f"{__name__}.{cmd_name}").command)
        command.callback = _translate_errors()(command.callback)
        if ctx.obj is _OWNS_PROCESS:
            gc.freeze()
            gc.enable()
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _translate_errors(), _announce_compilation():
                return super().invoke(ctx)
        except click.UsageError as error:
            raise click.UsageError(f"{error.format_message()} See --help.") from error


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Turn an error that the user can correct into a message in terms of the current command."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (FieldwiseError, OSError) as error:
        raise click.ClickException(format_error(error, click.get_current_context())) from error
    except MemoryError as error:
        raise click.ClickException(str(error) or "Out of memory.") from error


class _CompilationHandler(logging.Handler):
    """Prints one notice at the first record that it receives."""

    has_printed = False

    def emit(self, record: logging.LogRecord) -> None:
        if not self.has_printed:
            self.has_printed = True
            click.echo("Compiling kernels for this input. Later runs reuse them.", err=True)


@contextmanager
def _announce_compilation() -> Iterator[None]:
    logger, handler = logging.getLogger("fieldwise.compile"), _CompilationHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fieldwise")
def main() -> None:
    """Inference and learning in discrete random fields."""


def run_process() -> None:
    """Run ``main`` as the whole of a process, without needless garbage collection and teardown.

    Imports create many objects that live until the exit. Collecting during the imports and freeing
    them at the exit takes a quarter of the time of a command on one photo.
    """
    exit_codes: list[int] = []

    # Exit handlers run in reverse order, so those of libraries that are imported later still run.
    @atexit.register
    def skip_teardown() -> None:
        if exit_codes:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(exit_codes[0])

    gc.disable()
    try:
        main(obj=_OWNS_PROCESS)
    except SystemExit as request:
        if isinstance(request.code, int):
            exit_codes.append(request.code)
        raise
