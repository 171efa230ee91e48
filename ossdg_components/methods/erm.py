"""Empirical risk minimisation: the plain baseline."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from .._checks import check_fraction
from .base import Method
from .presets import SHARED_PRESETS


class ERM(Method):
    r"""Cross-entropy alone (empirical risk minimisation), the usual baseline.

    With the softmax probability :math:`p_y` of the true class:

    .. math:: L = -\ln p_y

    Example:
        >>> method = ERM(OpenSetClassifier(SmallConvNet(), 2))
        >>> list(method(torch.randn(2, 3, 32, 32), torch.tensor([0, 1])))
        ['ce']
    """

    @dataclass(frozen=True)
    class Options:
        """The options of ERM.

        Args:
            label_smoothing: the fraction of each label that is distributed uniformly over the
                classes.
        """

        label_smoothing: float = 0.0

        def __post_init__(self) -> None:
            check_fraction("label_smoothing", self.label_smoothing)

    presets: ClassVar = {
        name: preset | {"score": "entropy"} for name, preset in SHARED_PRESETS.items()
    }
    default_preset = "best"

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.classifier.compute_outputs(images)
        return {"ce": F.cross_entropy(logits, labels, label_smoothing=self.options.label_smoothing)}
