"""Models with factors of any order."""

import functools
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.memory import require_memory
from fieldwise.sparse.model import assembly
from fieldwise.sparse.model import factors as flat
from fieldwise.sparse.model.assembly import RawFactors, concatenate_arrays
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.costs import build_cost_error, compute_row_starts, concatenate_ranges
from fieldwise.sparse.model.factors import TABLE, Factors
from fieldwise.sparse.model.graph import Graph, merge_repeated_edges
from fieldwise.sparse.model.pairwise_models import PairwiseModel
from fieldwise.sparse.model.structure import detect_grid
from fieldwise.sparse.model.terms import Truncated


class FactorGraph(SparseModel):
    """A model with factors of any order, whose energy is ``constant + Σ table[y[scope]]``.

    Parameters
    ----------
    n_labels : array_like of int, shape (n_variables,)
        The label count of each variable.
    factors : iterable of tuple
        Each is ``(scope, table)`` or ``(scope, table, weight)``. A scope lists distinct variables,
        and its table has an axis of costs for each of them; ``inf`` forbids. On two variables, the
        table may be ``Potts``, ``TruncatedLinear`` or ``TruncatedQuadratic``.

        An (n, order) array of scopes adds n factors at once. They take one shared table or n
        tables, and one weight or n. A table object that is passed several times is stored once.
    constant : float
        Added to every energy.
    evidence : mapping of int to int, optional
        ``{variable: label}``. The other labels of those variables are forbidden.

    Raises
    ------
    FieldwiseError
        If shapes disagree, a cost is NaN or ``-inf``, or a node has no label of finite cost.
    TooLargeError
        If the model does not fit in the available memory.

    Notes
    -----
    Factors on fewer than two variables are summed into the unary costs and the constant. Results
    number the other factors in the order given, as ``scopes`` lists them.

    Examples
    --------
    >>> parity = np.indices((2, 2, 2)).sum(axis=0) % 2
    >>> model = fw.FactorGraph([2, 2, 2], [((0, 1, 2), parity), ((0,), [0, 3])])
    >>> model.energy([1, 0, 0])
    4.0
    """

    _factors: Factors

    def __init__(
        self,
        n_labels: ArrayLike,
        factors: Iterable[Sequence[Any]] = (),
        *,
        constant: float = 0,
        evidence: Mapping[int, int] | None = None,
    ) -> None:
        counts = assembly.validate_label_counts(n_labels)
        if not isinstance(constant, numbers.Real):
            raise build_cost_error("constant", constant)
        if not isinstance(factors, Iterable):
            raise FieldwiseError("factors must be a list of (scope, table).")
        raw = assembly.concatenate_raw_factors(list(_parse_factors(counts, factors)))
        assembled = assembly.assemble_factors(counts, raw, constant)
        self._factors = (
            assembled if evidence is None else assembly.apply_evidence(assembled, evidence)
        )

    @classmethod
    def from_factors(cls, factors: Factors) -> Self:
        """Wrap validated ``Factors``, such as those of another model, without copying them."""
        model = cls.__new__(cls)
        model._factors = factors
        return model

    def given(self, evidence: Mapping[int, int]) -> Self:
        """Return this model conditioned on ``evidence``, ``{variable: label}``. The tables are
        shared.
        """
        return self.from_factors(assembly.apply_evidence(self._factors, evidence))

    @property
    def factors(self) -> Factors:
        return self._factors

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._factors.n_nodes,)

    @property
    def is_pairwise(self) -> bool:
        return self._factors.is_pairwise

    @functools.cached_property
    def graph(self) -> Graph:
        if not self.is_pairwise:
            raise FieldwiseError(
                f"A pairwise model is required, but a factor has {self._factors.orders.max()} "
                "variables."
            )
        return flat.convert_to_graph(self._factors)

    @functools.cached_property
    def _grid(self) -> tuple[Graph, tuple[int, int]] | None:
        return detect_grid(self.graph)

    @functools.cached_property
    def simple_graph(self) -> Graph:
        return self._grid[0] if self._grid else merge_repeated_edges(self.graph)

    @property
    def grid_shape(self) -> tuple[int, ...] | None:
        return self._grid[1] if self._grid else None

    def __repr__(self) -> str:
        factors = self._factors
        return (
            f"<FactorGraph: {factors.n_nodes} variables, {len(factors.terms)} factors of order up "
            f"to {factors.orders.max(initial=1)}, {self.n_labels.max()} labels>"
        )


def _is_batch(factor: Any) -> bool:
    """Return whether the ``(scope, table, ...)`` tuple ``factor`` has a 2-D array of scopes."""
    if not (isinstance(factor, tuple | list) and 2 <= len(factor) <= 3):
        raise FieldwiseError(
            f"a factor must be (scope, table) or (scope, table, weight), not {factor!r:.60}."
        )
    scope = factor[0]
    if isinstance(scope, tuple | list):
        return len(scope) > 0 and type(scope[0]) is not int and np.iterable(scope[0])
    return np.ndim(scope) > 1


def _parse_factors(counts: Array, factors: Iterable[Sequence[Any]]) -> Iterator[RawFactors]:
    """Yield ``RawFactors`` for each batch, and for each run of single factors."""
    n_factors = 0
    for batched, run in itertools.groupby(factors, _is_batch):
        for items in run if batched else [list(run)]:
            raw = (_parse_batch if batched else _parse_single_factors)(counts, items, n_factors)
            n_factors += len(raw.orders)
            yield raw


def _parse_weights(values: Any, n_factors: int, scales: Any) -> Array:
    """Return ``values * scales`` for each factor, with 0 · ∞ = 0."""
    weights = as_real_array(values, "a factor's weight").astype(np.float64)
    if weights.shape not in ((), (n_factors,)):
        raise FieldwiseError(f"{n_factors} factors cannot take weights of shape {weights.shape}.")
    product = np.zeros(n_factors)
    with np.errstate(over="ignore"):
        return np.multiply(weights, scales, out=product, where=(weights != 0) & (scales != 0))


def _build_shape_error(factor: int, table: Any, expected: Array) -> FieldwiseError:
    received = table if isinstance(table, Truncated) else f"a table of shape {np.shape(table)}"
    return FieldwiseError(
        f"factor {factor} has {received}, but its variables have {tuple(expected.tolist())} labels."
    )


def _parse_batch(counts: Array, item: Sequence[Any], first: int) -> RawFactors:
    """Convert a tuple with a 2-D array of scopes. Errors number its factors from ``first``."""
    scopes, table = as_real_array(item[0], "scopes"), item[1]
    if scopes.ndim != 2:
        raise FieldwiseError(f"scopes must have shape (n_factors, order), not {scopes.shape}.")
    n_factors, order = scopes.shape
    if not n_factors:
        return assembly.concatenate_raw_factors([])
    assembly.check_item_count(n_factors, "factors", 64 + 16 * order)
    orders = np.full(n_factors, order)
    scopes = assembly.validate_scopes(scopes.reshape(-1), orders, len(counts), first)
    shapes = counts[scopes].reshape(n_factors, order)
    if isinstance(table, Truncated):
        values, kind, scale, has_table_per_factor = (
            np.array([float(table.cap)]),
            table.power,
            table.weight,
            False,
        )
        is_invalid = orders != 2
    else:
        values, kind, scale = as_real_array(table, f"the table of factor {first}"), TABLE, 1
        has_table_per_factor = values.ndim == order + 1 and len(values) == n_factors
        table = values[0] if has_table_per_factor else values
        is_invalid = (shapes != table.shape).any(axis=1) if table.ndim == order else orders >= 0
    if is_invalid.any():
        raise _build_shape_error(
            first + int(is_invalid.argmax()), table, shapes[is_invalid.argmax()]
        )
    # A strided or broadcast array is copied when it is flattened.
    job = f"Copying {values.size:,} costs"
    require_memory(0 if values.flags.c_contiguous else values.nbytes, job, "Use fewer labels.")
    n_terms = n_factors if has_table_per_factor else 1
    return RawFactors(
        scopes,
        orders,
        np.arange(n_factors) if has_table_per_factor else np.zeros(n_factors, np.int64),
        _parse_weights(item[2] if len(item) > 2 else 1, n_factors, float(scale)),
        values.reshape(-1),
        np.full(n_terms, values.size // n_terms),
        np.full(n_terms, kind),
    )


def _parse_single_factors(counts: Array, items: Sequence[Any], first: int) -> RawFactors:
    """Convert tuples with one scope each. Errors number the factors from ``first``."""
    scope_lists: list[Any] = [item[0] if np.iterable(item[0]) else item[:1] for item in items]
    orders = np.fromiter(map(len, scope_lists), np.int64, len(items))
    scopes = as_real_array(list(itertools.chain.from_iterable(scope_lists)), "a scope")
    if scopes.ndim != 1:
        raise FieldwiseError("a scope must be a flat list of variables.")
    scopes = assembly.validate_scopes(scopes, orders, len(counts), first)

    rows: dict[int, int] = {}
    terms = np.array([rows.setdefault(id(item[1]), len(rows)) for item in items])
    parts, shapes = [], []
    kinds, scales = np.full(len(rows), TABLE), np.ones(len(rows))
    for row, index in enumerate(np.unique(terms, return_index=True)[1].tolist()):
        table = items[index][1]
        if isinstance(table, Truncated):
            kinds[row], scales[row] = table.power, table.weight
            parts.append(np.full((1, 1), float(table.cap)))
        else:
            is_array = type(table) is np.ndarray
            parts.append(
                table if is_array else as_real_array(table, f"factor {first + index}'s table")
            )
        shapes.append(parts[-1].shape)

    n_axes, starts = np.fromiter(map(len, shapes), np.int64), compute_row_starts(orders)
    is_invalid = n_axes[terms] != orders
    if not is_invalid.any():
        lengths = np.fromiter(itertools.chain.from_iterable(shapes), np.int64)
        unequal = (
            lengths[concatenate_ranges(compute_row_starts(n_axes)[terms], orders)] != counts[scopes]
        )
        is_invalid[np.repeat(np.arange(len(items)), orders)[unequal]] = True
        is_invalid &= kinds[terms] == TABLE
    if is_invalid.any():
        index = int(is_invalid.argmax())
        expected = counts[scopes[starts[index] : starts[index + 1]]]
        raise _build_shape_error(first + index, items[index][1], expected)
    raw_weights = [item[2] if len(item) > 2 else 1 for item in items]
    weights, sizes = (
        _parse_weights(raw_weights, len(items), scales[terms]),
        [part.size for part in parts],
    )
    values = concatenate_arrays(parts, "a factor's table")
    return RawFactors(scopes, orders, terms, weights, values, np.array(sizes), kinds)


def build_model_like(model: SparseModel, factors: Factors) -> SparseModel:
    """Return a model of ``factors`` whose labelings have the shape of those of ``model``."""
    if isinstance(model, FactorGraph):
        return FactorGraph.from_factors(factors)
    return PairwiseModel(flat.convert_to_graph(factors), model.shape)
