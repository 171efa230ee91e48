"""Statistics of a vision transformer's intermediate tokens, which describe an image's texture."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import promote_to_float32

_MAX_CHANNELS = 256  # more separate no better, and the fit's cost is cubic in the width
_BLOCK_COUNT = 5


def count_texture_features(model: nn.Module) -> int:
    """Return the width of ``model``'s texture features, or 0 if it has none."""
    from timm.models import VisionTransformer

    # A subclass may override forward_features, which forward_intermediates would bypass.
    if type(model) is not VisionTransformer or len(model.blocks) < 2:
        return 0
    return 2 * min(model.embed_dim, _MAX_CHANNELS)


def run_with_texture(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the last tokens, and the pooled features followed by the texture features."""
    block_count = len(model.blocks)
    depths = {max(block_count * i // (_BLOCK_COUNT + 1), 1) for i in range(1, _BLOCK_COUNT + 1)}
    tokens, intermediates = model.forward_intermediates(
        images, [depth - 1 for depth in sorted(depths)], output_fmt="NLC"
    )
    texture = torch.stack([_compute_moments(values) for values in intermediates]).sum(0)
    return tokens, torch.cat((model.forward_head(tokens, pre_logits=True), F.normalize(texture)), 1)


def _compute_moments(tokens: Tensor) -> Tensor:
    values = promote_to_float32(F.layer_norm(tokens, tokens.shape[-1:])[..., :_MAX_CHANNELS])
    mean = values.mean(1)
    std = (values - mean[:, None]).square().mean(1).sqrt()
    return torch.cat((mean, 2 * std), 1)  # the factor makes both halves vary about equally
