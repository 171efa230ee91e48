"""Targets as ``torch.nn.CrossEntropyLoss`` takes them: class indices or probabilities."""

from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from .._checks import (
    UNKNOWN,
    cast_like,
    check_count,
    check_floating,
    check_fraction,
    check_shape,
    check_values,
    is_readable_without_sync,
)
from .._modules import FullPrecisionBuffers
from .reduction import PerSampleLoss, Reduction, compute_weighted_mean, reduce_losses

_MAX_PROBABILITY = 1.01  # a mixture of 16-bit probabilities can round to more than 1
_MIN_INT64 = -(2**63)


class TargetOptions(TypedDict):
    weight: Tensor | None
    ignore_index: int
    reduction: Reduction
    label_smoothing: float


class Target(NamedTuple):
    """A validated target, for class losses of shape ``(B, K, *positions)``."""

    indices: Tensor | None
    """``(B, 1, *positions)`` in ``[0, K)``; None for probabilities and with label smoothing."""
    coefficients: Tensor | None
    """The factor of each loss that ``indices`` selects, or else of each class loss; None is 1."""
    sample_weights: Tensor | None
    """``(B, *positions)``, whose sum is the denominator of the mean; None is 1."""

    def apply_coefficients(self, losses: Tensor) -> Tensor:
        """Sum the products over dimension 1. A coefficient of 0 cancels a non-finite loss."""
        if self.coefficients is None:
            return losses.squeeze(1)
        is_cancelled = (self.coefficients == 0) & ~losses.isfinite()
        return (self.coefficients * losses.masked_fill(is_cancelled, 0)).sum(1)


def _check_weight(weight: Tensor, num_classes: int | str) -> None:
    check_shape("weight", weight, (num_classes,))
    check_floating("weight", weight)
    is_valid = (weight >= 0) & (weight < torch.inf)
    check_values("weight", weight, is_valid, "finite values of at least 0")


def has_only_labels(target: Tensor, logits: Tensor, ignore_index: int, min_label: int = 0) -> bool:
    """Return whether ``target`` is known to be ``(B)`` labels that are valid and not ignored."""
    if not (
        isinstance(target, Tensor)
        and target.dtype == torch.int64
        and logits.ndim == 2
        and target.shape == logits.shape[:1]
        and is_readable_without_sync(target)
        and target.numel()
    ):
        return False
    minimum, maximum = (bound.item() for bound in target.aminmax())
    is_in_range = min_label <= minimum and maximum < logits.shape[1]
    return is_in_range and not minimum <= ignore_index <= maximum


def parse_target(
    target: Tensor,
    logits: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    *,
    allow_unknown: bool = False,
) -> Target:
    """Validate ``target`` against ``logits`` ``(B, K, *positions)``, and apply the options.

    With ``allow_unknown``, the label -1 is valid, and has coefficient 0 like ``ignore_index``.
    """
    if weight is None and not label_smoothing and has_only_labels(target, logits, ignore_index):
        return Target(target.unsqueeze(1), None, None)
    check_fraction("label_smoothing", label_smoothing)
    num_classes = logits.shape[1]
    if weight is not None:
        _check_weight(weight, num_classes)
        weight = weight.to(logits)
    if isinstance(target, Tensor) and target.is_floating_point():
        _check_probabilities(target, logits)
        probabilities, sample_weights = target.to(logits.dtype), None
    else:
        indices, is_labelled = _parse_labels(target, logits, ignore_index, allow_unknown)
        masses = is_labelled.to(logits.dtype)
        coefficients = masses if weight is None else masses * weight[indices]
        sample_weights = coefficients.squeeze(1)
        if not label_smoothing:
            return Target(indices, coefficients, sample_weights)
        probabilities = torch.zeros_like(logits).scatter(1, indices, masses)
    if label_smoothing:
        uniform = probabilities.sum(1, keepdim=True) / num_classes
        probabilities = probabilities.lerp(uniform, label_smoothing)
    if weight is not None:
        probabilities = probabilities * weight.view(-1, *[1] * (logits.ndim - 2))
    return Target(None, probabilities, sample_weights)


def _check_probabilities(target: Tensor, logits: Tensor) -> None:
    if target.ndim != logits.ndim:
        raise TypeError(
            f"target must hold integer class indices, or probabilities of shape "
            f"{tuple(logits.shape)}, got {target.dtype} of shape {tuple(target.shape)}"
        )
    check_shape("target", target, logits.shape)
    is_valid = (target >= 0) & (target <= _MAX_PROBABILITY)
    check_values("target", target, is_valid, "probabilities between 0 and 1")


def _parse_labels(
    target: Tensor, logits: Tensor, ignore_index: int, allow_unknown: bool
) -> tuple[Tensor, Tensor]:
    """Return the class indices, and where they are labels; both ``(B, 1, *positions)``."""
    check_shape("target", target, (logits.shape[0], *logits.shape[2:]))
    if target.dtype == torch.bool:
        raise TypeError(f"target must hold integer class indices, got {target.dtype}")
    labels, num_classes = target.long().unsqueeze(1), logits.shape[1]
    is_excluded = labels == ignore_index
    if allow_unknown:
        is_excluded = is_excluded | (labels == UNKNOWN)
    indices = labels.masked_fill(is_excluded, 0)
    expected = f"ignore_index={ignore_index} or class indices below {int(num_classes)}"
    expected += ", or -1" if allow_unknown else ""
    check_values("target", labels, (indices >= 0) & (indices < num_classes), expected)
    return indices, ~is_excluded


class SupervisedLoss(PerSampleLoss, FullPrecisionBuffers):
    """Holds the options of ``torch.nn.CrossEntropyLoss``."""

    weight: Tensor | None

    def __init__(
        self,
        *,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction=reduction)
        if weight is not None:
            _check_weight(weight, "K")
        check_count("ignore_index", ignore_index, _MIN_INT64)
        check_fraction("label_smoothing", label_smoothing)
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing

    def _get_options(self) -> TargetOptions:
        return {
            "weight": self.weight,
            "ignore_index": self.ignore_index,
            "reduction": self.reduction,
            "label_smoothing": self.label_smoothing,
        }

    def extra_repr(self) -> str:
        return (
            f"ignore_index={self.ignore_index}, {super().extra_repr()}, "
            f"label_smoothing={self.label_smoothing}"
        )


def reduce_over_target(
    losses: Tensor, target: Target, reduction: Reduction, source: Tensor
) -> Tensor:
    if target.coefficients is not None or reduction == "none":
        losses = target.apply_coefficients(losses)
    if reduction == "mean" and target.sample_weights is not None:
        return cast_like(compute_weighted_mean(losses, target.sample_weights), source)
    return reduce_losses(losses, reduction, source)
