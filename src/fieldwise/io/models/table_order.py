"""The orders in which programs list the entries of a UAI table.

The format has the scope's last variable running fastest, which in a BAYES file is the child. Two
libraries depart from that:

- pgmpy's ``UAIWriter`` writes BAYES tables with the first variable fastest. Their rows then do not
  sum to 1 over the last variable, which identifies the order.
- pyAgrum writes BAYES tables with the child fastest and then the first parent. Only the comment
  after each scope hints at that. A MARKOV table has its own variable order, which a comment such
  as ``# {0, 2, 1}`` lists from fastest to slowest.
"""

import math
import re
from typing import Literal

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.io.models.records import index_reversed_items, transpose_tables
from fieldwise.io.models.tokenizer import NumberReader
from fieldwise.sparse.model.costs import compute_row_starts

type TableOrder = Literal["auto", "standard", "pgmpy", "pyagrum"]
TABLE_ORDERS = ("auto", "standard", "pgmpy", "pyagrum")

_MAX_SUM_ERROR = 0.05
"""How far from 1 a row of rounded probabilities may sum."""
_NEGLIGIBLE_SUM_ERROR = 1e-4
_AXIS_COMMENT = re.compile(r"\{(\d{1,10}(?:,\s*\d{1,10})*)\}", re.ASCII)


def standardize_tables(
    costs: Array,
    scopes: Array,
    orders: Array,
    n_labels: Array,
    reader: NumberReader,
    table_order: TableOrder,
) -> Array:
    """Return the concatenated tables ``costs`` in C order of their scopes.

    ``reader`` has read the whole file. With ``"auto"``, an ambiguous file raises an error.
    """
    if table_order == "standard" or orders.max(initial=0) < 2:
        return costs
    shapes, ends = n_labels[scopes], np.cumsum(orders)

    def transpose(stored_axes: Array) -> Array:
        """``stored_axes`` lists each table's scope positions from slowest to fastest."""
        return transpose_tables(costs, shapes[stored_axes], orders, np.argsort(stored_axes))

    if reader.title.upper() == "MARKOV":
        stored_axes = (
            None if table_order == "pgmpy" else _parse_axes(scopes, orders, reader.comments)
        )
        if stored_axes is None and (table_order == "pyagrum" or "nbr Factors" in reader.comments):
            raise FieldwiseError(
                "pyAgrum gives the variable order of each MARKOV table in a comment such as "
                "# {0, 1}, but these comments are missing or do not match the scopes. Export the "
                'model again, or pass table_order="standard".',
                parameter="table_order",
            )
        return costs if stored_axes is None else transpose(stored_axes)
    if table_order == "pyagrum":
        stored_axes = index_reversed_items(orders) - 1
        stored_axes[ends[orders > 0] - 1] = ends[orders > 0] - 1
        return transpose(stored_axes)
    if table_order == "auto" and orders.max() > 2 and len(reader.comments) >= len(orders):
        raise FieldwiseError(
            "this BAYES file has a comment for each factor, as pyAgrum writes. pyAgrum lists the "
            "parents' labels in the reverse of the standard order, which the numbers do not show. "
            'Pass table_order="pyagrum" if pyAgrum wrote the file, else table_order="standard".',
            parameter="table_order",
        )
    reversed_costs = transpose(index_reversed_items(orders))
    if table_order == "pgmpy" or _is_pgmpy_order(costs, reversed_costs, shapes, orders, reader):
        return reversed_costs
    return costs


def _parse_axes(scopes: Array, orders: Array, comments: list[str]) -> Array | None:
    """Return the stored axes that pyAgrum's comments give, if each table has a valid one."""
    lists = [match[1].split(",") for text in comments if (match := _AXIS_COMMENT.fullmatch(text))]
    if list(map(len, lists)) != orders.tolist():
        return None
    nodes = np.array([int(node) for listed in lists for node in reversed(listed)])
    factors = np.arange(len(orders)).repeat(orders)
    by_node, stored_axes = np.lexsort([nodes, factors]), np.empty(len(nodes), np.int64)
    stored_axes[by_node] = np.lexsort([scopes, factors])
    return stored_axes if np.array_equal(scopes[stored_axes], nodes) else None


def _is_pgmpy_order(
    costs: Array, reversed_costs: Array, shapes: Array, orders: Array, reader: NumberReader
) -> bool:
    """Return whether the BAYES tables are conditional distributions only in pgmpy's order."""
    if orders.min() == 0:
        return False
    starts = compute_row_starts(orders)
    row_lengths = shapes[starts[1:] - 1]
    row_counts = np.multiply.reduceat(shapes, starts[:-1]) // row_lengths
    row_starts = compute_row_starts(row_lengths.repeat(row_counts))[:-1]
    with np.errstate(over="ignore"):
        standard_error, reversed_error = (
            np.abs(np.add.reduceat(np.exp(-values), row_starts) - 1).max() + _NEGLIGIBLE_SUM_ERROR
            for values in (costs, reversed_costs)
        )
    if reversed_error > min(_MAX_SUM_ERROR, 4 * standard_error):
        return False
    if standard_error > 4 * reversed_error:
        return True
    # pgmpy writes each table on one line, one blank line in all, and no final newline.
    has_pgmpy_layout = reader.locate_token(math.inf)[0] == 5 + 3 * len(orders)
    if has_pgmpy_layout and not np.array_equal(costs, reversed_costs):
        raise FieldwiseError(
            "this BAYES file has the layout that pgmpy writes, and its tables sum to 1 in both "
            "pgmpy's order and the standard one. "
            'Pass table_order="pgmpy" or table_order="standard".',
            parameter="table_order",
        )
    return False
