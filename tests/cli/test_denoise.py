import imagecodecs
import numpy as np
import pytest
import rasterio
import tifffile
from click.testing import CliRunner
from PIL import Image

from fieldwise.cli import main

CLEAN = np.kron([[60, 120], [200, 90]], np.ones((16, 20))).astype(np.uint8)
NOISY = np.rint(CLEAN + np.random.default_rng(0).normal(0, 10, CLEAN.shape)).astype(np.uint8)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_denoise(options="", **images):
    for name, pixels in images.items():
        Image.fromarray(pixels).save(f"{name}.png")
    return CliRunner().invoke(main, f"denoise image.png -o out.png {options}")


def read_output():
    with Image.open("out.png") as image:
        return np.asarray(image)


@pytest.mark.parametrize("unit", [np.uint8(1), np.uint16(257)])
def test_denoise_removes_most_noise_at_any_bit_depth(unit):
    result = run_denoise("--plot plot.png", image=NOISY * unit)
    assert "Wrote plot.png" in result.stdout
    assert read_output().dtype == unit.dtype
    assert np.std(read_output() / unit - CLEAN) < 4


def test_denoise_restores_color_and_keeps_alpha():
    run_denoise(image=np.dstack([NOISY, NOISY[::-1], CLEAN, NOISY]))
    assert np.std(read_output()[..., 1] - CLEAN[::-1].astype(int)) < 6
    np.testing.assert_array_equal(read_output()[..., 3], NOISY)


@pytest.mark.parametrize("hole_is_white", [True, False])
def test_denoise_fills_a_hole_marked_in_either_color(hole_is_white):
    hole = np.zeros(CLEAN.shape, bool)
    hole[4:10, 5:30] = True
    mask = np.uint8(255) * (hole == hole_is_white)
    result = run_denoise("--mask mask.png", image=CLEAN * ~hole, mask=mask)
    assert "filled in 150 pixels" in result.stdout
    assert np.abs(read_output() - CLEAN.astype(int)).max() <= 1


def test_denoise_rejects_an_ambiguous_mask(tmp_path):
    hole = np.random.default_rng(0).random(CLEAN.shape) < 0.8
    result = run_denoise("--mask mask.png", image=CLEAN * ~hole, mask=hole)
    assert "--fill white" in result.stderr
    assert not (tmp_path / "out.png").exists()
    run_denoise("--mask mask.png --fill white")
    assert np.median(np.abs(read_output() - CLEAN.astype(int))) <= 1


@pytest.mark.parametrize(
    ("options", "mask", "message"),
    [
        ("--mask mask.png", CLEAN[1:], "has shape (31, 40)"),
        ("--mask mask.png --fill black", 0 * CLEAN, "every pixel"),
        ("--fill white", CLEAN, "needs --mask"),
    ],
)
def test_denoise_rejects_an_invalid_mask(options, mask, message):
    result = run_denoise(options, image=NOISY, mask=mask)
    assert result.exit_code != 0
    assert message in result.stderr


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (9, 9)])
def test_denoise_keeps_a_constant_image(shape):
    assert "proved optimal" in run_denoise(image=np.full(shape, 7, np.uint8)).stdout
    assert (read_output() == 7).all()


@pytest.mark.parametrize("nodata", [np.nan, -3.4e38])
def test_denoise_ignores_the_values_in_a_hole(run, run_rejected, nodata):
    hole = np.zeros(CLEAN.shape, bool)
    hole[:6, :25] = True
    np.save("hole.npy", hole)
    for name, value in {"plain": 60, "nodata": nodata}.items():
        np.save(f"{name}.npy", np.where(hole, value, NOISY).astype(np.float32))
        run(f"denoise {name}.npy --mask hole.npy -o {name}-out.npy")
    np.testing.assert_array_equal(np.load("nodata-out.npy"), np.load("plain-out.npy"))
    assert np.std(np.load("nodata-out.npy") - CLEAN) < 4
    np.save("nodata.npy", np.full(CLEAN.shape, np.nan))
    assert "pixel (0, 25)" in run_rejected("denoise nodata.npy --mask hole.npy -o out.npy")


@pytest.mark.parametrize(
    ("n_bands", "planes"), [(3, "contig"), (4, "contig"), (3, "separate"), (5, "contig")]
)
def test_denoise_keeps_the_bit_depth_and_bands_of_a_tiff(run, n_bands, planes):
    bands = np.dstack([NOISY * np.uint16(200 + band) for band in range(n_bands)])
    stored = bands if planes == "contig" else bands.transpose(2, 0, 1)
    colors = "rgb" if n_bands == 3 else "minisblack"
    tifffile.imwrite("image.tif", stored, photometric=colors, planarconfig=planes)
    run("denoise image.tif -o out.tif --plot plot.png --max-iter 5")
    restored = tifffile.imread("out.tif")
    assert (restored.dtype, restored.shape) == (bands.dtype, bands.shape)
    assert np.std(restored / (200 + np.arange(n_bands)) - CLEAN[..., None]) < 4


def test_denoise_keeps_the_low_bits_of_a_16_bit_png(run, tmp_path):
    (tmp_path / "image.png").write_bytes(
        imagecodecs.png_encode(np.dstack([NOISY] * 3).astype("u2"))
    )
    run("denoise image.png -o out.tif --max-iter 5")
    assert np.std(tifffile.imread("out.tif") - CLEAN[..., None].astype(float)) < 4


def test_denoise_fills_nodata_and_keeps_the_georeference(run):
    heights = NOISY.astype(np.int16)
    heights[4:8, 5:10] = -9999
    profile = {"width": 40, "height": 32, "count": 1, "dtype": "int16", "nodata": -9999}
    with rasterio.open("dem.tif", "w", transform=rasterio.Affine.scale(2, -2), **profile) as file:
        file.write(heights, 1)
    assert "filled in 20 pixels" in run("denoise dem.tif -o out.tif").stdout
    assert np.std(tifffile.imread("out.tif") - CLEAN) < 4
    with rasterio.open("out.tif") as file:
        assert file.transform == rasterio.Affine.scale(2, -2)
