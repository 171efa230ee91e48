"""The fused kernels against the plain path: on a GPU, or on the CPU under TRITON_INTERPRET=1."""

import copy
import os
from functools import partial
from itertools import product

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ossdg_components import (
    DSU,
    GlobalProbStyleAug,
    MixStyle,
    mix_across_domains,
    set_fused_kernels,
    style_aug_disabled,
)
from ossdg_components.style import fused
from tests.support.style import make_features, run_in_layout, run_with_gradient

plan = pytest.importorskip("ossdg_components.style.fused.plan")
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
every_kind = pytest.mark.parametrize("kind", [GlobalProbStyleAug, DSU, MixStyle])


@pytest.fixture(params=["cpu" if IS_INTERPRETED else pytest.param("cuda", marks=needs_cuda)])
def device(request):
    previous = set_fused_kernels(True)
    yield request.param
    set_fused_kernels(previous)
    fused._build_plan.cache_clear()


@pytest.fixture
def _use_small_tiles(monkeypatch):
    """Make small inputs span several tiles, splits and channel blocks."""
    monkeypatch.setattr(plan, "TILE_ELEMENTS", 32)
    monkeypatch.setattr(plan, "MAX_TILE_CHANNELS", 4)
    monkeypatch.setattr(plan, "MAX_TILE_POSITIONS", 8)
    monkeypatch.setattr(plan, "MIN_TILES_PER_SPLIT", 2)
    monkeypatch.setattr(plan, "BATCH_BLOCK_ELEMENTS", 16)


def is_fused(output):
    return "Fused" in output.grad_fn.name()


def run_layer(kind, z, **options):
    """Return the output of a new layer. float64 selects the plain path, with the same noise."""
    channels = z.shape[options.get("layout", "NCHW").index("C")]
    options |= {"alpha": 2.0} if kind is MixStyle else {"strength": 0.7}
    output = kind(channels, p=1.0, **options).to(z)(z)
    assert is_fused(output) == (z.dtype != torch.float64)
    return output


def assert_matches_float64(function, z):
    tolerance = max(torch.finfo(z.dtype).eps, 2e-5)
    results = run_with_gradient(function, z), run_with_gradient(function, z.double())
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == z.dtype
        absolute_tolerance = 2e-5 * expected.abs().max().item()
        assert_close(actual.double(), expected, rtol=tolerance, atol=absolute_tolerance)


# The layout, its prefix tokens, and whether channels are last in memory.
STORAGES = [
    ("NCHW", 0, False),
    ("LNC", 9, True),
    ("NLC", 1, False),
    ("NLC", 2, True),
    ("NCHW", 0, True),
    ("NHWC", 0, True),
    ("NCL", 0, False),
    ("NCDHW", 0, False),
    ("NDHWC", 0, True),
]


@pytest.mark.usefixtures("_use_small_tiles")
@pytest.mark.parametrize(
    ("kind", "storage"),
    # The layers share their addressing, and the interpreter is slow.
    [*product([GlobalProbStyleAug], STORAGES), *product([DSU, MixStyle], STORAGES[:2])],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_every_layout_matches_the_plain_path(device, kind, storage):
    z = make_features(3, 5, 3, 7).float().to(device)
    assert_matches_float64(lambda z: run_in_layout(partial(run_layer, kind), z, *storage), z)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_16_bits_are_rounded_once_and_do_not_overflow(device, kind, dtype, memory_format):
    z = (300 * make_features(3, 8, 4, 6)).to(device, dtype, memory_format=memory_format)
    assert_matches_float64(partial(run_layer, kind), z)


@pytest.mark.parametrize("shape", [(2, 1, 3, 3), (1, 3, 2, 2), (2, 3, 1, 3), (2, 1, 1, 4)])
def test_dimensions_of_size_one(device, shape):
    assert_matches_float64(partial(run_layer, DSU), make_features(*shape).float().to(device))


def test_a_large_mean_and_an_outlier_do_not_cancel_in_the_variance(device):
    z = make_features(3, 2, 32, 32).float().to(device) + 300
    z[:, :, 8, 0] += 1000  # one of the three positions that the pivot reads
    assert_matches_float64(partial(run_layer, GlobalProbStyleAug), z)


@pytest.mark.parametrize("side", [1, 3])
def test_a_constant_channel_gets_only_the_noise_of_its_mean(device, side):
    layer = GlobalProbStyleAug(2, p=1.0, decay=1.0).to(device)
    layer.running_variances[1] = 100.0
    z = torch.full((3, 2, side, side), 1000.3, device=device)
    assert torch.equal(layer(z), z)


@pytest.mark.usefixtures("_use_small_tiles")
def test_buffers_follow_the_plain_path_through_special_batches(device):
    layer = GlobalProbStyleAug(6, p=1.0, decay=0.7).to(device)
    plain_layer, z = copy.deepcopy(layer).double(), make_features(7, 6, 2, 3).float().to(device)
    infinite, undefined = z[:3].clone(), z[:1].clone()
    infinite[1, 5, 0, 0], undefined[0, 2, 1, 1] = torch.inf, torch.nan
    for batch in (z[:3], infinite, z[3:4], z[4:5], z[4:5], undefined, z[5:6], z[:3], z[6:]):
        actual = run_with_gradient(layer, batch)[0]
        expected = run_with_gradient(plain_layer, batch.double())[0]
        assert is_fused(actual)
        assert_close(layer.state_dict(), copy.deepcopy(plain_layer).float().state_dict())
        assert_close(actual.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0).float())


def test_mixing_across_domains(device):
    layer, z = MixStyle(3, p=1.0, alpha=2.0), make_features(4, 3, 2, 2).float().to(device)
    with mix_across_domains(layer, [0, 0, 0, 1]):
        assert_matches_float64(layer, z)


@every_kind
def test_second_derivatives_and_repeated_backward(device, kind):
    def compute_gradient(z):
        loss = run_layer(kind, z, layout="LNC", num_prefix_tokens=1).sin().sum()
        first, second = (torch.autograd.grad(loss, z, retain_graph=True) for _ in range(2))
        assert_close(first, second, atol=0, rtol=0)
        return torch.autograd.grad(loss, z, create_graph=True)[0]

    assert_matches_float64(compute_gradient, make_features(6, 3, 2).float().to(device))


def test_a_gradient_with_other_strides_is_copied(device):
    def sum_channels(z):
        return run_layer(GlobalProbStyleAug, z).sum(1)

    assert_matches_float64(sum_channels, make_features(3, 2, 3, 3).float().to(device))


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 2, 3, 0), None])
def test_unsupported_strides_get_the_plain_path(device, order):
    z = torch.randn(3, 3, 3, 3, device=device, requires_grad=True)
    z = z[..., :2] if order is None else z.permute(torch.tensor(order).argsort().tolist())
    assert not is_fused(DSU(3, p=1.0)(z))


@every_kind
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_replay_is_exact(device, kind, use_reentrant):
    results, values = [], make_features(3, 2, 2, 2).float().to(device)
    for run_block in (lambda block, x: block(x), partial(checkpoint, use_reentrant=use_reentrant)):
        model = torch.nn.Sequential(kind(2, p=1.0), torch.nn.Tanh()).to(device)
        z = values.clone().requires_grad_()
        torch.manual_seed(1)
        outputs = [run_block(model, scale * z) for scale in (1, 2)]
        with style_aug_disabled(model):
            outputs.append(run_block(model, -z))
        torch.cat(outputs).sum().backward()
        results.append((z.grad, model.state_dict()))
    assert_close(*results, atol=0, rtol=0)


@needs_cuda
@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "storage"),
    [
        ((32, 64, 56, 56), ("NCHW", 0, True)),
        ((32, 256, 14, 14), ("NCHW", 0, False)),
        ((128, 768, 14, 14), ("NLC", 1, True)),
        ((2, 24, 500, 300), ("NCDHW", 0, False)),
    ],
    ids=str,
)
def test_cuda_training_sizes_match_and_repeat_exactly(device, kind, dtype, shape, storage):
    def run_stored(z):
        return run_in_layout(partial(run_layer, kind), z, *storage)

    z = make_features(*shape, dtype=torch.float32).to(device, dtype)
    first, second = (run_with_gradient(run_stored, z) for _ in range(2))
    assert_close(first, second, atol=0, rtol=0)
    expected = run_with_gradient(run_stored, z.double())
    for actual, reference in zip(first, expected, strict=True):
        assert (actual - reference).norm() < max(torch.finfo(dtype).eps, 1e-5) * reference.norm()
