"""Input past a limit raises ``TooLargeError`` before its arrays are allocated."""

import tracemalloc

import numpy as np
import pytest

import fieldwise as fw
from fieldwise.core import memory
from fieldwise.vision import denoising

AVAILABLE_BYTES = 2**27


def broadcast_zeros(*shape):
    return np.broadcast_to(np.uint8(0), shape)


def broadcast_edges(count):
    return np.broadcast_to([0, 1], (count, 2))


@pytest.fixture(autouse=True)
def limit_memory(monkeypatch):
    for module in (memory, denoising):
        monkeypatch.setattr(module, "get_available_memory", lambda: AVAILABLE_BYTES)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (fw.GridModel, (broadcast_zeros(2**15, 2**15, 2), fw.Potts()), r"2\^30 - 1 nodes"),
        (fw.GridModel, (broadcast_zeros(1, 2, 10**5), broadcast_zeros(10**5, 10**5)), "GB"),
        (fw.GraphModel, (broadcast_zeros(2**30, 2), [[0, 1]], fw.Potts()), "GB"),
        (fw.GraphModel, (np.eye(2), broadcast_edges(2**30), fw.Potts()), r"2\^30 - 1 edges"),
        (fw.FactorGraph, (np.broadcast_to(2, 2**30),), r"2\^30 - 1 variables"),
        (fw.FactorGraph, ([2**30],), r"2\^30 - 1 labels"),
        (fw.FactorGraph, ([2, 2], [(broadcast_edges(2**30), fw.Potts())]), r"2\^30 - 1 factors"),
        (fw.FactorGraph, ([2] * 31, [(range(31), broadcast_zeros(*[2] * 31))]), "GB"),
        (
            fw.FactorGraph,
            ([500] * 2, [(broadcast_edges(999), broadcast_zeros(999, 500, 500))]),
            "GB",
        ),
        (fw.contrast_weights, (broadcast_zeros(10**4, 10**4),), "GB"),
        (fw.denoise, (broadcast_zeros(10**5, 10**5),), "GB.*tiles"),
        (fw.denoise, (broadcast_zeros(1500, 1500),), "Denoising.*GB"),
        (fw.match_stereo, (*[broadcast_zeros(1000, 1000)] * 2, 1), "2 disparities.*GB"),
    ],
)
def test_oversized_input_is_rejected_before_allocation(function, arguments, message):
    fw.GridModel(np.eye(2), fw.Potts())  # Loads the kernels outside the measurement.
    tracemalloc.start()
    try:
        with pytest.raises(fw.TooLargeError, match=message):
            function(*arguments)
        assert tracemalloc.get_traced_memory()[1] < AVAILABLE_BYTES / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        (fw.belief_propagation, "Belief propagation"),
        (fw.mean_field, "Mean field"),
        (fw.log_partition, "Bounding log Z"),
    ],
)
def test_solver_rejects_model_before_its_setup(solver, message):
    with pytest.raises(fw.TooLargeError, match=f"{message} on .* factors.*GB"):
        solver(fw.GridModel(broadcast_zeros(600, 600, 3), fw.Potts()))


def test_write_model_rejects_table_that_cannot_be_formatted(tmp_path):
    with pytest.raises(fw.TooLargeError, match=r"4,000,000 entries.*\.h5"):
        fw.write_model(fw.GridModel(np.zeros((2, 2000)), fw.Potts()), tmp_path / "model.uai")
    assert not list(tmp_path.iterdir())
