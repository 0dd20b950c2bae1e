"""The rule that tells class ids from the ignore value, given all the values of a data set."""

import reprlib
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError

type Ignore = int | Literal["auto"] | None

IGNORE_INDEX = -1
"""The label of an unknown pixel, after the conversion of class ids to labels."""
CUSTOMARY_IGNORE = 255
# Ids that are at least this far apart look like gray levels that were chosen to be visible.
_MIN_GRAY_LEVEL_STEP = 32


@dataclass(frozen=True)
class ClassIds:
    """The stored value of each label, in ascending order, and that of unknown pixels."""

    ids: tuple[int, ...]
    ignore: int | None = None

    def to_labels(self, values: Array) -> Array:
        """Return the int32 index of each value in ``ids``, or ``IGNORE_INDEX`` if it is absent."""
        use_table = values.dtype in (np.uint8, np.uint16)
        keys = np.arange(np.iinfo(values.dtype).max + 1) if use_table else values
        ids = np.array(self.ids)
        indices = ids.searchsorted(keys).astype(np.int32)
        labels = np.where(ids.take(indices, mode="clip") == keys, indices, IGNORE_INDEX)
        return labels.take(values) if use_table else labels


def find_unique(values: Array) -> Array:
    """Return the sorted distinct elements of ``values``."""
    return count_unique(values)[0] if values.dtype in (np.uint8, np.uint16) else np.unique(values)


def count_unique(values: Array) -> tuple[Array, Array]:
    """Return the sorted distinct elements of ``values``, and how often each occurs."""
    if values.dtype in (np.uint8, np.uint16):
        counts = np.bincount(values.ravel("K"), minlength=1)
        return np.flatnonzero(counts), counts[counts > 0]
    return np.unique(values, return_counts=True)


def resolve_ignore(
    values: Array, ignore: Ignore = "auto", n_labels: int | None = None, name: str = "labels"
) -> int | None:
    """Return the value that marks unknown pixels in a data set, or None if all values are classes.

    ``values`` holds the sorted distinct values of all its label images, which errors call ``name``.
    ``"auto"`` means 255, unless 255 is the white among evenly spaced gray levels or there are
    larger ids. If both readings are plausible, ``FieldwiseError`` is raised.
    """
    if ignore != "auto":
        return ignore
    values = values[values >= 0]
    if values.size == 0 or values[-1] != CUSTOMARY_IGNORE:
        return None
    gray_levels = np.linspace(0, CUSTOMARY_IGNORE, len(values))
    if len(values) == 1 or np.abs(values - gray_levels).max() < 1:
        return None
    others = values[:-1]
    if n_labels is not None and others[-1] < n_labels <= CUSTOMARY_IGNORE:
        return CUSTOMARY_IGNORE
    if len(others) > 1 and np.diff(others).min() < _MIN_GRAY_LEVEL_STEP:
        return CUSTOMARY_IGNORE
    raise FieldwiseError(
        f"The values of {name} are {values.tolist()}, so 255 could be a class or could mark "
        "unknown pixels. Pass ignore=None if it is a class, or else ignore=255.",
        parameter="ignore",
    )


def resolve_truth_ids(
    values: Array, ignore: Ignore, n_labels: int | None, name: str = "the truths"
) -> ClassIds:
    """Return the numbering of a data set whose labels must match ``n_labels`` scores, if given.

    ``values`` is as in ``resolve_ignore``; ``IGNORE_INDEX`` always marks unknown pixels. Ids below
    ``n_labels`` are the labels themselves. Other ids, such as gray levels, are numbered in
    ascending order, so there must be exactly ``n_labels`` of them.
    """
    resolved_ignore = resolve_ignore(values, ignore, n_labels, name)
    ids = tuple(int(value) for value in values if value not in (resolved_ignore, IGNORE_INDEX))
    if not ids:
        raise FieldwiseError(f"Every pixel of {name} is unknown.", parameter="ignore")
    if n_labels is None and ids[-1] < CUSTOMARY_IGNORE:
        n_labels = max(ids[-1] + 1, 2)
    if n_labels is not None and ids[0] >= 0 and ids[-1] < n_labels:
        return ClassIds(tuple(range(n_labels)), resolved_ignore)
    # A single extra id above a run of indices is more probably a mistake than a gray level.
    is_index_run = len(ids) > 2 and ids[:-1] == tuple(range(len(ids) - 1)) and ignore == "auto"
    if n_labels is None or (len(ids) == n_labels and not is_index_run):
        return ClassIds(ids, resolved_ignore)
    raise FieldwiseError(
        f"The values of {name} are {reprlib.Repr(maxlist=30).repr(list(ids))}, "
        f"but the scores have {n_labels} labels. If one value marks unknown pixels, pass it as "
        "ignore=. If each is a class, pass ignore=None.",
        parameter="ignore",
    )
