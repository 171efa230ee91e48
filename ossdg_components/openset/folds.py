"""Cross-validation of a fit, over images and over classes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_IMAGE_FOLDS = 5
_CLASS_FOLDS = 10
_ENOUGH_IMAGES = 2000
_ENOUGH_CLASSES = 50
_MIN_HELD_OUT = 20


@dataclass(frozen=True)
class Sample:
    """Values of some source rows. Its statistics give every class the same weight."""

    values: Tensor
    """:math:`(N)`, or :math:`(N, T)` for several terms."""
    rows: Tensor
    labels: Tensor

    @property
    def weights(self) -> Tensor:
        _, index, counts = self.labels.unique(True, True, True)
        weights: Tensor = 1 / (counts[index] * len(counts)).double()
        return weights

    def compute_quantile(self, fraction: float) -> Tensor:
        """Return the quantile of each term. Between two values, it is their mean."""
        values, order = self.values.sort(0)
        cumulative = self.weights[order].cumsum(0)
        indices = ((cumulative < fraction + shift).sum(0, True) for shift in (-1e-9, 1e-9))
        below, above = (values.gather(0, i.clamp_max(len(values) - 1))[0] for i in indices)
        return below / 2 + above / 2

    def compute_fraction(self, is_counted: Tensor) -> float:
        return min(float(self.weights[is_counted].sum()), 1.0)


class Folds:
    """Seeded folds of the source's rows.

    Args:
        labels: :math:`(N)` known classes, on the CPU.
        held_out: the rows to evaluate; all rows if it is None or selects very few.
        seed: decides the folds.
    """

    def __init__(self, labels: Tensor, held_out: Tensor | None = None, seed: int = 0) -> None:
        self.labels, self._generator = labels, torch.Generator().manual_seed(seed)
        rows = torch.randperm(len(labels), generator=self._generator)
        if held_out is not None and held_out.sum() >= _MIN_HELD_OUT:
            rows = rows[held_out[rows]]
        rows = rows[labels[rows].argsort(stable=True)]
        sorted_labels = labels[rows]
        ranks = torch.arange(len(rows)) - torch.searchsorted(sorted_labels, sorted_labels)
        rows_per_class = max(_ENOUGH_IMAGES // len(sorted_labels.unique()), _IMAGE_FOLDS)
        self.rows = rows[ranks < rows_per_class]
        """The rows that are evaluated, ordered by class."""

    def evaluate_known(self, fit_and_apply: Callable[[Tensor, Tensor], Tensor]) -> Sample:
        """Return each row's value under a fit without that row, but with its class.

        ``fit_and_apply`` gets a mask of the rows to fit, and the indices of those to evaluate.
        """
        return self._collect(fit_and_apply, self._iterate_image_folds())

    def evaluate_left_out(self, fit_and_apply: Callable[[Tensor, Tensor], Tensor]) -> Sample:
        """Return each row's value under a fit without its class. It needs 2 classes."""
        return self._collect(fit_and_apply, self._iterate_class_folds())

    def _collect(
        self,
        fit_and_apply: Callable[[Tensor, Tensor], Tensor],
        folds: Iterator[tuple[Tensor, Tensor]],
    ) -> Sample:
        results = [(fit_and_apply(is_fitted, rows).cpu(), rows) for is_fitted, rows in folds]
        values, rows = map(torch.cat, zip(*results, strict=True))
        return Sample(values, rows, self.labels[rows])

    def _iterate_image_folds(self) -> Iterator[tuple[Tensor, Tensor]]:
        class_sizes = self.labels.bincount()
        rows = self.rows[class_sizes[self.labels[self.rows]] > 1]
        if not len(rows):  # every class has one image, which can only be evaluated as fitted
            yield torch.ones_like(self.labels, dtype=torch.bool), self.rows
            return
        # One fold suffices if it takes only a small fraction of each class.
        is_small = (
            self.labels[rows].bincount(minlength=len(class_sizes)) * _IMAGE_FOLDS <= class_sizes
        )
        fold_count = 1 if is_small.all() else min(_IMAGE_FOLDS, len(rows))
        for fold in range(fold_count):
            is_fitted = torch.ones_like(self.labels, dtype=torch.bool)
            is_fitted[rows[fold::fold_count]] = False
            yield is_fitted, rows[fold::fold_count]

    def _iterate_class_folds(self) -> Iterator[tuple[Tensor, Tensor]]:
        classes = self.labels[self.rows].unique()
        classes = classes[torch.randperm(len(classes), generator=self._generator)]
        left_out_count = 0
        for fold in classes.tensor_split(min(_CLASS_FOLDS, len(classes))):
            if left_out_count >= _ENOUGH_CLASSES:
                return
            is_left_out = torch.isin(self.labels, fold)
            yield ~is_left_out, self.rows[is_left_out[self.rows]]
            left_out_count += len(fold)
