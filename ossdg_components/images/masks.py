"""Reading mask files, aligned with their images."""

import math
import os
from functools import lru_cache
from os import PathLike
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from .opening import TRANSPOSITIONS, decode_file, open_file, read_orientation
from .sources import (
    ENCODED_TYPES,
    ImageSource,
    convert_to_array,
    describe_source,
    report_read_errors,
    resolve_source,
)

_MAX_CLASS_INDEX, _VOID_INDEX = 63, 255
_MAX_COLOR_COUNT = 256
_MIN_BORDER_FRACTION = 0.9
_ASPECT_RATIO_TOLERANCE = 0.04


def load_mask(
    path: str | PathLike[str], size: int | None = None, *, image: ImageSource | None = None
) -> Tensor:
    """Read a file as a foreground mask.

    In a greyscale mask, the values above half of the brightest one are foreground, so files of 0
    and 1 and files of 0 and 255 give the same mask at any bit depth. In a map of class indices or
    colours, everything but the background is foreground. In a file with transparency, the opaque
    pixels are foreground.

    Args:
        path: the mask file.
        size: if given, the mask is resized to ``size`` x ``size`` pixels, without cropping.
        image: the mask's image. If it has an EXIF rotation and the mask was drawn on its stored
            pixels, the mask is rotated with it.

    Returns:
        A boolean tensor of shape :math:`(1, H, W)`, which is true for the foreground.

    Raises:
        ValueError: the file is unreadable, or its orientation relative to ``image`` is ambiguous.

    Example:
        >>> from PIL import Image
        >>> Image.frombytes("L", (3, 1), bytes([0, 255, 255])).save("mask.png")
        >>> load_mask("mask.png")
        tensor([[[False,  True,  True]]])
    """
    with report_read_errors(path), decode_file(path) as (file, values):
        foreground = _find_foreground(file, values)
        orientation = read_orientation(file)
    mask = _transpose(Image.fromarray(foreground).convert("L"), orientation)
    if image is not None:
        mask = _align(mask, orientation, path, image)
    if size is not None:
        mask = mask.resize((size, size), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.asarray(mask) > 127)[None]


def _find_foreground(mask: Image.Image, values: NDArray[np.uint16] | None) -> NDArray[np.bool_]:
    if mask.mode[0] in "IF":
        return _threshold(np.nan_to_num(np.asarray(mask)))
    if mask.has_transparency_data:
        alpha = np.asarray(mask.convert("RGBA").getchannel("A"))
        if alpha.min() <= alpha.max() // 2:
            return np.asarray(alpha > alpha.max() // 2)
    if values is not None:
        return _threshold(values[..., :3].max(2))
    if mask.mode == "1":
        return np.asarray(mask)
    if mask.mode in ("L", "LA"):
        return _threshold(np.asarray(mask.getchannel(0)))
    rgb = mask.convert("RGB")
    channels = np.asarray(rgb)
    red, green, blue = channels.transpose(2, 0, 1)
    brightness = np.maximum(np.maximum(red, green), blue)
    is_gray = np.array_equal(red, green) and np.array_equal(red, blue)
    if mask.mode == "P":
        # Index 0 is the background in a label map, but any color in a quantized picture.
        is_labelled = np.asarray(mask) != 0
        is_label_map = not is_gray or len(mask.getcolors() or ()) == 2
        if not brightness.any() or (is_label_map and _covers_border(~is_labelled)):
            return np.asarray(is_labelled)
    if is_gray:
        return _threshold(brightness)
    if rgb.getcolors(_MAX_COLOR_COUNT) and mask.format != "JPEG":
        if not brightness.all():
            return np.asarray(brightness > 0)
        is_corner_color = (channels == channels[0, 0]).all(2)
        if _covers_border(is_corner_color) and not is_corner_color.all():
            return np.asarray(~is_corner_color)
    if brightness.min() > brightness.max() // 2:  # no dark ground: colored on white
        return np.asarray(np.minimum(np.minimum(red, green), blue) <= 127)
    return np.asarray(brightness > brightness.max() // 2)


def _threshold(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Cut at half of the maximum, or above 0 if the values are class or instance indices."""
    maximum = values.max()
    foreground: NDArray[np.bool_] = values > (max(maximum, 0) / 2)
    if values.dtype.kind == "f" and not np.array_equal(values, values.round()):
        return foreground
    if values.min() == 0 and np.count_nonzero(values) > np.count_nonzero(foreground):
        levels = np.unique(values)
        is_consecutive = maximum != _VOID_INDEX and len(levels) == int(maximum) + 1
        if levels[levels != _VOID_INDEX].max() <= _MAX_CLASS_INDEX or is_consecutive:
            return np.asarray(values > 0)
    return foreground


def _covers_border(region: NDArray[np.bool_]) -> bool:
    border = np.concatenate([region[0], region[-1], region[:, 0], region[:, -1]])
    return bool(border.mean() >= _MIN_BORDER_FRACTION)


def _transpose(mask: Image.Image, orientation: int | None) -> Image.Image:
    return mask.transpose(TRANSPOSITIONS[orientation]) if orientation in TRANSPOSITIONS else mask


def _align(
    mask: Image.Image, mask_orientation: int | None, path: str | PathLike[str], image: ImageSource
) -> Image.Image:
    """Rotate a mask of the stored pixels. Only proportions or a tag show which kind a mask is."""
    (width, height), orientation = _read_geometry(image)
    fits_upright, fits_transposed = (
        _has_proportions(mask.size, size) for size in ((width, height), (height, width))
    )
    if width != height and mask.size in ((width, height), (height, width)):
        fits_upright, fits_transposed = mask.width == width, mask.width == height
    if fits_transposed and not fits_upright:
        if orientation > 4 and mask_orientation in (None, 1):
            return _transpose(mask, orientation)
        raise ValueError(
            f"The mask {path} is {mask.width} x {mask.height}, but its image "
            f"{describe_source(image)} is {width} x {height}. Rotate the mask to match the image."
        )
    if orientation == 1 or mask_orientation is not None:
        return mask
    if orientation > 4 and fits_upright and not fits_transposed:
        return mask
    raise ValueError(
        f"{describe_source(image)} has EXIF orientation {orientation}, and the size of its mask "
        f"{path} does not show whether it was drawn on the stored or on the upright image. Save "
        f"the mask with an EXIF orientation: {orientation} if stored, 1 if upright."
    )


def _has_proportions(size: tuple[int, int], expected: tuple[int, int]) -> bool:
    ratio = size[0] * expected[1] / (size[1] * expected[0])
    return abs(math.log(ratio)) <= _ASPECT_RATIO_TOLERANCE


def _read_geometry(source: ImageSource) -> tuple[tuple[int, int], int]:
    """Return an image's upright size and its EXIF orientation."""
    with report_read_errors(source):
        content = resolve_source(source)
        if isinstance(content, str | PathLike):
            status = os.stat(content)
            version = (status.st_ino, status.st_size, status.st_ctime_ns)
            return _read_file_geometry(os.path.abspath(content), version)
        if isinstance(content, ENCODED_TYPES):
            with open_file(content) as file:
                return _get_geometry(file)
        if isinstance(content, Image.Image):
            return _get_geometry(content)
        height, width = convert_to_array(content).shape[:2]
        return (width, height), 1


@lru_cache(maxsize=1 << 16)
def _read_file_geometry(path: str, version: tuple[int, ...]) -> tuple[tuple[int, int], int]:
    """Cached, because Pillow decodes a whole PNG to look for its EXIF data."""
    with open_file(path) as file:
        return _get_geometry(file)


def _get_geometry(image: Image.Image) -> tuple[tuple[int, int], int]:
    orientation = read_orientation(image) or 1
    is_transposed = orientation > 4 and image.format != "TIFF"  # Pillow gives TIFF's size upright
    return (image.height, image.width) if is_transposed else image.size, orientation
