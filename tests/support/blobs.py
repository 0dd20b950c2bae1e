"""Labeled pictures on which a CRF has something to learn."""

import numpy as np
from scipy import ndimage


def create_labeled_image(seed, n_labels=4, shape=(32, 40)):
    """An image, its truth, and logits that are blurred, noisy and biased against label 1."""
    rng = np.random.default_rng(seed)
    truth = ndimage.gaussian_filter(rng.normal(size=(*shape, n_labels)), (5, 5, 0)).argmax(-1)
    image = rng.uniform(40, 210, (n_labels, 3))[truth] + rng.normal(0, 12, (*shape, 3))
    logits = ndimage.gaussian_filter(2.0 * np.eye(n_labels)[truth], (3, 3, 0))
    logits += ndimage.gaussian_filter(rng.normal(0, 3, logits.shape), (1.5, 1.5, 0))
    logits[..., 1] -= 0.7
    truth[:2] = 255
    return image.clip(0, 255).astype(np.uint8), truth.astype(np.uint8), logits.astype(np.float32)
