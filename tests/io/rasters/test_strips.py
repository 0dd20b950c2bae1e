import numpy as np
import pytest
import rasterio
import tifffile
import zarr
from numpy.testing import assert_array_equal

from fieldwise.core.errors import FieldwiseError
from fieldwise.io.rasters import strips
from fieldwise.io.rasters.registry import open_raster

BANDS = np.random.default_rng(0).integers(2, size=(3, 11, 4100)).astype(np.uint16) * 900
PIXELS = np.moveaxis(BANDS, 0, -1)


def write_geotiff(path, **options):
    profile = {"dtype": "uint16", "nodata": 0, "transform": rasterio.Affine.scale(2)}
    with rasterio.open(path, "w", "GTiff", 4100, 11, 3, **profile, **options) as raster:
        raster.write(BANDS)


def write_tiff(path, values, **options):
    tifffile.imwrite(path, values, compression="zlib", rowsperstrip=2, **options)


WRITERS = {
    "geo.tif": lambda path: write_geotiff(path, compress="deflate", blockysize=2),
    "gray.tif": lambda path: write_tiff(path, BANDS[0]),
    "rgb.tif": lambda path: write_tiff(path, PIXELS, photometric="rgb"),
    "planes.tif": lambda path: write_tiff(path, BANDS, photometric="rgb", planarconfig="separate"),
    "pages.tif": lambda path: write_tiff(path, BANDS, photometric="minisblack"),
    "last.zarr": lambda path: zarr.create_array(path, data=PIXELS, chunks=(2, 4100, 1)),
    "whole.zarr": lambda path: zarr.create_array(path, data=BANDS, chunks=BANDS.shape),
}


@pytest.mark.parametrize("name", WRITERS)
def test_copy_of_wide_strips_reads_the_same_windows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(strips, "MAX_SLAB_VALUES", 4100 * 3 * 4)
    WRITERS[name](path := tmp_path / name)
    reader = open_raster(path, "image")
    windows = [(), tuple(slice(size // 3, size - size // 4) for size in reader.shape)]
    expected = [reader.read_with_mask(window) for window in windows]
    copy = reader.decompress_to(tmp_path / "copy")
    path.rename(tmp_path / "moved")
    for window, (values, valid) in zip(windows, expected, strict=True):
        assert_array_equal(copy.read(window), values, strict=True)
        assert_array_equal(copy.read_with_mask(window)[1], valid)
    assert (copy.label_axis, copy.nodata) == (reader.label_axis, reader.nodata)


def test_tiled_geotiff_is_not_copied(tmp_path):
    write_geotiff(path := tmp_path / "image.tif", tiled=True)
    open_raster(path, "image").decompress_to(tmp_path / "copy")
    assert list(tmp_path.iterdir()) == [path]


def test_truncated_strips_are_rejected(tmp_path):
    write_geotiff(path := tmp_path / "image.tif")
    reader = open_raster(path, "image")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(FieldwiseError, match="truncated"):
        reader.decompress_to(tmp_path / "copy")
    assert list(tmp_path.iterdir()) == [path]
