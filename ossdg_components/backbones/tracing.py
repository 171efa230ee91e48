"""Running a copy of a model, and recording the module calls and the data flow of that pass."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._modules import copy_module
from .._torch_compat import tree_leaves
from ..style.base import StyleLayer
from .attachment import InsertedLayers
from .dataflow import DataFlow, Node
from .inputs import CONVOLUTIONS, ExampleInput, Inputs, iterate_inputs

_BATCH_SIZE = 2  # unlike 1, it tells the batch dimension from a broadcast one
_MAX_PADDING = 8
_RANDOM_FUNCTION = re.compile(
    "rand|normal(?!iz)|uniform|bernoulli|multinomial|poisson|exponential|gumbel|dropout|_sample_"
)


@dataclass(frozen=True)
class Output:
    """One floating-point tensor that depends on the images, as a module took or returned it."""

    leaf: int
    """Its index in the flattened arguments or return value."""
    shape: tuple[int, ...]
    identity: int
    node: Node
    dtype: torch.dtype
    device: torch.device


@dataclass(eq=False)
class Call:
    """One call of one module."""

    name: str
    module: nn.Module
    inputs: list[Output] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    children: list[Call] = field(default_factory=list)
    """The calls that it made on values that depend on the images."""
    is_weighted: bool = False
    """Whether it is a single convolution, linear layer or the like."""
    start_time: int = 0
    end_time: int = 0

    def walk(self) -> Iterator[Call]:
        """Yield the calls inside this one, then itself, in the order in which they returned."""
        for child in self.children:
            yield from child.walk()
        yield self

    @cached_property
    def weighted_calls(self) -> list[Call]:
        return [call for call in self.walk() if call.is_weighted]

    def contains(self, other: Call) -> bool:
        return self.start_time <= other.start_time and other.end_time <= self.end_time


@dataclass
class Trace:
    """Every module call of one pass. The modules are those of the copy."""

    root: Call
    inputs: Inputs
    flow: DataFlow
    calls: dict[nn.Module, list[Call]]

    @cached_property
    def image_shape(self) -> tuple[int, ...]:
        """``(B, C, *positions)`` of the images, after any batching, resizing or permutation."""
        shape = tuple(self.inputs.list_images()[0].shape)
        for call in self.root.weighted_calls[:1]:
            seen = call.inputs[0].shape if call.inputs else shape
            if isinstance(call.module, nn.Linear) and seen == shape and len(shape) == 3:
                return shape[0], shape[2], shape[1]
            if isinstance(call.module, CONVOLUTIONS) and _is_reformatted(shape, seen):
                return seen
        return shape


def _is_reformatted(given: tuple[int, ...], seen: tuple[int, ...]) -> bool:
    if len(given) != len(seen):
        return given[0] == seen[0] or len(given) != 4  # not an image cut into patches
    if given[:2] != seen[:2]:
        return sorted(given) == sorted(seen)
    return any(abs(a - b) > _MAX_PADDING for a, b in zip(given, seen, strict=True))


class _PreserveRandomState(TorchFunctionMode):
    """Restores the generator after each random function.

    Restoring it after the whole pass would rewind the draws that other threads made meanwhile.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.cuda_devices = [device] if device.type == "cuda" else []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (kwargs.get("training", True) and _RANDOM_FUNCTION.search(_get_name(func))):
            return func(*args, **kwargs)
        with torch.random.fork_rng(self.cuda_devices):
            return func(*args, **kwargs)


def _get_name(function: Any) -> str:
    return getattr(function, "__name__", "")


def run_on_copy[T](
    model: nn.Module,
    example_input: ExampleInput | None,
    run: Callable[[nn.Module, Inputs], T],
    *,
    batch_size: int = _BATCH_SIZE,
) -> T:
    """Call ``run(model_copy, inputs)`` in eval mode, keeping the model and the random state."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    failures: list[tuple[tuple[int, ...], Exception]] = []
    model_copy = copy_module(model, share_parameters=True).eval()
    for inputs in iterate_inputs(model, example_input, batch_size):
        image = inputs.list_images()[0]
        try:
            with torch.no_grad(), _PreserveRandomState(image.device):
                return run(model_copy, inputs)
        except Exception as error:  # models reject an input with any exception type
            failures = failures or [(tuple(image.shape), error)]
    shape, cause = failures[0]
    advice = "Pass example_input, a batch" if example_input is None else "example_input must be one"
    raise ValueError(
        f"{type(model).__name__} failed on images of shape {shape}: {cause!r}. {advice} that the "
        "model accepts."
    ) from cause


def trace_model(model: nn.Module, example_input: ExampleInput | None) -> Trace:
    return run_on_copy(model, example_input, lambda copy, inputs: _Tracer(copy, inputs).run())


def trace_wider_input(trace: Trace) -> Iterable[Call]:
    """Return the calls for images of twice the width, up to any failure on that size."""
    inputs = trace.inputs.widen()
    tracer = _Tracer(trace.root.module, inputs)
    with suppress(Exception), torch.no_grad(), _PreserveRandomState(inputs.list_images()[0].device):
        tracer.run()
    return tracer.trace.root.walk()


class _Tracer:
    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self.clock = count(1)
        self.flow = DataFlow(inputs.list_images(), self.clock)
        self.stack = [Call("", model)]
        self.trace = Trace(self.stack[0], inputs, self.flow, defaultdict(list))

    def run(self) -> Trace:
        root, inputs, handles = self.trace.root, self.trace.inputs, []
        for name, module in root.module.named_modules():
            if name and not isinstance(module, StyleLayer | InsertedLayers):
                enter = partial(self._enter, name)
                handles.append(module.register_forward_pre_hook(enter, with_kwargs=True))
                handles.append(module.register_forward_hook(self._exit))
        try:
            with self.flow:
                self.flow.record_reads(root.module(*inputs.args, **inputs.kwargs))
        finally:
            for handle in handles:
                handle.remove()
        root.end_time = next(self.clock)
        return self.trace

    def _describe(self, tree: Any) -> list[Output]:
        return [
            Output(
                leaf,
                tuple(value.shape),
                self.flow.get_identity(value),
                node,
                value.dtype,
                value.device,
            )
            for leaf, value in enumerate(tree_leaves(tree))
            if isinstance(value, Tensor)
            and value.is_floating_point()
            and (node := self.flow.get_node(value)).depends_on_images
        ]

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        call = Call(name, module, self._describe((args, kwargs)), start_time=next(self.clock))
        self.stack[-1].children.append(call)
        self.stack.append(call)
        self.trace.calls[module].append(call)

    def _exit(self, module: nn.Module, args: Any, output: Any) -> None:
        call = self.stack.pop()
        call.outputs, call.end_time = self._describe(output), next(self.clock)
        if not (call.inputs or call.outputs or call.children):
            self.stack[-1].children.pop()
        elif not call.children and any(each.dim() > 1 for each in module.parameters()):
            call.is_weighted = True
            for each in call.outputs:
                each.node.first_layers = each.node.first_layers or frozenset([call.name])
