"""Adversarial image ascent, and L2D's style generator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from ossdg_components import StyleGenerator, generate_adversarial_images

STATISTICS = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.25, 0.3)}


def test_ascent_matches_the_closed_form_gradient_of_a_linear_model():
    encoder = nn.Linear(5, 3).double()
    direction, images = torch.randn(3).double(), torch.randn(4, 5).double()
    options = {"step_size": 0.3, "step_count": 4, "distance_weight": 2.0, "pixel_range": (-1, 1)}
    with torch.no_grad():
        actual = generate_adversarial_images(encoder, lambda f: f @ direction, images, **options)
    weight = encoder.weight.detach()
    for image, result in zip(images, actual, strict=True):
        expected = image
        for _ in range(4):
            penalty_gradient = 2 * weight @ (expected - image) / 3
            expected = expected + 0.3 * weight.T @ (direction - 2.0 * penalty_gradient)
        assert_close(result, expected.clamp(-1, 1))
    assert encoder.weight.grad is None


def test_ascent_accumulates_steps_below_the_resolution_of_16_bits():
    images = torch.ones(1, 2, dtype=torch.bfloat16)
    options = {"step_size": 2**-10, "step_count": 16, "distance_weight": 0}
    result = generate_adversarial_images(nn.Identity(), lambda f: f.sum(1), images, **options)
    assert_close(result, images + 2**-6, atol=0, rtol=0)


def test_ascent_rejects_an_objective_that_is_a_batch_mean():
    with pytest.raises(ValueError, match=r"objective's output must have shape \(2\)"):
        generate_adversarial_images(nn.Identity(), torch.mean, torch.ones(2, 3))


def test_generator_with_fixed_convolutions_matches_the_reference():
    generator, images = (
        StyleGenerator(20, **STATISTICS).double(),
        torch.randn(2, 3, 20, 20).double(),
    )
    total = F.conv2d(images, generator.colour.weight, generator.colour.bias).tanh()
    for branch in generator.branches:
        maps = F.conv2d(images, branch.down.weight, branch.down.bias)
        variance, mean = torch.var_mean(maps, (2, 3), correction=0, keepdim=True)
        styled = (maps - mean) / (variance + 1e-5).sqrt() * branch.scale + branch.shift
        total = total + F.conv_transpose2d(styled, branch.up.weight, branch.up.bias).tanh()
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in STATISTICS.values())
    expected = 0.6 * ((total / 5).sigmoid() - mean) / std + 0.4 * images
    assert_close(generator(images, resample=False), expected)


def test_generator_resamples_and_trains_only_its_maps_at_any_size():
    generator, images = StyleGenerator(20, **STATISTICS), torch.randn(2, 3, 18, 25)
    output = generator(images.contiguous(memory_format=torch.channels_last))
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert (output - generator(images)).abs().mean() > 0.05
    output.square().sum().backward()
    trained = {name.split(".")[-1] for name, p in generator.named_parameters() if p.grad.any()}
    assert trained == {"scale", "shift"}
    with pytest.raises(ValueError, match="height and width of images must be at least 18, got 17"):
        generator(images[:, :, :17])


def test_generator_is_not_saturated_by_weights_that_sum_to_zero(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda _: torch.tensor([0.1, -0.1, 0.2, -0.2, 0.0]))
    generator, images = StyleGenerator(20, mean=[0] * 3, std=[1] * 3), torch.randn(2, 3, 20, 20)
    pixels = (generator(images) - 0.4 * images) / 0.6
    assert 0.001 < pixels.min() < pixels.max() < 0.999


def test_ascent_runs_a_module_in_eval_mode_and_restores_each_mode():
    encoder = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Identity().eval())
    images = torch.randn(4, 3)
    actual = generate_adversarial_images(encoder, lambda f: f.sum(1), images)
    assert [module.training for module in encoder.modules()] == [True, True, True, False]
    assert encoder[0].num_batches_tracked == 0
    assert_close(actual, generate_adversarial_images(encoder.eval(), lambda f: f.sum(1), images))
