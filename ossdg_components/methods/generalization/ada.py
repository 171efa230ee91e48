"""Adversarial data augmentation: ADA (Volpi et al., 2018) and ME-ADA (Zhao et al., 2020)."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._checks import check_count, check_not_negative, check_positive
from ...openset import entropy_score
from ...views import generate_adversarial_images
from ..base import Method
from ..classifier import OpenSetClassifier, create_frozen_backbone_error
from ..pool import SyntheticPool
from ..presets import SHARED_PRESETS, Overrides
from ..training_data import TrainingData

MAXIMUM_ENTROPY: Overrides = {"ada.entropy_weight": 10.0}
_POOL_BATCH_SIZE = 32


class ADA(Method):
    r"""Adversarial data augmentation (Volpi et al.): trains on images that raise the loss.

    The loss is the cross-entropy, on the source and a pool of generated images. Each round adds to
    the pool, by :func:`~ossdg_components.generate_adversarial_images` on images from both, with

    .. math:: J = L_\text{ce} + \eta\,H(p)

    :math:`\eta` is 0 in ADA, and 10 in ME-ADA.

    Example:
        >>> method = ADA(OpenSetClassifier(SmallConvNet(), 2))
        >>> list(method(torch.randn(2, 3, 32, 32), torch.tensor([0, 1])))
        ['ce']
    """

    @dataclass(frozen=True)
    class Options:
        """The options of ADA and ME-ADA.

        Args:
            entropy_weight: the weight (eta) of the prediction's entropy in the gradient ascent.
            distance_weight: the weight (gamma) of the feature distance in the gradient ascent.
            step_size: the step size of the gradient ascent, for one image.
            step_count: the number of steps of the gradient ascent.
            rounds: the number of times that images are generated.
            interval: the fraction of the training steps that precedes each round.
            images_per_round: the maximum number of images that a round adds to a pool.
        """

        entropy_weight: float = 0.0
        distance_weight: float = 1.0
        step_size: float = 20 / 128
        step_count: int = 15
        rounds: int = 2
        interval: float = 0.1
        images_per_round: int = 4096

        def __post_init__(self) -> None:
            for name in ("entropy_weight", "distance_weight"):
                check_not_negative(name, getattr(self, name))
            for name in ("step_size", "interval"):
                check_positive(name, getattr(self, name))
            for name in ("step_count", "rounds", "images_per_round"):
                check_count(name, getattr(self, name))
            if not self.rounds * self.interval < 1:
                raise ValueError(
                    f"rounds times interval must be below 1, got {self.rounds} and {self.interval}"
                )

    presets: ClassVar = {
        "quick": SHARED_PRESETS["quick"] | {"score": "entropy", "ada.images_per_round": 128},
        "paper": SHARED_PRESETS["paper"] | {"score": "entropy"},
    }
    ablations: ClassVar = {
        "me-ada": {"summary": "ADA whose ascent also raises the entropy (Zhao et al.)"}
        | MAXIMUM_ENTROPY
    }

    def __init__(self, classifier: OpenSetClassifier, options: Options | None = None) -> None:
        super().__init__(classifier, options)
        if classifier.takes_features:
            raise create_frozen_backbone_error(type(self).__name__)
        self.pool = SyntheticPool()
        self._source_count = 0

    def before_training(self, data: TrainingData) -> None:
        self._source_count = len(data.labels)

    def before_step(self, data: TrainingData) -> None:
        for number in range(1, self.options.rounds + 1):
            round_step = round(number * self.options.interval * data.step_count)
            if data.step == min(round_step, data.step_count - 1):
                self.eval()
                self.run_round(data)
                self.train()

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        images, labels = self.pool.mix(images, labels, self._source_count)
        return {"ce": F.cross_entropy(self.classifier.compute_outputs(images), labels)}

    def run_round(self, data: TrainingData) -> None:
        """Add adversarial copies of source and pool images to the pool. Called in eval mode."""
        batches = self._sample_batches(data, len(self.pool))
        self._extend_pool(self.pool, batches, self.compute_objective, data)

    def compute_objective(self, pooled: Tensor, labels: Tensor) -> Tensor:
        """Return each image's :math:`J`."""
        logits = self.classifier.apply_head(pooled)[1]
        entropies = math.log(logits.shape[1]) * entropy_score(logits)
        losses = F.cross_entropy(logits, labels, reduction="none")
        return losses.add(entropies, alpha=self.options.entropy_weight)

    def _sample_batches(
        self, data: TrainingData, pool_count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Sample, without replacement, the source and the first ``pool_count`` pool images."""
        source_count = len(data.labels)
        indices = torch.randperm(source_count + pool_count)[: self.options.images_per_round]
        is_source = indices < source_count
        if is_source.any():
            yield from data.iterate_source(indices[is_source].tolist())
        if not is_source.all():
            for batch in (indices[~is_source] - source_count).split(_POOL_BATCH_SIZE):
                yield self.pool.inputs[batch].float(), self.pool.labels[batch]

    def _extend_pool(
        self,
        pool: SyntheticPool,
        batches: Iterable[tuple[Tensor, Tensor]],
        objective: Callable[..., Tensor],
        data: TrainingData,
    ) -> None:
        generated, all_labels = [], []
        for images, labels in batches:
            adversarial = generate_adversarial_images(
                lambda inputs: self.classifier.encoder(inputs).pooled,
                partial(objective, labels=labels),
                images,
                step_size=self.options.step_size,
                step_count=self.options.step_count,
                distance_weight=self.options.distance_weight,
                pixel_range=data.pixel_range,
            )
            generated.append(adversarial.to(pool.inputs.dtype))
            all_labels.append(labels)
        pool.add(torch.cat(generated), torch.cat(all_labels))
