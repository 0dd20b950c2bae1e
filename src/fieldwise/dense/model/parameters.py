"""``Parameters``: everything that determines a refinement, apart from its data."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import (
    as_real_array,
    validate_choice,
    validate_integer,
    validate_non_negative,
)
from fieldwise.core.errors import FieldwiseError
from fieldwise.dense.model.compatibility import MAX_COST
from fieldwise.dense.model.parameter_file import read_parameters, write_parameters
from fieldwise.dense.model.terms import Appearance, Smoothness, Term, freeze_array

UPDATES = ("concave", "cccp", "parallel")
PRESETS = {
    "pydensecrf": (Smoothness(3, 3), Appearance(80, 13, 10), 5),
    "deeplab": (Smoothness(1, 3), Appearance(67, 3, 4), 10),
    "irn": (Smoothness(3, 3), Appearance(50, 5, 10), 10),
    "cutler": (Smoothness(3, 7), Appearance(50, 5, 10), 10),
    "deepmedic": (Smoothness(3, 3), Appearance((17, 12, 10), (4.5, 3.5), 5), 2),
}
_INTENSITY_RANGE = 255
_MAX_FLOAT = float(np.finfo(np.float64).max)
_MIN_FLOAT = float(np.finfo(np.float64).tiny)
# For each numeric field: the allowed numbers of axes, the minimum and the maximum.
_NUMERIC_FIELDS = {
    "unary_scale": ((0, 1), 1 / MAX_COST, MAX_COST),
    "unary_bias": ((0, 1), -MAX_COST, MAX_COST),
    "unary_weights": ((2,), -1e38, 1e38),
    "centering": ((0, 1), -MAX_COST, MAX_COST),
    "centering_sigma": ((0, 1), _MIN_FLOAT, _MAX_FLOAT),
    "score_gain": ((0,), 1e-8, 1e8),
    "score_blur": ((0,), 0, 1),
    "score_sigma": ((0, 1), _MIN_FLOAT, _MAX_FLOAT),
    "image_offset": ((0, 1), -_MAX_FLOAT, _MAX_FLOAT),
    "image_gain": ((0, 1, 2), -_MAX_FLOAT, _MAX_FLOAT),
}
_ESTIMATED_FIELDS = ("score_gain", "score_blur", "score_sigma", "image_gain", "intensity_range")


@dataclass(frozen=True)
class Parameters:
    """The terms that ``refine`` uses, how it prepares its inputs, and how it iterates.

    Parameters
    ----------
    terms : sequence of Term
        Any number of ``Smoothness``, ``Appearance`` and ``Gaussian`` terms.
    max_iter, tol, update
        As in ``mean_field``.
    intensity_range : float, optional
        If set, the image is scaled so that its range, without outliers and masked pixels, spans
        this much. Color sigmas then mean the same for any dtype and exposure.
    confidence : float
        The probability that a hard label is right, between 0.5 and 1.
    unary_scale, unary_bias : float or array of shape (n_labels,)
        The calibrated logits are ``unary_scale * log_probability + unary_bias``.
    unary_weights : array of shape (n_labels, n_features), optional
        The logistic regression that converts ``features=`` into logits.
    relative : bool
        If true, these parameters are a template that is scaled to each input. Spatial sigmas are
        multiples of the scores' estimated stride, color sigmas are multiples of the image's
        contrast across label boundaries, and the ``score_*`` and ``image_*`` fields are estimated.
    centering : float or array of shape (n_labels,)
        This multiple of the initial marginals, blurred by ``centering_sigma``, is subtracted from
        the logits. It cancels the part of the messages that erodes thin structures. Keep it below
        the sum of the terms' weights, or the labels invert.
    centering_sigma, score_sigma : float or array of shape (n_spatial_axes,)
        Widths of Gaussian blurs, in the units of ``spacing``.
    score_gain, score_blur : float
        Calibrated logits z become ``score_gain * (z + score_blur * (blur(z, score_sigma) - z))``.
    image_offset, image_gain : float or array of shape (n_channels,), optional
        With ``image_gain``, ``Appearance`` compares ``(image - image_offset) * image_gain``,
        clipped to ±500. A gain of shape ``(n_components, n_channels)`` projects the channels.

    Raises
    ------
    FieldwiseError
        If a value is out of range, or two fields are for different numbers of labels.

    Examples
    --------
    >>> parameters = Parameters([Smoothness(3, 3), Appearance(80, 13, 10)], max_iter=10)
    >>> parameters.terms[1].sigma_color, parameters.relative
    (13.0, False)
    """

    terms: Sequence[Term]
    max_iter: int = 5
    _: KW_ONLY
    tol: float = 0.0
    update: str = "concave"
    intensity_range: float | None = None
    confidence: float = 0.7
    unary_scale: ArrayLike = 1.0
    unary_bias: ArrayLike = 0.0
    unary_weights: ArrayLike | None = None
    relative: bool = False
    centering: ArrayLike = 0.0
    centering_sigma: ArrayLike = 1.0
    score_gain: float = 1.0
    score_blur: float = 0.0
    score_sigma: ArrayLike = 1.0
    image_offset: ArrayLike | None = None
    image_gain: ArrayLike | None = None

    def __post_init__(self) -> None:
        validated = {
            "terms": validate_terms(self.terms),
            "max_iter": validate_integer(self.max_iter, "max_iter"),
            "tol": validate_non_negative(self.tol, "tol"),
            "update": validate_choice(self.update, "update", UPDATES),
            "intensity_range": validate_intensity_range(self.intensity_range),
            "confidence": validate_non_negative(self.confidence, "confidence"),
        }
        for name, limits in _NUMERIC_FIELDS.items():
            if (value := getattr(self, name)) is not None or getattr(Parameters, name) is not None:
                validated[name] = _validate_numbers(value, name, *limits)
        for name, value in validated.items():
            object.__setattr__(self, name, value)
        self._check_consistency()

    def _check_consistency(self) -> None:
        if not 0.5 < self.confidence < 1:
            raise FieldwiseError(f"confidence must lie between 0.5 and 1, not {self.confidence}.")
        if len(self._label_counts) > 1:
            raise FieldwiseError(
                "Each compatibility, unary_scale, unary_bias, unary_weights and centering must be "
                f"for the same number of labels, but they are for {sorted(self._label_counts)}."
            )
        if not isinstance(self.relative, bool):
            raise FieldwiseError(f"relative must be True or False, not {self.relative!r}.")
        if self.image_gain is None and self.image_offset is not None:
            raise FieldwiseError("image_offset needs an image_gain, such as 1.")
        for name in _ESTIMATED_FIELDS if self.relative else ():
            if getattr(self, name) != getattr(Parameters, name):
                raise FieldwiseError(
                    f"{name} cannot be set with relative=True, which estimates it from each input. "
                    "Change it in result.parameters instead."
                )

    @cached_property
    def _label_counts(self) -> set[int]:
        values = [self.unary_scale, self.unary_bias, self.unary_weights, self.centering]
        values += [term.compatibility for term in self.terms]
        return {len(value) for value in values if isinstance(value, tuple)}

    @property
    def n_labels(self) -> int | None:
        """The number of labels that these parameters are for, or None if they suit any."""
        return min(self._label_counts, default=None)

    @property
    def is_calibrated(self) -> bool:
        """Whether ``unary_scale`` or ``unary_bias`` changes the scores."""
        return bool(np.any(np.not_equal(self.unary_scale, 1)) or np.any(self.unary_bias))

    @classmethod
    def automatic(cls) -> Parameters:
        """Return the relative parameters that ``refine`` uses when it is given none.

        Examples
        --------
        >>> from dataclasses import replace
        >>> replace(Parameters.automatic(), max_iter=10).relative
        True
        """
        terms = [Smoothness(0.2, 4.8), Appearance(1.7, 0.24, 5)]
        return cls(terms, relative=True, centering=6, centering_sigma=1.25)

    @classmethod
    def default(cls, spacing: ArrayLike = 1, hard_labels: bool = False) -> Parameters:
        """Return fixed parameters for photos, which do not adapt as ``automatic`` does.

        Spatial sigmas are multiples of the finest ``spacing``. ``hard_labels`` selects a stronger
        ``Appearance`` term, since such labels are as confident at boundaries as inside.
        """
        pixel = float(np.asarray(spacing).min())
        appearance = Appearance(25 * pixel, 8, 10) if hard_labels else Appearance(30 * pixel, 5, 3)
        return cls([Smoothness(2 * pixel, 2), appearance], intensity_range=_INTENSITY_RANGE)

    @classmethod
    def preset(cls, name: str) -> Parameters:
        """Return the parameters of published code: pydensecrf, deeplab, irn, cutler or deepmedic.

        Examples
        --------
        >>> Parameters.preset("deeplab").max_iter
        10
        """
        smoothness, appearance, max_iter = PRESETS[validate_choice(name, "preset", PRESETS)]
        return cls([smoothness, appearance], max_iter, intensity_range=_INTENSITY_RANGE)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write these parameters to ``path`` as JSON, atomically.

        Raises
        ------
        FieldwiseError
            If there is a ``Gaussian`` term, whose features belong to one image.
        """
        write_parameters(Path(path), self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Parameters:
        """Read a file that ``save`` wrote, in this release or an earlier one.

        Raises
        ------
        FieldwiseError
            If the file is not valid, or is of a later version.
        """
        return read_parameters(Path(path), cls)


def validate_terms(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Return ``terms`` as a tuple, or raise an error if one is not a ``Term``."""
    if isinstance(terms, Iterable):
        terms = tuple(terms)
        if all(isinstance(term, Term) for term in terms):
            return terms
    raise FieldwiseError("terms must be a list of Smoothness, Appearance or Gaussian terms.")


def validate_intensity_range(value: float | None) -> float | None:
    """Return ``value`` as a positive float, or None if it is None."""
    if value is not None and validate_non_negative(value, "intensity_range") == 0:
        raise FieldwiseError("intensity_range must be positive, or None for the image's own units.")
    return value and float(value)


def _validate_numbers(
    values: ArrayLike, name: str, allowed_ndims: tuple[int, ...], minimum: float, maximum: float
) -> object:
    array = as_real_array(values, name).astype(np.float64)
    if array.ndim not in allowed_ndims or array.size == 0:
        expected = " or ".join(("a number", "a vector", "a matrix")[ndim] for ndim in allowed_ndims)
        raise FieldwiseError(f"{name} must be {expected}, but its shape is {array.shape}.")
    if not minimum <= array.min() <= array.max() <= maximum:
        raise FieldwiseError(f"{name} must lie between {minimum:g} and {maximum:g}.")
    return freeze_array(array)
