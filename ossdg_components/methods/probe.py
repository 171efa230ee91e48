"""A linear head on the features of a frozen backbone."""

from typing import ClassVar

import torch
from torch import nn

from .._checks import UNKNOWN
from ..openset import fit_linear_head
from .base import Method
from .classifier import OpenSetClassifier
from .presets import FROZEN_BACKBONE
from .training_data import TrainingData

_BEST = FROZEN_BACKBONE | {"score": "combined"}


class Probe(Method):
    """A linear head on the cached features of a frozen backbone. The recommended method.

    The head is :func:`~ossdg_components.fit_linear_head`. It has a closed form, so ``steps``,
    ``lr`` and the other settings of the optimiser have no effect.

    Example:
        >>> make_settings("probe").score
        'combined'
    """

    presets: ClassVar = {
        "best": _BEST,
        "quick": _BEST | {"backbone": "vit_base_patch32_clip_quickgelu_224.openai"},
    }
    default_preset = "best"

    def __init__(self, classifier: OpenSetClassifier) -> None:
        super().__init__(classifier)
        if not classifier.takes_features:
            raise ValueError(
                "probe needs frozen_stages 'all'. To tune the backbone, train 'erm' or 'debug'."
            )

    def after_training(self, data: TrainingData) -> None:
        self.classifier.set_head(*fit_probe_head(data))


@torch.no_grad()
def fit_probe_head(data: TrainingData, adapter: nn.Module | None = None) -> nn.Sequential:
    """Fit the probe's head to the known source features, or to ``adapter``'s output for them."""
    known_labels, features, start = data.labels[data.labels != UNKNOWN], torch.empty(0), 0
    for batch, labels in data.iterate_source():  # filled in place, so that they are held once
        rows = batch[labels != UNKNOWN] if adapter is None else adapter(batch[labels != UNKNOWN])
        if not len(features):
            features = rows.new_empty(len(known_labels), rows.shape[1])
        features[start : start + len(rows)] = rows
        start += len(rows)
    names = data.build_name_score()
    return fit_linear_head(
        features,
        known_labels,
        len(data.class_names),
        class_embeddings=None if names is None else names.names,
    )
