"""Assign and transform iteratively, ATI (Busto and Gall, 2017)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._checks import UNKNOWN, check_count, check_fraction, check_positive
from ...openset import Score
from ..base import Method
from ..training_data import TrainingData
from .fitting import (
    FeatureNormalization,
    OneVsOneHead,
    build_projection,
    compute_principal_axes,
    encode_domains,
)
from .presets import FROZEN_PAPER, QUICK, UNKNOWN_CLASS
from .source_unknowns import convert_unknown_to_class

_MIN_RESIDUAL_CHANGE = 0.01
_MIN_RELATIVE_STD = 0.01
_PUBLISHED_WIDTH = 4096
_RANK_TOLERANCE = 1e-8  # the means of centred features are linearly dependent


class ClassDistanceScore(Score):
    r"""The distance :math:`d` to the predicted class's mean, relative to a radius.

    .. math:: s = \frac{d}{d + \lambda}

    The threshold 0.5 rejects an image beyond the radius :math:`\lambda`. :class:`ATI` sets the
    buffers ``means`` and ``radius``, which start at 0 and 1.

    Shape:
        - Input: features and class logits, concatenated by ``select_inputs``: :math:`(B, D + K)`.
        - Output: :math:`(B)`, from 0 to 1.

    Example:
        >>> ClassDistanceScore(1, 2)(torch.tensor([[3.0, 1.0, 0.0]]))
        tensor([0.7500])
    """

    reads = "head"
    bounds = (0.0, 1.0)
    means: Tensor
    radius: Tensor

    def __init__(self, num_features: int, num_classes: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(num_classes, num_features))
        self.register_buffer("radius", torch.ones(()))

    def select_inputs(self, features: Tensor, logits: Tensor) -> Tensor:
        return torch.cat((features, logits), 1)

    def forward(self, inputs: Tensor) -> Tensor:
        width = self.means.shape[1]
        differences = inputs[:, :width] - self.means[inputs[:, width:].argmax(1)]
        distances: Tensor = torch.linalg.vector_norm(differences, dim=1)
        return distances / (distances + self.radius)

    def get_arguments(self) -> dict[str, Any]:
        return {"num_features": self.means.shape[1], "num_classes": len(self.means)}


class ATI(Method):
    r"""Assign and transform iteratively (Busto and Gall): maps the source onto the target.

    Features are divided by their sum of magnitudes, standardised in each domain and reduced by a
    joint PCA. Each round assigns the target images to the nearest source class mean, omits those
    beyond the radius :math:`\lambda`, and moves the source :math:`X`:

    .. math:: W = I + S^+ (T - S) \qquad X \leftarrow 0.34\,X + 0.66\,X W

    The rows of :math:`T` are the assigned images, those of :math:`S` are their class means, and
    :math:`S^+` is the pseudoinverse. A linear SVM is then fitted to the moved source. Source
    unknowns are its class :math:`K + 1`; without any, :class:`ClassDistanceScore` rejects. The
    method takes no training steps.

    Example:
        One round moves the source 66% of the way to a target that is 1 further out:

        >>> method = ATI(OpenSetClassifier(SmallConvNet(), 2), ATI.Options(rounds=1))
        >>> method.transform_source(2 * torch.eye(2), torch.arange(2), target=3 * torch.eye(2))
        tensor([[2.6600, 0.0000],
                [0.0000, 2.6600]])
    """

    @dataclass(frozen=True)
    class Options:
        """The options of ATI.

        Args:
            rounds: the largest number of rounds; 0 leaves the source where it is.
            step_fraction: how far each round moves the source towards its mapped position.
            radius_fraction: the radius, from the smallest distance at 0 to the largest at 1.
            width_fraction: the fraction of the features' width that the PCA keeps.
            svm_penalty: the SVM's C for 4,096 features. For D features it is scaled by 4,096 / D,
                as the squared norm of standardised features is D.
            svm_image_count: if it is set, C is also scaled by this / N for N source images. The
                SVM's loss is a sum over the images, so a fixed C underfits a small source.
        """

        rounds: int = 4
        step_fraction: float = 0.66
        radius_fraction: float = 0.5
        width_fraction: float = 0.3
        svm_penalty: float = 0.001
        svm_image_count: int | None = None

        def __post_init__(self) -> None:
            check_count("rounds", self.rounds, 0)
            for name in ("step_fraction", "radius_fraction", "width_fraction"):
                check_fraction(name, getattr(self, name))
            check_positive("svm_penalty", self.svm_penalty)
            if self.svm_image_count is not None:
                check_count("svm_image_count", self.svm_image_count)

    presets: ClassVar = {
        "quick": QUICK | UNKNOWN_CLASS | {"ati": {"svm_penalty": 0.0001, "svm_image_count": 1000}},
        "paper": FROZEN_PAPER | UNKNOWN_CLASS,
    }
    needs_target = True
    accepts_unknown = True
    trains_score = "unknown_class"

    def after_training(self, data: TrainingData) -> None:
        classifier, normalization = self.classifier, FeatureNormalization(p=1)
        source, target = map(normalization, encode_domains(classifier, data))
        target_mean, target_std = _compute_statistics(target)
        source_mean, source_std = _compute_statistics(source)
        source, target = (source - source_mean) / source_std, (target - target_mean) / target_std
        width = max(round(self.options.width_fraction * source.shape[1]), 1)
        axes = compute_principal_axes(torch.cat((source, target)))[1][:width]
        labels = convert_unknown_to_class(data.labels, classifier.num_classes)
        target = target @ axes.T
        source = self.transform_source(source @ axes.T, labels, target)

        svm = OneVsOneHead(width, int(labels.max()) + 1)
        penalty = self.options.svm_penalty * _PUBLISHED_WIDTH / len(target_mean)
        svm.fit(
            source, labels, penalty * (self.options.svm_image_count or len(source)) / len(source)
        )
        classifier.set_head(normalization, build_projection(axes / target_std, target_mean), svm)
        classifier.to(self.progress.device)
        if classifier.score == "unknown_class" and UNKNOWN not in data.labels:
            score, means = (
                ClassDistanceScore(width, svm.num_classes),
                _compute_class_means(source, labels),
            )
            score.means.copy_(means)
            score.radius.copy_(self._compute_radius(torch.cdist(target, means)).clamp_min(1e-12))
            classifier.set_score(score)

    def transform_source(self, source: Tensor, labels: Tensor, target: Tensor) -> Tensor:
        """Return the moved source. ``labels`` must hold every index from 0 to their maximum."""
        residuals: list[float] = []
        previous_assignments = None
        for _ in range(self.options.rounds):
            means = _compute_class_means(source, labels)
            distances = torch.cdist(target, means)
            nearest_distances, nearest = distances.min(1)
            is_kept = nearest_distances <= self._compute_radius(distances)
            assignments = torch.where(is_kept, nearest, UNKNOWN)
            if previous_assignments is not None and torch.equal(assignments, previous_assignments):
                break
            assigned_means = means[nearest[is_kept]]
            offsets = target[is_kept] - assigned_means
            change = torch.linalg.pinv(assigned_means, rtol=_RANK_TOLERANCE) @ offsets  # W - I
            residual = float((assigned_means @ change - offsets).square().sum())
            if residuals and residuals[-1] - residual < _MIN_RESIDUAL_CHANGE * residuals[0]:
                break
            source = source + self.options.step_fraction * source @ change
            residuals.append(residual)
            previous_assignments = assignments
        return source

    def _compute_radius(self, distances: Tensor) -> Tensor:
        return distances.min().lerp(distances.max(), self.options.radius_fraction)


def _compute_statistics(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the deviation. A nearly constant feature must not be amplified."""
    std, mean = torch.std_mean(features, 0, correction=0)
    return mean, std.clamp_min(_MIN_RELATIVE_STD * float(std.mean()) or 1.0)


def _compute_class_means(features: Tensor, labels: Tensor) -> Tensor:
    memberships = F.one_hot(labels).to(features.dtype)
    return memberships.T @ features / memberships.sum(0)[:, None]
