"""Inserting and removing style layers."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .._modules import unwrap
from ..style.base import StyleLayer
from ..style.uncertainty import GlobalProbStyleAug
from .attachment import CONTAINER_NAME, StyledForward, iterate_forwards
from .controls import get_site_name
from .inputs import ExampleInput
from .record import InsertionRecord, remove_records
from .site_options import split_options
from .sites import FeatureSite, SiteFinder, UnusableSiteError
from .stages import choose_default_sites, find_stages, list_sites
from .trunk import has_parallel_encoders

SiteChoice = str | int | FeatureSite


def insert_style_aug[ModuleT: nn.Module](
    model: ModuleT,
    after: SiteChoice | Iterable[SiteChoice] | None = None,
    *,
    layer: Callable[..., StyleLayer] = GlobalProbStyleAug,
    example_input: ExampleInput | None = None,
    **options: Any,
) -> ModuleT:
    """Insert style layers into a model, in place, and return the model.

    Each layer is attached to a site: a module whose output it perturbs. The layer has that module's
    mode and device, and its state appears under ``style_aug`` in that module's state dict. The
    model's children, keys, modes, BatchNorm statistics and outputs in eval mode are unchanged, and
    so is the random state.

    A checkpoint from before the insertion loads with ``strict=True``, and resets the layers. A
    checkpoint with layers at other sites does not load. Insert the layers before you apply
    :class:`~torch.nn.parallel.DistributedDataParallel`, FSDP or :func:`torch.compile`, or create an
    :class:`EMATeacher`.

    Args:
        model: a classifier, segmenter, detector or other model of images, signals or volumes, from
            :mod:`timm` or any other library.
        after: the sites, as module names, or as items or indices of :func:`feature_sites`. The
            default is the ends of the encoder's stages at strides 4, 8 and 16. In an encoder with
            one resolution, such as a ViT, it is the blocks at a quarter, a half and three quarters
            of the depth.
        layer: a :class:`StyleLayer` class, such as :class:`DSU`, :class:`MixStyle` or
            :class:`EFDMix`. Channels, layout and prefix tokens are filled in for each site.
        example_input: as in :func:`feature_sites`.
        options: passed to each layer, such as ``p=0.3``. A scalar option also takes a list with one
            value for each site, or a dict by site name; sites that it omits get the default.

    Raises:
        ValueError: a site is invalid, the default sites are ambiguous, or the model has layers
            already or is wrapped. The model is then unchanged.

    Example:
        >>> model = insert_style_aug(timm.create_model("resnet18"), p=[0.5, 0.3, 0.1])
        >>> {site: layer.p for site, layer in style_aug_layers(model).items()}
        {'layer1': 0.5, 'layer2': 0.3, 'layer3': 0.1}
        >>> model = insert_style_aug(remove_style_aug(model), ["maxpool", 1], layer=MixStyle)
        >>> list(style_aug_layers(model))
        ['maxpool', 'layer1']
    """
    _check_insertable(model)
    finder = SiteFinder(model, example_input)
    sites = _choose_default_sites(finder) if after is None else _resolve_sites(finder, after)
    insertion_identity, forwards = object(), {}
    # A buffer made in inference mode could not be updated in training.
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        for index, site_options in enumerate(split_options(layer, options, sites)):
            site, output = sites[index], finder.get_output(sites[index])
            forwards[site.name] = forward = StyledForward(
                model.get_submodule(site.module_name),
                model.get_submodule(site.host),
                site.leaf,
                _build_layer(layer, site, site_options),
                site.name.removeprefix(site.module_name),
                (insertion_identity, index),
            )
            forward.layer.to(output.device, output.dtype)
            if hasattr(forward.owner, CONTAINER_NAME):
                raise ValueError(
                    f"{site.name!r} has an attribute {CONTAINER_NAME!r}, which its layer needs"
                )
    remove_records(model)  # left by layers that were removed through a submodule
    for forward in forwards.values():
        forward.attach()
    InsertionRecord(model, forwards)
    return model


def remove_style_aug[ModuleT: nn.Module](model: ModuleT) -> ModuleT:
    """Remove the inserted style layers from ``model``, in place, and return it.

    ``model`` may be a whole model or any submodule. Layers that you added as submodules, without
    :func:`insert_style_aug`, are not removed.

    Example:
        >>> model = remove_style_aug(insert_style_aug(timm.create_model("resnet18")))
        >>> timm.create_model("resnet18").load_state_dict(model.state_dict())
        <All keys matched successfully>
    """
    remove_records(model)
    for _, forward in list(iterate_forwards(model)):
        forward.detach()
    return model


def _build_layer(
    layer: Callable[..., StyleLayer], site: FeatureSite, options: dict[str, Any]
) -> StyleLayer:
    with torch.device("cpu"):  # the initial state needs values, also for a model on "meta"
        built = layer(
            site.channels, layout=site.layout, num_prefix_tokens=site.num_prefix_tokens, **options
        )
    if not isinstance(built, StyleLayer):
        raise TypeError(f"layer must make a StyleLayer, got {type(built).__name__}")
    return built


def _check_insertable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if unwrap(model) is not model or any(hasattr(each, "reshard") for each in model.modules()):
        raise ValueError(
            f"model must be a plain module, got {type(model).__name__}. Insert the layers before "
            "DDP, FSDP or torch.compile."
        )
    if sites := [get_site_name(*each) for each in iterate_forwards(model)]:
        raise ValueError(
            f"model already has style layers after {sites}. Call remove_style_aug first."
        )


def _describe_candidates(sites: list[FeatureSite]) -> str:
    listing = ", ".join(f"{index}: {site.name!r}" for index, site in enumerate(sites))
    return f"Valid sites: {listing or 'none'}"


def _choose_default_sites(finder: SiteFinder) -> list[FeatureSite]:
    stages, model_name = find_stages(finder), type(finder.model).__name__
    if not (candidates := list_sites(stages)):
        raise ValueError(
            f"{model_name} has no site for a style layer: none of its blocks returns a feature map "
            "once in a forward pass"
        )
    if has_parallel_encoders(finder):
        reason = "runs several encoders in parallel"
    elif sites := choose_default_sites(stages):
        return sites
    else:
        reason = "ends before its first default site"
    raise ValueError(
        f"{model_name} {reason}, so after must name the sites. {_describe_candidates(candidates)}"
    )


def _resolve_sites(
    finder: SiteFinder, after: SiteChoice | Iterable[SiteChoice]
) -> list[FeatureSite]:
    candidates = list_sites(find_stages(finder))
    chosen: dict[tuple[str, int], FeatureSite] = {}
    for choice in [after] if isinstance(after, str) or not isinstance(after, Iterable) else after:
        try:
            for site in _resolve_choice(finder, candidates, choice):
                earlier = chosen.setdefault((site.host, site.leaf), site)
                if earlier is not site:
                    raise UnusableSiteError(f"is the same site as {earlier.name!r}")
        except UnusableSiteError as reason:
            raise ValueError(
                f"after: {choice!r} {reason}. {_describe_candidates(candidates)}"
            ) from None
    if not chosen:
        raise ValueError(f"after must name at least one site. {_describe_candidates(candidates)}")
    return list(chosen.values())


def _resolve_choice(
    finder: SiteFinder, candidates: list[FeatureSite], choice: object
) -> list[FeatureSite]:
    if isinstance(choice, int) and not isinstance(choice, bool):
        if not -len(candidates) <= choice < len(candidates):
            raise UnusableSiteError("is out of range")
        choice = candidates[choice]
    name = choice.name if isinstance(choice, FeatureSite) else choice
    if not isinstance(name, str):
        raise TypeError(f"after must hold names, indices or sites, got {choice!r}")
    sites = finder.find_sites(name.partition("[")[0])
    if not (sites := [site for site in sites if name in (site.module_name, site.name)]):
        raise UnusableSiteError("is not one of the module's feature maps")
    return sites
