"""The main optimiser and its learning-rate schedule."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..._checks import check_choice
from ...methods import Method
from ..config.settings import Settings

_FUSED_OPTIMIZERS = ("sgd", "adam", "adamw")


def build_main_optimizer(
    method: Method, settings: Settings, excluded: Collection[Tensor]
) -> torch.optim.Optimizer:
    """Build the optimiser of all trainable parameters but ``excluded``."""
    import timm.optim

    check_choice("optimizer", settings.optimizer, timm.optim.list_optimizers())
    encoder = method.classifier.encoder
    backbone_parameters = dict.fromkeys(encoder.parameters())
    backbone_groups: list[dict[str, Any]] = [{"params": list(backbone_parameters)}]
    if settings.layer_decay is not None and backbone_parameters:
        backbone_groups = timm.optim.param_groups_layer_decay(
            encoder.model, settings.weight_decay, layer_decay=settings.layer_decay
        )
    for group in backbone_groups:
        group["lr"] = settings.lr * settings.backbone_lr_scale * group.pop("lr_scale", 1)
    head_parameters = [p for p in method.parameters() if p not in backbone_parameters]
    groups = [{"params": head_parameters}, *backbone_groups]
    for group in groups:
        group["params"] = [p for p in group["params"] if p.requires_grad and p not in excluded]
    options: dict[str, Any] = {"fused": True} if settings.optimizer in _FUSED_OPTIMIZERS else {}
    optimizer = timm.optim.create_optimizer_v2(
        [group for group in groups if group["params"]],
        settings.optimizer,
        lr=settings.lr,
        weight_decay=settings.weight_decay,
        **options,
    )
    if settings.optimizer == "sgd":
        # Fused SGD leaves its momentum uninitialised if loss scaling skips the first step.
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def compute_lr_factor(step: int, step_count: int, settings: Settings) -> float:
    """Return the multiple of the initial learning rate for ``step``, which counts from 0."""
    progress = step / step_count
    if settings.lr_decay is not None:
        factor: float = (1 + settings.lr_decay * progress) ** -0.75
    elif settings.lr_drops is not None:
        factor = 0.1 ** sum(progress >= drop for drop in settings.lr_drops)
    else:
        factor = (1 + math.cos(math.pi * progress)) / 2
    return factor * min((step + 1) / max(settings.warmup * step_count, 1), 1)
