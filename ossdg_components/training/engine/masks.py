"""Finding or computing each training image's mask."""

from pathlib import Path

import torch

from ...data import ImageSet
from ...data.masks import find_mask_files
from ...images.decoding import ValueRange
from ...views import ClipMasker, MaskCache, SaliencyMasker

_MASKERS = {"clip": ClipMasker, "saliency": SaliencyMasker}


def get_mask_directory(masks: str) -> Path | None:
    """Return the directory of the user's own masks, or None if the setting names a masker."""
    if masks == "none":
        raise ValueError("The method needs masks, so masks cannot be 'none'")
    if masks in _MASKERS:
        return None
    if not (directory := Path(masks).expanduser()).is_dir():
        raise ValueError(f"masks must be 'clip', 'saliency', 'none' or a directory, got {masks!r}")
    return directory


def get_mask_files(
    images: ImageSet, masks: str, device: torch.device, value_range: ValueRange | None
) -> list[str]:
    if directory := get_mask_directory(masks):
        return find_mask_files(images, directory)
    cache = MaskCache(_MASKERS[masks]())
    files = cache.files(images.paths, images.names, device=device, value_range=value_range)
    return [str(file) for file in files]
