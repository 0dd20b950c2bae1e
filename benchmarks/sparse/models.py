"""Building factor graphs, and reading them from files."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytoulbar2

import fieldwise as fw
from benchmarks.measure import measure_best_times
from benchmarks.tables import benchmark, print_header, print_row


def create_random_factors(n_factors, order, n_labels):
    """Return the arguments of a ``FactorGraph`` with a table per factor, on nearby variables."""
    rng, n_nodes = np.random.default_rng(0), n_factors // 3
    steps = rng.integers(1, 30, (n_factors, order))
    scopes = (rng.integers(n_nodes, size=(n_factors, 1)) + steps.cumsum(axis=1)) % n_nodes
    unary = np.arange(n_nodes)[:, None], 4 * rng.random((n_nodes, n_labels))
    tables = rng.random((n_factors, *[n_labels] * order))
    return np.full(n_nodes, n_labels), [unary, (scopes, tables)]


def read_with_toulbar2(path, vac=0):
    problem = pytoulbar2.CFN(resolution=7, vac=vac)
    problem.Read(str(path))
    return problem


@benchmark
def time_building(rounds):
    """Building a million factors from arrays."""
    print_header("Factors", "Milliseconds")
    counts, (unary, (pairs, _)) = pairwise = create_random_factors(10**6, 2, 4)
    cases = {
        "Weighted Potts, 4 labels": (counts, [unary, (pairs, fw.Potts(), np.arange(10**6))]),
        "A 4×4 table each": pairwise,
        "A 2×2×2 table each": create_random_factors(10**6, 3, 2),
    }
    for name, arguments in cases.items():
        (seconds,), _ = measure_best_times([partial(fw.FactorGraph, *arguments)], rounds + 1)
        print_row(name, f"{1000 * seconds:.0f}")


@benchmark
def time_reading(rounds):
    """Reading UAI text into a model, against toulbar2."""
    print_header("File", "MB", "fieldwise, MB/s", "toulbar2, MB/s", "Speed-up")
    grid = fw.GridModel(np.arange(20_000).reshape(100, 100, 2) % 7, fw.Potts(2))
    cases = [
        ("16×16 tables, 17 digits", "uai", fw.FactorGraph(*create_random_factors(3000, 2, 16))),
        ("2×2×2 tables, 17 digits", "uai", fw.FactorGraph(*create_random_factors(30_000, 3, 2))),
        ("2×2 tables, one digit", "LG", grid),
    ]
    with tempfile.TemporaryDirectory() as directory:
        for name, suffix, model in cases:
            fw.write_model(model, path := Path(directory, f"model.{suffix}"))
            calls = partial(fw.read_model, path), partial(read_with_toulbar2, path)
            (seconds, peer_seconds), _ = measure_best_times(calls, rounds + 1)
            size = path.stat().st_size / 1e6
            rates = f"{size / seconds:.0f}", f"{size / peer_seconds:.1f}"
            print_row(name, f"{size:.1f}", *rates, f"{peer_seconds / seconds:.0f}×")


@benchmark
def time_loaded_grid(rounds):
    """Fifty iterations of TRW-S on a grid that was read from a file, and on its GridModel."""
    print_header("File", "GridModel, ms", "From the file, ms", "Same bound")
    unary = np.random.default_rng(0).integers(0, 100, (256, 256, 8))
    grid = fw.GridModel(unary, fw.TruncatedLinear(20, 3))

    def solve(model):
        # A new model has no cached layout from the previous round.
        uncached = model if model is grid else fw.FactorGraph.from_factors(model.factors)
        return fw.trws(uncached, max_iter=50, tol=0, threads=1).lower_bound

    with tempfile.TemporaryDirectory() as directory:
        for name in ("grid.h5", "grid.LG", "grid.uai"):
            fw.write_model(grid, path := Path(directory, name))
            calls = partial(solve, grid), partial(solve, fw.read_model(path))
            times, bounds = measure_best_times(calls, rounds + 2)
            print_row(name, *(f"{1000 * time:.1f}" for time in times), bounds[0] == bounds[1])
