"""Metrics of unknown scores that need no threshold."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._checks import UNKNOWN, check_labels, check_logits
from .thresholds import compute_fraction_below, convert_scores, threshold_keeping

Array = NDArray[np.generic]


def _convert_inputs(
    scores: Tensor, target: Tensor, num_classes: int = 2**31
) -> tuple[Array, Array]:
    values, target = convert_scores("scores", scores), target.cpu()
    check_labels("target", target, len(values), num_classes, allow_unknown=True)
    return values, target.numpy()


def _compute_rank_probability(high: Array, low: Array) -> float:
    """Return the probability that a value of ``high`` exceeds one of ``low``; ties count half."""
    high, low = np.sort(high), np.sort(low)
    rank_sum = low.searchsorted(high, "left").sum() + low.searchsorted(high, "right").sum()
    return float(rank_sum / (2 * max(len(high) * len(low), 1)))


def auroc(scores: Tensor, target: Tensor) -> float | None:
    r"""Compute the area under the ROC curve for telling unknown images from known ones.

    It is the probability that an unknown image's score :math:`s_u` is above a known image's score
    :math:`s_k`. A perfect score gives 1, and a random one 0.5.

    .. math:: \mathrm{AUROC} = P(s_u > s_k) + \tfrac12 P(s_u = s_k)

    Args:
        scores: the scores :math:`(N)`, on any scale. Higher means more likely unknown.
        target: the true class indices :math:`(N)`, with -1 for unknown.

    Returns:
        A fraction, or ``None`` unless there are both known and unknown images.

    Raises:
        ValueError: a score is not finite, or the shapes differ.

    Example:
        >>> auroc(torch.tensor([20.0, 30.0, 50.0]), torch.tensor([0, 1, -1]))
        1.0
    """
    values, labels = _convert_inputs(scores, target)
    unknown, known = values[labels == UNKNOWN], values[labels != UNKNOWN]
    return _compute_rank_probability(unknown, known) if len(unknown) and len(known) else None


def fpr95(scores: Tensor, target: Tensor) -> float | None:
    r"""Compute the false positive rate (FPR) at a true positive rate of 95%. Lower is better.

    It is the fraction of unknown images that are accepted by the threshold that accepts 95% of the
    known ones. :math:`s_u` and :math:`s_k` are the scores of unknown and of known images:

    .. math:: \mathrm{FPR95} = P(s_u < t) \qquad t = \min \{t : P(s_k < t) \ge 0.95\}

    Args:
        scores: the scores :math:`(N)`. Higher means more likely unknown.
        target: the true class indices :math:`(N)`, with -1 for unknown.

    Returns:
        A fraction, or ``None`` unless there are both known and unknown images.

    Example:
        >>> fpr95(torch.tensor([0.1, 0.5, 0.3, 0.9]), torch.tensor([0, 1, -1, -1]))
        0.5
    """
    values, labels = _convert_inputs(scores, target)
    unknown, known = values[labels == UNKNOWN], values[labels != UNKNOWN]
    if not (len(unknown) and len(known)):
        return None
    return float(np.less(unknown, threshold_keeping(torch.from_numpy(known))).mean())


def _split_scores(
    logits: Tensor, scores: Tensor, target: Tensor
) -> tuple[Array, Array, float] | None:
    """Return the scores of unknown and of correctly classified images, and closed-set accuracy."""
    check_logits("logits", logits, (len(scores), "K"))
    values, labels = _convert_inputs(scores, target, logits.shape[1])
    unknown, correct = values[labels == UNKNOWN], values[logits.max(1)[1].cpu().numpy() == labels]
    if not 0 < len(unknown) < len(values):
        return None
    return unknown, correct, len(correct) / (len(values) - len(unknown))


def oscr_curve(logits: Tensor, scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor] | None:
    r"""Compute the open-set classification rate (OSCR) curve (Dhamija et al., NeurIPS 2018).

    For each threshold :math:`t`, the false positive rate (FPR) is the fraction of unknown images
    that are accepted. The correct classification rate (CCR) is the fraction of known images that
    are accepted and correctly classified:

    .. math::
        \mathrm{FPR}(t) = P(s < t \mid y = -1) \\
        \mathrm{CCR}(t) = P(s < t,\ \operatorname*{argmax} = y \mid y \ge 0)

    The curve runs from (0, 0) to (1, closed-set accuracy).

    Args:
        logits: the class logits :math:`(N, K)`.
        scores: the scores :math:`(N)`. Higher means more likely unknown.
        target: the true class indices :math:`(N)`, with -1 for unknown.

    Returns:
        FPR and CCR as two vectors, or ``None`` unless there are both known and unknown images.

    Example:
        >>> logits, target = torch.eye(2)[[0, 0, 1]], torch.tensor([0, 1, -1])
        >>> [axis.tolist() for axis in oscr_curve(logits, torch.tensor([0.1, 0.2, 0.9]), target)]
        [[0.0, 0.0, 1.0], [0.0, 0.5, 0.5]]
    """
    if (outcomes := _split_scores(logits, scores, target)) is None:
        return None
    unknown, correct, accuracy = outcomes
    thresholds = np.unique(np.concatenate((unknown, correct, [np.inf])))
    fpr, accepted = (
        torch.from_numpy(compute_fraction_below(part, thresholds)) for part in (unknown, correct)
    )
    return fpr, accepted * accuracy


def oscr(logits: Tensor, scores: Tensor, target: Tensor) -> float | None:
    r"""Compute the area under :func:`oscr_curve`. Higher is better.

    .. math:: \mathrm{OSCR} = \int_0^1 \mathrm{CCR}\ d\,\mathrm{FPR}

    Args:
        logits: the class logits :math:`(N, K)`.
        scores: the scores :math:`(N)`. Higher means more likely unknown.
        target: the true class indices :math:`(N)`, with -1 for unknown.

    Returns:
        A fraction, or ``None`` unless there are both known and unknown images.

    Example:
        >>> oscr(torch.eye(2)[[0, 0, 1]], torch.tensor([0.1, 0.2, 0.9]), torch.tensor([0, 1, -1]))
        0.5
    """
    if (outcomes := _split_scores(logits, scores, target)) is None:
        return None
    unknown, correct, accuracy = outcomes
    return accuracy * _compute_rank_probability(unknown, correct)
