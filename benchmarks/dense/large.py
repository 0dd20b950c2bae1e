"""Volumes and rasters, refined through the command line with the default parameters."""

import importlib.util
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import nibabel
import numpy as np
import psutil
import rasterio
from rasterio.transform import Affine
from scipy.ndimage import gaussian_filter

import fieldwise as fw
from benchmarks.dense.cases import Case, create_mosaic
from benchmarks.tables import benchmark, print_header, print_row
from fieldwise.io.rasters.base import iterate_blocks

_PERIOD = 2560
_MNI_PATH = "datasets/data/mni_icbm152_{}_tal_nlin_sym_09a_converted.nii.gz"


def run_refine(directory, arguments):
    """Run ``fieldwise refine``. Return its CPU seconds and its peak resident gigabytes."""
    command = [sys.executable, "-m", "fieldwise", "refine", *arguments.split(), "--force"]
    cpu_seconds = peak_bytes = 0
    process = psutil.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            cpu_seconds = sum(process.cpu_times()[:2])
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return cpu_seconds, peak_bytes / 1e9


def write_raster(directory, size, data_size=None):
    """Write four noisy 16-bit bands made of photos, with a corner of nodata, and float32 logits.

    With a ``data_size``, only a square of that size has data. The rest takes no disk space.
    """
    period = min(size, _PERIOD)
    photos = create_mosaic(period, period).astype(np.uint16)
    # Like infrared, the fourth band has the edges of the others but is no linear mix of them.
    fourth = np.abs(2 * photos[..., 1].astype(int) - photos[..., 0]).clip(max=255).astype(np.uint16)
    bands = np.moveaxis(np.dstack([photos, fourth]), -1, 0) * 16
    bands += np.random.default_rng(0).integers(1, 33, bands.shape, np.uint16)
    logits = np.moveaxis(Case("mosaic", photos.shape[:2], 5, "default").logits(), -1, 0)
    georeference = {"crs": "EPSG:32633", "transform": Affine(1, 0, 500_000, 0, -1, 4_000_000)}
    for name, values, nodata in (("image", bands, 0), ("logits", logits, None)):
        profile = {"height": size, "width": size, "count": len(values), "dtype": values.dtype}
        path = Path(directory, f"{name}.tif")
        with rasterio.open(
            path, "w", tiled=True, sparse_ok=True, nodata=nodata, **profile, **georeference
        ) as file:
            for rows, columns in iterate_blocks((data_size or size,) * 2, (period, period)):
                block = values[:, : rows.stop - rows.start, : columns.stop - columns.start].copy()
                if nodata is not None:
                    block[
                        :, np.add.outer(np.r_[rows], np.r_[columns]) < (data_size or size) / 8
                    ] = nodata
                file.write(block, window=((rows.start, rows.stop), (columns.start, columns.stop)))


def report_raster(data_size):
    with tempfile.TemporaryDirectory() as directory:
        write_raster(directory, 20_000, data_size)
        arguments = "image.tif --logits logits.tif -o out.tif --threads 2"
        cpu_seconds, peak = run_refine(directory, arguments)
    print_header("Pixels", "With data", "CPU seconds", "Peak GB")
    print_row("20,000×20,000", f"{data_size:,}×{data_size:,}", f"{cpu_seconds:.0f}", f"{peak:.2f}")


@benchmark
def measure_full_raster():
    """A 20,000×20,000 GeoTIFF with four bands and 5 labels. It needs 12 GB of disk."""
    report_raster(20_000)


@benchmark
def measure_partial_raster():
    """A 20,000×20,000 GeoTIFF with four bands and 5 labels, most of which is nodata."""
    report_raster(4_000)


def write_brain(directory):
    """Write nilearn's MNI152 T1 and two kinds of logits. Return the T1 and the true labels."""
    (package,) = importlib.util.find_spec("nilearn").submodule_search_locations
    t1, *maps = (nibabel.load(Path(package, _MNI_PATH.format(name))) for name in ("t1", "gm", "wm"))
    gray, white = (
        m.get_fdata(dtype=np.float32) / m.get_fdata(dtype=np.float32).max() for m in maps
    )
    tissues = np.stack([(1 - gray - white).clip(0), gray, white], axis=-1)
    noise = np.random.default_rng(0).standard_normal(tissues.shape, np.float32)
    noisy = gaussian_filter(3 * tissues + 12 * noise, 2, axes=(0, 1, 2))
    # An odd stride puts each coarse voxel on the center of the voxels that it covers.
    coarse = np.log(gaussian_filter(tissues, 2, axes=(0, 1, 2))[2::5, 2::5, 2::5] + 0.02)
    nibabel.save(t1, Path(directory, "t1.nii"))
    np.save(Path(directory, "noisy.npy"), noisy)
    np.save(Path(directory, "coarse.npy"), coarse)
    return t1, tissues.argmax(axis=-1)


@benchmark
def measure_brain():
    """The MNI152 T1 (197×233×189) with 3 labels, untiled and tiled. It needs nilearn."""
    if importlib.util.find_spec("nilearn") is None:
        return print("Skipped: install nilearn.")
    print_header("Logits", "Run", "Gray matter Dice", "White matter Dice", "Same labels", "Peak GB")
    with tempfile.TemporaryDirectory() as directory:
        t1, truth = write_brain(directory)
        fw.Parameters([], max_iter=0).save(Path(directory, "none.json"))
        runs = {"No CRF": "--parameters none.json", "Untiled": "", "8 tiles": "--tile 120"}
        for scores in ("noisy", "coarse"):
            results = {}
            for run, options in runs.items():
                arguments = f"t1.nii --logits {scores}.npy --label-axis -1 -o out.nii {options}"
                _, peak = run_refine(directory, f"{arguments} --threads 2")
                output = nibabel.load(Path(directory, "out.nii"), mmap=False)
                assert np.array_equal(output.affine, t1.affine)
                labels = results[run] = np.asarray(output.dataobj)
                pairs = [(labels == label, truth == label) for label in (1, 2)]
                dice = [f"{2 * np.sum(a & b) / (a.sum() + b.sum()):.3f}" for a, b in pairs]
                agreement = (
                    f"{np.mean(labels == results['Untiled']):.3%}" if len(results) > 2 else ""
                )
                print_row(scores.capitalize(), run, *dice, agreement, f"{peak:.2f}")


@benchmark
def measure_seams():
    """The fraction of tiled labels that equal untiled ones, on a 2,000×2,000 raster."""
    print_header("Job", "Tile", "Same labels", "Same next to a seam")
    with tempfile.TemporaryDirectory() as directory:
        write_raster(directory, 2000)
        with rasterio.open(Path(directory, "logits.tif")) as logits:
            np.save(Path(directory, "hard.npy"), logits.read().argmax(axis=0).astype(np.uint8))
        for title, options, tile_size in [
            ("Default", "--logits logits.tif", 500),
            ("Default, hard labels", "--labels hard.npy", 500),
            ("Preset `pydensecrf`", "--logits logits.tif --parameters pydensecrf", 1000),
        ]:
            run_refine(directory, f"image.tif {options} -o untiled.npy --tile 100000")
            run_refine(directory, f"image.tif {options} -o tiled.npy --tile {tile_size}")
            is_same = np.load(Path(directory, "untiled.npy")) == np.load(
                Path(directory, "tiled.npy")
            )
            is_seam, starts = np.zeros_like(is_same), np.arange(tile_size, 2000, tile_size)
            is_seam[[*starts - 1, *starts]] = is_seam[:, [*starts - 1, *starts]] = True
            print_row(title, tile_size, f"{is_same.mean():.4%}", f"{is_same[is_seam].mean():.3%}")
