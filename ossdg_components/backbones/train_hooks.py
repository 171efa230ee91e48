"""Callbacks that run after a module's ``train()`` and ``eval()``."""

from collections.abc import Callable

from torch import nn

TrainHook = Callable[[nn.Module], None]


class _HookedTrain:
    """Replaces a module's ``train``. An object, as a closure would not survive a copy."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.previous = vars(module).get("train")
        self.hooks: list[TrainHook] = []

    def __call__(self, mode: bool = True) -> nn.Module:
        if self.previous is None:
            type(self.module).train(self.module, mode)
        else:
            self.previous(mode)
        for hook in self.hooks:
            hook(self.module)
        return self.module


def add_train_hook(module: nn.Module, hook: TrainHook) -> None:
    """Call ``hook(module)`` after each change of the module's mode."""
    if not isinstance(vars(module).get("train"), _HookedTrain):
        vars(module)["train"] = _HookedTrain(module)
    vars(module)["train"].hooks.append(hook)


def remove_train_hook(module: nn.Module, hook: TrainHook) -> None:
    train = vars(module).get("train")
    if isinstance(train, _HookedTrain):
        train.hooks = [each for each in train.hooks if each != hook]
        if not train.hooks:
            restore_attribute(module, "train", train.previous)


def restore_attribute(module: nn.Module, name: str, previous: object) -> None:
    """Put back an instance attribute or, if ``previous`` is None, expose the class's again."""
    if previous is None:
        del vars(module)[name]
    else:
        vars(module)[name] = previous
