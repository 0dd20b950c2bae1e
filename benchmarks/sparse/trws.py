"""The speed, thread scaling and memory of ``trws``."""

from functools import partial

import numpy as np

import fieldwise as fw
from benchmarks.measure import measure_best_times, measure_peak_megabytes
from benchmarks.sparse import cases
from benchmarks.tables import benchmark, print_header, print_row
from fieldwise.core.threads import parallel_map

ITERATION_COUNT = 20
GRID_KINDS = {
    "4-connected": ((640, 640), 1),
    "8-connected": ((640, 640), 2),
    "6-connected volume": ((64, 80, 80), 1),
    "6-connected volume, uneven": ((70, 75, 78), 1),
}


def solve_case(case, threads=1, **options):
    result = fw.trws(case.build_model(), threads=threads, **options)
    return result.energy, result.lower_bound, result.status


def run_expansion(case):
    """Return the energy that bkgco's α-expansion reaches on a 4-connected ``case``."""
    import bkgco

    height, width, n_labels = case.unary.shape
    labels = np.arange(n_labels)
    table = case.pairwise.profile(n_labels)[n_labels - 1 + labels - labels[:, None]]
    down, right = np.zeros((2, height, width), np.int32)
    down[:-1], right[:, :-1] = case.weights
    with bkgco.GCO.grid((height, width), n_labels, np.int32) as solver:
        solver.set_data_cost(case.unary)
        solver.set_smooth_cost_vh(table.astype(np.int32), down, right)
        return solver.expansion()


def create_cases(data):
    """Return the 4-connected cases by name. The Middlebury pairs need the ``data`` directory."""
    named = {
        "Motorcycle": cases.create_motorcycle(),
        "Blocks": cases.create_blocks((256, 256), 16, fw.Potts()),
    }
    if data:
        named["Tsukuba"] = cases.load_tsukuba(data / "middlebury")
        named["Teddy"] = cases.load_teddy(data / "middlebury")
    return named


@benchmark
def compare_expansion(rounds, data=None):
    """Time TRW-S against bkgco's α-expansion on one thread, model construction included."""
    print_header(
        "Energy",
        "bkgco, ms",
        "bkgco's energy",
        "`trws` to that energy, ms",
        "Default call, ms",
        "Its energy",
        "Its bound",
    )
    for name, case in create_cases(data).items():
        (peer_seconds,), (target,) = measure_best_times([partial(run_expansion, case)], 1)
        solve_case(case)
        calls = [
            partial(solve_case, case, callback=lambda result, end=target: result.energy <= end),
            partial(solve_case, case),
        ]
        times, (_, (energy, bound, _)) = measure_best_times(calls, rounds)
        print_row(
            f"{name}, {case}",
            f"{1000 * peer_seconds:.0f}",
            target,
            *(f"{1000 * seconds:.0f} ({peer_seconds / seconds:.1f}×)" for seconds in times),
            f"{energy:.0f}",
            f"{bound:.1f}",
        )


def run_iterations(model, threads):
    """Return the median seconds of an iteration, and the labels and bounds as bytes."""
    result = fw.trws(model, max_iter=ITERATION_COUNT, tol=0, threads=threads)
    fingerprint = result.labels.tobytes(), result.history.lower_bound.tobytes()
    return np.median(np.diff(result.history.seconds)), fingerprint


@benchmark
def time_grid_kinds(rounds):
    """Time an iteration on each kind of grid, on one and two threads."""
    print_header(
        "Grid",
        "ns per edge and label",
        "Relative to 4-connected",
        "Speed-up of two threads",
        "Two independent runs",
        "Same bits",
    )
    for n_labels in (4, 16):
        unit_costs = []
        for name, (shape, connectivity) in GRID_KINDS.items():
            case = cases.create_blocks(shape, n_labels, fw.Potts(), connectivity)
            model, samples = case.build_model(), []
            for _ in range(rounds):
                (one, expected), (two, actual) = (run_iterations(model, n) for n in (1, 2))
                concurrent = parallel_map(partial(run_iterations, model), [1, 1], 2)
                samples.append((one, two, (concurrent[0][0] + concurrent[1][0]) / 2))
            one, two, concurrent = np.min(samples, axis=0)
            unit_costs.append(1e9 * one / len(model.edges) / n_labels)
            print_row(
                f"{name}, {case}",
                f"{unit_costs[-1]:.2f}",
                f"{unit_costs[-1] / unit_costs[0]:.2f}×",
                f"{one / two:.2f}×",
                f"{2 * one / concurrent:.2f}×",
                "yes" if actual == expected else "no",
            )


@benchmark
def measure_memory(data=None):
    """Measure the peak memory of the default call, with the model's copy of the costs."""
    print_header("Energy", "MB", "Bytes per pixel and label")
    for name, case in create_cases(data).items():
        small_case = cases.create_blocks((64, 64), case.unary.shape[-1], case.pairwise)
        megabytes = measure_peak_megabytes(solve_case, (small_case,), (case,))
        bytes_per_cost = 1e6 * megabytes / case.unary.size
        print_row(f"{name}, {case}", f"{megabytes:.0f}", f"{bytes_per_cost:.0f}")
