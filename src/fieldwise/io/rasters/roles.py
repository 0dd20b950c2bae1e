"""The interpretation of stored samples as an image, scores, labels or a mask, in any format."""

from functools import partial

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.class_ids import count_unique
from fieldwise.core.errors import FieldwiseError
from fieldwise.io.rasters.base import RasterReader
from fieldwise.io.rasters.palettes import GRAY_PALETTE, TRANSPARENT_CODE, is_gray, pack_colors
from fieldwise.io.rasters.views import PixelView

_MIN_SMOOTHED_MAXIMUM = 64
_MAX_GRAY_CLASSES = 64
_MIN_INTERPOLATED_FRACTION = 0.4


class ColorLabelView(PixelView):
    """A color label image. Each value is a color, packed by ``pack_colors``."""


def interpret_samples(reader: RasterReader, role: str) -> RasterReader:
    """Return a view of ``reader`` whose values are valid for the argument ``role`` of ``refine``.

    The ``orientation`` is not applied, since the other inputs determine whether it should be.
    """
    if role == "image":
        return _interpret_image(reader)
    if role == "labels":
        return _interpret_labels(reader)
    if role == "mask":
        return _interpret_mask(reader)
    if role != "probabilities" and reader.headers.get("pillow"):
        raise FieldwiseError(
            f"{reader.path} is a {reader.headers['pillow']} image, which cannot hold {role}. "
            "Save them as .npy or TIFF."
        )
    return _interpret_probabilities(reader) if role == "probabilities" else reader


def get_full_scale(reader: RasterReader) -> int:
    """Return the largest sample that the file can store, or 1 if its dtype is not integral."""
    return reader.max_value or (int(np.iinfo(reader.dtype).max) if reader.dtype.kind in "iu" else 1)


def has_interpolated_values(values: Array) -> bool:
    """Return whether an integer image looks like a mask that was smoothed or resized.

    Interpolation creates values that occur mostly on ramps: strictly between their two neighbors
    along some axis, and at a strict extremum along none. Class ids occur mostly on plateaus.
    """
    distinct, counts = count_unique(values)
    if len(distinct) < 4 or distinct[-1] < _MIN_SMOOTHED_MAXIMUM:
        return False
    if len(distinct) > _MAX_GRAY_CLASSES and distinct[-1] == 255 and distinct[-4] > 240:
        return True
    on_ramp, at_extremum = np.zeros((2, *values.shape), np.bool_)
    for axis in range(values.ndim):
        moved = np.moveaxis(values, axis, 0)
        rises, falls = moved[1:] > moved[:-1], moved[1:] < moved[:-1]
        np.moveaxis(on_ramp, axis, 0)[1:-1] |= (rises[1:] & rises[:-1]) | (falls[1:] & falls[:-1])
        is_extremum = (rises[1:] & falls[:-1]) | (falls[1:] & rises[:-1])
        np.moveaxis(at_extremum, axis, 0)[1:-1] |= is_extremum
    ramp_values, ramp_counts = count_unique(values[on_ramp & ~at_extremum])
    n_interpolated = np.count_nonzero(2 * ramp_counts > counts[distinct.searchsorted(ramp_values)])
    return bool(n_interpolated >= _MIN_INTERPOLATED_FRACTION * len(distinct))


def _interpret_image(reader: RasterReader) -> RasterReader:
    if reader.palette is not None:
        view = PixelView(reader, partial(_look_up_colors, reader.palette))
        has_alpha = reader.palette.shape[1] == 4
        return view.replace(palette=None, max_value=None, color_model="rgb", has_alpha=has_alpha)
    if reader.color_model in ("cmyk", "ycbcr") and reader.dtype == np.uint8:
        view = PixelView(reader, partial(_convert_to_rgb, reader.color_model))
        return view.replace(color_model="rgb", has_alpha=False)
    return reader


def _interpret_labels(reader: RasterReader) -> RasterReader:
    if reader.is_lossy:
        raise FieldwiseError(
            f"{reader.path} has lossy compression, such as JPEG, which alters labels. Save them as "
            "a PNG, or pass a black-and-white mask as probabilities=.",
            parameter="labels",
        )
    if reader.palette is not None and reader.label_axis is None:
        return reader
    if reader.color_model == "bands" and not reader.has_alpha:
        return reader.replace(palette=GRAY_PALETTE) if _is_gray_photo(reader) else reader
    reader = _interpret_image(reader)
    is_colored, _, is_transparent = _inspect_channels(reader)
    if not (is_colored or is_transparent):
        view = PixelView(reader, partial(_take_channel, 0))
        return view.replace(palette=GRAY_PALETTE if reader.dtype == np.uint8 else None)
    if reader.dtype != np.uint8:
        raise FieldwiseError(
            f"{reader.path} has color channels of dtype {reader.dtype}. Expected uint8 colors, "
            "or one channel of class ids."
        )
    return ColorLabelView(reader, partial(_pack_label_colors, reader.has_alpha))


def _interpret_probabilities(reader: RasterReader) -> RasterReader:
    if reader.palette is not None and reader.is_photo:
        if not (is_gray(reader.palette[np.unique(reader.read())])):
            raise FieldwiseError(
                f"{reader.path} has a color palette, so it holds classes. Pass it as labels=.",
                parameter="probabilities",
            )
        reader = _interpret_image(reader)
    if (reader.color_model == "bands" and not reader.has_alpha) or reader.dtype.kind == "f":
        return reader
    is_colored, is_uniform, is_transparent = _inspect_channels(reader)
    if not is_colored:
        # One color that is painted on a transparent layer has its values in the alpha channel.
        return PixelView(reader, partial(_take_channel, -1 if is_uniform and is_transparent else 0))
    if reader.headers.get("pillow"):
        raise FieldwiseError(
            f"{reader.path} is in color, but an image of probabilities must be gray."
        )
    return reader


def _interpret_mask(reader: RasterReader) -> RasterReader:
    if reader.palette is not None and is_gray(reader.palette) and reader.is_photo:
        reader = _interpret_image(reader)
    if reader.color_model != "bands" or reader.has_alpha:
        reader = _interpret_image(reader)
        _, is_uniform, is_transparent = _inspect_channels(reader)
        if is_uniform and is_transparent:
            reader = PixelView(reader, partial(_take_channel, -1))
        else:
            reader = PixelView(reader, partial(_compute_brightness, reader.has_alpha))
    elif len(reader.channel_axes) > 1:
        # The planes of a TIFF may be the slices of a volume.
        reader = reader.replace(label_axis=None)
    threshold = 0.0
    if reader.is_photo and reader.palette is None and reader.dtype.kind == "u":
        values = reader.read()
        if reader.is_lossy or has_interpolated_values(values):
            threshold = values.max() / 2
    return PixelView(reader, partial(_apply_threshold, threshold))


def _is_gray_photo(reader: RasterReader) -> bool:
    return reader.is_photo and reader.dtype == np.uint8 and reader.max_value is None


def _inspect_channels(reader: RasterReader) -> tuple[bool, bool, bool]:
    """Return whether a pixel is colored, all colors are equal, and a pixel is transparent."""
    view = PixelView(reader, np.asarray)
    is_transparent, extremes = False, set()
    for window in view.list_windows():
        values = view.read(window)
        colors = values[..., :-1] if reader.has_alpha else values
        if any((colors[..., k] != colors[..., 0]).any() for k in range(1, colors.shape[-1])):
            return True, False, False
        extremes |= {colors[..., 0].min(), colors[..., 0].max()}
        is_transparent |= reader.has_alpha and not values[..., -1].all()
    return False, len(extremes) == 1, is_transparent


def _take_channel(channel: int, values: Array) -> Array:
    return values[..., channel]


def _look_up_colors(palette: Array, values: Array) -> Array:
    return palette.take(values[..., 0], axis=0, mode="clip")


def _convert_to_rgb(color_model: str, values: Array) -> Array:
    from PIL import Image

    mode = {"cmyk": "CMYK", "ycbcr": "YCbCr"}[color_model]
    pixels = np.ascontiguousarray(values[..., : Image.getmodebands(mode)])
    width = pixels.shape[-2]
    image = Image.frombytes(mode, (width, pixels[..., 0].size // width), pixels.tobytes())
    return np.asarray(image.convert("RGB")).reshape(*values.shape[:-1], 3)


def _pack_label_colors(has_alpha: bool, values: Array) -> Array:
    if not has_alpha:
        return pack_colors(values)
    colors = np.broadcast_to(values[..., :-1], (*values.shape[:-1], 3))
    # Fully transparent pixels are one class, whatever colors they hide.
    return np.where(values[..., -1] == 0, TRANSPARENT_CODE, pack_colors(colors))


def _compute_brightness(has_alpha: bool, values: Array) -> Array:
    if not has_alpha:
        return values.max(axis=-1)
    return values[..., :-1].max(axis=-1) * (values[..., -1] != 0)


def _apply_threshold(threshold: float, values: Array) -> Array:
    """Return where any channel exceeds ``threshold`` in magnitude. NaN does not."""
    return np.asarray(((values > threshold) | (values < -threshold)).any(axis=-1))
