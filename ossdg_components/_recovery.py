"""Replacing a teacher's non-finite values, which a moving average would keep permanently."""

import cmath
from collections import defaultdict
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ._checks import is_readable_without_sync, promote_to_float32
from ._pairing import PairGroups, TensorPairs, create_pairs, is_sharded

# Reading every weight would add a third to an update's memory traffic. A diverged student has
# non-finite biases too, so large parameters need only a periodic check.
_CHECK_INTERVAL = 16
_MAX_SMALL_NUMEL = 4096


def _concatenate(tensors: list[Tensor]) -> Tensor:
    if len(tensors) == 1:
        (tensor,) = tensors
        return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
    return torch.cat(list(map(Tensor.flatten, tensors)))


def _is_finite(batch: TensorPairs) -> bool:
    # A sum is several times as fast as isfinite. Its overflow causes only a needless replacement.
    return cmath.isfinite(promote_to_float32(_concatenate(batch.teacher_tensors)).sum().item())


def _replace_non_finite(batch: TensorPairs) -> None:
    tensors, values = batch.teacher_tensors, _concatenate(batch.teacher_tensors)
    torch.where(values.isfinite(), values, _concatenate(batch.student_tensors), out=values)
    if len(tensors) > 1:
        chunks = values.split([tensor.numel() for tensor in tensors])
        torch.foreach.copy_(tensors, list(map(Tensor.view_as, chunks, tensors, strict=True)))


def _build_batches(groups: PairGroups) -> tuple[list[TensorPairs], list[TensorPairs]]:
    """Return the batches to check at every update, and those to check periodically."""
    # Small tensors are batched by device and dtype, so that they need few kernels.
    small_batches = defaultdict[object, TensorPairs](create_pairs)
    large_buffers, large_parameters = list[TensorPairs](), list[TensorPairs]()
    for pairs in (groups.full_precision, groups.half_precision, groups.own_statistics):
        for tensor, source in zip(*pairs, strict=True):
            if tensor.is_meta:
                continue
            if tensor.numel() <= _MAX_SMALL_NUMEL and not is_sharded(tensor):
                small_batches[tensor.device, tensor.dtype].append(tensor, source)
            else:
                batches = large_parameters if isinstance(tensor, nn.Parameter) else large_buffers
                batches.append(TensorPairs([tensor], [source]))
    return [*small_batches.values(), *large_buffers], large_parameters


class NonFiniteRecovery:
    """Sets each non-finite value of the teacher to the student's.

    That also restores an infinite mask, which ``lerp`` turns into NaN.
    """

    def __init__(self) -> None:
        # Weak keys: groups that Pairing does not cache hold converted copies of the student.
        self._batches = WeakKeyDictionary[PairGroups, tuple[list[TensorPairs], list[TensorPairs]]]()
        self._had_non_finite: bool | None = None  # None before the first check

    def __reduce__(self) -> tuple[type[NonFiniteRecovery], tuple[()]]:
        return NonFiniteRecovery, ()  # a copy of the teacher must not include the student

    def recover_values(self, groups: PairGroups, update_count: int, *, is_capturing: bool) -> None:
        """Run after averaging. Only the first call synchronizes an accelerator."""
        if groups not in self._batches:
            self._batches[groups] = _build_batches(groups)
        constant_batches, periodic_batches = self._batches[groups]
        batches = all_batches = constant_batches + periodic_batches
        if self._had_non_finite is False and not is_capturing:
            due_batches = periodic_batches[update_count % _CHECK_INTERVAL :: _CHECK_INTERVAL]
            batches = constant_batches + due_batches
        is_readable = all(is_readable_without_sync(batch.teacher_tensors[0]) for batch in batches)
        if batches and not is_capturing and (is_readable or self._had_non_finite is None):
            self._had_non_finite = not all(map(_is_finite, batches))
            batches = all_batches if self._had_non_finite else []
        for batch in batches:
            _replace_non_finite(batch)
