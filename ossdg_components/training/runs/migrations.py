"""Bringing the manifest of an older format up to the current one."""

from typing import Any

import torch
from torch import Tensor, nn

from ...methods.scores import build_score
from .parts import describe_with_arguments


def migrate_format_1(manifest: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    """Describe the fixed predictor of format 1: a linear head and a score with default options."""
    import timm

    if names := [name for name, tensor in weights.items() if not tensor.isfinite().all()]:
        raise ValueError(f"its weights are damaged: {names[0]} holds NaN or infinity")
    head_weight = weights["head.weight"]
    if not head_weight.any():  # format 1 has no checksum, and the head is near the file's end
        raise ValueError("its weights are damaged: the head is all zeros")
    class_count, feature_count = head_weight.shape
    name, size = manifest["backbone"], manifest["preprocessing"]["size"]
    config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    with torch.device("meta"):  # draws no random numbers
        head = nn.Linear(feature_count, class_count)
        score = build_score(manifest["score"], feature_count, class_count, relative=False)
    predictor = {
        "backbone_arguments": {"img_size": size} if config and config.fixed_input_size else {},
        "class_count": class_count,
        "head": describe_with_arguments(
            head, {"in_features": feature_count, "out_features": class_count}
        ),
        "score": describe_with_arguments(score, score.get_arguments()),
    }
    # Release 0.1.0 predicted in float32, and scaled every 16-bit image by its type's full range.
    preprocessing = manifest["preprocessing"] | {"value_range": [0, 65535]}
    return manifest | {
        "predictor": predictor,
        "preprocessing": preprocessing,
        "precision": "32-true",
    }
