"""Building the encoder that settings describe."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..._modules import copy_module, to_channels_last
from ...backbones import SmallConvNet, TimmEncoder, freeze_stages
from ...data.preprocessing import Preprocessing
from ..config.settings import CUSTOM_PREFIX, Settings
from .weights import (
    check_timm_name,
    create_model_from_file,
    create_pretrained_model,
    resolve_timm_name,
)

_IMAGENET_STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@dataclass
class Backbone:
    """An encoder, and what a saved run needs to build it again."""

    encoder: TimmEncoder
    name: str
    """A timm name, ``small``, or the recorded name of the user's own module."""
    arguments: dict[str, Any]
    """Further arguments of ``timm.create_model``."""
    preprocessing: Preprocessing

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the modules and of the weights, as they are when it is first read."""
        return hash_module(self.encoder.model)


def hash_module(module: nn.Module) -> str:
    # The modules count too: the same weights give other features under another activation.
    digest = hashlib.sha256(repr(module).encode())
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def build_backbone(
    settings: Settings, device: torch.device, custom_model: nn.Module | None = None
) -> Backbone:
    """Build, and freeze as ``settings`` ask. A ``custom_model`` is copied, never changed."""
    name, size = settings.backbone, settings.image_size
    arguments: dict[str, Any] = {}
    if custom_model is None and name.startswith(CUSTOM_PREFIX):
        raise ValueError(f"backbone is {name!r}. Pass that module to train, as backbone=module.")
    if custom_model is not None or name == "small":
        if isinstance(settings.pretrained, str):
            raise ValueError(f"pretrained cannot be a file for the backbone {name!r}")
        model = SmallConvNet() if custom_model is None else copy_module(custom_model).cpu().train()
        size = _round_up_to_patches(size, model)
    else:
        name, arguments = resolve_timm_name(name, settings.pretrained)
        with torch.device("meta"):
            skeleton = create_untrained_model(name, arguments)
        size = _round_up_to_patches(size, skeleton)
        if getattr(skeleton, "pretrained_cfg", {}).get("fixed_input_size"):
            arguments["img_size"] = size
        model = _create_model(settings, name, arguments)
    example_input = torch.zeros(1, 3, size, size)
    try:
        encoder = TimmEncoder(model, example_input=example_input)
    except ValueError as error:
        raise ValueError(
            f"The backbone {name} does not work with image_size {size}: {error.__cause__ or error}"
        ) from error
    if settings.frozen_stages == "all":
        encoder.requires_grad_(False).eval()
    elif settings.frozen_stages:
        freeze_stages(model, settings.frozen_stages, example_input=example_input)
    config = getattr(model, "pretrained_cfg", None) or _IMAGENET_STATISTICS
    preprocessing = Preprocessing(size, tuple(config["mean"]), tuple(config["std"]))
    return Backbone(to_channels_last(encoder).to(device), name, arguments, preprocessing)


def create_untrained_model(name: str, arguments: dict[str, Any]) -> nn.Module:
    """Create an architecture offline. ``name`` and ``arguments`` may come from a saved run."""
    if name == "small":
        return SmallConvNet()
    import timm

    check_timm_name(name)
    if unsafe := [key for key in arguments if key.startswith(("pretrained", "checkpoint"))]:
        raise ValueError(f"the backbone's arguments must not load weights, got {unsafe}")
    arguments = {**arguments, "num_classes": 0}
    return timm.create_model(name, **arguments)


def _create_model(settings: Settings, name: str, arguments: dict[str, Any]) -> nn.Module:
    if not settings.pretrained:
        return create_untrained_model(name, arguments)
    source_name = settings.backbone if ":" in settings.backbone else name
    arguments = arguments | {"num_classes": 0}
    if isinstance(settings.pretrained, str):
        return create_model_from_file(source_name, arguments, settings.pretrained)
    return create_pretrained_model(source_name, arguments)


def _round_up_to_patches(size: int, model: nn.Module) -> int:
    """An unpadded first convolution ignores the pixels that do not fill a whole patch."""
    stem = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    if stem is None or stem.padding != (0, 0) or stem.kernel_size != stem.stride:
        return size
    return size + -size % stem.stride[0]
