"""Copying, unwrapping and casting modules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn

from ._copying import copy_module
from ._torch_compat import get_buffer_table, get_compiled_original

__all__ = ["FullPrecisionBuffers", "copy_module", "to_channels_last", "unwrap", "use_eval_mode"]


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside any ``torch.compile`` and data-parallel wrappers."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    compiled = get_compiled_original(module)
    return module if compiled is None else unwrap(compiled)


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Put ``module`` in eval mode, and afterwards restore the mode of each submodule."""
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    try:
        for submodule, _ in modes:
            submodule.training = False  # eval() may do more, such as merging LoRA weights
        yield
    finally:
        for submodule, was_training in modes:
            submodule.training = was_training


def to_channels_last[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """Convert the 2-D convolutions alone. Other weights may be viewed in ways that this breaks."""
    for child in module.modules():
        if isinstance(child, nn.Conv2d):
            child.weight.data = child.weight.data.to(memory_format=torch.channels_last)
    return module


class FullPrecisionBuffers(nn.Module):
    """A module whose own buffers stay in float32 when its model is cast to 16 bits."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, after in self.named_buffers(recurse=False):
            if after.dtype in (torch.float16, torch.bfloat16):
                get_buffer_table(self)[name] = before[name].to(after.device, torch.float32)
        return self
