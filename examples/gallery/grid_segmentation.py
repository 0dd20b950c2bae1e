"""Segment a noisy image, with a bound on the best possible energy

Each pixel of a noisy photograph takes one of four gray levels. A Potts term on the 8-connected grid
penalizes every boundary. `trws` returns a labeling and a lower bound, and the gap between them
shows how far the labeling can be from the minimum.
"""

import numpy as np
from skimage import data

import fieldwise as fw
from fieldwise.plot import plot_labeling

NOISE = 30
clean = data.camera()[::2, ::2]
noisy = clean + np.random.default_rng(0).normal(0, NOISE, clean.shape)

levels = np.array([25, 100, 150, 205])
unary = (noisy[..., None] - levels) ** 2 / (2 * NOISE**2)
diagonal = 1 / np.sqrt(2)
model = fw.GridModel(unary, fw.Potts(0.9), (1, 1, diagonal, diagonal), connectivity=2)
result = fw.trws(model)
print(f"Energy {result.energy:.1f}, at most {result.gap:.2f} above the minimum")

panels = {"Noisy image": noisy.clip(0, 255).astype(np.uint8), "Segmentation": levels[result.labels]}
plot_labeling(panels, [result]).savefig("grid_segmentation.png")
