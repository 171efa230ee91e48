"""The unknown rule of methods that were designed for a closed set of classes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._checks import UNKNOWN, check_positive
from ...openset import Score, max_softmax_score
from ..base import Method
from ..training_data import TrainingData


class ConfidenceScore(Score):
    r"""The top softmax probability, scaled so that the threshold 0.5 requires ``min_confidence``.

    .. math:: s = \frac{c}{c + \max_k p_k}

    :math:`p` is the softmax of the logits, and :math:`c` is ``min_confidence``.

    Shape:
        - Input: class logits :math:`(B, K)`.
        - Output: :math:`(B)`, from 0 to 1.

    Example:
        >>> ConfidenceScore(0.8)(torch.tensor([[0.8, 0.2], [0.6, 0.4]]).log())
        tensor([0.5000, 0.5714])
    """

    reads = "logits"
    bounds = (0.0, 1.0)

    def __init__(self, min_confidence: float = 0.8) -> None:
        super().__init__()
        check_positive("min_confidence", min_confidence)
        self.min_confidence = min_confidence

    def forward(self, logits: Tensor) -> Tensor:
        return self.min_confidence / (self.min_confidence + 1 - max_softmax_score(logits))

    def get_arguments(self) -> dict[str, Any]:
        return {"min_confidence": self.min_confidence}


def convert_unknown_to_class(labels: Tensor, num_classes: int) -> Tensor:
    """Replace the label -1 by ``num_classes``, the index of the last of K + 1 outputs."""
    return torch.where(labels == UNKNOWN, num_classes, labels)


class ClosedSetAdaptation(Method):
    """Trains source unknowns as class K + 1, or else rejects by :class:`ConfidenceScore`.

    A subclass's ``Options`` must have the field ``balance_classes``.
    """

    needs_target = True
    accepts_unknown = True
    trains_score = "unknown_class"

    def before_training(self, data: TrainingData) -> None:
        if self.classifier.score == "unknown_class" and UNKNOWN not in data.labels:
            self.classifier.set_score(ConfidenceScore())

    def compute_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean over the batch's images or, with ``balance_classes``, its classes."""
        classes = convert_unknown_to_class(labels, self.classifier.num_classes)
        if not self.options.balance_classes:
            return F.cross_entropy(logits, classes)
        # A quarter to a half of every batch is unknown, which biases the head towards class K + 1.
        class_sizes = F.one_hot(classes, logits.shape[1]).sum(0).clamp_min(1)
        return F.cross_entropy(logits, classes, weight=1 / class_sizes.to(logits.dtype))
