"""The arguments of a traced forward pass: the user's example, or inferred ones."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._torch_compat import tree_leaves, tree_map

ExampleInput = Tensor | list[Tensor] | tuple[Any, ...] | Mapping[str, Any]
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_COMMON_SIZES: dict[int, list[Any]] = {  # by the number of position dimensions
    1: [1024, 256, 128, 512, 4096, 16000],
    2: [224, 256, 32, 64, 96, 128, 160, 192, 288, 320, 384, 448, 512],
    3: [64, 32, 96, (16, 112, 112), (16, 224, 224), 128],
}


@dataclass(frozen=True)
class Inputs:
    """The arguments of one forward pass."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def list_images(self) -> list[Tensor]:
        """Return the images, signals or volumes among the arguments, without ids and targets."""
        leaves = tree_leaves((self.args, self.kwargs))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        ranked = [each for each in tensors if each.is_floating_point() and each.dim() >= 3]
        if not (first := (ranked or tensors)[:1]):
            return []
        kind = first[0].dim(), first[0].dtype
        return [each for each in tensors if (each.dim(), each.dtype) == kind]

    def widen(self) -> Self:
        """Return the arguments with the images' last dimension doubled."""
        image_ids = set(map(id, self.list_images()))

        def widen_image(leaf: Any) -> Any:
            return torch.cat((leaf, leaf), -1) if id(leaf) in image_ids else leaf

        return type(self)(*tree_map(widen_image, (self.args, self.kwargs)))


def iterate_inputs(
    model: nn.Module, example: ExampleInput | None, batch_size: int
) -> Iterator[Inputs]:
    """Yield the example on the model's device or, without one, inferred inputs, likeliest first."""
    weight = next((each for each in model.parameters() if each.is_floating_point()), torch.empty(0))
    if example is None:
        for shape in _infer_sample_shapes(model):
            yield Inputs((weight.new_zeros(batch_size, *shape),))
    else:
        yield _convert_example(example, weight, batch_size)


def _convert_example(example: ExampleInput, weight: Tensor, batch_size: int) -> Inputs:
    if isinstance(example, Mapping):
        inputs = Inputs((), dict(example))
    else:
        inputs = Inputs(example if isinstance(example, tuple) else (example,))
    if not (images := inputs.list_images()):
        raise TypeError(f"example_input must hold a tensor, got {type(example).__name__}")
    if images[0].dim() < 2 or not images[0].numel():
        raise ValueError(f"example_input must be a batch, got shape {tuple(images[0].shape)}")
    float_ids = {id(each) for each in images if each.is_floating_point()}

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        dtype = weight.dtype if id(leaf) in float_ids else leaf.dtype
        # Copied, as a model may change its input in place.
        return leaf.detach().to(weight.device, dtype, copy=True)

    if len(inputs.args) == 1 and not inputs.kwargs and inputs.args[0] is images[0]:
        return Inputs((torch.cat([convert(images[0][:1])] * batch_size),))
    return Inputs(*tree_map(convert, (inputs.args, inputs.kwargs)))


def _infer_sample_shapes(model: nn.Module) -> Iterator[tuple[int, ...]]:
    channel_counts: list[Any] = []
    sizes: list[Any] = []
    for module in model.modules():
        if hasattr(module, "default_cfg"):
            from timm.models import get_model_input_config

            channel_count, *size = get_model_input_config(module)["input_size"]
            channel_counts.append(channel_count)
            sizes.append(size)
        channel_counts += [getattr(module, name, None) for name in ("in_chans", "in_channels")]
        sizes += [getattr(module, name, None) for name in ("img_size", "image_size")]
    channel_counts = [each for each in channel_counts if isinstance(each, int)][:2]
    sizes = [each for each in sizes if isinstance(each, int | tuple | list) and each][:3]
    ranks = [len(each.kernel_size) for each in model.modules() if isinstance(each, CONVOLUTIONS)]
    is_timm_model = hasattr(model, "default_cfg")
    # An image model may start with a 3-D patch embedding, or with 1-D channel attention.
    for rank in [2] if is_timm_model else dict.fromkeys((*ranks[:1], 2)):
        extents = [
            (size,) * rank if isinstance(size, int) else tuple(size)
            for size in (*sizes, *_COMMON_SIZES[rank])
        ]
        for extent, channel_count in product(
            dict.fromkeys(extents), dict.fromkeys((*channel_counts, 3, 1))
        ):
            yield channel_count, *extent
