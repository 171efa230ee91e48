"""The metrics of an evaluation as functions of the threshold."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._checks import UNKNOWN
from ...openset.thresholds import compute_fraction_below
from .evaluation import Evaluation

type Curve = NDArray[np.float64]


@dataclass(frozen=True)
class Tradeoff:
    """One value for each threshold. A metric that the images do not define is None."""

    acceptance: Curve | None
    """The fraction of known images that are not rejected."""
    acc_known: Curve | None
    acc_unknown: Curve | None
    h_score: Curve | None


def compute_tradeoff(evaluation: Evaluation, thresholds: ArrayLike) -> Tradeoff:
    """Return what ``evaluate`` would report at each of ``thresholds``."""
    scores, labels = evaluation.scores.numpy(), evaluation.labels.numpy()
    thresholds, is_known = np.asarray(thresholds, scores.dtype), labels != UNKNOWN
    acceptance = acc_known = acc_unknown = h_score = None
    if is_known.any():
        acceptance = compute_fraction_below(scores[is_known], thresholds)
        class_sizes = np.bincount(labels[is_known])
        correct = np.flatnonzero(evaluation.nearest_classes.numpy() == labels)
        correct = correct[scores[correct].argsort()]
        weights = 1 / (class_sizes[labels[correct]] * np.count_nonzero(class_sizes))
        acc_known = np.concatenate(([0], weights.cumsum()))[
            scores[correct].searchsorted(thresholds)
        ]
    if not is_known.all():
        acc_unknown = 1 - compute_fraction_below(scores[~is_known], thresholds)
    if acc_known is not None and acc_unknown is not None:
        h_score = 2 * acc_known * acc_unknown / (acc_known + acc_unknown).clip(1e-12)
    return Tradeoff(acceptance, acc_known, acc_unknown, h_score)
