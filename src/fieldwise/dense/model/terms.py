"""The pairwise terms of a dense CRF: a Gaussian kernel times a label compatibility."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_read_only, as_real_array, validate_choice
from fieldwise.core.errors import FieldwiseError
from fieldwise.dense.model.compatibility import Compatibility, validate_compatibility
from fieldwise.dense.model.domain import Domain
from fieldwise.dense.model.features import Features
from fieldwise.dense.model.permutohedral import NORMALIZATIONS


def freeze_array(array: Array) -> Any:
    """Return ``array`` as a number or nested tuples, which are immutable and hashable."""
    if array.ndim > 1:
        return tuple(map(freeze_array, array))
    return tuple(array.tolist()) if array.ndim else array.item()


class Term(ABC):
    """The base class of pairwise terms. A subclass defines the features of its kernel."""

    compatibility: ArrayLike
    normalization: str

    def __post_init__(self) -> None:
        self._store_array("compatibility", validate_compatibility(self.compatibility))
        validate_choice(self.normalization, "normalization", NORMALIZATIONS)

    @abstractmethod
    def build_features(self, domain: Domain) -> Features:
        """Return the term's features at the points of ``domain``."""

    def _store_array(self, name: str, values: Array) -> None:
        object.__setattr__(self, name, freeze_array(np.asarray(values)))

    def _store_sigma(self, name: str) -> None:
        sigma = as_real_array(getattr(self, name), name).astype(np.float64)
        if sigma.ndim > 1 or sigma.size == 0 or not (np.isfinite(sigma) & (sigma > 0)).all():
            raise FieldwiseError(
                f"{name} must be a positive, finite number or a list of them, not {sigma.tolist()}."
            )
        self._store_array(name, sigma)

    def _store_transform(self, transform: ArrayLike | None) -> None:
        if transform is not None:
            matrix = as_real_array(transform, "transform").astype(np.float64)
            if matrix.ndim != 2 or matrix.size == 0 or not np.isfinite(matrix).all():
                raise FieldwiseError("transform must be a matrix of finite numbers.")
            self._store_array("transform", matrix)


@dataclass(frozen=True)
class Smoothness(Term):
    """Nearby pixels tend to share a label.

    Parameters
    ----------
    sigma : float or array of shape (n_spatial_axes,)
        The kernel's width in pixels, or in the units of ``spacing``.
    compatibility : float, or array of shape (n_labels,) or (n_labels, n_labels)
        A Potts weight, a Potts weight for each label (positive smooths in both), or a symmetric
        matrix of the cost of each pair of labels.
    transform : array of shape (n_features, n_spatial_axes), optional
        A matrix that multiplies the position, in axis order, after the division by ``sigma``.
    normalization : {"symmetric", "none", "before", "after"}
        How the kernel is divided by its row sums, as in ``gaussian_filter``.

    Raises
    ------
    FieldwiseError
        If ``sigma`` is not positive and finite, or ``compatibility`` is not finite and symmetric.

    Examples
    --------
    >>> Smoothness(sigma=(1, 3), compatibility=2).sigma
    (1.0, 3.0)
    """

    sigma: ArrayLike
    compatibility: ArrayLike
    _: KW_ONLY
    transform: ArrayLike | None = None
    normalization: str = "symmetric"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store_sigma("sigma")
        self._store_transform(self.transform)

    def build_features(self, domain: Domain) -> Features:
        return domain.build_position_features(self.sigma, "sigma").apply_transform(self.transform)


@dataclass(frozen=True)
class Appearance(Term):
    """Nearby pixels of similar color tend to share a label.

    Parameters
    ----------
    sigma_space : float or array of shape (n_spatial_axes,)
        As ``sigma`` in ``Smoothness``.
    sigma_color : float or array of shape (n_channels,)
        The kernel's width in the image's own units, or in those of ``intensity_range`` where that
        is set.
    compatibility, normalization
        As in ``Smoothness``.
    transform : array of shape (n_features, n_spatial_axes + n_channels), optional
        A matrix that multiplies (position, color) after the division by the sigmas. With fewer
        rows than columns, it projects many channels down to at most 16 features.

    Raises
    ------
    FieldwiseError
        If a sigma is not positive and finite, or ``compatibility`` is not finite and symmetric.

    Examples
    --------
    >>> Appearance(sigma_space=80, sigma_color=13, compatibility=10).sigma_color
    13.0
    """

    sigma_space: ArrayLike
    sigma_color: ArrayLike
    compatibility: ArrayLike
    _: KW_ONLY
    transform: ArrayLike | None = None
    normalization: str = "symmetric"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store_sigma("sigma_space")
        self._store_sigma("sigma_color")
        self._store_transform(self.transform)

    def build_features(self, domain: Domain) -> Features:
        positions = domain.build_position_features(self.sigma_space, "sigma_space")
        colors = domain.build_color_features(
            self.sigma_color, keep_alpha=self.transform is not None
        )
        return positions.concatenate(colors).apply_transform(self.transform)


@dataclass(frozen=True, eq=False)
class Gaussian(Term):
    """Points with similar features tend to share a label.

    Parameters
    ----------
    features : array of shape (..., n_features)
        From 1 to 16 features for each point, already divided by their sigmas. They are copied.
    compatibility, normalization
        As in ``Smoothness``.

    Raises
    ------
    FieldwiseError
        If ``features`` is not numeric, or ``compatibility`` is not finite and symmetric.

    Examples
    --------
    >>> Gaussian(np.zeros((100, 3)), compatibility=4).features.shape
    (100, 3)
    """

    features: ArrayLike
    compatibility: ArrayLike
    _: KW_ONLY
    normalization: str = "symmetric"

    def __post_init__(self) -> None:
        super().__post_init__()
        features = np.array(as_real_array(self.features, "features"), order="C")
        object.__setattr__(self, "features", as_read_only(features))

    def build_features(self, domain: Domain) -> Features:
        return domain.build_explicit_features(np.asarray(self.features))


@dataclass(frozen=True, eq=False)
class Pairwise:
    """A term bound to the points and labels of one model."""

    features: Features
    compatibility: Compatibility
    normalization: str


def bind_terms(terms: Iterable[Term], domain: Domain, n_labels: int) -> tuple[Pairwise, ...]:
    """Return ``terms`` with their features at the points of ``domain``, for ``n_labels``."""
    return tuple(
        Pairwise(
            domain.build_term_features(term.build_features),
            Compatibility.from_values(term.compatibility, n_labels),
            term.normalization,
        )
        for term in terms
    )
