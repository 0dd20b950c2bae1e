"""The implementation of the ``Backend`` interface in plain torch operations."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array
from fieldwise.core.errors import FieldwiseError, TooLargeError
from fieldwise.core.tensors import convert_like, to_device
from fieldwise.dense.backends.base import Backend, GaussianFilter, Stepper, Tape, Terms
from fieldwise.dense.backends.torch.domain import DeviceDomain
from fieldwise.dense.backends.torch.estimation import download_samples, sample_profiles
from fieldwise.dense.backends.torch.features import DeviceFeatures
from fieldwise.dense.backends.torch.filters import ExactFilter
from fieldwise.dense.backends.torch.operations import TorchOperations
from fieldwise.dense.backends.torch.scores import (
    calibrate_logits,
    compute_calibration_gradients,
    compute_unary_logits,
)
from fieldwise.dense.backends.torch.sorted_lattice import SortedLattice
from fieldwise.dense.backends.torch.stepper import TorchStepper, TorchTape
from fieldwise.dense.model.boundary_sample import BoundarySample
from fieldwise.dense.model.domain import Domain, TileContext
from fieldwise.dense.model.features import Features
from fieldwise.dense.model.limits import check_exact_size, require_inference_memory
from fieldwise.dense.model.resampling import Resampler

# Relative to Numba: unfused steps hold more arrays of scores, and sorting holds copies of the keys.
_EXTRA_SCORE_COPIES, _LATTICE_SIZE_FACTOR = 5, 6
_thread_streams = threading.local()


class DeviceMemoryError(TooLargeError, torch.OutOfMemoryError):
    """The device is out of memory. A handler of ``torch.OutOfMemoryError`` catches it too."""


class TorchBackend(Backend):
    supports_batches = True

    operations = TorchOperations()

    def __init__(self, device: Any, *, has_host_data: bool = False) -> None:
        """With ``has_host_data``, inputs and results are on the host, so any stream will do."""
        try:
            self.device = torch.device(device)
            _check_device(self.device)
        # The type of the error depends on the type of the missing device.
        except (RuntimeError, AssertionError, ImportError, TypeError) as error:
            raise FieldwiseError(
                f"device {str(device)!r} is not available: {_get_first_sentence(error)}. Install a "
                "torch that supports it, or choose another, such as 'cpu'.",
                parameter="device",
            ) from error
        self._uses_own_stream = has_host_data and self.device.type == "cuda"

    @contextmanager
    def enter_context(self) -> Iterator[None]:
        try:
            with (
                torch.no_grad(),
                torch.autocast(self.device.type, enabled=False),
                _use_thread_stream(self.device) if self._uses_own_stream else nullcontext(),
            ):
                yield
        except DeviceMemoryError:
            raise
        except torch.OutOfMemoryError as error:
            raise DeviceMemoryError(
                f"{_get_first_sentence(error)}. Use a smaller batch, tiles, or the CPU."
            ) from error

    def sample_boundaries(
        self,
        logits: Any,
        image: Any,
        mask: Array | None = None,
        offset: Sequence[int] | None = None,
        core: Sequence[slice] | None = None,
        unknown: Array | None = None,
    ) -> list[BoundarySample]:
        return download_samples(sample_profiles(logits, image, mask, offset, core, unknown))

    def require_memory(
        self, grid: tuple[int, ...], n_labels: int, n_terms: int, copies: int
    ) -> None:
        # An accelerator raises an error when it is full, but the host would kill the process.
        if self.device.type == "cpu":
            require_inference_memory(
                grid, n_labels, n_terms * _LATTICE_SIZE_FACTOR, copies + _EXTRA_SCORE_COPIES
            )

    def as_array(self, values: Any, name: str) -> Any:
        if isinstance(values, torch.Tensor) and not values.is_complex():
            return values.detach().to(self.device)
        # Uploading in memory order leaves any transposition to the device.
        array = as_real_array(values, name)
        order = np.argsort(-np.abs(array.strides), kind="stable").tolist()
        return to_device(array.transpose(order), self.device).permute(np.argsort(order).tolist())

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
        return DeviceDomain(grid, image, spacing, mask, intensity_range, tile, stacked)

    def compute_features(self, features: Any, dtype: type) -> Any:
        return features.compute_planes(dtype)

    def allocate_rows(self, n_points: int, n_labels: int, dtype: type) -> Any:
        return torch.empty(n_points, n_labels, dtype=_get_torch_dtype(dtype), device=self.device)

    def take_rows(self, table: Any, rows: Array) -> Any:
        return table.index_select(0, convert_like(rows, table))

    def compute_unary_logits(
        self, scores: Any, name: str, domain: Domain, *, sigmoid: bool, dtype: type, floor: float
    ) -> Any:
        return compute_unary_logits(
            self._upsample_scores(scores, domain),
            name,
            domain,
            sigmoid,
            _get_torch_dtype(dtype),
            floor,
        )

    def _upsample_scores(self, scores: Any, domain: Domain) -> Any:
        if (score_grid := tuple(scores.shape[:-1])) == domain.grid:
            return scores
        strides = np.divide(domain.grid, score_grid).tolist()
        return Resampler(score_grid, domain.grid, strides).interpolate(
            scores.float(), self.operations
        )

    def regress_logits(self, features: Any, weights: Array, dtype: type) -> Any:
        features = features.to(_get_torch_dtype(dtype))
        return features @ convert_like(weights.T, features)

    def calibrate(self, rows: Any, scale: ArrayLike, bias: ArrayLike) -> Any:
        return calibrate_logits(rows, scale, bias)

    def compute_calibration_gradients(
        self, rows: Any, gradient: Any, scale: ArrayLike, bias: ArrayLike
    ) -> tuple[Array, Array]:
        return compute_calibration_gradients(rows, gradient, scale, bias)

    def create_filter(
        self, kind: str, features: Features, normalization: str, keep_simplex_axes: bool
    ) -> GaussianFilter:
        if not isinstance(features, DeviceFeatures):
            features = DeviceFeatures.stack([features], to_device(features.values, self.device))
        if kind == "lattice":
            return self._create_lattice(features, normalization, keep_simplex_axes)
        on_host = self.device.type == "cpu"
        check_exact_size(features.n_points // features.n_images, 4 * features.n_images * on_host)
        return ExactFilter(features, normalization)

    def _create_lattice(
        self, features: DeviceFeatures, normalization: str, keep_simplex_axes: bool
    ) -> GaussianFilter:
        return SortedLattice(features, normalization)

    def create_stepper(
        self,
        logits: Any,
        n_points: int,
        terms: Terms,
        update: str,
        damping: float,
        store_every_iteration: bool,
    ) -> Stepper:
        return TorchStepper(logits, terms, update, damping)

    def create_tape(
        self, logits: Any, n_points: int, terms: Terms, update: str, n_iter: int
    ) -> Tape:
        return TorchTape(logits, terms, update)


@contextmanager
def _use_thread_stream(device: torch.device) -> Iterator[None]:
    """Run on this thread's own CUDA stream, so that transfers overlap others' kernels."""
    streams = vars(_thread_streams)
    if (stream := streams.get(str(device))) is None:
        stream = streams[str(device)] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


@cache
def _check_device(device: torch.device) -> None:
    """Raise torch's error if ``device`` cannot compute. It synchronizes, so success is cached."""
    torch.zeros(1, device=device).item()


def _get_torch_dtype(dtype: type) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def _get_first_sentence(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
