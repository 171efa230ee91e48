"""Inference precision: 16 bits for the encoder, and full float32 for the decision."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._modules import copy_module
from ..._torch_compat import BatchNorm, get_parameter_table, get_version_counter, tree_map
from ...backbones.encoder import TimmEncoder
from ..config.settings import Precision
from .devices import resolve_precision

_AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_MATRIX_PRODUCTS = {"linear", "einsum", "matmul", "__matmul__", "mm", "bmm", "addmm"}
# For each encoder: the state of its tensors, and its copy, or None if that cannot run.
_BFLOAT16_COPIES = WeakKeyDictionary[nn.Module, tuple[object, nn.Module | None]]()
_COPY_LOCK = threading.Lock()


def create_autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    dtype = _AUTOCAST_DTYPES.get(resolve_precision(precision, device.type))
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def compute_pooled_features(encoder: TimmEncoder, images: Tensor, precision: Precision) -> Tensor:
    """Run ``encoder``, or for bfloat16 a copy with bfloat16 weights, which outruns autocast."""
    if resolve_precision(precision, images.device.type) == "bf16-mixed" and not encoder.training:
        state, encoder_copy = _get_bfloat16_copy(encoder)
        if encoder_copy is not None:
            try:
                with torch.autocast(images.device.type, enabled=False):
                    return cast(Tensor, encoder_copy(images.bfloat16()).pooled)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # a forward that creates float32 tensors needs autocast
                _BFLOAT16_COPIES[encoder] = state, None
    with create_autocast(precision, images.device):
        return cast(Tensor, encoder(images).pooled)


def _get_bfloat16_copy(encoder: nn.Module) -> tuple[object, nn.Module | None]:
    """Return the cached copy, which is rebuilt after the encoder is modified or moved."""
    tensors = chain(encoder.parameters(), encoder.buffers())
    state = [(tensor.data_ptr(), get_version_counter(tensor)) for tensor in tensors]
    with _COPY_LOCK:
        if encoder not in _BFLOAT16_COPIES or _BFLOAT16_COPIES[encoder][0] != state:
            _BFLOAT16_COPIES[encoder] = state, _copy_as_bfloat16(encoder)
        return _BFLOAT16_COPIES[encoder]


def _copy_as_bfloat16(encoder: nn.Module) -> nn.Module:
    """BatchNorm stays in float32: it accepts 16-bit inputs, and rounding would shift its mean."""
    encoder_copy = copy_module(encoder, share_parameters=True)
    for module in encoder_copy.modules():
        if isinstance(module, BatchNorm):
            continue
        for name, parameter in list(get_parameter_table(module).items()):
            if parameter is not None and parameter.is_floating_point():
                setattr(module, name, nn.Parameter(parameter.detach().bfloat16(), False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_floating_point():
                setattr(module, name, buffer.bfloat16())
    return encoder_copy


@contextmanager
def require_full_precision(device: torch.device) -> Iterator[None]:
    """Keep float32 matrix products exact to float32, even if the process allows TF32 or bfloat16.

    That setting is global, so changing it would affect other threads. A function mode does not.
    """
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    is_reduced = device.type != "mps" and backend.matmul.fp32_precision in ("tf32", "bf16")
    with _Float64Products() if is_reduced else nullcontext():
        yield


class _Float64Products(TorchFunctionMode):
    """Computes float32 matrix products in float64, which has no reduced-precision kernels."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = getattr(func, "__name__", "") in _MATRIX_PRODUCTS
        if not is_product or not any(map(_is_float32, args)):
            return func(*args, **kwargs or {})
        args, kwargs = tree_map(lambda x: x.double() if _is_float32(x) else x, (args, kwargs or {}))
        return func(*args, **kwargs).float()


def _is_float32(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32
