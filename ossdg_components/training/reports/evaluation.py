"""Measuring a run on labelled images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._checks import UNKNOWN
from ...data import UNKNOWN_NAME, ImageSet
from ...openset import OpenSetMetrics, auroc, fpr95, open_set_metrics, oscr
from ...openset.metrics import percent

if TYPE_CHECKING:
    from ..runs.run import Run

METRIC_NAMES = (
    *("acc_known", "acc_unknown", "acc", "h_score"),
    *("auroc", "fpr95", "oscr", "closed_set_accuracy"),
)
_MAX_KEPT_FEATURES = 400


@dataclass(frozen=True)
class Evaluation:
    """The result of :func:`evaluate` for :math:`N` images. ``str()`` formats it in percent.

    A metric is ``None`` if the images cannot define it, for example if none is unknown.

    Example:
        >>> evaluation = evaluate(load_run("runs/digits"), "digits/faded", name="faded")
        >>> list(evaluation.summary())[:5]
        ['acc_known', 'acc_unknown', 'acc', 'h_score', 'auroc']
    """

    name: str
    """The name of the domain in reports."""
    metrics: OpenSetMetrics
    """The :class:`~ossdg_components.OpenSetMetrics` at the run's threshold."""
    auroc: float | None
    """The value of :func:`~ossdg_components.auroc`."""
    fpr95: float | None
    """The value of :func:`~ossdg_components.fpr95`."""
    oscr: float | None
    """The value of :func:`~ossdg_components.oscr`."""
    labels: Tensor
    """The true class indices :math:`(N)`, with -1 for unknown."""
    scores: Tensor
    """The unknown scores :math:`(N)`."""
    features: Tensor
    """The pooled features of every ``feature_stride``-th image, for the report's t-SNE."""
    feature_stride: int
    """The step between the indices of the images in ``features``."""
    closed_set_accuracy: float | None
    """The fraction of known images whose highest logit is their class, ignoring rejection."""
    nearest_classes: Tensor
    """The index of each image's highest logit, :math:`(N)`."""
    threshold: float
    """The run's threshold at the time of the evaluation."""
    images: ImageSet = field(repr=False)
    """The path and the class name of each image."""

    @property
    def predictions(self) -> Tensor:
        """The predicted class indices :math:`(N)`, with -1 for unknown."""
        return self.nearest_classes.where(self.scores < self.threshold, UNKNOWN)

    def summary(self) -> dict[str, float | None]:
        """Return all eight metrics by name, as ``ossdg evaluate --json`` prints them."""
        values = vars(self.metrics) | vars(self)
        return {name: values[name] for name in METRIC_NAMES}

    def __str__(self) -> str:
        others = (
            f"auroc {percent(self.auroc):>5}  closed_set {percent(self.closed_set_accuracy):>5}"
        )
        return f"{self.metrics}  {others}  {self.name}"


def select_images(
    images: ImageSet, class_names: Sequence[str], unknown: Sequence[str] | None, name: str
) -> ImageSet:
    """Return the images of ``class_names`` and of ``unknown``, which by default is all others."""
    if unknown is None:
        images.check_compatible(class_names)
    else:
        unknown = images.require(unknown)
        if known := images.only(unknown).only(class_names).class_names:
            raise ValueError(f"unknown must not name a class that the run knows, got {list(known)}")
        images = images.only([*class_names, *unknown, UNKNOWN_NAME])
    if not images:
        raise ValueError(f"{name} has no images of the known or the unknown classes")
    return images


def evaluate_images(run: Run, images: ImageSet, name: str) -> Evaluation:
    """Memory grows by a few numbers for each image: no logits are kept."""
    stride, threshold = -(-len(images) // _MAX_KEPT_FEATURES), run.classifier.threshold
    # Preallocated, as small tensors between the batches' large ones would fragment the heap.
    predictions, nearest_classes = torch.empty(2, len(images), dtype=torch.int64)
    scores, kept_features, start = torch.empty(len(images)), [], 0
    for prediction, pooled in run.batches(images.paths, name):
        rows = slice(start, start + len(pooled))
        predictions[rows], scores[rows] = prediction.labels, prediction.scores
        nearest_classes[rows] = prediction.logits.argmax(1)
        if len(kept := pooled[-start % stride :: stride]):
            kept_features.append(kept.clone())
        start = rows.stop
    labels = images.labels(run.class_names)
    is_correct, is_known = nearest_classes == labels, labels != UNKNOWN
    # OSCR depends on the logits only through whether their maximum is the true class.
    two_class_logits = torch.stack((is_correct, ~is_correct), 1).float()
    return Evaluation(
        name,
        open_set_metrics(predictions, labels, len(run.class_names)),
        auroc(scores, labels),
        fpr95(scores, labels),
        oscr(two_class_logits, scores, labels.clamp_max(0)),
        labels,
        scores,
        torch.cat(kept_features),
        stride,
        is_correct[is_known].double().mean().item() if is_known.any() else None,
        nearest_classes,
        threshold,
        images,
    )
