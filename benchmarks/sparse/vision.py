"""Accuracy of ``match_stereo`` against OpenCV's SGBM, and quality and cost of ``denoise``."""

from functools import partial

import numpy as np
import skimage.data
from PIL import Image

import fieldwise as fw
from benchmarks.measure import measure_best_times, measure_peak_megabytes
from benchmarks.tables import benchmark, print_header, print_row


def load_pairs(data):
    """Yield the name, both views, the true disparities (NaN if unknown) and the largest label."""
    left, right, truth = skimage.data.stereo_motorcycle()
    yield "Motorcycle", left, right, np.where(np.isfinite(truth), truth, np.nan), 63
    for name, scale, max_disparity in (("venus", 8, 31), ("teddy", 4, 63), ("tsukuba", 16, 15)):
        left, right, truth = (
            np.asarray(Image.open(data / "middlebury" / f"{name}-{part}.png").convert(mode))
            for part, mode in (("imL", "RGB"), ("imR", "RGB"), ("truedispL", "L"))
        )
        yield name.title(), left, right, np.where(truth > 0, truth / scale, np.nan), max_disparity


def run_sgbm(left, right, max_disparity, block_size):
    """Return disparities, NaN where there is none, with the penalties of OpenCV's manual."""
    import cv2

    area = 3 * block_size**2
    matcher = cv2.StereoSGBM.create(
        0, max_disparity + 1, block_size, 8 * area, 32 * area, mode=cv2.STEREO_SGBM_MODE_HH
    )
    disparities = matcher.compute(left, right) / 16
    return np.where(disparities >= 0, disparities, np.nan)


@benchmark
def evaluate_stereo(data):
    """Measure bad pixels (missing, or off by more than 1) and the mean error of the others."""
    print_header("Pair", "Method", "Bad pixels", "Error on inliers, pixels")
    for name, left, right, truth, max_disparity in load_pairs(data):
        result = fw.match_stereo(left, right, max_disparity)
        methods = {
            f"SGBM, {size}×{size} blocks": run_sgbm(left, right, max_disparity, size)
            for size in (3, 5)
        }
        methods["TRW-S labels alone"] = result.solution.labels
        methods["`integer_disparities`"] = result.integer_disparities
        methods["`disparities`"] = result.disparities
        for method, disparities in methods.items():
            errors = np.abs(disparities - truth)[~np.isnan(truth)]
            is_inlier = errors <= 1
            print_row(
                name, method, f"{1 - is_inlier.mean():.1%}", f"{errors[is_inlier].mean():.3f}"
            )


def add_noise(image, sigma):
    noise = np.random.default_rng(0).standard_normal(image.shape, np.float32)
    return np.rint(image + sigma * noise).clip(0, 255).astype(np.uint8)


def compute_psnr(image, clean):
    return 10 * np.log10(255**2 / np.mean((image - clean.astype(np.float32)) ** 2))


@benchmark
def time_denoising(rounds):
    """Time ``denoise`` on one thread, and compare its PSNR with that of the input."""
    print_header("Image", "Noise", "Input PSNR, dB", "Output PSNR, dB", "Seconds")
    for name, sigma in (("camera", 10), ("camera", 25), ("moon", 25), ("astronaut", 20)):
        clean = getattr(skimage.data, name)()
        noisy = add_noise(clean, sigma)
        (seconds,), (result,) = measure_best_times([partial(fw.denoise, noisy, threads=1)], rounds)
        psnrs = (f"{compute_psnr(image, clean):.2f}" for image in (noisy, result))
        print_row(f"{name}, {'×'.join(map(str, clean.shape))}", sigma, *psnrs, f"{seconds:.2f}")


@benchmark
def measure_denoising_memory():
    """Measure the memory that ``denoise`` adds for a 12-megapixel color photo, on all cores."""
    photo = Image.fromarray(skimage.data.coffee()).resize((4000, 3000), Image.Resampling.BICUBIC)
    noisy = add_noise(np.asarray(photo), 10)
    megabytes = measure_peak_megabytes(fw.denoise, (noisy[:64, :64],), (noisy,))
    print_header("Image", "Peak memory, GB")
    print_row("4000×3000×3", f"{megabytes / 1000:.1f}")
