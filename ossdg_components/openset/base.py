"""The interface of every unknown score."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

from torch import Tensor

from .._modules import FullPrecisionBuffers


class Score(FullPrecisionBuffers):
    """The base class of unknown scores. A higher score means that an image is more likely unknown.

    A subclass defines ``forward``, and also :meth:`fit` if it learns from the training images. It
    must store what it learns in buffers. Their shapes may change, because loading a state dict
    resizes them.

    Shape:
        - Input: the result of :meth:`select_inputs`, by default pooled features :math:`(B, D)`.
        - Output: :math:`(B)`.

    Example:
        >>> class MeanDistance(Score):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.register_buffer("mean", torch.empty(0))
        ...
        ...     def fit(self, features, labels, class_names=None):
        ...         self.mean = features.mean(0)
        ...         return self
        ...
        ...     def forward(self, features):
        ...         self.check_fitted(self.mean)
        ...         return (features - self.mean).norm(dim=1)
        >>> MeanDistance().fit(torch.zeros(2, 2), torch.arange(2))(torch.tensor([[3.0, 4.0]]))
        tensor([5.])
    """

    reads: Literal["features", "logits", "head"] = "features"
    """Whether the input is pooled features, class logits, or the input of its trained ``head``."""
    bounds: tuple[float, float] = (-math.inf, math.inf)
    """The lowest and the highest possible score."""
    min_classes: int = 1
    """The smallest number of classes that :meth:`fit` accepts."""
    num_texture_features: int = 0
    """How many of :class:`TimmEncoder`'s texture features follow the features that it reads."""

    def select_inputs(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return the input of :meth:`fit` and of the call, from features and class logits."""
        return logits if self.reads == "logits" else features

    def fit(
        self, inputs: Tensor, labels: Tensor, class_names: Sequence[str] | None = None, /
    ) -> Self:
        """Learn from source images, replacing any earlier fit. The default learns nothing.

        Args:
            inputs: from :meth:`select_inputs`, one row for each image.
            labels: :math:`(N)` class indices. Calibration leaves some classes out.
            class_names: the name of every class index, including those left out.
        """
        return self

    def get_arguments(self) -> dict[str, Any]:
        """Return JSON values that construct a score into which this one's state dict loads."""
        return {}

    def check_fitted(self, buffer: Tensor) -> None:
        """Raise ``ValueError`` if ``buffer``, which :meth:`fit` fills, is still empty."""
        if not buffer.numel():
            raise ValueError(f"{type(self).__name__} must first be fitted to source features")

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name, buffer in self.named_buffers(recurse=False, remove_duplicate=False):
            saved = state_dict.get(prefix + name)
            if isinstance(saved, Tensor) and saved.shape != buffer.shape:
                self._buffers[name] = buffer.new_empty(saved.shape)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.get_arguments().items())
