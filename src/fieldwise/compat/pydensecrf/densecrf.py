"""The models of ``pydensecrf.densecrf``. Arrays have the shape (labels or features, points)."""

import math
import multiprocessing
import warnings
from dataclasses import replace
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.compat.pydensecrf.eigen import MatrixXf
from fieldwise.core.checks import Array, as_real_array, find_first_index, validate_integer
from fieldwise.core.deferred import evaluate
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.memory import require_memory
from fieldwise.core.threads import resolve_thread_count
from fieldwise.dense.backends.numba.backend import NumbaBackend
from fieldwise.dense.backends.numba.blocks import allocate_point_rows
from fieldwise.dense.backends.numba.filters import Filter
from fieldwise.dense.backends.numba.scores import convert_scores
from fieldwise.dense.backends.numba.stepper import NumbaStepper
from fieldwise.dense.mean_field import infer_marginals
from fieldwise.dense.model.compatibility import MAX_COST, Compatibility
from fieldwise.dense.model.domain import Domain, validate_positive_vector
from fieldwise.dense.model.features import Features
from fieldwise.dense.model.limits import check_term_count, estimate_bytes_per_pixel
from fieldwise.dense.model.scores import ENERGIES


class KernelType(IntEnum):
    """Which of a kernel's parameters could be learned. It has no effect on inference."""

    CONST_KERNEL = 0
    DIAG_KERNEL = 1
    FULL_KERNEL = 2


class NormalizationType(IntEnum):
    NO_NORMALIZATION = 0
    NORMALIZE_BEFORE = 1
    NORMALIZE_AFTER = 2
    NORMALIZE_SYMMETRIC = 3


CONST_KERNEL, DIAG_KERNEL, FULL_KERNEL = KernelType
NO_NORMALIZATION, NORMALIZE_BEFORE, NORMALIZE_AFTER, NORMALIZE_SYMMETRIC = NormalizationType

_NORMALIZATIONS = dict(enumerate(["none", "before", "after", "symmetric"]))
_MIN_PROBABILITY = 1e-20
_MAX_REFERENCE_ENERGY = 100
_TOLERANCE = 1e-4
"""The largest change of a marginal that a shortcut may cause."""
_MAX_SIGMAS = 1e9


class Unary:
    """Unary energies of shape (labels, points), which any number of models may use."""

    energies: Array


class ConstUnary(Unary):
    def __init__(self, u: ArrayLike) -> None:
        self.energies = _as_matrix(u, "u").copy()


class LogisticUnary(Unary):
    """The energies ``L @ f``, for weights (labels, features) and ``f`` (features, points)."""

    def __init__(self, L: ArrayLike, f: ArrayLike) -> None:
        weights = _as_matrix(L, "L")
        features = _as_matrix(f, "f", n_rows=weights.shape[1])
        self.energies = np.matmul(weights, features, dtype=np.float32)


class DenseCRF:
    """A dense CRF of ``nvar`` points and ``nlabels`` labels, solved by the concave update.

    ``threads`` defaults to every core, or to one in a worker of a process pool.

    Examples
    --------
    >>> crf = DenseCRF(3, 2)
    >>> crf.setUnaryEnergy([[0, 0.5, 0], [2, 0, 2]])
    >>> crf.addPairwiseEnergy([[0, 0.5, 1]], compat=3)
    >>> np.argmax(crf.inference(5), axis=0)
    array([0, 0, 0])
    """

    def __init__(self, nvar: int, nlabels: int, *, threads: int | None = None) -> None:
        self._grid: tuple[int, ...] = (validate_integer(nvar, "nvar", minimum=1),)
        self._n_points = self._grid[0]
        self._n_labels = validate_integer(nlabels, "nlabels", minimum=1)
        require_memory(
            self._n_points * estimate_bytes_per_pixel(self._n_labels, n_terms=2, copies=2),
            f"a dense CRF of {self._n_points:,} points with nlabels={self._n_labels}",
            "Check the order of the arguments, or process the image in tiles.",
        )
        if self._n_labels == 1:
            warnings.warn(
                "nlabels is 1, so every marginal is 1 and every label is 0. For one sigmoid "
                "channel p, pass nlabels=2 and unary_from_softmax(np.stack([1 - p, p])).",
                stacklevel=2 + isinstance(self, DenseCRF2D),
            )
        self._requested_threads = None if threads is None else resolve_thread_count(threads)
        self._terms: list[tuple[Filter, Compatibility]] = []
        self._logits: Array | None = None
        # Logits omit a constant for each point, which klDivergence restores from one reference
        # energy: that of ``_reference_label`` or, if that is None, the minimum.
        self._reference_energies: Array = np.zeros(1)
        self._reference_label: int | None = None

    def setUnaryEnergy(self, u: ArrayLike, f: ArrayLike | None = None) -> None:
        """Copy the energies ``u`` or, given features ``f``, use ``u @ f``."""
        name = "u" if f is None else "u @ f"
        energies = u if f is None else LogisticUnary(u, f).energies
        energies = _as_matrix(energies, name, self._n_labels, self._n_points)
        logits = self._allocate_rows()
        is_invalid = convert_scores(energies.T, ENERGIES, 0.0, logits, self._backend.threads)
        if is_invalid.any():
            point = int(is_invalid.argmax())
            column = energies[:, point]
            problem = (
                "NaN" if np.isnan(column).any() else "-inf" if column.min() < 0 else "only inf"
            )
            raise FieldwiseError(
                f"{name} has {problem} in column {point}. Each column needs a finite energy, and "
                "inf forbids a label. unary_from_softmax clips probabilities of 0.",
                parameter="u",
            )
        self._logits = logits
        self._reference_energies, self._reference_label = energies[0].copy(), 0
        if not np.abs(self._reference_energies).max() < _MAX_REFERENCE_ENERGY:
            self._reference_energies, self._reference_label = energies.min(axis=0), None

    def setUnary(self, u: Unary) -> None:
        if not hasattr(u, "energies"):
            raise FieldwiseError(
                f"u must be a ConstUnary or a LogisticUnary, not {type(u).__name__}. "
                "For an array, use setUnaryEnergy."
            )
        self.setUnaryEnergy(u.energies)

    def addPairwiseEnergy(
        self,
        features: ArrayLike,
        compat: ArrayLike,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """Add a Gaussian kernel on ``features`` that are already divided by their sigmas.

        ``compat`` is a Potts weight, which smooths if positive; or a vector or a matrix of costs,
        which smooth if their diagonal is negative.
        """
        rows = _as_matrix(features, "features", n_columns=self._n_points)
        _check_extent(rows, 1, "features", "Divide them by larger sigmas.")
        self._add_term(Domain(self._grid).build_explicit_features(rows.T), compat, normalization)

    def inference(self, niter: int) -> MatrixXf:
        """Return the marginals after ``niter`` updates of softmax(-unary)."""
        problem = self._get_unary_logits(), self._n_points, self._terms
        _, marginals = infer_marginals(
            *problem,
            validate_integer(niter, "niter"),
            self._backend,
            out=self._allocate_rows(),
            tolerance=_TOLERANCE,
        )
        return evaluate(marginals).T.view(MatrixXf)

    def startInference(self) -> tuple[MatrixXf, MatrixXf, MatrixXf]:
        """Return the initial marginals, and two temporaries that ``stepInference`` ignores."""
        return self.inference(0), MatrixXf(), MatrixXf()

    def stepInference(self, Q: Array, tmp1: object = None, tmp2: object = None) -> None:
        """Update ``Q`` once, in place."""
        if not (isinstance(Q, np.ndarray) and Q.dtype.kind == "f" and Q.flags.writeable):
            raise FieldwiseError("Q is updated in place, so pass startInference's or matrixXf(q).")
        rows = self._allocate_rows()
        rows[: self._n_points] = self._read_marginals(Q)
        problem = self._get_unary_logits(), self._n_points, self._terms
        stepper = NumbaStepper(*problem, self._backend.threads, out=rows)
        stepper.resume()
        stepper.step(last=True, measure=False)
        Q[...] = stepper.marginals.T

    def klDivergence(self, Q: ArrayLike) -> float:
        """Return pydensecrf's objective, which omits log Z and counts each pair of points twice."""
        q = self._read_marginals(Q).astype(np.float32, copy=False)
        costs = np.log(np.maximum(q, _MIN_PROBABILITY))
        logits, label = self._get_unary_logits()[: self._n_points], self._reference_label
        min_energies = self._reference_energies + (0 if label is None else logits[:, label])
        costs += min_energies[:, None] - logits
        for lattice, mu in self._terms:
            filtered = lattice.apply(q, self._backend.threads)
            affinity = np.diag(mu.affinity) if mu.is_potts else mu.affinity
            costs += filtered @ (mu.offset - affinity).astype(np.float32)
        # A forbidden label costs nothing while its marginal is 0.
        return float(np.multiply(costs, q, out=np.zeros_like(q), where=q != 0).sum(dtype=float))

    @property
    def _backend(self) -> NumbaBackend:
        is_pool_worker = multiprocessing.parent_process() is not None
        default_threads = 1 if is_pool_worker else resolve_thread_count(None)
        return NumbaBackend(self._requested_threads or default_threads)

    def _add_term(self, features: Features, compat: ArrayLike, normalization: int) -> None:
        if normalization not in _NORMALIZATIONS:
            raise FieldwiseError(f"normalization must be 0, 1, 2 or 3, not {normalization!r}.")
        check_term_count(len(self._terms) + 1)
        mu = _read_compatibility(compat, self._n_labels)
        lattice = self._backend.create_filter(
            "lattice", features, _NORMALIZATIONS[normalization], keep_simplex_axes=False
        )
        self._terms.append((lattice, mu))

    def _allocate_rows(self) -> Array:
        return allocate_point_rows(self._n_points, self._n_labels, np.dtype(np.float32))

    def _get_unary_logits(self) -> Array:
        if self._logits is None:
            self._logits = self._allocate_rows()
            self._logits[:] = 0
        return self._logits

    def _read_marginals(self, Q: ArrayLike) -> Array:
        q = _as_matrix(Q, "Q", self._n_labels, self._n_points).T
        if not math.isfinite(q.max()) or not math.isfinite(q.min()):
            raise FieldwiseError("Q must be finite. Start from startInference.")
        return q


class DenseCRF2D(DenseCRF):
    """A dense CRF of an image. The width comes first, and pixel (x, y) is point y·w + x."""

    def __init__(self, w: int, h: int, nlabels: int, *, threads: int | None = None) -> None:
        grid = validate_integer(h, "h", minimum=1), validate_integer(w, "w", minimum=1)
        super().__init__(math.prod(grid), nlabels, threads=threads)
        self._grid = grid

    def addPairwiseGaussian(
        self,
        sxy: ArrayLike,
        compat: ArrayLike,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """Add a kernel on position. ``sxy`` is a number or (sx, sy)."""
        self._add_term(_create_positions(Domain(self._grid), sxy), compat, normalization)

    def addPairwiseBilateral(
        self,
        sxy: ArrayLike,
        srgb: ArrayLike,
        rgbim: ArrayLike,
        compat: ArrayLike,
        kernel: int = DIAG_KERNEL,
        normalization: int = NORMALIZE_SYMMETRIC,
    ) -> None:
        """Add a kernel on position and color. ``srgb`` is a number, or one for each channel."""
        image = np.atleast_3d(as_real_array(rgbim, "rgbim"))
        if image.shape[:-1] != self._grid:
            raise FieldwiseError(
                f"rgbim has shape {np.shape(rgbim)}, but the model's (height, width) is "
                f"{self._grid}. DenseCRF2D takes the width first, and the channels must come last."
            )
        sigmas = validate_positive_vector(srgb, image.shape[-1], "srgb", "channels")
        _check_colors(image, sigmas)
        domain = Domain(self._grid, image)
        features = _create_positions(domain, sxy).concatenate(
            domain.build_color_features(sigmas, False)
        )
        self._add_term(features, compat, normalization)


def _create_positions(domain: Domain, sxy: ArrayLike) -> Features:
    sigmas = validate_positive_vector(sxy, 2, "sxy", "spatial axes")[::-1]
    _check_extent(np.array([0, max(domain.grid)]), sigmas.min(), "(w, h)", "Use a larger sxy.")
    return domain.build_position_features(sigmas, "sxy")


def _check_extent(values: Array, sigma: float, name: str, hint: str) -> float:
    """Return the range of ``values``, which must be finite and not too many ``sigma`` long."""
    extent = float(values.max()) - float(values.min()) if values.size else 0.0
    if not math.isfinite(extent):
        index = find_first_index(~np.isfinite(values))
        raise FieldwiseError(f"{name} is not finite at index {index}. Replace such values.")
    if extent > _MAX_SIGMAS * sigma:
        raise FieldwiseError(
            f"{name} spans {extent / sigma:.3g} sigmas, and the limit is {_MAX_SIGMAS:g}. {hint}"
        )
    return extent


def _check_colors(image: Array, sigmas: Array) -> None:
    """Reject a float image that was scaled to about [0, 1], with sigmas meant for 0 to 255."""
    extent = _check_extent(image, sigmas.min(), "rgbim", "Use a larger srgb.")
    if image.dtype.kind == "f" and 0 < extent <= sigmas.min() and (image % 1).any():
        raise FieldwiseError(
            f"rgbim holds floats that span only {extent:.3g}, so with srgb={sigmas.min():g} all "
            "colors are alike. Scale rgbim to the range 0 to 255, or give srgb in its units.",
            parameter="rgbim",
        )


def _read_compatibility(compat: ArrayLike, n_labels: int) -> Compatibility:
    costs = as_real_array(compat, "compat").astype(np.float64)
    if costs.shape not in ((), (n_labels,), (n_labels, n_labels)):
        raise FieldwiseError(
            f"compat has shape {costs.shape}, but nlabels is {n_labels}. Pass a number, "
            f"{n_labels} numbers or a {n_labels} × {n_labels} matrix."
        )
    if not (largest := np.abs(costs).max()) <= MAX_COST:
        raise FieldwiseError(f"compat must be finite and within ±{MAX_COST:g}, not {largest}.")
    if costs.ndim == 2:
        return Compatibility.from_values((costs + costs.T) / 2, n_labels)
    # A number is a Potts weight, and a vector is the diagonal of a matrix of costs.
    weights = -costs if costs.ndim else costs
    return replace(Compatibility.from_values(weights, n_labels), offset=0.0)


def _as_matrix(
    values: ArrayLike, name: str, n_rows: int | None = None, n_columns: int | None = None
) -> Array:
    array = as_real_array(values, name)
    if array.ndim != 2 or array.shape != (n_rows or len(array), n_columns or array.shape[1]):
        raise FieldwiseError(
            f"{name} has shape {array.shape}, expected ({n_rows or 'any'}, "
            f"{n_columns or 'any'}). Put the labels or features first, and flatten the points."
        )
    return array
