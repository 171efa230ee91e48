"""Embedding class names in the feature space of an image-text model."""

from .encoder import TextEncoder

__all__ = ["TextEncoder"]
