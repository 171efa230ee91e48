"""Adaptive batch normalisation, AdaBN (Li et al., 2018)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from ..._torch_compat import BatchNorm
from ..classifier import OpenSetClassifier, create_frozen_backbone_error
from ..training_data import TrainingData
from .presets import PAPER, QUICK, UNKNOWN_CLASS
from .source_unknowns import ClosedSetAdaptation


class AdaBN(ClosedSetAdaptation):
    r"""Adaptive BatchNorm (Li et al.): trains on the source, then takes the target's statistics.

    The loss is the source's cross-entropy. After training, each BatchNorm layer computes

    .. math:: y = \gamma\,\frac{x - \mu_t}{\sqrt{\sigma_t^2 + \epsilon}} + \beta

    :math:`\mu_t` and :math:`\sigma_t^2` are the mean and the variance of the target's batches,
    averaged. A frozen layer gets the source's statistics before training, so that each domain is
    normalised by its own. Source unknowns train class :math:`K + 1`; without any,
    :class:`ConfidenceScore` rejects.

    Raises:
        ValueError: the backbone has no BatchNorm.

    Example:
        >>> method, images = AdaBN(OpenSetClassifier(SmallConvNet(), 2)), torch.randn(2, 3, 32, 32)
        >>> list(method(images, torch.tensor([0, -1])))
        ['ce']
    """

    @dataclass(frozen=True)
    class Options:
        """The options of AdaBN.

        Args:
            balance_classes: give the K + 1 classes equal weight in the cross-entropy.
        """

        balance_classes: bool = False

    presets: ClassVar = {
        # The stem and four stages hold every weight of a ResNet.
        "quick": QUICK
        | UNKNOWN_CLASS
        | {"frozen_stages": 5, "lr": 0.0003, "ada_bn.balance_classes": True},
        "paper": PAPER | UNKNOWN_CLASS | {"lr": 0.003, "lr_decay": 3},
    }

    def __init__(self, classifier: OpenSetClassifier, options: Options | None = None) -> None:
        super().__init__(classifier, options)
        if classifier.takes_features:
            raise create_frozen_backbone_error("AdaBN")
        if not self._list_norms():
            raise ValueError(
                "AdaBN needs a backbone with BatchNorm layers, such as a ResNet, got "
                f"{type(classifier.encoder.model).__name__}"
            )
        classifier.set_head(nn.Linear(classifier.encoder.num_features, classifier.num_classes + 1))

    def before_training(self, data: TrainingData) -> None:
        super().before_training(data)
        if not all(norm.training for norm in self._list_norms()):
            # Shuffled, as a batch of one class would underestimate the variance.
            batches = data.iterate_source(torch.randperm(len(data.labels)).tolist())
            self._estimate_statistics(images for images, _ in batches)

    def forward(
        self, images: Tensor, labels: Tensor, target_images: Tensor | None = None
    ) -> dict[str, Tensor]:
        return {"ce": self.compute_cross_entropy(self.classifier.compute_outputs(images), labels)}

    def after_training(self, data: TrainingData) -> None:
        self._estimate_statistics(data.iterate_target())

    def _list_norms(self) -> list[BatchNorm]:
        modules = self.classifier.encoder.modules()
        return [m for m in modules if isinstance(m, BatchNorm) and m.track_running_stats]

    @torch.no_grad()
    def _estimate_statistics(self, batches: Iterable[Tensor]) -> None:
        """Replace the running statistics by the batches' averages, weighted by batch size."""
        momenta = {norm: norm.momentum for norm in self._list_norms()}
        encoder, image_count = self.classifier.encoder.eval(), 0
        for images in batches:
            if len(images) == 1:
                continue  # BatchNorm raises for one image if a feature map has one position
            image_count += len(images)
            for norm in momenta:
                norm.training, norm.momentum = True, len(images) / image_count
            encoder(images)
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        self.classifier.train(self.training)
        if not image_count:
            raise ValueError("AdaBN needs a batch of at least 2 images of each domain, got 1")
