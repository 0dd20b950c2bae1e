"""Sharpen instance masks

A detector gives each instance its own coarse mask, and the masks may overlap. Here they are rough,
displaced discs on the coins of a photo, at a stride of 8. `multilabel=True` refines each mask as
its own two-label problem.
"""

import numpy as np
from scipy import ndimage, special
from skimage import data, feature, measure

import fieldwise as fw
from fieldwise.plot import plot_refinement

STRIDE = 8

image = data.coins()[:296]
regions = measure.regionprops(measure.label(ndimage.binary_fill_holes(feature.canny(image, 3))))
coins = [region for region in regions if region.area > 500]

rng = np.random.default_rng(0)
cells = (np.moveaxis(np.indices(np.array(image.shape) // STRIDE), 0, -1) + 0.5) * STRIDE
distances = [
    np.linalg.norm(cells - coin.centroid + rng.uniform(-4, 4, 2), axis=-1)
    - coin.equivalent_diameter_area / 2
    for coin in coins
]
masks = special.expit(-np.array(distances) / 3)

options = {"probabilities": masks, "label_axis": 0, "multilabel": True}
# With no terms and no iterations, refine only upsamples the masks.
before = fw.refine(image, **options, parameters=fw.Parameters([], max_iter=0))
after = fw.refine(image, **options)


def merge_instances(result):
    """Return an image with 0 on the background, and the number of the most probable instance."""
    return np.where(result.labels.any(axis=0), result.marginals.argmax(axis=0) + 1, 0)


print(f"Refined {len(after.labels)} masks of shape {after.labels.shape[1:]}")
figure = plot_refinement(image, merge_instances(before), merge_instances(after))
figure.savefig("instance_masks.png")
