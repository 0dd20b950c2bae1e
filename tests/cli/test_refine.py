import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image
from skimage import data

import fieldwise as fw

PHOTO = data.chelsea()[::8, ::8].copy()
LOGITS = np.random.default_rng(0).normal(size=(*PHOTO.shape[:2], 4)).astype(np.float32)
ROUGH = (np.indices(PHOTO.shape[:2])[1] // 20).astype(np.uint8)


@pytest.fixture(autouse=True)
def input_files(run):
    Image.fromarray(PHOTO).save("photo.png")
    np.save("logits.npy", LOGITS)


def open_image(path="out.png"):
    with Image.open(path) as image:
        return image.copy()


def test_refine_writes_labels_marginals_and_plot(run):
    result = run("refine photo.png --logits logits.npy -o out.png --marginals q.npy --plot p.png")
    expected = fw.refine(PHOTO, logits=LOGITS)
    assert open_image().mode == "P"
    assert_array_equal(open_image(), expected.labels)
    assert_array_equal(np.load("q.npy"), expected.marginals)
    assert open_image("p.png").width > 1000
    assert "Wrote out.png" in result.stdout


def test_refine_reads_coarse_float16_scores_from_npz(run):
    coarse = LOGITS[::4, ::4].transpose(2, 0, 1).astype(np.float16)
    np.savez_compressed("scores.npz", logits=coarse, other=[1])
    run("refine photo.png --logits scores.npz --label-axis 0 -o out.npy")
    assert_array_equal(np.load("out.npy"), fw.refine(PHOTO, logits=coarse, label_axis=0).labels)


def test_refine_reads_masked_volume(run):
    volume, logits = np.random.default_rng(0).normal(size=(2, 6, 7, 20))
    mask = volume > -1
    np.savez("v.npz", volume)
    np.save("logits.npy", logits)
    np.save("mask.npy", mask)
    run("refine v.npz --logits logits.npy --spacing 2,1,1 --mask mask.npy -o o.npz --plot p.svg")
    expected = fw.refine(volume, logits=logits, spacing=(2, 1, 1), mask=mask)
    with np.load("o.npz") as stored:
        assert_array_equal(stored["labels"], expected.labels)


@pytest.mark.parametrize("mode", ["RGBA", "L", "LA", "P", "I;16", "CMYK"])
def test_refine_reads_every_pillow_mode(run, mode):
    image = Image.fromarray(PHOTO)
    image = (image.convert("L") if mode == "I;16" else image).convert(mode)
    name = "other.jpg" if mode == "CMYK" else "other.png"
    image.save(name)
    run(f"refine {name} --logits logits.npy -o out.png")
    plain = open_image(name).convert("L" if mode in ("L", "LA", "I;16") else "RGB")
    assert_array_equal(open_image(), fw.refine(plain, logits=LOGITS).labels)


def test_exif_orientation_follows_scores_or_option(run, run_rejected):
    def save_image(stored, orientation):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.fromarray(stored).save("rotated.png", exif=exif)

    line, expected = (
        "refine rotated.png --logits logits.npy -o out.png --force",
        fw.refine(PHOTO, logits=LOGITS),
    )
    for stored in (np.rot90(PHOTO), PHOTO):
        save_image(stored, 6)
        run(line)
        assert_array_equal(open_image(), expected.labels)
    save_image(np.rot90(PHOTO, 2), 3)
    assert "--orientation" in run_rejected(line)
    run(f"{line} --orientation upright")
    assert_array_equal(open_image(), expected.labels)


def test_palette_labels_keep_ids_and_fill_unknown_pixels(run):
    ids = np.uint8([0, 7, 15])
    rough = ids[ROUGH]
    rough[:, 18:22] = 255
    image = Image.fromarray(rough)
    image.putpalette(bytes(range(256)) * 3)
    image.save("rough.png")
    assert "255 taken as unknown" in run("refine photo.png --labels rough.png -o out.png").stdout
    expected = fw.refine(PHOTO, labels=np.where(rough == 255, 255, ROUGH), ignore=255)
    assert_array_equal(open_image(), ids[expected.labels])
    assert open_image().getpalette() == image.getpalette()


@pytest.mark.parametrize(
    "colors", [[0, 1, 1], [0, 255, 255], [0, 128, 255], [(0, 0, 0), (0, 0, 200), (9, 0, 0)]]
)
def test_gray_and_color_labels_keep_values(run, colors):
    values, labels = np.unique(np.uint8(colors), axis=0, return_inverse=True)
    Image.fromarray(values[labels[ROUGH]]).save("rough.png")
    run("refine photo.png --labels rough.png -o out.png")
    actual = open_image().convert("RGB") if values.ndim == 2 else open_image()
    assert_array_equal(actual, values[fw.refine(PHOTO, labels=labels[ROUGH]).labels])


def test_gray_image_holds_probabilities(run):
    Image.fromarray(PHOTO[..., 0]).convert("RGB").save("saliency.png")
    run("refine photo.png --probabilities saliency.png -o out.png")
    assert_array_equal(open_image(), fw.refine(PHOTO, probabilities=PHOTO[..., 0] / 255).labels)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("photo.png -o out.png", "exactly one"),
        ("missing.png --logits logits.npy -o out.png", "missing.png"),
        ("photo.png --probabilities logits.npy -o out.png", "use --logits."),
        ("photo.png --logits coarse.npy -o out.png", "pass --label-axis;"),
        ("photo.png --logits logits.npy -o photo.png --force", "is an input"),
        ("photo.png --logits logits.npy -o truncated.png", "--force"),
        ("photo.png --logits logits.npy -o a.npy --marginals a.npy", "same path"),
        ("photo.png --logits logits.npy -o nowhere/out.png", "directory"),
        ("photo.png --logits logits.npy -o out.jpg", ".png"),
        ("photo.png --logits logits.npy -o out.png --plot p.xyz", "a plot"),
        ("photo.png --logits logits.npy -o out.png --spacing a", "--spacing"),
        ("photo.png --logits truncated.npy -o out.png", "truncated"),
        ("photo.png --logits pickled.npy -o out.png", "numpy.save"),
        ("photo.png --logits several.npz -o out.png", "name it 'logits'"),
        ("photo.png --labels photo.png -o out.png", "too many for a mask"),
        ("photo.png --labels sigmoid.npy -o out.png", "whole numbers"),
        ("truncated.png --logits logits.npy -o out.png", "cannot decode truncated.png"),
        ("empty.png --logits logits.npy -o out.png", "unsupported format"),
    ],
)
def test_invalid_input_gives_one_line_and_changes_no_file(run_rejected, line, message):
    np.save("coarse.npy", LOGITS[::2, ::2])
    np.save("sigmoid.npy", LOGITS[..., 0])
    np.save("pickled.npy", {"logits": LOGITS})
    np.savez("several.npz", LOGITS, LOGITS)
    Path("truncated.npy").write_bytes(Path("logits.npy").read_bytes()[:999])
    Path("truncated.png").write_bytes(Path("photo.png").read_bytes()[:999])
    Path("empty.png").touch()
    assert message in run_rejected(f"refine {line}")


def test_missing_extra_is_reported_before_inference(run_rejected, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert '".[demo]"' in run_rejected("refine photo.png --logits logits.npy -o o.png --plot p.png")


def test_demo_prints_figure_paths_and_replaces_nothing(run):
    Path("fieldwise-demo").mkdir()
    output = run("demo").stdout
    figures = list(Path("fieldwise-demo-2").resolve().iterdir())
    assert figures
    assert all(str(path) in output and open_image(path).width > 1000 for path in figures)


def test_import_compiles_nothing_and_loads_no_optional_package():
    script = """
import sys, numba.core.event
with numba.core.event.install_recorder("numba:compile") as compiled:
    import fieldwise.cli.refine
optional = {"matplotlib", "skimage", "torch", "dask", "h5py", "scipy.ndimage", "scipy.optimize"}
optional |= {"distributed", "nibabel", "rasterio", "tifffile", "zarr"}
print(compiled.buffer, optional & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] set()\n"


def test_refine_reports_relabeled_fraction_and_shrunk_class(run):
    rough = np.zeros((20, 30), np.uint8)
    rough[5, 5:8] = 7
    np.save("flat.npy", np.zeros(rough.shape))
    np.save("rough.npy", rough)
    fw.Parameters([fw.Smoothness(3, 10)]).save("smooth.json")
    output = run("refine flat.npy --labels rough.npy --parameters smooth.json -o out.npy").stdout
    assert not np.load("out.npy").any()
    assert "Relabeled 0.5% of the pixels." in output
    assert "Class 7 lost most of its area: 3 pixels became 0." in output


@pytest.mark.parametrize(
    ("options", "scores", "arguments"),
    [
        ("--multilabel", LOGITS, {"multilabel": True}),
        ("--background 0.5", LOGITS, {"background": 0.5}),
        (
            "--resize stretch --label-axis -1",
            LOGITS[:9, :9],
            {"resize": "stretch", "label_axis": -1},
        ),
        ("--resize pad --label-axis -1", LOGITS[:9, :9], {"resize": "pad", "label_axis": -1}),
        ("", LOGITS[::2, ::2, 0], {}),
    ],
)
def test_refine_options_match_the_function(run, options, scores, arguments):
    np.save("scores.npy", scores)
    run(f"refine photo.png --logits scores.npy -o out.npy --marginals q.npy {options}")
    expected = fw.refine(PHOTO, logits=scores, **arguments)
    assert_array_equal(np.load("out.npy"), expected.labels)
    assert_array_equal(np.load("q.npy"), expected.marginals)


@pytest.mark.parametrize("kind", ["logits", "labels"])
def test_batch_axis_refines_images_independently(run, run_rejected, kind):
    images = np.stack([PHOTO, PHOTO[::-1]]).transpose(0, 3, 1, 2)
    scores = LOGITS.transpose(2, 0, 1) if kind == "logits" else ROUGH
    np.save("images.npy", images)
    np.save("scores.npy", np.stack([scores, scores]))
    line = f"refine images.npy --{kind} scores.npy --channel-axis 1 --label-axis 1 -o out.npy"
    assert "--batch-axis" in run_rejected(line)
    np.save("mask.npy", mask := LOGITS[..., 0] > -1)
    run(f"{line} --batch-axis 0 --mask mask.npy")
    arguments = {kind: scores, "mask": mask, "channel_axis": 0}
    expected = [fw.refine(image, **arguments).labels for image in images]
    assert_array_equal(np.load("out.npy"), expected)


@pytest.mark.parametrize("name", ["run labels=3.npy", "my label_axis file.npy"])
def test_error_keeps_file_name_that_resembles_a_keyword(run_rejected, name):
    Path(name).write_bytes(b"truncated")
    assert name in run_rejected(["refine", "photo.png", "--logits", name, "-o", "out.png"])
