"""Creating a timm model with the weights that the user asked for."""

from collections import Counter
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..._extras import explain_download_errors
from ...data.order import seeded

# These repositories hold the text encoder too, so one download serves both towers.
_OPEN_CLIP_REPOSITORIES = {"vit_base_patch16_siglip_224.v2_webli": "timm/ViT-B-16-SigLIP2"}
_OPEN_CLIP_FILE = "open_clip_pytorch_model.bin"  # timm reads the safetensors file beside it
_OFFLINE_ADVICE = "set pretrained to a file of its weights"


def check_timm_name(name: str) -> None:
    """Require the name of an architecture that timm builds offline, with any of its tags."""
    import timm

    if ":" in name or not timm.is_model(name):
        matches = get_close_matches(name, timm.list_models(), 3)
        raise ValueError(
            f"backbone must be 'small' or a timm model, got {name!r}. Close: {matches}"
        )
    try:
        timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise ValueError(f"backbone: {error}") from None


def resolve_timm_name(name: str, pretrained: bool | str) -> tuple[str, dict[str, Any]]:
    """Return the timm name and the constructor arguments that suit the weights of ``name``."""
    import timm

    if name.startswith(("hf-hub:", "hf_hub:")):
        with explain_download_errors(name, "use a timm model's name"):
            _, architecture, arguments = timm.models.load_model_config_from_hf(name[7:])
        check_timm_name(architecture)
        return architecture, dict(arguments or {})
    check_timm_name(name)
    architecture, _, tag = name.partition(".")
    # timm's default ResNet weights come from a recipe whose scale barely trains at our rates.
    if pretrained is True and not tag and f"{name}.tv_in1k" in timm.list_pretrained(f"{name}.*"):
        return f"{name}.tv_in1k", {}
    config = timm.get_pretrained_cfg(name)
    if pretrained and config and "quickgelu" in str(config.notes).lower():
        for variant in timm.list_pretrained(f"*quickgelu*.{config.tag}"):
            if variant.replace("_quickgelu", "") == f"{architecture}.{config.tag}":
                return variant, {}
    return name, {}


def create_pretrained_model(name: str, arguments: dict[str, Any]) -> nn.Module:
    """Create the model ``name`` with its published weights."""
    import timm

    overlay = None
    if name in _OPEN_CLIP_REPOSITORIES:
        overlay = {"hf_hub_id": _OPEN_CLIP_REPOSITORIES[name], "hf_hub_filename": _OPEN_CLIP_FILE}
    elif name.endswith(".openai"):
        overlay = {"hf_hub_filename": _OPEN_CLIP_FILE}
    with explain_download_errors(name, _OFFLINE_ADVICE):
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **arguments)


def create_model_from_file(name: str, arguments: dict[str, Any], file: str) -> nn.Module:
    """Create the model ``name`` from a state dict, whose keys may carry a prefix."""
    import timm

    path = Path(file).expanduser()
    if not path.is_file():
        raise ValueError(f"pretrained must be true, false or a file, got {file!r}")
    with seeded(0, 1):
        initial_weights = dict(timm.create_model(name, **arguments).named_parameters())
    try:
        overlay: dict[str, Any] = {"file": str(path)}
        if path.suffix != ".npz":  # timm has its own reader for JAX checkpoints
            state_dict = timm.models.load_state_dict(str(path), weights_only=True)
            overlay = {"state_dict": _strip_prefix(state_dict, list(initial_weights))}
        with seeded(0, 1):
            model = timm.create_model(
                name, pretrained=True, pretrained_cfg_overlay=overlay, **arguments
            )
    except Exception as error:  # unpickling and each model's key conversion raise many kinds
        raise ValueError(f"Cannot load {file} into {name}: {error!s:.300}") from error
    # timm ignores missing keys. With the same seed, such a weight still has its random value.
    if missing_names := [
        key
        for key, weight in model.named_parameters()
        if weight.min() < weight.max() and weight.dim() > 1
        if torch.equal(weight, initial_weights[key])
    ]:
        raise ValueError(
            f"{file} lacks {len(missing_names)} weights of {name}, such as {missing_names[0]!r}. "
            "Set backbone to the architecture that the file holds."
        )
    model.pretrained_cfg.pop("state_dict", None)  # type: ignore[operator, union-attr]
    return model


def _strip_prefix(state_dict: dict[str, Tensor], expected_keys: list[str]) -> dict[str, Tensor]:
    """Keep the keys under the prefix, such as ``model.``, that gives the most expected keys."""
    expected = set(expected_keys)
    prefix_counts = Counter(
        key[:start]
        for key in state_dict
        for start in (0, *(index + 1 for index, char in enumerate(key) if char == "."))
        if key[start:] in expected
    )
    (prefix, count), *others = prefix_counts.most_common(2) or [("", 0)]
    if count < len(expected) / 2 or prefix_counts[""] == count:
        return state_dict  # unprefixed, or another library's format, which timm converts
    if others and others[0][1] == count:
        raise ValueError(f"it holds two models, under {prefix!r} and {others[0][0]!r}")
    return {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
