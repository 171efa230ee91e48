"""A timm model, or any other backbone, as an encoder of feature maps and pooled vectors."""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._checks import check_shape
from ..style.layout import Layout
from .geometry import count_positions, find_token_grid, list_possible_layouts
from .inputs import Inputs
from .texture import count_texture_features, run_with_texture
from .tracing import run_on_copy


class Features(NamedTuple):
    """The output of :class:`TimmEncoder`, as a named tuple.

    Example:
        >>> features = TimmEncoder(SmallConvNet())(torch.randn(2, 3, 32, 32))
        >>> features.spatial.shape, features.pooled.shape
        (torch.Size([2, 64, 4, 4]), torch.Size([2, 128]))
    """

    spatial: Tensor
    """The last feature map, :math:`(B, C, H, W)`, without class or register tokens."""
    pooled: Tensor
    """The feature vectors that a classification head reads, :math:`(B, D)`."""


class _Inspection(NamedTuple):
    """The result of the one forward pass that builds an encoder."""

    layout: Layout
    uses_intermediates: bool
    spatial: Any
    pooled: Any


class TimmEncoder(nn.Module):
    r"""Wraps a backbone so that one pass returns its last feature map and its pooled features.

    Building it runs a copy of the model on one image. For a model on the meta device, that pass
    computes only shapes.

    Args:
        model: the backbone, which is not copied. Call :func:`timm.create_model` with
            ``num_classes=0``, because the model's own head is never run, and
            :class:`~torch.nn.parallel.DistributedDataParallel` rejects unused parameters. Any other
            module must return features :math:`(B, D)`, which also serve as a 1 x 1 map, or a map
            :math:`(B, C, H, W)`, which is average-pooled.
        example_input: a batch of images. It is needed only if their size cannot be inferred.
        texture: append texture features to the pooled features, for :class:`CombinedScore`. They
            are the mean and the deviation over the patches of up to 256 channels, summed over five
            layer-normalised intermediate blocks, and have unit length. It needs a plain timm
            ``VisionTransformer``, such as CLIP, SigLIP or DINOv2.

    Attributes:
        num_channels: the number of channels of the feature map, :math:`C`.
        num_features: the number of pooled features, :math:`D`, which is the input size of a head.
            It can differ from :math:`C`.
        num_texture_features: how many of them, at the end, are texture features.

    Raises:
        ValueError: in training, the model drops patches, which leaves no feature map.

    Shape:
        - Input: normalised images :math:`(B, C_\text{in}, H_\text{in}, W_\text{in})`.
        - Output: :class:`Features`.

    Example:
        >>> encoder = TimmEncoder(timm.create_model("vit_tiny_patch16_224", num_classes=0))
        >>> spatial, pooled = encoder(torch.randn(2, 3, 224, 224))
        >>> spatial.shape, pooled.shape
        (torch.Size([2, 192, 14, 14]), torch.Size([2, 192]))
    """

    def __init__(
        self, model: nn.Module, *, example_input: Tensor | None = None, texture: bool = False
    ) -> None:
        super().__init__()
        self.num_texture_features = count_texture_features(model) if texture else 0
        if texture and not self.num_texture_features:
            raise ValueError(
                "texture needs a timm VisionTransformer with at least 2 blocks, got "
                f"{type(model).__name__}"
            )
        if example_input is not None:
            check_shape("example_input", example_input, "BCHW")
        self._layout, self._uses_intermediates, spatial, pooled = run_on_copy(
            model, example_input, _inspect_model, batch_size=1
        )
        if not isinstance(spatial, Tensor):
            raise TypeError(
                "model must be a timm classifier without features_only, or return one tensor, but "
                f"{type(model).__name__} returned a {type(spatial).__name__}"
            )
        if not _has_timm_interface(model) and spatial.dim() != 4:
            raise ValueError(
                "model must return features (B, D) or a map (B, C, H, W), got shape "
                f"{tuple(spatial.shape)}"
            )
        if pooled.dim() != 2:
            raise ValueError(
                f"model must pool its features to (B, D), got {tuple(pooled.shape)}. "
                "Leave global_pool at its default."
            )
        self.model: Any = model
        self.training = model.training
        self.num_channels: int = spatial.shape[self._layout.channel_dim]
        self.num_features: int = pooled.shape[1] + self.num_texture_features
        self._patch_dropouts = [
            each for each in model.modules() if "PatchDropout" in type(each).__name__
        ]

    def forward(self, images: Tensor) -> Features:
        check_shape("images", images, "BCHW")
        for dropout in self._patch_dropouts:
            if dropout.training and getattr(dropout, "prob", 1.0) > 0:
                raise ValueError(
                    "model drops patches in training, which leaves no feature map. Create it with "
                    "patch_drop_rate=0."
                )
        if self.num_texture_features:
            spatial, pooled = run_with_texture(self.model, images)
        else:
            spatial, pooled = _run_model(self.model, images, self._uses_intermediates)
        if self._layout.name == "NLC":
            spatial = _fold_tokens(spatial, self._layout, images.shape[2:])
        return Features(spatial.movedim(self._layout.channel_dim, 1), pooled)


def add_texture_features(encoder: TimmEncoder) -> TimmEncoder:
    """Return an encoder of the same model that appends texture features, if the model has any."""
    if encoder.num_texture_features or not (count := count_texture_features(encoder.model)):
        return encoder
    extended = copy(encoder)
    extended.num_texture_features, extended.num_features = count, encoder.num_features + count
    return extended


def _has_timm_interface(model: nn.Module) -> bool:
    return hasattr(model, "forward_features") and hasattr(model, "forward_head")


def _run_model(model: Any, images: Tensor, uses_intermediates: bool) -> tuple[Any, Any]:
    """Return the tensor that holds the last map, and the pooled features."""
    if not _has_timm_interface(model):
        output = model(images)
        if not isinstance(output, Tensor) or output.dim() not in (2, 4):
            return output, output
        if output.dim() == 2:
            return output[:, :, None, None], output
        return output, output.mean((2, 3))
    if uses_intermediates:
        final, maps = model.forward_intermediates(images, indices=1)
    else:
        final = maps = model.forward_features(images)
    last_map = maps if isinstance(maps, Tensor) else maps[-1]
    return last_map, model.forward_head(final, pre_logits=True)


def _fold_tokens(tokens: Tensor, layout: Layout, image_size: Sequence[int]) -> Tensor:
    grid = find_token_grid(count_positions(tokens.shape, layout), image_size)
    if grid is None:
        raise ValueError(
            f"{tokens.shape[1]} tokens, {layout.num_prefix_tokens} of them prefix, do not tile an "
            f"image of size {tuple(image_size)}, so there is no feature map"
        )
    folded: Tensor = layout.positions(tokens).unflatten(1, grid)
    return folded


def _inspect_model(model: Any, inputs: Inputs) -> _Inspection:
    (images,) = inputs.args
    spatial, pooled = _run_model(model, images, False)
    if not _has_timm_interface(model):
        return _Inspection(Layout("NCHW"), False, spatial, pooled)
    layouts = list_possible_layouts(spatial.shape, images.shape, model, {})
    has_only_class_tokens = spatial.dim() == 3 and spatial.shape[1] <= 2
    if not layouts or (has_only_class_tokens and hasattr(model, "forward_intermediates")):
        # forward_features has already discarded the map.
        return _Inspection(Layout("NCHW"), True, *_run_model(model, images, True))
    declared = [each for each in layouts if each.name == getattr(model, "output_fmt", None)]
    return _Inspection((declared or layouts)[0], False, spatial, pooled)
