"""Preprocessing of the image into the guide that ``Appearance`` terms compare."""

from typing import Any

import numpy as np

from fieldwise.core.checks import find_first_index
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.tensors import convert_like, get_namespace, is_tensor, to_host
from fieldwise.dense.model.domain import Domain, broadcast_vector, create_non_finite_error
from fieldwise.dense.model.operations import cast_array
from fieldwise.dense.model.parameters import Parameters

# A value this far from the offset resembles no pixel near a boundary, so clipping it is harmless.
# It keeps outliers and no-data values within the range of float32 features.
MAX_MAGNITUDE = 500.0


def prepare_image(
    image: Any,
    domain: Domain,
    parameters: Parameters,
    dtype: type = np.float32,
) -> Any:
    """Return ``clip((image - image_offset) * image_gain)`` in ``dtype``.

    ``image`` is a NumPy array or a tensor of shape ``(*domain.grid, n_channels)``, and is finite on
    unmasked pixels. It is returned as it is if ``parameters`` has no ``image_gain``.
    """
    if parameters.image_gain is None:
        return image
    values = _scale_image(image, domain, parameters, dtype)
    return cast_array(values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), dtype)


def compute_image_gradient(
    grad_guide: Any, image: Any, domain: Domain, parameters: Parameters
) -> Any:
    """Return the gradient of ``image``, given that of the result of ``prepare_image``."""
    if parameters.image_gain is None:
        return grad_guide
    gradient = grad_guide * (
        abs(_scale_image(image, domain, parameters, np.float32)) <= MAX_MAGNITUDE
    )
    gain = convert_like(np.asarray(parameters.image_gain), gradient)
    if gain.ndim < 2:
        return gradient * gain
    return get_namespace(gradient).einsum("...k,kc->...c", gradient, gain)


def _scale_image(image: Any, domain: Domain, parameters: Parameters, dtype: type) -> Any:
    """Return ``(image - image_offset) * image_gain``, in ``dtype`` or a wider one."""
    namespace, n_channels = get_namespace(image), image.shape[-1]
    gain = np.asarray(parameters.image_gain)
    offset = 0 if parameters.image_offset is None else parameters.image_offset
    if gain.ndim and gain.shape[-1] != n_channels:
        raise FieldwiseError(
            f"parameters.image_gain is for {gain.shape[-1]} channels, but image has {n_channels}.",
            parameter="parameters",
        )
    magnitudes = np.abs(gain[gain != 0])
    if not np.all((magnitudes > 1e-30) & (magnitudes < 1e30)):
        dtype = np.float64
    fits_float32 = image.itemsize < 4 or image.dtype == namespace.float32
    values = cast_array(image, dtype if fits_float32 else np.float64)
    if domain.mask is not None:
        values = namespace.where(convert_like(domain.mask[..., None], values), values, 0)

    def tile_vector(vector: Any, name: str) -> Any:
        # NumPy broadcasts along whole image rows several times faster than along a few channels.
        vector = broadcast_vector(vector, n_channels, name, "channels")
        return convert_like(np.tile(vector, (image.shape[-2], 1)), values)

    with np.errstate(over="ignore", invalid="ignore"):
        # Narrowing after the subtraction keeps small differences between large values.
        values = cast_array(values - tile_vector(offset, "image_offset"), dtype)
        if not gain.all():
            values = namespace.nan_to_num(values)
        if gain.ndim < 2:
            values *= tile_vector(gain, "image_gain")
        else:
            # Unlike a matrix product, einsum gives the same sums on any number of threads.
            projected = namespace.einsum("...c,kc->...k", values, convert_like(gain, values))
            values = namespace.nan_to_num(projected)
    return values


def check_finite_image(image: Any, domain: Domain) -> None:
    """Raise an error if ``image`` has NaN or an infinity at an unmasked pixel of ``domain``."""
    if not (image.is_floating_point() if is_tensor(image) else image.dtype.kind == "f"):
        return
    if not (is_finite := get_namespace(image).isfinite(image)).all():
        is_invalid = ~to_host(is_finite.all(-1)) & (True if domain.mask is None else domain.mask)
        if is_invalid.any():
            pixel = domain.to_untiled_index(find_first_index(is_invalid))
            raise create_non_finite_error("image", pixel)
