"""The deep adaptation network, DAN (Long et al., 2015)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from ..._checks import check_count, check_not_negative
from ...losses.mmd import Estimator, MKMMDLoss
from ..classifier import OpenSetClassifier
from .presets import PAPER, QUICK, UNKNOWN_CLASS
from .source_unknowns import ClosedSetAdaptation


class DAN(ClosedSetAdaptation):
    r"""Deep adaptation network (Long et al.): matches the domains by MK-MMD.

    .. math:: L = L_\text{ce} + \lambda\,\mathrm{MMD}^2(z_s, z_t)

    :math:`z_s` and :math:`z_t` are the source and the target batch after a bottleneck: a linear
    layer, ReLU and dropout. :math:`\mathrm{MMD}^2` is :class:`~ossdg_components.MKMMDLoss`. Source
    unknowns train class :math:`K + 1`; without any, :class:`ConfidenceScore` rejects.

    Example:
        >>> method, images = DAN(OpenSetClassifier(SmallConvNet(), 2)), torch.randn(2, 3, 32, 32)
        >>> list(method(images, torch.tensor([0, -1]), target_images=images))
        ['ce', 'mmd']
    """

    @dataclass(frozen=True)
    class Options:
        """The options of DAN.

        Args:
            weight: lambda, the weight of the MK-MMD loss.
            estimator: 'unbiased', 'biased' or 'linear', as in MKMMDLoss.
            width: the number of features after the bottleneck.
            balance_classes: give the K + 1 classes equal weight in the cross-entropy.
        """

        weight: float = 1.0
        estimator: Estimator = "unbiased"
        width: int = 256
        balance_classes: bool = False

        def __post_init__(self) -> None:
            check_not_negative("weight", self.weight)
            check_count("width", self.width)

    presets: ClassVar = {
        "quick": QUICK | UNKNOWN_CLASS | {"lr": 0.0001, "dan.balance_classes": True},
        "paper": PAPER | UNKNOWN_CLASS | {"lr": 0.003, "lr_decay": 3, "dan.estimator": "linear"},
    }

    def __init__(self, classifier: OpenSetClassifier, options: Options | None = None) -> None:
        super().__init__(classifier, options)
        width = self.options.width
        classifier.set_head(
            nn.Linear(classifier.encoder.num_features, width),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(width, classifier.num_classes + 1),
        )
        self.mmd = MKMMDLoss(estimator=self.options.estimator)

    def forward(self, images: Tensor, labels: Tensor, target_images: Tensor) -> dict[str, Tensor]:
        pooled = [self.classifier.encoder(batch).pooled for batch in (images, target_images)]
        features, logits = self.classifier.apply_head(torch.cat(pooled))
        source_count = len(images)
        return {
            "ce": self.compute_cross_entropy(logits[:source_count], labels),
            "mmd": self.options.weight * self.mmd(features[:source_count], features[source_count:]),
        }
