"""Belief propagation against PGMax, and each method's error against published marginals."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

import fieldwise as fw
from benchmarks.measure import measure_best_times
from benchmarks.tables import benchmark, print_header, print_row

N_ITER, PEER_ITER = 100, 20


def create_grid(side, n_labels, pairwise=None):
    rng = np.random.default_rng(0)
    shape = 2 * side * (side - 1), n_labels, n_labels
    pairwise = rng.random(shape) if pairwise is None else pairwise
    return fw.GridModel(3 * rng.random((side, side, n_labels)), pairwise)


def create_random_graph(n_nodes, n_edges, n_labels):
    rng = np.random.default_rng(0)
    edges = np.unique(np.sort(rng.integers(0, n_nodes, (n_edges, 2))), axis=0)
    edges = rng.permutation(edges[edges[:, 0] != edges[:, 1]])
    tables = rng.random((len(edges), n_labels, n_labels))
    return fw.GraphModel(3 * rng.random((n_nodes, n_labels)), edges, tables)


MODELS = {
    "Grid, 96×96, 16 labels, truncated linear": partial(
        create_grid, 96, 16, fw.TruncatedLinear(0.3, 3)
    ),
    "Grid, 96×96, 16 labels, a table an edge": partial(create_grid, 96, 16),
    "Grid, 256×256, 2 labels, Potts": partial(create_grid, 256, 2, fw.Potts(0.5)),
    "Graph, 30,000 edges, 2 labels": partial(create_random_graph, 10_000, 30_000, 2),
    "Graph, 30,000 edges, 5 labels": partial(create_random_graph, 10_000, 30_000, 5),
    "Graph, 300,000 edges, 3 labels": partial(create_random_graph, 100_000, 300_000, 3),
}


def time_pgmax(model, python, rounds):
    """Return PGMax's seconds per iteration at temperatures 1 and 0, and its marginals."""
    n_labels, theta = model.n_labels[0], fw.theory.theta(model)[1:]
    unary, tables = np.split(theta, [model.n_labels.sum()])
    with tempfile.TemporaryDirectory() as directory:
        np.savez(
            path := Path(directory, "model.npz"),
            unary=unary.reshape(-1, n_labels),
            edges=model.edges,
            tables=tables.reshape(-1, n_labels, n_labels),
            n_iter=PEER_ITER,
        )
        command = [
            python,
            Path(__file__).parents[1] / "baselines" / "pgmax_script.py",
            path,
            str(rounds),
        ]
        with pin_to_one_core():
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        return *map(float, output.split()), np.load(path)["marginals"]


def time_iterations(model, rounds):
    """Return seconds per iteration of sum-product, min-sum and mean field, then of set-up."""
    solvers = fw.belief_propagation, partial(fw.belief_propagation, temperature=0), fw.mean_field
    calls = [partial(f, model, max_iter=n, tol=0) for f in solvers for n in (1, 1 + N_ITER)]
    short, long = np.reshape(measure_best_times(calls, rounds + 1)[0], (3, 2)).T
    per_iteration = (long - short) / N_ITER
    return *per_iteration, short[0] - per_iteration[0]


@contextmanager
def pin_to_one_core():
    """Restrict the CPU affinity (Linux only), since jax uses every available core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@benchmark
def time_propagation(rounds, pgmax=None):
    """Milliseconds per iteration of belief propagation and mean field, on one core."""
    peer_titles = ("PGMax sum-product", "PGMax min-sum", "Marginals differ by") if pgmax else ()
    print_header("Model", "Sum-product", "Min-sum", "Mean field", "Set-up", *peer_titles)
    for name, create_model in MODELS.items():
        times = time_iterations(model := create_model(), rounds)
        cells = [f"{1000 * time:.2f}" for time in times]
        if pgmax:
            *peer_times, marginals = time_pgmax(model, pgmax, rounds)
            cells += [
                f"{1000 * t:.1f} ({t / own:.1f}×)"
                for t, own in zip(peer_times, times, strict=False)
            ]
            our_marginals = fw.belief_propagation(model).marginals.reshape(marginals.shape)
            cells.append(f"{np.abs(our_marginals - marginals).max():.0e}")
        print_row(name, *cells)


def read_marginals(path):
    numbers = iter(path.read_text().split()[2:])
    return [np.array([float(next(numbers)) for _ in range(int(count))]) for count in numbers]


@benchmark
def compare_marginals(data):
    """Total variation from published marginals, and log Z. A * marks no convergence."""
    methods = "Belief propagation", "Tree-reweighted", "Mean field"
    print_header("File", *methods, "log Z: lower", "Bethe", "upper")
    for path in sorted(data.glob("uai/*.uai.MAR")):
        model = fw.read_model(path.with_suffix(""), evidence=path.with_suffix(".evid"))
        expected, cells = read_marginals(path), []
        bethe, bounds = fw.belief_propagation(model), fw.log_partition(model)
        for result in (bethe, bounds, fw.mean_field(model)):
            errors = [
                np.abs(q - p).sum() / 2 for q, p in zip(result.marginals, expected, strict=True)
            ]
            cells.append(f"{np.mean(errors):.3f}" + ("" if result.status == "converged" else " *"))
        estimates = (f"{value:.1f}" for value in (bounds.lower, bethe.log_z, bounds.upper))
        print_row(path.name.split(".")[0], *cells, *estimates)
