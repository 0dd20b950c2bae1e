"""``refine``: the choice between one image, a batch, and lazy tiles."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.api.class_numbering import renumber_classes
from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.iteration import progress_bar
from fieldwise.core.results import MarginalResult
from fieldwise.core.tensors import convert_like, is_tensor
from fieldwise.core.threads import parallel_map, resolve_thread_count
from fieldwise.dense.backends import BackendSelection, select_backend
from fieldwise.dense.inputs import Inputs, unstack
from fieldwise.dense.model.axes import ChannelAxis
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.refine import Init, RefineResult, refine_inputs, stack_results

type Callback = Callable[[RefineResult], object]

# Smaller images of a batch run concurrently. Larger ones keep all threads busy by themselves.
_MAX_CONCURRENT_PIXELS = 2**19


def refine(
    image: ArrayLike,
    *,
    probabilities: ArrayLike | None = None,
    logits: ArrayLike | None = None,
    energies: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    features: ArrayLike | None = None,
    n_labels: int | None = None,
    ignore: int | None = None,
    label_axis: int | None = None,
    channel_axis: ChannelAxis = "auto",
    batch_axis: int | None = None,
    spacing: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    multilabel: bool = False,
    background: float | None = None,
    resize: Literal["stretch", "pad"] | None = None,
    parameters: Parameters | Sequence[Parameters] | None = None,
    init: ArrayLike | MarginalResult | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    threads: int | None = None,
    backend: str | None = None,
    device: Any = None,
) -> RefineResult:
    """Align a segmentation with the edges of its image, by mean-field inference in a dense CRF.

    If the image, the scores or the mask is a Dask array, so are the labels and the marginals. They
    are computed on demand, in overlapping tiles.

    Parameters
    ----------
    image : array or tensor
        A photo or a volume of any real dtype, with or without a channel axis.
    probabilities, logits, energies, labels : array or tensor
        Exactly one of these. Scores have spatial axes plus a label axis; a single map is a sigmoid
        channel, and means two labels. They may be coarser than the image, and are then upsampled
        bilinearly. A leading axis of length 1 is dropped. Only infinite energies forbid a label.
    features : array or tensor
        In place of scores: a vector for each pixel, for parameters with ``unary_weights``.
    n_labels, ignore : int, optional
        For ``labels``: the number of classes, and the value of unknown pixels, which are filled in.
    label_axis : int, optional
        Needed if the shapes leave it ambiguous, or if the scores are coarser than the image.
    channel_axis : int, None or "auto"
        The image's channel axis, or None if it has none. By default it is the last, unless
        ``spacing`` or the scores have a spatial axis for each of the image's axes.
    batch_axis : int, optional
        The axis of the image, the scores and the results along which images are independent.
    spacing : float or array of shape (n_spatial_axes,), optional
        The distance between pixels. An image with four axes needs ``spacing`` or ``batch_axis``.
    mask : array or tensor, optional
        True on the pixels that take part. The others keep their own scores and affect nothing.
        The mask of a ``numpy.ma`` argument excludes pixels too, or marks ``labels`` as unknown.
    multilabel : bool
        Refine each channel as its own two-label problem, as for overlapping instance masks.
    background : float, optional
        Add a label 0 with this score at every pixel, as for class activation maps.
    resize : {"stretch", "pad"}, optional
        For scores of another aspect ratio: whether the network saw the image resized, or padded at
        the end of each axis.
    parameters : Parameters, optional
        By default ``Parameters.automatic``, which is estimated from the image and the scores.
        A batch also takes one for each image.
    init : array or MarginalResult, optional
        Marginals, labels or an earlier result to start from.
    callback : callable, optional
        Called with the current result after each iteration, for each image or ``multilabel``
        channel in turn. If it returns a true value, that inference stops.
    progress : bool
        Show a progress bar on stderr.
    threads : int, optional
        By default every core, or one for each tile of a Dask array. The result does not depend
        on it.
    backend : str, optional
        By default ``"numba"`` on the CPU, and a torch back end on other devices.
    device : torch.device or str, optional
        By default that of any tensors among the inputs. Tensors in give tensors out.

    Returns
    -------
    RefineResult
        ``labels`` is int32, in the spatial shape. ``marginals`` is float32, with its label axis
        where the scores had it. With ``multilabel``, both have that axis, and hold 0 or 1 and the
        probability of 1. ``parameters`` reproduces the result.

    Raises
    ------
    FieldwiseError
        If an input is invalid, or its shape or values are ambiguous.
    TooLargeError
        If the job does not fit in the available memory.

    Examples
    --------
    >>> image = np.zeros((40, 60))
    >>> image[:, 30:] = 1
    >>> rough = np.zeros((40, 60), int)
    >>> rough[:, 33:] = 1
    >>> refine(image, labels=rough).labels[0, 27:34]
    array([0, 0, 0, 1, 1, 1, 1], dtype=int32)
    """
    inputs = Inputs(
        image,
        probabilities=probabilities,
        logits=logits,
        energies=energies,
        labels=labels,
        features=features,
        n_labels=n_labels,
        ignore=ignore,
        label_axis=label_axis,
        channel_axis=channel_axis,
        batch_axis=batch_axis,
        spacing=spacing,
        mask=mask,
        multilabel=multilabel,
        background=background,
        resize=resize,
    )
    if not _has_dask_array(inputs):
        selection = select_backend(inputs.device, backend, device, threads)
        return _refine_in_memory(inputs, parameters, selection, init, callback, progress)
    if init is not None or callback is not None or progress:
        raise FieldwiseError(
            "init, callback and progress do not apply to Dask arrays, whose tiles are computed on "
            "demand. For a progress bar, use dask.diagnostics.ProgressBar."
        )
    from fieldwise.distributed.dask_arrays import refine_lazily

    threads = 1 if threads is None else resolve_thread_count(threads)
    return refine_lazily(
        inputs, parameters, partial(select_backend, None, backend, device, threads)
    )


def _refine_in_memory(
    inputs: Inputs,
    parameters: Any,
    selection: BackendSelection,
    init: Init,
    callback: Callback | None,
    progress: bool,
) -> RefineResult:
    """Refine each image of ``inputs``, and return the result in the caller's arrays and ids."""
    batch_axis, is_observed = inputs.batch_axis, callback is not None or progress
    if (
        batch_axis is not None
        and selection.backend.supports_batches
        and init is None
        and not is_observed
    ):
        # Imported here, since it imports torch.
        from fieldwise.dense.batch import refine_batch

        if (result := refine_batch(inputs, parameters, selection)) is not None:
            return result
    if batch_axis is not None:
        # The marginals of all images are held twice while they are stacked.
        layout = inputs.find_layout()
        grid = np.shape(inputs.image)[batch_axis], *layout.grid
        min_label_count = 1 if inputs.kind == "features" else layout.n_scores
        selection.backend.require_memory(grid, min_label_count, n_terms=0, copies=2)
    images = inputs.split_batch()
    all_parameters, inits = [parameters] * len(images), [init] * len(images)
    if batch_axis is not None:
        if isinstance(parameters, Sequence):
            all_parameters = list(parameters)
        if init is not None:
            init = init.marginals if isinstance(init, MarginalResult) else init
            inits = unstack(init, batch_axis, "init")
        for name, items in (("parameters", all_parameters), ("init", inits)):
            if len(items) != len(images):
                raise FieldwiseError(
                    f"{name} is for {len(items)} images, but the batch has {len(images)}.",
                    parameter=name,
                )
    images, class_ids = renumber_classes(images, inputs.resolve_parameters(all_parameters[0]))

    def convert(result: RefineResult) -> RefineResult:
        return _restore_class_ids(selection.convert_result(result), class_ids)

    def refine_image(index: int) -> RefineResult:
        result = refine_inputs(
            images[index],
            all_parameters[index],
            selection.backend,
            init=inits[index],
            callback=callback and (lambda current: callback(convert(current))),
            progress=progress and batch_axis is None,
        )
        advance(1)
        return convert(result)

    is_serial = batch_axis is None or callback is not None
    is_serial = is_serial or math.prod(images[0].find_layout().grid) > _MAX_CONCURRENT_PIXELS
    with progress_bar(progress and batch_axis is not None, len(images), "images") as advance:
        threads = 1 if is_serial else selection.backend.threads
        results = parallel_map(refine_image, range(len(images)), threads)
    if batch_axis is None:
        return results[0]
    n_axes = results[0].labels.ndim
    batch = stack_results(results, min(max(batch_axis, -n_axes - 1), n_axes), batch_axis)
    return replace(batch, parameters=tuple(result.parameters for result in results))


def _restore_class_ids(result: Any, class_ids: Array | None) -> Any:
    """Return ``result`` with its labels replaced by their ``class_ids``, if there are any."""
    if class_ids is None:
        return result
    fits_int32 = class_ids[-1] <= np.iinfo(np.int32).max and not is_tensor(result.labels)
    ids = class_ids.astype(np.int32 if fits_int32 else np.int64)
    labels = convert_like(ids, result.labels)[result.labels]
    return RefineResult(**vars(result) | {"labels": labels, "class_ids": ids})


def _has_dask_array(inputs: Inputs) -> bool:
    # A caller with a Dask array has imported Dask. Other callers should not pay for that import.
    dask_array_type = getattr(sys.modules.get("dask.array"), "Array", ())
    return any(isinstance(value, dask_array_type) for value in vars(inputs).values())
