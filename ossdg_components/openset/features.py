"""Validation and class statistics that the feature scores share."""

from collections.abc import Iterator
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from .._checks import check_labels, check_shape, disable_autocast, promote_to_float32

_CHUNK_ROWS = 4096


def normalize_features(features: Tensor) -> Tensor:
    return F.normalize(promote_to_float32(features), dim=1)


def check_source_features(
    features: Tensor, num_features: int | str = "D", name: str = "features"
) -> None:
    """Require a non-empty, finite matrix: one NaN in a fit would make every score NaN."""
    check_shape(name, features, ("N", num_features))
    if not features.numel():
        raise ValueError(f"{name} must not be empty, got shape {tuple(features.shape)}")
    # The extremes propagate NaN and inf without a mask as large as the input.
    is_finite = features.amax(1).isfinite() & features.amin(1).isfinite()
    if not is_finite.all():
        row = int(is_finite.int().argmin())
        raise ValueError(f"{name} must be finite, got inf or NaN in row {row}")


def index_classes(
    labels: Tensor | None, row_count: int, num_classes: int = 2**31
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the classes that occur, each row's index into them, and their sizes, on the CPU."""
    if labels is None:
        raise TypeError("labels must hold a class index for each row of features, got None")
    check_shape("labels", labels, (row_count,))
    check_labels("labels", labels.cpu(), row_count, num_classes)
    classes, class_index, counts = labels.cpu().long().unique(True, True, True)
    return classes, class_index, counts


class ClassStatistics:
    """Moments of unit-length features by class, in float64 on the CPU.

    They are accumulated in chunks, so memory does not grow with images times classes.
    ``is_included`` selects rows without copying the features.
    """

    def __init__(
        self,
        features: Tensor,
        labels: Tensor | None,
        num_features: int | str = "D",
        num_classes: int = 2**31,
        is_included: Tensor | None = None,
    ) -> None:
        check_source_features(features, num_features)
        self.classes, self._class_index, counts = index_classes(labels, len(features), num_classes)
        self._features, self._rows = features.detach(), torch.arange(len(features))
        if is_included is not None:
            self._rows, included = self._rows[is_included], self._class_index[is_included]
            present, self._class_index, counts = included.unique(True, True, True)
            self.classes = self.classes[present]
        self.counts = counts.double()
        sums = self.counts.new_zeros(len(counts), features.shape[1])
        for rows, index in self._iterate_chunks():
            sums.index_add_(0, index, rows.double())
        self.means = sums / self.counts[:, None]

    @cached_property
    def _second_moments(self) -> tuple[Tensor, Tensor]:
        covariance = self.means.new_zeros(self.means.shape[1], self.means.shape[1])
        square_sums = torch.zeros_like(self.counts)
        scales = (self.counts * len(self.counts)).rsqrt()
        for rows, index in self._iterate_chunks():
            residuals = rows - self.means.to(rows.dtype)[index]
            square_sums.index_add_(0, index, residuals.square().sum(1).double())
            residuals *= scales.to(rows.dtype)[index, None]
            with disable_autocast(residuals):
                covariance += residuals.T @ residuals
        return covariance, square_sums

    @property
    def covariance(self) -> Tensor:
        """The mean over the classes of each one's covariance."""
        return self._second_moments[0]

    @property
    def square_sums(self) -> Tensor:
        """Each class's sum of squared distances to its mean."""
        return self._second_moments[1]

    def _iterate_chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        chunks = self._rows.split(_CHUNK_ROWS), self._class_index.split(_CHUNK_ROWS)
        for rows, index in zip(*chunks, strict=True):
            yield normalize_features(self._features[rows].cpu()), index
