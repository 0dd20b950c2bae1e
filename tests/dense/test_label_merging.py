"""Inference on merged labels against inference on all labels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, special
from skimage import data

import fieldwise as fw
from fieldwise.compat.pydensecrf import densecrf
from fieldwise.core.deferred import Deferred
from fieldwise.dense.backends.merged_labels import MergedLabels
from fieldwise.dense.backends.numba.backend import NumbaBackend
from fieldwise.dense.backends.numba.merged_labels import NumbaMergedLabels

SHAPE, N_LABELS = (96, 131), 77
IMAGE = data.astronaut()[100:196, 150:281].copy()
PRESETS = ["pydensecrf", "deeplab", "cutler"]


def create_logits(seed, n_present=5, gap=9.0):
    """Return logits in which ``n_present`` labels form regions, and the rest lag by ``gap``."""
    rng = np.random.default_rng(seed)
    logits = rng.standard_normal((*SHAPE, N_LABELS), np.float32) / 2 - gap
    regions = ndimage.gaussian_filter(rng.normal(size=(*SHAPE, n_present)), 8, axes=(0, 1))
    present = rng.choice(N_LABELS, n_present, replace=False)
    logits[..., present] = special.log_softmax(4 * regions / regions.std(), axis=-1)
    return logits, np.setdiff1d(range(N_LABELS), present)


def refine_both_ways(logits, preset, **options):
    """Return whether labels were merged, after checking the result against the unmerged one."""
    options |= {"logits": logits, "parameters": fw.Parameters.preset(preset)}
    actual = fw.refine(IMAGE, **options)
    is_merged = isinstance(vars(actual)["marginals"], Deferred)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NumbaBackend, "list_merged_widths", lambda *arguments: [])
        expected = fw.refine(IMAGE, **options)
    assert_allclose(actual.marginals, expected.marginals, rtol=0, atol=1e-3)
    assert np.mean(actual.labels == expected.labels) >= 0.9995
    assert actual.labels.dtype == expected.labels.dtype
    return is_merged


@pytest.mark.parametrize("seed", range(6))
def test_absent_labels_are_merged_accurately(seed):
    logits, _ = create_logits(seed, gap=7.5 + seed)
    assert refine_both_ways(logits, PRESETS[seed % 3])


@pytest.mark.parametrize("preset", PRESETS)
def test_label_of_a_tiny_object_is_kept(preset):
    logits, absent = create_logits(0)
    logits[50:52, 60:62, absent[-1]] = 30
    assert refine_both_ways(logits, preset)
    result = fw.refine(IMAGE, logits=logits, parameters=fw.Parameters.preset(preset))
    assert (result.labels[50:52, 60:62] == absent[-1]).all()


@pytest.mark.parametrize("seed", range(12))
def test_scores_built_to_defeat_merging_stay_accurate(seed):
    rng = np.random.default_rng(seed)
    logits, absent = create_logits(seed, gap=[5, 9, 9, 9][seed % 4])
    if seed % 4 == 1:
        # A patch where all labels are nearly equally probable.
        logits[40:43, 70:73] = rng.normal(size=(3, 3, N_LABELS)) / 10
    elif seed % 4 == 2:
        # Every absent label is the runner-up on a patch of its own.
        for label in absent:
            top, left = rng.integers(90, size=2)
            logits[top : top + 3, left : left + 3, label] = rng.uniform(-4, -1)
    elif seed % 4 == 3:
        # A label that never leads, but is consistent where the leaders are noise.
        logits[:20] = np.where(rng.random((20, SHAPE[1], N_LABELS)) < 0.3, 0, -9)
        logits[:20, :, absent[0]] = -0.5
    is_merged = refine_both_ways(logits, PRESETS[seed % 3])
    assert not (is_merged and seed % 4 == 0)


def test_ambiguous_patch_between_samples_is_found_before_any_iteration(monkeypatch):
    monkeypatch.setattr("fieldwise.dense.label_merging._SAMPLE_SIZE", 2)
    bounds, compute_bound = [], NumbaMergedLabels.compute_error_bound

    def record_bound(*arguments):
        bounds.append(compute_bound(*arguments))
        return bounds[-1]

    monkeypatch.setattr(NumbaMergedLabels, "compute_error_bound", record_bound)
    logits, absent = create_logits(0)
    logits[40:52, 70:82] = 0
    logits[40:52, 70:82, absent] = -2
    refine_both_ways(logits, "deeplab")
    assert max(bounds, default=0) <= 1e-3


def test_inaccurate_merged_run_is_repeated_without_merging(monkeypatch):
    for name in ("_PREDICTED_ERROR_FRACTION", "_RATIO_LIMIT_FACTOR", "_WORST_ERROR_FACTOR"):
        monkeypatch.setattr(f"fieldwise.dense.label_merging.{name}", np.inf)
    assert not refine_both_ways(create_logits(0, gap=3)[0], "deeplab")


def test_merging_honors_init_and_mask():
    logits, absent = create_logits(1)
    init = np.roll(logits.argmax(-1), 9, axis=1)
    assert refine_both_ways(logits, "pydensecrf", init=init)
    init[20:60, 20:60] = absent[0]
    assert refine_both_ways(logits, "pydensecrf", init=init)
    refine_both_ways(logits, "pydensecrf", mask=IMAGE[..., 0] > 30)


def test_merging_on_any_backend_matches_the_unmerged_run(backend):
    logits, absent = create_logits(2)
    logits[..., absent[:9]] = -np.inf
    weights = np.linspace(2, 4, N_LABELS)
    crf = fw.DenseCRF(-logits, [fw.Smoothness(3, weights), fw.Appearance(50, 9, 4)], image=IMAGE)
    actual, expected = backend.mean_field(crf), fw.mean_field(crf, callback=lambda result: False)
    assert_allclose(actual.marginals, expected.marginals, rtol=0, atol=1e-3)
    assert not actual.marginals[..., absent[:9]].any()


def test_drop_in_merges_within_its_tolerance_and_keeps_its_unary():
    crf = densecrf.DenseCRF2D(*SHAPE[::-1], N_LABELS)
    crf.setUnaryEnergy(-create_logits(3, gap=11)[0].reshape(-1, N_LABELS).T)
    crf.addPairwiseGaussian(3, 3)
    crf.addPairwiseBilateral(80, 13, IMAGE, 10)
    actual, (expected, *temporaries) = crf.inference(3), crf.startInference()
    for _ in range(3):
        crf.stepInference(expected, *temporaries)
    assert_allclose(actual, expected, rtol=0, atol=1e-4)
    assert_array_equal(crf.inference(3), actual)


@pytest.mark.checked
@pytest.mark.parametrize(("n_points", "n_labels"), [(1, 9), (17, 16), (8200, 21), (33, 150)])
def test_merge_kernels_match_the_generic_code(n_points, n_labels):
    rng, backend = np.random.default_rng(n_labels), NumbaBackend(2)
    rows = backend.allocate_rows(n_points, n_labels, np.float32)
    rows[:n_points] = rng.normal(size=(n_points, n_labels)) * 3
    kept = np.sort(rng.choice(n_labels, 6, replace=False))
    rows[0, kept[1:]] = -np.inf
    actual, expected = (
        backend.merge_labels(rows, n_points, kept),
        MergedLabels(rows, n_points, kept),
    )
    assert_allclose(np.exp(actual.logits[:n_points]), np.exp(expected.logits), rtol=1e-5, atol=1e-3)
    assert_allclose(actual.max_ratios, expected.max_ratios, rtol=1e-5)
    marginals = special.softmax(expected.logits + np.float32([0] * 6 + [0.5, 0]), axis=1)
    bounds = [merged.compute_error_bound(marginals) for merged in (actual, expected)]
    assert bounds[0] == pytest.approx(bounds[1], rel=0.01)
    expanded = expected.expand_marginals(marginals, None)
    assert_allclose(actual.expand_marginals(marginals, rows), expanded, atol=1e-6)
