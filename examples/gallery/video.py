"""Stabilize a video's masks

The scores of a moving object are coarse, and their errors change from frame to frame. Passing the
frames as a batch refines each one alone. Passing them as a volume, with `spacing`, also links
neighboring frames, so that errors which last for one frame are removed.
"""

import numpy as np
from scipy import ndimage
from skimage import data

import fieldwise as fw
from fieldwise.plot import plot_refinement

N_FRAMES, SHAPE, STRIDE = 12, (144, 224), 8

times, rows, columns = np.indices((N_FRAMES, *SHAPE))
offsets = (rows - 72) + 1j * (columns - 90 - 2 * times)
truth = np.abs(offsets) < 42 + 10 * np.cos(5 * np.angle(offsets))
background = data.rocket()[::2, ::2][: SHAPE[0], : SHAPE[1]]
texture = data.chelsea()[rows + 60, columns - 2 * times + 120]
frames = np.where(truth[..., None], texture, background)

coverage = truth.reshape(N_FRAMES, -1, STRIDE, SHAPE[1] // STRIDE, STRIDE).mean(axis=(2, 4))
noise = np.random.default_rng(0).normal(0, 5, coverage.shape)
coarse = ndimage.gaussian_filter(5 * coverage - 2.5 + noise, 0.8, axes=(1, 2))
logits = ndimage.zoom(coarse, (1, STRIDE, STRIDE), order=1, mode="nearest", grid_mode=True)

separate = fw.refine(frames, logits=logits, batch_axis=0)
# One frame counts as the distance that the object moves in it: 2 pixels.
joint = fw.refine(frames, logits=logits, spacing=(2, 1, 1))

results = {"Scores": logits > 0, "Frame by frame": separate.labels, "As a volume": joint.labels}
for name, labels in results.items():
    print(f"{name}: IoU {np.sum(labels & truth) / np.sum(labels | truth):.1%}")
plot_refinement(frames, (logits > 0).astype(int), joint.labels).savefig("video.png")
