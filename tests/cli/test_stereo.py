import re

import numpy as np
import pytest
import rasterio
from click.testing import CliRunner
from PIL import Image

from fieldwise.cli import main
from fieldwise.cli.demo import run_stereo_demo


@pytest.fixture(autouse=True)
def truth(tmp_path, monkeypatch):
    """Write a pair that shows a square in front of a wall, with a darker right view."""
    monkeypatch.chdir(tmp_path)
    wall, square = np.random.default_rng(0).integers(0, 256, (2, 48, 82, 3), np.uint8)
    left, right, disparity = wall[:, :80].copy(), wall[:, 2:].copy(), np.full((48, 80), 2)
    left[12:36, 30:60] = right[12:36, 23:53] = square[12:36, :30]
    disparity[12:36, 30:60] = 7
    Image.fromarray(left).save("left.png")
    Image.fromarray((0.8 * right).astype(np.uint8)).save("right.png")
    return disparity


def run_stereo(arguments):
    return CliRunner().invoke(main, ["stereo", *arguments.split()])


def test_stereo_writes_disparities_and_plot(truth):
    result = run_stereo("left.png right.png --max-disparity 9 -o out.png --plot plot.png")
    assert "lower bound" in result.stdout
    with Image.open("out.png") as disparities, Image.open("plot.png") as plot:
        assert np.mean(np.asarray(disparities) == truth) > 0.97
        assert plot.width > plot.height


def test_stereo_ignores_bit_depth_and_alpha(truth):
    with Image.open("left.png") as left, Image.open("right.png") as right:
        left.convert("RGBA").save("alpha.png")
        np.save("deep.npy", np.asarray(right) / 255)
    assert run_stereo("alpha.png deep.npy --max-disparity 9 -o out.npy").exit_code == 0
    assert np.mean(np.load("out.npy") == truth) > 0.97


def test_stereo_outputs_keep_the_georeference(truth):
    transform = rasterio.Affine(2, 0, 500, 0, -2, 900)
    profile = {"width": 80, "height": 48, "count": 3, "dtype": "uint8", "crs": "EPSG:32633"}
    with (
        Image.open("left.png") as left,
        rasterio.open("left.tif", "w", transform=transform, **profile) as file,
    ):
        file.write(np.moveaxis(np.asarray(left), 2, 0))
    options = "--min-disparity -3 --max-disparity 9 --subpixel -o out.tif --occlusions mask.tif"
    assert run_stereo(f"left.tif right.png {options}").exit_code == 0
    with rasterio.open("out.tif") as disparities, rasterio.open("mask.tif") as occlusions:
        assert disparities.transform == occlusions.transform == transform
        assert disparities.dtypes == ("float32",)
        assert np.mean(np.abs(disparities.read(1) - truth) < 0.5) > 0.97
        assert np.mean(occlusions.read(1)[14:34, 25:30] == 255) > 0.7
        assert np.mean(occlusions.read(1) == 255) < 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("left.png small.png --max-disparity 9 -o out.png", "80x48 but small.png is 9x9"),
        ("left.png right.png --max-disparity 80 -o out.png", "less than the width"),
        ("left.png right.png --max-disparity 9 -o out.jpg", "cannot write disparities"),
        ("left.png right.png --max-disparity 9 -o out.png --subpixel", "cannot write sub-pixel"),
        ("left.png right.png --max-disparity 9 -o left.png --force", "is an input"),
        ("left.png right.png --max-disparity 9 -o small.png", "--force"),
        ("left.png right.png --max-disparity 9 -o out.png --smoothness nan", "--smoothness"),
        ("right.png left.png --max-disparity 9 -o out.png", "--min-disparity -9"),
    ],
)
def test_stereo_error_is_one_line_and_writes_nothing(tmp_path, arguments, message):
    Image.new("L", (9, 9)).save("small.png")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run_stereo(arguments)
    assert result.exit_code != 0
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_stereo_demo_is_close_to_the_ground_truth(tmp_path):
    report = run_stereo_demo(tmp_path / "stereo.png")
    assert float(re.search(r"([\d.]+)% are off", report)[1]) < 10
    assert (tmp_path / "stereo.png").stat().st_size > 10_000
