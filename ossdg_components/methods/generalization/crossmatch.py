"""A reconstruction of CrossMatch (Zhu and Li, 2022), for which no usable code was released."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._checks import check_not_negative
from ...losses import ova_loss
from ..classifier import OpenSetClassifier
from ..one_vs_all import build_binary_head, compute_binary_entropies
from ..pool import SyntheticPool
from ..training_data import TrainingData
from .ada import ADA, MAXIMUM_ENTROPY


class CrossMatch(ADA):
    r"""A reconstruction of CrossMatch (Zhu and Li) on ADA: also generates unknown images.

    A one-vs-all head gives :math:`r_k`, the probability of "is class k". Each of :class:`ADA`'s
    rounds also fills a second pool with unknown images, by ascent from source images on

    .. math:: J = -\ln r_y + \sum_{k \ne y} \ln(1 - r_k)

    The last two terms of the loss are on a batch from that pool, and start after the first round:

    .. math:: L = L_\text{ce} + L_\text{ova} + \sum_k H(r_k) + 2 \alpha \sum_k (r_k - p_k)^2

    Example:
        >>> method = CrossMatch(OpenSetClassifier(SmallConvNet(), 2))
        >>> list(method(torch.randn(2, 3, 32, 32), torch.tensor([0, 1])))
        ['ce', 'ova']
    """

    @dataclass(frozen=True)
    class Options(ADA.Options):
        """The options of CrossMatch. It also has those of :class:`ADA`.

        Args:
            consistency_weight: the weight (alpha) of the consistency between the two heads.
            augments_known: whether a round also adds labelled images, as in ADA.
        """

        consistency_weight: float = 1.0
        augments_known: bool = True

        def __post_init__(self) -> None:
            super().__post_init__()
            check_not_negative("consistency_weight", self.consistency_weight)

    ablations: ClassVar = {
        "erm-cm": {
            "summary": "A reconstruction of CrossMatch on ERM: generates only unknown images",
            "cross_match.augments_known": False,
        },
        "me-ada-cm": {"summary": "A reconstruction of CrossMatch on ME-ADA"} | MAXIMUM_ENTROPY,
    }
    trains_score = "ova"

    def __init__(self, classifier: OpenSetClassifier, options: Options | None = None) -> None:
        super().__init__(classifier, options)
        self.binary_head = build_binary_head(classifier, classifier.encoder.num_features)
        self.unknown_pool = SyntheticPool()

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        images, labels = self.pool.mix(images, labels, self._source_count)
        known_count = len(images)
        if len(self.unknown_pool):
            images = torch.cat((images, self.unknown_pool.sample(known_count)[0].to(images.dtype)))
        features, logits = self.classifier.apply_head(self.classifier.encoder(images).pooled)
        binary_logits = self.binary_head(features).to(logits.dtype)
        losses = {
            "ce": F.cross_entropy(logits[:known_count], labels),
            "ova": ova_loss(binary_logits[:known_count], labels),
        }
        if len(self.unknown_pool):
            logits, binary_logits = logits[known_count:], binary_logits[known_count:]
            distances = 2 * (binary_logits.softmax(1)[:, 1] - logits.softmax(1)).square().sum(1)
            losses["entropy"] = compute_binary_entropies(binary_logits).sum(1).mean()
            losses["consistency"] = self.options.consistency_weight * distances.mean()
        return losses

    def run_round(self, data: TrainingData) -> None:
        if self.options.augments_known:
            super().run_round(data)
        batches = self._sample_batches(data, pool_count=0)
        self._extend_pool(self.unknown_pool, batches, self.compute_unknown_objective, data)

    def compute_unknown_objective(self, pooled: Tensor, labels: Tensor) -> Tensor:
        """Return each image's :math:`J`, which is high when every binary classifier rejects it."""
        log_rejections, log_acceptances = self.binary_head(pooled).log_softmax(1).unbind(1)
        is_label = F.one_hot(labels, self.classifier.num_classes).bool()
        return torch.where(is_label, -log_acceptances, log_rejections).sum(1)
