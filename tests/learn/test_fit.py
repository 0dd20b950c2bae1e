import weakref
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fieldwise as fw
from tests.support.blobs import create_labeled_image


def create_sample(seed):
    image, truth, logits = create_labeled_image(seed)
    return fw.Sample(image, truth, logits=logits)


SAMPLES = [create_sample(seed) for seed in range(8)]
UNSEEN = [create_sample(seed) for seed in range(100, 108)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "iou"},
        {"loss": "likelihood"},
        {"loss": "robust", "compatibility": "potts", "kernels": "fixed"},
        {
            "loss": "hamming",
            "compatibility": "full",
            "kernels": "transform",
            "max_iter": 150,
            "holdout": 0,
        },
        {"init": replace(fw.Parameters.default(), update="cccp")},
    ],
    ids=str,
)
def test_fit_improves_on_the_defaults_on_unseen_images(options):
    fitted = fw.fit(SAMPLES, **options)
    scores = fw.evaluate(UNSEEN, fitted.parameters).mean_iou
    assert scores["given"] > max(scores["defaults"], scores["no CRF"]) + 3
    assert fitted.losses[-1] < fitted.losses[0]
    assert "The CRF helps" in str(fitted)


def test_report_scores_the_held_out_samples_with_the_returned_parameters():
    fitted = fw.fit(SAMPLES, max_iter=10)
    held_out = [SAMPLES[index] for index in fitted.held_out]
    truth = np.array([sample.truth for sample in held_out])
    labels = np.array(
        [fw.refine(s.image, logits=s.logits, parameters=fitted.parameters).labels for s in held_out]
    )
    predicted, true = (y[truth != 255][:, None] == np.arange(4) for y in (labels, truth))
    assert len(held_out) == 2
    assert_allclose(
        fitted.report.iou["learned"], 100 * (predicted & true).sum(0) / (predicted | true).sum(0)
    )


def replace_held_out_truths(fitted, parameters):
    """Return SAMPLES, with the labels that ``parameters`` give as the held-out truths."""
    samples = list(SAMPLES)
    for index in fitted.held_out:
        sample = samples[index]
        labels = fw.refine(sample.image, logits=sample.logits, parameters=parameters).labels
        samples[index] = replace(sample, truth=labels)
    return samples


def test_held_out_truths_give_no_gradients():
    fitted = fw.fit(SAMPLES, max_iter=10)
    refitted = fw.fit(replace_held_out_truths(fitted, fitted.parameters), max_iter=10)
    assert refitted.parameters == fitted.parameters
    assert_array_equal(refitted.losses, fitted.losses)


@pytest.mark.parametrize("init", [None, fw.Parameters.preset("irn")], ids=["default", "preset"])
def test_fit_returns_the_starting_model_if_the_update_validates_worse(init):
    samples = replace_held_out_truths(fw.fit(SAMPLES, max_iter=1), init)
    fitted = fw.fit(samples, init=init, max_iter=10)
    assert fitted.update_fraction == 0
    assert fitted.report.mean_iou["learned"] == 100
    assert "none of it is kept" in str(fitted)


def test_fit_depends_on_the_seed_but_not_on_threads():
    first = fw.fit(SAMPLES, max_iter=10, threads=1).parameters
    assert fw.fit(iter(SAMPLES), max_iter=10, threads=3).parameters == first
    assert fw.fit(SAMPLES, max_iter=10, seed=1).parameters != first


def test_samples_are_streamed():
    alive, counts = weakref.WeakSet(), []

    class LazySamples:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            counts.append(len(alive))
            alive.add(sample := create_sample(index))
            return sample

    fw.fit(LazySamples(), max_iter=12)
    assert max(counts) <= 3


def test_report_states_when_a_crf_does_not_help():
    rng = np.random.default_rng(0)
    truths = rng.integers(0, 2, (5, 20, 20))
    samples = [fw.Sample(rng.random((20, 20)), truth, logits=4.0 * truth - 2) for truth in truths]
    fitted = fw.fit(samples, max_iter=10)
    assert not fitted.report.helps
    assert "does not help" in str(fitted)


def test_logistic_unary_is_learned_from_raw_features():
    def as_features(sample):
        return fw.Sample(
            sample.image, sample.truth, features=sample.logits * [1, 50, 0.01, 3] + 1000
        )

    fitted = fw.fit(map(as_features, SAMPLES))
    scores = fw.evaluate(map(as_features, UNSEEN), fitted.parameters).mean_iou
    assert scores["no CRF"] > fw.evaluate(UNSEEN).mean_iou["no CRF"]
    assert scores["given"] > scores["no CRF"] + 3


def test_fit_learns_the_multipliers_and_the_centering_of_the_default(tmp_path):
    default, learned = fw.Parameters.automatic(), fw.fit(SAMPLES, max_iter=10, holdout=0).parameters
    assert learned.relative
    assert np.all(np.not_equal(learned.centering, default.centering))
    assert np.all(np.not_equal(learned.terms[1].sigma_color, default.terms[1].sigma_color))
    learned.save(tmp_path / "crf.json")
    assert fw.Parameters.load(tmp_path / "crf.json") == learned


def test_learned_parameters_do_not_depend_on_the_units_of_the_channels():
    learned = fw.fit(SAMPLES, max_iter=10).parameters
    rescaled = [replace(s, image=s.image * [1e-3, 1, 500] + [0, -1000, 7]) for s in UNSEEN]
    expected, actual = (fw.evaluate(s, learned).mean_iou["given"] for s in (UNSEEN, rescaled))
    assert actual == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize("case", ["many bands", "coarse labels", "background", "gray labels"])
def test_fit_accepts_the_options_of_refine(case):
    def convert(sample):
        labels = sample.logits.argmax(-1)
        gray_levels = np.array([0, 85, 170, 255])
        changes = {
            "many bands": {"image": sample.image @ np.random.default_rng(0).random((3, 30))},
            "coarse labels": {"logits": None, "labels": labels[::2, ::2]},
            "background": {"logits": sample.logits[..., 1:], "background": 0.5},
            "gray labels": {
                "logits": None,
                "labels": gray_levels[labels],
                "truth": gray_levels[sample.truth % 4],
            },
        }
        return replace(sample, **changes[case])

    fitted = fw.fit(map(convert, SAMPLES[:4]), max_iter=12, holdout=0, kernels="transform")
    assert fitted.parameters.n_labels == 4
    assert fitted.report.mean_iou["learned"] > fitted.report.mean_iou["defaults"]


def test_fit_accepts_hard_labels_masks_and_an_unlabeled_sample():
    mask = np.indices((32, 40))[1] < 35
    samples = [fw.Sample(s.image, s.truth, labels=s.logits.argmax(-1), mask=mask) for s in SAMPLES]
    samples.append(replace(samples[0], truth=np.full((32, 40), 255), labels=np.zeros((32, 40))))
    fitted = fw.fit(samples, holdout=0)
    assert fitted.report.mean_iou["learned"] > fitted.report.mean_iou["defaults"]
    assert "training samples" in str(fitted)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "no samples"),
        ([(1, 2)], {}, "Wrap it in Sample"),
        (SAMPLES, {"ignore": None}, r"sample \d: truth has 255 .* ignore=255"),
        ([*SAMPLES, replace(SAMPLES[0], truth=[1], name="odd")], {}, "odd: truth has shape"),
        ([*SAMPLES, replace(SAMPLES[0], logits=SAMPLES[0].logits[..., :2])], {}, "labels"),
        ([replace(SAMPLES[0], truth=np.full((32, 40), 255))], {}, "nothing can be learned"),
        (SAMPLES, {"loss": "dice"}, "loss must be one of"),
        ([replace(SAMPLES[0], multilabel=True)], {}, "multilabel"),
        (SAMPLES, {"ignore": "none"}, "ignore must be"),
        (SAMPLES, {"holdout": 1}, "holdout"),
    ],
)
def test_fit_rejects_invalid_input(samples, options, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.fit(samples, **options)
