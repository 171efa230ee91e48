import pytest
import timm
import torch

from ossdg_components.methods import ERM, OpenSetClassifier
from ossdg_components.training import Settings
from ossdg_components.training.engine.optimizers import build_main_optimizer, compute_lr_factor


@pytest.fixture
def method():
    return ERM(OpenSetClassifier(timm.create_model("test_vit", num_classes=0), 2))


def test_layer_decay_lowers_the_rate_of_earlier_blocks(method):
    settings = Settings(optimizer="adamw", lr=1.0, backbone_lr_scale=0.1, layer_decay=0.5)
    optimizer = build_main_optimizer(method, settings, set())
    rates = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    blocks = method.classifier.encoder.model.blocks
    assert isinstance(optimizer, torch.optim.AdamW)
    assert rates[blocks[0].attn.qkv.weight] == rates[blocks[1].attn.qkv.weight] / 2 < 0.1
    assert rates[method.classifier.head.weight] == 1
    assert len(rates) == len(list(method.parameters()))


def test_sgd_momentum_is_zero_after_a_skipped_first_step(method):
    optimizer = build_main_optimizer(method, Settings(), set())
    for parameter in method.parameters():
        parameter.grad = torch.full_like(parameter, torch.inf)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    assert not any(optimizer.state[p]["momentum_buffer"].any() for p in method.parameters())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 0.5]),
        ({"lr_drops": (0.4, 0.8)}, [1, 0.1]),
        ({"lr_decay": 10.0}, [1, 6**-0.75]),
        ({"warmup": 0.1}, [0.1, 0.5]),
    ],
)
def test_schedule_factor_at_the_start_and_halfway(settings, expected):
    factors = [compute_lr_factor(step, 100, Settings(**settings)) for step in (0, 50)]
    assert factors == pytest.approx(expected)
