import numpy as np
import pytest
from numpy.testing import assert_allclose
from skimage import data

import fieldwise as fw
from fieldwise.dense.backends.numba.lattice.lattice import Lattice
from fieldwise.dense.model.domain import Domain
from fieldwise.dense.model.permutohedral import compute_axis_steps
from tests.support import dense_oracles as oracles


def create_point_cloud(n, dimensions, seed=0):
    return np.random.default_rng(seed).normal(size=(n, dimensions)) * 2 / dimensions**0.7


@pytest.mark.parametrize("normalization", oracles.POWERS)
@pytest.mark.parametrize("dimensions", [1, 2, 3, 5, 8, 16])
def test_lattice_matches_pydensecrf(dimensions, normalization):
    features, unary = create_point_cloud(400, dimensions), create_point_cloud(400, 4, seed=1)
    weight = 0.05 if normalization == "none" else 2
    crf = fw.DenseCRF(unary, [fw.Gaussian(features, weight, normalization=normalization)])
    expected = oracles.run_peer_on_points(unary, features, weight, normalization, 2)
    assert_allclose(fw.mean_field(crf, max_iter=2).marginals, expected, atol=1e-5)


def test_strips_join_into_one_lattice():
    image, unary = (
        data.astronaut()[:300, 100:340],
        create_point_cloud(72_000, 4).reshape(300, 240, 4),
    )
    crf = fw.DenseCRF(unary, [fw.Smoothness(1, 3), fw.Appearance(67, 3, 4)], image=image)
    expected = oracles.run_peer_on_image(image, unary, (1, 3), (67, 3, 4), n_iter=2)
    assert_allclose(fw.mean_field(crf, max_iter=2).marginals, expected, atol=1e-4)


@pytest.mark.parametrize("normalization", oracles.POWERS)
def test_exact_filter_equals_the_kernel_matrix(normalization):
    features, values = create_point_cloud(300, 3), create_point_cloud(300, 4, seed=1)
    kernel = oracles.compute_gaussian_kernel(features, normalization)
    for transpose, matrix in enumerate([kernel, kernel.T]):
        options = {"normalization": normalization, "transpose": transpose, "filter": "exact"}
        assert_allclose(
            fw.gaussian_filter(values, features, **options), matrix @ values, atol=1e-12
        )


@pytest.mark.parametrize(("with_color", "error"), [(False, 0.01), (True, 0.05)])
def test_lattice_is_close_to_the_exact_filter(with_color, error):
    image = data.chelsea()[60:220:3, 100:280:3]
    positions = np.moveaxis(np.indices(image.shape[:2]), 0, -1)
    features = np.dstack([positions / 20, image / 13]) if with_color else positions / 3
    values = oracles.softmax(image / 30, axis=-1)
    lattice, exact = (
        fw.gaussian_filter(values, features, normalization="symmetric", filter=kind)
        for kind in ("lattice", "exact")
    )
    assert np.linalg.norm(lattice - exact) <= error * np.linalg.norm(exact)


@pytest.mark.parametrize("normalization", oracles.POWERS)
@pytest.mark.parametrize("n", [50, 9000])
def test_transpose_is_the_adjoint(n, normalization):
    features = create_point_cloud(n, 5) * 3
    a, b = np.random.default_rng(1).random((2, n, 3))
    forward = fw.gaussian_filter(b, features, normalization=normalization)
    transposed = fw.gaussian_filter(a, features, normalization=normalization, transpose=True)
    assert np.vdot(a, forward) == pytest.approx(np.vdot(transposed, b), rel=1e-6)


@pytest.mark.parametrize(("n", "dimensions"), [(60, 1), (60, 2), (9000, 5), (200, 8)])
def test_diagonal_equals_the_impulse_response(n, dimensions):
    features = Domain((n,)).build_explicit_features(
        create_point_cloud(n, dimensions) * (3 if n > 1000 else 1)
    )
    lattice = Lattice(features, "after", 1, keep_simplex_axes=True)
    points = np.linspace(0, n - 1, 24).astype(int)
    responses = lattice.apply(np.arange(n)[:, None] == points, 1)
    assert_allclose(lattice.diagonal[points], responses[points].diagonal(), rtol=1e-5)


def test_features_too_wide_for_one_key_word_are_filtered_as_narrow_ones_are():
    near, values = create_point_cloud(200, 5), create_point_cloud(200, 3, seed=1)
    far = np.random.default_rng(2).uniform(-1e8, 1e8, (300, 5))
    together = np.vstack([near, far])
    assert compute_axis_steps(np.array([together.min(0), together.max(0)])).shape[1] > 1
    actual = fw.gaussian_filter(np.vstack([values, far[:, :3]]), together, normalization="after")
    assert_allclose(
        actual[:200], fw.gaussian_filter(values, near, normalization="after"), atol=1e-5
    )
    assert_allclose(actual[200:], far[:, :3], rtol=1e-5)


def test_features_far_from_the_origin_lose_no_precision():
    features, values = create_point_cloud(200, 3), create_point_cloud(200, 3, seed=1)
    features -= features.min(0)
    assert_allclose(
        fw.gaussian_filter(values, features + 1e9), fw.gaussian_filter(values, features), atol=1e-4
    )


def test_values_keep_their_shape_and_channels_are_independent():
    features = create_point_cloud(60, 2).reshape(6, 10, 2)
    values = np.random.default_rng(0).random((6, 10, 258))
    filtered = fw.gaussian_filter(values, features)
    assert_allclose(filtered[..., 257], fw.gaussian_filter(values[..., 257], features), rtol=1e-6)


@pytest.mark.parametrize(
    ("values", "features", "message"),
    [
        (np.ones(5), np.ones((4, 2)), "shape"),
        (np.ones(4), np.ones((4, 17)), "limit is 16"),
        (np.ones(2), [[0], [np.nan]], r"features is not finite at pixel \(1,\)"),
        ([1, np.nan], [[0], [1]], r"values has nan at \(1,\)"),
        (np.ones(2), [[0], [1e30]], "limit"),
    ],
)
def test_gaussian_filter_rejects_invalid_input(values, features, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.gaussian_filter(values, features)


def test_exact_filter_rejects_too_many_points():
    with pytest.raises(fw.TooLargeError, match="lattice"):
        fw.gaussian_filter(np.ones(10**5), np.ones((10**5, 2)), filter="exact")
