"""What the training loop needs from a method."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .classifier import OpenSetClassifier
from .presets import SHARED_PRESETS, Overrides
from .training_data import TrainingData


class Method(nn.Module):
    """The base class of methods. A subclass gets everything that the built-in methods get.

    ``forward(images, labels)`` returns named, already weighted losses, and the loop minimises
    their sum. It also gets ``masks``, ``domains`` and ``target_images`` if the attributes below
    ask for them. A method without ``forward`` takes no steps, and fits in :meth:`after_training`.

    Parameters and buffers of the method are checkpointed, so a stopped run resumes exactly.

    Args:
        classifier: the model to train.
        options: an instance of :attr:`Options`; by default its default values.

    Example:
        >>> class Plain(Method):
        ...     def forward(self, images, labels):
        ...         logits = self.classifier(images).logits
        ...         return {"ce": torch.nn.functional.cross_entropy(logits, labels)}
        >>> method = Plain(OpenSetClassifier(SmallConvNet(), 2))
        >>> list(method(torch.randn(2, 3, 32, 32), torch.tensor([0, 1])))
        ['ce']
    """

    Options: ClassVar[Any] = None
    """A frozen dataclass of the method's own settings, each with a default. They are set under
    the class's name in snake case: ``--style_teacher.weight 3`` for ``StyleTeacher``."""
    presets: ClassVar[Mapping[str, Overrides]] = SHARED_PRESETS
    """Settings by preset name, in the form of a YAML file."""
    protocol_presets: ClassVar[Mapping[tuple[str, str], Overrides]] = {}
    """Changes to a preset on one benchmark, by ``(preset, protocol)``."""
    default_preset: ClassVar[str] = "quick"
    """The preset that applies when none is named. Subclasses do not inherit it."""
    ablations: ClassVar[Mapping[str, Overrides]] = {}
    """Named variants of the method, as changes to its settings. The keys ``"preset"`` and
    ``"summary"`` give a variant's default preset and its line in ``ossdg methods``."""

    needs_masks = False
    """Whether ``forward`` takes foreground ``masks``."""
    needs_domains = False
    """Whether ``forward`` takes ``domains``, the index of each image's source domain."""
    needs_target = False
    """Whether the method reads unlabelled target images, as ``target_images`` in ``forward``."""
    needs_unknown = False
    """Whether the source must have classes that are not known. They come with the label -1."""
    accepts_unknown = False
    """Whether such classes come with the label -1 if there are any. Otherwise they are left out."""
    trains_score: str | None = None
    """The score, such as "ova" or "binary", whose head it trains if the classifier has one."""
    progress: Tensor
    """The fraction of the steps that is done, from 0 to 1. The loop sets it."""

    def __init__(self, classifier: OpenSetClassifier, options: Any = None) -> None:
        super().__init__()
        self.classifier = classifier
        if self.Options is not None:
            self.options = self.Options() if options is None else options
        self.register_buffer("progress", torch.zeros(()), persistent=False)

    @classmethod
    def adjust_preset(cls, settings: Mapping[str, Any]) -> Overrides:
        """Return changes to the preset that follow from ``settings``, given by dotted name.

        The user's own values still win over these changes. The default replaces the score
        ``combined``, whose scales hold for frozen features only, if the backbone is tuned.
        """
        is_tuned = settings["frozen_stages"] != "all"
        return {"score": "ridge"} if is_tuned and settings["score"] == "combined" else {}

    @classmethod
    def reads_target(cls, options: Any) -> bool:
        """Return whether a benchmark must pass target images to a method with these options."""
        return cls.needs_target

    @property
    def predictor(self) -> OpenSetClassifier:
        """The classifier that is validated and saved."""
        return self.classifier

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Return further optimisers by name. The main optimiser skips their parameters.

        On each batch, after the main step, the optimiser ``name`` takes a step on the losses of
        ``forward_<name>``, which gets the same arguments as ``forward``.
        """
        return {}

    def before_training(self, data: TrainingData) -> None:
        """Called before the first step. On a resume, it runs before the checkpoint is loaded."""

    def before_step(self, data: TrainingData) -> None:
        """Called before each step, for example to add images to a :class:`SyntheticPool`."""

    def after_step(self) -> None:
        """Called after each step of all optimisers."""

    def after_training(self, data: TrainingData) -> None:
        """Called once the selected weights are restored, in eval mode, to fit :attr:`predictor`."""

    def after_calibration(self, data: TrainingData) -> None:
        """Called once :attr:`predictor` has its score and threshold, to fit them to a target.

        It runs on the first process alone. A change to a threshold that the user set is undone.
        """

    def views(self, images: Tensor, masks: Tensor | None) -> dict[str, Tensor]:
        """Return the images that the method derives from ``images``, by name, for the report."""
        return {}
