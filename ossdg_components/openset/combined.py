"""The recommended unknown score: distances, ridge regression and text together."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from .._checks import cast_like, check_count, check_shape
from .base import Score
from .combination import CombinationRule, Terms, ramp
from .distances import PrototypeScore
from .features import ClassStatistics, normalize_features
from .folds import Folds, Sample
from .mahalanobis import MahalanobisScore, compute_default_shrinkage
from .names import NameScore, compute_noun_log_weights, compute_noun_margin, compute_text_logits
from .ridge import RidgeScore

_RELIABLE_NAME_GAP = 4.0
_AMBIGUOUS_NAME_WEIGHT = 1 / 3
_NAME_RANK_RANGE = (0.05, 0.1)
_SINGLE_CLASS_RIDGE = 0.8  # a typical unknown image's score, where one class leaves nothing to fit


class CombinedScore(Score):
    """Several scores, weighted by what the source shows about each. Reject at 0.5.

    :meth:`fit` cross-validates the source, leaving out images and then whole classes. That scales
    each part, so the threshold is the same on any data. Near the source, :class:`MahalanobisScore`
    decides, on the pooled and on the texture features. Further away, where an image may come from
    another domain, :class:`RidgeScore` does, together with the nouns that describe the source.
    :class:`NameScore` counts in both, as far as the names match the source's images. An image far
    from all of them is rejected. :doc:`/unknowns` gives the formula.

    Args:
        num_features: :math:`D`.
        num_classes: :math:`K`.
        name_score: the class names, if the features come from an image-text model.
        num_texture_features: :math:`T`, that of a :class:`TimmEncoder` with ``texture=True``. They
            help most with specialist images, such as materials, cells or land cover.

    Shape:
        - Input: pooled features, followed by any texture features, :math:`(B, D + T)`.
        - Output: :math:`(B)`, from 0 to 1.

    Example:
        >>> centres, labels = 3 * torch.randn(5, 32), torch.arange(80) % 4
        >>> score = CombinedScore(32, 4).fit(centres[labels] + torch.randn(80, 32), labels)
        >>> score(centres) >= 0.5
        tensor([False, False, False, False,  True])
    """

    bounds = (0.0, 1.0)
    min_classes = 2
    known: Tensor
    left_out: Tensor
    spread: Tensor
    name_weight: Tensor
    reject_threshold: Tensor
    noun_log_weights: Tensor

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        *,
        name_score: NameScore | None = None,
        num_texture_features: int = 0,
    ) -> None:
        super().__init__()
        check_count("num_texture_features", num_texture_features, 0)
        self.num_texture_features = num_texture_features
        self.texture = MahalanobisScore()
        self.ridge = RidgeScore(num_features, num_classes)
        self.mahalanobis, self.prototype = MahalanobisScore(), PrototypeScore()
        self.name_score = NameScore() if name_score is None else name_score
        if len(self.name_score.names) not in (0, num_classes):
            raise ValueError(
                f"name_score must have {num_classes} class names, got {len(self.name_score.names)}"
            )
        statistics = "known", "left_out", "spread"
        for name in (*statistics, "name_weight", "reject_threshold", "noun_log_weights"):
            self.register_buffer(name, torch.empty(0))

    def fit(
        self, features: Tensor, labels: Tensor, class_names: Sequence[str] | None = None
    ) -> Self:
        """Fit and scale the parts on finite features :math:`(N, D + T)` and classes :math:`(N)`."""
        self.cross_validate(features, labels)
        return self

    @torch.no_grad()
    def cross_validate(
        self, features: Tensor, labels: Tensor, held_out: Tensor | None = None, seed: int = 0
    ) -> tuple[Sample, Sample]:
        """Fit, and return the scores of images, and of classes, that were left out of a fit."""
        self._check_features(features)
        num_features, num_classes = self.ridge.num_features, self.ridge.num_classes
        visual, texture, labels = (
            features[:, :num_features],
            features[:, num_features:],
            labels.cpu(),
        )
        statistics = ClassStatistics(visual, labels, num_features, num_classes)
        self.to(features.device).ridge.fit_statistics(statistics)  # raises for a single class
        shrinkage = compute_default_shrinkage(visual)  # one value, so that the folds share a scale

        def fit_texture(is_fitted: Tensor | None) -> None:
            if self.num_texture_features:
                fold = ClassStatistics(texture, labels, is_included=is_fitted)
                self.texture.fit_statistics(fold, shrinkage)

        def fit_and_apply(is_fitted: Tensor, rows: Tensor) -> Tensor:
            fold = ClassStatistics(visual, labels, is_included=is_fitted)
            self._fit_parts(fold, shrinkage)
            fit_texture(is_fitted)
            terms = self._compute_terms(features[rows])
            if len(fold.classes) == 1:
                terms = terms._replace(ridge=torch.full_like(terms.ridge, _SINGLE_CLASS_RIDGE))
            return torch.stack(terms, 1)

        folds = Folds(labels.long(), held_out, seed)
        known, left_out = (
            folds.evaluate_known(fit_and_apply),
            folds.evaluate_left_out(fit_and_apply),
        )
        self._fit_parts(statistics, shrinkage)
        fit_texture(None)
        self.known = known.compute_quantile(0.5).to(self.known)
        self.left_out = left_out.compute_quantile(0.5).to(self.known)
        self.spread = (known.compute_quantile(0.84) - known.compute_quantile(0.16)).to(
            self.known
        ) / 2
        reject_threshold = Terms(*known.compute_quantile(0.98)).reject.clamp_min(0)
        self.reject_threshold = reject_threshold.to(self.known)[None]
        self.name_weight = self._compute_name_weight(visual[known.rows], known)[None]
        known, left_out = (
            replace(part, values=self._combine(Terms(*part.values.to(self.known).T)).cpu())
            for part in (known, left_out)
        )
        return known, left_out

    def forward(self, features: Tensor) -> Tensor:
        self.check_fitted(self.known)
        self._check_features(features)
        return cast_like(self._combine(self._compute_terms(features)), features)

    def get_arguments(self) -> dict[str, Any]:
        return {
            "num_features": self.ridge.num_features,
            "num_classes": self.ridge.num_classes,
            "num_texture_features": self.num_texture_features,
        }

    @property
    def _has_text(self) -> bool:
        return self.name_score.names.numel() > 0

    def _check_features(self, features: Tensor) -> None:
        width = self.ridge.num_features + self.num_texture_features
        check_shape("features", features, ("B", width))

    def _fit_parts(self, statistics: ClassStatistics, shrinkage: float) -> None:
        if len(statistics.classes) >= self.ridge.min_classes:
            self.ridge.fit_statistics(statistics)
        self.mahalanobis.fit_statistics(statistics, shrinkage)
        self.prototype.references = normalize_features(statistics.means).to(self.known)
        if self._has_text:
            self.name_score.fit(statistics.means, statistics.classes)
            self.noun_log_weights = compute_noun_log_weights(
                statistics.means, self.name_score.nouns
            )

    def _compute_terms(self, features: Tensor) -> Terms:
        visual = normalize_features(features[:, : self.ridge.num_features])
        distance, angle = self.mahalanobis.compute_distances(visual)
        name = noun = zero = torch.zeros_like(distance)
        texture, reject = (zero, zero), None
        if self.num_texture_features:
            texture = self.texture.compute_distances(features[:, self.ridge.num_features :])
        if self._has_text:
            name, reject = self.name_score.compute_margins(visual)
            noun = compute_noun_margin(visual, self.name_score.nouns, self.noun_log_weights)
        others = self.prototype(visual), self.ridge(visual), name, noun
        return Terms(distance, angle, *texture, *others, zero if reject is None else reject)

    def _compute_name_weight(self, features: Tensor, known: Sample) -> Tensor:
        """From 0 to 1: the names separate the classes, and few nouns match better than they do."""
        if not self._has_text:
            return self.known.new_zeros(())
        score = self.name_score
        logits, labels = compute_text_logits(features, score.names).cpu(), known.labels[:, None]
        own = logits.gather(1, labels)
        ranks = (compute_text_logits(features, score.other_nouns).cpu() > own).float().mean(1)
        rank = replace(known, values=ranks).compute_quantile(0.5).to(self.known)
        # If one name attracts other classes' images, it attracts unknown images too.
        margins = own[:, 0] - logits.scatter(1, labels, -torch.inf).logsumexp(1)
        low_margin = replace(known, values=margins).compute_quantile(0.25).to(self.known)
        limit = ramp(low_margin, 0, 1.5).clamp_min(_AMBIGUOUS_NAME_WEIGHT)
        weight = ramp(Terms(*(self.left_out - self.known)).name, 0, _RELIABLE_NAME_GAP)
        return weight.minimum(limit) * (1 - ramp(rank, *_NAME_RANK_RANGE))

    def _combine(self, terms: Terms) -> Tensor:
        rule = CombinationRule(
            Terms(*self.known.unbind()),
            Terms(*self.left_out.unbind()),
            Terms(*self.spread.unbind()),
            len(self.ridge.bias),
            self.name_weight[0],
            self.reject_threshold[0] if self.name_score.rejects.numel() else None,
            has_texture=self.num_texture_features > 0,
            has_text=self._has_text,
        )
        return torch.sigmoid(4 * rule.compute_margin(terms))
