"""Graph cuts against bkgco, on one thread, from arrays to labels.

Our times include building the model. bkgco gets its edge lists ready-made.
"""

import statistics
from functools import partial

import bkgco
import numpy as np

import fieldwise as fw
from benchmarks.measure import measure_best_times
from benchmarks.sparse import cut_cases as cases
from benchmarks.tables import benchmark, print_header, print_row

BINARY_GRIDS = {
    "Astronaut, 512², 4-connected": partial(cases.create_grabcut, "astronaut", 10),
    "Coffee, 600×400, weak smoothing": partial(cases.create_grabcut, "coffee", 1),
    "Cat, 451×300, 8-connected": partial(cases.create_grabcut, "chelsea", 25, 2),
    "Coffee, 600×400, 8-connected": partial(cases.create_grabcut, "coffee", 5, 2),
    "Coins, 384×303, two seeds only": partial(cases.create_seeded, "coins"),
    "Noisy scores, 64²": partial(cases.create_blobs, (64, 64), 2, 2),
    "Noisy scores, 1000²": partial(cases.create_blobs, (1000, 1000), 2, 2),
    "Noisy scores, 80³, 6-connected": partial(cases.create_blobs, (80, 80, 80), 2, 1),
}
BINARY_GRAPHS = {
    "Mesh, 50,000 faces": partial(cases.create_mesh, 50_000, 2, 5),
    "Nearest neighbors, 2,400 nodes": partial(cases.create_neighbor_graph, 2400, 2, 1),
    "Nearest neighbors, 100,000 nodes": partial(cases.create_neighbor_graph, 100_000, 2, 1),
    "Random edges, 50,000 nodes": partial(cases.create_random_graph, 50_000),
}
MULTI_LABEL = {
    "360×240, 11 labels": (partial(cases.create_blobs, (240, 360), 11, 2), 0),
    "360×240, 11 labels, 8-connected": (partial(cases.create_blobs, (240, 360), 11, 1, 2), 0),
    "128², 64 labels": (partial(cases.create_blobs, (128, 128), 64, 2), 0),
    "48³, 5 labels": (partial(cases.create_blobs, (48, 48, 48), 5, 1), 0),
    "Neighbors, 2,400 nodes, 11 labels": (partial(cases.create_neighbor_graph, 2400, 11, 1), 0),
    "Mesh, 50,000 faces, 15 labels": (partial(cases.create_mesh, 50_000, 15, 2), 0),
    "The mesh, strong smoothing": (partial(cases.create_mesh, 50_000, 15, 30), 0),
    "128², 16 labels, label costs": (partial(cases.create_blobs, (128, 128), 16, 2), 80_000),
    "Neighbors, 2,400 nodes, 50 labels, label costs": (
        partial(cases.create_neighbor_graph, 2400, 50, 0.3),
        10_000,
    ),
}


def run_bkgco_cut(unary, edges, capacities):
    with bkgco.BKGraph(len(edges)) as graph:
        graph.add_tweights(unary)
        graph.add_edges(edges, capacities)
        return graph.maxflow(), graph.get_segments()


def run_bkgco_expansion(unary, edges, weights, label_cost):
    with bkgco.GCO(*unary.shape, np.int32) as solver:
        solver.set_data_cost(unary)
        solver.set_smooth_cost(1 - np.eye(unary.shape[1], dtype=np.int32))
        solver.set_neighbors(edges, weights)
        if label_cost:
            solver.set_label_cost(label_cost)
        return solver.expansion(), solver.get_labeling()


def run_fieldwise(solver, energy, **options):
    return solver(energy.build_model(), threads=1, **options)


@benchmark
def time_binary_cuts(rounds):
    """Time ``minimize`` and bkgco's maximum flow on binary submodular energies."""
    for title, energies in (("Grid", BINARY_GRIDS), ("Graph", BINARY_GRAPHS)):
        columns = ("bkgco, ms", "fieldwise, ms", "Speed-up")
        print_header(
            title, *(f"{kind}: {name}" for kind in ("Float", "Integer") for name in columns)
        )
        speedups = []
        for name, create_energy in energies.items():
            real_energy, cells = create_energy(), []
            for energy in (real_energy, real_energy.round_costs()):
                unary, edges, weights = energy.get_flat_arrays()
                peer = partial(run_bkgco_cut, unary, edges, np.stack([weights, weights], 1))
                ours = partial(run_fieldwise, fw.minimize, energy)
                times, ((minimum, _), result) = measure_best_times([peer, ours], rounds)
                assert result.status == "optimal"
                assert np.isclose(result.energy, minimum, rtol=1e-10)
                speedups.append(times[0] / times[1])
                cells += [*(f"{1000 * time:.1f}" for time in times), f"{speedups[-1]:.1f}×"]
            print_row(name, *cells)
        means = [f"{statistics.geometric_mean(speedups[kind::2]):.1f}×" for kind in (0, 1)]
        print_row("Geometric mean", "", "", means[0], "", "", means[1])


@benchmark
def time_expansion(rounds):
    """Time ``alpha_expansion`` and bkgco's expansion, each to convergence, on Potts energies."""
    print_header(
        "Energy", "bkgco, ms", "fieldwise, ms", "Speed-up", "Energy of bkgco", "Ours minus that"
    )
    for name, (create_energy, label_cost) in MULTI_LABEL.items():
        energy = create_energy().round_costs()
        peer = partial(run_bkgco_expansion, *energy.get_flat_arrays(), label_cost)
        ours = partial(run_fieldwise, fw.alpha_expansion, energy, label_costs=label_cost or None)
        times, ((expected, _), result) = measure_best_times([peer, ours], rounds)
        milliseconds = (f"{1000 * time:.0f}" for time in times)
        speedup, difference = f"{times[0] / times[1]:.1f}×", f"{result.energy - expected:+,.0f}"
        print_row(name, *milliseconds, speedup, f"{expected:,}", difference)
