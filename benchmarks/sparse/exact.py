"""The automatic solvers: time to a proof, exact marginals, and the truth of their claims."""

import lzma
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import fieldwise as fw
from benchmarks.measure import measure_best_times
from benchmarks.sparse import cases
from benchmarks.sparse.models import read_with_toulbar2
from benchmarks.tables import benchmark, print_header, print_row

_PEER_SECONDS = 3


def generate_model_paths(data):
    """Yield each model in ``data / "uai"``, uncompressed and with its evidence beside it."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(shutil.copytree(data / "uai", name, dirs_exist_ok=True))
        directory.chmod(0o700)
        for path in directory.glob("*.xz"):
            path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        yield from sorted([*directory.glob("*.uai"), *directory.glob("*.LG")])


def read_with_evidence(path):
    """Read a model with the evidence beside it, as toulbar2 does."""
    evidence = path.with_name(f"{path.name}.evid")
    return fw.read_model(path, evidence if evidence.exists() else None)


def time_phases(read, solve, rounds):
    """Return the best seconds to solve, and to read and solve, and the last result."""
    times = []
    while len(times) < rounds and sum(total for _, total in times) < 0.5:
        start = time.perf_counter()
        model = read()
        middle = time.perf_counter()
        result = solve(model)
        end = time.perf_counter()
        times.append((end - middle, end - start))
    return *np.min(times, axis=0), result


@benchmark
def time_proofs(rounds, data):
    """Time to a proved minimum on one thread, against toulbar2's better run."""
    print_header(
        "Model",
        "Minimum",
        "Status",
        "fieldwise, ms",
        "toulbar2, ms",
        "Speed-up",
        "Speed-up with reading",
    )
    ratios = []
    for path in generate_model_paths(data):
        read, solve = partial(read_with_evidence, path), partial(fw.minimize, threads=1)
        solve(model := read())
        seconds, total_seconds, result = time_phases(read, solve, rounds)
        runs = [
            time_phases(
                partial(read_with_toulbar2, path, vac),
                lambda problem: problem.Solve(timeLimit=_PEER_SECONDS),
                rounds,
            )
            for vac in (0, 1)
        ]
        for *_, solution in runs:
            assert solution is None or result.energy <= model.energy(solution[0]) + 1e-9
        peer_seconds, peer_total = np.min([run[:2] for run in runs], axis=0)
        prefix = "over " * bool(peer_seconds > 0.98 * _PEER_SECONDS)
        ratios.append((peer_seconds / seconds, peer_total / total_seconds))
        print_row(
            path.stem,
            f"{result.energy:.3f}",
            result.status,
            f"{1000 * seconds:.1f}",
            f"{prefix}{1000 * peer_seconds:.1f}",
            *(f"{prefix}{ratio:.1f}×" for ratio in ratios[-1]),
        )
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print_row("Geometric mean", *[""] * 4, *(f"{mean:.1f}×" for mean in means))


def compute_published_error(path, marginals):
    """Return the largest difference from the marginals in the .MAR file beside ``path``."""
    if not (published := path.with_name(f"{path.name}.MAR")).exists():
        return ""
    expected = np.array(published.read_text().split()[2:], float)
    actual = np.concatenate([[len(row), *row] for row in marginals])
    return f"{np.abs(actual - expected).max():.0e}"


@benchmark
def time_marginals(data):
    """Default ``compute_marginals`` on each model."""
    print_header("Model", "Seconds", "Method", "log Z", "Bracket", "From the published marginals")
    for max_entries in (1, 10**4, 10**6):
        fw.compute_marginals(fw.GridModel(np.zeros((9, 9, 2)), fw.Potts()), max_entries=max_entries)
    for path in generate_model_paths(data):
        call = partial(fw.compute_marginals, read_with_evidence(path), threads=1)
        (seconds,), (result,) = measure_best_times([call], 1)
        print_row(
            path.stem,
            f"{seconds:.3f}",
            result.method.replace("_", " "),
            f"{result.log_z:.3f}",
            "exact" if result.exact else f"{result.lower:.1f} to {result.upper:.1f}",
            compute_published_error(path, result.marginals),
        )


def print_gaps(energies, time_limit):
    print_header("Energy", "trws: energy", "trws: gap", "minimize: energy", "Gap", "Seconds")
    for name, energy in energies.items():
        model = energy.build_model()
        relaxed = fw.trws(model, threads=1)
        fw.minimize(model, time_limit=0.5, threads=1)
        call = partial(fw.minimize, model, time_limit=time_limit, threads=1)
        (seconds,), (result,) = measure_best_times([call], 1)
        values = relaxed.energy, relaxed.gap, result.energy, result.gap
        print_row(f"{name}, {energy}", *(f"{value:.0f}" for value in values), f"{seconds:.1f}")


@benchmark
def time_gap_closing(data):
    """Default ``minimize`` on vision energies, on one thread."""
    energies = {
        "Noisy blocks": cases.create_blocks((128, 128), 16, fw.Potts()),
        "Motorcycle": cases.create_motorcycle(),
        "Venus": cases.load_venus(data / "middlebury"),
        "Penguin": cases.load_penguin(data / "middlebury"),
    }
    print_gaps(energies, None)


@benchmark
def time_teddy(data):
    """``minimize`` on Teddy for 45 seconds, on one thread."""
    print_gaps({"Teddy": cases.load_teddy(data / "middlebury")}, 45)


@benchmark
def check_claims():
    """100,000 random small models with extreme costs, against exact enumeration."""
    from tests.support.exact_distribution import assert_valid_distribution, enumerate_distribution
    from tests.support.extreme_costs import assert_valid_claims, create_extreme_model

    counts = Counter()
    for seed in range(100_000):
        model = create_extreme_model(np.random.default_rng(seed))
        minimum, marginals = fw.minimize(model), fw.compute_marginals(model)
        counts[f"minimize: {minimum.status}"] += 1
        counts[f"compute_marginals: {'exact' if marginals.exact else 'not exact'}"] += 1
        try:
            assert_valid_claims(model, minimum)
            assert_valid_distribution(model, marginals, enumerate_distribution(model))
        except AssertionError:
            counts["false claim or bound"] += 1
            print(f"The model of seed {seed} has a false claim or bound.", flush=True)
        if seed % 10_000 == 999:
            print(f"{seed + 1:,} models: {dict(counts)}", file=sys.stderr)
    print_header("Result", "Models")
    for name in sorted({*counts, "false claim or bound"}):
        print_row(name, f"{counts[name]:,}")
