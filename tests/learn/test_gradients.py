from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import fieldwise as fw
from fieldwise.core.tensors import to_host
from fieldwise.dense.backends import select_backend
from fieldwise.learn.forward_backward import ForwardPass
from fieldwise.learn.initialization import expand_per_label
from fieldwise.learn.losses import LOSSES, SHARPENING_POWERS, Prediction
from fieldwise.learn.parameterization import Parameterization, get_learnable_values, replace_values
from tests.support.accelerator import BACKENDS, device_for
from tests.support.blobs import create_labeled_image

UPDATES = ["concave", "cccp", "parallel"]
NORMALIZATIONS = ["symmetric", "none", "after", "before"]
LABEL_DISTANCES = np.abs(np.subtract.outer(np.arange(4), np.arange(4)))
COMPATIBILITIES = {
    "per-label": [1, 2, 0.5, 3],
    "full": LABEL_DISTANCES + np.add.outer(*[[0, 0.3, 0, 0.1]] * 2),
}


def create_problem(update, normalization, compatibility, shape=(4, 5), from_features=False):
    rng = np.random.default_rng(0)
    image, truth = rng.normal(size=(*shape, 2)), rng.integers(-1, 4, shape)
    scores = {
        "features" if from_features else "logits": rng.normal(
            size=(*shape, 3 if from_features else 4)
        )
    }
    weight = 0.3 if normalization == "none" else 1
    terms = [
        fw.Smoothness((1.1, 1.7), weight, normalization=normalization),
        fw.Appearance(
            2.3,
            (1.2, 0.9),
            weight * np.array(COMPATIBILITIES[compatibility]),
            transform=np.eye(4)[:3] + rng.normal(size=(3, 4)) / 4,
            normalization=normalization,
        ),
    ]
    parameters = fw.Parameters(
        terms,
        3,
        update=update,
        intensity_range=4,
        unary_scale=rng.uniform(0.5, 1.5, 4),
        unary_bias=rng.normal(size=4) / 3,
        unary_weights=rng.normal(size=(4, 3)) if from_features else None,
    )
    return fw.Sample(image, truth, label_axis=-1, **scores), parameters


@pytest.fixture(params=BACKENDS)
def backend(request):
    return select_backend(None, request.param, device_for(request.param), threads=1).backend


def compute_derivatives(backend, sample, parameters, loss, filter, step, names=None):
    """Yield each name, its derivative along a random direction, and the central difference."""
    variables = {
        name: Parameterization(name, value)
        for name, value in get_learnable_values(parameters).items()
    }

    def compute_loss(name=None, offset=0, **options):
        perturbed, perturbed_parameters = sample, parameters
        if name in variables:
            perturbed_parameters = replace_values(
                parameters, {name: variables[name].compute_value(offset)}
            )
        elif name:
            perturbed = replace(sample, **{name: getattr(sample, name) + offset})
        forward = ForwardPass(perturbed, perturbed_parameters, backend, filter=filter, **options)
        power = SHARPENING_POWERS.get(loss, 1)
        prediction = Prediction(
            forward.log_marginals, forward.domain.select_rows(sample.truth[..., None])[:, 0], power
        )
        return forward, prediction, *LOSSES[loss](prediction.statistics)

    forward, prediction, _, grad_statistics = compute_loss(feature_grad_terms=(0, 1))
    actual = forward.backward(prediction.backward(grad_statistics), image_grad=True)
    gradients = {}
    for name, rows in [("image", actual.image), ("logits", actual.scores)]:
        if (values := getattr(sample, name)) is not None:
            gradients[name] = np.zeros(values.shape)
            mask = np.ones(values.shape[:-1], bool) if sample.mask is None else sample.mask
            gradients[name][mask] = to_host(rows)
    for name, variable in variables.items():
        gradients[name] = variable.compute_offset_gradient(
            0 * variable.start, actual.parameters[name]
        )
    for name in names or gradients:
        direction = np.random.default_rng(1).normal(size=np.shape(gradients[name]))
        up, down = (
            compute_loss(name, sign * step * direction, record=False)[2] for sign in (1, -1)
        )
        yield name, np.sum(gradients[name] * direction), (up - down) / (2 * step)


@pytest.mark.parametrize("compatibility", COMPATIBILITIES)
@pytest.mark.parametrize("normalization", NORMALIZATIONS)
@pytest.mark.parametrize("loss", [name for name in LOSSES if name != "combined"])
@pytest.mark.parametrize("update", UPDATES)
def test_exact_gradients_match_central_differences(
    backend, update, loss, normalization, compatibility
):
    sample, parameters = create_problem(update, normalization, compatibility)
    for name, actual, expected in compute_derivatives(
        backend, sample, parameters, loss, "exact", 1e-5
    ):
        assert actual == pytest.approx(expected, rel=1e-6, abs=1e-9), name


PREPROCESSING = {
    "centering": [0.5, 1, 2, 0.2],
    "centering_sigma": 1.5,
    "score_gain": 1.3,
    "score_blur": 0.4,
    "image_gain": (0.7, 2),
    "intensity_range": None,
}


@pytest.mark.parametrize(
    "changes",
    [{}, {"max_iter": 0}, {"centering": 0}, {"centering": 2, "image_gain": [[1, 0.5], [-1, 2]]}],
    ids=str,
)
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("update", UPDATES)
def test_exact_gradients_through_centering_and_preprocessing(backend, update, is_masked, changes):
    sample, parameters = create_problem(update, "symmetric", "per-label", shape=(5, 6))
    sample = replace(sample, mask=sample.image[..., 0] < 0.5) if is_masked else sample
    parameters = replace(parameters, **PREPROCESSING | changes)
    for name, actual, expected in compute_derivatives(
        backend, sample, parameters, "iou", "exact", 1e-5
    ):
        assert actual == pytest.approx(expected, rel=1e-5, abs=1e-9), name


@pytest.mark.parametrize("compatibility", ["per-label", "full"])
def test_exact_gradients_of_relative_parameters(backend, compatibility):
    image, truth, logits = create_labeled_image(0, shape=(14, 16))
    # Noise makes the estimated weights of the appearance term and the centering differ from 1.
    logits = logits + np.random.default_rng(0).normal(size=logits.shape)
    sample = fw.Sample(image, truth.astype(np.int8), logits=logits)
    parameters = expand_per_label(fw.Parameters.automatic(), 4, compatibility)
    names = list(get_learnable_values(parameters))
    assert "centering" in names
    for name, actual, expected in compute_derivatives(
        backend, sample, parameters, "combined", "exact", 1e-5, names
    ):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-8), name


@pytest.mark.parametrize("changes", [{}, {"max_iter": 0}, {"unary_scale": 1, "unary_bias": 0}])
def test_exact_gradients_of_a_logistic_unary(backend, changes):
    sample, parameters = create_problem("concave", "symmetric", "per-label", from_features=True)
    for name, actual, expected in compute_derivatives(
        backend, sample, replace(parameters, **changes), "iou", "exact", 1e-5
    ):
        assert actual == pytest.approx(expected, rel=1e-6, abs=1e-9), name


@pytest.mark.parametrize("compatibility", COMPATIBILITIES)
@pytest.mark.parametrize("normalization", ["symmetric", "after"])
@pytest.mark.parametrize("update", UPDATES)
def test_lattice_gradients_of_the_unary_and_compatibilities(
    backend, update, normalization, compatibility
):
    sample, parameters = create_problem(update, normalization, compatibility, shape=(90, 100))
    names = ["unary_scale", "unary_bias", "term0_compatibility", "term1_compatibility"]
    for name, actual, expected in compute_derivatives(
        backend, sample, parameters, "likelihood", "lattice", 3e-3, names
    ):
        assert actual == pytest.approx(expected, rel=1e-3, abs=5e-5), name


@pytest.mark.parametrize("compatibility", COMPATIBILITIES)
@pytest.mark.parametrize("normalization", NORMALIZATIONS)
def test_lattice_gradients_of_the_image_while_no_point_leaves_its_simplex(
    backend, normalization, compatibility
):
    sample, parameters = create_problem("concave", normalization, compatibility)
    parameters = replace(parameters, intensity_range=None)
    ((_, actual, expected),) = compute_derivatives(
        backend, sample, parameters, "likelihood", "lattice", 5e-4, ["image"]
    )
    assert actual == pytest.approx(expected, rel=0.01, abs=2e-4)


def test_losses_have_their_stated_values():
    rng = np.random.default_rng(0)
    q, truth = softmax(rng.normal(size=(50, 3)), axis=1), rng.integers(-1, 3, 50)
    statistics = Prediction(np.log(q), truth).statistics
    q, y = q[truth >= 0], np.eye(3)[truth[truth >= 0]]
    weights = y.sum(0) ** -0.5 / (y.sum(0) ** 0.5).sum()
    expected = {
        "likelihood": -np.log(q[y > 0]).mean(),
        "robust": -np.log(q[y > 0] + 0.1).mean(),
        "hamming": 1 - (weights * y * q).sum(),
        "iou": 1 - ((y * q).sum(0) / (y + (1 - y) * q).sum(0)).mean(),
    }
    expected["combined"] = expected["iou"] + expected["robust"]
    assert {name: loss(statistics)[0] for name, loss in LOSSES.items()} == pytest.approx(expected)


@pytest.mark.parametrize("update", UPDATES)
def test_forward_pass_equals_the_logarithm_of_refine(backend, update):
    sample, parameters = create_problem(update, "symmetric", "per-label")
    expected = fw.refine(sample.image, logits=sample.logits, label_axis=-1, parameters=parameters)
    for record in (True, False):
        actual = ForwardPass(sample, parameters, backend, record=record).log_marginals
        assert_allclose(np.exp(to_host(actual)), expected.marginals.reshape(-1, 4), atol=1e-5)


@pytest.mark.parametrize("record", [True, False])
def test_forward_pass_of_the_default_equals_the_logarithm_of_refine(backend, record):
    image, truth, logits = create_labeled_image(0)
    arguments = {"logits": logits[::2, ::2], "label_axis": -1, "mask": truth != 255}
    expected = fw.refine(image, **arguments).marginals[truth != 255]
    forward = ForwardPass(
        fw.Sample(image, truth, **arguments), fw.Parameters.automatic(), backend, record=record
    )
    assert_allclose(np.exp(to_host(forward.log_marginals)), expected, atol=1e-3)


@pytest.mark.parametrize("size", [1e3, 1e20, 1e38])
@pytest.mark.parametrize("update", UPDATES)
def test_gradients_stay_finite_for_finite_energies(backend, update, size):
    sample, parameters = create_problem(update, "symmetric", "per-label")
    sample = replace(sample, logits=(sample.logits.clip(-3, 3) * size).astype(np.float32))
    forward = ForwardPass(sample, parameters, backend, feature_grad_terms=(0, 1))
    prediction = Prediction(forward.log_marginals, sample.truth.ravel())
    actual = forward.backward(
        prediction.backward(LOSSES["likelihood"](prediction.statistics)[1]), True
    )
    for values in (forward.log_marginals, actual.scores, actual.image, *actual.parameters.values()):
        assert np.isfinite(to_host(values)).all()


@pytest.mark.parametrize("seed", range(10))
def test_any_offset_keeps_a_cost_matrix_valid(seed):
    offset = np.random.default_rng(seed).normal(size=(4, 4)) * 3
    costs = Parameterization("term0_compatibility", COMPATIBILITIES["full"]).compute_value(offset)
    centering = np.eye(4) - 1 / 4
    assert np.linalg.eigvalsh(centering @ costs @ centering).max() < 1e-9
