"""The image generator of Learning to Diversify (L2D)."""

from collections.abc import Sequence
from math import inf

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import check_count, check_floating, check_shape, disable_autocast, promote_to_float32
from .._modules import FullPrecisionBuffers
from ._constants import convert_to_floats

_KERNEL_SIZES = (5, 9, 13, 17)
_MIN_IMAGE_SIZE = max(_KERNEL_SIZES) + 1  # instance normalisation needs more than one position
_COLOUR_DROPOUT = 0.2
_MIN_WEIGHT_SUM = 0.1
_GENERATED_FRACTION = 0.6


def _sample_convolution(size: int, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """Return a weight and a bias with the default distribution of ``Conv2d(3, 3, size)``."""
    bound = (3 * size**2) ** -0.5
    weight, bias = torch.rand(3, 3, size, size, device=device), torch.rand(3, device=device)
    return (2 * weight - 1) * bound, (2 * bias - 1) * bound


class _RandomConvolution(FullPrecisionBuffers):
    """Holds a fixed weight and bias, and returns them or newly sampled ones."""

    weight: Tensor
    bias: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        weight, bias = _sample_convolution(size)
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, images: Tensor, resample: bool) -> tuple[Tensor, Tensor]:
        weight, bias = self.weight, self.bias
        if resample:
            weight, bias = _sample_convolution(self.size, images.device)
        return weight.to(images.dtype), bias.to(images.dtype)


class _SpatialBranch(nn.Module):
    def __init__(self, kernel_size: int, image_size: int) -> None:
        super().__init__()
        self.down, self.up = _RandomConvolution(kernel_size), _RandomConvolution(kernel_size)
        map_size = image_size - kernel_size + 1
        self.scale = nn.Parameter(1 + 0.1 * torch.randn(3, map_size, map_size))
        self.shift = nn.Parameter(0.1 * torch.randn(3, map_size, map_size))

    def forward(self, images: Tensor, resample: bool) -> Tensor:
        normalised = F.instance_norm(F.conv2d(images, *self.down(images, resample)))
        maps = torch.stack((self.scale, self.shift)).to(images.dtype)
        if maps.shape[2:] != normalised.shape[2:]:
            maps = F.interpolate(maps, normalised.shape[2:], mode="bilinear")
        styled = torch.addcmul(maps[1], normalised, maps[0])
        return F.conv_transpose2d(styled, *self.up(images, resample))


class StyleGenerator(FullPrecisionBuffers):
    r"""Changes the style of images with random convolutions and learned maps (Wang et al., 2021).

    It is the generator of :class:`~ossdg_components.methods.L2D`, and turns :math:`x` into
    :math:`x^+`:

    .. math::
        G(x) = \frac{\sum_i w_i \tanh b_i(x)}{\sum_i w_i} \qquad
        x^+ = 0.6\,\frac{\mathrm{sigmoid}(G(x)) - \text{mean}}{\text{std}} + 0.4\,x

    The branch :math:`b_0` is a 1 x 1 convolution. Four more, with kernels of 5, 9, 13 and 17, are
    an unpadded convolution, instance normalisation, a scale and a shift for each position, and a
    transposed convolution. The scales and the shifts are the only parameters.

    A call samples new convolutions and standard normal weights :math:`w`, whose sum is kept at
    least 0.1 from zero, and applies dropout of 0.2 to :math:`b_0`. With ``resample=False``, the
    mode for training the generator, the convolutions are fixed and the weights are equal.

    Args:
        image_size: the image size for which the scales and shifts are learned. They are resized for
            any other size.
        mean: the mean of the images' normalisation, for each of the 3 channels.
        std: the standard deviation of the images' normalisation, for each channel.

    Shape:
        - Input: normalised images :math:`(B, 3, H, W)`, with :math:`H, W \ge 18`.
        - Output: the same, in the input's dtype and memory format.

    Example:
        >>> StyleGenerator(32, mean=[0.5] * 3, std=[0.5] * 3)(torch.randn(2, 3, 32, 32)).shape
        torch.Size([2, 3, 32, 32])
    """

    mean: Tensor
    std: Tensor

    def __init__(self, image_size: int, *, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        check_count("image_size", image_size, _MIN_IMAGE_SIZE)
        for name, values, minimum in (("mean", mean, -inf), ("std", std, 0)):
            floats = convert_to_floats(values)
            if len(floats) != 3 or not all(minimum < value < inf for value in floats):
                raise ValueError(f"{name} must be 3 finite values above {minimum}, got {values}")
            self.register_buffer(name, torch.tensor(floats).view(3, 1, 1))
        self.colour = _RandomConvolution(1)
        self.branches = nn.ModuleList(_SpatialBranch(size, image_size) for size in _KERNEL_SIZES)

    def forward(self, images: Tensor, *, resample: bool = True) -> Tensor:
        check_shape("images", images, ("B", 3, "H", "W"))
        check_floating("images", images)
        check_count("the height and width of images", min(images.shape[2:]), _MIN_IMAGE_SIZE)
        with disable_autocast(images):
            inputs = promote_to_float32(images)
            colour = F.conv2d(inputs, *self.colour(inputs, resample))
            weights = torch.ones(1 + len(self.branches), device=images.device)
            if resample:
                is_kept = torch.rand(colour.shape, device=images.device) >= _COLOUR_DROPOUT
                colour, weights = (
                    colour * is_kept / (1 - _COLOUR_DROPOUT),
                    torch.randn_like(weights),
                )
            outputs = colour, *(branch(inputs, resample) for branch in self.branches)
            weight_sum = weights.sum()
            divisor = weight_sum.abs().clamp_min(_MIN_WEIGHT_SUM).copysign(weight_sum)
            mixed = sum(weights[index] * output.tanh() for index, output in enumerate(outputs))
            generated = (torch.sigmoid(mixed / divisor) - self.mean) / self.std
            blended = inputs.lerp(generated.to(inputs.dtype), _GENERATED_FRACTION)
            return torch.empty_like(images).copy_(blended)
