"""The JSON format of ``Parameters``. Numbers are written in full, so a file reproduces results.

Version 2 added fields whose defaults have no effect, so a version 1 file is read as it is.
"""

import json
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from fieldwise.core.errors import FieldwiseError, TooLargeError
from fieldwise.core.files import atomic_path
from fieldwise.dense.model.terms import Appearance, Smoothness, Term

FORMAT = "fieldwise.parameters"
VERSION = 2
MAX_BYTES = 2**27

_TERM_TYPES: dict[str, type[Any]] = {"smoothness": Smoothness, "appearance": Appearance}


def write_parameters(path: Path, parameters: Any) -> None:
    """Write ``format_parameters(parameters)`` to ``path``, atomically."""
    text = format_parameters(parameters)
    with atomic_path(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def read_parameters[Record](path: Path, record_type: Callable[..., Record]) -> Record:
    """Return the instance of the dataclass ``record_type`` that ``write_parameters`` stored."""
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise TooLargeError(f"{path} exceeds {MAX_BYTES >> 20} MiB, the limit for parameters.")
    try:
        return parse_parameters(text, record_type)
    except json.JSONDecodeError as error:
        raise FieldwiseError(
            f"{path} is not plain JSON, which has no comments or trailing commas: {error}"
        ) from error
    except (ValueError, OverflowError, RecursionError) as error:
        raise FieldwiseError(f"Cannot read parameters from {path}: {error}") from error


def format_parameters(parameters: Any) -> str:
    """Return the fields of the dataclass ``parameters`` as a JSON document."""
    document = {"format": FORMAT, "version": VERSION} | _get_fields(parameters)
    document["terms"] = [{"kind": _get_kind(term)} | _get_fields(term) for term in parameters.terms]
    return _format_json(document, "") + "\n"


def parse_parameters[Record](text: str | bytes, record_type: Callable[..., Record]) -> Record:
    """Return the instance of the dataclass ``record_type`` that ``text`` describes."""
    document = json.loads(text, object_pairs_hook=_reject_duplicate_keys)
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise FieldwiseError(f'"format" must be "{FORMAT}". Write one with Parameters.save.')
    if (version := document.pop("version", None)) not in range(1, VERSION + 1):
        hint = "Upgrade fieldwise." if isinstance(version, int) else "Write it without quotes."
        raise FieldwiseError(f'"version" is {version!r}, expected 1 to {VERSION}. {hint}')
    if not isinstance(document.get("terms"), list):
        raise FieldwiseError('"terms" must be a list.')
    terms = list(map(_read_term, document["terms"]))
    record: Record = _build_record(record_type, document | {"terms": terms})
    return record


def _get_fields(record: Any) -> dict[str, Any]:
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return {name: value for name, value in values.items() if value is not None}


def _get_kind(term: Term) -> str:
    for name, term_type in _TERM_TYPES.items():
        if type(term) is term_type:
            return name
    raise FieldwiseError(
        f"A {type(term).__name__} term cannot be saved, since it belongs to one image. "
        "Use Smoothness or Appearance."
    )


def _format_json(value: Any, indent: str) -> str:
    """Return indented JSON in which a list of numbers stays on one line."""
    inner = indent + "  "
    if isinstance(value, dict):
        lines = [f'"{name}": {_format_json(entry, inner)}' for name, entry in value.items()]
        opening, closing = "{", "}"
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], float):
        lines, opening, closing = [_format_json(entry, inner) for entry in value], "[", "]"
    else:
        return json.dumps(value)
    return f"{opening}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{closing}"


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for name, value in pairs:
        if name in mapping:
            raise FieldwiseError(f"The key {name!r} occurs twice. Keep one.")
        mapping[name] = value
    return mapping


def _read_term(entry: Any) -> Any:
    kind = entry.pop("kind", None) if isinstance(entry, dict) else None
    if not isinstance(kind, str) or kind not in _TERM_TYPES:
        raise FieldwiseError(f'Each term needs a "kind": {" or ".join(_TERM_TYPES)}.')
    return _build_record(_TERM_TYPES[kind], entry)


def _build_record(record_type: Any, values: dict[str, Any]) -> Any:
    names = [field.name for field in fields(record_type)]
    if unknown := sorted(set(values) - set(names)):
        raise FieldwiseError(
            f"{record_type.__name__} has no {unknown[0]!r}. Its fields are: {', '.join(names)}."
        )
    try:
        return record_type(**values)
    except TypeError as error:
        raise FieldwiseError(str(error).replace(".__init__()", "")) from error
