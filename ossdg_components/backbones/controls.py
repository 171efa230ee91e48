"""Listing and disabling a model's style layers."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from .._modules import unwrap
from .._torch_compat import COMPILE_WRAPPER_PREFIX
from ..style.base import StyleLayer
from .attachment import CONTAINER_NAME, StyledForward, iterate_forwards


def style_aug_layers(model: nn.Module) -> dict[str, StyleLayer]:
    """Return the style layers in ``model``, which may be a whole model or any submodule.

    In the result, the key of an inserted layer is the name of its site. The key of a layer that you
    added as a submodule is its module name.

    Example:
        >>> layers = style_aug_layers(insert_style_aug(timm.create_model("resnet18"), "layer2"))
        >>> list(layers), layers["layer2"].num_channels
        (['layer2'], 128)
    """
    model = unwrap(model)
    inserted = {each.layer: (path, each) for path, each in reversed([*iterate_forwards(model)])}
    groups: dict[object, list[tuple[int, str, StyleLayer]]] = defaultdict(list)
    for name, module in model.named_modules():
        if not isinstance(module, StyleLayer):
            continue
        if module in inserted:
            path, forward = inserted[module]
            insertion_identity, index = forward.order
            groups[insertion_identity].append((index, get_site_name(path, forward), module))
        else:
            groups[module].append((0, name, module))
    return {name: layer for group in groups.values() for _, name, layer in sorted(group)}


def get_site_name(path: str, forward: StyledForward) -> str:
    """Return the name of the site whose layer has the state dict prefix ``path``."""
    path = path.replace(COMPILE_WRAPPER_PREFIX, "")
    owner_name = path.removesuffix(f"{CONTAINER_NAME}.{forward.key}.")
    return owner_name.removesuffix(".").removesuffix(forward.owner_path) + forward.output_suffix


@contextmanager
def style_aug_disabled(model: nn.Module) -> Iterator[None]:
    """Disable every style layer in ``model`` for a ``with`` block, without changing any mode.

    The layers neither change features nor update their statistics. Contexts nest, and backward may
    run after the context has ended, with or without gradient checkpointing.

    Example:
        >>> layer, features = GlobalProbStyleAug(8, p=1.0), torch.randn(4, 8, 5, 5)
        >>> with style_aug_disabled(layer):
        ...     layer(features) is features
        True
    """
    before = [(each, each.enabled) for each in model.modules() if isinstance(each, StyleLayer)]
    try:
        for layer, _ in before:
            layer.enabled = False
        yield
    finally:
        for layer, enabled in before:
            layer.enabled = enabled
