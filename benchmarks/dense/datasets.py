"""Labeled segmentation sets, read from a directory with one subdirectory for each, and metrics."""

import numpy as np
from PIL import Image
from scipy import ndimage

import fieldwise as fw

VOID = 255
_CAMVID_VOID, _GRABCUT_VOID = 11, 128


def load_split(directory, name, split):
    """Yield the samples of ``split``, "tune" or "test", with coarse logits whose labels come first.

    The set has ``images``, ``truths`` and ``logits``, whose file names start with the split.
    """
    for path in sorted((directory / name / "images").glob(f"{split}_*")):
        is_archive = path.suffix == ".npz"
        image = np.load(path)["image"].astype(np.float32) if is_archive else Image.open(path)
        logits = np.load(directory / name / "logits" / f"{path.stem}.npy").astype(np.float32)
        truth = np.array(Image.open(directory / name / "truths" / f"{path.stem}.png"))
        yield fw.Sample(np.array(image), truth, logits=logits, label_axis=0)


def load_camvid(directory):
    """Yield the street frames in ``images``, with ``labels`` and upsampled ``logits``."""
    for path in sorted((directory / "camvid" / "images").iterdir()):
        image = np.array(Image.open(path).convert("RGB"))
        truth = np.array(Image.open(directory / "camvid" / "labels" / path.name))
        truth[truth == _CAMVID_VOID] = VOID
        coarse = np.load(directory / "camvid" / "logits" / f"{path.stem}.npy")
        yield fw.Sample(image, truth, logits=resize_planes(coarse, truth.shape))


def load_grabcut(directory):
    """Yield the photos in ``images``, with ``labels``, and logits made from their ``scribbles``."""
    for path in sorted((directory / "grabcut" / "images").iterdir()):
        image, name = np.array(Image.open(path).convert("RGB")), f"{path.stem}.png"
        mask = np.array(Image.open(directory / "grabcut" / "labels" / name).convert("L"))
        strokes = np.array(Image.open(directory / "grabcut" / "scribbles" / name))
        truth = np.where(mask == _GRABCUT_VOID, VOID, mask // 255)
        logits = _compute_scribble_logits(image, strokes == 1, strokes == 2)
        yield fw.Sample(image, truth, logits=logits)


def resize_planes(planes, shape, resampling=Image.Resampling.BILINEAR):
    """Return ``planes``, of shape (n, h, w), as a float32 array of shape (*shape, n)."""
    images = [Image.fromarray(plane.astype(np.float32)) for plane in planes]
    return np.stack([image.resize(shape[::-1], resampling) for image in images], -1)


def _compute_scribble_logits(image, inside, outside):
    """Return logits from the color histograms of the strokes, and from the distance to them."""
    bins = tuple(np.moveaxis(image >> 3, -1, 0))

    def compute_log_density(strokes):
        counts = np.zeros((32, 32, 32))
        np.add.at(counts, tuple(channel[strokes] for channel in bins), 1 / strokes.sum())
        return np.log(ndimage.gaussian_filter(counts, 1)[bins] + 1e-5)

    def compute_log_distance(strokes):
        return np.log(ndimage.distance_transform_edt(~strokes) + 1)

    logit = np.clip(compute_log_density(inside) - compute_log_density(outside), -3, 3)
    logit = logit + compute_log_distance(outside) - compute_log_distance(inside)
    logit[inside], logit[outside] = 10, -10
    return np.stack([np.zeros_like(logit), logit], -1).astype(np.float32)


def compute_mean_iou(predictions, truths, n_labels):
    """Return the mean IoU in percent, pooled over the images, without ``VOID`` pixels.

    The value ``n_labels`` in either input counts as no class.
    """
    size = n_labels + 1
    counts = np.zeros((size, size), np.int64)
    for predicted, truth in zip(predictions, truths, strict=True):
        pairs = (truth.astype(np.intp) * size + predicted.reshape(truth.shape))[truth != VOID]
        counts += np.bincount(pairs, minlength=size**2).reshape(size, size)
    intersections = counts.diagonal()[:-1]
    unions = (counts.sum(0) + counts.sum(1))[:-1] - intersections
    return 100 * np.mean(intersections[unions > 0] / unions[unions > 0])


def compute_boundary_iou(predictions, truths, n_labels, width=3):
    """Return the mean IoU of the pixels within ``width`` of a boundary (Cheng et al. 2021)."""

    def remove_interior(labels):
        is_interior = ndimage.morphological_gradient(labels, 2 * width + 1) == 0
        return np.where(is_interior & (labels != VOID), n_labels, labels)

    return compute_mean_iou(
        map(remove_interior, predictions), map(remove_interior, truths), n_labels
    )
