import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fieldwise.core.errors import FieldwiseError
from fieldwise.sparse.model.pairwise_models import GridModel
from fieldwise.sparse.model.terms import Potts
from fieldwise.sparse.solvers.trws import trws


@pytest.fixture(params=[(1, False), (2, False), (2, True)], ids=["grid", "diagonals", "graph"])
def model(request):
    """A frustrated model, whose gap never closes."""
    connectivity, has_edge_tables = request.param
    rng = np.random.default_rng(0)
    unary = rng.integers(100, 130, (40, 50, 5))
    shapes = [(39, 50), (40, 49), (39, 49), (39, 49)][: 2 * connectivity]
    weights = [rng.integers(-20, 20, shape) for shape in shapes]
    n_edges = sum(array.size for array in weights)
    pairwise = np.tile(1 - np.eye(5), (n_edges, 1, 1)) if has_edge_tables else Potts()
    return GridModel(unary, pairwise, weights, connectivity=connectivity)


def test_history_holds_best_energy_and_bound(model):
    result = trws(model, max_iter=12, tol=0)
    history = result.history
    assert (result.status, result.n_iter, len(history)) == ("max_iter", 12, 12)
    assert (np.diff(history.energy) <= 0).all()
    assert (np.diff(history.lower_bound) >= 0).all()
    assert (history.energy[-1], history.lower_bound[-1]) == (result.energy, result.lower_bound)
    assert result.gap == result.energy - result.lower_bound


def test_callback_receives_each_iteration_and_can_stop(model):
    snapshots = []
    result = trws(
        model, callback=lambda snapshot: snapshots.append(snapshot) or snapshot.n_iter == 6
    )
    assert (result.status, result.n_iter) == ("stopped", 6)
    assert [snapshot.energy for snapshot in snapshots] == [
        model.energy(snapshot.labels) for snapshot in snapshots
    ]
    assert result.energy == trws(model, max_iter=6).energy


def test_trws_stops_on_tolerance_stall_and_time_limit(model):
    converged = trws(model, tol=0.5)
    assert converged.status == "converged"
    assert converged.gap <= 0.5 * converged.energy
    assert trws(model, max_iter=5000).status == "stalled"
    timed_out = trws(model, time_limit=0)
    assert (timed_out.status, timed_out.n_iter) == ("time_limit", 1)


def test_zero_iterations_return_valid_bounds(model):
    result, solved = trws(model, max_iter=0), trws(model)
    assert result.lower_bound <= solved.lower_bound
    assert result.energy == model.energy(result.labels)


def test_warm_start_resumes_messages(model):
    earlier = pickle.loads(pickle.dumps(trws(model, max_iter=30)))
    assert trws(model, max_iter=1, init=earlier.labels).energy <= earlier.energy
    resumed = trws(model, max_iter=1, init=earlier)
    assert resumed.lower_bound >= earlier.lower_bound - 0.1


def test_warm_start_from_other_costs_keeps_bound_valid(model):
    unary = np.random.default_rng(1).random((40, 50, 5)) * 1e6
    other = trws(GridModel(unary, Potts(1e6), connectivity=model.connectivity), max_iter=3)
    assert trws(model, init=other).lower_bound <= trws(model).energy


def test_order_determines_bound(model):
    bounds = {trws(model, max_iter=1, order=order).lower_bound for order in (None, "natural")}
    assert len(bounds) == 1
    shuffled = np.random.default_rng(0).permutation(2000)
    assert trws(model, max_iter=1, order=shuffled).lower_bound not in bounds
    assert trws(model, order="breadth_first").lower_bound <= trws(model).energy


def test_progress_is_written_to_stderr(model, capsys):
    trws(model, max_iter=2, progress=True)
    printed = capsys.readouterr()
    assert (printed.out, "TRW-S" in printed.err) == ("", True)


def test_keyboard_interrupt_stops_run(model, request):
    # A process that starts in the background ignores the signal.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    trws(model)
    interrupt = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    interrupt.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            trws(model, max_iter=10**9, tol=0, time_limit=60)
    finally:
        interrupt.cancel()


def test_threads_can_share_model(model):
    with ThreadPoolExecutor(4) as pool:
        energies = set(pool.map(lambda _: trws(model, max_iter=10).energy, range(8)))
    assert energies == {trws(model, max_iter=10).energy}


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_iter": -1},
        {"tol": float("nan")},
        {"time_limit": -1},
        {"order": "random"},
        {"order": [0, 0]},
        {"init": np.zeros(3)},
        {"init": np.full((40, 50), 5)},
    ],
)
def test_invalid_argument_error_names_parameter(model, arguments):
    with pytest.raises(FieldwiseError, match=next(iter(arguments))):
        trws(model, **arguments)
