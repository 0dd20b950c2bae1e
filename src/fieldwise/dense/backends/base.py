"""The interface between dense inference and a back end: filters, the step and its transpose.

Validation, the iteration loop, label merging, the backward recursion and the losses are written
once, above this interface. Arrays typed ``Any`` are the back end's own: NumPy arrays or tensors.
"Rows" are an array of shape (n_points, n_labels), which may be followed by padding rows.

A new back end subclasses ``Backend`` in a package of its own, and is listed in ``select_backend``.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from numpy.typing import ArrayLike

from fieldwise.core.checks import Array
from fieldwise.dense.backends.merged_labels import MergedLabels
from fieldwise.dense.model.boundary_sample import BoundarySample, sample_boundaries
from fieldwise.dense.model.compatibility import Compatibility
from fieldwise.dense.model.domain import Domain, TileContext
from fieldwise.dense.model.features import Features
from fieldwise.dense.model.operations import ArrayOperations


class GaussianFilter(Protocol):
    """The matrix K of a normalized Gaussian kernel, as a linear operator."""

    @property
    def diagonal(self) -> Any:
        """K[i, i] for each point. A lattice has it only if built with ``keep_simplex_axes``."""

    @property
    def norm(self) -> float:
        """An upper bound on the spectral norm of K."""

    def apply(self, values: Any, threads: int, transpose: bool = False) -> Any:
        """Return K, or its transpose, times ``values`` of shape (n_points, n_channels)."""


type Terms = Sequence[tuple[Any, Compatibility]]
"""For each pairwise term, its ``GaussianFilter`` and its label compatibility."""


class Stepper(Protocol):
    """The state of mean-field inference, which advances one iteration at a time.

    ``last`` marks the final call. With ``log``, that call stores log-marginals and no labels.
    """

    @property
    def marginals(self) -> Any:
        """The marginals, shape (n_points, n_labels)."""

    @property
    def labels(self) -> Any:
        """The most probable label of each point, shape (n_points,)."""

    def start(self, logits: Any, last: bool, log: bool = False) -> None:
        """Set the marginals to the softmax of the rows ``logits``, or of the unary's if None."""

    def step(self, last: bool, measure: bool, log: bool = False) -> float:
        """Update all marginals. With ``measure``, return the largest absolute change."""


class FeatureGradient(Protocol):
    """Accumulates the gradient of one term's features over the steps.

    Each step contributes the gradient of ⟨grad_logits, K marginals A⟩, where A is the affinity.
    """

    def add(self, grad_logits: Any, marginals: Any, messages: Any, grad_messages: Any, /) -> None:
        """Add one step, given its rows and the two values of ``Tape.tables``."""

    def finish(self, grad_diagonal: Any, /) -> Any:
        """Return the gradient, shape (dimensions, n_points). ``grad_diagonal`` may be None."""


class Tape(Stepper, Protocol):
    """A stepper that records each step, and can apply the step's transpose."""

    history: list[Any]
    """The marginals at the start and after each step."""

    def begin_backward(self, grad_output: Any, /) -> Any:
        """Begin a backward pass at the gradient of the log-marginals, which it may overwrite.

        Returns the rows in which the gradient of the unary logits accumulates.
        """

    def backward_step(self, step: int, keep: bool) -> Any:
        """Compute and splat the gradient of the logits of ``step``. With ``keep``, return it."""

    def compute_affinity_gradient(self, term: int, step: int, full_matrix: bool, /) -> Any:
        """Return what the last ``backward_step`` adds to the gradient of a term's affinity.

        Without ``full_matrix``, only the diagonal is computed.
        """

    def blur_transpose(self) -> None:
        """Blur what ``backward_step`` splatted, for the preceding step to slice."""

    def create_feature_gradient(self, term: int) -> FeatureGradient:
        """Create an accumulator for the gradient of the features of term ``term``."""

    def get_tables(self, term: int, step: int) -> tuple[Any, Any]:
        """Return the vertex table that ``step`` sliced, and the latest of ``blur_transpose``."""


class Backend(ABC):
    """The array operations and kernels of dense inference on one device."""

    threads: int = 1
    operations: ArrayOperations = ArrayOperations()
    device: Any = None
    """The torch device, or None if the back end computes on NumPy arrays."""
    supports_batches: bool = False
    """Whether the back end solves a batch of images as one problem."""

    def enter_context(self) -> AbstractContextManager[None]:
        """Return the context in which all work on this back end runs."""
        return nullcontext()

    def sample_boundaries(
        self,
        logits: Any,
        image: Any,
        mask: Array | None = None,
        offset: Sequence[int] | None = None,
        core: Sequence[slice] | None = None,
        unknown: Array | None = None,
    ) -> list[BoundarySample]:
        """Return ``boundary_sample.sample_boundaries`` of a batch in this back end's arrays."""
        return sample_boundaries(logits, image, self.operations, mask, offset, core, unknown)

    @abstractmethod
    def require_memory(
        self, grid: tuple[int, ...], n_labels: int, n_terms: int, copies: int
    ) -> None:
        """Raise ``TooLargeError`` unless the terms and ``copies`` arrays of scores fit."""

    @abstractmethod
    def as_array(self, values: Any, name: str) -> Any:
        """Convert the caller's argument ``name`` to a real-valued array of this back end."""

    @abstractmethod
    def create_domain(
        self,
        grid: tuple[int, ...],
        image: Any,
        spacing: ArrayLike | None,
        mask: ArrayLike | None,
        intensity_range: float | None,
        tile: TileContext | None,
        *,
        stacked: bool = False,
    ) -> Domain:
        """Create a ``Domain``. If ``stacked``, the first axis of ``grid`` indexes a batch."""

    @abstractmethod
    def compute_features(self, features: Features, dtype: type) -> Any:
        """Return the features of every point, shape (dimensions, n_points)."""

    @abstractmethod
    def allocate_rows(self, n_points: int, n_labels: int, dtype: type) -> Any:
        """Return uninitialized rows."""

    @abstractmethod
    def take_rows(self, table: Any, indices: Array, /) -> Any:
        """Return new rows that hold ``table[indices]``."""

    @abstractmethod
    def compute_unary_logits(
        self, scores: Any, name: str, domain: Domain, *, sigmoid: bool, dtype: type, floor: float
    ) -> Any:
        """Validate ``scores``, whose label axis is last, and return logits for every pixel.

        ``name`` is the caller's argument, and selects the kind of scores. Coarse scores are
        upsampled. With ``sigmoid``, one channel scores label 1 against label 0. Probabilities
        are clipped at ``floor``.
        """

    @abstractmethod
    def regress_logits(self, features: Any, weights: Array, dtype: type) -> Any:
        """Return the logits ``features @ weights.T``."""

    @abstractmethod
    def calibrate(self, rows: Any, scale: ArrayLike, bias: ArrayLike) -> Any:
        """Return ``scale * log_softmax(rows) + bias``. It may overwrite ``rows``."""

    @abstractmethod
    def compute_calibration_gradients(
        self, rows: Any, gradient: Any, scale: ArrayLike, bias: ArrayLike
    ) -> tuple[Array, Array]:
        """Return the gradients of ``scale`` and ``bias``, given calibrated rows and their gradient.

        ``gradient`` is overwritten with the gradient of the logits before calibration.
        """

    @abstractmethod
    def create_filter(
        self, kind: str, features: Features, normalization: str, keep_simplex_axes: bool
    ) -> GaussianFilter:
        """Build a "lattice" or "exact" filter.

        A lattice needs ``keep_simplex_axes`` for its diagonal and for feature gradients.
        """

    @abstractmethod
    def create_stepper(
        self,
        logits: Any,
        n_points: int,
        terms: Terms,
        update: str,
        damping: float,
        store_every_iteration: bool,
    ) -> Stepper:
        """Create a stepper, which may overwrite the rows ``logits``.

        Without ``store_every_iteration``, marginals and labels exist only after the last step.
        """

    @abstractmethod
    def create_tape(
        self, logits: Any, n_points: int, terms: Terms, update: str, n_iter: int
    ) -> Tape:
        """Create a tape for ``n_iter`` undamped steps."""

    def create_fast_stepper(self, logits: Any, n_points: int, terms: Terms, out: Any) -> Stepper:
        """Create a stepper for the undamped concave update, without ``measure`` or ``log``.

        A back end may use specialized kernels here. It may write the marginals to the rows
        ``out``, which may be ``logits``, and must modify no other rows.
        """
        if out is not logits:
            out[...] = logits
        return self.create_stepper(out, n_points, terms, "concave", 0, store_every_iteration=False)

    def list_merged_widths(self, n_points: int, n_labels: int, terms: Terms) -> list[int]:
        """Return the column counts, ascending, to which merging ``n_labels`` labels would pay."""
        return [width for width in (8, 16, 24, 32, 48, 64, 128) if 2 * width <= n_labels]

    def merge_labels(self, logits: Any, n_points: int, kept: Array) -> MergedLabels:
        """Merge the labels that are not in ``kept``. The rows ``logits`` are not modified."""
        return MergedLabels(logits, n_points, kept)
