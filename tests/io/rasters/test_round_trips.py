"""What each format's own library writes must give the same labels as the plain array."""

import contextlib
import itertools
import warnings
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps
from rasterio.enums import ColorInterp
from rasterio.rpc import RPC

import fieldwise as fw
from fieldwise.io.rasters import pillow_format
from fieldwise.io.rasters.registry import open_raster
from fieldwise.io.rasters.views import rotate_upright
from fieldwise.pipeline.image_files import read_image, read_mask, write_image

pytestmark = pytest.mark.usefixtures("run")
SHAPE = (18, 21)
PARAMETERS = fw.Parameters([fw.Appearance(4, 40, 4)], intensity_range=255, max_iter=2)
GEOREFERENCE = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}


def open_dataset(path, mode="r", **profile):
    with warnings.catch_warnings(action="ignore"):
        return rasterio.open(path, mode, **profile)


def write_geotiff(path, values, attributes=(), **options):
    bands = np.moveaxis(np.atleast_3d(values), -1, 0)
    size = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with open_dataset(
        path, "w", driver="GTiff", dtype=bands.dtype, **size, **GEOREFERENCE | options
    ) as raster:
        for name, value in dict(attributes).items():
            setattr(raster, name, value)
        raster.write(bands)


def save_with_tifffile(stem, values, rng):
    options = {
        "compression": rng.choice([None, "zlib", "lzw", "zstd", "packbits"]),
        "tile": (16, 16) if rng.integers(2) else None,
        "byteorder": str(rng.choice(["<", ">"])),
        "bigtiff": bool(rng.integers(2)),
    }
    if values.ndim == 3:
        options["photometric"] = str(rng.choice(["rgb", "minisblack"]))
        options["planarconfig"] = str(rng.choice(["contig", "separate"]))
        if options["planarconfig"] == "separate":
            values = np.moveaxis(values, -1, 0)
    tifffile.imwrite(f"{stem}.tif", values, **options)
    return f"{stem}.tif"


def save_with_rasterio(stem, values, rng):
    write_geotiff(
        f"{stem}.tif",
        values.astype({"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype)),
        compress=str(rng.choice(["none", "deflate", "lzw", "zstd"])),
        interleave=str(rng.choice(["band", "pixel"])),
        **({"tiled": True, "blockxsize": 16, "blockysize": 16} if rng.integers(2) else {}),
    )
    return f"{stem}.tif"


def save_with_nibabel(stem, values, rng):
    values = values.astype({"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype))
    values = values.reshape(
        *SHAPE, *(1,) * rng.integers(values.ndim - 2, values.ndim), *values.shape[2:]
    )
    image_type = (nibabel.Nifti1Image, nibabel.Nifti2Image)[rng.integers(2)]
    header = image_type.header_class(endianness=str(rng.choice(["<", ">"])))
    path = stem + str(rng.choice([".nii", ".nii.gz"]))
    nibabel.save(image_type(values, np.eye(4), header, dtype=values.dtype), path)
    return path


def save_with_zarr(stem, values, rng):
    names, version = list("yxc"[: values.ndim]), int(rng.choice([2, 3]))
    if values.ndim == 3 and rng.integers(2):
        values, names = np.moveaxis(values, -1, 0)[None, :, None], list("tczyx")
    options = (
        {"dimension_names": names} if version == 3 else {"attributes": {"_ARRAY_DIMENSIONS": names}}
    )
    zarr.create_array(
        f"{stem}.zarr", data=values, chunks=(9,) * values.ndim, zarr_format=version, **options
    )
    return f"{stem}.zarr"


def save_with_numpy(stem, values, rng):
    values = values.astype(
        values.dtype.newbyteorder(rng.choice(["<", ">"])), rng.choice(["C", "F"])
    )
    save, suffix = [(np.save, ".npy"), (np.savez, ".npz"), (np.savez_compressed, ".npz")][
        rng.integers(3)
    ]
    save(stem + suffix, values)
    return stem + suffix


def save_with_pillow(stem, values, rng):
    if values.dtype not in (np.uint8, np.uint16, np.bool_) or (
        stem == "scores" and values.ndim == 3
    ):
        return save_with_numpy(stem, values, rng)
    if values.dtype == np.uint16 and values.ndim == 3:
        Path(f"{stem}.png").write_bytes(imagecodecs.png_encode(values))
        return f"{stem}.png"
    suffixes = [".png", ".tif", ".ppm"] + [".bmp"] * (values.dtype != np.uint16)
    Image.fromarray(values).save(path := stem + str(rng.choice(suffixes)))
    return path


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    "save",
    [
        save_with_tifffile,
        save_with_rasterio,
        save_with_nibabel,
        save_with_zarr,
        save_with_numpy,
        save_with_pillow,
    ],
)
def test_files_give_the_labels_of_the_plain_arrays(save, seed):
    rng = np.random.default_rng(seed)
    image_dtype = rng.choice(["u1", "u2", "u1", "u2", "i2", "i4", "f4", "f8"])
    image = rng.integers(250, size=(*SHAPE, 3)[: rng.integers(2, 4)]).astype(image_dtype)
    mask = (rng.random(SHAPE) < 0.9).astype(rng.choice(["b1", "u1"]))
    ids, kind = np.arange(3), ("logits", "labels", "probabilities")[seed % 3]
    if kind == "logits":
        stored = scores = rng.normal(size=(*SHAPE, 3)).astype(rng.choice(["f2", "f4", "f8"]))
    elif kind == "labels":
        ids = [
            np.array([False, True]),
            np.uint8([0, 9, 20]),
            np.uint16([3, 900, 26001]),
            np.int16([-5, 0, 7]),
        ][seed // 3 % 4]
        scores = rng.integers(len(ids), size=SHAPE)
        stored = ids[scores]
    else:
        weights, dtype = rng.dirichlet([0.3] * 3, SHAPE), rng.choice(["u1", "u2"])
        stored = np.rint((weights if seed % 2 else weights[..., 0]) * np.iinfo(dtype).max).astype(
            dtype
        )
        scores = stored / np.float32(np.iinfo(dtype).max)
    paths = {kind: save("scores", stored, rng), "mask": save("mask", mask, rng)}
    fw.refine_file(save("image", image, rng), **paths, output="out.npy", parameters=PARAMETERS)
    expected = fw.refine(image, **{kind: scores}, mask=mask != 0, parameters=PARAMETERS)
    assert_array_equal(np.load("out.npy"), ids[expected.labels])


@pytest.mark.parametrize("compression", ["jpeg2000", "lerc", "webp", "png", "lzma"])
def test_tiff_codecs_of_imagecodecs_are_decoded(compression):
    image = np.random.default_rng(0).integers(256, size=(*SHAPE, 3), dtype=np.uint8)
    tifffile.imwrite("image.tif", image, compression=compression)
    assert_array_equal(read_image(Path("image.tif")).values, image)


@pytest.mark.parametrize("bit_depth", [2, 4, 12])
@pytest.mark.parametrize("suffix", [".tif", ".pgm", ".geo.tif"])
def test_samples_of_any_bit_depth_keep_ids_and_scale(suffix, bit_depth):
    maximum = 2**bit_depth - 1
    values = (
        np.random.default_rng(0).choice([0, 1, maximum], SHAPE).astype(np.min_scalar_type(maximum))
    )
    path = Path(f"values{suffix}")
    if suffix == ".pgm":
        header = f"P5\n# comment\n{SHAPE[1]} {SHAPE[0]} {maximum}\n".encode()
        path.write_bytes(header + values.astype(values.dtype.newbyteorder(">")).tobytes())
    elif suffix == ".tif":
        tifffile.imwrite(path, values, bitspersample=bit_depth)
    else:
        write_geotiff(path, values, nbits=bit_depth)
    assert_array_equal(open_raster(path, "labels").read(), values)
    unary_only = fw.Parameters([], max_iter=0)
    fw.refine_file(
        path, probabilities=path, output="a.npy", marginals="q.npz", parameters=unary_only
    )
    reader = open_raster(Path("q.npz"), "probabilities")
    assert_allclose(reader.read().take(1, reader.label_axis), values / maximum, atol=1e-4)


def test_sixteen_bit_color_keeps_all_bits():
    values = np.random.default_rng(0).integers(2**16, size=(*SHAPE, 3), dtype=np.uint16)
    Path("image.ppm").write_bytes(b"P6 21 18 65535\n" + values.astype(">u2").tobytes())
    assert_array_equal(read_image(Path("image.ppm")).values, values)
    Path("ids.png").write_bytes(imagecodecs.png_encode(np.dstack([values[..., 0]] * 3)))
    assert_array_equal(open_raster(Path("ids.png"), "labels").read(), values[..., 0])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_orientation_matches_pillow_in_any_window(suffix, orientation):
    stored = np.random.default_rng(0).integers(256, size=(*SHAPE, 3), dtype=np.uint8)
    image = Image.fromarray(stored)
    image.getexif()[274] = orientation
    image.save(path := Path(f"image{suffix}"), exif=image.getexif())
    assert_array_equal(open_raster(path, "image").read(), stored)
    expected, window = np.asarray(ImageOps.exif_transpose(image)), np.s_[2:7, 3:11]
    assert_array_equal(rotate_upright(open_raster(path, "image")).read(window), expected[window])


@pytest.mark.parametrize("library", ["pillow", "tifffile", "rasterio"])
def test_palette_image_is_read_as_colors_and_palette_labels_as_indices(library):
    rng = np.random.default_rng(0)
    indices, palette = (rng.integers(256, size=size, dtype=np.uint8) for size in (SHAPE, (256, 3)))
    path = Path("a.png" if library == "pillow" else "a.tif")
    if library == "pillow":
        image = Image.fromarray(indices)
        image.putpalette(palette.tobytes())
        image.save(path)
    else:
        colormap = palette.T * np.uint16(257)
        tags = [(42113, "s", 0, "999", True)] if library == "rasterio" else []
        tifffile.imwrite(path, indices, colormap=colormap, tile=(16, 16), extratags=tags)
    assert_array_equal(read_image(path).values, palette[indices])
    assert_array_equal(open_raster(path, "labels").read(), indices)
    assert_array_equal(read_mask(path), indices != 0)


def test_jpeg_mask_is_thresholded_and_lossy_labels_are_rejected():
    disk = np.hypot(*np.indices((32, 32)) - 16) < 9
    for suffix in (".jpg", ".webp"):
        Image.fromarray(np.uint8(255 * disk)).save(path := Path(f"mask{suffix}"))
        assert_array_equal(read_mask(path), disk)
        with pytest.raises(fw.FieldwiseError, match="lossy"):
            open_raster(path, "labels")


def test_large_image_is_read_without_changing_pillow_limit(monkeypatch):
    Image.new("RGB", (40, 30)).save("image.jpg")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert open_raster(Path("image.jpg"), "image").shape == (30, 40, 3)
    with pytest.raises(Image.DecompressionBombError):
        Image.open("image.jpg")
    monkeypatch.setattr(pillow_format, "MAX_PIXELS", 1000)
    with pytest.raises(fw.TooLargeError, match="limit is 1,000"):
        open_raster(Path("image.jpg"), "image")


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_tiff_stack_has_its_axes_and_relative_spacing(kind):
    values = np.random.default_rng(0).integers(256, size=(5, 2, *SHAPE), dtype=np.uint8)
    if kind == "imagej":
        metadata = {"axes": "ZCYX", "spacing": 2.0, "unit": "um"}
        tifffile.imwrite(
            "a.tif", values, imagej=True, truncate=True, resolution=(2, 2), metadata=metadata
        )
    else:
        sizes = {"PhysicalSizeZ": 2.0, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.5}
        tifffile.imwrite("a.tif", values, ome=True, metadata={"axes": "ZCYX"} | sizes)
    reader = open_raster(Path("a.tif"), "image")
    assert_array_equal(reader.read(np.s_[1:4, :, 2:]), values[1:4, :, 2:])
    assert (reader.label_axis, reader.spacing) == (1, pytest.approx((4, 1, 1)))


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_image_has_its_axes_and_relative_spacing(version):
    values = np.random.default_rng(0).random((1, 2, 5, *SHAPE))
    scale = [{"type": "scale", "scale": [1, 1, 2, 0.5, 0.5]}]
    datasets = [{"path": name, "coordinateTransformations": scale} for name in "01"]
    attributes = {
        "multiscales": [{"axes": [{"name": key} for key in "tczyx"], "datasets": datasets}]
    }
    attributes = attributes if version == 2 else {"ome": attributes}
    group = zarr.create_group("a.ome.zarr", zarr_format=version, attributes=attributes)
    group["0"], group["1"] = values, values[..., ::2, ::2]
    for path in ("a.ome.zarr", "a.ome.zarr/0"):
        reader = open_raster(Path(path), "image")
        assert_array_equal(reader.read(), values[0])
        assert (reader.label_axis, reader.spacing) == (0, (4, 1, 1))


def test_nifti_spacing_follows_sform_and_rgb_has_channels():
    values = np.random.default_rng(0).integers(256, size=(*SHAPE, 2, 3), dtype=np.uint8)
    volume = nibabel.Nifti1Image(values.view([(name, "u1") for name in "RGB"])[..., 0], None)
    volume.header.set_sform(np.diag([1, 1, 10, 1]), "aligned")
    nibabel.save(volume, "a.nii.gz")
    reader = open_raster(Path("a.nii.gz"), "image")
    assert_array_equal(reader.read(), values)
    assert reader.spacing == (1, 1, 10)


def test_scaled_nifti_labels_are_rounded():
    labels = np.array([0, 1, 3, 7.0])[np.indices((4, 5, 6))[0]]
    nibabel.save(nibabel.Nifti1Image(labels, np.eye(4), dtype=np.int16), "a.nii.gz")
    fw.refine_file("a.nii.gz", labels="a.nii.gz", output="b.npy", parameters=fw.Parameters([]))
    assert_array_equal(np.load("b.npy"), labels)


def test_statistics_sidecar_changes_nothing():
    for values in (np.ones((3, *SHAPE), "f4"), np.ones((*SHAPE, 3), "u1")):
        tifffile.imwrite(
            "a.tif", values, photometric="rgb" if values.dtype == "u1" else "minisblack"
        )
        with open_dataset("a.tif") as raster:
            raster.stats()
        assert Path("a.tif.aux.xml").exists()
        assert_array_equal(open_raster(Path("a.tif"), "logits").read(), values)


@pytest.mark.parametrize("marker", ["value", "mask band", "alpha of 2", "alpha of 4", "alpha of 5"])
def test_gdal_nodata_markers_give_the_mask(marker):
    n_bands = int(marker[-1]) - 1 if "alpha" in marker else 3
    values = np.random.default_rng(0).integers(1, 256, (*SHAPE, n_bands), np.uint8)
    valid = np.indices(SHAPE)[1] > 3
    if marker == "value":
        stored = np.where(valid[..., None], values, np.finfo("f4").min)
        write_geotiff("a.tif", stored, nodata=-3.402823e38)
    elif marker == "mask band":
        write_geotiff("a.tif", values)
        with open_dataset("a.tif", "r+") as raster:
            raster.write_mask(valid)
    else:
        roles = [ColorInterp.gray, *[ColorInterp.undefined] * (n_bands - 1), ColorInterp.alpha]
        write_geotiff("a.tif", np.dstack([values, np.uint8(255 * valid)]), {"colorinterp": roles})
    image = read_image(Path("a.tif"))
    assert_array_equal(image.nodata_mask, ~valid)
    assert_array_equal(np.atleast_3d(image.values)[valid], values[valid])


def test_fourth_band_that_gdal_tags_as_alpha_can_hold_data():
    rng = np.random.default_rng(0)
    infrared = rng.integers(256, size=(*SHAPE, 4), dtype=np.uint8)
    one_hot = 255 * np.eye(4, dtype=np.uint8)[rng.integers(4, size=SHAPE)]
    for role, values in (("image", infrared), ("probabilities", one_hot)):
        write_geotiff("a.tif", values)
        actual, valid = open_raster(Path("a.tif"), role).read_with_mask()
        assert_array_equal(np.moveaxis(actual, 0, -1), values)
        assert valid is None


def test_band_scale_applies_without_georeference():
    values = np.random.default_rng(0).integers(-999, 999, (*SHAPE, 3), np.int16)
    write_geotiff("a.tif", values, {"scales": [0.01] * 3}, crs=None, transform=None)
    actual = open_raster(Path("a.tif"), "logits").read()
    assert_allclose(np.moveaxis(actual, 0, -1), values / 100, rtol=1e-6)


def test_ignore_none_makes_nodata_value_a_class():
    labels = np.uint8(np.indices(SHAPE)[1] // 7)
    write_geotiff("a.tif", labels, nodata=0)
    np.save("image.npy", labels)
    report = fw.refine_file("image.npy", labels="a.tif", ignore=None, output="out.npy")
    assert list(report.areas) == [0, 1, 2]
    assert_array_equal(np.load("out.npy"), labels)


@pytest.mark.parametrize("source", ["rotated pole", "rpcs", "A.TFW", "A.tifw", "A.wld"])
def test_output_keeps_any_georeference(source):
    values = np.zeros(SHAPE, np.uint8)
    if source == "rotated pole":
        write_geotiff(
            "A.TIF", values, crs="+proj=ob_tran +o_proj=longlat +o_lat_p=39 +lon_0=18 +datum=WGS84"
        )
    elif source == "rpcs":
        names = ("height", "lat", "long", "line", "samp")
        numbers = {f"{name}_{end}": 1 for name in names for end in ("off", "scale")}
        parts = itertools.product(("line", "samp"), ("num", "den"))
        coefficients = {f"{axis}_{part}_coeff": [1.0] * 20 for axis, part in parts}
        write_geotiff(
            "A.TIF", values, crs=None, transform=None, rpcs=RPC(**numbers, **coefficients)
        )
    else:
        tifffile.imwrite("A.TIF", values)
        Path(source).write_text("10\n0\n0\n-10\n500005\n3999995\n")
    np.save("logits.npy", np.zeros((*SHAPE, 2)))
    fw.refine_file("A.TIF", logits="logits.npy", output="out.tif")
    with open_dataset("A.TIF") as expected, open_dataset("out.tif") as actual:
        assert (actual.crs, actual.transform) == (expected.crs, expected.transform)
        assert bool(actual.rpcs) == (source == "rpcs")
        assert actual.crs or actual.rpcs or actual.transform.c == 500000
    assert not list(Path().glob(".partial*"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_world_file_that_gdal_ignores_is_rejected(encoding):
    tifffile.imwrite("a.tif", np.zeros(SHAPE))
    Path("a.tfw").write_text("10\n0\n0\n-10\n500005\n3999995\n", encoding)
    with pytest.raises(fw.FieldwiseError, match="byte-order mark"):
        open_raster(Path("a.tif"), "image")


def test_vertical_datum_is_ignored_and_sixteen_bit_palette_is_kept():
    ids = np.uint16(np.indices(SHAPE)[1] // 7 * 300)
    write_geotiff("image.tif", ids, crs="EPSG:32633+5773")
    write_geotiff("labels.tif", ids)
    with open_dataset("labels.tif", "r+") as raster:
        raster.write_colormap(1, {300: (255, 0, 9, 255)})
    fw.refine_file("image.tif", labels="labels.tif", output="out.tif")
    with open_dataset("out.tif") as raster:
        assert_array_equal(raster.read(1), ids)
        assert raster.colormap(1)[300][:3] == (255, 0, 9)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".geo.tif", ".nii.gz", ".zarr", ".npy", ".npz"])
@pytest.mark.parametrize(
    ("dtype", "channels"), [("b1", ()), ("u1", (3,)), ("u1", (2,)), ("u2", (4,))]
)
def test_written_image_is_read_back(suffix, dtype, channels):
    values = np.random.default_rng(0).integers(2 if dtype == "b1" else 256, size=SHAPE + channels)
    write_geotiff("source.tif", np.zeros(SHAPE))
    source = read_image(Path("source.tif")) if suffix == ".geo.tif" else None
    write_image(path := Path(f"out{suffix}"), values.astype(dtype), source)
    assert_array_equal(read_image(path).values, values)


def test_volume_that_tifffile_stores_as_color_planes_is_a_volume():
    labels = np.random.default_rng(0).integers(3, size=(3, *SHAPE), dtype=np.uint8)
    tifffile.imwrite("a.tif", labels, photometric="rgb", planarconfig="separate")
    report = fw.refine_file("a.tif", labels="a.tif", mask="a.tif", output="out.npy")
    assert report.shape == labels.shape
    assert_array_equal(np.load("out.npy"), labels)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"a{suffix}", {}) for suffix in (".png", ".jpg", ".bmp", ".npz", ".nii", ".nii.gz")),
        ("a.geo.tif", {"compress": "deflate"}),
        ("a.tif", {}),
        ("a.tif", {"compression": "zlib"}),
        ("a.tif", {"compression": "zlib", "metadata": None}),
        ("a.tif", {"imagej": True}),
        ("a.tif", {"imagej": True, "truncate": True}),
        ("a.tif", {"ome": True, "compression": "zlib"}),
    ],
)
def test_truncated_file_is_rejected_or_read_completely(name, options):
    values = np.random.default_rng(0).integers(256, size=(5, 8, 20), dtype=np.uint8)
    if name == "a.geo.tif":
        write_geotiff(name, values[0], **options)
    elif name == "a.tif":
        tifffile.imwrite(name, values, **options)
    else:
        write_image(Path(name), values[0])
    path = Path(name)
    content, expected = path.read_bytes(), open_raster(path, "image").read()
    for size in range(0, len(content), len(content) // 25):
        path.write_bytes(content[:size])
        with contextlib.suppress(fw.FieldwiseError):
            assert_array_equal(open_raster(path, "image").read(), expected, f"at {size} bytes")
