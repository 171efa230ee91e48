"""Decoding images and masks, and caching what is computed from them."""

from .decoding import load_image
from .sources import ImageReadError, ImageSource

__all__ = ["ImageReadError", "ImageSource", "load_image"]
