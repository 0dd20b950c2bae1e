import itertools

import numpy as np
import pytest

from fieldwise.core.errors import FieldwiseError, TooLargeError
from fieldwise.sparse.model.grid import contrast_weights
from fieldwise.sparse.model.pairwise_models import GraphModel, GridModel
from fieldwise.sparse.model.terms import Potts, TruncatedLinear
from fieldwise.sparse.solvers.trws import trws
from tests.support import exact

UNARY = np.random.default_rng(0).integers(0, 50, (70, 60, 4))
PATH = [(0, 1), (1, 2)]


@pytest.mark.parametrize(
    ("shape", "connectivity", "offsets"),
    [
        ((3, 4), 1, [(1, 0), (0, 1)]),
        ((3, 4), 2, [(1, 0), (0, 1), (1, 1), (1, -1)]),
        ((2, 3, 4), 1, [(1, 0, 0), (0, 1, 0), (0, 0, 1)]),
    ],
)
def test_grid_sums_its_directions(shape, connectivity, offsets):
    rng = np.random.default_rng(0)
    unary, table = rng.random((*shape, 3)), rng.random((3, 3))
    labels, weights = rng.integers(0, 3, shape), [rng.random(shape - np.abs(m)) for m in offsets]
    expected = 7 + np.take_along_axis(unary, labels[..., None], -1).sum()
    for node, (offset, weight) in itertools.product(
        np.ndindex(shape), zip(offsets, weights, strict=True)
    ):
        other = tuple(np.add(node, offset))
        if all(0 <= index < size for index, size in zip(other, shape, strict=True)):
            expected += weight[tuple(np.minimum(node, other))] * table[labels[node], labels[other]]
    model = GridModel(unary, table, weights, connectivity=connectivity, constant=7)
    assert model.energy(labels) == pytest.approx(expected)
    assert trws(model).labels.shape == shape


@pytest.mark.parametrize(
    "array",
    [
        UNARY.astype(np.float16),
        UNARY.astype(np.uint16),
        UNARY.astype(">f8"),
        np.asfortranarray(UNARY),
        UNARY[::-1].copy()[::-1],
        np.broadcast_to(UNARY, UNARY.shape),
        UNARY.tolist(),
    ],
)
def test_result_is_independent_of_array_dtype_and_layout(array):
    clean, result = (trws(GridModel(unary, Potts(9))) for unary in (UNARY, array))
    np.testing.assert_array_equal(result.labels, clean.labels)
    np.testing.assert_array_equal(array, UNARY)
    assert result.lower_bound == clean.lower_bound


def test_model_copies_its_inputs():
    unary, edges, weights = np.ones((3, 2)), np.array(PATH, np.int32), np.ones(2)
    model = GraphModel(unary, edges, Potts(), weights)
    unary[:], edges[:], weights[:] = 9, 0, 9
    assert model.energy([0, 1, 0]) == 5


def test_large_integers_keep_their_last_digit():
    model = GridModel(UNARY + 2**30, Potts(9))
    assert model.energy(np.zeros((70, 60))) == UNARY[..., 0].sum() + 4200 * 2**30


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 9, 3), (9, 1, 3), (9, 3), (20, 20, 1)])
def test_degenerate_grids_are_solved(shape):
    unary = np.random.default_rng(0).normal(size=shape)
    assert trws(GridModel(unary, TruncatedLinear(0.5, 2))).status == "optimal"


@pytest.mark.parametrize("pairwise", [Potts(), [], np.ones((2, 2)), np.empty((0, 2, 2))])
def test_without_edges_each_node_takes_its_best_label(pairwise):
    result = trws(GraphModel([[1, 0], [np.inf, 2.5], [-3, 0]], [], pairwise))
    assert (result.labels.tolist(), result.energy, result.status) == ([1, 1, 0], -0.5, "optimal")


@pytest.mark.parametrize("shared", [True, False])
def test_repeated_and_reversed_edges_are_summed(shared):
    rng = np.random.default_rng(0)
    unary, edges = rng.normal(size=(3, 3)), [(1, 2), (0, 1), (1, 0), (2, 1), (0, 1)]
    tables = [rng.normal(size=(3, 3))] * 5 if shared else rng.normal(size=(5, 3, 3))
    result = trws(GraphModel(unary, edges, tables[0] if shared else tables))
    assert result.status == "optimal"
    assert result.energy == pytest.approx(exact.enumerate_energies(unary, edges, tables).min())


def test_potts_joins_nodes_with_different_label_counts():
    result = trws(GraphModel([[0, 1], [5, 5, 0], [0]], PATH, Potts(2)))
    assert (result.labels.tolist(), result.energy) == ([0, 2, 0], 4)


def test_zero_weight_cancels_infinite_cost():
    model = GraphModel(np.zeros((3, 2)), PATH, np.full((2, 2), np.inf), [0, 0])
    assert model.energy([0, 1, 0]) == trws(model).energy == 0


def create_unary_with_cost(cost):
    unary = UNARY.astype(np.float32)
    unary[5, 6] = cost
    return unary


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (
            lambda: GridModel(create_unary_with_cost([0, 0, np.nan, 0]), Potts()),
            r"\(5, 6\) holds nan",
        ),
        (lambda: GridModel(create_unary_with_cost(-np.inf), Potts()), r"\(5, 6\) holds -inf"),
        (
            lambda: GridModel(create_unary_with_cost(np.inf), Potts()),
            r"\(5, 6\) forbids every label",
        ),
        (lambda: GridModel(UNARY * 1e200, Potts()), "inf to forbid"),
        (lambda: GridModel(UNARY[:0], Potts()), "empty"),
        (lambda: GridModel(UNARY, np.ones((3, 3))), "4 and 4 labels"),
        (lambda: GridModel(UNARY, "potts"), "pairwise"),
        (lambda: GridModel(UNARY, Potts(), [np.ones((70, 59)), 1]), r"\(69, 60\)"),
        (lambda: GridModel(UNARY, Potts(), [1, 1], connectivity=2), "4 directions"),
        (lambda: GridModel(UNARY, Potts(), [1, np.nan]), r"edge_weights\[1\]"),
        (lambda: GridModel(UNARY, Potts(), connectivity=8), "connectivity"),
        (lambda: GridModel(UNARY, Potts(), constant=np.nan), "constant"),
        (lambda: GridModel(UNARY, Potts(np.inf), [1, -1]), "-inf"),
        (lambda: GraphModel(np.ones((3, 2)), [(0, 1), (2, 2)], Potts()), "edge 1 joins node 2"),
        (lambda: GraphModel(np.ones((3, 2)), [(0, 3)], Potts()), "from 0 to 2"),
        (lambda: GraphModel(np.ones((3, 2)), [(0, -1)], Potts()), "from 0 to 2"),
        (lambda: GraphModel(np.ones((3, 2)), [(0, 1.5)], Potts()), "from 0 to 2"),
        (lambda: GraphModel(np.ones((3, 2)), PATH, np.ones((3, 2, 2))), "3 tables for 2 edges"),
        (lambda: GraphModel(np.ones((3, 2)), PATH, [[0, np.inf], [0, 0]], [1, -1]), "at edge 1"),
        (lambda: GraphModel([[1], []], [], Potts()), "no labels at node 1"),
        (lambda: GraphModel([], [], Potts()), "needs a node"),
        (lambda: TruncatedLinear(1, -2), "cap"),
        (lambda: Potts(np.ones(3)), "edge_weights"),
    ],
)
def test_constructor_rejects_invalid_input(create_model, message):
    with pytest.raises(FieldwiseError, match=message):
        create_model()


def test_grid_model_rejects_size_beyond_memory():
    with pytest.raises(TooLargeError, match=r"GB.*tiles"):
        GridModel(np.broadcast_to(0, (20_000, 20_000, 999)), Potts())


def test_contrast_weights_are_weak_across_an_edge_in_any_units():
    image = np.zeros((4, 6, 3), np.uint8)
    image[:, :3] = 200
    down, right, *diagonals = weights = contrast_weights(image, connectivity=2)
    assert (down == 1).all()
    assert (right[:, 2] < 0.1).all()
    assert diagonals[1][0, 0] == pytest.approx(0.5**0.5)
    np.testing.assert_allclose(contrast_weights(image[..., 0] / 255, connectivity=2)[1], right)
    assert len(GridModel(np.zeros((4, 6, 2)), Potts(), weights, connectivity=2).edges) == 68
    assert len(contrast_weights(np.ones((2, 3, 4)), channel_axis=None)) == 3
