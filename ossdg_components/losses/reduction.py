"""Reducing per-sample losses."""

from typing import Literal, get_args

from torch import Tensor, nn

from .._checks import cast_like, check_choice

Reduction = Literal["mean", "sum", "none"]
_REDUCTIONS = get_args(Reduction)


def check_reduction(reduction: Reduction) -> None:
    check_choice("reduction", reduction, _REDUCTIONS)


def reduce_losses(
    losses: Tensor, reduction: Reduction, source: Tensor, scale: float = 1.0
) -> Tensor:
    """Reduce ``scale * losses`` over all elements, and cast the result like ``source``."""
    check_reduction(reduction)
    if reduction == "mean":
        if scale == 1 and losses.numel():
            return cast_like(losses.mean(), source)
        scale = scale / max(losses.numel(), 1)
    if reduction != "none":
        losses = losses.sum()
    return cast_like(losses if scale == 1 else losses * scale, source)


def compute_weighted_mean(weighted_losses: Tensor, weights: Tensor) -> Tensor:
    """Divide the sum of ``weighted_losses`` by that of ``weights``, or by 1 if that is 0."""
    total_weight = weights.sum()
    return weighted_losses.sum() / total_weight.masked_fill(total_weight == 0, 1)


class PerSampleLoss(nn.Module):
    """Holds the ``reduction`` option."""

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__()
        check_reduction(reduction)
        self.reduction: Reduction = reduction

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}"
