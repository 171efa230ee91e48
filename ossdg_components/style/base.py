"""What every style layer shares: its options, the decision to apply it, and exact replay."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.fx import Proxy

from .._checks import check_count, check_fraction, check_positive
from .._modules import FullPrecisionBuffers
from .._torch_compat import (
    get_buffer_table,
    is_batched,
    is_functorch_active,
    is_in_backward,
    may_be_recomputed,
)
from .core import restyle_unchecked
from .formulas import Perturbation
from .layout import Layout, LayoutName
from .replay import CallLog, copy_state, reject_recomputation, sample_uniform_on_device

OptionChecks = dict[str, Callable[[str, float], None]]


def _is_capturing(features: Tensor) -> bool:
    return features.is_cuda and torch.cuda.is_current_stream_capturing()


class StyleLayer(FullPrecisionBuffers, ABC):
    """The base class of the style layers, which perturb the statistics of features in training.

    The style of a sample is the mean and the standard deviation of each of its channels. Changing
    it at random imitates other domains. Subclass this class to give :func:`insert_style_aug` a
    layer of your own.

    In training, :meth:`augment` runs on the whole batch with probability ``p``. In eval mode, and
    inside :func:`style_aug_disabled`, the layer returns its input. A subclass has exact gradients
    under gradient checkpointing if it samples from torch's generator, and :meth:`get_replay_state`
    covers its state.

    Args:
        num_channels: the number of channels, :math:`C`.
        p: the probability that a call applies the layer. It can be assigned later.
        eps: a small value that is added to variances.
        layout: the order of the input's dimensions, in any memory format: ``"NCHW"`` or
            ``"NHWC"`` for images, ``"NLC"`` or ``"LNC"`` for tokens, ``"NCL"`` for signals,
            ``"NCDHW"`` or ``"NDHWC"`` for video and volumes.
        num_prefix_tokens: the number of leading class or register tokens, which are neither read
            nor changed.

    Shape:
        - Input: the dimensions in ``layout``, where N is the batch and C the channels. By default
          that is :math:`(B, C, H, W)`.
        - Output: the same, in the input's dtype and memory format.

    Example:
        >>> class RemoveMean(StyleLayer):
        ...     def augment(self, features):
        ...         return self.restyle(features, lambda mean, std: (-mean, 0 * std))
        >>> RemoveMean(1, p=1.0)(torch.tensor([[[[1.0, 3.0]]]]))
        tensor([[[[-1.,  1.]]]])
    """

    _OPTION_CHECKS: ClassVar[OptionChecks] = {"p": check_fraction, "eps": check_positive}

    def __init__(
        self,
        num_channels: int,
        *,
        p: float = 0.5,
        eps: float = 1e-6,
        layout: LayoutName = "NCHW",
        num_prefix_tokens: int = 0,
    ) -> None:
        super().__init__()
        check_count("num_channels", num_channels)
        self.num_channels = num_channels
        self.p = p
        self.eps = eps
        self.enabled = True
        self._layout = Layout(layout, num_prefix_tokens)
        self._call_log = CallLog()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OPTION_CHECKS:
            if not hasattr(value, "__float__"):
                raise TypeError(f"{name} must be a number, got {value!r}")
            value = float(value)
            self._OPTION_CHECKS[name](name, value)
            if math.isinf(value):
                raise ValueError(f"{name} must be finite, got {value}")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # A context restores `enabled` on this layer only, so a copy must not inherit it.
        return {**super().__getstate__(), "enabled": True}

    @property
    def layout(self) -> LayoutName:
        """The order of the input's dimensions."""
        return self._layout.name

    @property
    def num_prefix_tokens(self) -> int:
        """The number of leading tokens that are neither read nor changed."""
        return self._layout.num_prefix_tokens

    @abstractmethod
    def augment(self, features: Tensor) -> Tensor:
        """Return the features with a new style. A subclass must implement this method."""

    def restyle(
        self, features: Tensor, perturb: Perturbation, *, detach_statistics: bool = False
    ) -> Tensor:
        """Call :func:`~ossdg_components.restyle` with this layer's layout and ``eps``."""
        return restyle_unchecked(features, perturb, self._layout, self.eps, detach_statistics)

    def get_replay_state(self) -> dict[str, Any]:
        """Return, by attribute name and without copying, the state that :meth:`augment` reads.

        A checkpoint's recomputation runs on a copy of the first call's state, and its updates are
        discarded. The default covers all buffers, and the attributes that are tensors, numbers or
        None. Extend it for other state, such as a list.
        """
        attributes = {
            name: value
            for name, value in (vars(self) | get_buffer_table(self)).items()
            if value is None or isinstance(value, Tensor | Number)
        }
        return attributes | dict(self.named_buffers())

    def set_replay_state(self, state: dict[str, Any]) -> None:
        """Assign the values of a :meth:`get_replay_state` result to their attributes."""
        for path, value in state.items():
            owner_path, _, name = path.rpartition(".")
            owner = self.get_submodule(owner_path)
            if getattr(owner, name) is not value:
                setattr(owner, name, value)

    def forward(self, features: Tensor) -> Tensor:
        if isinstance(features, Proxy):
            return self._record_fx_node(features)
        if not self.training:
            return features
        self._layout.check(features, self.num_channels)
        if features.shape[self._layout.batch_dim] == 0:
            return features
        if torch.compiler.is_compiling():
            # Dynamo runs a checkpointed region eagerly if it sets an attribute. Compiled
            # recomputation would read state that later calls have updated.
            vars(self)["_was_compiled"] = True
            return self._forward_on_device(features)
        if _is_capturing(features):
            return self._forward_on_device(features)
        if is_functorch_active():
            return self._forward_transformed(features)
        return self._forward_eager(features)

    def _forward_eager(self, features: Tensor) -> Tensor:
        # Sample even when enabled is False: the value is this call's key in the CallLog.
        sample = torch.rand((), dtype=torch.float64, device="cpu").item()
        if is_in_backward():
            state = self._call_log.get_recorded_state(sample)
            if state is None:
                return features
            with self._substitute_state(state):
                return self.augment(features)
        is_applied = self.enabled and sample < self.p
        if may_be_recomputed():
            state = copy_state(self.get_replay_state()) if is_applied else None
            self._call_log.record_call(sample, state)
        return self.augment(features) if is_applied else features

    def _forward_on_device(self, features: Tensor) -> Tensor:
        """Decide with a tensor, so that each run of a compiled or captured graph decides again."""
        if not self.enabled:
            return features
        return self._augment_where(sample_uniform_on_device(features.device) < self.p, features)

    def _forward_transformed(self, features: Tensor) -> Tensor:
        """Draw as eager mode does, and discard updates: a transformed function must be pure."""
        reject_recomputation()
        if not self.enabled:
            return features
        is_applied = torch.rand((), dtype=torch.float64, device="cpu") < self.p
        with self._substitute_state(self.get_replay_state()):
            if is_batched(is_applied):
                return self._augment_where(is_applied.to(features.device), features)
            return self.augment(features) if is_applied else features

    def _augment_where(self, is_applied: Tensor, features: Tensor) -> Tensor:
        """Always run ``augment``; keep its output and buffer updates only if ``is_applied``."""
        buffers = () if is_functorch_active() else self.named_buffers()
        previous_values = {name: buffer.clone() for name, buffer in buffers}
        augmented = self.augment(features)
        for name, previous in previous_values.items():
            buffer = self.get_buffer(name)
            buffer.copy_(torch.where(is_applied, buffer, previous))
        return torch.where(is_applied, augmented, features)

    @contextmanager
    def _substitute_state(self, state: dict[str, Any]) -> Iterator[None]:
        current_state = self.get_replay_state()
        self.set_replay_state(copy_state(state))
        try:
            yield
        finally:
            self.set_replay_state(current_state)

    def _record_fx_node(self, features: Any) -> Any:
        """Record one node that calls the layer, so that its mode and options stay live."""
        tracer = features.tracer
        if tracer.root is self:  # a graph cannot name its own root
            return tracer.create_proxy("call_function", self.forward, (features,), {})
        return tracer.create_proxy("call_module", tracer.path_of_module(self), (features,), {})

    def extra_repr(self) -> str:
        prefix = f", num_prefix_tokens={self.num_prefix_tokens}" if self.num_prefix_tokens else ""
        return f"{self.num_channels}, p={self.p}, layout={self.layout!r}{prefix}"
