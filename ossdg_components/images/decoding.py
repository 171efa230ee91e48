"""Decoding images as a viewer shows them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from .color import convert_to_srgb, is_srgb
from .opening import FILE_TYPES, TRANSPOSITIONS, decode_file, read_orientation
from .sources import (
    ImageReadError,
    ImageSource,
    convert_to_array,
    describe_source,
    hash_image,
    is_single_image,
    quantize_unit_floats,
    report_read_errors,
    resolve_source,
)
from .value_range import (
    ValueRange,
    ValueStatistics,
    check_value_range,
    choose_image_range,
    measure_values,
    scale_to_uint8,
)

__all__ = [
    "DECODER_VERSION",
    "ImageReadError",
    "ImageSource",
    "ValueRange",
    "describe_source",
    "hash_image",
    "is_single_image",
    "load_image",
    "load_images",
    "measure_image",
]

DECODER_VERSION = 2
"""Part of every cache key. Increment it when any image decodes to other pixels."""

_STRIP_PIXELS = 1 << 20
_SAMPLE_SIDE = 1024
_HIGH_DEPTH_TYPES = ("uint16", "int16", "int32", "float")


def load_image(
    path: ImageSource, size: int | None = None, *, value_range: ValueRange | None = None
) -> Tensor:
    """Decode an image to sRGB, with its EXIF rotation applied and transparent parts on white.

    Args:
        path: the image. It can be a file that Pillow reads, of at most 150 megapixels; that file's
            bytes; a PIL image; a uint8 array :math:`(H, W, C)` or :math:`(H, W)`; or a tensor
            :math:`(C, H, W)` that is uint8, or float in :math:`[0, 1]`.
        size: if given, the image is resized to ``size`` x ``size`` pixels, without cropping.
        value_range: the values that become 0 and 255 in an image of more than 8 bits. The default
            is the full range of its type. If its values span less than an eighth of that, the
            default is their own range.

    Returns:
        A uint8 tensor of shape :math:`(3, H, W)`.

    Raises:
        ImageReadError: the image is missing, truncated, too large or not an image.

    Example:
        >>> load_image(torch.rand(1, 48, 64), 32).shape
        torch.Size([3, 32, 32])
    """
    if size is not None and size < 1:
        raise ValueError(f"size must be positive, got {size}")
    if value_range is not None:
        check_value_range(value_range)
    with report_read_errors(path), _decode(path, size, value_range is not None) as raster:
        if raster.is_high_depth:
            value_range = choose_image_range(raster.sample_values(), value_range)
        width, height = raster.upright_size
        is_whole = size is not None and raster.is_srgb
        row_count = height if is_whole else max(_STRIP_PIXELS // width, 1)
        strips = raster.convert_strips(row_count, value_range)
        if size is None:
            pixels = _join_strips(strips, width, height)
        else:
            pixels = np.array(_resize_strips(strips, height, size))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def load_images(
    sources: Sequence[ImageSource], size: int, *, value_range: ValueRange | None = None
) -> Tensor:
    """Read a uint8 batch in channels-last format, on as many threads as torch uses."""

    def load(source: ImageSource) -> Tensor:
        return load_image(source, size, value_range=value_range).permute(1, 2, 0)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return torch.stack(list(pool.map(load, sources))).permute(0, 3, 1, 2)


def measure_image(source: ImageSource) -> ValueStatistics | None:
    """Check that an image decodes, and return its statistics if it has more than 8 bits."""
    with report_read_errors(source), _decode(source, 1, False) as raster:
        return measure_values(raster.sample_values()) if raster.is_high_depth else None


@dataclass(frozen=True)
class _Raster:
    """Decoded pixels as they are stored. An array always has more than 8 bits."""

    pixels: Image.Image | NDArray[Any]
    orientation: int = 1
    profile: bytes | None = None

    @property
    def is_high_depth(self) -> bool:
        return isinstance(self.pixels, np.ndarray) or self.pixels.mode[0] in "IF"

    @property
    def is_srgb(self) -> bool:
        return isinstance(self.pixels, Image.Image) and is_srgb(self.pixels, self.profile)

    @property
    def upright_size(self) -> tuple[int, int]:
        pixels = self.pixels
        width, height = pixels.size if isinstance(pixels, Image.Image) else pixels.shape[1::-1]
        return (height, width) if self.orientation > 4 else (width, height)

    def sample_values(self) -> NDArray[Any]:
        """Return evenly spaced rows and columns, so that a large image is not copied."""
        pixels, stride = self.pixels, -(-max(self.upright_size) // _SAMPLE_SIDE)
        if isinstance(pixels, np.ndarray):
            return np.atleast_3d(pixels)[::stride, ::stride, :3]
        if stride == 1:
            return np.asarray(pixels)
        rows = (pixels.crop((0, y, pixels.width, y + 1)) for y in range(0, pixels.height, stride))
        return np.stack([np.asarray(row)[0, ::stride].copy() for row in rows])

    def convert_strips(
        self, row_count: int, value_range: ValueRange | None
    ) -> Iterator[Image.Image]:
        """Yield the upright image from top to bottom, in mode RGB or L.

        Each conversion copies its input, so it is applied to one strip at a time.
        """
        height = self.upright_size[1]
        for top in range(0, height, row_count):
            strip = self._crop_rows(top, min(top + row_count, height))
            if isinstance(strip, np.ndarray) or self.is_high_depth:
                assert value_range is not None
                strip = Image.fromarray(scale_to_uint8(np.asarray(strip), value_range))
            if self.orientation in TRANSPOSITIONS:
                strip = strip.transpose(TRANSPOSITIONS[self.orientation])
            yield convert_to_srgb(strip, self.profile)

    def _crop_rows(self, start: int, stop: int) -> Image.Image | NDArray[Any]:
        """Return the stored pixels of the upright rows ``start`` to ``stop``."""
        width, height = self.upright_size
        if stop - start == height:
            return self.pixels
        if self.orientation in (3, 4, 7, 8):
            start, stop = height - stop, height - start
        box = (start, 0, stop, width) if self.orientation > 4 else (0, start, width, stop)
        if isinstance(self.pixels, np.ndarray):
            return self.pixels[box[1] : box[3], box[0] : box[2]]
        return self.pixels.crop(box)


@contextmanager
def _decode(source: ImageSource, size: int | None, has_value_range: bool) -> Iterator[_Raster]:
    source = resolve_source(source)
    if isinstance(source, FILE_TYPES):
        with decode_file(source, size) as (image, values):
            pixels = image if values is None else values
            yield _Raster(pixels, read_orientation(image) or 1, _get_profile(image))
    elif isinstance(source, Image.Image):
        yield _Raster(source, read_orientation(source) or 1, _get_profile(source))
    else:
        array = convert_to_array(source)
        # With a value range, a float (H, W) array is read as the float TIFF that it came from.
        is_sensor_array = has_value_range and isinstance(source, np.ndarray) and source.ndim == 2
        if array.dtype.kind == "f" and not is_sensor_array:
            array = quantize_unit_floats(array)
        if array.dtype == np.uint8:
            yield _Raster(Image.fromarray(array))
        elif array.dtype.name.startswith(_HIGH_DEPTH_TYPES):
            yield _Raster(array)
        else:
            raise ValueError(f"the scale of {array.dtype} pixels is ambiguous; convert to uint8")


def _get_profile(image: Image.Image) -> bytes | None:
    profile = image.info.get("icc_profile")
    return profile if isinstance(profile, bytes) else None


def _join_strips(strips: Iterator[Image.Image], width: int, height: int) -> NDArray[np.uint8]:
    pixels, top = np.empty((height, width, 3), np.uint8), 0
    for strip in strips:
        pixels[top : top + strip.height] = np.atleast_3d(np.asarray(strip))
        top += strip.height
    return pixels


def _resize_strips(strips: Iterator[Image.Image], height: int, size: int) -> Image.Image:
    """Resize the rows and then the columns, which is within one level of a single ``resize``."""
    image = next(strips)
    if image.height < height:
        first, image = image, Image.new(image.mode, (size, height))
        top = 0
        for strip in chain([first], strips):
            image.paste(strip.resize((size, strip.height), Image.Resampling.BILINEAR), (0, top))
            top += strip.height
    image = image.resize((size, size), Image.Resampling.BILINEAR)
    return image if image.mode == "RGB" else image.convert("RGB")
