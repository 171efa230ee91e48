"""Each eager kernel gives the equations' values."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from ossdg_components import DSU, GlobalProbStyleAug, MixStyle, restyle
from ossdg_components._torch_compat import tree_leaves
from ossdg_components.style import core, kernels
from ossdg_components.style.layout import Layout
from tests.support.style import REFERENCES, make_features, run_in_layout, run_with_gradient

# The layout, its prefix tokens, whether channels are last in memory, the kernel, and chunking.
STORAGES = [
    *((layout, 0, False, "RowKernel", False) for layout in ("NCHW", "NHWC", "LNC", "NCDHW")),
    ("NLC", 2, False, "Kernel", False),
    ("NCHW", 0, True, "Kernel", False),
    ("NCL", 0, True, "Kernel", True),
    ("NLC", 2, True, "Kernel", True),
    ("LNC", 2, True, "Kernel", True),
    ("NCHW", 0, True, "Kernel", True),
]
every_kind = pytest.mark.parametrize("kind", [GlobalProbStyleAug, DSU, MixStyle])


@pytest.fixture(params=STORAGES, ids=lambda storage: "-".join(map(str, storage)))
def run_stored(request, monkeypatch):
    """Run ``function(z, **options)`` on NCHW maps, stored so that they select one kernel."""
    layout, prefix_count, is_channels_last, kernel_name, is_chunked = request.param
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)

    def run_checked(function, z, **options):
        if is_chunked:
            monkeypatch.setattr(kernels, "CHUNK_ELEMENTS_PER_THREAD", z.numel() // 2)
        kernel = kernels.select_kernel(z, Layout(layout, prefix_count))
        assert isinstance(kernel, kernels.ChunkedKernel) == is_chunked
        while hasattr(kernel, "inner"):
            kernel = kernel.inner
        assert type(kernel).__name__ == kernel_name
        return function(z, **options)

    return lambda function, maps: run_in_layout(
        partial(run_checked, function), maps, layout, prefix_count, is_channels_last
    )


def run_layer(kind, z, **options):
    return kind(3, p=1.0, **options).to(z.dtype)(z)


def assert_within_rounding(actual, expected, dtype):
    """Allow one rounding of each value, and one of a typical value for intermediate results."""
    eps = torch.finfo(dtype).eps
    for value, reference in zip(actual, expected, strict=True):
        assert value.dtype == dtype
        assert_close(value.double(), reference, rtol=eps, atol=eps * reference.std().item() / 2)


@pytest.fixture
def _select_accelerator_kernel(monkeypatch):
    monkeypatch.setattr(core, "select_kernel", lambda z, layout: kernels.HalfKernel(layout))


@every_kind
def test_output_and_gradient_match_the_equations(run_stored, kind):
    z, function = make_features(5, 3, 4, 2), partial(run_stored, partial(run_layer, kind))
    expected = run_with_gradient(REFERENCES[kind], z)
    assert_close(run_with_gradient(function, z), expected, atol=1e-9, rtol=1e-9)
    with torch.inference_mode():
        torch.manual_seed(1)
        assert_close(function(z), expected[0].detach())


def test_float32_is_accurate_with_a_mean_far_above_the_deviation(run_stored):
    z = make_features(5, 3, 16, 16, dtype=torch.float32) + 300
    actual = run_with_gradient(partial(run_stored, partial(run_layer, GlobalProbStyleAug)), z)
    expected = run_with_gradient(REFERENCES[GlobalProbStyleAug], z.double())
    assert_close(actual, expected, atol=2e-4, rtol=1e-6, check_dtype=False)


@every_kind
def test_bfloat16_on_the_cpu_is_within_rounding(run_stored, kind):
    z = make_features(5, 3, 4, 4).bfloat16()
    actual = run_with_gradient(partial(run_stored, partial(run_layer, kind)), z)
    assert_within_rounding(actual, run_with_gradient(REFERENCES[kind], z.double()), z.dtype)


@every_kind
@pytest.mark.parametrize("dtype", kernels.HALF_DTYPES)
@pytest.mark.usefixtures("_select_accelerator_kernel")
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 50), (300, 0), (0.02, 0)])
@pytest.mark.parametrize("storage", [("NCHW", 0, False), ("LNC", 1, True)])
def test_half_kernel_is_within_rounding(kind, dtype, scale, offset, storage):
    z = (scale * make_features(5, 3, 8, 8) + offset).to(dtype)
    actual = run_with_gradient(lambda z: run_in_layout(partial(run_layer, kind), z, *storage), z)
    assert_within_rounding(actual, run_with_gradient(REFERENCES[kind], z.double()), dtype)


@pytest.mark.usefixtures("_select_accelerator_kernel")
def test_half_kernel_does_not_overflow_float16():
    z = torch.tensor([6e4, -6e4, -6e4, -5e4]).view(1, 1, 2, 2).half().requires_grad_()
    grad = torch.tensor([3e4, -2e4, 1e4, 4e4]).view_as(z).half()
    output = restyle(z, lambda mean, std: (0 * mean, -std / 2))
    values = z.double()
    expected = (values + values.mean()) / 2
    actual = output, *torch.autograd.grad(output, z, grad)
    assert_within_rounding(actual, (expected, (grad.double() + grad.double().mean()) / 2), z.dtype)


class TrafficCounter(TorchDispatchMode):
    """Counts the bytes that operators read and write, and notes the largest result."""

    def __init__(self):
        super().__init__()
        self.byte_count = self.largest_result_bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and "empty" not in operator.name():
            inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            output_sizes = [leaf.nbytes for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            self.byte_count += sum(tensor.nbytes for tensor in inputs) + sum(output_sizes)
            self.largest_result_bytes = max([self.largest_result_bytes, *output_sizes])
        return result


@every_kind
@pytest.mark.parametrize(
    ("shape", "options"),
    [((128, 14, 14, 256), {"layout": "NHWC"}), ((128, 197, 256), {"layout": "NLC"})],
)
def test_bfloat16_traffic_is_at_most_20_inputs(kind, shape, options, monkeypatch):
    monkeypatch.setattr(torch, "_sample_dirichlet", torch.empty_like)  # it has no meta kernel
    layer = kind(256, p=1.0, num_prefix_tokens=int(len(shape) == 3), **options).to("meta")
    z = torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with TrafficCounter() as counter:
        torch.autograd.grad(layer(z), z, torch.empty_like(z))
    assert 4 < counter.byte_count / z.nbytes <= 20
    assert counter.largest_result_bytes == z.nbytes


def test_first_and_second_derivatives_of_a_learned_perturbation(run_stored):
    def run_restyle(maps, weight):
        def perturb(mean, std):
            return (mean * std).roll(1, 0) * weight, weight

        return run_stored(partial(restyle, perturb=perturb), maps)

    inputs = make_features(3, 2, 2, 2).requires_grad_(), torch.randn(2).double().requires_grad_()
    assert gradcheck(run_restyle, inputs, fast_mode=True)
    assert gradgradcheck(run_restyle, inputs, fast_mode=True)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_learned_perturbation_gets_gradients_with_detached_statistics(run_stored, create_graph):
    maps, weight = make_features(3, 2, 2, 2).requires_grad_(), torch.randn(3, 2).double()
    change, mean = weight.requires_grad_()[..., None, None], maps.detach().mean((2, 3), True)
    function = partial(
        restyle, perturb=lambda _, std: (weight, std * weight), detach_statistics=True
    )
    actual, expected = (
        torch.autograd.grad(output.sin().sum(), (maps, weight), create_graph=create_graph)
        for output in (run_stored(function, maps), (maps - mean) * (1 + change) + mean + change)
    )
    assert_close(actual, expected)


def test_a_loss_on_the_statistics_alone_reaches_the_features():
    z, means = make_features(2, 3, 2, 2).requires_grad_(), []
    restyle(z, lambda mean, std: (means.append(mean) or mean, std))
    assert_close(torch.autograd.grad(means[0].sum(), z)[0], torch.full_like(z, 1 / 4))


def test_saved_tensor_hooks_may_change_strides(run_stored):
    z = make_features(5, 3, 4, 2)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        actual = run_with_gradient(partial(run_stored, partial(run_layer, GlobalProbStyleAug)), z)
    assert_close(actual, run_with_gradient(REFERENCES[GlobalProbStyleAug], z))


def restride(values, order, step):
    """Return the same values, stored in another order of dimensions and with gaps in one."""
    storage = values.permute(order).repeat_interleave(step, -1).contiguous()[..., ::step]
    return storage.permute(torch.tensor(order).argsort().tolist())


STRIDES = st.tuples(st.just([0, 1, 2, 3]) | st.permutations(range(4)), st.integers(1, 2))


@given(
    shape=st.tuples(*[st.integers(1, 4)] * 4),
    strides=STRIDES,
    grad_strides=st.none() | STRIDES,
    one_change=st.booleans(),
)
def test_output_is_independent_of_strides(shape, strides, grad_strides, one_change):
    z = restride(make_features(*shape), *strides).requires_grad_()
    grad = z.new_ones(()).expand(shape)
    if grad_strides:
        grad = restride(make_features(*shape), *grad_strides)
    changes = torch.randn(2, *((1, 1) if one_change else shape[:2])).double().requires_grad_()
    (d_mean, d_std), mean = changes[..., None, None], z.mean((2, 3), True)
    std = ((z - mean).square().mean((2, 3), True) + 1e-6).sqrt()
    outputs = restyle(z, lambda *_: changes), (z - mean) / std * (std + d_std) + mean + d_mean
    actual, expected = ((y, *torch.autograd.grad(y, (z, changes), grad)) for y in outputs)
    assert_close(actual, expected, atol=1e-6, rtol=1e-6)


def test_a_constant_map_is_unchanged_by_a_new_deviation(run_stored):
    z = torch.full((4, 3, 4, 4), 3.3)
    output = run_stored(lambda z, **options: restyle(z, lambda m, s: (0 * m, s + 1), **options), z)
    assert_close(output, z, atol=1e-3, rtol=0)
