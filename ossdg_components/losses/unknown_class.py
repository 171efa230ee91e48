"""Losses for a head with K + 1 outputs, the last of which means unknown."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._checks import check_fraction, check_logits, promote_to_float32
from .._fx import trace_as_leaf
from .reduction import PerSampleLoss, Reduction, reduce_losses
from .targets import SupervisedLoss, parse_target, reduce_over_target


@trace_as_leaf
def osbp_loss(logits: Tensor, *, boundary: float = 0.5, reduction: Reduction = "mean") -> Tensor:
    """Compute :class:`OSBPLoss`, which gives the formula, the arguments and the shapes.

    Example:
        >>> osbp_loss(torch.tensor([[0.0, 0.0], [0.0, 40.0]]), reduction="none")
        tensor([ 0.6931, 20.0000])
    """
    check_logits("logits", logits, ("B", "K + 1"))
    check_fraction("boundary", boundary)
    promoted = promote_to_float32(logits)
    log_odds = promoted[:, -1] - promoted[:, :-1].logsumexp(1)
    losses = boundary * F.softplus(-log_odds) + (1 - boundary) * F.softplus(log_odds)
    return reduce_losses(losses, reduction, logits)


def _compute_log_complements(log_probs: Tensor, indices: Tensor | None) -> Tensor:
    """Return ln(1 - p_y) for the labels in ``indices``, or for every output."""
    if indices is not None:
        return log_probs.scatter(1, indices, -torch.inf).logsumexp(1, keepdim=True)
    # log1p(-p) is accurate for every output but the top one, whose p can round to 1.
    top_indices = log_probs.argmax(1, keepdim=True)
    others = torch.log1p(-log_probs.exp().scatter(1, top_indices, 0.0))
    return others.scatter(1, top_indices, _compute_log_complements(log_probs, top_indices))


@trace_as_leaf
def one_ring_loss(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute :class:`OneRingLoss`, which gives the formula, the arguments and the shapes.

    Example:
        >>> one_ring_loss(torch.zeros(2, 3), torch.tensor([0, -100]), reduction="none")
        tensor([1.7918, 0.0000])
    """
    check_logits("logits", logits, ("B", "K + 1"))
    log_probs = promote_to_float32(logits).log_softmax(1)
    parsed = parse_target(target, log_probs[:, :-1], weight, ignore_index, label_smoothing)
    true_log_probs = log_probs if parsed.indices is None else log_probs.gather(1, parsed.indices)
    unknown_losses = _compute_log_complements(log_probs, parsed.indices) - log_probs[:, -1:]
    losses = unknown_losses - true_log_probs
    if parsed.indices is None:
        losses = losses[:, :-1]
    return reduce_over_target(losses, parsed, reduction, logits)


class OSBPLoss(PerSampleLoss):
    r"""The adversarial loss of open set back-propagation, OSBP (Saito et al., 2018).

    With :math:`u`, the softmax probability of the last output, for unlabelled target images:

    .. math:: \ell = -t \ln u - (1 - t) \ln(1 - u)

    Put a :class:`GradientReversal` before the last layer. That layer then moves :math:`u` towards
    :math:`t`, and the layers before it move each image to one side: known or unknown.

    Args:
        boundary: the probability :math:`t` that separates known from unknown.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.

    Shape:
        - Input: logits :math:`(B, K + 1)`.
        - Output: a scalar, or :math:`(B)`.

    Example:
        >>> OSBPLoss()(torch.tensor([[0.0, 0.0, 0.6931]]))  # the minimum, ln 2
        tensor(0.6931)
    """

    def __init__(self, *, boundary: float = 0.5, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)
        check_fraction("boundary", boundary)
        self.boundary = boundary

    def forward(self, logits: Tensor) -> Tensor:
        return osbp_loss(logits, boundary=self.boundary, reduction=self.reduction)

    def extra_repr(self) -> str:
        return f"boundary={self.boundary}, {super().extra_repr()}"


class OneRingLoss(SupervisedLoss):
    r"""The cross-entropy, plus a term that ranks unknown second for each image (Yang et al., 2022).

    The head has :math:`K + 1` logits :math:`l`, and the last one means unknown. The second term is
    that output's cross-entropy after the true class :math:`y` is removed, so it needs no images of
    unknown classes:

    .. math:: \ell(y) = -\ln p_y - \ln \frac{e^{l_{K+1}}}{\sum_{k \ne y} e^{l_k}}

    The target, ``weight``, ``ignore_index``, ``reduction`` and ``label_smoothing`` are those of
    :class:`OVALoss`, over the :math:`K` known classes.

    Shape:
        - Input: logits :math:`l`, :math:`(B, K + 1)`; class indices :math:`(B)` or probabilities
          :math:`(B, K)`.
        - Output: a scalar, or :math:`(B)`.

    Example:
        >>> OneRingLoss()(torch.tensor([[40.0, 0.0, 20.0]]), torch.tensor([0])).item() < 1e-6
        True
    """

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return one_ring_loss(logits, target, **self._get_options())
