"""How an image becomes a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

from .._checks import check_choice, check_count
from ..images.decoding import ImageSource, ValueRange, load_image

MAX_IMAGE_SIZE = 2048


@dataclass(frozen=True)
class Preprocessing:
    """An image is resized to a square of ``size`` pixels, scaled to [0, 1] and normalised."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    value_range: ValueRange | None = None
    """The values that become black and white in images of more than 8 bits."""
    resize: Literal["stretch-bilinear"] = "stretch-bilinear"
    """The whole image is kept, with antialiased bilinear resampling, as Pillow computes it."""

    def __post_init__(self) -> None:
        check_count("size", self.size, maximum=MAX_IMAGE_SIZE)
        check_choice("resize", self.resize, ("stretch-bilinear",))
        if len(self.mean) != 3 or len(self.std) != 3 or not min(self.std) > 0:
            raise ValueError(
                f"mean and std must have 3 values, and std be positive, got {self.mean}, {self.std}"
            )

    def load_one(self, source: ImageSource) -> Tensor:
        """Read one image as uint8 ``(3, size, size)``."""
        return load_image(source, self.size, value_range=self.value_range)

    def load(self, paths: Sequence[ImageSource]) -> Tensor:
        """Read images as a uint8 batch."""
        return stack_images([self.load_one(path) for path in paths])

    def normalise(self, pixels: Tensor) -> Tensor:
        """Turn a batch with values from 0 to 255 into the model's channels-last input."""
        mean, std = _get_statistics(self.mean, self.std, pixels.device)
        images = pixels.to(torch.float32, memory_format=torch.channels_last, copy=True)
        return images.sub_(mean).div_(std)


def stack_images(images: Sequence[Tensor]) -> Tensor:
    """Stack ``(C, H, W)`` images into a channels-last batch, the layout that decoding gives."""
    return torch.stack([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)


def _get_statistics(mean: Sequence[float], std: Sequence[float], device: torch.device) -> Tensor:
    # A tensor made while tracing is symbolic, and must not be cached.
    create = _create_statistics if torch.compiler.is_compiling() else _create_cached_statistics
    return create(tuple(mean), tuple(std), device)


def _create_statistics(
    mean: tuple[float, ...], std: tuple[float, ...], device: torch.device
) -> Tensor:
    return torch.tensor((mean, std), device=device).view(2, -1, 1, 1) * 255


_create_cached_statistics = lru_cache(16)(_create_statistics)  # a copy would synchronize the device
