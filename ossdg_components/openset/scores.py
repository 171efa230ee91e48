"""Scores that rise as an image looks more unknown, and the decision made from them."""

import math

import torch
from torch import Tensor

from .._checks import (
    UNKNOWN,
    cast_like,
    check_dense_logits,
    check_floating,
    check_shape,
    promote_to_float32,
)
from .._torch_compat import is_functorch_active

_MIN_LOG_PROB = -1000.0  # exp gives 0 in every dtype, and a scaled gradient stays finite


def p_log_p(log_probs: Tensor, probs: Tensor) -> Tensor:
    """Return p ln p, overwriting ``log_probs`` if it needs no gradient. 0 ln 0 is 0."""
    # Under vmap, requires_grad is False even for a tensor in the autograd graph.
    if log_probs.requires_grad or is_functorch_active():
        return probs * log_probs.clamp_min(_MIN_LOG_PROB)
    return log_probs.clamp_min_(_MIN_LOG_PROB).mul_(probs)


def entropy_score(logits: Tensor) -> Tensor:
    r"""Compute the entropy of the softmax :math:`p`, scaled so that 0 is one-hot and 1 is uniform.

    .. math:: s = -\frac{1}{\ln K} \sum_k p_k \ln p_k

    Shape:
        - Input: logits :math:`(B, K, *)`, such as :math:`(B, K)` or dense :math:`(B, K, H, W)`.
        - Output: :math:`(B, *)`.

    Example:
        >>> entropy_score(torch.tensor([[0.0, 0.0], [3.0, 0.0]]))
        tensor([1.0000, 0.2754])
    """
    check_dense_logits("logits", logits)
    log_probs = promote_to_float32(logits).log_softmax(1)
    negative_entropy = p_log_p(log_probs, log_probs.exp()).sum(1)
    # Subtract from 0: negation would give a one-hot prediction the score -0.
    return cast_like((0 - negative_entropy) / math.log(logits.shape[1]), logits)


def max_softmax_score(logits: Tensor) -> Tensor:
    r"""Compute one minus the largest softmax probability (Hendrycks and Gimpel, ICLR 2017).

    .. math:: s = 1 - \max_k p_k

    Shape:
        - Input: logits :math:`(B, K, *)`.
        - Output: :math:`(B, *)`, from 0 to 1.

    Example:
        >>> max_softmax_score(torch.tensor([[0.0, 0.0], [3.0, 0.0]]))
        tensor([0.5000, 0.0474])
    """
    check_dense_logits("logits", logits)
    probs = promote_to_float32(logits).softmax(1)
    # Sum the other classes: 1 - p rounds to 0 for every confident prediction.
    return cast_like(probs.scatter(1, logits.argmax(1, keepdim=True), 0.0).sum(1), logits)


def max_logit_score(logits: Tensor) -> Tensor:
    r"""Compute the negative of the largest logit (Hendrycks et al., ICML 2022).

    .. math:: s = -\max_k \ell_k

    Shape:
        - Input: logits :math:`\ell` of shape :math:`(B, K, *)`.
        - Output: :math:`(B, *)`.

    Example:
        >>> max_logit_score(torch.tensor([[1.0, 3.0]]))
        tensor([-3.])
    """
    check_dense_logits("logits", logits)
    return -logits.amax(1)


def energy_score(logits: Tensor) -> Tensor:
    r"""Compute the free energy of the logits (Liu et al., NeurIPS 2020).

    .. math:: s = -\log \sum_k e^{\ell_k}

    Shape:
        - Input: logits :math:`\ell` of shape :math:`(B, K, *)`.
        - Output: :math:`(B, *)`.

    Example:
        >>> energy_score(torch.zeros(1, 2))
        tensor([-0.6931])
    """
    check_dense_logits("logits", logits)
    return cast_like(-promote_to_float32(logits).logsumexp(1), logits)


def ova_score(logits: Tensor, binary_logits: Tensor) -> Tensor:
    r"""Compute a one-vs-all head's probability that the predicted class is wrong, as in OVANet.

    .. math:: s = p^{\hat y}(0 \mid x) \qquad \hat y = \operatorname*{argmax}_k \ell_k

    Shape:
        - Input: the class ``logits`` :math:`(B, K, *)`, and the ``binary_logits``
          :math:`(B, 2, K, *)` of a :class:`MultiBinaryHead`.
        - Output: :math:`(B, *)`, from 0 to 1.

    Example:
        >>> ova_score(torch.tensor([[0.0, 1.0]]), torch.tensor([[[9.0, 0.0], [0.0, 0.0]]]))
        tensor([0.5000])
    """
    check_dense_logits("logits", logits)
    batch_size, num_classes, *spatial_shape = logits.shape
    check_shape("binary_logits", binary_logits, (batch_size, 2, num_classes, *spatial_shape))
    check_floating("binary_logits", binary_logits)
    predicted = logits.argmax(1)[:, None, None].expand(-1, 2, 1, *spatial_shape)
    pair = promote_to_float32(binary_logits.gather(2, predicted))
    return cast_like(pair.softmax(1)[:, 0, 0], binary_logits)


def predict_open_set(
    logits: Tensor, *, threshold: float = 0.5, scores: Tensor | None = None
) -> Tensor:
    r"""Return each sample's most probable class, or -1 if its score reaches the threshold.

    .. math::
        \hat y = \begin{cases} \operatorname*{argmax}_k p_k & s < t \\
        -1 & \text{otherwise} \end{cases}

    The default is DEBUG's rule, which rejects a sample if the entropy of its softmax :math:`p` is
    at least half of the maximum. A NaN score also gives -1.

    Args:
        logits: the classifier's output for the known classes.
        threshold: the lowest score :math:`t` that is rejected as unknown.
        scores: the scores :math:`s`, where higher means more likely unknown. The default is
            :func:`entropy_score`.

    Shape:
        - Input: logits :math:`(B, K, *)`; scores :math:`(B, *)`.
        - Output: int64 :math:`(B, *)`.

    Example:
        >>> predict_open_set(torch.tensor([[0.0, 9.0, 0.0], [0.1, 0.0, 0.2]]))
        tensor([ 1, -1])
    """
    check_dense_logits("logits", logits)
    if math.isnan(threshold):
        raise ValueError("threshold must be a number, got nan")
    if scores is None:
        scores = entropy_score(promote_to_float32(logits))
    check_shape("scores", scores, (logits.shape[0], *logits.shape[2:]))
    # A comparison with 16-bit scores would round the threshold to 16 bits.
    return torch.where(promote_to_float32(scores) < threshold, logits.argmax(1), UNKNOWN)
