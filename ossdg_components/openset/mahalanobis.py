"""An unknown score from a Gaussian model of each class."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .._checks import cast_like, check_positive, check_shape, disable_autocast
from .base import Score
from .features import ClassStatistics, normalize_features

_PRIOR_IMAGE_COUNT = 4  # the pooled variance weighs this many images in each class's variance
_MIN_VARIANCE = 1e-10


class MahalanobisScore(Score):
    r"""The Mahalanobis distance to the nearest class (Lee et al., NeurIPS 2018), regularised.

    With unit-length features :math:`\hat f`, class means :math:`m_k`, and the mean :math:`C` of
    the classes' covariances:

    .. math::
        \Sigma = C + \lambda \frac{\operatorname{tr} C}{D} I \qquad
        s^2 = \min_k \frac{(\hat f - m_k)^\top \Sigma^{-1} (\hat f - m_k)}{(1 + 1 / n_k) \sqrt{v_k}}

    :math:`n_k` is the class's size, which allows for the error of its mean, and :math:`v_k` its
    variance relative to the pooled one. It is a strong score within the source's domain. In
    another domain every image is far from every class.

    Args:
        shrinkage: :math:`\lambda`; by default :math:`1/4 + D / N`, for :math:`N` source images.

    Shape:
        - Input: pooled features :math:`(B, D)`.
        - Output: :math:`(B)`, at least 0.

    Example:
        >>> score = MahalanobisScore().fit(5 + torch.randn(40, 8), torch.arange(40) % 2)
        >>> near, far = score(torch.tensor([[5.0], [-5.0]]).expand(2, 8))
        >>> bool(near < far)
        True
    """

    bounds = (0.0, math.inf)
    center: Tensor
    whitening: Tensor
    means: Tensor
    scales: Tensor

    def __init__(self, *, shrinkage: float | None = None) -> None:
        super().__init__()
        if shrinkage is not None:
            check_positive("shrinkage", shrinkage)
        self.shrinkage = shrinkage
        for name in ("center", "whitening", "means", "scales"):
            self.register_buffer(name, torch.empty(0))

    def fit(
        self, features: Tensor, labels: Tensor, class_names: Sequence[str] | None = None
    ) -> Self:
        """Estimate the classes from finite features :math:`(N, D)` and labels :math:`(N)`."""
        statistics = ClassStatistics(features, labels)
        return self.to(features.device).fit_statistics(
            statistics, self.shrinkage or compute_default_shrinkage(features)
        )

    def fit_statistics(self, statistics: ClassStatistics, shrinkage: float) -> Self:
        counts, center = statistics.counts, statistics.means.mean(0)
        factor = factorize_covariance(statistics, shrinkage)
        identity = torch.eye(len(factor), dtype=factor.dtype)
        whitening = torch.linalg.solve_triangular(factor, identity, upper=False).T
        pooled_variance = statistics.square_sums.sum() / (counts - 1).sum().clamp_min(1)
        variances = statistics.square_sums / pooled_variance.clamp_min(_MIN_VARIANCE)
        variances = (variances + _PRIOR_IMAGE_COUNT) / (counts - 1 + _PRIOR_IMAGE_COUNT)
        self.center = center.to(self.center)
        self.whitening = whitening.to(self.whitening).contiguous()
        self.means = ((statistics.means - center) @ whitening).to(self.means)
        self.scales = ((1 + 1 / counts) * variances.sqrt()).to(self.scales)
        return self

    def forward(self, features: Tensor) -> Tensor:
        return cast_like(self.compute_distances(features)[0], features)

    def compute_distances(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return :math:`s`, and the whitened cosine distance to a class about the classes' mean."""
        self.check_fitted(self.means)
        check_shape("features", features, ("B", len(self.center)))
        with disable_autocast(features):
            rows = normalize_features(features)
            means = self.means.to(rows.dtype)
            rows = (rows - self.center.to(rows.dtype)) @ self.whitening.to(rows.dtype)
            products = rows @ means.T
        row_squares, mean_squares = rows.square().sum(1, keepdim=True), means.square().sum(1)
        squares = (row_squares - 2 * products + mean_squares) / self.scales.to(rows.dtype)
        cosines = products * (row_squares * mean_squares).clamp_min(_MIN_VARIANCE).rsqrt()
        return squares.amin(1).clamp_min(_MIN_VARIANCE).sqrt(), 1 - cosines.amax(1)

    def get_arguments(self) -> dict[str, Any]:
        return {"shrinkage": self.shrinkage}


def compute_default_shrinkage(features: Tensor) -> float:
    return 0.25 + features.shape[1] / len(features)


def factorize_covariance(statistics: ClassStatistics, shrinkage: float) -> Tensor:
    """Return the Cholesky factor of the shrunk covariance."""
    covariance, means = statistics.covariance.clone(), statistics.means
    # Classes of one image, or of identical images, have no variance of their own.
    minimum = 1e-4 * (means - means.mean(0)).square().mean() + _MIN_VARIANCE
    covariance.diagonal().add_(shrinkage * covariance.diagonal().mean().maximum(minimum))
    factor: Tensor = torch.linalg.cholesky(covariance)
    return factor
