"""The dense CRF model: unary energies and Gaussian pairwise terms."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_read_only, as_real_array, find_first_index
from fieldwise.core.errors import FieldwiseError
from fieldwise.dense.backends import find_input_device
from fieldwise.dense.backends.filter_cache import FilterCache
from fieldwise.dense.model.axes import ChannelAxis, move_channels_last
from fieldwise.dense.model.domain import Domain
from fieldwise.dense.model.limits import require_inference_memory
from fieldwise.dense.model.parameters import validate_intensity_range, validate_terms
from fieldwise.dense.model.scores import check_label_count, reject_row
from fieldwise.dense.model.terms import Term, bind_terms


class DenseCRF:
    """A random field in which every pair of points interacts through Gaussian kernels.

    The energy of a labeling y is Σᵢ unary[i, yᵢ] plus, for each term and each pair i < j,
    K[i, j] μ(yᵢ, yⱼ). A Potts weight w means μ(a, b) = w [a ≠ b]. The model copies its inputs.
    If they are tensors, inference runs on their device and returns tensors. The model keeps the
    lattices that ``mean_field`` builds, so later calls are faster.

    Parameters
    ----------
    unary : array_like, shape (..., n_labels)
        Unary energies. Lower is more probable, and ``inf`` forbids a label.
    terms : iterable of Smoothness, Appearance or Gaussian
        The pairwise terms.
    image : array_like, optional
        The values that ``Appearance`` compares: the shape of the points, with or without a
        channel axis.
    channel_axis : int, None or "auto"
        The channel axis of ``image``, if it is not the last.
    spacing : array_like, optional
        The distance between pixels along each axis, in the units of the spatial sigmas.
    mask : array_like of bool, optional
        True on the pixels that interact. The others keep their own scores and affect nothing.
    intensity_range : float, optional
        If set, ``image`` is first scaled so that its range, without outliers, has this length.

    Raises
    ------
    FieldwiseError
        If the shapes disagree, or ``unary`` has NaN, -inf or a point with no allowed label.
    TooLargeError
        If the model does not fit in the available memory.

    Examples
    --------
    >>> unary = np.array([[0, 2], [0.5, 0], [0, 2]])
    >>> crf = fw.DenseCRF(unary, [fw.Smoothness(sigma=2, compatibility=3)])
    >>> fw.mean_field(crf).labels
    array([0, 0, 0], dtype=int32)

    References
    ----------
    Krähenbühl and Koltun (2011), arXiv:1210.5644.
    """

    def __init__(
        self,
        unary: ArrayLike,
        terms: Iterable[Term] = (),
        *,
        image: ArrayLike | None = None,
        channel_axis: ChannelAxis = "auto",
        spacing: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        intensity_range: float | None = None,
    ) -> None:
        self._device = find_input_device([unary, image])
        energies = as_real_array(unary, "unary")
        if energies.ndim < 2 or energies.size == 0:
            raise FieldwiseError(
                f"unary has shape {energies.shape}, expected (..., n_labels).", parameter="unary"
            )
        grid, n_labels = energies.shape[:-1], energies.shape[-1]
        check_label_count(n_labels, "The label axis of unary must be its last.")
        self._terms = validate_terms(terms)
        require_inference_memory(grid, n_labels, len(self._terms), copies=2)
        if image is not None:
            if channel_axis == "auto" and np.ndim(image) == len(grid) + 1:
                channel_axis = -1
            image = move_channels_last(image, channel_axis, spacing, len(grid)).copy()
            if image.shape[:-1] != grid:
                raise FieldwiseError(
                    f"unary covers {grid} pixels but image covers {image.shape[:-1]}. The label "
                    "axis of unary must be its last; if channels come first, pass channel_axis=0."
                )
        self._domain = Domain(grid, image, spacing, mask, validate_intensity_range(intensity_range))
        self._unary = as_read_only(
            np.array(energies, np.result_type(energies, np.float32), order="C")
        )
        _check_energies(self._unary, self._domain)
        self._pairwise = bind_terms(self._terms, self._domain, n_labels)
        self._filter_cache = FilterCache()

    @property
    def unary(self) -> Array:
        """The unary energies: a read-only array of shape (..., n_labels)."""
        return self._unary

    @property
    def terms(self) -> tuple[Term, ...]:
        """The pairwise terms."""
        return self._terms

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a labeling."""
        return self._domain.grid

    @property
    def n_labels(self) -> int:
        """The number of labels of each point."""
        return self._unary.shape[-1]

    def __repr__(self) -> str:
        return f"<DenseCRF: {self.shape} points, {self.n_labels} labels, {len(self.terms)} terms>"


def _check_energies(unary: Array, domain: Domain) -> None:
    # Whole-array reductions are many times faster than one along the labels.
    if not (np.isfinite(unary.min()) and np.isfinite(unary.max())):
        invalid = ~np.isfinite(unary.min(axis=-1))
        if (invalid := invalid if domain.mask is None else invalid & domain.mask).any():
            reject_row(unary[find_first_index(invalid)], "unary", find_first_index(invalid))
