"""OneRing (Yang et al., 2022), without its later stage that adapts to the target."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...losses import one_ring_loss
from ..base import Method
from ..classifier import OpenSetClassifier
from ..presets import SHARED_PRESETS


class OneRing(Method):
    """OneRing (Yang et al.): an output for unknown that must be every image's second choice.

    The loss is :class:`~ossdg_components.OneRingLoss`. The head has :math:`K + 1` outputs and no
    bias, and its rows have unit length at every step.

    Example:
        >>> method = OneRing(OpenSetClassifier(SmallConvNet(), 2))
        >>> list(method(torch.randn(2, 3, 32, 32), torch.tensor([0, 1])))
        ['one_ring']
    """

    presets: ClassVar = {
        "quick": SHARED_PRESETS["quick"] | {"score": "unknown_class"},
        "paper": {
            "steps": 4000,
            "batch_size": 64,
            "lr": 0.01,
            "lr_decay": 10,
            "backbone_lr_scale": 0.1,
            "crop": 0.75,
            "validations": 20,
            "keep": "last",
            "score": "unknown_class",
            "threshold": 0.5,
            "precision": "32-true",
        },
    }
    trains_score = "unknown_class"

    def __init__(self, classifier: OpenSetClassifier) -> None:
        super().__init__(classifier)
        in_features = classifier.encoder.num_features
        classifier.set_head(nn.Linear(in_features, classifier.num_classes + 1, bias=False))
        self.after_step()

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"one_ring": one_ring_loss(self.classifier.compute_outputs(images), labels)}

    @torch.no_grad()
    def after_step(self) -> None:
        weight = self.classifier.head.get_parameter("weight")
        weight.copy_(F.normalize(weight))
