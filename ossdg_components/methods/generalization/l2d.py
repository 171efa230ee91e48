"""Learning to Diversify, L2D (Wang et al., 2021), with a one-vs-all head: a reconstruction."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._checks import check_count, check_not_negative, check_positive, disable_autocast
from ...losses import mk_mmd_loss, ova_loss
from ...views import StyleGenerator
from ..base import Method
from ..classifier import OpenSetClassifier, create_frozen_backbone_error
from ..one_vs_all import build_binary_head
from ..presets import SHARED_PRESETS
from ..training_data import TrainingData

_NOISE_SCALE = 0.2
_TEMPERATURE = 0.07


def compute_contrastive_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Return the supervised contrastive loss (Khosla et al.). Each label must occur twice."""
    with disable_autocast(embeddings):
        directions = F.normalize(embeddings)
        similarities = directions @ directions.T / _TEMPERATURE
    is_self = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    is_positive = (labels[:, None] == labels) & ~is_self
    positive_means = (similarities * is_positive).sum(1) / is_positive.sum(1)
    return (similarities.masked_fill(is_self, -torch.inf).logsumexp(1) - positive_means).mean()


class L2D(Method):
    r"""A reconstruction of L2D (Wang et al.) with a one-vs-all head: learns to restyle images.

    A :class:`~ossdg_components.StyleGenerator` turns :math:`x` into :math:`x^+`. The classifier
    reads :math:`z = \mu + 0.2\,e^{v / 2} \epsilon`, with standard normal :math:`\epsilon` in
    training and 0 otherwise. With :math:`\mu` and :math:`v` of :math:`x`, let
    :math:`e(a) = (\mu - a)^2 e^{-v}`. On each batch the network and then the generator minimise

    .. math:: L_\text{ce} + L_\text{ova} + L_\text{supcon} + \overline{e(z^+) + v}

    .. math::
        \overline{\mathrm{MMD}^2_k(z, z^+)} + \frac{\beta}{2} \sum (e(\tilde z^+) - e(z^+))

    :math:`\tilde z^+` is :math:`z^+` shuffled over the batch, and :math:`k` runs over its classes.

    Example:
        >>> method = L2D(OpenSetClassifier(SmallConvNet(), 2))
        >>> list(method(torch.randn(2, 3, 32, 32), torch.tensor([0, 1])))
        ['ce', 'ova', 'contrastive', 'likelihood']
    """

    @dataclass(frozen=True)
    class Options:
        """The options of L2D.

        Args:
            ova_weight: the weight of the one-vs-all loss; 0 gives L2D as published.
            contrastive_weight: the weight of the supervised contrastive loss.
            information_weight: the weight (beta) of the bound on the mutual information.
            generator_lr: the learning rate of the generator, which uses SGD without momentum.
            width: the number of dimensions of the embedding.
        """

        ova_weight: float = 1.0
        contrastive_weight: float = 1.0
        information_weight: float = 0.1
        generator_lr: float = 0.005
        width: int = 512

        def __post_init__(self) -> None:
            for name in ("ova_weight", "contrastive_weight", "information_weight"):
                check_not_negative(name, getattr(self, name))
            check_positive("generator_lr", self.generator_lr)
            check_count("width", self.width)

    presets: ClassVar = {
        "quick": SHARED_PRESETS["quick"] | {"score": "entropy"},
        "paper": SHARED_PRESETS["paper"]
        | {"score": "entropy", "lr": 0.002, "batch_size": 64, "lr_drops": [0.8]},
    }

    def __init__(self, classifier: OpenSetClassifier, options: Options | None = None) -> None:
        super().__init__(classifier, options)
        if classifier.takes_features:
            raise create_frozen_backbone_error("L2D")
        in_features, width = classifier.encoder.num_features, self.options.width
        classifier.set_head(
            nn.Linear(in_features, width), nn.LeakyReLU(), nn.Linear(width, classifier.num_classes)
        )
        self.log_variance_head = nn.Sequential(nn.Linear(in_features, width), nn.ReLU())
        self.binary_head = build_binary_head(classifier, width)
        self.trains_score = "ova" if self.options.ova_weight else None
        size = 224 if classifier.example_input is None else classifier.example_input.shape[-1]
        self.generator = StyleGenerator(size, mean=[0.5] * 3, std=[0.25] * 3)

    def before_training(self, data: TrainingData) -> None:
        black, white = data.pixel_range
        self.generator.std.copy_(1 / (white - black))
        self.generator.mean.copy_(black / (black - white))

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        parameters = self.generator.parameters()
        return {"generator": torch.optim.SGD(parameters, self.options.generator_lr)}

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            restyled = self.generator(images)
        embeddings, means, log_variances = self.embed_views(images, restyled)
        options, both_labels = self.options, labels.repeat(2)
        errors = (means - embeddings[len(images) :]).square() * (-log_variances).exp()
        contrastive = compute_contrastive_loss(embeddings, both_labels)
        return {
            "ce": F.cross_entropy(self.classifier.head_modules[-1](embeddings), both_labels),
            "ova": options.ova_weight * ova_loss(self.binary_head(embeddings), both_labels),
            "contrastive": options.contrastive_weight * contrastive,
            "likelihood": (errors + log_variances).mean(),
        }

    def forward_generator(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return the generator's losses."""
        restyled = self.generator(images, resample=False)
        embeddings, means, log_variances = self.embed_views(images, restyled)
        original, generated = embeddings.chunk(2)
        shuffled = generated[torch.randperm(len(images), device=images.device)]
        differences = (means - shuffled).square() - (means - generated).square()
        information = (differences * (-log_variances).exp()).sum(1).mean() / 2
        return {
            "mmd": mk_mmd_loss(original, generated, labels, labels, estimator="biased"),
            "information": self.options.information_weight * information,
        }

    def embed_views(self, images: Tensor, restyled: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the embeddings of both views, and the means and log variances of ``images``."""
        pooled = self.classifier.encoder(torch.cat((images, restyled))).pooled
        embeddings = means = self.classifier.apply_head(pooled)[0]
        log_variances = self.log_variance_head(pooled).to(means.dtype)
        if self.training:
            embeddings = means + _NOISE_SCALE * (log_variances / 2).exp() * torch.randn_like(means)
        return embeddings, means[: len(images)], log_variances[: len(images)]

    def views(self, images: Tensor, masks: Tensor | None) -> dict[str, Tensor]:
        return {"restyled": self.generator(images)}
