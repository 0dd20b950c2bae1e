"""Writes that fail part of the way, as on a full disk."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import rasterio

resource = pytest.importorskip("resource")
OFFSET_COUNT = 12


@contextmanager
def limit_file_size(n_bytes):
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


def read_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("image", "outputs"),
    [
        *(
            ("image.npy", f"-o out{suffix}")
            for suffix in (".png", ".npy", ".npz", ".tif", ".nii", ".nii.gz", ".zarr")
        ),
        ("image.tif", "-o out.tif"),
        ("image.tif", "-o out.png --marginals out.tif"),
    ],
)
def test_failed_write_keeps_old_outputs_and_exits_nonzero(run, image, outputs):
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(12, 14), dtype=np.uint8)
    np.save("image.npy", pixels)
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(1, 0, 5, 0, -1, 9)}
    with rasterio.open(
        "image.tif", "w", "GTiff", 14, 12, 1, dtype="uint8", nodata=0, **georeference
    ) as raster:
        raster.write(pixels, 1)
    np.save("logits.npy", logits := rng.normal(size=(12, 14, 2)))
    line = f"refine {image} --logits logits.npy {outputs} --force"
    run(line)
    size = max(len(data) for path, data in read_tree().items() if data and "out" in str(path))
    np.save("logits.npy", -logits)
    run(line)
    np.save("logits.npy", logits)
    expected = read_tree()
    for limit in {*range(0, size, max(size // OFFSET_COUNT, 1)), size - 2, size - 1}:
        with limit_file_size(limit):
            result = run(line, succeeds=False)
        assert "cannot write out" in result.stderr
        assert read_tree() == expected
