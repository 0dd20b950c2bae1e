"""Each file is written, and file result read back, by the format's own library."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio.transform import Affine
from scipy import ndimage
from skimage import data

import fieldwise as fw

PHOTO = data.coffee()[::6, ::7].copy()
PHOTO_16_BIT = PHOTO.astype(np.uint16) * 13 + 1
BANDS = np.dstack([PHOTO_16_BIT, PHOTO_16_BIT[::-1, :, 0]])
NOISE = np.random.default_rng(0).normal(size=(*PHOTO.shape[:2], 5)).astype(np.float32)
LOGITS = 10 * ndimage.gaussian_filter(NOISE, (3, 3, 0)) + NOISE / 2
PLANES = np.moveaxis(LOGITS, -1, 0)
VOLUME, *SCORES = np.random.default_rng(1).normal(size=(4, 9, 30, 20)).astype(np.float32)
VOLUME_LOGITS = np.stack(SCORES, axis=-1)
NARROW_PARAMETERS = fw.Parameters(
    [fw.Smoothness(1, 2), fw.Appearance(3, 13, 3)], intensity_range=255
)
GEOREFERENCE = {"crs": "EPSG:32633", "transform": Affine(10, 0, 500_000, 0, -10, 4_000_000)}
AFFINE = np.array([[0, -1, 0, 90], [2.5, 0, 0, -20], [0, 0, 1, 7], [0, 0, 0, 1]])


@pytest.fixture(params=["", "--tile 16"], ids=["untiled", "tiled"])
def refine(request, run):
    NARROW_PARAMETERS.save("near.json")
    return lambda line: run(f"refine {line} --parameters near.json {request.param}")


def refine_arrays(image, **arguments):
    return fw.refine(image, parameters=NARROW_PARAMETERS, **arguments)


def assert_labels_agree(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    assert np.mean(np.asarray(actual) == expected) >= 0.999


def write_raster(path, bands, **profile):
    count, height, width = bands.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=bands.dtype, **GEOREFERENCE | profile
    ) as raster:
        raster.write(bands)


@pytest.mark.parametrize(
    ("image", "stored", "options"),
    [
        (PHOTO_16_BIT, PHOTO_16_BIT, {"photometric": "rgb", "compression": "lzw"}),
        (PHOTO_16_BIT[..., 0], PHOTO_16_BIT[..., 0], {"byteorder": ">"}),
        (BANDS, np.moveaxis(BANDS, -1, 0), {"photometric": "minisblack", "metadata": None}),
        (PHOTO_16_BIT, np.moveaxis(PHOTO_16_BIT, -1, 0), {"photometric": "rgb", "tile": (16, 16)}),
        (PHOTO, PHOTO, {}),
    ],
)
def test_tiff_depths_and_layouts_match_arrays(refine, image, stored, options):
    planes = {"planarconfig": "separate"} if "tile" in options else {}
    tifffile.imwrite("a.tif", stored, **options, **planes)
    tifffile.imwrite("z.TIFF", PLANES)
    refine("a.tif --logits z.TIFF -o out.tif --marginals q.tif")
    result = refine_arrays(image, logits=PLANES)
    assert_labels_agree(tifffile.imread("out.tif"), result.labels)
    assert_allclose(tifffile.imread("q.tif"), result.marginals, atol=0.02)


def test_tiff_of_appended_pages_is_a_volume(refine):
    for page in VOLUME:
        tifffile.imwrite("v.tif", page, append=True)
    np.save("z.npy", VOLUME_LOGITS[None])
    refine("v.tif --logits z.npy -o out.tif --marginals q.tif")
    result = refine_arrays(VOLUME, logits=VOLUME_LOGITS)
    assert_labels_agree(tifffile.imread("out.tif"), result.labels)
    assert_allclose(tifffile.imread("q.tif"), result.marginals, atol=0.02)


def test_label_axis_option_makes_tiff_pages_channels(refine):
    tifffile.imwrite("a.tif", np.moveaxis(BANDS, -1, 0), photometric="minisblack")
    np.save("z.npy", PLANES[:4])
    refine("a.tif --logits z.npy --label-axis 0 -o out.npy")
    assert_labels_agree(np.load("out.npy"), refine_arrays(BANDS, logits=PLANES[:4]).labels)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_nifti_gives_spacing_and_keeps_header(refine, suffix):
    volume = nibabel.Nifti1Image(VOLUME, AFFINE, dtype=np.int16)
    volume.header["descrip"] = b"subject 7"
    volume.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"note"))
    nibabel.save(volume, f"t1{suffix}")
    nibabel.save(nibabel.Nifti1Image(VOLUME_LOGITS[:, :, :, None], AFFINE), f"z{suffix}")
    refine(f"t1{suffix} --logits z{suffix} -o out{suffix} --marginals q{suffix}")
    stored = nibabel.load(f"t1{suffix}").get_fdata()
    result = refine_arrays(stored, logits=VOLUME_LOGITS, spacing=(2.5, 1, 1))
    labels, marginals = nibabel.load(f"out{suffix}"), nibabel.load(f"q{suffix}")
    assert_labels_agree(labels.get_fdata(), result.labels)
    assert_allclose(marginals.get_fdata(), result.marginals, atol=0.02)
    assert labels.get_data_dtype() == np.uint8
    for file in (labels, marginals):
        assert_array_equal(file.affine, AFFINE)
        assert file.header["descrip"] == b"subject 7"
        assert file.header.extensions[0].get_content() == b"note"


@pytest.mark.parametrize(("dtype", "nodata"), [("u2", 0), ("f4", np.nan), ("f4", -3.4e38)])
def test_geotiff_keeps_georeference_and_nodata(refine, dtype, nodata):
    bands, valid = np.moveaxis(BANDS, -1, 0).astype(dtype), np.ones(PHOTO.shape[:2], bool)
    valid[:40, :35] = False
    bands[:, ~valid] = nodata
    write_raster("a.tif", bands, nodata=nodata)
    write_raster("z.tif", PLANES)
    refine("a.tif --logits z.tif -o out.tif --marginals q.tif")
    result = refine_arrays(BANDS, logits=PLANES, mask=valid)
    with rasterio.open("out.tif") as labels, rasterio.open("q.tif") as marginals:
        for file in (labels, marginals):
            assert (file.crs, file.transform) == (GEOREFERENCE["crs"], GEOREFERENCE["transform"])
        assert_array_equal(labels.read_masks(1) > 0, valid)
        assert_labels_agree(labels.read(1), np.where(valid, result.labels, 255))
        assert_array_equal(marginals.dataset_mask() > 0, valid)
        assert_allclose(marginals.read(), np.where(valid, result.marginals, np.nan), atol=0.02)


def test_coarse_scores_do_not_spread_nodata(refine):
    coarse = PLANES[:, :32, :32].copy()
    coarse[:, :8] = np.nan
    write_raster("a.tif", np.moveaxis(PHOTO_16_BIT[:64, :64], -1, 0))
    write_raster(
        "z.tif", coarse, nodata=np.nan, transform=Affine(20, 0, 500_000, 0, -20, 4_000_000)
    )
    refine("a.tif --logits z.tif -o out.npy")
    valid = np.indices((64, 64))[0] >= 16
    result = refine_arrays(
        PHOTO_16_BIT[:64, :64], logits=np.nan_to_num(coarse), label_axis=0, mask=valid
    )
    assert_labels_agree(np.load("out.npy"), np.where(valid, result.labels, 255))


@pytest.mark.parametrize("options", ["", "--ignore 0"])
def test_label_raster_keeps_ids_and_palette(refine, options):
    codes, rough = np.uint8([10, 20, 50, 80, 95]), LOGITS.argmax(-1)
    rough[20:23] = -1
    write_raster("a.tif", np.moveaxis(PHOTO, -1, 0))
    write_raster("map.tif", np.where(rough < 0, 0, codes[rough])[None], nodata=0)
    with rasterio.open("map.tif", "r+") as raster:
        raster.write_colormap(1, {50: (250, 0, 9)})
    refine(f"a.tif --labels map.tif -o out.tif {options}")
    known = np.logical_or(rough >= 0, bool(options))
    result = refine_arrays(PHOTO, labels=rough, n_labels=5, ignore=-1, mask=known)
    with rasterio.open("out.tif") as labels:
        assert_labels_agree(labels.read(1), np.where(known, codes[result.labels], 0))
        assert (labels.nodata, labels.colormap(1)[50][:3]) == (0, (250, 0, 9))


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_arrays_and_groups_are_read(refine, version):
    zarr.save_array("a.zarr", PHOTO, zarr_format=version)
    zarr.save_group("z.zarr", logits=LOGITS, other=NOISE, zarr_format=version)
    for force in ("", "--force"):
        refine(f"a.zarr --logits z.zarr -o out.zarr --marginals q.npz {force}")
    result = refine_arrays(PHOTO, logits=LOGITS)
    assert_labels_agree(zarr.load("out.zarr"), result.labels)
    with np.load("q.npz") as stored:
        assert_allclose(stored["marginals"], result.marginals, atol=0.02)


def test_gray_levels_and_sparse_ids_are_consistent_across_tiles(refine):
    Image.fromarray(PHOTO).save("a.png")
    gray_levels = np.where(np.indices(PHOTO.shape[:2])[1] < 40, 1, PHOTO[..., 0]).astype(np.uint8)
    Image.fromarray(gray_levels).save("p.png")
    refine("a.png --probabilities p.png -o out.npy")
    assert_labels_agree(
        np.load("out.npy"), refine_arrays(PHOTO, probabilities=gray_levels / 255).labels
    )
    ids, rough = np.uint16([3, 1000, 26001]), np.indices(PHOTO.shape[:2])[1] // 30
    Image.fromarray(ids[rough]).save("rough.png")
    refine("a.png --labels rough.png -o out.png")
    with Image.open("out.png") as image:
        assert_labels_agree(image, ids[refine_arrays(PHOTO, labels=rough).labels])


def test_evaluate_reads_volumes(run):
    truth = VOLUME_LOGITS.argmax(-1).astype(np.uint8)
    for directory, values in (("images", VOLUME), ("truths", truth), ("scores", VOLUME_LOGITS)):
        Path(directory).mkdir()
        nibabel.save(nibabel.Nifti1Image(values, AFFINE), f"{directory}/a.nii.gz")
    Path("images/a.json").touch()
    sample = fw.Sample(VOLUME, truth, logits=VOLUME_LOGITS, spacing=(2.5, 1, 1))
    assert str(fw.evaluate([sample])) in run("evaluate images truths --logits scores").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.tif --logits z.pt -o o.tif", "numpy.save"),
        ("a.tif --logits pickled.zarr -o o.tif", "never loaded"),
        ("a.tif --logits shifted.tif -o o.tif", "different places"),
        ("t1.nii --logits flipped.nii.gz -o o.nii", "different places"),
        ("t1.nii --logits z.nii.gz -o o.png", "only 2-D"),
        ("t1.nii --logits cut-z.nii.gz -o o.nii", "cannot decode cut-z.nii.gz"),
        ("t1.nii --logits cut-z.nii.gz -o o.nii --tile 8", "cannot decode cut-z.nii.gz"),
        ("cut-t1.nii --logits z.nii.gz -o o.nii", "cannot decode cut-t1.nii"),
        ("cut-a.tif --logits z.tif -o o.tif", "cannot decode cut-a.tif"),
        ("a.tif --logits cut-z.tif -o o.tif", "cannot decode cut-z.tif"),
        ("a.tif --logits nan.npy -o o.tif --tile 16", "pixel (50, 60)"),
        ("a.tif --logits z.tif -o o.tif --tile 16 --plot p.png", "Omit --plot"),
    ],
)
def test_invalid_input_gives_one_line_and_changes_no_file(run_rejected, line, message):
    write_raster("a.tif", np.moveaxis(PHOTO_16_BIT, -1, 0))
    write_raster("shifted.tif", PLANES, transform=Affine(10, 0, 500_010, 0, -10, 4_000_000))
    tifffile.imwrite("z.tif", PLANES)
    with_nan = LOGITS.copy()
    with_nan[50, 60] = np.nan
    np.save("nan.npy", with_nan)
    nibabel.save(nibabel.Nifti1Image(VOLUME, AFFINE), "t1.nii")
    scores = nibabel.Nifti1Image(VOLUME_LOGITS, AFFINE)
    nibabel.save(scores, "z.nii.gz")
    nibabel.save(scores.slicer[::-1], "flipped.nii.gz")
    for name in ("a.tif", "z.tif", "t1.nii", "z.nii.gz"):
        Path(f"cut-{name}").write_bytes(Path(name).read_bytes()[:9999])
    Path("z.pt").touch()
    zarr.save_array("pickled.zarr", LOGITS, zarr_format=2)
    header = Path("pickled.zarr/.zarray")
    header.write_text(json.dumps(json.loads(header.read_text()) | {"filters": [{"id": "pickle"}]}))
    assert message in run_rejected(f"refine {line}")
