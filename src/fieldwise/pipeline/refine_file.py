"""Refinement of one image, from files into files."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Unpack

from fieldwise import plot as plotting
from fieldwise.core.checks import validate_integer
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.files import check_outputs, remove_temporary_files
from fieldwise.dense.backends import select_backend
from fieldwise.dense.model.parameters import Parameters
from fieldwise.distributed.executors import Executor, open_executor
from fieldwise.io.rasters.registry import check_suffix, check_writable
from fieldwise.pipeline.options import (
    InputPaths,
    PathLike,
    ReadKeywords,
    ReadOptions,
    check_inputs_exist,
    select_scores,
)
from fieldwise.pipeline.reports import FileReport
from fieldwise.pipeline.request import RefineRequest, run_request


def refine_file(
    image: PathLike,
    *,
    output: PathLike,
    marginals: PathLike | None = None,
    plot: PathLike | None = None,
    probabilities: PathLike | None = None,
    logits: PathLike | None = None,
    energies: PathLike | None = None,
    labels: PathLike | None = None,
    mask: PathLike | None = None,
    multilabel: bool = False,
    batch_axis: int | None = None,
    parameters: Parameters | None = None,
    tile: int | None = None,
    scheduler: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    force: bool = False,
    progress: bool = False,
    **keywords: Unpack[ReadKeywords],
) -> FileReport:
    """Refine the segmentation of one image from files into files, as ``fieldwise refine`` does.

    Headers, class ids and palettes pass from the inputs to the outputs. A large image is refined in
    tiles. The outputs replace existing files only once all of them are complete.

    Parameters
    ----------
    image : path
        A PNG, JPEG, TIFF, GeoTIFF, NIfTI, Zarr, ``.npy`` or ``.npz`` file.
    output, marginals, plot : path
        Where to write the labels, the probabilities, and a figure of the labels before and after.
        The suffix selects the format.
    probabilities, logits, energies, labels : path
        The file of scores or hard labels. Pass exactly one.
    mask : path, optional
        Only pixels where this file is not zero are refined.
    multilabel, batch_axis, parameters, device, threads : optional
        As in ``refine``. The batch axis of an output is its first.
    tile : int, optional
        Refine in tiles of this size. By default, only an image that needs over 2 GiB is tiled.
    scheduler : str, optional
        The address of a Dask scheduler whose workers do the work.
    force : bool
        Replace outputs that exist. An input is never replaced.
    progress : bool
        Report the progress of tiles on stderr.

    Other Parameters
    ----------------
    label_axis, channel_axis, spacing : optional
        As in ``refine``. They overrule what the files record.
    ignore : int, None or "auto"
        The label of unknown pixels. ``"auto"`` means 255, unless it is the white among evenly
        spaced gray levels. None makes every value a class.
    probability_scale : float, optional
        The stored value that means a probability of 1, such as 100 for percentages.
    orientation : {"upright", "stored"}, optional
        Whether the scores were computed with the image's EXIF rotation applied.
    axis_order : {"xyz", "zyx"}, optional
        The order of the axes of an array without a header that accompanies a NIfTI volume.
    background, resize : optional
        As in ``refine``.

    Returns
    -------
    FileReport
        The paths that were written, the fraction of pixels relabeled and each class's area.

    Raises
    ------
    FieldwiseError
        If an input is invalid or ambiguous, or an output exists and ``force`` is False.
    OSError
        If a file is missing or cannot be written. Existing outputs are then unchanged.

    See Also
    --------
    refine_directory : Refines every image of a directory.

    Examples
    --------
    >>> np.save("image.npy", np.tile([0, 0, 200, 200], (4, 1)))
    >>> np.save("rough.npy", np.tile([3, 3, 7, 7], (4, 1)))
    >>> fw.refine_file("image.npy", labels="rough.npy", output="refined.png").areas
    {3: (8, 8), 7: (8, 8)}
    """
    kind, scores = select_scores(
        probabilities=probabilities, logits=logits, energies=energies, labels=labels
    )
    options = ReadOptions(multilabel=multilabel, batch_axis=batch_axis, **keywords)
    to_path = get_path_converter(scheduler)
    paths = InputPaths((to_path(image),), kind, to_path(scores), to_path(mask) if mask else None)
    check_inputs_exist(image=paths.images[0], mask=paths.mask, **{kind: paths.scores})
    requested = {"labels": output, "marginals": marginals, "plot": plot}
    outputs = {name: to_path(path) for name, path in requested.items() if path is not None}
    for name, path in outputs.items():
        if name == "plot":
            check_plot_path(path)
        else:
            is_stack = name == "labels" and (multilabel or batch_axis is not None)
            check_writable(path, "several label images" if is_stack else name)
    check_outputs(list(outputs.values()), paths.list_files(), force)
    request = RefineRequest(paths, options, parameters, outputs, tile, device)
    with start_executor(request, scheduler, threads) as executor:
        report = run_request(request, executor, progress)
    remove_temporary_files(outputs.values())
    return report


def check_plot_path(path: Path | None) -> None:
    """Raise ``FieldwiseError`` if a figure is requested and could not be saved to ``path``."""
    if path is not None:
        check_suffix(path, plotting.SUFFIXES, "a plot")
        plotting.require_matplotlib()


def get_path_converter(scheduler: str | None) -> Callable[[PathLike], Path]:
    """Return ``Path``; or for a cluster, whose workers have other directories, an absolute one."""
    return Path if scheduler is None else lambda path: Path(path).absolute()


@contextmanager
def start_executor(
    request: RefineRequest, scheduler: str | None, threads: int | None
) -> Iterator[Executor]:
    """Validate the arguments that all images share, and yield an executor."""
    if not isinstance(request.parameters, Parameters | None):
        raise FieldwiseError(
            f"parameters must be a Parameters; got {request.parameters!r}. Use Parameters.load or "
            "Parameters.preset.",
            parameter="parameters",
        )
    if request.tile is not None:
        validate_integer(request.tile, "tile", minimum=1)
        if request.options.batch_axis is not None:
            raise FieldwiseError("A batch cannot be tiled. Omit tile=.", parameter="tile")
    if scheduler is None:
        select_backend(None, None, request.device, threads)
    with open_executor(scheduler, threads, partial(print, file=sys.stderr)) as executor:
        yield executor
