"""The one-vs-all network, OVANet (Saito and Saenko, 2021)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._checks import check_not_negative
from ...losses import ova_loss
from ..base import Method
from ..classifier import OpenSetClassifier
from ..one_vs_all import build_binary_head, compute_binary_entropies
from .presets import PAPER, QUICK


class OVANet(Method):
    r"""One-vs-all network (Saito and Saenko): a binary classifier for each class.

    .. math:: L = L_\text{ce} + 0.5\,L_\text{ova} + 0.1\,\frac1K \sum_k H(r_k)

    :math:`L_\text{ova}` is :class:`~ossdg_components.OVALoss` on the source. :math:`r_k` is the
    probability that the binary classifier of class :math:`k` accepts a target image, and :math:`H`
    is the binary entropy. An image is unknown when its predicted class has :math:`r_k \le 0.5`.

    Neither head has a bias, and the one-vs-all weights are rescaled to unit length after each
    step. Source unknowns are not read.

    Example:
        >>> method, images = OVANet(OpenSetClassifier(SmallConvNet(), 2)), torch.randn(2, 3, 32, 32)
        >>> list(method(images, torch.tensor([0, 1]), target_images=images))
        ['ce', 'ova', 'entropy']
    """

    @dataclass(frozen=True)
    class Options:
        """The options of OVANet.

        Args:
            ova_weight: the weight of the one-vs-all loss on the source.
            entropy_weight: the weight of the one-vs-all entropy on the target.
        """

        ova_weight: float = 0.5
        entropy_weight: float = 0.1

        def __post_init__(self) -> None:
            check_not_negative("ova_weight", self.ova_weight)
            check_not_negative("entropy_weight", self.entropy_weight)

    presets: ClassVar = {
        "quick": QUICK | {"score": "ova", "lr": 0.01},
        "paper": PAPER
        | {"score": "ova", "lr": 0.01, "lr_decay": 10, "batch_size": 36, "balanced": True},
    }
    needs_target = True
    trains_score = "ova"

    def __init__(self, classifier: OpenSetClassifier, options: Options | None = None) -> None:
        super().__init__(classifier, options)
        in_features = classifier.encoder.num_features
        classifier.set_head(nn.Linear(in_features, classifier.num_classes, bias=False))
        self.binary_head = build_binary_head(classifier, in_features)
        self.binary_head.linear.bias.requires_grad_(False).zero_()  # OVAScore always has a bias
        self.after_step()

    def forward(self, images: Tensor, labels: Tensor, target_images: Tensor) -> dict[str, Tensor]:
        pooled, options = self.classifier.encoder(images).pooled, self.options
        target_logits = self.binary_head(self.classifier.encoder(target_images).pooled)
        return {
            "ce": F.cross_entropy(self.classifier.head(pooled), labels),
            "ova": options.ova_weight * ova_loss(self.binary_head(pooled), labels),
            "entropy": options.entropy_weight * compute_binary_entropies(target_logits).mean(),
        }

    @torch.no_grad()
    def after_step(self) -> None:
        weight = self.binary_head.linear.weight
        weight.copy_(F.normalize(weight))
