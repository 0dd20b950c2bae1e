"""PNG, JPEG, BMP, Netpbm, WebP and GIF, through Pillow."""

import io
import math
import re
import threading
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError, TooLargeError, import_extra
from fieldwise.core.memory import require_memory
from fieldwise.dense.model.axes import Shape
from fieldwise.io.rasters.base import RasterOutput, RasterReader
from fieldwise.io.rasters.numpy_format import SequentialReader
from fieldwise.io.rasters.palettes import complete_palette

MAX_PIXELS = 2**31
_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "WEBP", "GIF")
_WRITTEN_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".bmp": "BMP"}
_PNG_BIT_DEPTH_OFFSET = 24
_NETPBM_HEADER_BYTES = 2**12
# Pillow's buffer, its encoded chunks and the array exist at the same time.
_DECODING_COPIES = 3.5
_size_limit_lock = threading.Lock()


class PillowReader(SequentialReader):
    """A decoded image: shape (height, width), or with a last axis of channels."""

    is_photo = True

    def __init__(self, path: Path, values: Array) -> None:
        super().__init__(path, values.shape, values.dtype)
        self._values = values
        self.label_axis = 2 if values.ndim == 3 else None
        self.channel_axes = (self.label_axis,)

    def _decode(self) -> Array:
        return self._values


def open_file(path: Path, role: str) -> RasterReader:
    with path.open("rb") as file:
        image = _read_header(path, file)
        # A phone's JPEG may carry previews as further frames.
        if image.format != "MPO" and (n_frames := getattr(image, "n_frames", 1)) > 1:
            raise FieldwiseError(f"{path} has {n_frames} frames. Save one, or the volume as TIFF.")
        _check_size(path, image)
        values, max_value = _decode_samples(file, image)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        reader = PillowReader(path, values)
        reader.is_lossy = image.format in ("JPEG", "MPO") or _is_lossy_webp(file, image)
    reader.headers, reader.max_value = {"pillow": image.format}, max_value
    reader.orientation = orientation if orientation in range(1, 9) else 1
    if image.mode == "P":
        image.apply_transparency()
        mode = "RGBA" if image.has_transparency_data else "RGB"
        reader.palette = np.array(image.getpalette(mode), np.uint8).reshape(-1, len(mode))
    elif image.mode == "CMYK":
        reader.color_model = "cmyk"
    elif values.ndim == 3:
        reader.color_model = "rgb" if values.shape[2] >= 3 else "bands"
        reader.has_alpha = values.shape[2] in (2, 4)
    return reader


def check_layout(name: str, shape: Shape, dtype: np.dtype) -> None:
    """Raise unless a PNG can hold the array ``name``. ``shape`` omits the channels of an image."""
    if len(shape) != 2:
        raise FieldwiseError(
            f"A PNG holds only 2-D arrays, but {name} has shape {shape}. Write a .npy, .tif or "
            ".nii.gz file instead."
        )
    if dtype not in (np.bool_, np.uint8, np.uint16):
        raise FieldwiseError(
            f"A PNG holds only integers from 0 to 65535, but {name} has dtype {dtype}. Write a "
            ".npy or .tif file instead."
        )
    n_pixels, hint = math.prod(shape), "Write a .tif or .zarr file instead."
    if n_pixels > MAX_PIXELS:
        raise TooLargeError(
            f"{name} has {n_pixels:,} pixels; the limit of a PNG is {MAX_PIXELS:,}. {hint}"
        )
    require_memory(2 * n_pixels * dtype.itemsize, f"Encoding {name} as a PNG", hint)


def write_file(path: Path, output: RasterOutput) -> None:
    """Write labels as a palette PNG, or a 16-bit gray one past 255; other arrays as they are."""
    shape = output.shape if output.name == "labels" else output.grid
    check_layout(output.name, shape, output.values.dtype)
    values = np.asarray(output.with_channel_axis(2).read())
    if values.dtype == np.uint16 and values.ndim == 3:
        encoder = import_extra("imagecodecs", "formats")
        path.write_bytes(encoder.png_encode(np.ascontiguousarray(values)))
        return
    image = Image.fromarray(values)
    if output.name == "labels" and values.dtype == np.uint8:
        image.putpalette(complete_palette(output.palette).tobytes())
    # Given a file descriptor, Pillow's JPEG and BMP encoders do not detect a partial write.
    encoded = io.BytesIO()
    # On labels, run-length matching is 5 times faster than the default, for a third more bytes.
    options = {"compress_type": zlib.Z_RLE} if output.name == "labels" else {}
    image.save(encoded, _WRITTEN_FORMATS[path.suffix.lower()], **options)
    path.write_bytes(encoded.getvalue())


def _read_header(path: Path, file: IO[bytes]) -> ImageFile.ImageFile:
    # Pillow's size limit is a global with no override per call. It is lifted only while the header
    # is parsed, and _check_size applies in its place.
    with _size_limit_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(file, formats=_PILLOW_FORMATS)
        except UnidentifiedImageError as error:
            raise FieldwiseError(
                f"{path} is empty, damaged or in an unsupported format. Use PNG, JPEG, TIFF, "
                "NIfTI, Zarr, .npy or .npz, with the usual suffix."
            ) from error
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _check_size(path: Path, image: Image.Image) -> None:
    n_pixels, hint = image.width * image.height, "Save it as a tiled TIFF, which is read by tiles."
    if n_pixels > MAX_PIXELS:
        raise TooLargeError(f"{path} has {n_pixels:,} pixels; the limit is {MAX_PIXELS:,}. {hint}")
    pixel_bytes = 1 if image.mode in ("1", "L", "P") else 4
    require_memory(_DECODING_COPIES * pixel_bytes * n_pixels, f"Decoding {path}", hint)


def _decode_samples(file: IO[bytes], image: Image.Image) -> tuple[Array, int | None]:
    """Return the samples as stored, and their full-scale value unless it is that of the dtype.

    Pillow rescales samples of other depths to 8 or 16 bits, which would change class ids.
    """
    max_value, is_deep_color = None, False
    if image.format == "PNG" and image.mode not in ("P", "1"):
        file.seek(_PNG_BIT_DEPTH_OFFSET)
        bit_depth = file.read(1)[0]
        max_value = 2**bit_depth - 1 if bit_depth < 8 else None
        is_deep_color = bit_depth == 16 and len(image.getbands()) > 1
    elif image.format == "PPM" and image.mode not in ("1", "F"):
        file.seek(0)
        header = re.sub(rb"#[^\r\n]*", b" ", file.read(_NETPBM_HEADER_BYTES))
        max_value = int(header.split()[3])
        is_deep_color = max_value > 255 and image.mode == "RGB"
        if is_deep_color and header.startswith(b"P6"):
            return _read_deep_ppm(file, image), max_value
    if is_deep_color and image.format == "PNG":
        file.seek(0)
        return import_extra("imagecodecs", "formats").png_decode(file.read()), None
    values = np.asarray(image)
    if max_value is None:
        # Pillow stores True as the byte 255, which is not a valid NumPy boolean.
        return (values.view(np.uint8) != 0 if values.dtype == np.bool_ else values), None
    dtype: Any = np.min_scalar_type(max_value)
    decoded_max = 255 if values.dtype == np.uint8 else 65535
    if max_value == decoded_max:
        return values.astype(dtype, copy=False), None
    return np.rint(values * (max_value / decoded_max)).astype(dtype), max_value


def _read_deep_ppm(file: IO[bytes], image: Any) -> Array:
    """Read a binary PPM of 16-bit samples, of which Pillow would keep only 8 bits."""
    file.seek(image.tile[0].offset)
    samples = np.frombuffer(file.read(), ">u2", 3 * image.width * image.height)
    return samples.reshape(image.height, image.width, 3)


def _is_lossy_webp(file: IO[bytes], image: Image.Image) -> bool:
    """Return whether the RIFF container has a ``VP8`` chunk, as opposed to a lossless ``VP8L``."""
    if image.format != "WEBP":
        return False
    file.seek(12)
    while (header := file.read(8)) and header[:4] not in (b"VP8 ", b"VP8L"):
        size = int.from_bytes(header[4:], "little")
        file.seek(size + size % 2, io.SEEK_CUR)
    return header[:4] == b"VP8 "
