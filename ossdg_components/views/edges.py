"""Edge maps as a second view of an image."""

from collections.abc import Sequence
from math import inf, isfinite
from statistics import fmean
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import (
    check_choice,
    check_floating,
    check_fraction,
    check_shape,
    disable_autocast,
    promote_to_float32,
)
from .._fx import trace_as_leaf
from .._modules import unwrap
from ._constants import convert_to_floats, create_channel_constants

# The Sobel response to a step of 10 grey levels in 255. Without this minimum, dividing by the
# strongest edge would turn the rounding noise of a flat image into lines.
_MIN_SOBEL_DIVISOR = 0.16


def _detect_sobel_edges(pixels: Tensor) -> Tensor:
    """Compute kornia's Sobel as shifted sums: its one-channel convolution is slow on a CPU."""
    grey = pixels[:, :1]
    if pixels.shape[1] == 3:
        grey = (0.299 * grey).add_(pixels[:, 1:2], alpha=0.587).add_(pixels[:, 2:], alpha=0.114)
    padded = F.pad(grey, (1, 1, 1, 1), "replicate")
    dx, dy = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
    dx = (dx[..., 2:, :] + dx[..., :-2, :]).add_(dx[..., 1:-1, :], alpha=2)
    dy = (dy[..., 2:] + dy[..., :-2]).add_(dy[..., 1:-1], alpha=2)
    strength = dx.square_().addcmul_(dy, dy).sqrt_()
    return strength.div_(strength.amax((1, 2, 3), keepdim=True).clamp_min(_MIN_SOBEL_DIVISOR))


def _detect_canny_edges(pixels: Tensor) -> Tensor:
    import kornia

    edges: Tensor = kornia.filters.canny(pixels)[1]
    return edges


_FILTERS = {"sobel": _detect_sobel_edges, "canny": _detect_canny_edges}


@trace_as_leaf
@torch.no_grad()
def _compute_edge_map(
    images: Tensor,
    detector: str | nn.Module,
    mean_values: Sequence[float],
    std_values: Sequence[float],
    p_invert: float,
) -> Tensor:
    check_shape("images", images, ("B", len(mean_values), "H", "W"))
    check_floating("images", images)
    with disable_autocast(images):
        promoted = promote_to_float32(images)
        mean = create_channel_constants(mean_values, promoted)
        std = create_channel_constants(std_values, promoted)
        pixels = torch.addcmul(mean, promoted, std)
        if isinstance(detector, str):
            strength = _FILTERS[detector](pixels)
        else:
            strength = detector(pixels.to(next(detector.parameters(), pixels).dtype))
        check_shape("the detector's output", strength, (len(images), 1, *images.shape[2:]))
        drawing = 1 - strength.clamp(0, 1)
        if p_invert:
            is_inverted = torch.rand(len(images), 1, 1, 1, device=images.device) < p_invert
            drawing = torch.where(is_inverted, 1 - drawing, drawing)
        return torch.empty_like(images).copy_((drawing - mean).div_(std))


class EdgeMap(nn.Module):
    r"""Converts normalised images into normalised edge maps, with dark lines on white.

    With a detector :math:`e` that gives strengths in :math:`[0, 1]`:

    .. math:: \psi(x) = \frac{1 - e(\text{std} \cdot x + \text{mean}) - \text{mean}}{\text{std}}

    An image's edges do not depend on its batch or on autocast, and carry no gradient.

    Args:
        detector: ``"sobel"`` (scaled so that each image's strongest edge is black), ``"canny"``
            (whose hysteresis synchronizes an accelerator), or a module from :math:`(B, C, H, W)`
            pixels in :math:`[0, 1]` to :math:`(B, 1, H, W)` strengths. A module is frozen and kept
            in eval mode.
        mean: the mean of the images' normalisation, for each of 1 or 3 channels.
        std: the standard deviation of the images' normalisation, for each channel.
        p_invert: the probability that an image gets light lines on black instead, in training.

    Shape:
        - Input: :math:`(B, C, H, W)`.
        - Output: the same, in the input's dtype and memory format.

    Example:
        >>> step = torch.tensor([0.0, 0, 0, 1, 1, 1]).expand(1, 1, 3, 6)
        >>> EdgeMap(mean=[0.0], std=[1.0])(step)[0, 0, 0]
        tensor([1., 1., 0., 0., 1., 1.])
    """

    def __init__(
        self,
        detector: Literal["sobel", "canny"] | nn.Module = "sobel",
        *,
        mean: Sequence[float],
        std: Sequence[float],
        p_invert: float = 0.0,
    ) -> None:
        super().__init__()
        check_fraction("p_invert", p_invert)
        self.p_invert = p_invert
        if isinstance(detector, nn.Module):
            detector.requires_grad_(False).eval()
        else:
            check_choice("detector", detector, _FILTERS)
        self.detector = detector
        # Python floats: a cast would round a buffer, and the meta device would discard it.
        self._mean, self._std = convert_to_floats(mean), convert_to_floats(std)
        if len(self._mean) not in (1, 3) or len(self._std) != len(self._mean):
            raise ValueError(f"mean and std must both have 1 or 3 values, got {mean} and {std}")
        if not all(map(isfinite, self._mean)):
            raise ValueError(f"mean must be finite, got {mean}")
        if not all(0 < value < inf for value in self._std):
            raise ValueError(f"std must be positive and finite, got {std}")

    @property
    def mean(self) -> Tensor:
        """The normalisation's mean, as a new :math:`(C, 1, 1)` tensor."""
        return torch.tensor(self._mean).view(-1, 1, 1)

    @property
    def std(self) -> Tensor:
        """The normalisation's standard deviation, as a new :math:`(C, 1, 1)` tensor."""
        return torch.tensor(self._std).view(-1, 1, 1)

    @classmethod
    def for_model(
        cls,
        model: nn.Module,
        detector: Literal["sobel", "canny"] | nn.Module = "sobel",
        *,
        p_invert: float = 0.0,
    ) -> Self:
        """Create an edge map with the ``mean`` and ``std`` of a timm model, or of a wrapper.

        For a model with ``in_chans=1``, each is the average of its RGB values.
        """
        from timm.models import get_model_input_config

        for module in unwrap(model).modules():
            if config := getattr(module, "pretrained_cfg", None):
                mean, std = config["mean"], config["std"]
                channel_count = get_model_input_config(module)["input_size"][0]
                if channel_count == 1:
                    mean, std = [fmean(mean)], [fmean(std)]
                elif channel_count != 3:
                    raise ValueError(f"model must have 1 or 3 input channels, got {channel_count}")
                return cls(detector, mean=mean, std=std, p_invert=p_invert)
        raise TypeError(
            f"model must be a timm model, got {type(model).__name__}. "
            "For others, use EdgeMap(mean=..., std=...)."
        )

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        self.training = mode
        return self

    def forward(self, images: Tensor) -> Tensor:
        p_invert = self.p_invert if self.training else 0.0
        return _compute_edge_map(images, self.detector, self._mean, self._std, p_invert)

    def extra_repr(self) -> str:
        return repr(self.detector) if isinstance(self.detector, str) else ""
