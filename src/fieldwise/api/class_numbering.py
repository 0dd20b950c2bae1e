"""One numbering of the classes in the hard labels of all the images of a ``refine`` call."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from fieldwise.core.checks import Array, as_real_array
from fieldwise.core.class_ids import CUSTOMARY_IGNORE, ClassIds, find_unique, resolve_ignore
from fieldwise.core.errors import FieldwiseError
from fieldwise.dense.inputs import Inputs
from fieldwise.dense.model.domain import validate_mask
from fieldwise.dense.model.hard_labels import COMMON_IGNORE_VALUES, round_labels
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.resampling import Resampler
from fieldwise.dense.model.scores import MAX_LABELS


def renumber_classes(
    images: list[Inputs], parameters: Parameters
) -> tuple[list[Inputs], Array | None]:
    """Return ``images`` with a common ``n_labels``, and the original ids if they were renumbered.

    Gray levels such as 0 and 255, and ids of ``MAX_LABELS`` or more, are numbered in ascending
    order. Other ids are label indices. Invalid ones are left for ``validate_labels`` to report.
    """
    first = images[0]
    if first.kind != "labels" or first.n_labels is not None:
        return images, None
    arrays = [as_real_array(image.labels, "labels") for image in images]  # type: ignore[arg-type]
    if len(images) == 1 and arrays[0].max(initial=0) < CUSTOMARY_IGNORE - 0.5:
        return images, None
    values = np.unique(np.concatenate([_find_known_values(image) for image in images]))
    if (
        not len(values)
        or values[0] < 0
        or not np.all(np.isfinite(values) & (values == values // 1))
    ):
        return images, None
    if not _needs_renumbering(values, first.ignore):
        if parameters.n_labels is not None or values[-1] in COMMON_IGNORE_VALUES:
            return images, None
        return [replace(image, n_labels=max(int(values[-1]) + 1, 2)) for image in images], None
    ids = values.astype(np.int64) if len(values) > 1 else np.array([0, values[0]], np.int64)
    if len(ids) > MAX_LABELS:
        return images, None
    numbering = ClassIds(tuple(ids.tolist()))
    return [
        replace(
            image, labels=numbering.to_labels(round_labels(array)), n_labels=len(ids), ignore=-1
        )
        for image, array in zip(images, arrays, strict=True)
    ], ids


def _needs_renumbering(values: Array, ignore: int | None) -> bool:
    if values[-1] == CUSTOMARY_IGNORE:
        with suppress(FieldwiseError):
            return resolve_ignore(values) is None
    could_be_unknown = ignore is None and values[-1] in COMMON_IGNORE_VALUES
    return bool(values[-1] >= MAX_LABELS) and not could_be_unknown


def _find_known_values(image: Inputs) -> Array:
    """Return the distinct hard labels of the unmasked pixels, without the ``ignore`` value."""
    layout = image.find_layout()
    labels = image.scores(layout)[..., 0]
    if image.mask is not None and (mask := validate_mask(image.mask, layout.grid)) is not None:
        if layout.score_grid != layout.grid:
            resampler = Resampler(layout.score_grid, layout.grid, layout.score_strides)
            labels = resampler.take_nearest(labels)
        labels = labels[mask]
    values = round_labels(find_unique(labels))
    return values if image.ignore is None else values[values != image.ignore]
