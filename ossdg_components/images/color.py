"""Converting 8-bit images to sRGB."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms


def is_srgb(image: Image.Image, profile: bytes | None) -> bool:
    """Whether :func:`convert_to_srgb` returns the image itself."""
    is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data
    return is_plain and not (profile and _build_transform(profile, image.mode))


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return the image in mode RGB or L, with transparent parts on white."""
    alpha = None
    is_gray = image.mode in ("1", "L", "LA", "La")
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode == "La" else "RGBA")
        alpha = image.getchannel("A")
    mode = "L" if is_gray else "CMYK" if image.mode == "CMYK" else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if profile and (transform := _build_transform(profile, mode)):
        image = transform.apply(image)
    elif mode == "CMYK":
        image = image.convert("RGB")
    if alpha is None:
        return image
    return Image.composite(image, Image.new(image.mode, image.size, "white"), alpha)


@lru_cache(maxsize=16)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if the profile equals sRGB, or is invalid, in which case viewers ignore it."""
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    colors = bytes(level for color in product(range(0, 256, 51), repeat=3) for level in color)
    sample = Image.frombytes("RGB", (216, 1), colors).convert(mode)
    difference = np.asarray(transform.apply(sample), int) - np.asarray(sample.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None
