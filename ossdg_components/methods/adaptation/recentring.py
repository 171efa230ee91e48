"""Fitting a source classifier to the frozen features of an unlabelled target domain."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._checks import check_count, check_shape
from ...openset import RidgeScore, calibrate_score
from ...openset.features import ClassStatistics
from ..classifier import OpenSetClassifier

_ITERATION_COUNT = 3
_MATCHED_FRACTION = 1 / 3  # of the target's images, which leaves room for many unknown ones


class FeatureShift(nn.Module):
    r"""Subtracts a target domain's offset from the direction of pooled features.

    .. math::
        f' = f - g\,\|f\|\,\delta \qquad
        g = \operatorname{clip}\!\left(4\,\frac{(f / \|f\| - c)^\top \delta}{\|\delta\|^2} - 1,
            0, 1\right)

    An image that lies less than a quarter of the way from the source to the target is unchanged,
    and one beyond halfway is shifted fully. So one classifier serves both domains.

    Args:
        num_features: the number of features, :math:`D`.

    Attributes:
        offset: :math:`\delta`, a :math:`(D)` buffer that starts at zero.
        center: :math:`c`, the source's mean direction, a :math:`(D)` buffer that starts at zero.

    Shape:
        - Input: :math:`(B, D)`.
        - Output: the same.

    Example:
        >>> shift = FeatureShift(2)
        >>> shift.offset = torch.tensor([0.2, 0.0])
        >>> shift(torch.tensor([[3.0, 4.0], [0.0, 4.0]]))
        tensor([[2., 4.],
                [0., 4.]])
    """

    offset: Tensor
    center: Tensor

    def __init__(self, num_features: int) -> None:
        super().__init__()
        check_count("num_features", num_features)
        self.num_features = num_features
        for name in ("offset", "center"):
            self.register_buffer(name, torch.zeros(num_features))

    def forward(self, features: Tensor) -> Tensor:
        check_shape("features", features, ("B", self.num_features))
        projections = ((F.normalize(features) - self.center) * self.offset).sum(1, keepdim=True)
        positions = projections / self.offset.square().sum().clamp_min(1e-12)
        return subtract_offset(features, (4 * positions - 1).clamp(0, 1) * self.offset)


def subtract_offset(features: Tensor, offset: Tensor) -> Tensor:
    shifted: Tensor = features - features.norm(dim=1, keepdim=True) * offset
    return shifted


class TargetMatch(NamedTuple):
    """What :func:`match_target` returns."""

    offset: Tensor
    """``(D)``, from the source's known classes to the same classes in the target."""
    indices: Tensor
    """``(M, K)``: for each class, the target images that are most like it."""


@torch.no_grad()
def match_target(source: Tensor, labels: Tensor, target: Tensor) -> TargetMatch:
    """Find the known classes among ``target``'s features, from ``source``'s and their ``labels``.

    The difference of the domains' means also contains the target's unknown classes. It is only the
    first offset: each iteration compares every class with the target images that are most like it.
    """
    ridge = RidgeScore(source.shape[1], int(labels.max()) + 1).to(source.device).fit(source, labels)
    class_means = ClassStatistics(source, labels).means.to(target)
    directions = F.normalize(target)
    offset = directions.mean(0) - class_means.mean(0)
    match_count = max(round(_MATCHED_FRACTION * len(target) / len(class_means)), 1)
    for _ in range(_ITERATION_COUNT):
        outputs = F.normalize(directions - offset) @ ridge.weight.T
        indices = outputs.topk(match_count, dim=0).indices
        differences = (directions[indices] - class_means).flatten(0, 1)
        offset = differences.mean(0)
        # Remove the part of its squared length that sampling noise explains (James and Stein).
        noise = differences.var(0).sum() / len(differences)
        offset = offset * (1 - noise / offset.square().sum().clamp_min(1e-12)).clamp_min(0)
    return TargetMatch(offset, indices)


@torch.no_grad()
def recalibrate_on_target(
    predictor: OpenSetClassifier, source: Tensor, labels: Tensor, target: Tensor, indices: Tensor
) -> None:
    """Calibrate again, on the source and the matched target images that ``predictor`` confirms.

    ``target`` has had its offset subtracted, and ``indices`` is that of :class:`TargetMatch`.
    """
    _, scores, logits = predictor.decide(target)
    classes = torch.arange(indices.shape[1], device=indices.device).expand_as(indices)
    # In a distant domain, most known images score above the source's threshold.
    is_accepted = scores <= scores.median().clamp_min(predictor.threshold)
    is_confirmed = is_accepted[indices] & (logits.argmax(1)[indices] == classes)
    pooled = torch.cat((source, target[indices[is_confirmed]]))
    features, logits = (tensor.cpu() for tensor in predictor.compute_score_inputs(pooled))
    predictor.threshold = calibrate_score(
        predictor.unknown_score.cpu(),
        features,
        logits,
        torch.cat((labels, classes[is_confirmed])),
        held_out=torch.ones(len(pooled), dtype=torch.bool),
    ).threshold
    predictor.unknown_score.to(target.device)
