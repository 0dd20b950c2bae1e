"""Random sparse models of every kind, and their answers by enumeration."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

import fieldwise as fw
from tests.support.exact import sample_costs, tabulate_term
from tests.support.exact_factors import enumerate_factor_energies


@dataclass
class Case:
    n_labels: list
    factors: list

    def __post_init__(self):
        self.model = fw.FactorGraph(self.n_labels, self.factors)
        self.energies = enumerate_factor_energies(self.n_labels, self.factors)
        self.scopes = [list(scope) for scope, *_ in self.factors if len(scope) > 1]
        self.nodes = [[node] for node in range(len(self.n_labels))]
        self.minimum = self.energies.min()
        self.log_z = logsumexp(-self.energies)

    def with_finite_costs(self, huge):
        factors = [
            (scope, np.where(table == np.inf, huge, table) if type(table) is np.ndarray else table)
            for scope, table in self.factors
        ]
        return Case(self.n_labels, factors)

    def table(self, index):
        scope, table = [factor for factor in self.factors if len(factor[0]) > 1][index]
        full_table = tabulate_term(table, max(self.n_labels))
        return full_table[tuple(slice(self.n_labels[node]) for node in scope)]

    def _reduce(self, values, scope, reduce):
        moved = np.moveaxis(values, scope, range(len(scope)))
        return reduce(moved.reshape(*moved.shape[: len(scope)], -1), axis=-1)

    def joint(self, temperature=1):
        probabilities = np.exp((self.minimum - self.energies) / temperature)
        return probabilities / probabilities.sum()

    def marginals(self, scopes, temperature=1):
        return [self._reduce(self.joint(temperature), scope, np.sum) for scope in scopes]

    def min_marginals(self, scopes):
        return [self._reduce(self.energies, scope, np.min) for scope in scopes]


def _create_case(rng, style, n_labels, scopes):
    """Return a case with random costs. With the style "hard", one labeling stays feasible."""
    allowed = [rng.integers(count) for count in n_labels]
    factors = [((), np.array(1.5))]
    for scope in [*([node] for node in range(len(n_labels))), *scopes]:
        table = sample_costs(rng, style, [n_labels[node] for node in scope])
        if style == "hard":
            table[tuple(allowed[node] for node in scope)] = 0.5
        if len(scope) == 2 and rng.random() < 0.3:
            kind = (fw.TruncatedLinear, fw.TruncatedQuadratic)[rng.integers(2)]
            table = kind(rng.choice([-1, 0, 1, 2, 500]), rng.choice([0.5, 1, 2.5, 5]))
        factors.append((scope, table))
    return Case(n_labels, factors)


def _sample_label_counts(rng, n_nodes):
    """Return small label counts; sometimes one exceeds the vector width."""
    n_labels = rng.integers(1, rng.choice([3, 5]), n_nodes)
    if rng.random() < 0.4:
        n_labels[rng.integers(n_nodes)] = 11
    return n_labels.tolist()


def create_forest_case(seed, style="real", repeats=False):
    """Return a random forest on 6 nodes, which is pairwise for even seeds."""
    rng = np.random.default_rng(seed)
    names, scopes, reached = rng.permutation(6), [], 1
    while reached < 6:
        added = min(rng.integers(1, 2 + 2 * (seed % 2)), 6 - reached)
        scope = [rng.integers(reached), *range(reached, reached := reached + added)]
        if rng.random() < 0.9:
            scopes.append(rng.permutation(names[scope]).tolist())
    if repeats:
        scopes += [rng.permutation(scope).tolist() for scope in scopes if len(scope) == 2]
    return _create_case(rng, style, _sample_label_counts(rng, 6), scopes)


def create_loopy_case(seed, style="real"):
    """Return a random model on 5 nodes, which is pairwise for even seeds. Scopes may repeat."""
    rng = np.random.default_rng(seed)
    scopes = [rng.permutation(5)[: rng.integers(2, 3 + 2 * (seed % 2))].tolist() for _ in range(8)]
    return _create_case(rng, style, _sample_label_counts(rng, 5), scopes)


def assert_all_close(actual, expected, tolerance=1e-11):
    assert len(actual) == len(expected)
    for actual_item, expected_item in zip(actual, expected, strict=True):
        assert np.shape(actual_item) == np.shape(expected_item)
        np.testing.assert_allclose(actual_item, expected_item, rtol=tolerance, atol=tolerance)
