"""Inferring a tensor's layout from its shape and the image's."""

from collections.abc import Mapping, Sequence
from math import prod

from torch import nn

from ..style.layout import TOKEN_LAYOUTS, Layout, LayoutName

_MAX_PREFIX_TOKENS = 16


def _compute_aspect_ratio_error(rows: int, columns: int, image_size: Sequence[int]) -> float:
    """Return a grid's distance from the image's aspect ratio, in cells. Rounding stays below 1."""
    return abs(rows * image_size[1] - columns * image_size[0]) / max(image_size)


def find_token_grid(token_count: int, image_size: Sequence[int]) -> tuple[int, int] | None:
    """Return the rows and columns of ``token_count`` patches that tile the image, or None."""
    nearest = round((token_count * image_size[0] / image_size[1]) ** 0.5)
    for rows in (nearest, nearest - 1, nearest + 1):
        if rows > 0 and token_count % rows == 0:
            columns = token_count // rows
            if _compute_aspect_ratio_error(rows, columns, image_size) < 1:
                return rows, columns
    return None


def list_possible_layouts(
    shape: Sequence[int],
    image_shape: Sequence[int],
    model: nn.Module,
    prefix_token_counts: Mapping[int, int],
) -> list[Layout]:
    """Return the layouts in which ``shape`` is a feature map of the images, channels-first first.

    Args:
        shape: the tensor's shape.
        image_shape: ``(B, C, *positions)``, with one to three position dimensions.
        model: the model that produced the tensor.
        prefix_token_counts: by the length of a token sequence, its prefix, where that is known.
    """
    batch_size, _, *image_size = image_shape
    if len(shape) == 3 and batch_size in shape[:2]:
        name: LayoutName = "NLC" if shape[0] == batch_size else "LNC"
        length = shape[name.index("L")]
        prefix_count = prefix_token_counts.get(length)
        if len(image_size) == 1 and name == "NLC":
            return [Layout("NCL"), Layout(name, prefix_count or 0)]
        if not _is_layer_width(shape[2], model):
            return []
        if len(image_size) != 2:
            return [Layout(name, prefix_count or 0)]
        # A model's declared count is tried first, but can be wrong for its early blocks.
        declared = [getattr(module, "num_prefix_tokens", None) for module in model.modules()]
        for count in (*declared, prefix_count, *range(_MAX_PREFIX_TOKENS + 1)):
            is_valid = isinstance(count, int) and length > count
            if count is not None and is_valid and find_token_grid(length - count, image_size):
                return [Layout(name, count)]
    if len(shape) != len(image_shape) or shape[0] != batch_size:
        return []
    if len(shape) == 5:
        return [Layout("NCDHW"), Layout("NDHWC")]
    if len(shape) != 4:
        return []
    first_error = _compute_aspect_ratio_error(shape[2], shape[3], image_size)
    last_error = _compute_aspect_ratio_error(shape[1], shape[2], image_size)
    if max(first_error, last_error) < 1:
        return [Layout("NCHW"), Layout("NHWC")]
    if min(first_error, last_error) > 2:  # unpadded convolutions trim both sides equally
        return []
    return [Layout("NCHW" if first_error <= last_error else "NHWC")]


def _is_layer_width(size: int, model: nn.Module) -> bool:
    """Return whether some layer has ``size`` outputs, which tells (B, L, C) from (B, C, L)."""
    return any(weight.dim() and weight.shape[0] == size for weight in model.parameters())


def compute_stride(shape: Sequence[int], layout: Layout, image_size: Sequence[int]) -> int:
    """Return the image's height over the map's, rounded. For a signal, the ratio of lengths."""
    axis = max(len(image_size) - 2, 0)
    if layout.name not in TOKEN_LAYOUTS:
        return round(image_size[axis] / shape[layout.position_dims[axis]])
    token_count = count_positions(shape, layout)
    if len(image_size) == 2 and (grid := find_token_grid(token_count, image_size)):
        return round(image_size[0] / grid[0])
    stride: float = (prod(image_size) / token_count) ** (1 / len(image_size))
    return round(stride)


def count_positions(shape: Sequence[int], layout: Layout) -> int:
    return prod(shape[dim] for dim in layout.position_dims) - layout.num_prefix_tokens
