import copy
import dataclasses
import pickle

import numpy as np
import pytest

from fieldwise.core.deferred import Deferred
from fieldwise.core.results import MarginalResult, Status


def create_result(calls):
    def compute_marginals():
        calls.append(None)
        return np.eye(2)

    return MarginalResult(np.arange(2), Deferred(compute_marginals), 1, Status.MAX_ITER)


def test_marginals_are_computed_once_on_first_read():
    calls = []
    result = create_result(calls)
    doubled = result.map_marginals(lambda marginals: 2 * marginals)
    assert not calls
    assert doubled.marginals.tolist() == [[2, 0], [0, 2]]
    assert result.marginals is result.marginals
    assert len(calls) == 1


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, dataclasses.replace, lambda r: pickle.loads(pickle.dumps(r))]
)
def test_copies_hold_the_computed_marginals(duplicate):
    np.testing.assert_array_equal(vars(duplicate(create_result([])))["marginals"], np.eye(2))


def test_marginals_field_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        create_result([]).marginals = None
