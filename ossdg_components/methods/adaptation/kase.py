"""KASE (Lian et al.), whose baselines and ablation are settings of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._checks import UNKNOWN, check_fraction, check_not_negative
from ...ema import EMATeacher
from ...losses import ClassBalanceLoss, KnownAwareLoss
from ...losses.consistency import EntropyWeightedConsistency, Weighting
from ...openset.features import ClassStatistics
from ..base import Method
from ..classifier import OpenSetClassifier
from ..presets import FROZEN_BACKBONE, Overrides
from ..probe import fit_probe_head
from ..random_views import RandomView
from ..training_data import TrainingData
from .recentring import FeatureShift, match_target, recalibrate_on_target, subtract_offset

# Limits on the images from which the target's offset is estimated.
_SOURCE_COUNT_PER_CLASS = 256
_TARGET_BATCH_COUNT = 32


@dataclass(frozen=True)
class KASEOptions:
    """The parts of KASE and their weights. The defaults are the whole method.

    Args:
        weighting: 'entropy' is the text's weight, 'printed' the paper's formula, and 'confidence'
            the self-ensemble's mask.
        min_confidence: the teacher's confidence that the mask requires.
        consistency_weight: the weight of the adaptation loss. If it and balance_weight are 0, the
            target is not read.
        balance_weight: the weight of the class-balance loss.
        unknown_weight: the weight of the entropy term on unknown source images.
        binary_weight: the weight of the binary network's loss, where the score is 'binary'.
        ramp: the fractions of the run between which the target's losses rise from zero to full.
        decay: the teacher's weight on its old value.
        rotation: the largest rotation of a random view, in degrees.
        shift: its largest translation, as a fraction of the image size.
        zoom: its largest change of scale, in or out.
        mirror: whether it may be mirrored, which confuses left and right classes.
        noise: the deviation of the noise added to it.
        dropout: on a frozen backbone, the dropout probability that makes views of the features.
        probe_start: on a frozen backbone, start from the head that 'probe' fits.
        recentre: on a frozen backbone, subtract the target's offset from the features, and
            calibrate on the target images that match a known class too.

    Example:
        >>> KASEOptions(consistency_weight=0, balance_weight=0).adapts
        False
    """

    weighting: Weighting = "printed"
    min_confidence: float = 0.9
    consistency_weight: float = 10.0
    balance_weight: float = 0.1
    unknown_weight: float = 1.0
    binary_weight: float = 1.0
    ramp: tuple[float, float] = (0.15, 0.55)
    decay: float = 0.99
    rotation: float = 0.0
    shift: float = 0.07
    zoom: float = 4 / 3
    mirror: bool = False
    noise: float = 0.0
    dropout: float = 0.5
    probe_start: bool = False
    recentre: bool = False

    def __post_init__(self) -> None:
        for name in ("consistency_weight", "balance_weight", "binary_weight", "rotation", "noise"):
            check_not_negative(name, getattr(self, name))
        check_fraction("shift", self.shift)
        check_fraction("dropout", self.dropout)
        if not 0 <= self.ramp[0] < self.ramp[1] <= 1:
            raise ValueError(
                f"ramp must be two increasing fractions between 0 and 1, got {self.ramp}"
            )
        if not self.zoom >= 1:
            raise ValueError(f"zoom must be at least 1, got {self.zoom}")

    @property
    def adapts(self) -> bool:
        """Whether target images are read."""
        return bool(self.consistency_weight or self.balance_weight)


_FROZEN_OPTIONS: Overrides = {
    "weighting": "entropy",
    "balance_weight": 1.0,
    "unknown_weight": 0.3,
    "dropout": 0.2,
}
_FROZEN: Overrides = FROZEN_BACKBONE | {
    "steps": 600,
    "min_epochs": 10,
    "batch_size": 96,
    "lr": 0.01,
    "weight_decay": 0.001,
}
# The probe's head is already fitted, so it takes fewer and smaller steps than a random one.
_PROBE_START: Overrides = {
    "steps": 120,
    "min_epochs": 10,
    "lr": 0.003,
    "weight_decay": 0.0,
    "score": "combined",
}
# Without the entropy term, a higher rate makes the head confident on unknown images too.
_WITHOUT_ENTROPY_TERM: Overrides = {"lr": 0.001}
_TUNED: Overrides = {"optimizer": "adam", "weight_decay": 0.0, "keep": "last"}
_DIGITS: Overrides = _TUNED | {
    "backbone": "small",
    "pretrained": False,
    "image_size": 32,
    "steps": 1500,
    "batch_size": 64,
    "lr": 0.001,
    "backbone_lr_scale": 1.0,
    "frozen_stages": 0,
    "validations": 4,
    "kase": {
        "weighting": "printed",
        "balance_weight": 0.1,
        "unknown_weight": 1.0,
        "min_confidence": 0.968,
        "rotation": 10.0,
        "mirror": False,
        "noise": 0.1,
        "ramp": [0.15, 0.55],
    },
}
_PRESETS: dict[str, Overrides] = {
    "best": _FROZEN
    | {"kase": _FROZEN_OPTIONS | {"unknown_weight": 2.0, "probe_start": True, "recentre": True}},
    # The paper's losses alone, from a random head, so that the baselines compare with it.
    "quick": _FROZEN
    | {"backbone": "resnet18.tv_in1k", "lr": 0.003, "threshold": 0.5, "kase": _FROZEN_OPTIONS},
    "paper": _TUNED
    | {
        "backbone": "resnet152.tv_in1k",
        "image_size": 160,
        "steps": 380_000,
        "batch_size": 24,
        "balanced": False,
        "lr": 1e-5,
        "backbone_lr_scale": 0.1,
        "lr_drops": [300 / 380],
        "validations": 380,
        "score": "binary",
        "threshold": 0.5,
        "precision": "32-true",
        "kase": {"shift": 0.1, "mirror": True, "ramp": [0.005, 0.02]},
    },
}
_PROTOCOL_PRESETS: dict[tuple[str, str], Overrides] = {
    ("quick", "digits"): _DIGITS | {"threshold": None},
    ("paper", "digits"): _DIGITS,
    ("paper", "office31"): {
        "backbone": "resnet18.tv_in1k",  # timm has no AlexNet
        "image_size": 224,
        "batch_size": 30,
        "lr": 1e-6,
        "kase": {"shift": 0.07, "unknown_weight": 5.0, "binary_weight": 10.0},
    },
}
_ABLATIONS: dict[str, Overrides] = {
    "source-only": {
        "summary": "KASE's recognition loss alone, without target images",
        "kase": {"consistency_weight": 0.0, "balance_weight": 0.0},
    },
    "self-ensemble": {
        "summary": "The confidence-masked self-ensemble (French et al.): KASE's baseline",
        "kase": {"weighting": "confidence", "unknown_weight": 0.0},
    },
    "self-ensemble-kar": {
        "summary": "The self-ensemble with KASE's recognition loss",
        "kase": {"weighting": "confidence"},
    },
}


class KASE(Method):
    r"""Known-class aware self-ensemble (Lian et al.).

    It adapts to an unlabelled target that holds unknown classes:

    .. math:: L = L_S + r\,(10\,L_U + 0.1\,L_B)

    - :math:`L_S`, :class:`~ossdg_components.KnownAwareLoss`, classifies the known source images
      and raises the entropy of the unknown ones.
    - :math:`L_U`, :class:`~ossdg_components.EntropyWeightedConsistency`, makes the student agree
      with its :class:`~ossdg_components.EMATeacher` on two views of each target image.
    - :math:`L_B`, :class:`~ossdg_components.ClassBalanceLoss`, keeps the target's mean prediction
      uniform.

    The ramp :math:`r` rises from 0 to 1. At full weight from the start, student and teacher can
    agree that everything is unknown. The teacher makes the predictions.

    Args:
        classifier: the student.
        options: by default the whole method.

    Shape:
        - Input: normalised source images :math:`(B, 3, H, W)`, their labels :math:`(B)` with -1
          for unknown, and target images :math:`(B', 3, H, W)`.
        - Output: the weighted terms ``recognition``, ``binary``, ``consistency`` and ``balance``
          that are in use.

    Example:
        >>> method, images = KASE(OpenSetClassifier(SmallConvNet(), 2)), torch.randn(2, 3, 32, 32)
        >>> list(method(images, torch.tensor([0, -1]), target_images=images))
        ['recognition', 'consistency', 'balance']
    """

    Options = KASEOptions
    options: KASEOptions
    target_offset: Tensor | None
    presets: ClassVar = _PRESETS
    protocol_presets: ClassVar = _PROTOCOL_PRESETS
    default_preset = "best"
    ablations: ClassVar = _ABLATIONS
    needs_target = True
    needs_unknown = True
    trains_score = "binary"

    @classmethod
    def reads_target(cls, options: KASEOptions) -> bool:
        return options.adapts

    @classmethod
    def adjust_preset(cls, settings: Mapping[str, Any]) -> Overrides:
        if settings["frozen_stages"] != "all":
            return {}
        # A subclass has its options under its own name.
        options = {name.partition(".")[2]: value for name, value in settings.items()}
        if options.get("probe_start"):
            return _PROBE_START
        return _WITHOUT_ENTROPY_TERM if options.get("unknown_weight") == 0 else {}

    def __init__(self, classifier: OpenSetClassifier, options: KASEOptions | None = None) -> None:
        super().__init__(classifier, options)
        options = self.options
        self.needs_target = options.adapts
        self.augment = (
            nn.Dropout(options.dropout)
            if classifier.takes_features
            else RandomView(
                rotation=options.rotation,
                shift=options.shift,
                zoom=(1 / options.zoom, options.zoom),
                mirror=options.mirror,
                noise=options.noise,
            )
        )
        self.recognition = KnownAwareLoss(unknown_weight=options.unknown_weight)
        self.consistency = EntropyWeightedConsistency(
            weighting=options.weighting, min_confidence=options.min_confidence
        )
        self.balance = ClassBalanceLoss()
        self.register_buffer("target_offset", None, persistent=False)
        self.teacher = self._build_teacher()

    def _build_teacher(self) -> EMATeacher | None:
        if not self.options.adapts:
            return None
        decay = self.options.decay
        return EMATeacher(self.classifier, decay=decay, buffers="own", mode="train", warmup=True)

    @property
    def predictor(self) -> OpenSetClassifier:
        return self.classifier if self.teacher is None else self.teacher.module  # type: ignore[return-value]

    def before_training(self, data: TrainingData) -> None:
        options, student = self.options, self.classifier
        if not student.takes_features:
            return
        if options.probe_start:
            student.set_head(*fit_probe_head(data))
        if options.recentre and options.adapts:
            self.target_offset, self._matched_indices = match_target(*_read_features(data))
            # Its offset stays zero while the source is read, until after_calibration.
            shift = FeatureShift(student.encoder.num_features)
            student.set_head(shift, *student.head_modules)
        self.teacher = self._build_teacher()

    def forward(
        self, images: Tensor, labels: Tensor, target_images: Tensor | None = None
    ) -> dict[str, Tensor]:
        options, student = self.options, self.classifier
        logits = student.compute_outputs(self.augment(images))
        losses = {"recognition": self.recognition(logits, labels)}
        if student.score == "binary":
            unknown_logits, unknown = student.scorer(logits), (labels == UNKNOWN).float()
            losses["binary"] = options.binary_weight * F.binary_cross_entropy_with_logits(
                unknown_logits, unknown
            )
        if self.teacher is not None:
            if target_images is None:
                raise ValueError("target_images are needed for adaptation")
            if self.target_offset is not None:
                target_images = subtract_offset(target_images, self.target_offset)
            logits = student.compute_outputs(self.augment(target_images))
            teacher_logits = self.teacher(self.augment(target_images)).logits
            start, end = options.ramp
            ramp = ((self.progress - start) / (end - start)).clamp(0, 1)
            consistency = self.consistency(logits, teacher_logits)
            losses["consistency"] = ramp * options.consistency_weight * consistency
            losses["balance"] = ramp * options.balance_weight * self.balance(logits)
        return losses

    def after_step(self) -> None:
        if self.teacher is not None:
            self.teacher.update(self.classifier)

    def after_calibration(self, data: TrainingData) -> None:
        if self.target_offset is None:
            return
        source, labels, target = _read_features(data)
        if self.predictor.unknown_score.reads == "features":
            target = subtract_offset(target, self.target_offset)
            recalibrate_on_target(self.predictor, source, labels, target, self._matched_indices)
        shift = self.predictor.head_modules[0]
        shift.offset = self.target_offset
        shift.center = ClassStatistics(source, labels).means.mean(0).to(source)

    def views(self, images: Tensor, masks: Tensor | None) -> dict[str, Tensor]:
        return {"first view": self.augment(images), "second view": self.augment(images)}


def _read_features(data: TrainingData) -> tuple[Tensor, Tensor, Tensor]:
    """Return a sample of the known source features, their labels, and one of the target's."""
    batches = data.iterate_source(data.sample_indices(_SOURCE_COUNT_PER_CLASS))
    source, labels = map(torch.cat, zip(*batches, strict=True))
    return source, labels, torch.cat(list(islice(data.iterate_target(), _TARGET_BATCH_COUNT)))
