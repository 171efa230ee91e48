"""Which sites end a model's stages, and which of those get a layer by default."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

from torch import nn

from .inputs import ExampleInput
from .sites import FeatureSite, SiteFinder
from .tracing import Call
from .trunk import (
    MIN_PYRAMID_RESOLUTIONS,
    compute_dilation,
    find_trunk,
    has_decoder,
    has_parallel_encoders,
    list_blocks,
)

_DEFAULT_COUNT = 3
_FIRST_DEFAULT_STRIDE = 4


@dataclass(frozen=True)
class Stage:
    """The end of one stage of the encoder."""

    sites: list[FeatureSite]
    """One for each output. Empty if the stage was cut from the model."""
    strides: tuple[int, ...]
    dilation_index: int = 0
    """The number of earlier stages in which dilation replaced downsampling."""
    is_stem: bool = False


def feature_sites(
    model: nn.Module, *, example_input: ExampleInput | None = None
) -> list[FeatureSite]:
    """List the sites at which a model's stages end, in the order in which they run.

    A site is a module output at which :func:`insert_style_aug` can insert a style layer. That
    function accepts these sites by name or by index, and also the name of any other module that
    returns a feature map once in each forward pass.

    The stages are those that the model declares for
    `timm's feature extraction <https://huggingface.co/docs/timm/feature_extraction>`_. For other
    models, they are found by tracing a forward pass of a copy.

    Args:
        model: a model of images, signals or volumes. It is not changed, nor is the random state.
        example_input: a batch, a list of images, a tuple of positional arguments or a dict of
            keyword arguments. Needed only where the input cannot be inferred.

    Raises:
        ValueError: the model does not run on the input.

    Example:
        >>> for site in feature_sites(timm.create_model("resnet18")):
        ...     print(site.name, site.channels, site.stride, site.layout)
        act1 64 2 NCHW
        layer1 64 4 NCHW
        layer2 128 8 NCHW
        layer3 256 16 NCHW
        layer4 512 32 NCHW
    """
    return list_sites(find_stages(SiteFinder(model, example_input)))


def describe_sites(model: nn.Module) -> str:
    """Return the sites as a table, with the default ones marked."""
    stages = find_stages(SiteFinder(model, None))
    defaults = choose_default_sites(stages)
    lines = ["index  channels  stride  layout  default  name"]
    for index, site in enumerate(list_sites(stages)):
        layout = site.layout + (f"+{site.num_prefix_tokens}" if site.num_prefix_tokens else "")
        mark = "yes" if site in defaults else ""
        lines.append(f"{index:5}{site.channels:10}{site.stride:8}  {layout:8}{mark:9}{site.name}")
    return "\n".join(lines)


def list_sites(stages: Iterable[Stage]) -> list[FeatureSite]:
    return [site for stage in stages for site in stage.sites]


def find_stages(finder: SiteFinder) -> list[Stage]:
    declared = _find_declared_stages(finder)
    return declared if len(declared) >= _DEFAULT_COUNT else _find_traced_stages(finder) or declared


def choose_default_sites(stages: list[Stage]) -> list[FeatureSite]:
    """Choose the first three resolutions from stride 4 on or, failing that, three even depths.

    The last stage is omitted: its channel means are the pooled features themselves.
    """
    chosen = body = stages[:-1] or stages
    ends = _keep_last_per_resolution(body)
    while len(ends) > _DEFAULT_COUNT and ends[0].strides[0] < _FIRST_DEFAULT_STRIDE:
        del ends[0]
    if len(ends) >= _DEFAULT_COUNT:
        chosen = ends[:_DEFAULT_COUNT]
    elif len(body) > _DEFAULT_COUNT:
        chosen = [body[len(stages) * quarter // 4 - 1] for quarter in (1, 2, 3)]
    return list_sites(stage for stage in chosen if not stage.is_stem)


def _keep_last_per_resolution(stages: list[Stage]) -> list[Stage]:
    runs = groupby(stages, key=lambda stage: (stage.strides, stage.dilation_index))
    return [list(run)[-1] for _, run in runs]


def _build_stages(finder: SiteFinder, site_lists: Iterable[list[FeatureSite]]) -> list[Stage]:
    """Sort by time, keep the last of several names for one tensor, and mark dilated stages."""
    ordered = sorted(filter(None, site_lists), key=lambda sites: finder.get_call(sites[0]).end_time)
    unique = list({finder.get_output(sites[0]).identity: sites for sites in ordered}.values())
    strides = [tuple(site.stride for site in sites) for sites in unique]
    layers = _split_layers(finder, unique)
    dilations = [
        compute_dilation(calls) if stage_strides == strides[-1] != strides[0] else 1
        for calls, stage_strides in zip(layers, strides, strict=True)
    ]
    stages, dilation_index = [], 0
    for index, sites in enumerate(unique):
        if index and max(dilations) > 1 and strides[index - 1] == strides[-1]:
            is_wider = sites[0].channels >= 2 * unique[index - 1][0].channels
            dilation_index += is_wider or dilations[index] > max(dilations[:index])
        stages.append(Stage(sites, strides[index], dilation_index))
    return stages


def _split_layers(finder: SiteFinder, site_lists: list[list[FeatureSite]]) -> list[list[Call]]:
    """Return the weighted layers that ran between each site and the one before it."""
    end_times = [finder.get_call(sites[0]).end_time for sites in site_lists]
    return [
        [call for call in finder.trace.root.weighted_calls if start < call.end_time <= end]
        for start, end in pairwise([0, *end_times])
    ]


def _find_declared_stages(finder: SiteFinder) -> list[Stage]:
    """Return the stages in timm's ``feature_info``, with those that ``features_only`` has cut."""
    site_lists, cut_stages = [], []
    infos = {
        name: info
        for name, module in finder.model.named_modules()
        if (info := vars(module).get("feature_info")) is not None
    }
    is_features_only = any(hasattr(info, "out_indices") for info in infos.values())
    for owner, info in infos.items():
        entries: Any = getattr(info, "info", info)
        entries = [each for each in entries if each.get("module")] if type(entries) is list else []
        prefix = f"{owner}." if owner else ""
        found = [
            finder.find_usable_sites(prefix + entry["module"])
            # features_only flattens the first level of names.
            or finder.find_usable_sites(prefix + entry["module"].replace(".", "_", 1))
            for entry in entries
        ]
        site_lists += found
        if is_features_only and any(found):
            last_index = max(index for index, sites in enumerate(found) if sites)
            cut_stages = [Stage([], (each["reduction"],)) for each in entries[last_index + 1 :]]
    return _build_stages(finder, site_lists) + cut_stages


def _find_traced_stages(finder: SiteFinder) -> list[Stage]:
    blocks = list_blocks(finder) if has_parallel_encoders(finder) else find_trunk(finder)
    stages = _build_stages(finder, (finder.find_usable_sites(call.name) for call in blocks))
    ends = _keep_last_per_resolution(stages)
    if len(ends) >= MIN_PYRAMID_RESOLUTIONS or (len(ends) > 1 and has_decoder(finder)):
        if ends[0].strides[0] >= _FIRST_DEFAULT_STRIDE and _is_stem(finder, *ends[:2]):
            # Each stage downsamples at its end, so it works at the resolution of its input.
            ends = _keep_last_per_resolution(
                [replace(stage, strides=previous.strides) for previous, stage in pairwise(stages)]
            )
        stages = ends
    if stages and _has_unused_successor(finder, stages[-1].sites[0]):
        stages.append(Stage([], (2 * stages[-1].strides[0],)))
    if len(stages) > 2 and _is_stem(finder, *stages[:2]):
        stages[0] = replace(stages[0], is_stem=True)
    return stages


def _is_stem(finder: SiteFinder, first: Stage, second: Stage) -> bool:
    """Return whether the first stage is one weighted layer, followed by another kind of block."""
    first_layers, second_layers = _split_layers(finder, [first.sites, second.sites])
    first_type, second_type = (
        type(finder.model.get_submodule(stage.sites[0].module_name)) for stage in (first, second)
    )
    return len(first_layers) <= 1 < len(second_layers) and first_type is not second_type


def _has_unused_successor(finder: SiteFinder, site: FeatureSite) -> bool:
    """Return whether the next sibling is a stage that never ran, as in an encoder cut short."""
    module = finder.model.get_submodule(site.module_name)
    siblings = finder.model.get_submodule(site.module_name.rpartition(".")[0]).children()
    return any(
        current is module
        and type(successor) is type(module)
        and successor not in finder.trace.calls
        for current, successor in pairwise(siblings)
    )
