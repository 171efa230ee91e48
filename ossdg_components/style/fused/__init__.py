"""The fused Triton path for GPSA, DSU and MixStyle: its switch, and the inputs that it serves."""

import os
import shutil
from functools import lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..core import is_traced
from ..layout import Layout

if TYPE_CHECKING:
    from .plan import LayerName, Plan

IS_ENABLED_BY_DEFAULT = False
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_is_enabled = IS_ENABLED_BY_DEFAULT


def set_fused_kernels(enabled: bool) -> bool:
    """Turn the fused CUDA kernels of GPSA, DSU and MixStyle on or off, for the whole process.

    They give the plain path's results for the same seed, within rounding. Inputs and machines that
    they do not serve get the plain path.

    Returns:
        The previous setting.

    Example:
        >>> previous = set_fused_kernels(True)
        >>> set_fused_kernels(previous)
        True
    """
    global _is_enabled
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be a bool, got {enabled!r}")
    previous, _is_enabled = _is_enabled, enabled
    return previous


def find_plan(name: LayerName, z: Tensor, layout: Layout, *buffers: Tensor) -> Plan | None:
    """Return the fused launches for ``z`` and the layer's buffers, or None for the plain path."""
    if not _is_enabled or is_traced(z) or type(z) is not Tensor:
        return None
    device = z.device
    for buffer in buffers:
        if buffer.dtype != torch.float32 or buffer.device != device or not buffer.is_contiguous():
            return None
    return _build_plan(name, layout, z.shape, z.stride(), z.dtype, device)


@lru_cache(maxsize=1024)
def _build_plan(
    name: LayerName,
    layout: Layout,
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Plan | None:
    if dtype not in _DTYPES or 0 in shape or not _can_run_triton(device):
        return None
    from .plan import Plan, UnsupportedInputError  # imports Triton

    try:
        return Plan(name, layout, shape, strides)
    except UnsupportedInputError:
        return None


@lru_cache
def _can_run_triton(device: torch.device) -> bool:
    if device.type == "cpu":
        is_supported = os.environ.get("TRITON_INTERPRET") == "1"
    else:
        # Triton builds its launcher with a C compiler, which runtime containers often lack.
        is_supported = (
            device.type == "cuda"
            and torch.version.hip is None
            and torch.cuda.get_device_capability(device) >= (8, 0)
            and ("CC" in os.environ or any(map(shutil.which, ("gcc", "clang"))))
        )
    return is_supported and find_spec("triton") is not None
