"""Argument checks and dtype rules that the components share."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.fx import Proxy

from ._torch_compat import assert_on_device, is_functorch_active

UNKNOWN = -1


def is_readable_without_sync(tensor: Tensor) -> bool:
    """Return whether reading its values neither synchronizes a device nor breaks a trace."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not is_functorch_active()


def check_shape(name: str, tensor: Tensor, expected: Sequence[int | str]) -> None:
    """Require a tensor of this shape; a string matches any size. An FX proxy has no shape."""
    if not isinstance(tensor, Tensor):
        if isinstance(tensor, Proxy):
            return
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    shape = tensor.shape
    if len(shape) == len(expected):
        for index, size in enumerate(expected):
            if not isinstance(size, str) and size != shape[index]:
                break
        else:
            return
    expected_shape = ", ".join(str(size) for size in expected)
    raise ValueError(f"{name} must have shape ({expected_shape}), got {tuple(shape)}")


def check_floating(name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be floating point, got {tensor.dtype}")


def check_logits(name: str, logits: Tensor, shape: Sequence[int | str] = ("B", "K")) -> None:
    """Require floating-point logits with two or more classes in the last dimension."""
    check_shape(name, logits, shape)
    check_floating(name, logits)
    if logits.shape[-1] < 2:
        raise ValueError(f"{name} must hold at least 2 classes, got {logits.shape[-1]}")


def check_dense_logits(name: str, logits: Tensor) -> None:
    """Require floating-point logits ``(B, K, *positions)`` with two or more classes."""
    if not isinstance(logits, Tensor) or logits.ndim < 2:
        check_shape(name, logits, ("B", "K"))
    check_floating(name, logits)
    if logits.shape[1] < 2:
        raise ValueError(f"{name} must hold at least 2 classes, got {logits.shape[1]}")


def check_labels(
    name: str, labels: Tensor, count: int | str, num_classes: int, *, allow_unknown: bool = False
) -> None:
    """Require ``count`` class indices, without synchronizing with an accelerator."""
    check_shape(name, labels, (count,))
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise TypeError(f"{name} must hold integer class indices, got {labels.dtype}")
    labels, lowest = labels.long(), UNKNOWN if allow_unknown else 0
    if is_readable_without_sync(labels) and labels.numel():
        minimum, maximum = labels.aminmax()
        if lowest <= minimum.item() and maximum.item() < num_classes:
            return
    valid = (labels >= lowest) & (labels < num_classes)
    expected = f"class indices below {int(num_classes)}" + (", or -1" if allow_unknown else "")
    check_values(name, labels, valid, expected)


def check_values(name: str, values: Tensor, valid: Tensor, expected: str) -> None:
    """Require ``valid`` everywhere: synchronously on the CPU, by a device assert elsewhere."""
    if not is_readable_without_sync(values):
        if is_functorch_active():
            # The assert has no vmap rule, so it reads the whole batch, which Dynamo cannot unwrap.
            if torch.compiler.is_compiling():
                return
            valid = torch.func.debug_unwrap(valid)
        assert_on_device(valid.all(), f"{name} must hold {expected}")
    elif not valid.all():
        raise ValueError(f"{name} must hold {expected}, got {values[~valid][0].item()}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def check_positive(name: str, value: float) -> None:
    if not value > 0:
        raise ValueError(f"{name} must be positive, got {value}")


def check_not_negative(name: str, value: float) -> None:
    if not value >= 0:
        raise ValueError(f"{name} must be at least 0, got {value}")


def check_count(name: str, value: int, minimum: int = 1, maximum: int | None = None) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if maximum is not None and value > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}")


def promote_to_float32(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float32:
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def disable_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Disable autocast on the tensor's device."""
    if tensor.is_meta or not torch.is_autocast_enabled(tensor.device.type):
        return nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def cast_like(result: Tensor, source: Tensor) -> Tensor:
    """Cast ``result`` to the dtype of ``source``. Under autocast it stays float32, as in torch."""
    if result.dtype == source.dtype:
        return result
    if not source.is_meta and torch.is_autocast_enabled(source.device.type):
        return result
    return result.to(source.dtype)
