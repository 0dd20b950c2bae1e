"""Refine land cover in a multi-band GeoTIFF

A generated scene has parcels of four classes in six 16-bit bands of very different ranges, and a
corner without data. The logits are a raster at an eighth of the resolution. `refine_file` reads the
rasters by windows, refines them in tiles that share one set of estimates, and writes a GeoTIFF with
the scene's coordinates and nodata area. The same call handles rasters larger than memory.
The script needs the `formats` extra.
"""

import tempfile
from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import from_origin
from scipy import ndimage
from scipy.spatial import KDTree

import fieldwise as fw
from fieldwise.plot import plot_refinement

SIZE, STRIDE = 512, 8


def write_raster(path, bands, pixel_size, nodata=None):
    count, height, width = bands.shape
    transform = from_origin(500_000, 5_100_000, pixel_size, pixel_size)
    with rasterio.open(
        path, "w", "GTiff", width, height, count, "EPSG:32633", transform, bands.dtype, nodata
    ) as raster:
        raster.write(bands)


rng = np.random.default_rng(0)
pixels = np.moveaxis(np.indices((SIZE, SIZE)), 0, -1)
parcels = KDTree(rng.uniform(0, SIZE, (150, 2))).query(pixels, p=1)[1]
truth = rng.integers(0, 4, 150)[parcels]
spectra = rng.uniform(1, 2, (4, 6))[truth] + rng.normal(0, 0.05, (150, 6))[parcels]
bands = (spectra + rng.normal(0, 0.08, spectra.shape)) * [400, 500, 450, 9000, 3000, 60]
is_valid = pixels.sum(axis=-1) > 140
bands = (bands * is_valid[..., None]).astype(np.uint16)

fractions = np.eye(4)[truth].reshape(SIZE // STRIDE, STRIDE, -1, STRIDE, 4).mean(axis=(1, 3))
logits = ndimage.gaussian_filter(4 * fractions + rng.normal(0, 1.5, fractions.shape), (1, 1, 0))

with tempfile.TemporaryDirectory() as directory:
    scene, scores, output = (Path(directory, f"{name}.tif") for name in ("scene", "logits", "out"))
    write_raster(scene, np.moveaxis(bands, -1, 0), 10, nodata=0)
    write_raster(scores, np.moveaxis(logits, -1, 0).astype(np.float32), 10 * STRIDE)
    fw.refine_file(scene, logits=scores, output=output, tile=256)
    with rasterio.open(output) as raster:
        print(f"Wrote {raster.shape} labels in {raster.crs}, with nodata={raster.nodata}")
        after = raster.read(1, masked=True).astype(int).filled(-1)

upsampled = ndimage.zoom(logits, (STRIDE, STRIDE, 1), order=1, mode="nearest", grid_mode=True)
before = np.where(is_valid, upsampled.argmax(axis=-1), -1)
for name, labels in [("Before", before), ("After", after)]:
    print(f"{name}: {np.mean((labels == truth)[is_valid]):.1%} of pixels are correct")
plot_refinement(bands[..., :3], before, after, background=None).savefig("multiband_raster.png")
