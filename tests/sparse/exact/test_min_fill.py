import math

import numpy as np
import pytest

import fieldwise as fw
from fieldwise.sparse.exact import min_fill
from fieldwise.sparse.exact.budget import BudgetExhaustedError, WorkBudget


def compute_order(model, budget=None):
    factors = model.factors
    arrays = factors.n_labels, factors.scopes, factors.scope_starts
    return min_fill.compute_min_fill_order(*arrays, math.inf, budget or WorkBudget())


def create_complete_graph(node_count):
    edges = np.transpose(np.triu_indices(node_count, 1))
    return fw.GraphModel(np.zeros((node_count, 2)), edges, fw.Potts(-1))


@pytest.mark.checked
def test_order_of_a_long_strip_is_narrow_after_several_kernel_calls():
    calls, budget = [], WorkBudget()
    budget.on_charge = lambda: calls.append(None)
    order, size, _ = compute_order(fw.GridModel(np.zeros((2, 100_000, 2)), fw.Potts()), budget)
    assert len(calls) > 1
    np.testing.assert_array_equal(np.sort(order), np.arange(200_000))
    # With a treewidth of 2, all buckets but the last two have three nodes.
    assert size == 8 * (200_000 - 2) + 4 + 2


def test_size_of_a_complete_graph_is_the_sum_of_its_buckets():
    assert compute_order(create_complete_graph(20))[1] == 2**21 - 2


@pytest.mark.checked
def test_dense_graph_gets_the_natural_order():
    order, size, _ = compute_order(create_complete_graph(120))
    assert (order.tolist(), size) == (list(range(120)), math.inf)


def test_deadline_interrupts_the_search():
    with pytest.raises(BudgetExhaustedError):
        compute_order(create_complete_graph(20), WorkBudget(deadline=0))
