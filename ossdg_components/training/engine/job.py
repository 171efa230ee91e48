"""One method on one split of the data: from settings to a calibrated predictor."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from ..._modules import to_channels_last
from ...backbones.attachment import get_plain_state_dict
from ...methods import OpenSetClassifier
from ...methods.registry import MethodSpec
from ...methods.scores import SCORES
from ...openset import Score
from ..config.resolution import get_options
from ..config.settings import Settings, check_threshold
from .backbone import Backbone
from .calibration import calibrate_predictor
from .devices import seed_generators
from .inputs import Inputs, get_inputs_class
from .loop import Loop
from .split import DataSplit

if TYPE_CHECKING:
    from lightning_fabric import Fabric


class TrainingJob:
    """Builds the method; then :meth:`create_loop`, ``Loop.fit`` and :meth:`finish` train it.

    It writes no files but caches. A frozen ``backbone`` is not changed, so jobs can share it.
    """

    def __init__(
        self,
        fabric: Fabric,
        spec: MethodSpec,
        settings: Settings,
        backbone: Backbone,
        class_count: int,
        custom_score: Score | None = None,
    ) -> None:
        self.fabric, self.settings, self.backbone = fabric, settings, backbone
        self.backbone_fingerprint = backbone.fingerprint  # before the method changes the backbone
        self.inputs_class = get_inputs_class(settings)
        self._score = settings.score if custom_score is None else custom_score
        if custom_score is None and settings.score not in SCORES:
            raise ValueError(f"score is {settings.score!r}. Pass that object to train, as score=.")
        if custom_score is not None:
            check_threshold(settings.threshold, settings.score, custom_score.bounds)
        trains_head = (custom_score or SCORES[settings.score]).reads == "head"
        seed_generators(settings.seed, fabric.device)
        size = backbone.preprocessing.size
        classifier = OpenSetClassifier(
            self.inputs_class.get_training_encoder(backbone),
            class_count,
            score=self._score if trains_head else "entropy",  # others are fitted after training
            frozen_batch_norm=settings.frozen_batch_norm,
            example_input=torch.zeros(1, 3, size, size),
        )
        encoder_shapes, self._initial_score_name = _get_encoder_shapes(classifier), classifier.score
        self.method = spec.build(classifier, get_options(settings, spec))
        if trains_head and self.method.trains_score != self._initial_score_name:
            raise ValueError(
                f"{spec.name}, with these options, does not train the head that the score "
                f"{self._initial_score_name!r} reads. Choose another score or method."
            )
        if _get_encoder_shapes(self.method.predictor) != encoder_shapes:
            raise ValueError(
                "A method must not add weights to the backbone or resize them, as its saved run "
                "could not be loaded. Add layers with classifier.set_head, or keep them on the "
                "method if only training needs them."
            )
        to_channels_last(self.method).to(fabric.device)

    def load_inputs(self, split: DataSplit) -> Inputs:
        self.inputs = self.inputs_class(
            self.fabric, split, self.backbone, self.method, self.settings
        )
        return self.inputs

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Everything that must be unchanged for a checkpoint to be resumed."""
        attributes = {
            name: value
            for name, value in vars(self.method).items()
            if isinstance(value, int | float | str) and name != "training" and name[0] != "_"
        }
        return {
            "classes": self.inputs.class_names,
            "images": self.inputs.split.digest,
            "mask files": self.inputs.mask_digest,
            "backbone weights": self.backbone_fingerprint,
            "attribute": attributes,
            **asdict(self.settings),
        }

    def create_loop(self, loggers: Sequence[Any] = ()) -> Loop:
        return Loop(self.fabric, self.method, self.inputs, self.settings, loggers)

    def finish(self, loop: Loop) -> tuple[OpenSetClassifier, dict[str, Any]]:
        """Return the calibrated predictor, which takes images, and the history."""
        predictor = self.method.predictor
        # A score that the method chose itself, or whose head it trained, is kept.
        keeps_score = predictor.score != self._initial_score_name
        keeps_score |= predictor.unknown_score.reads == "head"
        self.inputs.attach_encoder(predictor, not keeps_score and self._reads_texture())
        if not keeps_score:
            predictor.set_score(self._score)
        estimates = calibrate_predictor(predictor.eval(), self.inputs, self.settings)
        source_threshold = predictor.threshold
        self.method.after_calibration(self.inputs)
        if self.settings.threshold not in (None, "midrange"):
            predictor.threshold = source_threshold
        return predictor, asdict(loop.history) | {"calibration": estimates}

    def fit(self, split: DataSplit) -> tuple[OpenSetClassifier, dict[str, Any]]:
        """Train without checkpoints, and return what :meth:`finish` returns."""
        self.load_inputs(split)
        loop = self.create_loop()
        loop.fit()
        return self.finish(loop)

    def _reads_texture(self) -> bool:
        if isinstance(self._score, Score):
            return self._score.num_texture_features > 0
        # Texture would mark every image of a target domain, and every edge map, as distant.
        has_other_domain = self.method.needs_target or self.settings.edge_maps > 0
        return self._score == "combined" and not has_other_domain


def _get_encoder_shapes(classifier: OpenSetClassifier) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in get_plain_state_dict(classifier.encoder).items()}
