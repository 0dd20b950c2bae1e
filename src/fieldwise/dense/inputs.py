"""The data arguments of ``refine``, and their conversion into a domain and unary logits."""

import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.tensors import get_namespace
from fieldwise.dense.backends import find_input_device
from fieldwise.dense.backends.base import Backend
from fieldwise.dense.model.axes import (
    AxisLayout,
    ChannelAxis,
    find_layout,
    move_axis_last,
    remove_axis,
    validate_axis,
)
from fieldwise.dense.model.boundary_sample import BoundarySample, merge_samples
from fieldwise.dense.model.domain import Domain, TileContext, validate_mask, validate_spacing
from fieldwise.dense.model.estimation import Estimates, compute_estimates
from fieldwise.dense.model.guide import check_finite_image, prepare_image
from fieldwise.dense.model.hard_labels import build_label_logits, validate_labels
from fieldwise.dense.model.limits import check_channel_count
from fieldwise.dense.model.operations import cast_array
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.resampling import Resampler
from fieldwise.dense.model.scores import (
    PROBABILITY_FLOOR,
    are_scores_in_range,
    check_label_count,
    check_probability_sums,
    get_score_kind,
)

SCORE_ARGUMENTS = ("probabilities", "logits", "energies", "labels", "features")


class Problem(NamedTuple):
    """Validated inputs, ready for ``prepare_unary`` and inference."""

    domain: Domain
    """It holds the preprocessed image."""
    logits: Any
    """Calibrated back-end rows, for every pixel of the grid."""
    parameters: Parameters
    """They are absolute."""
    label_axis: int
    """The label axis of the result's marginals."""
    is_unknown: Array | None
    """For hard labels with an ``ignore`` value, the pixels that hold it."""


@dataclass(frozen=True, eq=False)
class Inputs:
    """An image and its scores. The fields are the arguments of ``refine``.

    The masks of ``numpy.ma`` arrays are moved into ``mask`` and ``ignore`` on construction.
    """

    image: ArrayLike
    _: KW_ONLY
    probabilities: ArrayLike | None = None
    logits: ArrayLike | None = None
    energies: ArrayLike | None = None
    labels: ArrayLike | None = None
    features: ArrayLike | None = None
    n_labels: int | None = None
    ignore: int | None = None
    label_axis: int | None = None
    channel_axis: ChannelAxis = "auto"
    batch_axis: int | None = None
    spacing: ArrayLike | None = None
    mask: ArrayLike | None = None
    multilabel: bool = False
    background: float | None = None
    resize: str | None = None
    stacked: ClassVar[bool] = False
    """Whether the first axis of the layout's grid counts images."""

    def __post_init__(self) -> None:
        has_masked_array = any(map(np.ma.isMaskedArray, vars(self).values()))
        if has_masked_array and self.batch_axis is None:
            for name, value in self._unmask_arrays().items():
                object.__setattr__(self, name, value)

    @property
    def kind(self) -> str:
        """The name of the argument that holds the scores."""
        names = [name for name in SCORE_ARGUMENTS if getattr(self, name) is not None]
        if len(names) != 1:
            raise FieldwiseError(
                "Pass exactly one of probabilities=, logits=, energies=, labels= and features=."
            )
        return names[0]

    @property
    def device(self) -> Any:
        """The device of the tensors among the inputs, or None."""
        return find_input_device([getattr(self, self.kind), self.image])

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of one image, as ``(*grid, n_channels)``."""
        layout, (shape, _) = self.find_layout(), self._remove_batch_axis(self.image, "image")
        return (*layout.grid, 1 if layout.channel_axis is None else shape[layout.channel_axis])

    def find_layout(self) -> AxisLayout:
        """Return the layout of one image, from shapes alone, so that lazy arrays stay lazy."""
        name = self.kind
        image_shape, channel_axis = self._remove_batch_axis(self.image, "image")
        score_shape, label_axis = self._remove_batch_axis(getattr(self, name), name)
        layout = find_layout(
            image_shape, score_shape, name, channel_axis, label_axis, self.spacing, self.resize
        )
        if layout.channel_axis is not None:
            check_channel_count(image_shape[layout.channel_axis])
        could_be_batch = len(image_shape) >= 4 and layout.grid[0] > 1
        if could_be_batch and self.spacing is None and self.batch_axis is None:
            raise FieldwiseError(
                f"image has shape {image_shape}, so it could be a batch or a volume. For "
                "independent images pass batch_axis, such as batch_axis=0. For a volume or a "
                f"video pass spacing, such as spacing={(1,) * len(layout.grid)}."
            )
        return layout

    def scores(self, layout: AxisLayout, read: Callable[[Any, str], Any] = as_real_array) -> Any:
        """Return the scores, converted by ``read``, in the shape ``(*score_grid, n_scores)``."""
        scores = read(getattr(self, self.kind), self.kind)
        return move_axis_last(scores[0] if layout.batched else scores, layout.label_axis)

    def resolve_parameters(self, parameters: Parameters | None) -> Parameters:
        """Return ``parameters``, or ``Parameters.automatic()`` if they are None."""
        if not isinstance(parameters, Parameters | None):
            hint = "For a list of terms, pass Parameters(terms)."
            if isinstance(parameters, str | os.PathLike):
                hint = "Pass Parameters.preset(name), or Parameters.load(path) for a file."
            raise FieldwiseError(
                f"parameters must be a Parameters, not {type(parameters).__name__}. {hint}",
                parameter="parameters",
            )
        return parameters or Parameters.automatic()

    def count_labels(self, layout: AxisLayout, parameters: Parameters) -> int | None:
        """Return the length of the marginals' label axis, or None if only hard labels can tell."""
        self._check_options()
        if self.kind == "labels":
            return parameters.n_labels if self.n_labels is None else self.n_labels
        if self.kind == "features":
            n_labels = len(_get_regression_weights(parameters, layout.n_scores))
        elif self.multilabel or self.background is not None:
            n_labels = layout.n_scores + (self.background is not None)
        else:
            is_single = layout.n_scores == 1 and self.n_labels != 1
            is_sigmoid = is_single and (self.kind != "energies" or layout.label_axis is None)
            n_labels = 2 if is_sigmoid else layout.n_scores
        check_label_count(n_labels, "Check label_axis.")
        if self.n_labels not in (None, n_labels):
            raise FieldwiseError(
                f"n_labels is {self.n_labels}, but {self.kind} has {n_labels} labels. Omit it.",
                parameter="n_labels",
            )
        return n_labels

    def split_batch(self) -> list[Self]:
        """Return the inputs of each image along ``batch_axis``; without one, ``[self]``."""
        if self.batch_axis is None:
            return [self]
        layout = self.find_layout()
        arrays = {"image": self.image, self.kind: getattr(self, self.kind)}
        if self.mask is not None and _get_shape(self.mask, "mask") != layout.grid:
            arrays["mask"] = self.mask
        slices = {name: unstack(array, self.batch_axis, name) for name, array in arrays.items()}
        if len(set(sizes := [len(items) for items in slices.values()])) > 1 or not sizes[0]:
            raise FieldwiseError(
                f"Along batch_axis={self.batch_axis}, {', '.join(slices)} have the lengths "
                f"{sizes}. They must be equal, and at least 1.",
                parameter="batch_axis",
            )
        shared: dict[str, Any] = self._get_explicit_axes(layout) | {"batch_axis": None}
        shared["label_axis"] = self._remove_batch_axis(getattr(self, self.kind), self.kind)[1]
        return [
            replace(self, **shared, **dict(zip(slices, items, strict=True)))
            for items in zip(*slices.values(), strict=True)
        ]

    def split_channels(self) -> list[Self]:
        """Return the two-label inputs of each channel if ``multilabel``; otherwise ``[self]``."""
        if not self.multilabel:
            return [self]
        self._check_options()
        layout = self.find_layout()
        shared: dict[str, Any] = self._get_explicit_axes(layout)
        shared |= {"multilabel": False, "label_axis": None, "n_labels": None}
        channels = unstack(self.scores(layout, _as_indexable), -1, self.kind)
        return [replace(self, **shared | {self.kind: channel}) for channel in channels]

    def sample_boundaries(
        self,
        parameters: Parameters | None,
        backend: Backend,
        tile: TileContext | None = None,
        core: Sequence[slice] | None = None,
    ) -> BoundarySample:
        """Return the sample for ``compute_estimates``, of the window ``core`` if that is given."""
        parameters = self.resolve_parameters(parameters)

        def sample_channel(channel: Inputs) -> BoundarySample:
            image, domain = channel._read_image(parameters, backend, tile)
            rows, is_unknown = channel.read_logits(parameters, backend, domain, tile=tile)
            return _sample_boundaries(rows, image, domain, backend, is_unknown, core)

        return merge_samples(map(sample_channel, self.split_channels()))

    def estimate(self, parameters: Parameters | None, backend: Backend) -> Estimates:
        """Return the estimates that convert relative ``parameters`` into absolute ones."""
        spacing = validate_spacing(self.spacing, len(self.find_layout().grid))
        return compute_estimates(self.sample_boundaries(parameters, backend), spacing)

    def read(
        self,
        parameters: Parameters | None,
        backend: Backend,
        dtype: type = np.float32,
        tile: TileContext | None = None,
    ) -> Problem:
        """Validate one image with exclusive labels, and estimate any relative ``parameters``."""
        parameters = self.resolve_parameters(parameters)
        image, domain = self._read_image(parameters, backend, tile)
        rows, is_unknown = self.read_logits(parameters, backend, domain, dtype, tile)
        if parameters.relative:
            sample = _sample_boundaries(rows, image, domain, backend, is_unknown)
            parameters = compute_estimates(sample, domain.spacing).apply(parameters)
        if parameters.image_gain is not None:
            guide = prepare_image(image, domain, parameters, dtype)
            domain = self._create_domain(domain.grid, guide, parameters, backend, tile)
        domain.is_unknown, rows = is_unknown, calibrate_logits(rows, parameters, backend)
        return Problem(domain, rows, parameters, self.find_layout().marginals_axis, is_unknown)

    def read_logits(
        self,
        parameters: Parameters,
        backend: Backend,
        domain: Domain,
        dtype: type = np.float32,
        tile: TileContext | None = None,
    ) -> tuple[Any, Array | None]:
        """Return back-end rows of uncalibrated logits, and where hard labels are unknown."""
        layout = self.get_tile_layout(tile)
        n_labels, is_unknown = self.count_labels(layout, parameters), None
        resampler = _create_resampler(layout, tile)
        if self.kind == "labels" or n_labels is None:
            rows, is_unknown = self._read_labels(layout, parameters, backend, domain, dtype, tile)
        else:
            scores = self.scores(layout, backend.as_array)
            if self.kind == "features":
                weights = _get_regression_weights(parameters, layout.n_scores)
                scores = backend.regress_logits(scores, weights, dtype)
            if self.background is not None:
                scores = _prepend_channel(scores, self.background)
            # A back end upsamples faster, but only valid scores that span an unmasked grid.
            if resampler is not None and not (
                domain.mask is None
                and not domain.is_tile
                and layout.resize is None
                and are_scores_in_range(scores, self.kind)
            ):
                kind = get_score_kind(self.kind)
                scores = resampler.interpolate_scores(scores, kind, domain.mask, backend.operations)
            is_sigmoid = scores.shape[-1] < n_labels
            rows = backend.compute_unary_logits(
                scores, self.kind, domain, sigmoid=is_sigmoid, dtype=dtype, floor=PROBABILITY_FLOOR
            )
            if self.kind == "probabilities" and layout.n_scores > 1 and self.background is None:
                check_probability_sums(scores, domain)
        if parameters.n_labels not in (None, rows.shape[1]):
            raise FieldwiseError(
                f"parameters is for {parameters.n_labels} labels, but {self.kind} has "
                f"{rows.shape[1]}. Check that they belong together, and the shape of each "
                "compatibility.",
                parameter="parameters",
            )
        return rows, is_unknown

    def _read_image(
        self, parameters: Parameters, backend: Backend, tile: TileContext | None
    ) -> tuple[Any, Domain]:
        """Return the back end's image of shape ``(*grid, n_channels)``, and a domain with it."""
        for name in ("batch_axis", "multilabel"):
            if getattr(self, name) is not getattr(Inputs, name):
                raise FieldwiseError(
                    f"{name} is supported only by refine. Pass each image or channel by itself.",
                    parameter=name,
                )
        layout = self.get_tile_layout(tile)
        n_labels = self.count_labels(layout, parameters)
        # The count of hard labels is checked once it is validated.
        n_labels = 2 if self.kind == "labels" or n_labels is None else n_labels
        self._require_memory(layout, n_labels, parameters, backend)
        image = move_axis_last(backend.as_array(self.image, "image"), layout.channel_axis)
        domain = self._create_domain(layout.grid, image, parameters, backend, tile)
        if parameters.relative or parameters.image_gain is not None:
            check_finite_image(image, domain)
        return image, domain

    def _read_labels(
        self,
        layout: AxisLayout,
        parameters: Parameters,
        backend: Backend,
        domain: Domain,
        dtype: type,
        tile: TileContext | None,
    ) -> tuple[Any, Array | None]:
        """Return ``read_logits`` of hard labels. The logits of coarse ones are interpolated."""
        resampler, label_domain = _create_resampler(layout, tile), domain
        if resampler is not None:
            cells = None
            if domain.mask is not None:
                cells = resampler.find_covered_cells(domain.mask, backend.operations)
            label_domain = Domain(layout.score_grid, mask=cells, tile=tile)
        labels, n_labels = validate_labels(
            self.scores(layout)[..., 0],
            self.count_labels(layout, parameters),
            self.ignore,
            label_domain,
        )
        self._require_memory(layout, n_labels, parameters, backend)
        table = build_label_logits(n_labels, parameters.confidence, dtype)
        if resampler is None:
            rows = backend.take_rows(backend.as_array(table, "labels"), labels.ravel())
        else:
            logits = resampler.interpolate_scores(
                backend.as_array(table[labels], "labels"),
                get_score_kind("labels"),
                domain.mask,
                backend.operations,
            )
            rows = backend.compute_unary_logits(
                logits, "logits", domain, sigmoid=False, dtype=dtype, floor=PROBABILITY_FLOOR
            )
            labels = resampler.take_nearest(labels)
        return rows, None if self.ignore is None else labels == n_labels

    def _create_domain(
        self,
        grid: tuple[int, ...],
        image: Any,
        parameters: Parameters,
        backend: Backend,
        tile: TileContext | None,
    ) -> Domain:
        intensity_range = parameters.intensity_range
        if tile is not None and parameters.image_gain is not None:
            # The statistics of the raw image do not describe the preprocessed one.
            tile = tile._replace(intensities=None)
        return backend.create_domain(
            grid, image, self.spacing, self.mask, intensity_range, tile, stacked=self.stacked
        )

    def _require_memory(
        self, layout: AxisLayout, n_labels: int, parameters: Parameters, backend: Backend
    ) -> None:
        copies = (1 + bool(np.any(parameters.centering))) * (1 + (self.mask is not None))
        backend.require_memory(layout.grid, n_labels, len(parameters.terms), copies)

    def get_tile_layout(self, tile: TileContext | None) -> AxisLayout:
        """Return the layout, in which a ``tile``'s window of coarse scores may have any shape."""
        if tile is None or tile.score_strides is None:
            return self.find_layout()
        return replace(self, resize="stretch").find_layout()

    def _get_explicit_axes(self, layout: AxisLayout) -> dict[str, Any]:
        """Return the arguments that fix the image's axes, whatever the shape of the scores."""
        spacing = validate_spacing(self.spacing, len(layout.grid))
        return {"channel_axis": layout.channel_axis, "spacing": spacing}

    def _remove_batch_axis(self, array: ArrayLike, name: str) -> tuple[tuple[int, ...], Any]:
        """Return the shape of ``array``, and its channel or label axis, without ``batch_axis``."""
        shape, axis_name = (
            _get_shape(array, name),
            "channel_axis" if name == "image" else "label_axis",
        )
        axis = getattr(self, axis_name)
        if self.batch_axis is None:
            return shape, axis
        batch_axis = validate_axis(self.batch_axis, shape, "batch_axis")
        if axis is not None and axis != "auto":
            # For hard labels, label_axis counts the axes of the marginals.
            full_shape = (*shape, 1) if name == "labels" else shape
            axis = validate_axis(axis, full_shape, axis_name)
            if axis == (excluded := self.batch_axis % len(full_shape)):
                raise FieldwiseError(f"{axis_name} and batch_axis are both {axis}. Change one.")
            axis -= axis > excluded
        return remove_axis(shape, batch_axis), axis

    def _check_options(self) -> None:
        kind, background = self.kind, self.background
        if self.ignore is not None and kind != "labels":
            raise FieldwiseError(
                f"ignore applies to labels=. To exclude pixels of {kind}, use mask.",
                parameter="ignore",
            )
        if self.multilabel and background is not None:
            raise FieldwiseError(
                "multilabel is for independent channels, and background for exclusive ones. "
                "Pass only one of them."
            )
        if (self.multilabel or background is not None) and kind in ("labels", "features"):
            name = "multilabel" if self.multilabel else "background"
            raise FieldwiseError(
                f"{name} applies to probabilities, logits and energies, not to {kind}.",
                parameter=name,
            )
        if background is not None:
            value = as_real_array(background, "background")
            low, high = (0, 1) if kind == "probabilities" else (-np.inf, np.inf)
            if value.ndim or not low < value < high:
                raise FieldwiseError(
                    f"background must be a number between {low} and {high} for {kind}, "
                    f"not {background!r}.",
                    parameter="background",
                )

    def _unmask_arrays(self) -> dict[str, Any]:
        """Return new values for the fields, with plain arrays in place of masked ones."""
        layout, name = self.find_layout(), self.kind
        scores, fields = getattr(self, name), dict[str, Any]()
        is_included = np.ones(layout.grid, np.bool_)
        if self.mask is not None:
            mask = np.ma.filled(self.mask, 0) if np.ma.isMaskedArray(self.mask) else self.mask
            if (validated := validate_mask(mask, layout.grid)) is not None:
                is_included &= validated
        if isinstance(self.image, np.ma.MaskedArray):
            fields["image"] = self.image.data
            is_masked = move_axis_last(np.ma.getmaskarray(self.image), layout.channel_axis)
            is_included &= ~is_masked.any(axis=-1)
        if isinstance(scores, np.ma.MaskedArray):
            fields[name] = scores.data
            if name != "labels":
                is_masked = self.scores(layout, lambda array, _: np.ma.getmaskarray(array)).any(-1)
                resampler = _create_resampler(layout, None)
                is_included &= ~(resampler.take_nearest(is_masked) if resampler else is_masked)
            elif np.ma.is_masked(scores):
                fields["ignore"] = ignore = -1 if self.ignore is None else self.ignore
                fields[name] = np.where(scores.mask, np.int64(ignore), scores.data)
        return fields | {"mask": None if is_included.all() else is_included}


def calibrate_logits(rows: Any, parameters: Parameters, backend: Backend) -> Any:
    """Apply ``unary_scale`` and ``unary_bias`` to back-end ``rows``, which may be overwritten."""
    if not parameters.is_calibrated:
        return rows
    return backend.calibrate(rows, parameters.unary_scale, parameters.unary_bias)


def unstack(array: ArrayLike, axis: int, name: str) -> list[Any]:
    """Return views of the slices along ``axis`` of ``array``, which errors call ``name``."""
    array = _as_indexable(array, name)
    axis = validate_axis(axis, tuple(array.shape), "batch_axis")
    return [array[*[slice(None)] * axis, index] for index in range(array.shape[axis])]


def _as_indexable(values: ArrayLike, name: str) -> Any:
    """Return ``values`` as an array, but keep a tensor, a masked array or a lazy array as it is."""
    return values if hasattr(values, "shape") else as_real_array(values, name)


def _get_shape(values: ArrayLike, name: str) -> tuple[int, ...]:
    return tuple(_as_indexable(values, name).shape)


def _create_resampler(layout: AxisLayout, tile: TileContext | None) -> Resampler | None:
    """Return the map from the scores' grid to the image's, or None if it is the identity."""
    offsets: tuple[tuple[int, ...] | None, tuple[int, ...] | None]
    if tile is None or tile.score_strides is None:
        strides, offsets = layout.score_strides, (None, None)
    else:
        strides, offsets = tile.score_strides, (tile.offset, tile.score_offset)
    if layout.score_grid == layout.grid and set(strides) == {1}:
        return None
    return Resampler(layout.score_grid, layout.grid, strides, *offsets)


def _sample_boundaries(
    rows: Any,
    image: Any,
    domain: Domain,
    backend: Backend,
    is_unknown: Array | None,
    core: Sequence[slice] | None = None,
) -> BoundarySample:
    logits = rows[: np.prod(domain.grid)].reshape(1, *domain.grid, -1)
    return backend.sample_boundaries(
        logits, image[None], domain.mask, domain.offset, core, is_unknown
    )[0]


def _prepend_channel(scores: Any, value: float) -> Any:
    """Return ``scores`` in float32, with a first channel that holds ``value`` everywhere."""
    namespace, scores = get_namespace(scores), cast_array(scores, np.float32)
    return namespace.concatenate([namespace.full_like(scores[..., :1], float(value)), scores], -1)


def _get_regression_weights(parameters: Parameters, n_features: int) -> Array:
    weights = np.asarray(parameters.unary_weights)
    if weights.shape[1:] != (n_features,):
        raise FieldwiseError(
            f"features needs parameters whose unary_weights has {n_features} columns. "
            "Learn them with fit, or pass the scores as logits=.",
            parameter="features",
        )
    return weights
