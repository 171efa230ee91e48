"""The calibrator: it fits any score and sets its threshold from source images alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._checks import UNKNOWN, check_labels, check_logits, check_shape
from .base import Score
from .combined import CombinedScore
from .features import check_source_features
from .folds import Folds, Sample

# The threshold's position from the known median (0) to the unknown one (1).
_POSITION = 0.55
_LOG_ODDS_POSITION = 0.42
_TRAINED_DISTANCE_POSITION = 0.35
_MIN_RATIO = 0.01
# The fraction of known images that is accepted in any case.
_MIN_ACCEPTED = {"features": 0.6, "logits": 0.85, "head": 0.85}
_UNSEPARATED_ACCEPTED = 0.95
_MIN_REAL_UNKNOWNS = 5


@dataclass(frozen=True)
class Calibration:
    """A threshold, and its effect as estimated from the source; ``None`` where undefined."""

    threshold: float
    """Images that score at least this are unknown."""
    known_rejected: float | None
    """The fraction of held-out images of known classes that are rejected."""
    unknown_caught: float | None
    """The fraction of images of a left-out class, or of held-out unknowns, that are rejected."""


@torch.no_grad()
def calibrate_score(
    score: Score,
    features: Tensor,
    logits: Tensor,
    labels: Tensor,
    *,
    held_out: Tensor,
    class_names: Sequence[str] | None = None,
    threshold: float | None = None,
    seed: int = 0,
) -> Calibration:
    """Fit ``score`` on the source, and set a threshold between known and unknown images.

    A score that reads features is refitted without each class in turn, whose images then act as
    unknown ones. A trained head cannot forget a class. For a score that reads one, each image's
    class mean is replaced by the mean of all classes, unless the source has real unknowns. The
    threshold lies about midway between the two medians. Where the score hardly separates them,
    it accepts nearly all known images instead. :class:`CombinedScore` scales itself to 0.5.

    Args:
        score: it ends up fitted on all images of known classes.
        features: :math:`(N, D)`, of the source's images.
        logits: :math:`(N, K)`, from the classifier's head.
        labels: :math:`(N)`, with -1 for images of no known class.
        held_out: boolean :math:`(N)`, true for the images on which nothing that the score reads
            was trained. For a frozen encoder's features, that is all of them.
        class_names: passed on to ``score.fit``.
        threshold: keep this one, and only estimate its effect.
        seed: decides the folds.

    Example:
        >>> centres, labels = 3 * torch.randn(4, 16), torch.arange(200) % 4
        >>> features, score = centres[labels] + torch.randn(200, 16), PrototypeScore()
        >>> held_out = torch.arange(200) < 40
        >>> logits = features @ centres.T
        >>> result = calibrate_score(score, features, logits, labels, held_out=held_out)
        >>> round(result.known_rejected, 3), result.unknown_caught
        (0.025, 1.0)
    """
    check_source_features(features)
    check_logits("logits", logits, (len(features), "K"))
    check_labels("labels", labels, len(features), logits.shape[1], allow_unknown=True)
    check_shape("held_out", held_out, (len(features),))
    if held_out.dtype != torch.bool:
        raise TypeError(f"held_out must be a boolean mask, got {held_out.dtype}")
    labels, held_out = labels.cpu().long(), held_out.cpu()
    is_real_unknown, is_known = held_out & (labels == UNKNOWN), labels != UNKNOWN
    real_unknowns = score.select_inputs(features[is_real_unknown], logits[is_real_unknown])
    if not is_known.all():
        features, logits = features[is_known], logits[is_known]
        labels, held_out = labels[is_known], held_out[is_known]
    if (class_count := len(labels.unique())) < 2:
        raise ValueError(f"labels must hold at least 2 known classes, got {class_count}")
    inputs = score.select_inputs(features, logits)

    def fit_and_apply(is_fitted: Tensor, rows: Tensor) -> Tensor:
        values: Tensor = score.fit(inputs[is_fitted], labels[is_fitted], class_names)(inputs[rows])
        return values

    if isinstance(score, CombinedScore):
        known, unknown = score.cross_validate(inputs, labels, held_out, seed)
        return _estimate_rates(0.5 if threshold is None else threshold, known, unknown, held_out)
    folds = Folds(labels, held_out, seed)
    known = folds.evaluate_known(fit_and_apply)
    # A score that compares classes with each other needs two of them after one is left out.
    can_refit = score.reads == "features" and class_count > score.min_classes
    left_out = folds.evaluate_left_out(fit_and_apply) if can_refit else None
    score.fit(inputs, labels, class_names)
    if left_out is None and len(real_unknowns) >= _MIN_REAL_UNKNOWNS:
        indices = torch.arange(len(real_unknowns))
        left_out = Sample(score(real_unknowns).cpu(), indices, torch.zeros_like(indices))
    if (proxies := left_out) is None:
        erased = (_erase_classes(values, labels, known.rows) for values in (features, logits))
        proxies = replace(known, values=score(score.select_inputs(*erased)).cpu())
    if not (known.values.isfinite().all() and proxies.values.isfinite().all()):
        raise ValueError(f"{type(score).__name__} must give finite scores, got inf or NaN")
    if threshold is None:
        threshold = _choose_threshold(score, known, proxies, not held_out.all())
    return _estimate_rates(threshold, known, left_out, held_out)


def _erase_classes(values: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    """Move ``rows`` of ``values`` from their class's mean to the mean of the classes."""
    _, index, counts = labels.to(values.device).unique(True, True, True)
    sums = values.new_zeros(len(counts), values.shape[1]).index_add_(0, index, values)
    means = sums / counts[:, None]
    erased: Tensor = values[rows] - means[index[rows]] + means.mean(0)
    return erased


def _choose_threshold(score: Score, known: Sample, unknown: Sample, is_trained: bool) -> float:
    medians = torch.stack([sample.compute_quantile(0.5) for sample in (known, unknown)]).double()
    if score.reads != "features" and score.bounds == (0, 1):
        # A probability saturates at both ends.
        threshold = _interpolate(medians.logit(_MIN_RATIO), _LOG_ODDS_POSITION).sigmoid()
    elif score.bounds[0] == 0 and medians[1] > 0:
        # A distance. Training pushes other source classes further away than unseen ones.
        position = _TRAINED_DISTANCE_POSITION if is_trained else _POSITION
        logs = medians.clamp_min(medians[1] * _MIN_RATIO).log()
        threshold = _interpolate(logs, position).exp()
    else:
        threshold = _interpolate(medians, _POSITION)
    fraction = _MIN_ACCEPTED[score.reads]
    if medians[1] <= known.compute_quantile(0.5 + fraction / 2):
        fraction = _UNSEPARATED_ACCEPTED
    floor = known.compute_quantile(fraction).float()
    return max(float(threshold), floor.nextafter(floor.new_tensor(math.inf)).item())


def _interpolate(ends: Tensor, position: float) -> Tensor:
    return ends[0].lerp(ends[1], position)


def _estimate_rates(
    threshold: float, known: Sample, unknown: Sample | None, held_out: Tensor
) -> Calibration:
    is_held_out = held_out[known.rows]
    known = Sample(known.values[is_held_out], known.rows[is_held_out], known.labels[is_held_out])
    known_rejected, unknown_caught = (
        sample.compute_fraction(sample.values >= threshold) if sample and len(sample.rows) else None
        for sample in (known, unknown)
    )
    return Calibration(threshold, known_rejected, unknown_caught)
