"""Background suppression."""

from collections.abc import Sequence

from torch import Tensor

from .._checks import check_floating, check_shape, check_values
from .._fx import trace_as_leaf
from ._constants import convert_to_floats, create_channel_constants


@trace_as_leaf
def suppress_background(
    images: Tensor, masks: Tensor, *, fill: float | Sequence[float] = 0.0
) -> Tensor:
    r"""Replace the background of images with one colour (DEBUG, section III-B1).

    For an image :math:`x` and its foreground mask :math:`m`, the result is

    .. math:: x_\text{BS} = m\,x + (1 - m)\,\text{fill}

    Args:
        images: a floating-point batch.
        masks: 1 is foreground. Floating-point masks blend, and must lie in :math:`[0, 1]`; in
            boolean and integer masks, all but 0 is foreground.
        fill: one value, or one for each channel. 0 is a normalised image's mean colour.

    Shape:
        - Input: images :math:`(B, C, H, W)`; masks :math:`(B, 1, H, W)` or :math:`(B, H, W)`.
        - Output: as the images.

    Example:
        >>> suppress_background(torch.ones(1, 1, 1, 2), torch.tensor([[[True, False]]]))
        tensor([[[[1., 0.]]]])
    """
    check_shape("images", images, "BCHW")
    check_floating("images", images)
    batch_size, channel_count, height, width = images.shape
    if getattr(masks, "ndim", None) == 3:
        masks = masks[:, None]
    check_shape("masks", masks, (batch_size, 1, height, width))
    if masks.is_floating_point():
        check_values("masks", masks, (masks >= 0) & (masks <= 1), "values between 0 and 1")
    else:
        masks = masks != 0
    weights = masks.to(images.dtype)
    if isinstance(fill, int | float):
        return (images * weights).add_(1 - weights, alpha=fill)
    if isinstance(fill, Tensor) and fill.device == images.device:
        colour = fill.to(images.dtype).reshape(-1, 1, 1)
    else:
        fill_values = fill if isinstance(fill, list | tuple) else convert_to_floats(fill)
        colour = create_channel_constants(fill_values, images)
    if len(colour) not in (1, channel_count):
        raise ValueError(f"fill must have 1 or {channel_count} values, got {len(colour)}")
    return (images * weights).add_((1 - weights) * colour)
