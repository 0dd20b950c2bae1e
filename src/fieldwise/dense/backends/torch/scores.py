"""Conversion of scores to calibrated logits, and the gradient of the calibration."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fieldwise.core.checks import Array
from fieldwise.core.tensors import convert_like, sum_columns
from fieldwise.dense.backends.torch.features import to_floats
from fieldwise.dense.model.domain import Domain
from fieldwise.dense.model.scores import (
    ENERGIES,
    MIN_LOG_PROBABILITY,
    PROBABILITIES,
    PROBABILITY_SLACK,
    UNDERFLOW_GAP,
    check_rows,
    get_score_kind,
)


def compute_unary_logits(
    scores: Tensor, name: str, domain: Domain, sigmoid: bool, dtype: torch.dtype, floor: float
) -> Tensor:
    """Return checked rows of logits for ``scores``, of shape (*grid, n_scores)."""
    kind = get_score_kind(name)
    source = scores.reshape(-1, scores.shape[-1])
    rows = to_floats(source).contiguous()
    if sigmoid:
        rows = torch.hstack([1 - rows if kind == PROBABILITIES else torch.zeros_like(rows), rows])
    if kind == PROBABILITIES:
        low, high = rows.aminmax(dim=1)
        is_valid = (low >= -PROBABILITY_SLACK) & (high <= 1 + PROBABILITY_SLACK)
        logits = rows.to(dtype).clamp(min=floor).log_()
    else:
        rows = -rows if kind == ENERGIES else rows
        maxima = rows.amax(1)
        is_valid = maxima.isfinite() if kind == ENERGIES else maxima > -torch.inf
        # Subtracting before narrowing keeps small differences between large scores.
        logits = (rows - maxima[:, None]).to(dtype)
        logits.nan_to_num_(0, neginf=-torch.inf if kind == ENERGIES else -UNDERFLOW_GAP)
    check_rows(source, ~is_valid, name, domain)
    return logits if domain.mask is None else logits.masked_fill_(~is_valid[:, None], 0)


def calibrate_logits(rows: Tensor, scale: ArrayLike, bias: ArrayLike) -> Tensor:
    scales, biases = upload_label_vectors(rows, scale, bias)
    logs = rows.log_softmax(1)
    return torch.where(
        logs.isneginf(), logs, biases.addcmul(logs, scales).clamp_(min=MIN_LOG_PROBABILITY)
    )


def compute_calibration_gradients(
    rows: Tensor, gradient: Tensor, scale: ArrayLike, bias: ArrayLike
) -> tuple[Array, Array]:
    scales, biases = upload_label_vectors(rows, scale, bias)
    logs = (rows - biases).div_(scales)
    gradients = sum_columns(logs.nan_to_num(neginf=0).mul_(gradient)), sum_columns(gradient)
    gradient *= scales
    gradient.addcmul_(logs.exp_(), gradient.sum(1, keepdim=True), value=-1)
    return gradients


def upload_label_vectors(rows: Tensor, *values: ArrayLike) -> Tensor:
    return convert_like(
        np.array([np.broadcast_to(value, rows.shape[1]) for value in values], float), rows
    )
