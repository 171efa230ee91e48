"""Freezing the early part of any backbone."""

from dataclasses import dataclass

from torch import nn

from .dataflow import collect_ancestors
from .inputs import ExampleInput
from .sites import SiteFinder
from .stages import find_stages, list_sites
from .train_hooks import add_train_hook


def freeze_stages[ModuleT: nn.Module](
    model: ModuleT, count: int, *, example_input: ExampleInput | None = None
) -> ModuleT:
    """Freeze the first stages of a model and every weight before them, and return the model.

    The BatchNorm layers of those stages keep their running statistics: they stay in eval mode when
    the model's ``train()`` is called, until their own weights require gradients again.

    Args:
        model: any model that :func:`feature_sites` accepts. It is changed in place.
        count: how many of the stages in :func:`feature_sites` to freeze. ``-n`` freezes all but
            the last n.
        example_input: as in :func:`feature_sites`.

    Raises:
        ValueError: the model has fewer stages.

    Example:
        >>> model = freeze_stages(timm.create_model("resnet18"), 2).train()
        >>> [stage[0].conv1.weight.requires_grad for stage in (model.layer1, model.layer2)]
        [False, True]
        >>> [stage[0].bn1.training for stage in (model.layer1, model.layer2)]
        [False, True]
    """
    finder = SiteFinder(model, example_input)
    stages = [stage for stage in find_stages(finder) if stage.sites]
    if abs(count) > len(stages):
        raise ValueError(
            f"The number of stages to freeze must be between -{len(stages)} and {len(stages)}, as "
            f"the model has {len(stages)} stages, got {count}"
        )
    ancestors = collect_ancestors(
        finder.get_output(each).node for each in list_sites(stages[:count])
    )
    frozen_names = [
        name
        for name, weight in finder.model.named_parameters()
        if finder.trace.flow.get_node(weight) in ancestors
    ]
    for name in frozen_names:
        model.get_parameter(name).requires_grad = False
    for call in finder.trace.root.walk():
        has_statistics = getattr(call.module, "track_running_stats", False)
        if has_statistics and any(each.node in ancestors for each in call.outputs):
            _freeze_statistics(model, call.name)
    return model


def _freeze_statistics(model: nn.Module, norm_name: str) -> None:
    parent_name, _, child_name = norm_name.rpartition(".")
    norm = model.get_submodule(norm_name).eval()
    add_train_hook(norm, _KeepEvalMode(""))
    # Conversion to SyncBatchNorm replaces the norm, and keeps its parent.
    add_train_hook(model.get_submodule(parent_name), _KeepEvalMode(child_name))


@dataclass(frozen=True)
class _KeepEvalMode:
    """A train hook that returns a frozen norm to eval mode."""

    child_name: str
    """The norm's name in the hooked module, or empty for that module itself."""

    def __call__(self, module: nn.Module) -> None:
        norm = getattr(module, self.child_name, None) if self.child_name else module
        if norm is not None and getattr(norm, "track_running_stats", False):
            norm.training &= any(weight.requires_grad for weight in norm.parameters())
