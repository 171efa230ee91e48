"""The domain-adversarial neural network, DANN (Ganin and Lempitsky, 2015)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._checks import check_count, check_not_negative
from ...losses.reversal import reverse_gradient
from ..classifier import OpenSetClassifier
from .layers import build_hidden_layers
from .presets import PAPER, QUICK, UNKNOWN_CLASS
from .source_unknowns import ClosedSetAdaptation


class DANN(ClosedSetAdaptation):
    r"""Domain-adversarial network (Ganin and Lempitsky): features that defeat a discriminator.

    .. math::
        L = L_\text{ce} + \frac{\lambda}{2}
        \big(\mathrm{BCE}(D(R(z_s)), 1) + \mathrm{BCE}(D(R(z_t)), 0)\big)

    :math:`z_s` and :math:`z_t` are the source and the target batch after a bottleneck, and
    :math:`D` predicts their domain. :math:`R` is the identity, but multiplies the gradient by
    :math:`1 - 2 / (1 + e^{-10 q})` when the fraction :math:`q` of the steps is done. Source
    unknowns train class :math:`K + 1`; without any, :class:`ConfidenceScore` rejects.

    Example:
        >>> method, images = DANN(OpenSetClassifier(SmallConvNet(), 2)), torch.randn(2, 3, 32, 32)
        >>> list(method(images, torch.tensor([0, -1]), target_images=images))
        ['ce', 'domain']
    """

    @dataclass(frozen=True)
    class Options:
        """The options of DANN.

        Args:
            weight: lambda, the weight of the discriminator's loss.
            width: the number of features after the bottleneck.
            discriminator_width: the width of the discriminator's two hidden layers.
            balance_classes: give the K + 1 classes equal weight in the cross-entropy.
        """

        weight: float = 1.0
        width: int = 256
        discriminator_width: int = 1024
        balance_classes: bool = False

        def __post_init__(self) -> None:
            check_not_negative("weight", self.weight)
            check_count("width", self.width)
            check_count("discriminator_width", self.discriminator_width)

    presets: ClassVar = {
        "quick": QUICK
        | UNKNOWN_CLASS
        | {"lr": 0.0003, "dann.balance_classes": True, "dann.discriminator_width": 128},
        "paper": PAPER | UNKNOWN_CLASS | {"lr": 0.002, "lr_decay": 10, "weight_decay": 0.001},
    }

    def __init__(self, classifier: OpenSetClassifier, options: Options | None = None) -> None:
        super().__init__(classifier, options)
        width, hidden_width = self.options.width, self.options.discriminator_width
        classifier.set_head(
            *build_hidden_layers(classifier.encoder.num_features, width),
            nn.Linear(width, classifier.num_classes + 1),
        )
        self.discriminator = nn.Sequential(
            *build_hidden_layers(width, hidden_width, hidden_width), nn.Linear(hidden_width, 1)
        )

    def forward(self, images: Tensor, labels: Tensor, target_images: Tensor) -> dict[str, Tensor]:
        pooled = self.classifier.encoder(torch.cat((images, target_images))).pooled
        features, logits = self.classifier.apply_head(pooled)
        scale, source_count = 2 * torch.sigmoid(10 * self.progress) - 1, len(images)
        log_odds = self.discriminator(reverse_gradient(features, scale)).float()
        source_loss = F.softplus(-log_odds[:source_count]).mean()
        target_loss = F.softplus(log_odds[source_count:]).mean()
        return {
            "ce": self.compute_cross_entropy(logits[:source_count], labels),
            "domain": self.options.weight * (source_loss + target_loss) / 2,
        }
