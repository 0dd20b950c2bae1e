"""Match a stereo pair, with a proof

`build_stereo_model` turns a rectified pair into an energy with one label for each disparity. TRW-S
finds a good labeling and a lower bound, and `minimize` continues until they meet. Its status
`"optimal"` proves that no labeling has a lower energy. The figure shows that labeling, and the
sub-pixel disparities and occlusions of `match_stereo`.
"""

import matplotlib.pyplot as plt
import numpy as np
from skimage import data, transform

import fieldwise as fw
from fieldwise.vision import build_stereo_model

left, right = (
    transform.downscale_local_mean(view[:, :740], (4, 4, 1)).round().astype(np.uint8)
    for view in data.stereo_motorcycle()[:2]
)
model = build_stereo_model(left, right, max_disparity=15)
approximate, proved = fw.trws(model, max_iter=10), fw.minimize(model)
for result in (approximate, proved):
    print(f"{result.method}: energy {result.energy:.0f}, gap {result.gap:.1f}, {result.status}")

stereo = fw.match_stereo(left, right, max_disparity=15)
panels = {
    "Left view": left,
    f"Minimum of the energy ({proved.status})": proved.labels,
    "Sub-pixel, occlusions in white": np.where(stereo.occluded, np.nan, stereo.disparities),
}
figure, axes_row = plt.subplots(1, 3, figsize=(12, 3.1), layout="constrained")
for axes, (title, pixels) in zip(axes_row, panels.items(), strict=True):
    axes.imshow(pixels, vmin=0, vmax=15)
    axes.set_title(title)
    axes.set_axis_off()
figure.savefig("stereo_with_a_proof.png")
