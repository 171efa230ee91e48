"""Everything that decides a training run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, make_dataclass
from functools import cache, partial
from typing import Any, Literal, Self

from ..._checks import (
    check_choice,
    check_count,
    check_fraction,
    check_not_negative,
    check_positive,
)
from ...data.preprocessing import MAX_IMAGE_SIZE
from ...methods.classifier import create_frozen_backbone_error
from ...methods.registry import list_option_classes
from ...methods.scores import SCORES

Precision = Literal["auto", "32-true", "bf16-mixed", "16-mixed"]
LoggerName = Literal["csv", "tensorboard"]

CUSTOM_PREFIX = "custom:"
"""Starts the recorded name of a backbone or score that was passed as an object."""
MACHINE_SETTINGS = ("accelerator", "devices", "workers", "compile", "logger")
"""These may differ when a run resumes."""


class _OptionSections:
    """Lets Settings take the options of any method, by generating a subclass with that field."""

    def __new__(cls, *args: Any, **values: Any) -> Self:
        sections = {name: type(value) for name, value in values.items() if is_dataclass(value)}
        final_class: Any = get_settings_class(sections) if cls is Settings else cls
        settings: Self = object.__new__(final_class)
        return settings

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Settings, **vars(self)), ()  # pickle cannot import a generated class

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in list_option_classes():
            raise AttributeError(f"Settings has no attribute {name!r}")
        return list_option_classes()[name]()


@dataclass(frozen=True)
class Settings(_OptionSections):
    """Settings of a run. A preset gives each its value.

    A method's options are one more field, under its name: ``Settings(shrink=Shrink.Options())``.

    Args:
        backbone: a timm model's name, 'hf-hub:owner/model', or 'small' for SmallConvNet.
        pretrained: start from timm's weights, from none, or from a file.
        frozen_stages: how many of the first stages are not trained; -n trains only the last n.
            With 'all', each image's features are computed once and cached.
        frozen_batch_norm: keep BatchNorm's pretrained statistics in every stage.
        pretrained_norm_share: the weight of the pretrained statistics in the saved BatchNorms.
        image_size: images are resized to this square without cropping. It is rounded up to a whole
            number of patches.
        value_range: the values that become black and white in images of more than 8 bits. By
            default it is measured on the source images.
        crop: the smallest fraction of an image that a random crop keeps; 1 does not crop.
        flip: mirror half of the training images. It confuses classes such as left and right.
        colour: the strength of colour jitter, from 0 to 1.
        distort: add torchvision's TrivialAugmentWide. It cannot be combined with masks.
        masks: 'clip', 'saliency', 'none', or a directory that mirrors the source's files.
        steps: optimiser steps. If it is set, epochs is not used.
        min_epochs: raises steps, for a large data set, to at least this many epochs.
        epochs: passes over the training images.
        batch_size: images in a step, over all devices.
        balanced: sample every class equally often, whatever its number of images.
        optimizer: a name from timm.optim.list_optimizers. 'sgd' has Nesterov momentum 0.9.
        lr: the learning rate of the heads.
        backbone_lr_scale: the backbone's learning rate as a multiple of lr.
        layer_decay: multiplies the learning rate once more for each earlier backbone layer.
        weight_decay: the optimiser's weight decay.
        lr_drops: fractions of the run at which the rate falls tenfold; null is a cosine.
        lr_decay: replaces both by the factor (1 + lr_decay * progress) ** -0.75.
        warmup: the fraction of the run over which the rate first rises linearly from zero.
        validation_share: the fraction of each source class that is held out.
        validations: how often the run is validated and checkpointed.
        keep: save the weights with the best source validation 'accuracy' or 'loss', or the 'last'.
        score: the name of the unknown score. 'ova' and 'binary' need a method that trains them.
        edge_maps: how many edge maps of each class are added to fit a score that reads features.
        threshold: images that score at least this are unknown. By default it is calibrated on the
            source. From held-out source images, 'halfway' lies between their median and 1,
            'keep' accepts 95 in 100, and 'midrange' is 0.5, raised until it accepts 60 in 100.
            If the score is not a function of the logits from 0 to 1, 'midrange' calibrates.
        use_names: compare images with the class names, if the backbone has a text encoder.
        descriptions: a few words on what a class looks like, by class. They replace its name.
        reject: short descriptions of objects that are unknown even if they resemble a class.
        seed: decides the split, the order, the augmentation and the new weights.
        precision: 'auto' is bfloat16 on hardware that has it, and float32 elsewhere.
        deterministic: use only torch's repeatable kernels, so that a GPU run repeats bit for bit.
        compile: train under torch.compile.
        accelerator: 'auto', 'cpu', 'cuda' or 'mps'.
        devices: processes on this machine. Under torchrun or srun, their numbers are used.
        workers: threads that load images in each process; by default one for each core.
        logger: 'csv', 'tensorboard' or both. Logs go to the run's directory, under logs/.

    Example:
        >>> Settings(score="ridge", threshold="halfway").threshold_rule
        'halfway'
    """

    backbone: str = "resnet18.tv_in1k"
    pretrained: bool | str = True
    frozen_stages: int | Literal["all"] = 0
    frozen_batch_norm: bool = False
    pretrained_norm_share: float = 0.0
    image_size: int = 224
    value_range: tuple[float, float] | None = field(default=None, kw_only=True)
    crop: float = 1.0
    flip: bool = False
    colour: float = 0.0
    distort: bool = False
    masks: str = "clip"
    steps: int | None = None
    min_epochs: float = field(default=0.0, kw_only=True)
    epochs: int = 50
    batch_size: int = 32
    balanced: bool = field(default=True, kw_only=True)
    optimizer: str = "sgd"
    lr: float = 0.001
    backbone_lr_scale: float = 1.0
    layer_decay: float | None = field(default=None, kw_only=True)
    weight_decay: float = 0.0005
    lr_drops: tuple[float, ...] | None = None
    lr_decay: float | None = field(default=None, kw_only=True)
    warmup: float = field(default=0.0, kw_only=True)
    validation_share: float = 0.1
    validations: int = 4
    keep: Literal["accuracy", "loss", "last"] = "accuracy"
    score: str = "entropy"
    edge_maps: int = 0
    threshold: float | Literal["halfway", "keep", "midrange"] | None = None
    use_names: bool = field(default=True, kw_only=True)
    descriptions: dict[str, str] | None = field(default=None, kw_only=True)
    reject: tuple[str, ...] | str = field(default=(), kw_only=True)
    seed: int = 0
    precision: Precision = "auto"
    deterministic: bool = field(default=False, kw_only=True)
    compile: bool = False
    accelerator: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    devices: int = 1
    workers: int | None = None
    logger: LoggerName | tuple[LoggerName, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        minimums = {"batch_size": 2, "seed": 0, "workers": 0, "edge_maps": 0}
        for name in (*minimums, "steps", "epochs", "validations", "devices"):
            if (value := getattr(self, name)) is not None:
                check_count(name, value, minimums.get(name, 1))
        for name in ("crop", "colour", "validation_share", "pretrained_norm_share", "warmup"):
            check_fraction(name, getattr(self, name))
        for name in ("crop", "lr", "validation_share", "layer_decay"):
            if (value := getattr(self, name)) is not None:
                check_positive(name, value)
        for name in ("backbone_lr_scale", "weight_decay", "min_epochs", "lr_decay"):
            check_not_negative(name, getattr(self, name) or 0)
        for drop in self.lr_drops or ():
            check_fraction("each of lr_drops", drop)
        check_count("image_size", self.image_size, 16, MAX_IMAGE_SIZE)
        if (
            self.value_range
            and not -math.inf < self.value_range[0] < self.value_range[1] < math.inf
        ):
            raise ValueError(f"value_range must be (low, high), got {self.value_range}")
        if not self.score.startswith(CUSTOM_PREFIX):
            check_choice("score", self.score, SCORES)
            check_threshold(self.threshold, self.score, SCORES[self.score].bounds)
        texts = (*self.list_rejects(), *(self.descriptions or {}).values())
        if not all(text.strip() for text in texts):
            raise ValueError(f"descriptions and reject must not hold empty text, got {texts}")
        if self.reject and self.score not in ("combined", "names"):
            raise ValueError(f"reject needs the score 'combined' or 'names', got {self.score!r}")
        if self.frozen and (self.crop < 1 or self.flip or self.colour or self.distort):
            raise create_frozen_backbone_error("Augmentation")
        if self.frozen and (self.backbone == "small" or not self.pretrained):
            raise ValueError(
                "frozen_stages 'all' would leave a backbone without pretrained weights random. "
                "Set frozen_stages to 0 and backbone_lr_scale to 1, or use a preset that tunes it."
            )

    @property
    def frozen(self) -> bool:
        """Whether training reads cached features."""
        return self.frozen_stages == "all"

    def list_rejects(self) -> tuple[str, ...]:
        """Return ``reject`` as a tuple."""
        return (self.reject,) if isinstance(self.reject, str) else self.reject

    @property
    def threshold_rule(self) -> float | str:
        """``threshold``, or ``"calibrated"`` if it is not set."""
        return "calibrated" if self.threshold is None else self.threshold


def check_threshold(threshold: float | str | None, score: str, bounds: tuple[float, float]) -> None:
    """Require a threshold, or a rule for one, that suits a score with these ``bounds``."""
    low, high = bounds
    if threshold == "halfway" and high != 1:
        raise ValueError(f"threshold 'halfway' needs a score up to 1, got {score!r}")
    if isinstance(threshold, str | None):
        return
    tolerance = 1e-3  # a threshold that accepts the highest score lies just above it
    if not (math.isfinite(threshold) and low - tolerance <= threshold <= high + tolerance):
        raise ValueError(
            f"threshold must be finite and between {low:g} and {high:g} for the score {score!r}, "
            f"got {threshold}"
        )


def get_settings_class(sections: Mapping[str, type]) -> type[Settings]:
    """Return the subclass of Settings with one more field for each options class, by name."""
    return _create_settings_class(tuple(sections.items())) if sections else Settings


@cache
def _create_settings_class(sections: tuple[tuple[str, type], ...]) -> type[Settings]:
    if clashes := {name for name, _ in sections} & {setting.name for setting in fields(Settings)}:
        raise ValueError(f"A method's options cannot be named {clashes.pop()!r}, as a setting is")
    option_fields = [
        (name, cls, field(default_factory=cls, kw_only=True)) for name, cls in sections
    ]
    return make_dataclass(
        "Settings", option_fields, bases=(Settings,), frozen=True, module=__name__
    )
