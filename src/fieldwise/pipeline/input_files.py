"""One image and its scores, from their files to the arguments of ``refine``, and back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.class_ids import CUSTOMARY_IGNORE, IGNORE_INDEX
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.memory import require_memory
from fieldwise.dense.model.axes import AxisLayout, Shape, move_axis_last
from fieldwise.dense.model.hard_labels import round_labels
from fieldwise.dense.model.parameters import Parameters
from fieldwise.distributed.tiling import check_pixel_count
from fieldwise.io.rasters.base import RasterOutput, RasterReader, Window, Windowed
from fieldwise.io.rasters.palettes import unpack_colors
from fieldwise.io.rasters.registry import open_raster
from fieldwise.io.rasters.views import ChannelStack
from fieldwise.pipeline.alignment import align_map, align_scores, check_georeference
from fieldwise.pipeline.options import InputPaths, ReadOptions
from fieldwise.pipeline.value_encoding import (
    ValueEncoding,
    open_scores,
    resolve_encodings,
    summarize_values,
)


class WindowData(NamedTuple):
    """What the input files hold in one window."""

    image: Array
    """Its channels are last."""
    scores: Array
    valid: Array | None
    """False where the image or the scores are nodata."""
    mask: Array | None
    """True where ``valid`` is, and the mask file includes the pixel."""
    score_window: Window
    window: Window

    @property
    def is_nodata(self) -> bool:
        """Whether no pixel of the window is valid."""
        return self.valid is not None and not self.valid.any()


@dataclass(frozen=True, eq=False)
class InputFiles:
    """Open files whose axes agree. Their values are read by windows."""

    kind: str
    image: RasterReader
    scores: RasterReader
    mask: RasterReader | None
    layout: AxisLayout
    options: ReadOptions
    parameters: Parameters | None
    encoding: ValueEncoding

    @classmethod
    def open(
        cls,
        paths: InputPaths,
        options: ReadOptions,
        parameters: Parameters | None = None,
        encoding: ValueEncoding | None = None,
    ) -> InputFiles:
        """Open and align the files. Without an ``encoding``, the scores are their own data set."""
        image, scores = _open_image(paths.images), open_scores(paths.scores, paths.kind, options)
        image, aligned_scores, layout = align_scores(image, scores, paths.kind, options)
        check_pixel_count(layout.grid)
        mask = None
        if paths.mask is not None:
            mask = align_map(open_raster(paths.mask, "mask"), image, layout.grid, options)
        if encoding is None:
            summary = summarize_values(scores, paths.kind, options)
            n_labels = parameters.n_labels if parameters else None
            (encoding,) = resolve_encodings([summary], paths.kind, options, n_labels)
        if encoding.classes is not None and not encoding.classes.ids:
            raise FieldwiseError(
                f"{scores.path} has no known label, so there is nothing to refine."
            )
        return cls(paths.kind, image, aligned_scores, mask, layout, options, parameters, encoding)

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """The spacing option, or else that of the image's header."""
        n_axes = len(self.layout.grid) - (self.options.batch_axis is not None)
        if self.options.spacing is not None:
            return self.options.spacing
        if self.image.spacing is not None and len(self.image.spacing) == n_axes:
            return self.image.spacing
        return (1.0,) * n_axes if n_axes > 2 else None

    @property
    def n_labels(self) -> int:
        if self.encoding.classes is not None:
            return len(self.encoding.classes.ids)
        n_scores = self.layout.n_scores
        if self.options.multilabel:
            return n_scores
        if self.options.background is not None:
            return n_scores + 1
        is_sigmoid = n_scores == 1 and (self.kind != "energies" or self.layout.label_axis is None)
        return 2 if is_sigmoid else n_scores

    @property
    def n_pixels(self) -> int:
        return math.prod(self.layout.grid)

    @property
    def has_nodata(self) -> bool:
        return self.image.has_nodata or self.scores.has_nodata

    @property
    def has_mask(self) -> bool:
        return self.has_nodata or self.mask is not None

    @property
    def class_ids(self) -> tuple[int, ...]:
        """The id that is written for each label."""
        return self.encoding.output_ids or tuple(range(self.n_labels))

    def decompress_to(self, directory: Path) -> InputFiles:
        """Return inputs that are fast to read by windows, using ``directory`` for copies."""
        return replace(
            self,
            image=self.image.decompress_to(directory / "image"),
            scores=self.scores.decompress_to(directory / "scores"),
            mask=self.mask and self.mask.decompress_to(directory / "mask"),
        )

    def read_all(self) -> WindowData:
        """Read the files in full. ``TooLargeError`` is raised if the job cannot fit in memory."""
        # This is a lower bound on any device: the image, the marginals and the labels.
        image_bytes = math.prod(self.image.shape) * self.image.dtype.itemsize
        require_memory(
            image_bytes + 4 * self.n_pixels * (self.n_labels + 1),
            f"Refining {self.image.path} at once, with shape {self.layout.grid},",
            "Split it into smaller files, or use smaller tiles.",
        )
        grids = self.layout.grid, self.layout.score_grid
        window, score_window = (tuple(slice(0, size) for size in grid) for grid in grids)
        return self.read_window(window, score_window)

    def read_window(
        self,
        window: Window,
        score_window: Window,
        with_scores: bool | Literal["unless nodata"] = True,
    ) -> WindowData:
        """Read a spatial ``window``, and the ``score_window`` of the scores' own grid.

        With ``"unless nodata"``, the scores may be empty if the result ``is_nodata``.
        """
        layout, scores, score_valid = self.layout, np.empty(0), None
        image, image_valid = self.image.read_with_mask(_insert_axis(window, layout.channel_axis))
        if with_scores == "unless nodata":
            with_scores = image_valid is None or bool(image_valid.any())
        if with_scores or self.scores.has_nodata:
            index = _insert_axis(score_window, layout.label_axis)
            scores, score_valid = self.scores.read_with_mask(index)
        if score_valid is not None and layout.score_grid != layout.grid:
            # Upsampling would spread the nodata value.
            axes = () if layout.label_axis is None else layout.label_axis
            scores = np.where(np.expand_dims(score_valid, axes), scores, 0)
            score_valid = self._take_nearest(score_valid, window, score_window)
        valid = _intersect_masks(image_valid, score_valid)
        image, included = move_axis_last(image, layout.channel_axis), None
        if self.mask is not None:
            values, mask_valid = self.mask.read_with_mask(window[-len(self.mask.shape) :])
            included = np.broadcast_to(values, image.shape[:-1]).copy()
            included = _intersect_masks(included, mask_valid)
        return WindowData(
            image, scores, valid, _intersect_masks(valid, included), score_window, window
        )

    def get_arguments(self, data: WindowData) -> dict[str, Any]:
        """Return the keyword arguments of ``refine`` that describe ``data``."""
        options, layout = self.options, self.layout
        arguments = {
            "image": data.image,
            self.kind: self._decode_scores(data),
            "channel_axis": -1,
            "label_axis": layout.marginals_axis if self.kind == "labels" else layout.label_axis,
            "spacing": self.spacing,
            "mask": data.mask,
        }
        if self.encoding.classes is not None:
            arguments |= {"n_labels": self.n_labels, "ignore": IGNORE_INDEX}
            if self.encoding.ignore_id is None and not self.scores.has_nodata:
                del arguments["ignore"]
        return arguments | {
            "batch_axis": None if options.batch_axis is None else 0,
            "multilabel": options.multilabel,
            "background": options.background,
            "resize": options.resize,
        }

    def get_output_layout(self, name: str) -> tuple[Shape, np.dtype]:
        """Return the shape, with any label axis last, and the dtype of the output ``name``."""
        grid = self.layout.grid
        if name == "marginals":
            return (*grid, len(self.encoding.dataset_ids) or self.n_labels), np.dtype(np.float32)
        return (*grid, self.n_labels) if self.options.multilabel else grid, self._id_table.dtype

    def encode_labels(self, labels: Array, data: WindowData, core: Window = ()) -> Array:
        """Convert the ``labels`` that ``refine`` gave for the ``core`` of ``data`` to ids."""
        if self.options.multilabel:
            labels = np.moveaxis(labels, self.layout.marginals_axis, -1)
        ids = self._id_table.take(labels)
        if data.mask is not None and self.encoding.ignore_id is not None:
            # An unknown pixel that the mask excludes stays unknown.
            is_unknown = self._decode_scores(data) == IGNORE_INDEX
            is_unknown = is_unknown.reshape(is_unknown.shape[: data.mask.ndim])
            is_unknown = self._take_nearest(is_unknown, data.window, data.score_window)
            ids[is_unknown[core] & ~data.mask[core]] = self.encoding.ignore_id
        if data.valid is not None:
            ids[~data.valid[core]] = self.nodata_id
        return ids

    def encode_marginals(self, marginals: Array, data: WindowData, core: Window = ()) -> Array:
        """Return ``marginals`` with a last axis that has a channel per data set class."""
        marginals = np.moveaxis(marginals, self.layout.marginals_axis, -1)
        dataset_ids = self.encoding.dataset_ids
        if dataset_ids == self.encoding.output_ids:
            return marginals
        expanded = np.zeros((*marginals.shape[:-1], len(dataset_ids)), np.float32)
        for label, class_id in enumerate(self.encoding.output_ids):
            expanded[..., dataset_ids.index(class_id)] += marginals[..., label]
        return expanded

    def build_output(self, name: str, values: Mapping[str, Windowed]) -> RasterOutput:
        """Describe the output ``name``. ``values`` has the encoded labels, and any marginals."""
        has_same_grid = self.layout.score_grid == self.layout.grid
        has_label_axis = name == "marginals" or self.options.multilabel
        output = RasterOutput(
            name,
            values[name],
            self.layout.marginals_axis if has_label_axis else None,
            [self.image, self.scores] if has_same_grid else [self.image],
            self.spacing if self.options.batch_axis is None else None,
        )
        if name == "labels":
            palette = self.scores.palette if self.kind == "labels" else None
            if self.encoding.colors:
                palette = unpack_colors(np.array(self.encoding.colors))
            return replace(output, palette=palette, nodata=self.nodata_id)

        def read_valid_mask(window: Window) -> Array:
            first_label = (slice(0, 1),) * self.options.multilabel
            is_valid = values["labels"][window + first_label] != self.nodata_id
            return is_valid[..., 0] if first_label else is_valid

        return replace(output, read_valid_mask=read_valid_mask if self.has_nodata else None)

    def _decode_scores(self, data: WindowData) -> Array:
        """Return the scores as ``refine`` expects them: labels from 0, or probabilities up to 1."""
        scores, scale = data.scores, self.encoding.probability_scale
        if self.encoding.classes is not None:
            return self.encoding.classes.to_labels(round_labels(scores))
        if scale != 1:
            return scores / np.float32(scale)
        if self.kind == "probabilities" and data.mask is None:
            sample = scores[tuple(slice(None, None, max(size // 32, 1)) for size in scores.shape)]
            if sample.size and sample.min() >= 0 and sample.max() > 2:
                raise FieldwiseError(
                    f"{self.scores.path} holds probabilities as large as {sample.max():g}. Pass "
                    "the value that means 1 as probability_scale=, or raw scores as logits=.",
                    parameter="probability_scale",
                )
        return scores

    @cached_property
    def nodata_id(self) -> int | None:
        """An id that no class has, preferably the nodata value of the input labels."""
        if not self.has_nodata:
            return None
        used = self.encoding.dataset_ids or self.class_ids
        candidates = [CUSTOMARY_IGNORE, 2**16 - 1, max(used) + 1]
        nodata = self.scores.nodata if self.kind == "labels" else None
        if nodata is not None and abs(nodata) < 2**31 and nodata % 1 == 0:
            candidates.insert(0, int(nodata))
        return next(candidate for candidate in candidates if candidate not in used)

    @cached_property
    def _id_table(self) -> Array:
        """The id of each label, in the smallest dtype that also holds the special ids."""
        ids = (0, 1) if self.options.multilabel else self.class_ids
        special_ids = (self.nodata_id, self.encoding.ignore_id if self.has_mask else None)
        all_ids = [*ids, *(value for value in special_ids if value is not None)]
        extreme = max(all_ids) if min(all_ids) >= 0 else min(min(all_ids), -1 - max(all_ids))
        return np.array(ids, np.min_scalar_type(extreme))

    def _take_nearest(self, cells: Array, window: Window, score_window: Window) -> Array:
        """Return, for each pixel of ``window``, the element of ``cells`` that covers it."""
        if self.layout.score_grid == self.layout.grid:
            return cells
        axes = zip(window, score_window, self.layout.score_strides, strict=True)
        for axis, (fine, coarse, stride) in enumerate(axes):
            if axis > 0 or self.options.batch_axis is None:
                indices = (np.arange(fine.start, fine.stop) + 0.5) // stride - coarse.start
                cells = cells.take(indices.astype(int), axis, mode="clip")
        return cells


def _open_image(paths: tuple[Path, ...]) -> RasterReader:
    first, *others = readers = [open_raster(path, "image") for path in paths]
    for reader in others:
        if reader.shape != first.shape or reader.label_axis is not None:
            raise FieldwiseError(
                f"{reader.path} has shape {reader.shape} and {first.path} has shape {first.shape}. "
                "Channel files must have the same shape and one channel each."
            )
        check_georeference(reader, first)
    return ChannelStack(readers) if others else first


def _insert_axis(window: Window, axis: int | None) -> Window:
    return window if axis is None else (*window[:axis], slice(None), *window[axis:])


def _intersect_masks(*masks: Array | None) -> Array | None:
    present = [mask for mask in masks if mask is not None]
    return reduce(np.logical_and, present) if present else None
