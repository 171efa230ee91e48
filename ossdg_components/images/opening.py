"""Opening encoded images with Pillow, and reading their orientation."""

import io
import os
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin

from .sources import ENCODED_TYPES, EncodedImage, check_pixel_count

type ImageFileSource = str | os.PathLike[str] | EncodedImage

FILE_TYPES = (str, os.PathLike, *ENCODED_TYPES)
TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The transposition that turns an image upright, by EXIF orientation."""

_MAX_PROFILE_BYTES = 64 << 20
_16_BIT_RAW_MODES = ("RGB;16", "RGBA;16", "RGBX;16")
_SWAPPED_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}


@cache
def _register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


@contextmanager
def open_file(source: ImageFileSource) -> Iterator[ImageFile.ImageFile]:
    """Read a file's header, and check its format and size. No pixels are decoded."""
    _register_heif()
    try:
        image = Image.open(io.BytesIO(source) if isinstance(source, ENCODED_TYPES) else source)
    except ValueError as error:
        if "MAX_TEXT" not in str(error):
            raise
        image = _open_png_with_large_metadata(source)
    with closing(image):
        if image.format == "EPS":
            raise ValueError("EPS is not supported, as Pillow would run it in Ghostscript")
        check_pixel_count(*image.size)
        yield image


@contextmanager
def decode_file(
    source: ImageFileSource, size: int | None = None
) -> Iterator[tuple[Image.Image, NDArray[np.uint16] | None]]:
    """Yield the decoded image and, for 16-bit RGB(A), the values that Pillow reduces to 8 bits.

    A JPEG that is much larger than ``size`` is decoded at 1/2, 1/4 or 1/8 of its scale.
    """
    with open_file(source) as image:
        if size is not None and isinstance(image, JpegImagePlugin.JpegImageFile):
            min_side = (3 * size + 1) // 2 if min(image.size) >= 4 * size else 2 * size
            image.draft(None, (min_side, min_side))
        is_16_bit_rgb = bool(image.tile) and all(
            _get_raw_mode(tile.args)[:-1] in _16_BIT_RAW_MODES for tile in image.tile
        )
        image.load()
        yield image, _read_16_bit_rgb(source, image) if is_16_bit_rgb else None


def read_orientation(image: Image.Image) -> int | None:
    """Return the EXIF orientation, 1 to 8, or None if it is absent or unreadable."""
    with suppress(Exception):  # damaged metadata raises errors of many classes
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation is not None and orientation in range(1, 9):
            return int(orientation)
    return None


def _get_raw_mode(arguments: Any) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _read_16_bit_rgb(source: ImageFileSource, high_bytes: Image.Image) -> NDArray[np.uint16]:
    """Decode again with the byte order swapped, which makes Pillow keep the low bytes."""
    with open_file(source) as low_bytes:
        for index, tile in enumerate(low_bytes.tile):
            mode = _get_raw_mode(tile.args)
            mode = mode[:-1] + _SWAPPED_BYTE_ORDER[mode[-1]]
            arguments = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
            low_bytes.tile[index] = tile._replace(args=arguments)
        values = np.array(high_bytes, np.uint16)
        values <<= 8
        values += np.asarray(low_bytes)
        return values


def _open_png_with_large_metadata(source: ImageFileSource) -> ImageFile.ImageFile:
    """Open a PNG without the chunks that exceed Pillow's limit, which is a global setting."""
    content = io.BytesIO(source if isinstance(source, ENCODED_TYPES) else Path(source).read_bytes())
    kept, profile, chunk_type = io.BytesIO(), None, b""
    kept.write(content.read(8))
    chunks = PngImagePlugin.ChunkStream(content)
    while chunk_type != b"IEND":
        chunk_type, _, length = chunks.read()
        data = content.read(length + 4)[:-4]  # without the CRC
        if chunk_type == b"iCCP":
            compressed = data.partition(b"\0")[2][1:]
            profile = zlib.decompressobj().decompress(compressed, _MAX_PROFILE_BYTES)
        elif chunk_type not in (b"zTXt", b"iTXt", b"tEXt"):
            PngImagePlugin.putchunk(kept, chunk_type, data)
    image = Image.open(kept)
    image.info["icc_profile"] = profile
    return image
