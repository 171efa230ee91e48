"""A layer's state under gradient checkpointing and torch's checkpoint APIs."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ossdg_components import (
    GlobalProbStyleAug,
    MixStyle,
    StyleLayer,
    mix_across_domains,
    style_aug_disabled,
)
from tests.support.style import make_features

both_checkpoint_kinds = pytest.mark.parametrize("use_reentrant", [False, True])


class RunningScale(StyleLayer):
    """A user's layer with a buffer, a counter and a stateful child."""

    def __init__(self, num_channels, **options):
        super().__init__(num_channels, **options)
        self.register_buffer("scale", torch.ones(()))
        self.norm = nn.BatchNorm2d(num_channels, affine=False)
        self.call_count = 0

    def augment(self, features):
        self.call_count += 1
        self.scale.add_(features.detach().mean())
        return self.norm(features) * (self.scale * self.call_count * self.norm.running_var.sum())


class HistoryScale(StyleLayer):
    """A user's layer with state in a list."""

    def __init__(self, num_channels, **options):
        super().__init__(num_channels, **options)
        self.history = []

    def get_replay_state(self):
        return super().get_replay_state() | {"history": self.history}

    def augment(self, features):
        self.history.append(features.detach().mean())
        return features * sum(self.history)


def run_views(layer, z, run_block):
    z = z.clone().requires_grad_()
    torch.manual_seed(1)
    for _ in range(2):
        outputs = [run_block(lambda x: layer(x).sin(), scale * z) for scale in (1, 2, 3)]
        with style_aug_disabled(layer):
            outputs.append(run_block(lambda x: layer(x).sin(), -z))
        torch.cat(outputs).sum().backward()
    return z.grad, layer.get_replay_state()


@both_checkpoint_kinds
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("kind", [GlobalProbStyleAug, RunningScale, HistoryScale])
def test_stateful_layers_are_exact_under_checkpointing(kind, batch_size, use_reentrant):
    layer, z = kind(3, p=0.8).double(), make_features(batch_size, 3, 2, 2)
    expected = run_views(copy.deepcopy(layer), z, lambda block, x: block(x))
    buffers = list(layer.buffers())
    actual = run_views(layer, z, partial(checkpoint, use_reentrant=use_reentrant))
    assert_close(actual, expected, atol=0, rtol=0)
    assert list(map(id, layer.buffers())) == list(map(id, buffers))


@both_checkpoint_kinds
def test_recomputation_uses_the_first_calls_options_and_domain_labels(use_reentrant):
    gradients, z = [], make_features(6, 3, 2, 2).requires_grad_()
    for run_block in (lambda block, x: block(x), partial(checkpoint, use_reentrant=use_reentrant)):
        model = nn.Sequential(GlobalProbStyleAug(3, p=1.0), MixStyle(3, p=1.0), nn.Tanh())
        torch.manual_seed(1)
        with mix_across_domains(model, [0, 0, 0, 1, 1, 2]):
            output = run_block(model, z)
        model[0].strength, model[0].decay, model[1].p = 2.0, 0.1, 0.0
        z.grad = None
        output.sum().backward()
        gradients.append(z.grad)
        assert model[0].strength == 2
    assert_close(*gradients, atol=0, rtol=0)


def test_reseeding_between_checkpointed_calls_raises():
    layer, z, outputs = GlobalProbStyleAug(3, p=1.0), torch.randn(4, 3, 2, 2), []
    for _ in range(2):
        torch.manual_seed(1)
        outputs.append(checkpoint(layer, z.requires_grad_(), use_reentrant=False))
    with pytest.raises(RuntimeError, match="Do not reseed"):
        sum(outputs).sum().backward()


def make_trained_model():
    model = nn.Sequential(GlobalProbStyleAug(3, p=1.0))
    for z in torch.randn(2, 1, 3, 2, 2):
        model(z)
    return model


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint_restores_a_model_built_on_the_meta_device(tmp_path):
    model = make_trained_model()
    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path)
    with torch.device("meta"):
        resumed = nn.Sequential(GlobalProbStyleAug(3))
    state = get_model_state_dict(resumed.to_empty(device="cpu"))
    dcp.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(resumed, state)
    assert_close(resumed.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_reset_parameters_clears_all_state():
    (layer,) = make_trained_model()
    layer.reset_parameters()
    assert_close(layer.state_dict(), GlobalProbStyleAug(3).state_dict())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_state_dict_without_previous_statistics_loads_strictly(device):
    (layer,) = make_trained_model().to(device)
    layer.load_state_dict({"running_variances": torch.ones(2, 3)}, assign=device == "meta")
    assert layer.running_variances.all()
    assert not layer.previous_statistics.any()
