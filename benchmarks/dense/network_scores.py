"""Photos with confident scores, read from the directory of data sets. Logits have labels last."""

import numpy as np
from PIL import Image

from benchmarks.dense.cases import PHOTOS

SET_NAMES = ("GrabCut", "clothing", "CamVid", "21 clusters", "150 clusters")
_GRABCUT_STRIDE, _GRABCUT_LOG_ODDS = 16, 6


def load_network_scores(directory, set_name, index):
    """Return photo number ``index`` of three, evenly spaced in the set, and its logits."""
    if set_name.endswith("clusters"):
        photo = ("astronaut", "coffee")[index % 2]
        image = PHOTOS[photo]()[:375, :500].copy()
        file_name = f"dinov2_kmeans{set_name.split()[0]}_{photo}.npy"
        return image, _upsample_planes(np.load(directory / "many-labels" / file_name), image)
    directory /= set_name.lower()
    paths = sorted((directory / "images").iterdir())
    path = paths[len(paths) * (2 * index + 1) // 6]
    image = np.array(Image.open(path).convert("RGB"))
    if set_name != "GrabCut":
        return image, _upsample_planes(np.load(directory / "logits" / f"{path.stem}.npy"), image)
    mask = Image.open(directory / "labels" / f"{path.stem}.png").convert("F")
    half_odds = (np.array(mask.reduce(_GRABCUT_STRIDE)) / 255 - 0.5) * _GRABCUT_LOG_ODDS
    return image, _upsample_planes(np.stack([-half_odds, half_odds]), image)


def _upsample_planes(planes, image):
    size, resampling = image.shape[1::-1], Image.Resampling.BILINEAR
    resized = [Image.fromarray(p.astype(np.float32)).resize(size, resampling) for p in planes]
    return np.stack(resized, -1)
