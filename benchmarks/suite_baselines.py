"""Baselines for ``ossdg suite``, as in ``--method benchmarks/suite_baselines.py:ZeroShot``."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from ossdg_components import Score
from ossdg_components.methods import Method, OpenSetClassifier, Probe, TrainingData

Detector = Literal[
    "Entropy", "MaxSoftmax", "MaxLogit", "EnergyBased", "GEN", "Mahalanobis", "RMD", "KNN"
]
_FEATURE_DETECTORS = {"Mahalanobis": {}, "RMD": {}, "KNN": {"k": 1}}


class ZeroShot(Method):
    """The class names alone predict and score. The source only sets the threshold."""

    presets: ClassVar = {"best": Probe.presets["best"] | {"score": "names"}}

    @torch.no_grad()
    def after_training(self, data: TrainingData) -> None:
        name_score = data.build_name_score()
        assert name_score is not None  # the score "names" requires a text encoder
        head = nn.Linear(name_score.names.shape[1], len(name_score.names), bias=False)
        head.weight.copy_(name_score.names)
        self.classifier.set_head(head.to(self.progress.device))


class DetectorScore(Score):
    """One of pytorch-ood's detectors."""

    def __init__(self, name: Detector) -> None:
        super().__init__()
        self.name, self.reads = name, "features" if name in _FEATURE_DETECTORS else "logits"
        if name == "MaxSoftmax":
            self.bounds = (0.0, 1.0)

    def fit(self, inputs: Tensor, labels: Tensor, class_names: Sequence[str] | None = None) -> Self:
        from pytorch_ood import detector

        self.detector = getattr(detector, self.name)(None, **_FEATURE_DETECTORS.get(self.name, {}))
        if self.reads == "features":
            self.detector.fit_features(inputs, labels.unique(return_inverse=True)[1])
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        scores: Tensor = getattr(self.detector, f"predict_{self.reads}")(inputs)
        return scores + (self.name == "MaxSoftmax")  # it is minus a probability


class Detect(Probe):
    """The head of probe without names, and a detector from pytorch-ood."""

    @dataclass(frozen=True)
    class Options:
        detector: Detector = "EnergyBased"

    presets: ClassVar = {"best": Probe.presets["best"] | {"use_names": False}}

    def __init__(self, classifier: OpenSetClassifier, options: Options) -> None:
        super().__init__(classifier)
        self.options = options

    def after_training(self, data: TrainingData) -> None:
        super().after_training(data)
        self.classifier.set_score(DetectorScore(self.options.detector))
