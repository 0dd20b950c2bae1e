"""The device's sample of boundaries and its estimates, against those of NumPy."""

import numpy as np
import pytest

from fieldwise.dense.backends.torch.backend import TorchBackend
from fieldwise.dense.backends.torch.estimation import estimate_batch
from fieldwise.dense.model.boundary_sample import sample_boundaries
from fieldwise.dense.model.estimation import compute_estimates
from fieldwise.dense.model.operations import ArrayOperations
from tests.support.accelerator import DEVICE
from tests.support.layer_runs import create_varied_batch


def create_inputs(grid):
    tensors = [tensor.movedim(1, -1).contiguous() for tensor in create_varied_batch(*grid)[:2]]
    return [tensor.to(DEVICE) for tensor in tensors], [tensor.numpy() for tensor in tensors]


@pytest.mark.parametrize("grid", [(70, 90), (1, 9), (7, 8, 9)])
@pytest.mark.parametrize("is_masked_tile", [False, True])
def test_sample_equals_numpy_sample(grid, is_masked_tile):
    (tensors, arrays), options = create_inputs(grid), {}
    if is_masked_tile:
        mask, unknown = np.random.default_rng(0).random((2, *grid)) < 0.8
        offset, core = (1000, 3, 77)[: len(grid)], [slice(0, -1)] * len(grid)
        options = {"mask": mask, "unknown": ~unknown, "offset": offset, "core": core}
    samples = TorchBackend(DEVICE).sample_boundaries(*tensors, **options)
    expected_samples = sample_boundaries(*arrays, ArrayOperations(), **options)
    for sample, expected in zip(samples, expected_samples, strict=True):
        for field, expected_field in zip(sample, expected, strict=True):
            np.testing.assert_array_equal(field, expected_field, strict=True)


def test_batch_estimates_match_numpy():
    (tensors, arrays), spacing = create_inputs((70, 90)), np.array([1.0, 1.2])
    samples = sample_boundaries(*arrays, ArrayOperations())
    for actual, sample in zip(estimate_batch(*tensors, spacing), samples, strict=True):
        for name, expected in vars(compute_estimates(sample, spacing)).items():
            np.testing.assert_allclose(getattr(actual, name), expected, rtol=1e-5, err_msg=name)
