"""The model that every method trains and every saved run holds."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .._checks import check_count, disable_autocast
from .._torch_compat import BatchNorm
from ..backbones.encoder import Features, TimmEncoder
from ..openset import Score, predict_open_set
from .scores import build_score, get_score_name


class Prediction(NamedTuple):
    """What :class:`OpenSetClassifier` returns."""

    labels: Tensor
    """Classes :math:`(B)`, with -1 for unknown."""
    scores: Tensor
    """:math:`(B)`, higher for more unknown."""
    logits: Tensor
    """:math:`(B, K)`."""


def create_frozen_backbone_error(operation: str) -> ValueError:
    return ValueError(
        f"{operation} needs images, but with frozen_stages 'all' training reads only their "
        "features. Set frozen_stages to a number, or use a preset that tunes the backbone, such "
        "as DEBUG's 'quick'."
    )


class FeaturesAsInput(nn.Module):
    """Replaces a frozen encoder during training, whose inputs are then cached features."""

    num_texture_features = 0

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = self.num_channels = num_features

    def forward(self, pooled: Tensor) -> Features:
        return Features(pooled[..., None, None], pooled)

    def __getattr__(self, name: str) -> Any:
        if name == "model":
            raise create_frozen_backbone_error("A change to the backbone")
        return super().__getattr__(name)


class OpenSetClassifier(nn.Module):
    """An encoder, a head, an unknown score and a threshold.

    The head is one linear layer unless a method calls :meth:`set_head`.

    Args:
        backbone: a timm model made with ``num_classes=0``, or any module that
            :class:`~ossdg_components.TimmEncoder` accepts.
        num_classes: :math:`K`.
        score: a :class:`~ossdg_components.Score`, or the name of a built-in one. ``"ova"`` and
            ``"binary"`` add a head, :attr:`scorer`, that the method must train. Scores that read
            features need :meth:`fit_score`.
        threshold: images that score at least this are unknown.
        frozen_batch_norm: keep every BatchNorm of the backbone in eval mode. One with frozen
            weights always is.
        example_input: images, needed only where their size cannot be inferred.

    Shape:
        - Input: normalised images :math:`(B, 3, H, W)`.
        - Output: :class:`Prediction`.

    Example:
        >>> OpenSetClassifier(SmallConvNet(), 4)(torch.randn(2, 3, 32, 32)).logits.shape
        torch.Size([2, 4])
    """

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        *,
        score: str | Score = "entropy",
        threshold: float = 0.5,
        frozen_batch_norm: bool = False,
        example_input: Tensor | None = None,
    ) -> None:
        super().__init__()
        check_count("num_classes", num_classes, 2)
        self.num_classes = num_classes
        self.threshold = threshold
        self.example_input = example_input
        reads_texture = isinstance(score, Score) and score.num_texture_features > 0
        self.encoder: TimmEncoder | FeaturesAsInput = (
            backbone
            if isinstance(backbone, TimmEncoder | FeaturesAsInput)
            else TimmEncoder(backbone, example_input=example_input, texture=reads_texture)
        )
        self.head: nn.Module = nn.Linear(self.encoder.num_features, num_classes)
        self.set_score(score)
        # Recorded now, because every weight of a teacher's copy is frozen.
        self._frozen_norm_names = [
            name
            for name, norm in self.named_modules()
            if isinstance(norm, BatchNorm)
            and (frozen_batch_norm or (norm.affine and not norm.weight.requires_grad))
        ]
        self.train(backbone.training)

    @property
    def takes_features(self) -> bool:
        """Whether, in training on a frozen backbone, pooled features replace the images."""
        return isinstance(self.encoder, FeaturesAsInput)

    @property
    def score(self) -> str:
        """The name of the unknown score, ``unknown_score``."""
        return get_score_name(self.unknown_score)

    @property
    def scorer(self) -> Any:
        """The trainable head of a score that has one, or else the score itself."""
        return getattr(self.unknown_score, "head", self.unknown_score)

    @property
    def head_modules(self) -> list[nn.Module]:
        """The modules of the head, in order."""
        return list(self.head) if type(self.head) is nn.Sequential else [self.head]

    def set_head(self, *modules: nn.Module) -> None:
        """Replace the head by a sequence of modules from pooled features to logits.

        Scores read the input of the last module as their features. Outputs after the first
        :math:`K`, such as a logit for "unknown", reach only a score that reads its own head.
        """
        self.head = modules[0] if len(modules) == 1 else nn.Sequential(*modules)

    def set_score(self, score: str | Score) -> None:
        """Replace the score. One given by name is new, unfitted and sized for the current head."""
        if not isinstance(score, Score):
            score = build_score(
                score,
                self._compute_feature_count(),
                self.num_classes,
                num_texture_features=self.encoder.num_texture_features,
            )
        self.unknown_score = score.to(self._get_head_parameter().device)

    def fit_score(
        self,
        score: str | Score,
        pooled: Tensor,
        labels: Tensor,
        class_names: Sequence[str] | None = None,
    ) -> None:
        """Change to ``score``, fitted to the source's pooled features. Then set a threshold."""
        self.set_score(score)
        with torch.no_grad():
            inputs = self.unknown_score.select_inputs(*self.compute_score_inputs(pooled))
        self.unknown_score.fit(inputs, labels, class_names)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name in self._frozen_norm_names:
            self.get_submodule(name).training = False
        return self

    def forward(self, images: Tensor) -> Prediction:
        return self.decide(self.encoder(images).pooled)

    def compute_outputs(self, images: Tensor) -> Tensor:
        """Return all outputs of the head, without computing the score."""
        return self.apply_head(self.encoder(images).pooled)[1]

    def apply_head(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input and the output of the head's last module, without autocast."""
        *hidden_modules, last_module = self.head_modules
        with disable_autocast(pooled):  # 16-bit logits would tie scores near the threshold
            features = pooled.to(self._get_head_parameter().dtype)
            for module in hidden_modules:
                features = module(features)
            return features, last_module(features)

    def compute_score_inputs(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and the logits from which the score selects its input."""
        features, outputs = self.apply_head(pooled)
        if texture_count := self.unknown_score.num_texture_features:
            features = torch.cat((features, pooled[:, -texture_count:].to(features.dtype)), 1)
        reads_all_outputs = self.unknown_score.reads == "head"
        return features, outputs if reads_all_outputs else outputs[:, : self.num_classes]

    def decide(self, pooled: Tensor) -> Prediction:
        """Return the prediction for pooled features :math:`(B, D)`."""
        features, outputs = self.compute_score_inputs(pooled)
        with disable_autocast(pooled):
            scores = self.unknown_score(self.unknown_score.select_inputs(features, outputs))
        logits = outputs[:, : self.num_classes]
        labels = predict_open_set(logits, scores=scores, threshold=self.threshold)
        return Prediction(labels, scores, logits)

    def _get_head_parameter(self) -> Tensor:
        tensors = (*self.head.parameters(), *self.head.buffers())
        return next(tensor for tensor in tensors if tensor.is_floating_point())

    @torch.no_grad()
    def _compute_feature_count(self) -> int:
        if len(self.head_modules) == 1:
            return self.encoder.num_features
        was_training = self.head.training
        self.head.eval()
        pooled = self._get_head_parameter().new_zeros(1, self.encoder.num_features)
        feature_count = self.apply_head(pooled)[0].shape[1]
        self.head.train(was_training)
        return feature_count

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # Release 0.1.0 stored the score's state under "scorer".
        new_name = "unknown_score.head." if self.unknown_score.reads == "head" else "unknown_score."
        for key in [key for key in state_dict if key.startswith(f"{prefix}scorer.")]:
            state_dict[prefix + new_name + key.removeprefix(f"{prefix}scorer.")] = state_dict.pop(
                key
            )
        super()._load_from_state_dict(state_dict, prefix, *args)
