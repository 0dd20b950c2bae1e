"""A labeled sample, and sequential access to a data set of them."""

import numbers
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array, find_first_index
from fieldwise.core.class_ids import (
    CUSTOMARY_IGNORE,
    IGNORE_INDEX,
    ClassIds,
    Ignore,
    find_unique,
    resolve_truth_ids,
)
from fieldwise.core.errors import FieldwiseError, prefix_errors
from fieldwise.core.tensors import to_device
from fieldwise.dense.backends import select_backend
from fieldwise.dense.backends.base import Backend
from fieldwise.dense.inputs import Inputs
from fieldwise.dense.model.domain import validate_mask
from fieldwise.dense.model.hard_labels import round_labels
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.scores import MAX_LABELS


@dataclass(frozen=True, eq=False)
class Sample(Inputs):
    """An image, its ground truth, and the data keywords of ``refine``.

    Parameters
    ----------
    image : array_like
        One image or volume, as in ``refine``.
    truth : array_like of int, in the spatial shape of ``image``
        The true label of each pixel. The masked pixels of a ``numpy.ma`` array are ignored.
    name : str, optional
        Identifies the sample in error messages.

    Notes
    -----
    Further keywords give the scores, axes, spacing and mask, as in ``refine``. With ``features=``,
    ``fit`` also learns a logistic regression from the feature vector of each pixel.

    Examples
    --------
    >>> truth = np.eye(8, dtype=int)
    >>> Sample(truth * 200, truth, probabilities=0.1 + 0.8 * truth).kind
    'probabilities'
    """

    truth: ArrayLike
    _: KW_ONLY
    name: str | None = None


class Dataset:
    """The samples of one call of ``fit`` or ``evaluate``, and how their truths encode labels.

    ``ignore`` and the class ids are resolved once, for all samples together.
    """

    def __init__(self, samples: Sequence[Sample], ignore: Ignore) -> None:
        if not (ignore in ("auto", None) or isinstance(ignore, numbers.Real)):
            raise FieldwiseError(
                f'ignore must be an integer, "auto" or None, not {ignore!r}.', parameter="ignore"
            )
        self._samples = samples
        self._ignore = CUSTOMARY_IGNORE if ignore == "auto" else ignore
        self._class_ids: ClassIds | None = None
        if (class_ids := self._find_class_ids(ignore)) is not None:
            self._ignore = class_ids.ignore
            if class_ids.ids[-1] >= len(class_ids.ids):
                self._class_ids = class_ids

    def __len__(self) -> int:
        return len(self._samples)

    @contextmanager
    def open_sample(self, index: int) -> Iterator[Sample]:
        """Yield a sample, and prefix its name to any ``FieldwiseError`` in the block."""
        with _name_errors(sample := self._samples[index], index):
            if sample.multilabel or sample.batch_axis is not None:
                raise FieldwiseError(
                    "a Sample holds one segmentation. Make a Sample of each image of a batch, and "
                    "of each channel of multilabel scores."
                )
            yield self._renumber_labels(sample)

    def read_target(self, sample: Sample, n_labels: int) -> Array:
        """Return the labels of ``sample.truth``, with -1 on ignored and masked pixels."""
        truth, grid = _read_truth(sample), sample.find_layout().grid
        if truth.shape != grid:
            raise FieldwiseError(f"truth has shape {truth.shape}, expected {grid} to match image.")
        ignored = (truth == IGNORE_INDEX) | (truth == self._ignore)
        if sample.mask is not None and (mask := validate_mask(sample.mask, grid)) is not None:
            ignored |= ~mask
        if self._class_ids is not None:
            truth = self._class_ids.to_labels(truth)
        with np.errstate(invalid="ignore"):
            target = truth.astype(np.intp, order="C")
        if (invalid := ((target != truth) | (target < 0) | (target >= n_labels)) & ~ignored).any():
            pixel = find_first_index(invalid)
            raise FieldwiseError(
                f"truth has {truth[pixel]} at pixel {pixel}, but the scores have labels 0 to "
                f"{n_labels - 1}. If that marks unknown pixels, pass ignore={truth[pixel]}.",
                parameter="ignore",
            )
        target[ignored] = IGNORE_INDEX
        return target

    def build_unlabeled_error(self, action: str) -> FieldwiseError:
        """Return the error for a data set that has no labeled pixel."""
        return FieldwiseError(
            f"every pixel of truth is masked or equals ignore={self._ignore}, so nothing can be "
            f"{action}.",
            parameter="ignore",
        )

    def select_backend(self, backend: str | None, device: Any, threads: int | None) -> Backend:
        """Return the back end for ``backend`` and ``device``, or for the first sample's tensors."""
        with self.open_sample(0) as first:
            input_device = first.device
        return select_backend(input_device, backend, device, threads).backend

    def _find_class_ids(self, ignore: Ignore) -> ClassIds | None:
        """Return the numbering of all truths, or None once it is clear that they hold indices."""
        values, n_labels = np.empty(0, int), None
        for index in range(len(self)):
            with self.open_sample(index) as sample:
                values = np.union1d(values, find_unique(_read_truth(sample)))
                n_labels = sample.n_labels
                if sample.kind not in ("labels", "features"):
                    n_labels = sample.count_labels(sample.find_layout(), Parameters(()))
            # Gray levels do not include 1, so most data sets need only their first samples read.
            has_indices = 1 in values and values[-1] < MAX_LABELS
            if (has_indices and (n_labels or 0) <= CUSTOMARY_IGNORE) or (values % 1).any():
                return None
        if not np.setdiff1d(values, [self._ignore or IGNORE_INDEX, IGNORE_INDEX]).size:
            return None
        return resolve_truth_ids(values, ignore, n_labels, "truth")

    def _renumber_labels(self, sample: Sample) -> Sample:
        """Return ``sample`` with its hard labels as indices, if they use the truths' class ids."""
        if self._class_ids is None or sample.labels is None:
            return sample
        values = as_real_array(sample.labels, "labels")
        labels = self._class_ids.to_labels(values)
        if ((labels == IGNORE_INDEX) & (values != sample.ignore)).any():
            return sample
        return replace(
            sample, labels=labels, n_labels=len(self._class_ids.ids), ignore=IGNORE_INDEX
        )


def _read_truth(sample: Sample) -> Array:
    """Return ``sample.truth`` as an array, with ``IGNORE_INDEX`` on its masked elements."""
    truth = round_labels(as_real_array(sample.truth, "truth"))
    if np.ma.is_masked(sample.truth):
        return np.where(np.ma.getmask(sample.truth), np.int8(IGNORE_INDEX), truth)
    return truth


@contextmanager
def _name_errors(sample: object, index: int) -> Iterator[None]:
    if not isinstance(sample, Sample):
        raise FieldwiseError(f"sample {index} is a {type(sample).__name__}. Wrap it in Sample.")
    with prefix_errors(sample.name or f"sample {index}"):
        yield


@contextmanager
def open_dataset(samples: Iterable[Sample], ignore: Ignore) -> Iterator[Dataset]:
    """Yield ``samples`` as a ``Dataset``. Unless it has a length and indexing, copy it to disk."""
    is_sequence = isinstance(samples, Sized) and hasattr(samples, "__getitem__")
    if not (is_sequence or isinstance(samples, Iterable)):
        raise FieldwiseError(
            f"samples must be a sequence or an iterable of Sample, not {type(samples).__name__}."
        )
    with ExitStack() as stack:
        sequence: Any = samples
        if not is_sequence:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="fieldwise-"))
            sequence = _SpooledSamples(samples, Path(directory))
        if not len(sequence):
            raise FieldwiseError(
                "samples is empty, so there are no samples to learn from or score."
            )
        yield Dataset(sequence, ignore)


class _SpooledSamples:
    """The samples of an iterable, each pickled to a file in the private ``directory``."""

    def __init__(self, samples: Iterable[Sample], directory: Path) -> None:
        self._directory = directory
        self._devices: list[Any] = []
        for index, sample in enumerate(samples):
            with _name_errors(sample, index):
                self._devices.append(sample.device)
                values = {field.name: getattr(sample, field.name) for field in fields(sample)}
                for name, value in values.items():
                    if np.ndim(value) and not np.ma.isMaskedArray(value):
                        values[name] = as_real_array(value, name)
            (directory / str(index)).write_bytes(pickle.dumps(values))

    def __len__(self) -> int:
        return len(self._devices)

    def __getitem__(self, index: int) -> Sample:
        sample = Sample(**pickle.loads((self._directory / str(index)).read_bytes()))
        if (device := self._devices[index]) is None:
            return sample
        return replace(sample, image=to_device(np.asarray(sample.image), device))
