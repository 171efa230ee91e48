"""Random crops, flips and colours for a whole batch, on its device."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .loading import move_to_device
from .preprocessing import stack_images

_MIN_FOREGROUND_FRACTION = 0.01
_MAX_ASPECT_RATIO = 4 / 3
_RGB_TO_YIQ = ((0.299, 0.587, 0.114), (0.596, -0.274, -0.322), (0.211, -0.523, 0.312))


@dataclass(frozen=True)
class Augmentation:
    """Augments each image of a batch independently. A mask follows its image.

    The random parameters are drawn on the host, so one seed gives one result on every device.

    Args:
        size: of the square output.
        crop: the smallest fraction of the area that a crop keeps.
        flip: mirror half of the images.
        colour: the strength of the changes of brightness, contrast, saturation and hue.
        distort: add torchvision's TrivialAugmentWide, which masks cannot follow.
    """

    size: int
    crop: float = 1.0
    flip: bool = False
    colour: float = 0.0
    distort: bool = False

    @property
    def input_size(self) -> int:
        """The size at which to load images, so that the smallest crop needs no upsampling."""
        return round(self.size * min(self.crop**-0.5, 1.5))

    def __call__(self, pixels: Tensor, masks: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Map a uint8 batch and boolean masks to values from 0 to 255, and the matching masks."""
        if self.crop < 1 or self.flip:
            grid = self._sample_grid(len(pixels), pixels.device)
            pixels = _resample(pixels, grid)
            masks = None if masks is None else _resample(masks, grid) > 0.5
        if self.colour:
            pixels = self._jitter_colours(pixels.float())
        if self.distort:
            from torchvision.transforms.v2 import TrivialAugmentWide

            distort = TrivialAugmentWide(fill=255)
            pixels = stack_images([distort(image) for image in pixels.float().round_().byte()])
        if masks is not None:
            # An empty mask would make a blank image the distillation target.
            masks = masks | (masks.float().mean((1, 2, 3), True) < _MIN_FOREGROUND_FRACTION)
        return pixels, masks

    def _sample_grid(self, batch_size: int, device: torch.device) -> Tensor:
        area, aspect, direction, *position = torch.rand(5, batch_size, device="cpu")
        area = self.crop + (1 - self.crop) * area
        # The aspect ratio is limited so that the crop fits inside the image.
        log_aspect = (2 * aspect - 1) * (-area.log()).clamp_max(math.log(_MAX_ASPECT_RATIO))
        extent = (area * torch.stack((log_aspect, -log_aspect)).exp()).sqrt()
        centre = (2 * torch.stack(position) - 1) * (1 - extent)
        if self.flip:
            extent[0] *= torch.where(direction < 0.5, -1, 1)
        steps = (2 * torch.arange(self.size, device="cpu") + 1) / self.size - 1
        columns, rows = move_to_device(centre[..., None] + extent[..., None] * steps, device)
        return torch.stack(torch.broadcast_tensors(columns[:, None], rows[..., None]), -1)

    def _jitter_colours(self, pixels: Tensor) -> Tensor:
        """All changes are linear, so they form one colour matrix and one offset for each image."""
        *factors, hue, grey = torch.rand(5, len(pixels), 1, 1, device="cpu")
        brightness, contrast, saturation = (1 + self.colour * (2 * draw - 1) for draw in factors)
        saturation = saturation * (grey >= self.colour / 4)
        angle = math.pi * self.colour * (2 * hue - 1)
        chroma_cos, chroma_sin = saturation * angle.cos(), saturation * angle.sin()
        one, zero = torch.ones_like(angle), torch.zeros_like(angle)
        entries = one, zero, zero, zero, chroma_cos, -chroma_sin, zero, chroma_sin, chroma_cos
        to_yiq = torch.tensor(_RGB_TO_YIQ, device="cpu")
        matrices = to_yiq.inverse() @ torch.cat(entries, 2).view(-1, 3, 3) @ to_yiq
        # Contrast scales about the mean luminance, which the last row reads from the channel means.
        rows = torch.cat((contrast * matrices, (1 - contrast) * to_yiq[:1]), 1) * brightness
        rows = move_to_device(rows, pixels.device)
        channels = pixels.flatten(2)
        offsets = rows[:, 3:] @ channels.mean(2, keepdim=True)
        return torch.baddbmm(offsets, rows[:, :3], channels).clamp_(0, 255).view(pixels.shape)


def _resample(images: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
