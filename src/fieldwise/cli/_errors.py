"""Library errors in the terms of the command line."""

import re
from collections.abc import Iterable
from pathlib import Path

import click

from fieldwise.core.errors import FieldwiseError

# A keyword argument in a message: `name`, `name=` or `name=value`, and not part of a file name.
_VALUE = r"""-?\d+(?:\.\d+)?|\w+|'\w+'|"\w+"|\([\d., ]+\)"""
_KEYWORD = re.compile(rf"(?<![^ (])(\w+)(=(?:{_VALUE})?)?(?=[,;:.)]*(?: |$))")


def format_error(error: Exception, context: click.Context, names: Iterable[str] = ()) -> str:
    """Return the message of ``error`` with keyword arguments spelled as options of the command.

    A message may name several arguments besides ``error.parameter``. The paths among the
    arguments in ``context``, and the file ``names``, are left as they are.
    """
    message = str(error) or type(error).__name__
    if not isinstance(error, FieldwiseError):
        return message
    options = {item.name for item in context.command.params if isinstance(item, click.Option)}
    paths = [str(value) for value in context.params.values() if isinstance(value, Path)]
    verbatim_spans = [
        match.span() for text in (*paths, *names) for match in re.finditer(re.escape(text), message)
    ]

    def spell_as_option(match: re.Match[str]) -> str:
        name, assignment = match.groups()
        is_subject = name == error.parameter and message.startswith(f"{name} must")
        is_keyword = name in options and (assignment or "_" in name or is_subject)
        if not is_keyword or any(
            a <= match.start() and match.end() <= b for a, b in verbatim_spans
        ):
            return match[0]
        value = (assignment or "")[1:].strip("'\"()").replace(" ", "")
        value = {"None": "none", "True": ""}.get(value, value)
        return f"--{name.replace('_', '-')} {value}".rstrip()

    return _KEYWORD.sub(spell_as_option, message)
