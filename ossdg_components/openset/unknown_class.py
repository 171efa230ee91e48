"""The score of a head that has an output for unknown."""

from typing import Any

import torch
from torch import Tensor

from .._checks import cast_like, check_count, check_logits, promote_to_float32
from .base import Score


class UnknownClassScore(Score):
    r"""Scores an image with a head of :math:`K + 1` logits, the last of which means unknown.

    .. math:: s = \frac{p_{K+1}}{p_{K+1} + \max_{k \le K} p_k}

    The threshold 0.5 rejects an image when the last logit is the largest.

    Args:
        num_classes: the number of known classes, :math:`K`.

    Shape:
        - Input: logits :math:`(B, K + 1)`.
        - Output: :math:`(B)`, from 0 to 1.

    Example:
        >>> UnknownClassScore(2)(torch.tensor([[3.0, 0.0, 3.0], [3.0, 0.0, 0.0]]))
        tensor([0.5000, 0.0474])
    """

    reads = "head"
    bounds = (0.0, 1.0)

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        check_count("num_classes", num_classes)
        self.num_classes = num_classes

    def select_inputs(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits

    def forward(self, logits: Tensor) -> Tensor:
        check_logits("logits", logits, ("B", self.num_classes + 1))
        promoted = promote_to_float32(logits)
        return cast_like(torch.sigmoid(promoted[:, -1] - promoted[:, :-1].amax(1)), logits)

    def get_arguments(self) -> dict[str, Any]:
        return {"num_classes": self.num_classes}
