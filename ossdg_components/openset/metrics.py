"""Accuracies of class-or-unknown predictions."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._checks import check_count, check_labels


@dataclass(frozen=True)
class OpenSetMetrics:
    """The result of :func:`open_set_metrics`, which gives the formulas.

    Each metric is a fraction between 0 and 1, or ``None`` if the labels cannot define it, for
    example without unknown images. ``str()`` formats the four metrics in percent.

    Example:
        >>> metrics = open_set_metrics(torch.tensor([0, 1, 0]), torch.tensor([0, 1, 1]), 2)
        >>> metrics.per_class, metrics.acc_known, metrics.h_score
        ((1.0, 0.5), 0.75, None)
    """

    acc_known: float | None
    """The mean accuracy over the known classes that occur."""
    acc_unknown: float | None
    """The fraction of unknown images that were rejected."""
    acc: float | None
    """The mean accuracy over the classes that occur, with unknown as one more class."""
    h_score: float | None
    """The harmonic mean of ``acc_known`` and ``acc_unknown``."""
    per_class: tuple[float | None, ...]
    """Each known class's accuracy."""

    def __str__(self) -> str:
        names = ("acc_known", "acc_unknown", "acc", "h_score")
        return "  ".join(f"{name} {percent(getattr(self, name)):>5}" for name in names)


def percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{100 * fraction:.1f}"


def open_set_metrics(predictions: Tensor, target: Tensor, num_classes: int) -> OpenSetMetrics:
    r"""Compute the accuracies and the h-score of predictions that may be unknown.

    :math:`\mathrm{acc}_c` is the accuracy on known class :math:`c`, and :math:`\mathrm{acc}_u` is
    the fraction of unknown images that are predicted as unknown. The h-score :math:`h` is high only
    if both kinds of image are handled well:

    .. math::
        \mathrm{acc}_k = \frac1K \sum_c \mathrm{acc}_c \qquad
        \mathrm{acc} = \frac{K\,\mathrm{acc}_k + \mathrm{acc}_u}{K + 1} \qquad
        h = \frac{2\,\mathrm{acc}_k\,\mathrm{acc}_u}{\mathrm{acc}_k + \mathrm{acc}_u}

    A class without images is left out of the means, and :math:`h` is 0 when both accuracies are.

    Args:
        predictions: the predicted class indices :math:`(N)`, with -1 for unknown.
        target: the true class indices :math:`(N)`, with -1 for unknown.
        num_classes: :math:`K`, the number of known classes.

    Returns:
        The metrics, as :class:`OpenSetMetrics`.

    Example:
        >>> print(open_set_metrics(torch.tensor([0, 1, -1, 0]), torch.tensor([0, 1, -1, -1]), 2))
        acc_known 100.0  acc_unknown  50.0  acc  83.3  h_score  66.7
    """
    check_count("num_classes", num_classes)
    predictions, target = (torch.as_tensor(labels).cpu() for labels in (predictions, target))
    check_labels("predictions", predictions, "N", num_classes, allow_unknown=True)
    check_labels("target", target, len(predictions), num_classes, allow_unknown=True)
    truth = target.numpy().astype(np.int64) + 1
    sizes = np.bincount(truth, minlength=num_classes + 1)
    correct = np.bincount(truth, predictions.numpy() == target.numpy(), num_classes + 1)
    accuracies, occurs = correct / sizes.clip(1), sizes > 0
    unknown, *per_class = np.where(occurs, accuracies, np.array(None)).tolist()
    known = _compute_mean(accuracies[1:][occurs[1:]])
    h_score = None
    if known is not None and unknown is not None:
        h_score = 2 * known * unknown / (known + unknown) if known + unknown else 0.0
    return OpenSetMetrics(
        known, unknown, _compute_mean(accuracies[occurs]), h_score, tuple(per_class)
    )


def _compute_mean(values: np.ndarray) -> float | None:
    return float(values.sum()) / len(values) if len(values) else None
