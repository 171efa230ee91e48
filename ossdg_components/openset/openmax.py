"""OpenMax: an unknown logit from Weibull models of the distances to the classes' mean logits."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._checks import (
    cast_like,
    check_count,
    check_fraction,
    check_logits,
    check_positive,
    disable_autocast,
    promote_to_float32,
)
from .base import Score
from .features import check_source_features, index_classes

_SHIFT = 10_000.0  # the value to which the authors' code moves a tail's smallest distance
_MAX_SHAPE = 1e8  # the estimate is infinite for a tail of equal distances
_BISECTION_STEPS = 60
_MAX_LOG_HAZARD = 5.0  # the distribution function is 1 from here on, and exp stays finite


def _fit_weibulls(tails: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return each shifted tail's maximum-likelihood shape and scale, and that scale's distance."""
    padded = pad_sequence(list(tails), batch_first=True, padding_value=torch.inf)
    is_padding, minimums = padded.isinf(), padded.amin(1, keepdim=True)
    counts = (~is_padding).sum(1, keepdim=True).double()
    logs = torch.log1p((padded - minimums) / _SHIFT).masked_fill(is_padding, 0)
    low, high = torch.zeros_like(minimums), torch.full_like(minimums, math.log(_MAX_SHAPE))
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        shapes = middle.exp()
        log_powers = (shapes * logs).masked_fill(is_padding, -torch.inf)
        # The likelihood's derivative by the shape, with the scale at its optimum.
        slopes = 1 / shapes + ((1 / counts - log_powers.softmax(1)) * logs).sum(1, keepdim=True)
        low, high = torch.where(slopes > 0, middle, low), torch.where(slopes > 0, high, middle)
    offsets = _SHIFT * torch.expm1((log_powers.logsumexp(1, keepdim=True) - counts.log()) / shapes)
    return shapes[:, 0], (_SHIFT + offsets)[:, 0], (minimums + offsets)[:, 0]


class OpenMaxScore(Score):
    r"""Scores an image by OpenMax's probability that it is unknown (Bendale and Boult, 2016).

    ``fit`` computes :math:`m_k`, the mean logits of the correctly classified images of class
    :math:`k`, and fits a Weibull distribution :math:`F_k` to the largest of their distances
    :math:`d_k`. The class with the :math:`i`-th largest logit, for :math:`i \le a`, then gives a
    fraction :math:`w_k` of its logit to a new class:

    .. math::
        d_k = \frac{\lVert l - m_k \rVert}{c} + 1 - \cos(l, m_k) \qquad
        w_k = F_k(d_k)\,\frac{a + 1 - i}{a}

    .. math::
        s = \mathrm{softmax}\big(l_1 (1 - w_1), \dots, l_K (1 - w_K), \sum_k l_k w_k\big)_{K+1}

    A negative logit lowers the new logit, so adding a constant to all logits changes the score.
    A class without correct images is fitted to all its images, and one without images has
    :math:`F_k = 1`.

    Args:
        tail_size: the maximum number of each class's largest distances that are fitted.
        tail_fraction: the maximum fraction of a class's distances that are fitted; at least 2
            always are. With 1, as in the authors' code, about half of a class of 20 images is
            rejected.
        rank_count: the number :math:`a` of largest logits that are revised. At most :math:`K` are.
        euclidean_scale: the divisor :math:`c`. The authors chose 200 for 1,000 classes; with few
            classes, the cosine term then dominates.

    Shape:
        - Input: class logits :math:`(B, K)`.
        - Output: :math:`(B)`, from 0 to 1.

    Example:
        >>> labels = torch.arange(90) % 3
        >>> score = OpenMaxScore().fit(8 * torch.eye(3)[labels] + torch.randn(90, 3), labels)
        >>> score(torch.tensor([[8.0, 0.0, 0.0], [4.0, 4.0, 0.0]])) > 0.5
        tensor([False,  True])
    """

    reads = "logits"
    bounds = (0.0, 1.0)
    means: Tensor
    weibulls: Tensor

    def __init__(
        self,
        *,
        tail_size: int = 20,
        tail_fraction: float = 0.25,
        rank_count: int = 10,
        euclidean_scale: float = 200.0,
    ) -> None:
        super().__init__()
        check_count("tail_size", tail_size, 2)
        check_fraction("tail_fraction", tail_fraction)
        check_count("rank_count", rank_count)
        check_positive("euclidean_scale", euclidean_scale)
        self.tail_size, self.rank_count = tail_size, rank_count
        self.tail_fraction, self.euclidean_scale = tail_fraction, euclidean_scale
        self.register_buffer("means", torch.empty(0, 0))
        self.register_buffer("weibulls", torch.empty(0, 3))

    def fit(
        self, logits: Tensor, labels: Tensor, class_names: Sequence[str] | None = None, /
    ) -> Self:
        check_logits("logits", logits, ("N", "K"))
        check_source_features(logits)
        class_count = logits.shape[1]
        classes, class_index, counts = index_classes(labels, len(logits), class_count)
        groups = logits.detach().cpu().double()[class_index.argsort()].split(counts.tolist())
        means, tails = torch.zeros(class_count, class_count, dtype=torch.float64), []
        for label, rows in zip(classes.tolist(), groups, strict=True):
            is_correct = rows.argmax(1) == label
            fitted_rows = rows[is_correct] if is_correct.any() else rows
            means[label] = fitted_rows.mean(0)
            distances = self._compute_distances(fitted_rows, means[label])
            tail_size = min(self.tail_size, max(int(self.tail_fraction * len(distances)), 2))
            tails.append(distances.sort().values[-tail_size:])
        weibulls = means.new_tensor([_MAX_SHAPE, _SHIFT, -1.0]).repeat(class_count, 1)
        weibulls[classes] = torch.stack(_fit_weibulls(tails), 1)
        dtype = torch.promote_types(logits.dtype, torch.float32)
        self.means, self.weibulls = (part.to(logits.device, dtype) for part in (means, weibulls))
        return self

    def forward(self, logits: Tensor) -> Tensor:
        self.check_fitted(self.means)
        check_logits("logits", logits, ("B", len(self.means)))
        rank_count = min(self.rank_count, len(self.means))
        with disable_autocast(logits):
            promoted = promote_to_float32(logits)
            top_logits, top_classes = promoted.topk(rank_count, 1)
            means, weibulls = (
                t.to(promoted.dtype)[top_classes] for t in (self.means, self.weibulls)
            )
            shapes, scales, locations = weibulls.unbind(2)
            ratios = (self._compute_distances(promoted[:, None], means) - locations) / scales
            # 2 r / (2 + r) is ln(1 + r) for these tiny r. ONNX's log1p would round 1 + r.
            log_hazards = (shapes * 2 * ratios / (2 + ratios)).clamp_max(_MAX_LOG_HAZARD)
            ranks = torch.arange(rank_count, 0, -1, dtype=promoted.dtype, device=logits.device)
            moved = top_logits * (1 - (-log_hazards.exp()).exp()) * ranks / rank_count
            known_logits = promoted.scatter(1, top_classes, top_logits - moved)
            scores = torch.sigmoid(moved.sum(1) - known_logits.logsumexp(1))
        return cast_like(scores, logits)

    def get_arguments(self) -> dict[str, Any]:
        names = "tail_size", "tail_fraction", "rank_count", "euclidean_scale"
        return {name: getattr(self, name) for name in names}

    def _compute_distances(self, logits: Tensor, means: Tensor) -> Tensor:
        cosines = (F.normalize(logits, dim=-1) * F.normalize(means, dim=-1)).sum(-1)
        distances: Tensor = torch.linalg.vector_norm(logits - means, dim=-1)
        return distances / self.euclidean_scale + 1 - cosines
