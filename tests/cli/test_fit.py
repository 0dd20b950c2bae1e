from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fieldwise as fw
from tests.support.blobs import create_labeled_image

DIRECTORIES = "images truths --logits scores"


def write_directories(n_labels, gray_levels=None):
    samples = []
    for name in ("images", "truths", "scores", "labels"):
        Path(name).mkdir()
    for seed in range(5):
        image, truth, logits = create_labeled_image(seed, n_labels)
        stored_truth = (
            truth if gray_levels is None else np.uint8(gray_levels)[np.minimum(truth, n_labels)]
        )
        Image.fromarray(image).save(f"images/{seed}.a.png")
        Image.fromarray(stored_truth).save(f"truths/{seed}.a.png")
        np.save(f"scores/{seed}.a.npy", logits)
        Image.fromarray(logits.argmax(-1).astype(np.uint8)).save(f"labels/{seed}.a.png")
        samples.append(fw.Sample(image, truth, logits=logits))
    Path("images/.DS_Store").touch()
    return samples


def test_fit_then_evaluate_then_refine(run):
    samples = write_directories(4)
    expected = fw.fit(samples, max_iter=8)
    assert str(expected) in run(f"fit {DIRECTORIES} -o crf.json --max-iter 8 --plot fit.png").stdout
    assert fw.Parameters.load("crf.json") == expected.parameters
    output = run(f"evaluate {DIRECTORIES} --parameters crf.json --plot scores.png").stdout
    assert str(fw.evaluate(samples, expected.parameters)) in output
    assert Path("fit.png").stat().st_size and Path("scores.png").stat().st_size  # noqa: PT018
    run("refine images/0.a.png --logits scores/0.a.npy --parameters crf.json -o out.npy")
    refined = fw.refine(samples[0].image, logits=samples[0].logits, parameters=expected.parameters)
    np.testing.assert_array_equal(np.load("out.npy"), refined.labels)


@pytest.mark.parametrize("mask", ["masks", "masks/0.a.npy"])
def test_mask_excludes_pixels(run, mask):
    Path("masks").mkdir()
    samples = []
    for seed in range(len(write_directories(3))):
        image, truth, logits = create_labeled_image(seed, 3)
        included = np.indices(truth.shape)[1] > 9 + seed * (mask == "masks")
        logits[~included] = np.nan
        np.save(f"scores/{seed}.a.npy", logits)
        np.save(f"masks/{seed}.a.npy", included)
        samples.append(fw.Sample(image, truth, logits=logits, mask=included))
    assert str(fw.evaluate(samples)) in run(f"evaluate {DIRECTORIES} --mask {mask}").stdout
    run(f"fit {DIRECTORIES} --mask {mask} -o crf.json --max-iter 3")
    assert fw.Parameters.load("crf.json") == fw.fit(samples, max_iter=3).parameters


def test_parameters_learned_on_hard_labels_apply_when_classes_are_absent(run):
    samples = write_directories(4)
    run("fit images truths --labels labels -o crf.json --max-iter 8 --holdout 0")
    assert fw.Parameters.load("crf.json").n_labels == 4
    hard_labels = np.where(samples[0].logits.argmax(-1) == 3, 3, 1)
    np.save("two.npy", hard_labels)
    run("refine images/0.a.png --labels two.npy --parameters crf.json -o out.npy")
    refined = fw.refine(
        samples[0].image, labels=hard_labels, parameters=fw.Parameters.load("crf.json")
    )
    np.testing.assert_array_equal(np.load("out.npy"), refined.labels)


def test_white_is_a_class_in_black_and_white_truths(run, run_rejected):
    samples = write_directories(2, gray_levels=(0, 255, 128))
    assert "[0, 128, 255]" in run_rejected(f"evaluate {DIRECTORIES}")
    output = run(f"evaluate {DIRECTORIES} --ignore 128 --parameters irn").stdout
    assert str(fw.evaluate(samples, fw.Parameters.preset("irn"))) in output


@pytest.mark.parametrize(
    ("corrupt_inputs", "options", "message"),
    [
        (lambda: Path("truths/2.a.png").unlink(), "", "2.a.png has no file of the same name"),
        (lambda: Path("images/2.a.jpg").touch(), "", "share a name"),
        (lambda: Image.new("L", (40, 32), 9).save("truths/2.a.png"), "", "pass --ignore 9."),
        (lambda: Image.new("RGB", (40, 32), "red").save("truths/2.a.png"), "", "full color"),
        (lambda: Path("crf.json").touch(), "", "--force"),
        (lambda: fw.Parameters([]).save("crf.json"), "--parameters crf.json --force", "an input"),
        (lambda: None, "--device cuda:99", "'cuda:99' is not available"),
        (lambda: None, "--parameters nonsense", "no preset"),
    ],
)
def test_fit_error_is_one_line_and_changes_no_file(run_rejected, corrupt_inputs, options, message):
    write_directories(4)
    corrupt_inputs()
    assert message in run_rejected(f"fit {DIRECTORIES} -o crf.json {options}")


def test_nan_logits_error_names_the_logits(run_rejected):
    samples = write_directories(4)
    np.save("scores/2.a.npy", samples[2].logits * np.nan)
    assert run_rejected(f"evaluate {DIRECTORIES}").startswith("Error: 2.a.png: logits has NaN")


def test_boundary_width_reaches_both_reports(run):
    samples = write_directories(2)
    expected = fw.evaluate(samples, boundary_width=1)
    assert str(expected) != str(fw.evaluate(samples))
    assert str(expected) in run(f"evaluate {DIRECTORIES} --boundary-width 1").stdout
    output = run(f"fit {DIRECTORIES} -o crf.json --max-iter 2 --boundary-width 1").stdout
    assert str(fw.fit(samples, max_iter=2, boundary_width=1)) in output
