import numpy as np
import pytest

from fieldwise import FieldwiseError
from fieldwise.core.class_ids import ClassIds, resolve_ignore, resolve_truth_ids


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 1, 2], None),
        ([255], None),
        ([0, 255], None),
        ([0, 127, 255], None),
        ([0, 85, 170, 255], None),
        ([0, 255, 256], None),
        ([0, 1, 255], 255),
        ([10, 20, 95, 255], 255),
    ],
)
def test_resolve_ignore_tells_white_from_unknown(values, expected):
    assert resolve_ignore(np.array(values)) == expected


@pytest.mark.parametrize("values", [[0, 85, 255], [0, 100, 200, 255], [1, 255]])
def test_resolve_ignore_rejects_ambiguous_values_unless_told(values):
    with pytest.raises(FieldwiseError, match="ignore=None") as raised:
        resolve_ignore(np.array(values))
    assert raised.value.parameter == "ignore"
    assert resolve_ignore(np.array(values), 255) == 255
    assert resolve_ignore(np.array(values), n_labels=201) == 255


@pytest.mark.parametrize(
    ("values", "n_labels", "ids"),
    [([-1, 0, 2, 255], 4, (0, 1, 2, 3)), ([0, 255], 2, (0, 255)), ([7, 8, 26], 3, (7, 8, 26))],
)
def test_resolve_truth_ids_keeps_indices_and_ranks_other_ids(values, n_labels, ids):
    assert resolve_truth_ids(np.array(values), "auto", n_labels).ids == ids


@pytest.mark.parametrize(("values", "n_labels"), [([0, 255], 5), ([0, 1, 9], 3), ([0, 5, 6], 2)])
def test_resolve_truth_ids_rejects_ids_that_do_not_match_the_scores(values, n_labels):
    with pytest.raises(FieldwiseError, match=f"{n_labels} labels"):
        resolve_truth_ids(np.array(values), "auto", n_labels)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i8", "f4"])
def test_to_labels_marks_other_values_as_unknown(dtype):
    labels = ClassIds((3, 9)).to_labels(np.array([9, 0, 3, 5, 255], dtype))
    assert labels.tolist() == [1, -1, 0, -1, -1]
