"""Consistency between a student and its teacher."""

from typing import Literal, get_args

import torch.nn.functional as F
from torch import Tensor

from .._checks import (
    check_choice,
    check_dense_logits,
    check_floating,
    check_fraction,
    check_shape,
    promote_to_float32,
)
from .._fx import trace_as_leaf
from ..openset.scores import p_log_p
from .reduction import PerSampleLoss, Reduction, reduce_losses

Weighting = Literal["entropy", "printed", "confidence"]


@trace_as_leaf
def entropy_weighted_consistency(
    student_logits: Tensor,
    teacher_logits: Tensor,
    *,
    weighting: Weighting = "entropy",
    min_confidence: float = 0.9,
    reduction: Reduction = "mean",
) -> Tensor:
    """Compute the loss of :class:`EntropyWeightedConsistency`.

    That class gives the formula, the arguments and the shapes.

    Example:
        >>> entropy_weighted_consistency(torch.eye(2), torch.eye(2), weighting="printed")
        tensor(0.)
    """
    check_choice("weighting", weighting, get_args(Weighting))
    check_fraction("min_confidence", min_confidence)
    check_dense_logits("student_logits", student_logits)
    check_shape("teacher_logits", teacher_logits, student_logits.shape)
    check_floating("teacher_logits", teacher_logits)
    promoted, class_scale = promote_to_float32(student_logits), 1 / student_logits.shape[1]
    student_probs = promoted.softmax(1)
    teacher_probs = promote_to_float32(teacher_logits.detach()).softmax(1)
    if weighting == "confidence":
        weights = teacher_probs.amax(1) >= min_confidence
    else:
        exponents = p_log_p(promoted.detach().log_softmax(1), student_probs.detach()).sum(1)
        weights = (exponents if weighting == "entropy" else exponents * -class_scale).exp_()
    squared_errors = F.mse_loss(student_probs, teacher_probs, reduction="none").sum(1)
    return reduce_losses(weights * squared_errors, reduction, student_logits, class_scale)


class EntropyWeightedConsistency(PerSampleLoss):
    r"""KASE's adaptation loss, which makes a student agree with its teacher on unlabelled images.

    Uncertain predictions get a lower weight, because their images may be of unknown classes.

    With the student's softmax :math:`p`, its entropy :math:`H` and the teacher's softmax :math:`q`:

    .. math:: L = w \cdot \frac1K \sum_k (p_k - q_k)^2 \qquad w = e^{-H}

    Neither the weight nor the teacher gets a gradient. Each position of dense logits is a sample.

    Args:
        weighting: selects the weight :math:`w`. ``"entropy"`` is :math:`e^{-H}`, which falls with
            the entropy, as the paper's text describes. ``"printed"`` is the formula printed in the
            paper, :math:`e^{H / K}`, which rises and is nearly constant. ``"confidence"`` is 1
            where :math:`\max_k q_k` is at least ``min_confidence``, and otherwise 0 (French et al.,
            ICLR 2018).
        min_confidence: the teacher's probability that ``weighting="confidence"`` requires.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.

    Shape:
        - Input: student logits and teacher logits, each :math:`(B, K)`, or dense such as
          :math:`(B, K, H, W)`.
        - Output: a scalar, or :math:`(B)` or :math:`(B, H, W)`.

    Example:
        >>> EntropyWeightedConsistency()(torch.zeros(1, 2), torch.tensor([[99.0, 0.0]]))
        tensor(0.1250)
    """

    def __init__(
        self,
        *,
        weighting: Weighting = "entropy",
        min_confidence: float = 0.9,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        check_choice("weighting", weighting, get_args(Weighting))
        check_fraction("min_confidence", min_confidence)
        self.weighting: Weighting = weighting
        self.min_confidence = min_confidence

    def forward(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        return entropy_weighted_consistency(
            student_logits,
            teacher_logits,
            weighting=self.weighting,
            min_confidence=self.min_confidence,
            reduction=self.reduction,
        )

    def extra_repr(self) -> str:
        return f"weighting={self.weighting!r}, {super().extra_repr()}"
