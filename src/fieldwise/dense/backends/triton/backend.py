"""The Triton back end. Whatever no kernel covers runs in the torch back end's code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import ArrayLike
from torch import Tensor

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.dense.backends.base import GaussianFilter, Stepper, Tape, Terms
from fieldwise.dense.backends.filter_cache import FilterCache
from fieldwise.dense.backends.torch.backend import TorchBackend
from fieldwise.dense.backends.torch.features import DeviceFeatures
from fieldwise.dense.backends.torch.sorted_lattice import SortedLattice
from fieldwise.dense.backends.triton import scores as score_kernels
from fieldwise.dense.backends.triton.lattice import HashedLattice, find_key_steps
from fieldwise.dense.backends.triton.operations import TritonOperations
from fieldwise.dense.backends.triton.stepper import FusedStepper, FusedTape
from fieldwise.dense.model.domain import Domain
from fieldwise.dense.model.scores import ENERGIES, PROBABILITIES, check_rows, get_score_kind

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Lattices of positions alone are kept for the next image. For small images, the launches that build
# one take longer than its kernels. An entry takes about 100 bytes a point.
_MAX_CACHED_POINTS = 2**19
_grid_lattices = FilterCache(max_count=4)


class TritonBackend(TorchBackend):
    operations = TritonOperations()

    def __init__(self, device: Any, *, has_host_data: bool = False) -> None:
        super().__init__(device, has_host_data=has_host_data)
        if self.device.type != "cuda" and not triton.knobs.runtime.interpret:
            raise FieldwiseError(
                f"backend='triton' needs a CUDA device, but the device is {str(device)!r}. Pass "
                "device='cuda', or omit backend.",
                parameter="backend",
            )

    @contextmanager
    def enter_context(self) -> Iterator[None]:
        # Triton launches on the current device, whichever device its arguments are on.
        with (
            super().enter_context(),
            torch.cuda.device(self.device if self.device.type == "cuda" else -1),
        ):
            yield

    def compute_unary_logits(
        self, scores: Any, name: str, domain: Domain, *, sigmoid: bool, dtype: type, floor: float
    ) -> Any:
        kind = get_score_kind(name)
        if sigmoid or kind == ENERGIES or dtype != np.float32 or scores.dtype not in _KERNEL_DTYPES:
            return super().compute_unary_logits(
                scores, name, domain, sigmoid=sigmoid, dtype=dtype, floor=floor
            )
        scores = self._upsample_scores(scores, domain)
        # In a batch with its labels on axis 1, the axes after the first flatten without a copy.
        by_image = scores.reshape(len(scores), -1, scores.shape[-1])
        logits, is_invalid = score_kernels.read_scores(
            by_image, floor if kind == PROBABILITIES else None
        )
        if is_invalid.any():
            check_rows(by_image.flatten(0, 1), is_invalid, name, domain)
        return logits

    def calibrate(self, rows: Any, scale: ArrayLike, bias: ArrayLike) -> Any:
        if _are_kernel_rows(rows):
            return score_kernels.calibrate_logits(rows, scale, bias)
        return super().calibrate(rows, scale, bias)

    def compute_calibration_gradients(
        self, rows: Any, gradient: Any, scale: ArrayLike, bias: ArrayLike
    ) -> tuple[Array, Array]:
        if _are_kernel_rows(rows) and _are_kernel_rows(gradient):
            return score_kernels.compute_calibration_gradients(rows, gradient, scale, bias)
        return super().compute_calibration_gradients(rows, gradient, scale, bias)

    def list_merged_widths(self, n_points: int, n_labels: int, terms: Terms) -> list[int]:
        # Merging labels synchronizes, and each width would compile its own kernels.
        return []

    def _create_lattice(
        self, features: DeviceFeatures, normalization: str, keep_simplex_axes: bool
    ) -> GaussianFilter:
        def create_lattice() -> GaussianFilter:
            if (key_steps := find_key_steps(features)) is None:
                return SortedLattice(features, normalization)
            return HashedLattice(features, normalization, key_steps, keep_simplex_axes)

        is_grid = not features.values.shape[1] and features.pixels is None
        if not is_grid or features.transform is not None or features.n_points > _MAX_CACHED_POINTS:
            return create_lattice()
        # Kernels on another stream could read a lattice before it is complete.
        stream = torch.cuda.current_stream().stream_id if self.device.type == "cuda" else None
        scaling = features.origin.tobytes(), features.sigmas.tobytes()
        device = features.values.device
        key = device, stream, features.grid, scaling, normalization, keep_simplex_axes
        return _grid_lattices.get_or_create(key, create_lattice)

    def create_stepper(
        self,
        logits: Any,
        n_points: int,
        terms: Terms,
        update: str,
        damping: float,
        store_every_iteration: bool,
    ) -> Stepper:
        if _can_fuse(terms, update) and not damping:
            return FusedStepper(logits, terms)
        return super().create_stepper(
            logits, n_points, terms, update, damping, store_every_iteration
        )

    def create_tape(
        self, logits: Any, n_points: int, terms: Terms, update: str, n_iter: int
    ) -> Tape:
        if _can_fuse(terms, update):
            return FusedTape(logits, terms)
        return super().create_tape(logits, n_points, terms, update, n_iter)


def _are_kernel_rows(rows: Tensor) -> bool:
    return rows.dtype == torch.float32 and rows.is_contiguous() and len(rows) > 0


def _can_fuse(terms: Terms, update: str) -> bool:
    are_hashed = [isinstance(gaussian, HashedLattice) for gaussian, _ in terms]
    return update == "concave" and any(are_hashed) and all(are_hashed)
