"""KASE's class-balance loss."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import cast_like, check_dense_logits, is_readable_without_sync, promote_to_float32
from .._fx import trace_as_leaf

# Above this mean probability, torch's binary cross-entropy and its gradient are unclamped.
_MIN_UNCLAMPED_PROBABILITY = 1e-10


@trace_as_leaf
def class_balance_loss(logits: Tensor) -> Tensor:
    """Compute :class:`ClassBalanceLoss`, which gives the formula, the arguments and the shapes.

    Example:
        >>> class_balance_loss(torch.zeros(3, 2))
        tensor(0.6931)
    """
    check_dense_logits("logits", logits)
    sample_count = logits.numel() // logits.shape[1]
    if sample_count == 0:
        raise ValueError(f"logits must hold at least one sample, got shape {tuple(logits.shape)}")
    promoted, sample_dims = promote_to_float32(logits), (0, *range(2, logits.ndim))
    # The log-space form takes three times as long, and only a very rare class needs it.
    if is_readable_without_sync(promoted):
        mean_probs = promoted.softmax(1).mean(sample_dims)
        if mean_probs.detach().amin().item() > _MIN_UNCLAMPED_PROBABILITY:
            loss = F.binary_cross_entropy(mean_probs, torch.ones_like(mean_probs))
            return cast_like(loss, logits)
    log_sums = promoted.log_softmax(1).logsumexp(sample_dims)
    return cast_like(math.log(sample_count) - log_sums.mean(), logits)


class ClassBalanceLoss(nn.Module):
    r"""A loss that is lowest when a batch's predictions are distributed evenly over the classes.

    It keeps a model from assigning all unlabelled images to one class. With the softmax
    probabilities :math:`p`, it is the cross-entropy between the uniform distribution and their
    mean:

    .. math:: L = -\frac1K \sum_k \log \frac1N \sum_n p_{nk}

    :math:`n` runs over the samples, and for dense logits over all their positions.

    Shape:
        - Input: logits :math:`(B, K)`, or dense logits such as :math:`(B, K, H, W)`.
        - Output: a scalar, at least :math:`\ln K`.

    Example:
        >>> ClassBalanceLoss()(torch.tensor([[9.0, 0.0], [0.0, 9.0]]))
        tensor(0.6931)
    """

    def forward(self, logits: Tensor) -> Tensor:
        return class_balance_loss(logits)
