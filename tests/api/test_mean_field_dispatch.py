import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fieldwise as fw

UNARY = np.random.default_rng(0).normal(size=(4, 5, 3))
DENSE, SPARSE = fw.DenseCRF(UNARY, [fw.Smoothness(1, 1)]), fw.GridModel(UNARY, fw.Potts(1))


@pytest.mark.parametrize("model", [DENSE, SPARSE])
def test_mean_field_accepts_model_keyword(model):
    result = fw.mean_field(model=model, max_iter=2, tol=0)
    assert result.n_iter == 2
    assert_array_equal(result.marginals, fw.mean_field(model, max_iter=2, tol=0).marginals)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (DENSE, {"order": range(20)}, "order does not apply to a DenseCRF"),
        (SPARSE, {"update": "cccp"}, "update does not apply to a GridModel"),
        (UNARY, {}, "not ndarray"),
    ],
)
def test_mean_field_rejects_inapplicable_arguments(model, options, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.mean_field(model, **options)
