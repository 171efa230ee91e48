"""Measuring what a model's style layers do in training."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._checks import promote_to_float32
from .._torch_compat import is_functorch_active, is_in_backward
from ..style.base import StyleLayer
from .controls import style_aug_layers
from .train_hooks import restore_attribute


class StyleAugMonitor:
    r"""Measures how often each style layer is applied, and how much it changes the features.

    For a batch :math:`z` and the layer's output :math:`z^*`, the relative change is

    .. math:: \lVert z^* - z \rVert_2 \,/\, \lVert z \rVert_2

    The monitor measures from its construction until :meth:`close`, or the end of a ``with`` block.
    It ignores calls in eval mode, inside :func:`style_aug_disabled`, under :mod:`torch.func` and in
    the recomputation of gradient checkpointing. It changes no output, gradient or random state, and
    only :meth:`get_scalars` synchronizes the device. Layers without a monitor do no extra work.

    Args:
        model: any module that contains style layers.

    Example:
        >>> model = insert_style_aug(SmallConvNet(), p=1.0)
        >>> with StyleAugMonitor(model) as monitor:
        ...     _ = model(torch.randn(4, 3, 32, 32))
        >>> scalars = monitor.get_scalars()
        >>> scalars["stages.0/applied_fraction"], scalars["stages.0/shape_C"]
        (1.0, 24.0)
    """

    def __init__(self, model: nn.Module) -> None:
        layers = style_aug_layers(model)
        if not layers:
            raise ValueError(f"model must hold style layers, and {type(model).__name__} has none")
        self._forwards = {site: _MeasuredForward(layer) for site, layer in layers.items()}

    def get_scalars(self, *, reset: bool = True) -> dict[str, float]:
        """Return the measurements by ``"site/quantity"``, for any logger.

        Each site has ``call_count`` and ``applied_count``. Once it was called, it has
        ``applied_fraction``, and the last input's size in each dimension of its layout, such as
        ``shape_N`` and ``shape_C``. Once it was applied, it has ``relative_change``: the mean over
        those calls, except any with non-finite features.

        Args:
            reset: start the counts again, so that each result covers one logging interval.
        """
        scalars = {
            f"{site}/{name}" if site else name: float(value)
            for site, forward in self._forwards.items()
            for name, value in forward.summarize().items()
        }
        if reset:
            for forward in self._forwards.values():
                forward.reset()
        return scalars

    def close(self) -> None:
        """Stop measuring. The measurements so far can still be read."""
        for forward in self._forwards.values():
            forward.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _MeasuredForward:
    """Replaces a layer's ``forward``. A hook could be skipped under ``torch.compile``."""

    def __init__(self, layer: StyleLayer) -> None:
        self.layer = layer
        self.previous = vars(layer).get("forward")
        self.is_open = True
        self.shape: tuple[int, ...] = ()
        self.reset()
        vars(layer)["forward"] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self.layer).forward, self.layer)  # a copy is not monitored

    def reset(self) -> None:
        self.totals: Tensor | None = None  # calls, applied calls, finite changes, their sum

    def close(self) -> None:
        self.is_open = False
        while isinstance(outer := vars(self.layer).get("forward"), _MeasuredForward):
            if outer.is_open:
                break
            restore_attribute(self.layer, "forward", outer.previous)

    def __call__(self, features: Tensor) -> Tensor:
        layer = self.layer
        output: Tensor = (
            self.previous(features) if self.previous else type(layer).forward(layer, features)
        )
        is_counted = self.is_open and layer.training and layer.enabled
        if is_counted and not torch.compiler.is_compiling():
            is_counted = not (is_in_backward() or is_functorch_active())
        if is_counted and isinstance(features, Tensor):
            self._record(features, output)
        return output

    def _record(self, features: Tensor, output: Tensor) -> None:
        self.shape = tuple(features.shape)
        zero = features.new_zeros((), dtype=torch.float32)
        is_applied, is_measured, change = zero, zero, zero
        if output is not features:
            before = promote_to_float32(features.detach())
            distance = torch.linalg.vector_norm(output.detach() - before)
            ratio = (distance / torch.linalg.vector_norm(before)).float()
            # A compiled layer returns a new tensor even when it is not applied.
            is_applied = (distance != 0).float() if torch.compiler.is_compiling() else zero + 1
            is_measured = is_applied * ratio.isfinite()
            change = ratio.nan_to_num(0.0, 0.0)
        values = torch.stack((zero + 1, is_applied, is_measured, change))
        self.totals = values if self.totals is None else self.totals.to(values.device) + values

    def summarize(self) -> dict[str, float]:
        totals = [0.0] * 4 if self.totals is None else self.totals.tolist()
        call_count, applied_count, measured_count, change_sum = totals
        summary = {"call_count": call_count, "applied_count": applied_count}
        if call_count:
            summary["applied_fraction"] = applied_count / call_count
            sizes = zip(self.layer.layout, self.shape, strict=True)
            summary |= {f"shape_{letter}": size for letter, size in sizes}
        if measured_count:
            summary["relative_change"] = change_sum / measured_count
        return summary
