"""Open set back-propagation, OSBP (Saito et al., 2018)."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from ..._checks import check_count, check_fraction, check_not_negative
from ...losses import OSBPLoss, reverse_gradient
from ..base import Method
from ..classifier import OpenSetClassifier
from .layers import build_hidden_layers
from .presets import FROZEN_PAPER, QUICK, UNKNOWN_CLASS


class OSBP(Method):
    r"""Open set back-propagation (Saito et al.): moves target images to known or to unknown.

    .. math:: L = L_\text{ce} - \lambda \big(t \ln u + (1 - t) \ln(1 - u)\big)

    :math:`u` is a target image's probability of class :math:`K + 1`, which means unknown. The last
    layer learns to output :math:`u = t`. The hidden layers get that term's gradient reversed, so
    they move :math:`u` towards 0 or 1. Source unknowns are not read.

    Example:
        >>> method, images = OSBP(OpenSetClassifier(SmallConvNet(), 2)), torch.randn(2, 3, 32, 32)
        >>> list(method(images, torch.tensor([0, 1]), target_images=images))
        ['ce', 'boundary']
    """

    @dataclass(frozen=True)
    class Options:
        """The options of OSBP.

        Args:
            weight: lambda, the weight of the adversarial loss.
            boundary: t, the probability of unknown that the last layer is trained to give.
            width: the width of the two hidden layers.
        """

        weight: float = 1.0
        boundary: float = 0.5
        width: int = 1000

        def __post_init__(self) -> None:
            check_not_negative("weight", self.weight)
            check_fraction("boundary", self.boundary)
            check_count("width", self.width)

    presets: ClassVar = {
        "quick": QUICK | UNKNOWN_CLASS | {"lr": 0.0003, "osbp.width": 256},
        "paper": FROZEN_PAPER | UNKNOWN_CLASS | {"lr": 0.001, "lr_drops": []},
    }
    needs_target = True
    trains_score = "unknown_class"

    def __init__(self, classifier: OpenSetClassifier, options: Options | None = None) -> None:
        super().__init__(classifier, options)
        width = self.options.width
        classifier.set_head(
            *build_hidden_layers(classifier.encoder.num_features, width, width),
            nn.Linear(width, classifier.num_classes + 1),
        )
        self.boundary_loss = OSBPLoss(boundary=self.options.boundary)

    def forward(self, images: Tensor, labels: Tensor, target_images: Tensor) -> dict[str, Tensor]:
        classifier = self.classifier
        logits = classifier.compute_outputs(images)
        target_features, _ = classifier.apply_head(classifier.encoder(target_images).pooled)
        target_logits = classifier.head_modules[-1](reverse_gradient(target_features))
        return {
            "ce": F.cross_entropy(logits, labels),
            "boundary": self.options.weight * self.boundary_loss(target_logits),
        }
