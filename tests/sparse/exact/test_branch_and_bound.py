"""The search itself, on models that ``minimize`` would give to elimination."""

import math

import numpy as np
import pytest

import fieldwise as fw
from fieldwise.core.results import Status
from fieldwise.sparse.exact import branch_and_bound
from fieldwise.sparse.exact.budget import WorkBudget
from fieldwise.sparse.exact.exact_model import InfeasibleError
from fieldwise.sparse.exact.gap_closing import GapCloser
from fieldwise.sparse.exact.incumbent import Incumbent
from tests.support.extreme_costs import assert_valid_claims, create_extreme_model

TERMS = [fw.Potts(4), fw.TruncatedLinear(2, 2.5), fw.TruncatedQuadratic(1, 7), fw.Potts(-3)]


@pytest.fixture(autouse=True)
def disable_elimination(monkeypatch):
    """Leave only tiny subproblems to elimination, so that reductions and branches do the work."""
    monkeypatch.setattr(branch_and_bound, "_CHEAP_ENTRIES", 12)
    monkeypatch.setattr(branch_and_bound, "_ENTRIES_PER_WORK", 0)
    monkeypatch.setattr(branch_and_bound, "_MIN_REDUCED_NODE_COUNT", 0)


def generate_search_results(model, trws_result=None):
    """Yield the result after each step of the search."""
    incumbent = Incumbent(model)
    try:
        if trws_result is not None:
            incumbent.offer(trws_result.labels.reshape(-1))
        closer = GapCloser(model.factors, incumbent, trws_result, WorkBudget())
        while not closer.is_finished:
            closer.run(max_work=100_000)
            yield incumbent.build_result(Status.STALLED, "")
    except InfeasibleError:
        incumbent.raise_bound(math.inf)
        yield incumbent.build_result(Status.STALLED, "")


def assert_search_proves_minimum(model, trws_result=None):
    expected = fw.variable_elimination(model, temperature=0)
    for result in generate_search_results(model, trws_result):
        assert result.lower_bound <= expected.energy
    assert (result.status, result.energy) == (expected.status, pytest.approx(expected.energy))


@pytest.mark.parametrize("is_warm", [pytest.param(False, marks=pytest.mark.checked), True])
@pytest.mark.parametrize("term", TERMS)
def test_search_proves_minimum_of_grids(term, is_warm):
    shape = (4, 20, 5) if term.weight > 0 else (3, 4, 5)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        unary = rng.integers(0, 9, shape) + seed % 2 * rng.random(shape)
        model = fw.GridModel(unary, term, connectivity=1 + (term.weight > 0))
        assert_search_proves_minimum(model, fw.trws(model, max_iter=3) if is_warm else None)


@pytest.mark.checked
@pytest.mark.parametrize("forbidden_rate", [0, 0.25])
def test_search_proves_minimum_with_higher_orders(forbidden_rate):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        n_labels = rng.integers(1, 5, 40)
        factors = [((node,), 6 * rng.random(count)) for node, count in enumerate(n_labels)]
        for first in rng.integers(0, 35, 50):
            scope = first + rng.permutation(6)[: rng.integers(2, 5)]
            table = rng.integers(0, 5, n_labels[scope])
            is_forbidden = rng.random(table.shape) < forbidden_rate * (table.size > 4)
            factors.append((scope, np.where(is_forbidden, np.inf, table), rng.integers(0, 3)))
        factors += [((node, node + 3), fw.Potts(np.inf)) for node in (5, 20)]
        assert_search_proves_minimum(fw.FactorGraph(n_labels, factors))


def test_search_makes_no_false_claim_for_extreme_costs():
    proved_count = 0
    for seed in range(300):
        model = create_extreme_model(np.random.default_rng(seed))
        for result in generate_search_results(model):
            assert_valid_claims(model, result)
        proved_count += result.status != "stalled"
    assert proved_count > 240
