"""Thresholds for any score, from source images alone."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._checks import check_floating, check_shape, promote_to_float32


def convert_scores(name: str, scores: Tensor) -> NDArray[Any]:
    check_shape(name, scores, "N")
    values = promote_to_float32(scores.detach().cpu()).numpy()
    if not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, got inf or NaN")
    return values


def _convert_non_empty_scores(name: str, scores: Tensor) -> NDArray[Any]:
    values = convert_scores(name, scores)
    check_floating(name, scores)
    if not len(values):
        raise ValueError(f"{name} must hold at least one score, got none")
    return values


def compute_fraction_below(values: NDArray[Any], thresholds: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.sort(values).searchsorted(thresholds) / max(len(values), 1))


def threshold_keeping(known_scores: Tensor, share: float = 0.95) -> float:
    r"""Return the lowest threshold that accepts a given fraction of the known images.

    .. math:: t = \min \{t : P(s < t) \ge \text{share}\}

    The fraction holds for the domain that the scores come from. Scores are higher in a new domain,
    so use images of that domain, or use :func:`calibrate_score` if you have none.

    Args:
        known_scores: the scores :math:`(N)` of known images that the model was not trained on.
        share: the fraction to accept, above 0 and at most 1.

    Raises:
        ValueError: there are no scores, or one is not finite.

    Example:
        >>> round(threshold_keeping(torch.tensor([0.1, 0.2, 0.3, 0.9]), 0.75), 3)
        0.3
    """
    if not 0 < share <= 1:
        raise ValueError(f"share must be above 0 and at most 1, got {share}")
    values = _convert_non_empty_scores("known_scores", known_scores)
    rank = max(math.ceil(round(share * len(values), 9)) - 1, 0)
    # The next value in the scores' own dtype, so that 16-bit comparisons accept it too.
    last_accepted = torch.tensor(np.partition(values, rank)[rank]).to(known_scores.dtype)
    return last_accepted.nextafter(last_accepted.new_tensor(math.inf)).item()


def threshold_halfway(known_scores: Tensor) -> float:
    r"""Return the threshold halfway between the median score of known images and 1.

    .. math:: t = \frac{\mathrm{median}(s) + 1}{2}

    It suits a score that is 1 when no class is preferred, such as :func:`entropy_score` or
    :class:`RidgeScore`, and leaves a margin for a change of domain. For a model that is confident
    on its source domain, it equals DEBUG's threshold of 0.5.

    Args:
        known_scores: the scores :math:`(N)` of known images that the model was not trained on.

    Raises:
        ValueError: there are no scores, or one is not finite.

    Example:
        >>> threshold_halfway(torch.tensor([0.0, 0.25, 0.9]))
        0.625
    """
    return (float(np.median(_convert_non_empty_scores("known_scores", known_scores))) + 1) / 2


def threshold_between(known_scores: Tensor, unknown_scores: Tensor) -> float:
    r"""Return the threshold that best separates the scores of known and of unknown images.

    It maximises the harmonic mean of the fraction :math:`a` of known images that are accepted and
    the fraction :math:`r` of unknown images that are rejected:

    .. math::
        t = \operatorname*{argmax}_t \frac{2 a r}{a + r} \\
        a = P(s_k < t) \qquad r = P(s_u \ge t)

    The result lies midway between the two scores that it separates.

    Args:
        known_scores: the scores :math:`(N)` of known images.
        unknown_scores: the scores :math:`(M)` of unknown images. Images of any classes that the
            model was not trained on can serve as these.

    Raises:
        ValueError: either has no scores, or one that is not finite.

    Example:
        >>> threshold_between(torch.tensor([0.0, 1.0]), torch.tensor([3.0, 4.0]))
        2.0
    """
    known = _convert_non_empty_scores("known_scores", known_scores)
    unknown = _convert_non_empty_scores("unknown_scores", unknown_scores)
    thresholds = np.unique(np.concatenate((known, unknown)))
    accepted, rejected = (
        compute_fraction_below(known, thresholds),
        1 - compute_fraction_below(unknown, thresholds),
    )
    best = int((accepted * rejected / (accepted + rejected).clip(1e-12)).argmax())
    below, above = thresholds[max(best - 1, 0)], thresholds[best]
    return float(middle if (middle := below / 2 + above / 2) > below else above)
