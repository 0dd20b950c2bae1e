"""Each specialized CPU path against the general one."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage import data

import fieldwise as fw
from fieldwise.dense.backends.numba.lattice.grid_lattice import GridLattice, fits_grid_lattice
from fieldwise.dense.backends.numba.lattice.keys import compute_dense_keys
from fieldwise.dense.backends.numba.lattice.lattice import Lattice
from fieldwise.dense.model.domain import Domain, TileContext
from tests.support import dense_oracles as oracles

NORMALIZATIONS = list(oracles.POWERS)


def create_crf(rng, shape, n_labels, scale=3, compatibility=3, normalization="symmetric"):
    unary = ndimage.gaussian_filter(rng.normal(size=(*shape, n_labels)), 3, axes=(0, 1))
    unary = (unary * scale / unary.std()).astype(np.float32)
    unary[rng.random(shape) < 0.02, -1] = np.inf
    terms = [
        fw.Smoothness(2, compatibility, normalization=normalization),
        fw.Appearance(30, 10, 2),
    ]
    return fw.DenseCRF(unary, terms, image=data.astronaut()[: shape[0], : shape[1]])


def run_general_stepper(crf, **options):
    """Measuring the change selects the general kernel, for any number of labels."""
    return fw.mean_field(crf, tol=1e-300, **options)


@pytest.mark.parametrize("dimensions", [1, 2, 3, 4])
def test_dense_keys_are_distinct_and_within_their_bounds(dimensions):
    rng = np.random.default_rng(dimensions)
    bounds = np.sort(rng.uniform(-2, 2, (2, dimensions)), axis=0)
    keys = compute_dense_keys(bounds)
    counts = np.array(list(itertools.product(*[range(-9, 10)] * dimensions, [0])))
    orders = np.arange(1, dimensions + 1)
    digits = counts.cumsum(axis=1)[:, :-1] - orders * counts[:, 1:]
    low, high = bounds * np.sqrt(2 / 3 * orders * (orders + 1))
    is_inside = ((digits >= low - 2 * orders) & (digits <= high + 2 * orders)).all(axis=1)
    values = counts[is_inside] @ keys.steps
    assert len(set(values)) == len(values) > 3**dimensions
    assert keys.minimum <= values.min() <= values.max() <= keys.minimum + keys.extent


@pytest.mark.checked
@pytest.mark.parametrize("seed", range(16))
def test_grid_lattice_equals_the_hashed_lattice(seed):
    rng = np.random.default_rng(seed)
    grid = [(37, 53), (300, 221), (23, 3001), (2200, 31)][seed % 4]
    mask = None
    if seed % 3 == 0:
        mask = rng.random(grid) < 0.9
        mask[grid[0] // 2 : grid[0] * 3 // 4] = False
    tile = TileContext(tuple(rng.integers(0, 500, 2)), None)
    sigmas = rng.choice([1.5, 2, 3.3, 40, 1e4], 2)
    features = Domain(grid, mask=mask, tile=tile).build_position_features(sigmas, "sigma")
    assert fits_grid_lattice(features)
    actual, expected = (
        kind(features, NORMALIZATIONS[seed // 4], 2) for kind in (GridLattice, Lattice)
    )
    values = rng.random((features.n_points, rng.choice([1, 3])), np.float32)
    for transpose in (False, True):
        assert_allclose(
            actual.apply(values, 2, transpose), expected.apply(values, 1, transpose), rtol=2e-4
        )
    assert actual.norm == pytest.approx(expected.norm, rel=2e-4)


@pytest.mark.checked
@pytest.mark.parametrize("seed", range(16))
def test_binary_stepper_equals_the_general_stepper(seed):
    """The scores range from nearly flat, where every block splats, to saturated."""
    rng = np.random.default_rng(seed)
    shape = [(1, 17), (33, 47), (90, 101), (64, 64)][seed % 4]
    compatibility = [3, [0.5, 4], [[-1, 0.5], [0.5, -2]]][seed % 3]
    normalization = NORMALIZATIONS[seed // 4]
    if normalization == "none":
        compatibility = np.multiply(compatibility, 0.03)
    crf = create_crf(rng, shape, 2, rng.choice([0.3, 3, 30]), compatibility, normalization)
    init = rng.dirichlet([1, 1], shape) if seed % 5 == 0 else None
    options = {"max_iter": int(rng.integers(6)), "init": init}
    actual, expected = fw.mean_field(crf, **options), run_general_stepper(crf, **options)
    assert_allclose(actual.marginals, expected.marginals, rtol=0, atol=1e-4)
    assert_array_equal(actual.labels, actual.marginals.argmax(-1))


@pytest.mark.parametrize("n_labels", [65, 80])
@pytest.mark.parametrize("has_matrix", [False, True])
def test_wide_step_equals_the_general_step(n_labels, has_matrix):
    distances = np.abs(np.subtract.outer(*[np.arange(n_labels)] * 2))
    compatibility = np.minimum(distances, 2) if has_matrix else 3
    crf = create_crf(np.random.default_rng(0), (37, 53), n_labels, compatibility=compatibility)
    actual, expected = fw.mean_field(crf), run_general_stepper(crf)
    assert_allclose(actual.marginals, expected.marginals, rtol=0, atol=2e-5)
    assert_array_equal(actual.labels, actual.marginals.argmax(-1))


@pytest.mark.checked
@pytest.mark.parametrize("n_labels", [65, 131, 1024])
@pytest.mark.parametrize("kind", ["logits", "energies", "probabilities"])
def test_wide_rows_match_plain_filtering(kind, n_labels):
    rng = np.random.default_rng(n_labels)
    logits = 3 * rng.standard_normal((5, 7, n_labels), np.float32)
    probabilities = oracles.softmax(logits, axis=-1)
    scores = {"logits": logits, "energies": -logits, "probabilities": probabilities}[kind]
    if kind == "probabilities":
        logits = np.log(np.maximum(probabilities, 1e-5))
    arguments = {kind: scores, "parameters": fw.Parameters([fw.Smoothness(2, 3)], 1)}
    positions = np.indices((5, 7), np.float32)[::-1].transpose(1, 2, 0) / 2
    filtered = fw.gaussian_filter(oracles.softmax(logits, -1), positions, normalization="symmetric")
    result = fw.refine(np.zeros((5, 7)), label_axis=-1, **arguments)
    assert_allclose(result.marginals, oracles.softmax(logits + 3 * filtered, -1), atol=1e-5)
    scores[4, 6, -1] = np.nan
    with pytest.raises(fw.FieldwiseError, match=r"NaN at pixel \(4, 6\)"):
        fw.refine(np.zeros((5, 7)), label_axis=-1, **arguments)


@pytest.mark.parametrize("n_labels", [2, 4, 70])
def test_results_are_identical_on_any_number_of_threads(n_labels):
    crf = create_crf(np.random.default_rng(0), (260, 261), n_labels)
    terms = [replace(crf.terms[0], sigma=1), replace(crf.terms[1], sigma_color=3)]
    arguments = {"energies": crf.unary, "parameters": fw.Parameters(terms, 2)}
    image = data.astronaut()[:260, :261]
    expected, *others = (fw.refine(image, threads=count, **arguments) for count in (1, 2, 7))
    for actual in others:
        assert_array_equal(actual.marginals, expected.marginals)
