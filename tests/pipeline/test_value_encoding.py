"""Class ids, the ignore value and the scale of probabilities, across the files of a data set."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import fieldwise as fw

pytestmark = pytest.mark.usefixtures("run")
STRIPES = np.indices((12, 24))[1] // 6
UNARY_ONLY = fw.Parameters([], max_iter=0)


def write_dataset(**directories):
    """Write each list of arrays or images as PNG files, with as many images."""
    count = len(next(iter(directories.values())))
    for name, items in ({"images": [np.uint8(60 * STRIPES)] * count} | directories).items():
        Path(name).mkdir(exist_ok=True)
        for index, item in enumerate(items):
            image = item if isinstance(item, Image.Image) else Image.fromarray(item)
            image.save(f"{name}/{index}.png")


def create_palette_image(indices, palette):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(palette).tobytes())
    return image


def read_png(path, mode=None):
    with Image.open(path) as image:
        return np.asarray(image.convert(mode) if mode else image)


def test_white_is_a_class_in_a_file_that_lacks_other_gray_levels(run_rejected):
    masks = [np.uint8([0, 85, 170, 255])[STRIPES], np.uint8([0, 85, 85, 255])[STRIPES]]
    write_dataset(masks=masks)
    assert "--ignore none" in run_rejected("refine images/1.png --labels masks/1.png -o out.png")
    fw.refine_directory("images", labels="masks", output="out", marginals="q")
    assert_array_equal(read_png("out/1.png"), masks[1])
    assert_array_equal(np.load("q/1.npy").argmax(-1), np.array([0, 1, 1, 3])[STRIPES])


def test_rerun_follows_a_changed_meaning_but_not_an_unrelated_class():
    masks = [np.uint8([0, 0, 0, 255])[STRIPES], np.uint8([0, 0, 0, 0])[STRIPES]]
    write_dataset(masks=masks)
    fw.refine_directory("images", labels="masks", output="out")
    assert_array_equal(read_png("out/0.png"), masks[0])
    for index, ids in ((2, [0, 1, 1, 1]), (3, [0, 5, 5, 5])):
        Image.fromarray(np.uint8(ids)[STRIPES]).save(f"masks/{index}.png")
        Path("images/0.png").copy(f"images/{index}.png")
        report = fw.refine_directory("images", labels="masks", output="out")
        assert not read_png("out/0.png").any()
    assert [item.image.name for item in report.written] == ["3.png"]


def test_colors_have_the_same_ids_in_every_file():
    colors = np.uint8([[0, 0, 0], [0, 0, 200], [9, 0, 0], [255, 255, 255]])
    indices = [STRIPES, np.array([0, 2, 2, 2])[STRIPES], np.array([0, 0, 3, 3])[STRIPES]]
    write_dataset(masks=[colors[item] for item in indices])
    fw.refine_directory("images", labels="masks", output="out")
    for index, expected in enumerate(indices):
        assert_array_equal(read_png(f"out/{index}.png"), expected)
        assert_array_equal(read_png(f"out/{index}.png", "RGB"), colors[expected])


def test_palette_index_255_is_unknown_with_one_class():
    palette = np.random.default_rng(0).integers(256, size=(256, 3))
    write_dataset(masks=[create_palette_image(np.array([1, 1, 255, 255])[STRIPES], palette)])
    assert fw.refine_file("images/0.png", labels="masks/0.png", output="out.png").ignore == 255
    assert (read_png("out.png") == 1).all()


@pytest.mark.parametrize("stride", [1, 2])
def test_unknown_pixels_outside_the_mask_stay_unknown(stride):
    labels = np.uint8([255, 0, 255, 7])[STRIPES]
    write_dataset(masks=[labels[::stride, ::stride]], regions=[STRIPES > 0])
    fw.refine_file("images/0.png", labels="masks/0.png", mask="regions/0.png", output="out.png")
    assert_array_equal(read_png("out.png") == 255, STRIPES == 0)


@pytest.mark.parametrize("resampling", ["BILINEAR", "BICUBIC", "LANCZOS"])
@pytest.mark.parametrize("factor", [0.5, 2, 7])
def test_interpolated_mask_is_rejected_as_labels_and_thresholded_as_mask(
    run_rejected, resampling, factor
):
    disk = np.hypot(*np.indices((40, 40)) - 20) < 11
    size = (int(40 * factor),) * 2
    mask = Image.fromarray(np.uint8(255 * disk)).resize(size, Image.Resampling[resampling])
    write_dataset(masks=[mask], images=[mask])
    assert "--probabilities" in run_rejected("refine images/0.png --labels masks/0.png -o out.png")
    np.save("logits.npy", np.ones(size))
    report = fw.refine_file("images/0.png", logits="logits.npy", mask="masks/0.png", output="a.npy")
    assert report.areas[1][0] == np.count_nonzero(np.asarray(mask) > 127)


@pytest.mark.parametrize("ids", [[0, 64, 128, 191, 255], range(0, 150, 3)])
def test_noisy_labels_are_not_taken_as_interpolated(ids):
    labels = np.random.default_rng(0).choice(np.uint8(ids), STRIPES.shape)
    write_dataset(masks=[labels])
    fw.refine_file("images/0.png", labels="masks/0.png", output="out.png", parameters=UNARY_ONLY)
    assert_array_equal(read_png("out.png"), labels)


@pytest.mark.parametrize(
    ("dtype", "maxima", "scale"),
    [("u1", [255, 1], 255), ("u1", [200, 40], 255), ("u1", [1, 1], 1), ("u2", [60000, 9], 65535)],
)
def test_probability_scale_is_decided_for_the_whole_directory(dtype, maxima, scale):
    maps = [np.array([0, 0, 1, maximum], dtype)[STRIPES] for maximum in maxima]
    write_dataset(maps=maps)
    fw.refine_directory(
        "images", probabilities="maps", output="out", marginals="q", parameters=UNARY_ONLY
    )
    for index, values in enumerate(maps):
        assert_allclose(np.load(f"q/{index}.npy")[..., 1], values / scale, atol=1e-4)


@pytest.mark.parametrize(("dtype", "scale"), [("u1", 100), ("u2", 10000), ("i4", 255), ("f4", 100)])
def test_ambiguous_probability_scale_needs_the_option(run, run_rejected, dtype, scale):
    values = (np.array([0, 0.2, 0.6, 1]) * scale).astype(dtype)[STRIPES]
    np.save("map.npy", values)
    UNARY_ONLY.save("none.json")
    line = (
        "refine map.npy --probabilities map.npy -o out.npy --marginals q.npy --parameters none.json"
    )
    assert "--probability-scale" in run_rejected(line)
    run(f"{line} --probability-scale {scale}")
    assert_allclose(np.load("q.npy")[..., 1], values / scale, atol=1e-4)


def test_sample_directory_numbers_classes_from_all_truths():
    truths = [np.uint8(255 * (STRIPES == 1) * (index == 9)) for index in range(60)]
    write_dataset(truths=truths, maps=[np.uint8(80 * STRIPES)] * 60)
    samples = fw.SampleDirectory("images", "truths", probabilities="maps")
    assert samples.class_ids == (0, 255)
    assert [sample.name for sample in samples[-2:]] == ["8.png", "9.png"]
    assert_array_equal(samples[-1].truth, STRIPES == 1)


def test_sample_directory_rejects_truths_with_permuted_palettes():
    palette = np.array([[0, 0, 0], [200, 0, 0]])
    truths = [create_palette_image(STRIPES > 1, colors) for colors in (palette, palette[::-1])]
    write_dataset(truths=truths)
    with pytest.raises(fw.FieldwiseError, match="one palette"):
        fw.SampleDirectory("images", "truths", probabilities="images")
