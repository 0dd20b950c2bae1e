"""Grid energies with integer costs."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

import fieldwise as fw
from fieldwise.sparse.model.grid import list_directions

BLOCK_SIZE = 12


@dataclass(frozen=True)
class GridCase:
    """The arguments of a ``GridModel``."""

    unary: np.ndarray
    pairwise: fw.Potts | fw.TruncatedLinear | fw.TruncatedQuadratic
    weights: tuple
    connectivity: int = 1

    def build_model(self):
        return fw.GridModel(self.unary, self.pairwise, self.weights, connectivity=self.connectivity)

    def __str__(self):
        *shape, n_labels = self.unary.shape
        return f"{'×'.join(map(str, reversed(shape)))}, {n_labels} labels"


def create_blocks(shape, n_labels, pairwise, connectivity=1, seed=0):
    """Return noisy costs of a piecewise-constant labeling, with random edge weights."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(0, n_labels, [length // BLOCK_SIZE + 1 for length in shape])
    truth = truth[np.ix_(*(np.arange(length) // BLOCK_SIZE for length in shape))]
    unary = rng.integers(0, 100, (*shape, n_labels), dtype=np.int32)
    unary += np.int32(25) * (truth[..., None] != np.arange(n_labels))
    steps = list_directions(len(shape), connectivity)
    # The total weight at a node is the same for every kind of grid.
    weights = rng.integers(10, 30, (len(steps), *shape), dtype=np.int32) * 2 // len(steps)
    weights = tuple(array[step.second] for array, step in zip(weights, steps, strict=True))
    return GridCase(unary, pairwise, weights, connectivity)


def create_motorcycle(n_labels=32):
    """Return the stereo energy of scikit-image's motorcycle pair at half its size."""
    from skimage.data import stereo_motorcycle

    left, right = (
        np.asarray(Image.fromarray(view).reduce(2), np.int32) for view in stereo_motorcycle()[:2]
    )
    unary = np.full((*left.shape[:2], n_labels), 60, np.int32)
    for d in range(n_labels):
        unary[:, d:, d] = np.abs(left[:, d:] - right[:, : left.shape[1] - d]).sum(2).clip(max=60)
    weights = (np.where(np.abs(np.diff(left, axis=a)).sum(2) < 24, 20, 10) for a in (0, 1))
    return GridCase(unary, fw.TruncatedLinear(1, 3), tuple(weights))


def _compute_half_pixel_range(image):
    padded = np.pad(image, ((0, 0), (1, 1), (0, 0)), "edge")
    samples = np.stack([image, (image + padded[:, :-2]) // 2, (image + padded[:, 2:]) // 2])
    return samples.min(0), samples.max(0)


def _load_matching_costs(directory, name, n_labels, max_cost, contrast=0, power=1):
    """Return Birchfield-Tomasi costs, and for each direction a mask of the low-contrast edges."""
    left, right = (
        np.asarray(Image.open(directory / f"{name}-im{side}.png").convert("RGB"), np.int32)
        for side in "LR"
    )
    (left_low, left_high), (right_low, right_high) = map(_compute_half_pixel_range, (left, right))
    unary = np.full((*left.shape[:2], n_labels), max_cost, np.int32)
    for d in range(n_labels):
        i, j = np.s_[:, d:], np.s_[:, : left.shape[1] - d]
        cost = np.minimum(
            np.abs(left[i] - np.clip(left[i], right_low[j], right_high[j])),
            np.abs(right[j] - np.clip(right[j], left_low[i], left_high[i])),
        )
        unary[:, d:, d] = (cost**power).sum(2).clip(max=max_cost)
    return unary, [(np.diff(left, axis=a) ** 2).sum(2) < 3 * contrast**2 for a in (0, 1)]


def load_tsukuba(directory):
    """Return the energy of Szeliski et al. (2008), from the Middlebury images in ``directory``."""
    unary, low_contrast = _load_matching_costs(directory, "tsukuba", 16, max_cost=765, contrast=8)
    return GridCase(
        unary, fw.TruncatedLinear(1, 2), tuple(np.where(mask, 40, 20) for mask in low_contrast)
    )


def load_teddy(directory):
    """Return the energy of Szeliski et al. (2008), from the Middlebury images in ``directory``."""
    unary, low_contrast = _load_matching_costs(directory, "teddy", 60, max_cost=48, contrast=10)
    return GridCase(unary, fw.Potts(), tuple(np.where(mask, 30, 10) for mask in low_contrast))


def load_venus(directory):
    """Return the energy of Szeliski et al. (2008), from the Middlebury images in ``directory``."""
    unary, _ = _load_matching_costs(directory, "venus", 20, max_cost=256, power=2)
    return GridCase(unary, fw.TruncatedQuadratic(1, 7), (50, 50))


def load_penguin(directory):
    """Return the inpainting energy of Szeliski et al. (2008), from the images in ``directory``."""
    image, is_known = (
        np.asarray(Image.open(directory / f"penguin-{name}.png").convert("L"), np.int32)
        for name in ("input", "mask")
    )
    unary = (image[..., None] - np.arange(256, dtype=np.int32)) ** 2 * (is_known[..., None] != 0)
    return GridCase(unary, fw.TruncatedQuadratic(1, 200), (25, 25))
