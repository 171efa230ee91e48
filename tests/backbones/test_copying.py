"""copy_module returns an independent copy, or raises."""

from functools import partial
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn

from ossdg_components._modules import copy_module


class ForwardWrapper:
    def __init__(self, forward):
        self.forward = forward

    def __call__(self, inputs):
        return self.forward(inputs)


WRAPPERS = {
    "compile": partial(torch.compile, backend="eager"),
    "autocast": torch.autocast("cpu", enabled=False),
    "closure": lambda forward: lambda inputs: forward(inputs),
    "default": lambda forward: lambda inputs, forward=forward: forward(inputs),
    "partial": lambda forward: partial(torch.no_grad()(forward)),
    "object": lambda forward: ForwardWrapper(torch.no_grad()(forward)),
    "method": lambda forward: MethodType(lambda _, inputs: forward(inputs), forward.__self__),
}


@pytest.mark.parametrize("wrapper_name", WRAPPERS)
def test_wrapped_forward_runs_the_copy(wrapper_name):
    model, inputs = nn.Sequential(nn.Linear(2, 2)), torch.randn(3, 2)
    for module in (model[0], model):
        module.forward = WRAPPERS[wrapper_name](module.forward)
    expected = model(inputs)
    model_copy = copy_module(model)
    model[0].bias.data += 100
    torch.testing.assert_close(model_copy(inputs), expected)
    torch.testing.assert_close(model(inputs), expected + 100)


def test_forward_that_cannot_be_rebound_raises():
    model = nn.Linear(2, 2)
    holder = SimpleNamespace(forward=model.forward)
    for forward in (
        lambda inputs: holder.forward(inputs),
        eval("lambda inputs: original(inputs)", {"original": model.forward}),
    ):
        model.forward = forward
        with pytest.raises(ValueError, match=r"model\.forward was replaced"):
            copy_module(model)


def test_stored_activations_are_detached_and_hooks_write_to_the_copy():
    model = nn.Linear(2, 2)
    model.activations = {"outputs": []}
    model.register_forward_hook(lambda _, __, output: model.activations["outputs"].append(output))
    output = model(torch.randn(3, 2))
    model_copy = copy_module(model)
    (stored,) = model_copy.activations["outputs"]
    assert torch.equal(stored, output)
    assert not stored.requires_grad
    model_copy(torch.randn(3, 2))
    assert [len(each.activations["outputs"]) for each in (model, model_copy)] == [1, 2]
