"""Score objects that read the class logits or a trained head, and need no fit."""

from typing import Any

import torch
from torch import Tensor

from .._checks import check_shape
from ..heads import BinaryUnknownNetwork, MultiBinaryHead
from .base import Score
from .scores import energy_score, entropy_score, max_logit_score, max_softmax_score, ova_score


class EntropyScore(Score):
    """Wraps :func:`entropy_score`, which gives the formula and the shapes, as a :class:`Score`.

    Example:
        >>> EntropyScore()(torch.zeros(1, 4))
        tensor([1.])
    """

    reads = "logits"
    bounds = (0.0, 1.0)

    def forward(self, logits: Tensor) -> Tensor:
        return entropy_score(logits)


class MaxSoftmaxScore(Score):
    """Wraps :func:`max_softmax_score`, which gives the formula and shapes, as a :class:`Score`.

    Example:
        >>> MaxSoftmaxScore()(torch.zeros(1, 4))
        tensor([0.7500])
    """

    reads = "logits"
    bounds = (0.0, 1.0)

    def forward(self, logits: Tensor) -> Tensor:
        return max_softmax_score(logits)


class MaxLogitScore(Score):
    """Wraps :func:`max_logit_score`, which gives the formula and the shapes, as a :class:`Score`.

    Example:
        >>> MaxLogitScore()(torch.tensor([[1.0, 3.0]]))
        tensor([-3.])
    """

    reads = "logits"

    def forward(self, logits: Tensor) -> Tensor:
        return max_logit_score(logits)


class EnergyScore(Score):
    """Wraps :func:`energy_score`, which gives the formula and the shapes, as a :class:`Score`.

    Example:
        >>> EnergyScore()(torch.zeros(1, 2))
        tensor([-0.6931])
    """

    reads = "logits"

    def forward(self, logits: Tensor) -> Tensor:
        return energy_score(logits)


class OVAScore(Score):
    """Scores an image with a one-vs-all head and :func:`ova_score`, which gives the formula.

    The attribute ``head`` is a :class:`MultiBinaryHead`, which you train with :class:`OVALoss`.

    Args:
        num_features: the number of pooled features, :math:`D`.
        num_classes: the number of known classes, :math:`K`.

    Shape:
        - Input: features and class logits, concatenated by ``select_inputs``: :math:`(B, D + K)`.
        - Output: :math:`(B)`, from 0 to 1.

    Example:
        >>> score = OVAScore(16, 4)
        >>> score(score.select_inputs(torch.randn(8, 16), torch.randn(8, 4))).shape
        torch.Size([8])
    """

    reads = "head"
    bounds = (0.0, 1.0)

    def __init__(self, num_features: int, num_classes: int) -> None:
        super().__init__()
        self.head = MultiBinaryHead(num_features, num_classes)

    def select_inputs(self, features: Tensor, logits: Tensor) -> Tensor:
        return torch.cat((features, logits), 1)

    def forward(self, inputs: Tensor) -> Tensor:
        num_features = self.head.in_features
        check_shape("inputs", inputs, ("B", num_features + self.head.num_classes))
        return ova_score(inputs[:, num_features:], self.head(inputs[:, :num_features]))

    def get_arguments(self) -> dict[str, Any]:
        return {"num_features": self.head.in_features, "num_classes": self.head.num_classes}


class BinaryScore(Score):
    r"""Scores an image with a network that is trained to detect unknown images from the logits.

    .. math:: s = \mathrm{sigmoid}(\mathrm{head}(\ell))

    The attribute ``head`` is a :class:`BinaryUnknownNetwork`. Its training needs images that are
    labelled as unknown.

    Args:
        num_classes: the number of known classes, :math:`K`.

    Shape:
        - Input: class logits :math:`(B, K)`.
        - Output: :math:`(B)`, from 0 to 1.

    Example:
        >>> BinaryScore(4)(torch.randn(8, 4)).shape
        torch.Size([8])
    """

    reads = "head"
    bounds = (0.0, 1.0)

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.head = BinaryUnknownNetwork(num_classes)

    def select_inputs(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits

    def forward(self, logits: Tensor) -> Tensor:
        return torch.sigmoid(self.head(logits))

    def get_arguments(self) -> dict[str, Any]:
        return {"num_classes": self.head.num_classes}
