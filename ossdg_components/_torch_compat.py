"""Every private torch function and class that the package uses. Each has a test."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from torch.utils.module_tracker import ModuleTracker

__all__ = [
    "CHECKPOINT_WRAPPER_PREFIX",
    "COMPILE_WRAPPER_PREFIX",
    "BatchNorm",
    "assert_on_device",
    "get_buffer_table",
    "get_child_table",
    "get_compiled_original",
    "get_parameter_table",
    "get_version_counter",
    "is_batched",
    "is_functorch_active",
    "is_in_backward",
    "may_be_recomputed",
    "sample_dirichlet",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
]

# What each wrapper adds to the names of the modules inside it.
CHECKPOINT_WRAPPER_PREFIX = "_checkpoint_wrapped_module."
COMPILE_WRAPPER_PREFIX = "_orig_mod."

_MODULE_TRACKER = ModuleTracker()  # never entered, so it installs no hook


def assert_on_device(condition: Tensor, message: str) -> None:
    """Assert a one-element ``condition`` without synchronizing the host with the device."""
    torch._assert_async(condition, message)


def is_in_backward() -> bool:
    """Return whether the autograd engine is running, as in a checkpoint's recomputation."""
    return bool(_MODULE_TRACKER.is_bw)


def may_be_recomputed() -> bool:
    """Return whether the caller may be inside a gradient checkpoint's first forward pass."""
    # Reentrant checkpointing runs inside an autograd function; the other kind hooks saved tensors.
    return (
        not torch._C._is_fwd_grad_enabled()
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    )


def is_functorch_active() -> bool:
    """Return whether a ``torch.func`` transform, such as ``grad`` or ``vmap``, is running."""
    return bool(torch._C._are_functorch_transforms_active())


def is_batched(tensor: Tensor) -> bool:
    """Return whether ``tensor`` has a hidden batch dimension from any enclosing ``vmap``."""
    return torch.func.debug_unwrap(tensor).dim() > tensor.dim()


def sample_dirichlet(concentration: Tensor) -> Tensor:
    """Sample as ``torch.distributions.Dirichlet`` does, which fails under ``torch.func``."""
    return torch._sample_dirichlet(concentration)


def get_compiled_original(module: nn.Module) -> nn.Module | None:
    """Return the module inside a ``torch.compile`` wrapper, or None for any other module."""
    return module._modules.get("_orig_mod")


def get_version_counter(tensor: Tensor) -> int:
    """Return a number that rises with each in-place change. An inference tensor has none: 0."""
    return 0 if tensor.is_inference() else tensor._version


def get_child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the module's mutable table of children, including repeated and None entries."""
    return module._modules


def get_parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the mutable table of the module's own parameters."""
    return module._parameters


def get_buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the mutable table of the module's own buffers."""
    return module._buffers
