"""The accuracy that ``fit`` gains, and its cost."""

import itertools
import time

import numpy as np

import fieldwise as fw
from benchmarks.dense.datasets import load_camvid, load_grabcut, load_split
from benchmarks.tables import benchmark, print_header, print_row

SPLIT_SETS = {
    "Clothing": "clothing",
    "Membranes": "membranes",
    "Tumors": "tumours",
    "Land cover": "landcover",
}
# Every second photo of these is for training, and the others are for testing.
PHOTO_SETS = {"CamVid": load_camvid, "GrabCut": load_grabcut}
# Spatial sigma, color sigma and weight of pydensecrf's bilateral term.
GRID = list(itertools.product((30, 80), (3, 5, 13), (1, 3, 5, 10)))


@benchmark
def measure_accuracy(data, rounds):
    """Mean IoU / boundary IoU of each set's test split, after ``fit`` with ``rounds`` seeds."""
    sets = {
        title: [list(load_split(data, name, split)) for split in ("tune", "test")]
        for title, name in SPLIT_SETS.items()
    }
    for title, load in PHOTO_SETS.items():
        samples = list(load(data))
        sets[title] = [samples[::2], samples[1::2]]
    print_header(
        "Set", "Training images", "No CRF", "Default", "`fit`", "Gain", "Range of the gain"
    )
    all_gains = []
    for title, (training, test) in sets.items():
        fits = (fw.fit(training, seed=seed, progress=False) for seed in range(rounds))
        reports = [fw.evaluate(test, fitted.parameters) for fitted in fits]
        # Axes: seed, metric, model.
        scores = np.array(
            [[[*r.mean_iou.values()], [*r.mean_boundary_iou.values()]] for r in reports]
        )
        gains = scores[..., 2] - scores[..., 1]
        all_gains.append(gains.mean(axis=0))
        print_row(
            title,
            len(training),
            *("{:.1f} / {:.1f}".format(*model) for model in scores.mean(axis=0).T),
            "{:+.1f} / {:+.1f}".format(*all_gains[-1]),
            f"{gains[:, 0].min():+.1f} to {gains[:, 0].max():+.1f}",
        )
    print_row("Mean", "", "", "", "", "{:+.1f} / {:+.1f}".format(*np.mean(all_gains, axis=0)), "")


def run_pydensecrf(sample, sigma_space, sigma_color, weight):
    """Return pydensecrf's labels for a sample whose logits have their labels last."""
    from pydensecrf.densecrf import DenseCRF2D

    height, width, n_labels = sample.logits.shape
    crf = DenseCRF2D(width, height, n_labels)
    crf.setUnaryEnergy(np.ascontiguousarray(-sample.logits.reshape(-1, n_labels).T))
    crf.addPairwiseGaussian(sxy=1, compat=3)
    crf.addPairwiseBilateral(sxy=sigma_space, srgb=sigma_color, rgbim=sample.image, compat=weight)
    return np.argmax(crf.inference(5), axis=0)


@benchmark
def measure_time(data):
    """Seconds on one thread of ``fit``, and of a grid search with pydensecrf2 over 24 settings."""
    print_header("Set", "Training images", "Grid search s", "`fit` s", "Speed-up")
    for title, load in PHOTO_SETS.items():
        training = list(load(data))[::2]
        fw.fit(training[:2], max_iter=1, progress=False)
        start = time.perf_counter()
        # Each setting runs on one image, and the time is scaled to all of them.
        for settings, sample in zip(GRID, itertools.cycle(training), strict=False):
            run_pydensecrf(sample, *settings)
        search_seconds = (time.perf_counter() - start) * len(training)
        start = time.perf_counter()
        fw.fit(training, threads=1, progress=False)
        seconds = time.perf_counter() - start
        cells = f"{search_seconds:.0f}", f"{seconds:.1f}", f"{search_seconds / seconds:.1f}×"
        print_row(title, len(training), *cells)
