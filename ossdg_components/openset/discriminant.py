"""A linear classifier in closed form, from source features and class names."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import check_count
from .features import ClassStatistics, check_source_features, normalize_features
from .folds import Folds, Sample
from .mahalanobis import compute_default_shrinkage, factorize_covariance
from .names import LOGIT_SCALE

_TEXT_WEIGHT = 0.3  # for each unit of a text logit, relative to the mean margin of the images
_MAX_MARGIN = 10.0  # limits the confidence where validation makes no error


@torch.no_grad()
def fit_linear_head(
    features: Tensor,
    labels: Tensor,
    num_classes: int,
    *,
    class_embeddings: Tensor | None = None,
    seed: int = 0,
) -> nn.Sequential:
    r"""Fit linear discriminant analysis on unit-length features, with every class weighted equally.

    .. math::
        \ell_k = \tau \left[ m_k^\top \Sigma^{-1} (\hat f - m_k / 2) + b_k
            + \beta\, t_k^\top (\hat f - \bar m) \right]

    :math:`m_k` and :math:`\Sigma` are those of :class:`MahalanobisScore`, and :math:`b_k` offsets
    the error in the mean of a small class. The embeddings :math:`t_k` of the class names help in
    a new domain; :math:`\beta` grows with their accuracy on the source. Cross-validation sets the
    scale :math:`\tau`, so that the softmax gives probabilities.

    Args:
        features: finite, :math:`(N, D)`.
        labels: :math:`(N)`, with every class.
        num_classes: :math:`K`.
        class_embeddings: :math:`(K, D)`, of unit length or from :class:`TextEncoder`.
        seed: decides the folds.

    Returns:
        A normalisation and a linear layer, on the features' device.

    Example:
        >>> centres, labels = 3 * torch.randn(3, 16), torch.arange(60) % 3
        >>> head = fit_linear_head(centres[labels] + torch.randn(60, 16), labels, 3)
        >>> head(centres).argmax(1)
        tensor([0, 1, 2])
    """
    check_count("num_classes", num_classes, 2)
    statistics, device = ClassStatistics(features, labels, "D", num_classes), features.device
    if missing := sorted({*range(num_classes)} - {*statistics.classes.tolist()}):
        raise ValueError(f"labels must hold every class, but lack {missing[0]}")
    features, labels, num_features = features.cpu(), labels.cpu().long(), features.shape[1]
    shrinkage = compute_default_shrinkage(features)

    def fit_and_apply(is_fitted: Tensor, rows: Tensor) -> Tensor:
        fold = ClassStatistics(features, labels, is_included=is_fitted)
        weight, bias, factor = _solve_discriminant(fold, shrinkage)
        inputs = normalize_features(features[rows]).double()
        residuals = torch.linalg.solve_triangular(
            factor, (inputs - fold.means[labels[rows]]).T, upper=False
        )
        squares = residuals.square().sum(0) / (1 + 1 / fold.counts[labels[rows]])
        return torch.cat((F.linear(inputs, weight, bias), squares[:, None]), 1)

    sample = Folds(labels, seed=seed).evaluate_known(fit_and_apply)
    weight, bias, _ = _solve_discriminant(statistics, shrinkage)
    # The error of a mean of n images adds about 1 / n of a typical squared distance.
    offsets = sample.compute_quantile(0.5)[-1] / (2 * statistics.counts)
    offsets -= offsets.mean()
    bias, logits = bias + offsets, sample.values[:, :-1] + offsets
    margin = _compute_mean_margin(logits, sample)
    if class_embeddings is not None:
        check_source_features(class_embeddings, num_features, "class_embeddings")
        if len(class_embeddings) != num_classes:
            raise ValueError(
                f"class_embeddings must have {num_classes} rows, got {len(class_embeddings)}"
            )
        text_weight = class_embeddings.cpu().double()
        text_weight = LOGIT_SCALE * text_weight / text_weight.norm(dim=1).mean()
        text_bias = -text_weight @ statistics.means.mean(0)
        inputs = normalize_features(features[sample.rows]).double()
        text_logits = F.linear(inputs, text_weight, text_bias)
        factor = margin * _choose_text_weight(logits / margin, text_logits, sample)
        weight, bias = weight + factor * text_weight, bias + factor * text_bias
        logits = logits + factor * text_logits
    scale = _choose_scale(logits, sample)

    linear = nn.utils.skip_init(nn.Linear, num_features, num_classes)
    linear.weight.copy_(scale * weight / math.sqrt(num_features))  # RMSNorm's length is sqrt(D)
    linear.bias.copy_(scale * bias)
    return nn.Sequential(nn.RMSNorm(num_features, 1e-12, False), linear).to(device)


def _solve_discriminant(
    statistics: ClassStatistics, shrinkage: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weight, the bias, and the Cholesky factor of the covariance."""
    factor, center = factorize_covariance(statistics, shrinkage), statistics.means.mean(0)
    offsets = statistics.means - center
    weight = torch.cholesky_solve(offsets.T, factor).T
    return weight, -(weight * (center + offsets / 2)).sum(1), factor


def _compute_mean_margin(logits: Tensor, sample: Sample) -> Tensor:
    """Return the mean difference between the largest logit and the second."""
    first, second = logits.topk(2).values.T
    return torch.dot(sample.weights, first - second).clamp_min(1e-6)


def _choose_text_weight(logits: Tensor, text_logits: Tensor, sample: Sample) -> float:
    """Scale by the names' accuracy above chance, and halve while it costs source accuracy."""

    def compute_accuracy(values: Tensor) -> float:
        return sample.compute_fraction(values.argmax(1) == sample.labels)

    chance = 1 / logits.shape[1]
    weight = _TEXT_WEIGHT * max(compute_accuracy(text_logits) - chance, 0) / (1 - chance)
    # Allow for the sampling error of one image, and for a point that a new domain repays.
    minimum_accuracy = compute_accuracy(logits) - 0.01 - 1 / len(logits)
    while compute_accuracy(logits + weight * text_logits) < minimum_accuracy:
        weight /= 2
    return weight


def _choose_scale(logits: Tensor, sample: Sample) -> Tensor:
    """Return the factor on the logits that has the lowest cross-entropy."""
    scales = _MAX_MARGIN / _compute_mean_margin(logits, sample) * 0.8 ** torch.arange(24)
    losses = [
        sample.weights @ F.cross_entropy(scale * logits, sample.labels, reduction="none")
        for scale in scales
    ]
    return scales[torch.stack(losses).argmin()]
