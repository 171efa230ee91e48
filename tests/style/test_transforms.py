"""Style layers under torch.func, FX, the compiler and CUDA graphs."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jvp, stack_module_state, vmap
from torch.fx import symbolic_trace
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.models.feature_extraction import create_feature_extractor

from ossdg_components import (
    GlobalProbStyleAug,
    MixStyle,
    mix_across_domains,
    restyle,
    set_fused_kernels,
    style_aug_disabled,
)
from ossdg_components.style import base
from tests.support.style import REFERENCES, make_features, run_with_gradient

every_layer = pytest.mark.parametrize("kind", REFERENCES)


def compute_loss(layer, z):
    return layer(z).sin().sum()


@every_layer
@pytest.mark.parametrize("options", [{"layout": "NCL"}, {"layout": "LNC", "num_prefix_tokens": 1}])
def test_func_grad_equals_eager_autograd_and_leaves_buffers_unchanged(kind, options):
    model = nn.Sequential(kind(3, **options), kind(3, **options)).double()
    z, state = make_features(4, 3, 3).requires_grad_(), copy.deepcopy(model.state_dict())
    for seed in range(4):
        torch.manual_seed(seed)
        (expected,) = torch.autograd.grad(compute_loss(copy.deepcopy(model), z), z)
        torch.manual_seed(seed)
        assert_close(grad(partial(compute_loss, model))(z), expected)
    assert_close(model.state_dict(), state)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # inside torch
def test_jvp_is_the_transpose_of_the_gradient():
    layer, (z, tangent) = GlobalProbStyleAug(3, p=1.0).double(), make_features(8, 3, 2, 2).chunk(2)
    torch.manual_seed(1)
    _, derivative = jvp(partial(compute_loss, layer), (z,), (tangent,))
    torch.manual_seed(1)
    assert_close(derivative, (grad(partial(compute_loss, layer))(z) * tangent).sum())


@every_layer
def test_vmap_with_the_same_randomness_equals_a_seeded_loop(kind):
    layer, batches = kind(3, p=1.0).double(), make_features(8, 3, 2, 2).unflatten(0, (2, 4))
    expected = [run_with_gradient(copy.deepcopy(layer), z)[0] for z in batches]
    torch.manual_seed(1)
    assert_close(vmap(layer, randomness="same")(batches), torch.stack(expected))


@every_layer
def test_vmap_with_different_randomness_decides_for_each_batch(kind):
    layer, z = kind(3, p=0.5), torch.randn(16, 3, 2, 2)
    outputs = vmap(layer, randomness="different")(z.expand(60, *z.shape))
    assert 15 < sum(torch.equal(output, z) for output in outputs) < 45


def test_vmap_needs_a_randomness_mode_only_if_the_layer_is_enabled():
    layer, batches = GlobalProbStyleAug(3), torch.randn(2, 4, 3, 2, 2)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(layer)(batches)
    with style_aug_disabled(layer):
        assert torch.equal(vmap(layer)(batches), batches)


def test_per_sample_gradients_use_the_running_variances():
    layer, z = GlobalProbStyleAug(3, p=1.0), torch.randn(4, 3, 2, 2)
    layer(z)
    compute_gradient = grad(lambda sample: compute_loss(layer, sample[None]))
    gradients = vmap(compute_gradient, randomness="different")(z)
    assert gradients.isfinite().all()
    assert not torch.allclose(gradients, z.cos(), atol=1e-2)


def test_functional_call_updates_the_given_buffers_but_not_under_vmap():
    layer, z = GlobalProbStyleAug(3, p=1.0), torch.randn(4, 3, 2, 2)
    buffers = {"running_variances": torch.zeros(2, 3)}
    functional_call(layer, buffers, z)
    assert buffers["running_variances"].all()
    assert not layer.running_variances.any()
    _, buffers = stack_module_state([layer, layer])
    outputs = vmap(lambda state: functional_call(layer, state, z), randomness="different")(buffers)
    assert not torch.allclose(*outputs)
    assert not buffers["running_variances"].any()


def test_checkpointing_around_a_transform_raises():
    layer, batches = GlobalProbStyleAug(3, p=1.0), torch.randn(2, 4, 3, 2, 2, requires_grad=True)
    output = checkpoint(vmap(layer, randomness="same"), batches, use_reentrant=False)
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        output.sum().backward()


@every_layer
@pytest.mark.parametrize("is_training", [False, True])
def test_fx_keeps_the_layer_as_a_node_that_follows_the_mode(kind, is_training):
    model, z = nn.Sequential(kind(3, p=1.0), nn.Tanh()).double(), make_features(4, 3, 2, 2)
    expected = run_with_gradient(copy.deepcopy(model), z)
    traced = symbolic_trace(model.train(is_training))
    assert_close(run_with_gradient(traced.train(), z), expected)
    assert torch.equal(traced.eval()(z), z.tanh())


def test_fx_traces_a_layer_as_the_root():
    z = make_features(4, 3, 2, 2)
    actual = run_with_gradient(symbolic_trace(MixStyle(3, p=1.0)), z)
    assert_close(actual, run_with_gradient(REFERENCES[MixStyle], z))


def test_feature_extractor_returns_the_layers_output():
    model, z = nn.Sequential(nn.Identity(), MixStyle(3, p=1.0)), make_features(4, 3, 2, 2)
    extractor = create_feature_extractor(model, ["1"])
    assert_close(run_with_gradient(lambda z: extractor(z)["1"], z), run_with_gradient(model, z))
    assert torch.equal(extractor.eval()(z)["1"], z)


def test_fx_traces_restyle_through_the_formulas():
    def normalize_tokens(z):
        return restyle(z, lambda mean, std: (-mean, 1 - std), layout="NLC", num_prefix_tokens=1)

    z = torch.randn(2, 5, 3)
    assert_close(symbolic_trace(normalize_tokens)(z), normalize_tokens(z))


def test_compiled_mixing_layers_draw_independent_weights():
    layer, z = MixStyle(1, p=1.0, alpha=1.0), torch.arange(2.0).view(2, 1, 1, 1).requires_grad_()
    compiled = torch.compile(lambda z: (layer(z), layer(z)), fullgraph=True, backend="aot_eager")
    with mix_across_domains(layer, [0, 1]):
        assert not torch.allclose(*compiled(z))


def test_compiled_batches_of_one_update_the_state_as_eager_mode_does():
    layer, eager_layer = GlobalProbStyleAug(3, p=1.0), GlobalProbStyleAug(3, p=1.0)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for z in torch.randn(3, 1, 3, 2, 2):
        compiled(z)
        eager_layer(z)
    assert_close(layer.state_dict(), eager_layer.state_dict())


def test_scheduled_options_do_not_recompile_at_every_step():
    torch.compiler.reset()
    layer = GlobalProbStyleAug(3)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for step in range(4):
        layer.p = layer.decay = layer.strength = 0.1 + step / 10
        with torch.compiler.set_stance("default" if step < 2 else "fail_on_recompile"):
            assert compiled(torch.randn(4, 3, 2, 2)).isfinite().all()


def test_under_capture_the_decision_is_never_read_by_the_host(monkeypatch):
    monkeypatch.setattr(base, "_is_capturing", lambda features: True)
    layer, applied_count = GlobalProbStyleAug(3, p=0.3), 0
    for z in torch.randn(100, 4, 3, 2, 2):
        before, output = layer.running_variances.clone(), layer(z)
        assert output is not z
        assert torch.equal(output, z) == torch.equal(layer.running_variances, before)
        applied_count += not torch.equal(output, z)
    assert 15 < applied_count < 45
    assert layer.to("meta")(z.to("meta")).is_meta  # a meta tensor has no value to read


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_layer
@pytest.mark.parametrize("is_fused", [False, True])
def test_each_replay_of_a_cuda_graph_decides_again(kind, is_fused, request):
    request.addfinalizer(partial(set_fused_kernels, set_fused_kernels(is_fused)))
    layer = kind(8, p=1.0).cuda()
    values = torch.randn(32, 8, 4, 4, device="cuda", dtype=torch.bfloat16)

    def run_step():
        z = values.detach().requires_grad_()
        output = layer(z)
        return output.detach(), torch.autograd.grad(output, z, values)[0]

    run_step()  # loads the kernels
    layer.p, graph = 0.5, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output, gradient = run_step()
    applied_sums = []
    for _ in range(100):
        before = copy.deepcopy(layer.state_dict())
        graph.replay()
        is_skipped = torch.equal(output, values)
        assert torch.equal(gradient, values) == is_skipped
        if is_skipped:
            assert_close(layer.state_dict(), before, atol=0, rtol=0)
        else:
            applied_sums.append(output.float().square().sum().item())
    assert 30 < len(applied_sums) < 70
    assert len(set(applied_sums)) > 20  # new noise in each replay


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_cuda_plain_path_matches_the_formulas(kind, dtype, request):
    request.addfinalizer(partial(set_fused_kernels, set_fused_kernels(False)))
    z = (100 * make_features(8, 50, 16)).to("cuda", dtype)
    layer = kind(16, p=1.0, layout="NLC", num_prefix_tokens=1).cuda()
    torch.manual_seed(1)
    expected_output, compute_vjp = torch.func.vjp(layer, z.double())
    output_gradient = torch.randn_like(z)
    torch.manual_seed(1)
    output = layer(z.requires_grad_())
    actual = output, *torch.autograd.grad(output, z, output_gradient)
    expected = expected_output, *compute_vjp(output_gradient.double())
    for value, reference in zip(actual, expected, strict=True):
        assert (value - reference).norm() < max(torch.finfo(dtype).eps, 1e-5) * reference.norm()
