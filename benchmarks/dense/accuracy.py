"""The accuracy and the cost of the default model, on the test splits of six labeled sets."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage, special

import fieldwise as fw
from benchmarks.baselines.edge_aware_filters import refine_with_guided_filter, refine_with_pamr
from benchmarks.dense import datasets
from benchmarks.dense.datasets import VOID, load_split, resize_planes
from benchmarks.measure import measure_best_times
from benchmarks.tables import benchmark, print_header, print_row

SETS = ("clothing", "membranes", "tumours", "landcover")


class Row(NamedTuple):
    """One row of the table. Each sample is (image, logits with labels last, truth)."""

    scores: str
    name: str
    samples: list
    is_hard: bool = False
    boundary_width: int = 3


def generate_rows(data):
    """Yield each kind of scores on the sets to which it applies."""
    tests = {name: list(load_split(data, name, "test")) for name in SETS}
    rng = np.random.default_rng(0)

    def create_row(scores, name, create_logits, **options):
        samples = [(sample.image, create_logits(sample), sample.truth) for sample in tests[name]]
        return Row(scores, name, samples, **options)

    def create_photo_row(scores, name, samples):
        test_half = list(samples)[1::2]
        return Row(scores, name, [(item.image, item.logits, item.truth) for item in test_half])

    def upsample(sample, resampling=Image.Resampling.BILINEAR):
        return resize_planes(sample.logits, sample.truth.shape, resampling)

    def add_noise(sample):
        logits = upsample(sample)
        return logits + 1.5 * rng.standard_normal(logits.shape, np.float32)

    yield from (create_row("Coarse", name, upsample) for name in SETS)
    yield create_photo_row("Coarse", "CamVid", datasets.load_camvid(data))
    for name in SETS:
        yield create_row("Nearest", name, partial(upsample, resampling=Image.Resampling.NEAREST))
    yield create_photo_row("Noisy", "GrabCut", datasets.load_grabcut(data))
    yield create_row("Noisy", "membranes", add_noise)
    yield from (create_row("Hard", name, upsample, is_hard=True) for name in SETS)
    yield from (create_row("Sharp", name, partial(_blur_truth, sigma=0.7)) for name in SETS)
    yield create_row("Stride-1 CNN", "membranes", _train_cnn(load_split(data, "membranes", "tune")))
    yield create_row("Blurred truth", "membranes", partial(_blur_truth, sigma=2))
    yield create_row("Hard truth", "membranes", partial(_blur_truth, sigma=0), is_hard=True)


def _enlarge_sample(sample):
    truth = sample.truth.repeat(3, 0).repeat(3, 1)
    channels = np.moveaxis(np.atleast_3d(sample.image), -1, 0)
    image = resize_planes(channels, truth.shape, Image.Resampling.BICUBIC)
    return image, resize_planes(sample.logits, truth.shape), truth


def _blur_truth(sample, sigma):
    """Return 6 times the one-hot truth, in which void pixels take the nearest label, blurred."""
    nearest = ndimage.distance_transform_edt(
        sample.truth == VOID, return_distances=False, return_indices=True
    )
    one_hot = np.eye(len(sample.logits), dtype=np.float32)[sample.truth[*nearest]]
    return ndimage.gaussian_filter(6 * one_hot, sigma, axes=(0, 1))


def _train_cnn(samples):
    """Train a small dilated network on gray ``samples``, and return its prediction function."""
    import torch
    from torch import nn

    def convert_image(image):
        return torch.tensor(image, dtype=torch.float32)[None] / 64 - 2

    torch.manual_seed(0)
    samples, rng = list(samples), np.random.default_rng(0)
    images = torch.stack([convert_image(sample.image) for sample in samples])
    truths = torch.tensor(np.stack([sample.truth for sample in samples])).long()
    network = nn.Sequential()
    for n_inputs, dilation in ((1, 1), (12, 2), (12, 4), (12, 1)):
        network += nn.Sequential(nn.Conv2d(n_inputs, 12, 3, 1, dilation, dilation), nn.ReLU())
    network.append(nn.Conv2d(12, 2, 1))
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    for top, left in rng.integers(0, images.shape[-1] - 48, (400, 2)):
        crop = np.s_[..., top : top + 48, left : left + 48]
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[crop]), truths[crop]).backward()
        optimizer.step()
    return lambda sample: network(convert_image(sample.image)).movedim(0, -1).numpy(force=True)


def _refine(image, logits, is_hard, is_fixed):
    parameters = fw.Parameters.default(hard_labels=is_hard) if is_fixed else None
    scores = {"labels": logits.argmax(-1)} if is_hard else {"logits": logits}
    return fw.refine(
        image, **scores, n_labels=logits.shape[-1], parameters=parameters, threads=1
    ).labels


def _filter(refine_with_filter, image, logits, is_hard):
    if is_hard:
        return refine_with_filter(image, np.eye(logits.shape[-1], dtype="f4")[logits.argmax(-1)])
    return refine_with_filter(image, special.softmax(logits, axis=-1))


METHODS = {
    "No CRF": lambda image, logits, is_hard: logits.argmax(-1),
    "Fixed": partial(_refine, is_fixed=True),
    "PAMR": partial(_filter, refine_with_pamr),
    "Guided filter": partial(_filter, refine_with_guided_filter),
    "Default": partial(_refine, is_fixed=False),
}


def score_method(method, row):
    """Return the mean IoU and the boundary IoU of ``method`` on ``row``."""
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        predictions = list(pool.map(lambda sample: method(*sample[:2], row.is_hard), row.samples))
    truths, n_labels = [truth for *_, truth in row.samples], row.samples[0][1].shape[-1]
    return (
        datasets.compute_mean_iou(predictions, truths, n_labels),
        datasets.compute_boundary_iou(predictions, truths, n_labels, row.boundary_width),
    )


def print_table(rows, names=tuple(METHODS)):
    """Print the scores of the methods ``names`` on ``rows``, and the mean of any coarse rows."""

    def print_scores(titles, scores):
        print_row(*titles, *(f"{iou:.1f} / {boundary_iou:.1f}" for iou, boundary_iou in scores))

    print_header("Scores", "Set", *names)
    coarse_scores = []
    for row in rows:
        scores = [score_method(METHODS[name], row) for name in names]
        print_scores((row.scores, row.name), scores)
        if row.scores == "Coarse":
            coarse_scores.append(scores)
    if coarse_scores:
        print_scores(("Coarse", "**mean**"), np.mean(coarse_scores, axis=0))


@benchmark
def compare_refiners(data):
    """Mean IoU / boundary IoU of the default model, of fixed parameters and of two filters."""
    print_table(generate_rows(data))


@benchmark
def compare_enlarged(data):
    """Mean IoU / boundary IoU with the coarse logits, on images that are 3 times larger."""
    rows = (
        Row("3× size", name, list(map(_enlarge_sample, load_split(data, name, "test"))), False, 9)
        for name in SETS[:3]
    )
    print_table(rows, ("No CRF", "Fixed", "Default"))


@benchmark
def time_default(data, rounds):
    """Milliseconds per image on one thread, with estimated and with fixed parameters."""
    clothing = list(load_split(data, "clothing", "test"))[:4]
    photo_sets = {
        "clothing": [
            (item.image, resize_planes(item.logits, item.truth.shape)) for item in clothing
        ],
        "CamVid": [(item.image, item.logits) for item in list(datasets.load_camvid(data))[1::14]],
        "GrabCut": [(item.image, item.logits) for item in list(datasets.load_grabcut(data))[1::7]],
    }
    image, logits = photo_sets["CamVid"][0]
    for count in (1, 2, 3):
        tiles = np.tile(image, (count, count, 1)), np.tile(logits, (count, count, 1))
        photo_sets[f"One CamVid frame, tiled {count}×{count}"] = [tiles]

    def refine_all(samples, parameters):
        for image, scores in samples:
            fw.refine(image, **scores, parameters=parameters, threads=1).marginals.item(0)

    print_header("Images", "Input", "Fixed", "Default", "Ratio")
    for name, photos in photo_sets.items():
        for kind in ("logits", "labels")[: 1 if "tiled" in name else 2]:
            is_hard = kind == "labels"
            samples = [(image, {kind: z.argmax(-1) if is_hard else z}) for image, z in photos]
            functions = [
                partial(refine_all, samples, parameters)
                for parameters in (fw.Parameters.default(hard_labels=is_hard), None)
            ]
            times, _ = measure_best_times(functions, rounds + 1)
            milliseconds = [f"{1000 * seconds / len(samples):.0f}" for seconds in times]
            print_row(name, kind, *milliseconds, f"{times[1] / times[0]:.2f}")
