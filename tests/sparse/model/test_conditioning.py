import numpy as np
import pytest

import fieldwise as fw
from fieldwise.sparse.model.conditioning import absorb_fixed_variables
from fieldwise.sparse.model.tables import copy_unary_costs
from tests.support.enumeration import create_loopy_case
from tests.support.exact_factors import enumerate_model_energies


@pytest.mark.checked
def test_absorbing_fixed_variables_preserves_every_energy():
    for seed in range(20):
        case, rng = create_loopy_case(seed), np.random.default_rng(seed)
        nodes = rng.permutation(5)[: seed % 6].tolist()
        model = case.model.given({node: rng.integers(case.n_labels[node]) for node in nodes})
        absorbed = absorb_fixed_variables(model.factors, copy_unary_costs(model.factors))
        assert not set(absorbed.scopes.tolist()) & set(nodes)
        actual = enumerate_model_energies(fw.FactorGraph.from_factors(absorbed))
        np.testing.assert_allclose(actual, enumerate_model_energies(model), atol=1e-11)
