"""An unknown score from least squares on the source's features."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .._checks import cast_like, check_count, check_positive, check_shape, disable_autocast
from .base import Score
from .features import ClassStatistics, normalize_features


class RidgeScore(Score):
    r"""How far an image falls short of any one class, by ridge regression to one-hot labels.

    With unit-length features :math:`\hat f`, their covariance :math:`C`, and each class weighing
    the same:

    .. math::
        W, b = \operatorname*{argmin}
            \ \mathrm{E}\,\|W \hat f + b - e_y\|^2 + \rho \operatorname{tr} C\,\|W\|^2 \\
        s = \frac{1 - \max_k (W \hat f + b)_k}{1 - 1 / K}

    A typical source image scores near 0, and one that favours no class scores 1. A change of
    domain moves all of an image's distances, but :math:`s` far less. Unlike a softmax, it does
    not saturate. Call :meth:`fit` first, or load a state dict.

    Args:
        num_features: :math:`D`.
        num_classes: :math:`K`.
        ridge: :math:`\rho`.

    Shape:
        - Input: pooled features :math:`(B, D)`.
        - Output: :math:`(B)`, at most 1.

    Raises:
        ValueError: it has not been fitted.

    Example:
        >>> score = RidgeScore(2, 2).fit(torch.eye(2), torch.tensor([0, 1]))
        >>> score(torch.tensor([[3.0, 0.0], [1.0, 1.0]]))
        tensor([0.0291, 1.0000])
    """

    bounds = (-math.inf, 1.0)
    min_classes = 2
    weight: Tensor
    bias: Tensor

    def __init__(self, num_features: int, num_classes: int, *, ridge: float = 0.03) -> None:
        super().__init__()
        check_count("num_features", num_features)
        check_count("num_classes", num_classes, 2)
        check_positive("ridge", ridge)
        self.num_features, self.num_classes, self.ridge = num_features, num_classes, ridge
        self.register_buffer("weight", torch.empty(0, num_features))
        self.register_buffer("bias", torch.empty(0))

    def fit(
        self, features: Tensor, labels: Tensor, class_names: Sequence[str] | None = None
    ) -> Self:
        """Solve for the source's features :math:`(N, D)` and classes :math:`(N)`.

        Classes that do not occur are left out, and do not count in :math:`K`.

        Raises:
            ValueError: a feature is not finite, a label is out of range, or one class occurs.
        """
        return self.fit_statistics(
            ClassStatistics(features, labels, self.num_features, self.num_classes)
        )

    def fit_statistics(self, statistics: ClassStatistics) -> Self:
        means = statistics.means
        if (class_count := len(means)) < self.min_classes:
            raise ValueError(f"labels must hold at least 2 classes, got {class_count}")
        offsets = means - means.mean(0)
        covariance = statistics.covariance + offsets.T @ offsets / class_count
        covariance.diagonal().add_(self.ridge * covariance.trace().clamp_min(1e-12))
        weight = torch.linalg.solve(covariance, offsets.T / class_count).T
        self.weight = weight.to(self.weight).contiguous()
        self.bias = (1 / class_count - weight @ means.mean(0)).to(self.bias)
        return self

    def forward(self, features: Tensor) -> Tensor:
        self.check_fitted(self.weight)
        check_shape("features", features, ("B", self.num_features))
        with disable_autocast(features):
            inputs = normalize_features(features)
            outputs = F.linear(inputs, self.weight.to(inputs.dtype), self.bias.to(inputs.dtype))
        return cast_like((1 - outputs.amax(1)) / (1 - 1 / len(self.bias)), features)

    def get_arguments(self) -> dict[str, Any]:
        return {
            "num_features": self.num_features,
            "num_classes": self.num_classes,
            "ridge": self.ridge,
        }
