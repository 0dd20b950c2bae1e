"""Inputs of the dense benchmarks: photos at their own resolution, and synthetic logits."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from skimage import data

import fieldwise as fw

# Smoothness (sigma, weight), then appearance (sigma in space, sigma in color, weight).
SETTINGS = {
    "README": ((3, 3), (80, 13, 10)),
    "DeepLab": ((1, 3), (67, 3, 4)),
    "IRN": ((3, 3), (50, 5, 10)),
    "default": ((2, 2), (30, 5, 3)),
    "MRI": ((3, 3), (10, 10, 5)),
}
PHOTOS = {
    "astronaut": data.astronaut,
    "rocket": data.rocket,
    "coffee": data.coffee,
    "motorcycle": lambda: data.stereo_motorcycle()[0],
    "chelsea": data.chelsea,
    "cells": data.immunohistochemistry,
    "galaxies": data.hubble_deep_field,
    "retina": data.retina,
}


def build_parameters(settings):
    smoothness, appearance = SETTINGS[settings]
    return fw.Parameters([fw.Smoothness(*smoothness), fw.Appearance(*appearance)])


@dataclass(frozen=True)
class Case:
    source: str
    shape: tuple
    n_labels: int
    settings: str

    def __str__(self):
        size = "×".join(map(str, self.shape[::-1]))
        return f"{self.source} {size}, {self.n_labels} labels, {self.settings}"

    def image(self):
        if self.source == "volume":
            return create_volume(self.shape)
        if self.source == "mosaic":
            return create_mosaic(*self.shape)
        return PHOTOS[self.source]()[: self.shape[0], : self.shape[1]].copy()

    def logits(self):
        """Return blobs with soft edges, as from a network with a stride of 8 and some noise."""
        rng = np.random.default_rng(self.n_labels)
        coarse = rng.standard_normal((*(-(-n // 8) for n in self.shape), self.n_labels), np.float32)
        blobs = ndimage.gaussian_filter(coarse, 4, axes=range(len(self.shape)))
        logits = 3 * blobs / blobs.std() + coarse / 2
        for axis, size in enumerate(self.shape):
            logits = logits.take(np.arange(size) // 8, axis)
        return ndimage.uniform_filter(logits, 8, axes=range(len(self.shape)))


def create_mosaic(height, width):
    """Tile photos to this size. An enlarged photo would have too few lattice vertices."""
    tiles = itertools.cycle([load()[:300, :448] for load in list(PHOTOS.values())[:7]])
    rows = [np.hstack([next(tiles) for _ in range(0, width, 448)]) for _ in range(0, height, 300)]
    return np.vstack(rows)[:height, :width].copy()


def create_volume(shape):
    """Return a noisy volume of four interleaved tissue classes."""
    rng = np.random.default_rng(0)
    field = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), 4)
    tissues = np.digitize(field / field.std(), [-1, 0, 1]).astype(np.float32) * 60 + 30
    return ndimage.gaussian_filter(tissues, 1) + 5 * rng.standard_normal(shape, np.float32)


# The kernels were tuned on these.
STANDARD = [
    Case("astronaut", (375, 500), 21, "README"),
    Case("astronaut", (375, 500), 2, "README"),
    Case("astronaut", (375, 500), 21, "DeepLab"),
    Case("mosaic", (896, 1152), 21, "README"),
    Case("mosaic", (1024, 2048), 19, "README"),
    Case("astronaut", (512, 512), 150, "README"),
    Case("volume", (100, 150, 120), 4, "MRI"),
]
FURTHER = [
    Case("chelsea", (224, 224), 8, "README"),
    Case("rocket", (427, 640), 81, "IRN"),
    Case("coffee", (400, 600), 11, "default"),
    Case("cells", (512, 512), 3, "default"),
    Case("motorcycle", (500, 740), 27, "DeepLab"),
    Case("galaxies", (872, 1000), 2, "IRN"),
    Case("retina", (1400, 1400), 5, "default"),
    Case("mosaic", (1080, 1920), 40, "DeepLab"),
]
