"""Small synthetic images with known labels and displaced, blurred scores."""

import numpy as np
from scipy import ndimage

COLORS = np.array([[40, 60, 50], [200, 80, 70], [80, 120, 220]])


def make_ball(shape, center, radius):
    offsets = np.moveaxis(np.indices(shape), 0, -1) - center
    return (offsets**2).sum(-1) <= radius**2


def make_scene(seed=0, shift=3):
    """Return a uint8 RGB image of a disc and a rectangle, its labels, and its logits."""
    truth = make_ball((48, 64), (19, 19), 12).astype(np.uint8)
    truth[26:43, 38:60] = 2
    image = COLORS[truth] + np.random.default_rng(seed).normal(0, 4, (48, 64, 3))
    logits = ndimage.gaussian_filter(3 * np.eye(3, dtype=np.float32)[truth], 5, axes=(0, 1))
    return image.clip(0, 255).astype(np.uint8), truth, np.roll(logits, shift, axis=0)


def compute_iou(predicted, truth):
    return np.sum(predicted & truth) / np.sum(predicted | truth)
