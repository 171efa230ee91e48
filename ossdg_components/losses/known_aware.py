"""KASE's recognition loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._checks import (
    UNKNOWN,
    cast_like,
    check_dense_logits,
    check_not_negative,
    promote_to_float32,
)
from .._fx import trace_as_leaf
from ..openset.scores import p_log_p
from .reduction import Reduction, compute_weighted_mean, reduce_losses
from .targets import SupervisedLoss, has_only_labels, parse_target

_MIN_UNKNOWN_PROBABILITY = 1e-4  # a smaller remainder is the rounding error of a float32 sum


def _compute_mean_from_rows(log_probs: Tensor, labels: Tensor, entropy_scale: float) -> Tensor:
    """Compute the entropy of the unknown rows alone. Selecting them synchronizes an accelerator."""
    unknown_rows = log_probs.index_select(0, (labels == UNKNOWN).nonzero().view(-1))
    unknown_count = unknown_rows.shape[0]
    negative_entropy = p_log_p(unknown_rows, unknown_rows.exp()).sum()
    reduction = "mean" if unknown_count < labels.shape[0] else "sum"  # an empty mean is NaN
    known_mean = F.nll_loss(log_probs, labels, ignore_index=UNKNOWN, reduction=reduction)
    return known_mean.add(negative_entropy, alpha=entropy_scale / max(unknown_count, 1))


def _compute_unknown_probabilities(target: Tensor, ignore_index: int) -> Tensor:
    if not target.is_floating_point():
        return (target.long() == UNKNOWN) & (ignore_index != UNKNOWN)
    remainder = 1 - promote_to_float32(target).sum(1)
    tolerance = max(_MIN_UNKNOWN_PROBABILITY, torch.finfo(target.dtype).eps)
    return remainder.masked_fill(remainder < tolerance, 0)


@trace_as_leaf
def known_aware_loss(
    logits: Tensor,
    target: Tensor,
    *,
    unknown_weight: float = 1.0,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute :class:`KnownAwareLoss`, which gives the formula, the arguments and the shapes.

    Example:
        >>> known_aware_loss(torch.zeros(3, 2), torch.tensor([0, -1, -100]), reduction="none")
        tensor([ 0.6931, -0.3466,  0.0000])
    """
    check_dense_logits("logits", logits)
    check_not_negative("unknown_weight", unknown_weight)
    log_probs = promote_to_float32(logits).log_softmax(1)
    entropy_scale = unknown_weight / logits.shape[1]
    has_default_options = reduction == "mean" and weight is None and not label_smoothing
    if has_default_options and has_only_labels(target, logits, ignore_index, UNKNOWN):
        return cast_like(_compute_mean_from_rows(log_probs, target, entropy_scale), logits)

    parsed = parse_target(
        target, log_probs, weight, ignore_index, label_smoothing, allow_unknown=True
    )
    selected = log_probs if parsed.indices is None else log_probs.gather(1, parsed.indices)
    known_losses = parsed.apply_coefficients(-selected)
    unknown_probs = _compute_unknown_probabilities(target, ignore_index).to(log_probs.dtype)
    unknown_log_probs = torch.where(unknown_probs.unsqueeze(1) > 0, log_probs, 0)
    unknown_losses = p_log_p(unknown_log_probs, unknown_log_probs.exp()).sum(1) * unknown_probs
    if reduction != "mean":
        losses = known_losses.add(unknown_losses, alpha=entropy_scale)
        return reduce_losses(losses, reduction, logits)
    if parsed.sample_weights is None:
        known_mean = known_losses.sum() / (1 - unknown_probs).sum().clamp_min(1)
    else:
        known_mean = compute_weighted_mean(known_losses, parsed.sample_weights)
    unknown_mean = unknown_losses.sum() / unknown_probs.sum().clamp_min(1)
    return cast_like(known_mean.add(unknown_mean, alpha=entropy_scale), logits)


class KnownAwareLoss(SupervisedLoss):
    r"""KASE's recognition loss, for training data that includes images labelled as unknown (-1).

    It is the cross-entropy for samples of known classes, and it raises the entropy :math:`H` of the
    softmax :math:`p` for unknown samples:

    .. math::
        L = \operatorname*{mean}_{y \ge 0} \big(-\log p_y\big)
            - \lambda \operatorname*{mean}_{y = -1} \frac{H(p)}{K}

    A term without samples is zero, and is still part of the autograd graph.

    With target probabilities :math:`t`, the remainder :math:`u = 1 - \sum_k t_k` is the probability
    of unknown, so a row of zeros equals the label -1. A remainder below 0.0001, or below the
    epsilon of the target's dtype, counts as 0. The outer sums run over the samples:

    .. math::
        L = \frac{-\sum \sum_k w_k t_k \log p_k}{\max(1, \sum (1 - u))}
            - \lambda \frac{\sum u H(p) / K}{\max(1, \sum u)}

    Without unknown samples, this is :class:`torch.nn.CrossEntropyLoss`. :ref:`loss-targets` defines
    the options.

    Args:
        unknown_weight: the weight :math:`\lambda` of the entropy term.
        weight: the class weights :math:`w`, of shape :math:`(K)`.
        ignore_index: a label whose samples are in neither term.
        reduction: ``"mean"`` as above. ``"none"`` gives each sample's part of the two numerators,
            and ``"sum"`` their sum.
        label_smoothing: the fraction of :math:`t` that is distributed uniformly.

    Shape:
        - Input: logits :math:`(B, K)`, or dense logits such as :math:`(B, K, H, W)`; class indices
          :math:`(B)` or :math:`(B, H, W)` with -1 for unknown, or probabilities shaped like the
          logits.
        - Output: a scalar, or :math:`(B)` or :math:`(B, H, W)`.

    Example:
        >>> KnownAwareLoss()(torch.zeros(2, 2), torch.tensor([0, -1]))  # ln 2 - (ln 2) / 2
        tensor(0.3466)
        >>> KnownAwareLoss()(torch.zeros(2, 2), torch.tensor([[1.0, 0.0], [0.0, 0.0]]))
        tensor(0.3466)
    """

    def __init__(
        self,
        *,
        unknown_weight: float = 1.0,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        check_not_negative("unknown_weight", unknown_weight)
        self.unknown_weight = unknown_weight

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return known_aware_loss(
            logits, target, unknown_weight=self.unknown_weight, **self._get_options()
        )

    def extra_repr(self) -> str:
        return f"unknown_weight={self.unknown_weight}, {super().extra_repr()}"
