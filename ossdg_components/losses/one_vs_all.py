"""One-vs-all losses for a multi-binary head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._checks import check_logits, promote_to_float32
from .._fx import trace_as_leaf
from .reduction import Reduction
from .targets import SupervisedLoss, parse_target, reduce_over_target


def _compute_log_odds(logits: Tensor) -> Tensor:
    # A two-way softmax is the sigmoid of the difference, whose log stays exact where it saturates.
    negative_logits, positive_logits = promote_to_float32(logits).unbind(1)
    return positive_logits - negative_logits


def _compute_positive_losses(log_odds: Tensor, indices: Tensor | None) -> Tensor:
    """Return the loss for the labels in ``indices``, or for each of the K possible labels."""
    return F.softplus(-(log_odds if indices is None else log_odds.gather(1, indices)))


def _compute_negative_losses(log_odds: Tensor, indices: Tensor | None) -> Tensor:
    """Return the hardest negative's loss for the labels in ``indices``, or for each label."""
    if indices is not None:
        return F.softplus(log_odds.scatter(1, indices, -torch.inf).max(1, keepdim=True).values)
    # The hardest negative is the top class for every label but that class itself.
    top_log_odds, top_indices = log_odds.max(1, keepdim=True)
    top_label_losses = _compute_negative_losses(log_odds, top_indices)
    return F.softplus(top_log_odds).expand_as(log_odds).scatter(1, top_indices, top_label_losses)


@trace_as_leaf
def ova_loss(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute :class:`OVALoss`, which gives the formula, the arguments and the shapes.

    Example:
        >>> ova_loss(torch.zeros(2, 2, 3), torch.tensor([0, -100]), reduction="none")
        tensor([1.3863, 0.0000])
    """
    check_logits("logits", logits, ("B", 2, "K"))
    log_odds = _compute_log_odds(logits)
    parsed = parse_target(target, log_odds, weight, ignore_index, label_smoothing)
    positive_losses = _compute_positive_losses(log_odds, parsed.indices)
    negative_losses = _compute_negative_losses(log_odds, parsed.indices)
    return reduce_over_target(positive_losses + negative_losses, parsed, reduction, logits)


@trace_as_leaf
def edge_ova_loss(
    image_logits: Tensor,
    edge_logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute :class:`EdgeOVALoss`, which gives the formula, the arguments and the shapes.

    Example:
        >>> edge_ova_loss(torch.zeros(1, 2, 3), torch.zeros(1, 2, 3), torch.tensor([0]))
        tensor(1.3863)
    """
    check_logits("image_logits", image_logits, ("B", 2, "K"))
    check_logits("edge_logits", edge_logits, image_logits.shape)
    image_log_odds, edge_log_odds = _compute_log_odds(image_logits), _compute_log_odds(edge_logits)
    parsed = parse_target(target, image_log_odds, weight, ignore_index, label_smoothing)
    image_losses = _compute_negative_losses(image_log_odds, parsed.indices)
    edge_losses = _compute_negative_losses(edge_log_odds, parsed.indices)
    positive_losses = _compute_positive_losses(edge_log_odds, parsed.indices)
    losses = positive_losses.add(edge_losses + image_losses, alpha=0.5)
    return reduce_over_target(losses, parsed, reduction, image_logits)


class OVALoss(SupervisedLoss):
    r"""The one-vs-all (OVA) loss for a :class:`MultiBinaryHead` (DEBUG Eq. 12, from OVANet).

    The binary classifier of the true class :math:`y` learns to accept the image :math:`x`. Of the
    other classifiers, only the one that accepts it most strongly, the hardest negative, learns to
    reject it:

    .. math:: \ell(y) = -\log p^y(1 \mid x) - \min_{k \ne y} \log p^k(0 \mid x)

    With target probabilities :math:`t`, a sample's loss is :math:`\sum_k w_k t_k \ell(k)`.
    :ref:`loss-targets` defines the options and the mean.

    Args:
        weight: the class weights :math:`w`, of shape :math:`(K)`.
        ignore_index: a label whose samples have no loss.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        label_smoothing: the fraction of :math:`t` that is distributed uniformly.

    Shape:
        - Input: logits :math:`(B, 2, K)` from :class:`MultiBinaryHead`; class indices :math:`(B)`
          or probabilities :math:`(B, K)`.
        - Output: a scalar, or :math:`(B)`.

    Example:
        >>> OVALoss()(torch.zeros(1, 2, 3), torch.tensor([0]))  # 2 ln 2
        tensor(1.3863)
        >>> OVALoss()(torch.zeros(1, 2, 3), torch.tensor([[0.7, 0.3, 0.0]]))
        tensor(1.3863)
    """

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return ova_loss(logits, target, **self._get_options())


class EdgeOVALoss(SupervisedLoss):
    r"""The one-vs-all loss with an image's edge map as the positive example (DEBUG Eq. 13).

    The true class's classifier learns to accept the edge map :math:`\psi(x)`, which
    :class:`EdgeMap` computes. The hardest negative learns to reject both the edge map and the image
    :math:`x`:

    .. math::
        \ell(y) = -\log p^y(1 \mid \psi(x)) - \tfrac12 \min_{k \ne y} \log p^k(0 \mid \psi(x))
            - \tfrac12 \min_{k \ne y} \log p^k(0 \mid x)

    The target, ``weight``, ``ignore_index``, ``reduction`` and ``label_smoothing`` are those of
    :class:`OVALoss`.

    Shape:
        - Input: image logits and edge logits, each :math:`(B, 2, K)`; class indices :math:`(B)` or
          probabilities :math:`(B, K)`.
        - Output: a scalar, or :math:`(B)`.

    Example:
        >>> EdgeOVALoss()(torch.zeros(1, 2, 3), torch.zeros(1, 2, 3), torch.tensor([0]))
        tensor(1.3863)
    """

    def forward(self, image_logits: Tensor, edge_logits: Tensor, target: Tensor) -> Tensor:
        return edge_ova_loss(image_logits, edge_logits, target, **self._get_options())
