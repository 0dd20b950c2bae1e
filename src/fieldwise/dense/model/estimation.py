"""The estimates that scale relative ``Parameters`` to one image and its scores.

The manual's page "The default model" explains each rule. The constants were chosen on the tuning
splits of the accuracy benchmark.
"""

import math
from dataclasses import astuple, dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array
from fieldwise.dense.model.boundary_sample import COLOR_DISTANCES, BoundarySample
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.statistics import BoundaryStatistics, measure_statistics
from fieldwise.dense.model.terms import Appearance, Smoothness, Term

# Lengths are in pixels. Narrower kernels than those of this stride cost time and gain nothing.
_MIN_STRIDE = 8.0
# Scores with a stride below this are sharp, and are trusted more.
_SHARP_STRIDE, _SHARPNESS_POWER = 5.5, 2.2
# The limit on the change of the margin over one stride, less the stride of a sharp step.
_MAX_MARGIN_CHANGE, _STEP_STRIDE = 3.0, 3.0
# The blur that approximates bilinear interpolation, in blocks of nearest-neighbor upsampling.
_BLOCK_SIGMA = 0.4

# Hard labels whose segments have this width get the values that follow.
_HARD_WIDTH = 10.0
_HARD_STRIDE, _HARD_SIGMA, _HARD_BLUR, _HARD_SLOPE = 8.0, 2.8, 0.67, 4.0
_HARD_COLOR_GAIN = 1.2
_MAX_HARD_WEIGHT = 2.0
# Thinner segments cannot come from coarse scores, so they are trusted like aligned ones.
_THIN_WIDTHS = (3.0, 4.5)

# Where most boundaries border on unknown pixels, the stride is this fraction of the gaps.
_PARTIAL_STRIDE, _PARTIAL_GAIN, _PARTIAL_WEIGHT, _PARTIAL_COLOR_GAIN = 0.3, 3.0, 1.5, 1.3

# Above this alignment, boundaries already lie on image edges, and are trusted up to 4 times more.
_MIN_ALIGNMENT, _ALIGNMENT_POWER, _MAX_TRUST = 1.15, 8.0, 4.0
# That trust fades over this range, in which other boundaries visibly miss their edges.
_DISPLACED_FRACTIONS = (0.12, 0.24)
# Below this range of ``roughness``, scores are flat inside regions, and the trust has this power.
_FLAT_ROUGHNESSES, _FLAT_TRUST_POWER = (0.1, 0.2), 1.5

# Over these ranges of two statistics of noise, the model moves to the values that follow.
_ISOLATED_FRACTIONS, _ROUGHNESSES = (0.02, 0.06), (0.025, 0.05)
# Scores with the stride of white noise are noisy even if no pixel is isolated, provided that they
# are rough enough for the noise to change labels.
_WHITE_NOISE_STRIDES, _WHITE_NOISE_ROUGHNESSES = (2.1, 2.5), (0.2, 0.4)
_NOISY_STRIDE, _NOISY_WEIGHT, _NOISY_CENTERING = 12.0, 0.7, 0.3

# Over this range of ``isolated_step_ratio``, isolated hard labels are objects instead of noise.
_OBJECT_STEP_RATIOS = (1.6, 2.2)
# Noisy hard labels are precise apart from their isolated pixels if ``alignment`` or
# ``line_fraction`` is above its range, and ``boundary_density`` is below its range.
_PRECISE_ALIGNMENTS, _PRECISE_LINE_FRACTIONS = (1.08, 1.18), (0.25, 0.35)
_PRECISE_DENSITIES = (0.12, 0.18)
# In an image, this blur cancels an isolated pixel's margin, but not that of a line of width 1.
_SPECKLE_SIGMA, _SPECKLE_BLUR = 0.6, 0.9
# Over this range of the density of the other boundaries, a higher slope protects thinner segments.
_DETAIL_DENSITIES, _SPECKLE_SLOPES = (0.05, 0.1), (32.0, 128.0)

# The contrast is the largest one up to this many strides on each side of a boundary.
_CONTRAST_DISTANCE = 0.75
_N_COMPONENTS = 5
# Resolving colors finer than the texture gains nothing, and takes a lattice vertex for each pixel.
# The gain falls by this power of the texture, relative to the contrast, above this value.
_MAX_TEXTURE, _TEXTURE_POWER = 0.27, 1.3
# The median contrast hides weaker boundaries, so the gain rises until the variation inside regions
# has this length. It is lower for several channels, whose lattice grows faster with the gain.
_MIN_GRAY_VARIATION, _MIN_COLOR_VARIATION = 0.3, 0.16
# A kernel in a volume covers more pixels, so it can resolve finer differences.
_VOLUME_VARIATION_FACTOR = 2.0
# The limit for noise-free images. It keeps a typical boundary below the guide's ``MAX_MAGNITUDE``.
_MAX_COLOR_GAIN = 100.0


@dataclass(frozen=True, eq=False)
class Estimates:
    """The factors and values that convert relative ``Parameters`` into absolute ones.

    Lengths are in the units of ``spacing``. The fields named as in ``Parameters`` replace those.
    """

    stride: float
    """The factor on all spatial sigmas: the length below which the scores have no detail."""
    image_offset: Array
    image_gain: Array
    appearance_weight: float = 1.0
    """The factor on the compatibility of ``Appearance`` terms."""
    centering_weight: float = 1.0
    """The factor on ``centering``."""
    score_gain: float = 1.0
    score_blur: float = 0.0
    score_sigma: float = 1.0

    def apply(self, parameters: Parameters) -> Parameters:
        """Return the absolute form of ``parameters``. Absolute ones are returned unchanged."""
        if not parameters.relative:
            return parameters
        return replace(
            parameters,
            terms=[self._scale_term(term) for term in parameters.terms],
            relative=False,
            centering=np.multiply(parameters.centering, self.centering_weight),
            centering_sigma=np.multiply(parameters.centering_sigma, self.stride),
            score_gain=self.score_gain,
            score_blur=self.score_blur,
            score_sigma=self.score_sigma,
            image_offset=self.image_offset,
            image_gain=self.image_gain,
        )

    def _scale_term(self, term: Term) -> Term:
        if isinstance(term, Smoothness):
            return replace(term, sigma=np.multiply(term.sigma, self.stride))
        if isinstance(term, Appearance):
            return replace(
                term,
                sigma_space=np.multiply(term.sigma_space, self.stride),
                compatibility=np.multiply(term.compatibility, self.appearance_weight),
            )
        return term


@dataclass
class _ScoreModel:
    """The estimates that depend on the scores, with lengths in pixels."""

    stride: float
    gain: float = 1.0
    blur: float = 0.0
    sigma: float = 1.0
    appearance_weight: float = 1.0
    centering_weight: float = 1.0
    color_gain: float = 1.0


def compute_estimates(sample: BoundarySample, spacing: ArrayLike) -> Estimates:
    """Return the estimates from one image's ``sample``. ``spacing`` has an entry for each axis."""
    spacing = np.asarray(spacing, np.float64)
    batch = BoundarySample(*(field[None] for field in sample.pad_rows(1)))
    statistics = BoundaryStatistics(*(field[0] for field in measure_statistics(batch, spacing)))
    return derive_estimates(statistics, spacing)


def derive_estimates(statistics: BoundaryStatistics, spacing: Array) -> Estimates:
    """Return the estimates from one image's ``statistics``, as NumPy arrays and scalars."""
    pixel_size, offset = float(spacing.min()), np.asarray(statistics.center, np.float64)
    if not statistics.n_profiles:
        # With a single label nothing moves, so the widest and cheapest kernels will do, and the
        # scores are trusted. An untrained network starts here: under centering, or with saturated
        # messages, its gradient through the layer would point away from the first boundary.
        gain = np.zeros((_N_COMPONENTS, len(offset)) if len(statistics.covariance) else len(offset))
        return Estimates(
            4 * _MIN_STRIDE * pixel_size,
            np.zeros_like(offset),
            gain,
            centering_weight=0,
            score_gain=_MAX_TRUST,
        )
    model = _estimate_score_model(statistics)
    stride, pixel_size = _quantize_length(model.stride), pixel_size * float(statistics.pixel_size)
    is_volume = bool(np.count_nonzero(spacing < stride * pixel_size) > 2)
    return Estimates(
        stride * pixel_size,
        offset,
        _estimate_image_gain(statistics, stride, model.color_gain, is_volume),
        _round(model.appearance_weight),
        _round(model.centering_weight),
        _round(model.gain),
        _round(model.blur),
        _quantize_length(model.sigma) * pixel_size,
    )


def _estimate_score_model(statistics: BoundaryStatistics) -> _ScoreModel:
    run_length, slope = float(statistics.run_length), max(float(statistics.slope), 1e-6)
    if statistics.is_partial:
        return _ScoreModel(
            max(_PARTIAL_STRIDE * run_length, _MIN_STRIDE),
            appearance_weight=_PARTIAL_WEIGHT,
            gain=_PARTIAL_GAIN,
            color_gain=_PARTIAL_COLOR_GAIN,
        )
    noise = float(np.interp(statistics.isolated_fraction, _ISOLATED_FRACTIONS, (0, 1)))
    trust = min(
        max(float(statistics.alignment) / _MIN_ALIGNMENT, 1) ** _ALIGNMENT_POWER, _MAX_TRUST
    )
    trust **= _compute_edge_agreement(statistics)
    if is_hard := statistics.boundary_fraction > 0.99:
        noise *= float(np.interp(statistics.isolated_step_ratio, _OBJECT_STEP_RATIOS, (1, 0)))
        model = _model_hard_labels(run_length, slope)
        trust = max(trust, float(np.interp(run_length, _THIN_WIDTHS, (_MAX_TRUST, 1))))
        model.blur /= trust ** (2 * (1 - noise))
    elif statistics.jump_fraction > 0.9:
        model = _model_soft_scores(run_length, slope / run_length, noise)
        model.blur, model.sigma = 1.0, _BLOCK_SIGMA * run_length
    else:
        # Sharp scores may have isolated pixels too, but are flat away from boundaries.
        roughness = float(np.interp(statistics.roughness, _ROUGHNESSES, (0, 1)))
        whiteness = float(np.interp(statistics.stride, _WHITE_NOISE_STRIDES, (1, 0)))
        whiteness *= float(np.interp(statistics.roughness, _WHITE_NOISE_ROUGHNESSES, (0, 1)))
        noise = max(min(noise, roughness), whiteness)
        model = _model_soft_scores(max(float(statistics.stride), 1), slope, noise)
        trust **= float(np.interp(statistics.roughness, _FLAT_ROUGHNESSES, (_FLAT_TRUST_POWER, 1)))
    model.gain *= trust ** (1 - noise)
    # Noise is removed by the local class average, which centering would cancel.
    model.stride = max(model.stride, _MIN_STRIDE, noise * _NOISY_STRIDE)
    model.appearance_weight *= 1 + noise * (_NOISY_WEIGHT - 1)
    model.centering_weight *= 1 + noise * (_NOISY_CENTERING - 1)
    if is_hard and noise:
        # The local class average would also erode the thin structures of precise labels.
        speckle_model = _model_speckle(statistics, slope)
        return _interpolate_models(model, speckle_model, _estimate_precision(statistics))
    return model


def _estimate_precision(statistics: BoundaryStatistics) -> float:
    """Return 1 if the boundaries are sparse, and follow image edges or thin lines; at least 0."""
    alignment = np.interp(statistics.alignment, _PRECISE_ALIGNMENTS, (0, 1))
    thinness = np.interp(statistics.line_fraction, _PRECISE_LINE_FRACTIONS, (0, 1))
    sparsity = np.interp(statistics.boundary_density, _PRECISE_DENSITIES, (1, 0))
    return float(max(alignment * _compute_edge_agreement(statistics), thinness) * sparsity)


def _compute_edge_agreement(statistics: BoundaryStatistics) -> float:
    """Return 1 if few boundaries miss a sharp image edge nearby, and down to 0 if many do."""
    return float(np.interp(statistics.displaced_fraction, _DISPLACED_FRACTIONS, (1, 0)))


def _model_speckle(statistics: BoundaryStatistics, slope: float) -> _ScoreModel:
    """Remove the isolated pixels of hard labels, and trust the other labels."""
    detail_density = statistics.boundary_density * (1 - statistics.isolated_fraction)
    target_slope = max(
        float(np.interp(detail_density, _DETAIL_DENSITIES, _SPECKLE_SLOPES)),
        float(np.interp(statistics.line_fraction, _PRECISE_LINE_FRACTIONS, _SPECKLE_SLOPES)),
    )
    return _ScoreModel(_MIN_STRIDE, target_slope / slope, _SPECKLE_BLUR, _SPECKLE_SIGMA)


def _interpolate_models(first: _ScoreModel, second: _ScoreModel, weight: float) -> _ScoreModel:
    """Return the geometric mean of each field, in which ``second`` has ``weight``."""
    pairs = zip(astuple(first), astuple(second), strict=True)
    return _ScoreModel(*(a ** (1 - weight) * b**weight for a, b in pairs))


def _model_soft_scores(stride: float, slope: float, noise: float) -> _ScoreModel:
    """Scale down coarse scores that are overconfident, and scale up sharp ones without noise."""
    overconfidence = max(slope * (stride - _STEP_STRIDE) / _MAX_MARGIN_CHANGE, 1)
    sharpness = max(_SHARP_STRIDE / stride, 1) ** (_SHARPNESS_POWER * (1 - noise))
    return _ScoreModel(stride, gain=sharpness / overconfidence)


def _model_hard_labels(width: float, slope: float) -> _ScoreModel:
    """Soften hard labels, and let color move the boundaries of wider segments further."""
    scale = math.sqrt(width / _HARD_WIDTH)
    weight = min(max(width / _HARD_WIDTH, 1), _MAX_HARD_WEIGHT)
    return _ScoreModel(
        _HARD_STRIDE * scale,
        gain=_HARD_SLOPE / slope,
        blur=_HARD_BLUR,
        sigma=_HARD_SIGMA * scale,
        appearance_weight=weight,
        centering_weight=math.sqrt(weight),
        color_gain=_HARD_COLOR_GAIN * math.sqrt(weight),
    )


def _estimate_image_gain(
    statistics: BoundaryStatistics, stride: float, factor: float, is_volume: bool
) -> Array:
    """Return the gain under which a typical boundary's color difference has length ``factor``.

    It is lower if the image's texture is nearly as strong as its contrast, and higher if the
    regions are so uniform that much weaker boundaries are visible too.
    """
    is_near = max(_CONTRAST_DISTANCE * stride, 1) >= COLOR_DISTANCES
    contrast = np.asarray(statistics.contrast[is_near].max(axis=0), np.float64)
    scale = contrast * math.sqrt(np.count_nonzero(contrast))
    gain = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 1e-300)
    texture = float(np.linalg.norm(statistics.texture * gain))
    variation = statistics.interior_variation[is_near[1:]][-1]
    min_factor = _compute_min_factor(variation, gain, is_volume)
    if n_channels := len(statistics.covariance):
        components = np.linalg.eigh(statistics.covariance.astype(np.float64))[1].T[::-1]
        components = components[:_N_COMPONENTS]
        # An eigenvector's sign is arbitrary, but the lattice depends on it.
        largest = np.take_along_axis(components, np.abs(components).argmax(1)[:, None], 1)
        gain = np.sign(largest) * components * gain
        texture *= math.sqrt(_N_COMPONENTS / n_channels)
    # Scribbles have no boundaries between labels, so their contrast measures only texture.
    if statistics.is_partial:
        return np.asarray(factor * gain)
    if texture > 1e-9:
        max_factor = (_MAX_TEXTURE / texture) ** _TEXTURE_POWER * (stride / _MIN_STRIDE) ** 0.25
        factor = min(factor, max_factor)
    return np.asarray(max(factor, min_factor) * gain)


def _compute_min_factor(variation: Array, gain: Array, is_volume: bool) -> float:
    """Return the factor on ``gain`` that resolves colors down to each channel's ``variation``."""
    is_used = gain > 0
    target = _MIN_GRAY_VARIATION if is_used.sum() == 1 else _MIN_COLOR_VARIATION
    target *= _VOLUME_VARIATION_FACTOR if is_volume else 1
    length = math.hypot(*variation[is_used] * gain[is_used])
    return target / max(length, target / _MAX_COLOR_GAIN)


def _quantize_length(length: float) -> float:
    """Round to a power of 2^(1/4), so that similar images share cached lattices and blurs."""
    return _round(2 ** (round(4 * math.log2(length)) / 4))


def _round(value: float) -> float:
    """Round to 3 significant digits, so that rounding errors in the scores rarely matter."""
    return float(f"{value:.3g}")
