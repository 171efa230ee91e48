import copy
import pickle

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from ossdg_components import (
    DSU,
    EFDMix,
    GlobalProbStyleAug,
    MixStyle,
    insert_style_aug,
    mix_across_domains,
    restyle,
    style_aug_disabled,
)
from tests.support.style import (
    REFERENCES,
    apply_gpsa,
    compute_moments,
    make_features,
    run_in_layout,
    run_with_gradient,
)

every_layer = pytest.mark.parametrize("kind", REFERENCES)


@every_layer
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_output_and_gradient_match_the_equations(kind, memory_format):
    z = make_features(5, 3, 4, 2).contiguous(memory_format=memory_format)
    output, gradient = run_with_gradient(kind(3, p=1.0).double(), z)
    assert_close((output, gradient), run_with_gradient(REFERENCES[kind], z), atol=1e-9, rtol=1e-9)
    assert output.stride() == z.stride()
    assert not torch.allclose(output, z)


def test_running_variances_are_updated_before_use_and_carry_no_gradient():
    layer, running = GlobalProbStyleAug(3, p=1.0, decay=0.7).double(), (0, 0)
    for seed in range(3):
        z = make_features(4, 3, 3, 3).requires_grad_()
        torch.manual_seed(seed)
        expected, running = apply_gpsa(z, running, 0.7)
        torch.manual_seed(seed)
        assert_close(layer(z), expected)
        assert_close(layer.running_variances, running)
    assert not layer.running_variances.requires_grad


@pytest.mark.parametrize(
    "options", [{}, {"layout": "NHWC"}, {"layout": "NLC", "num_prefix_tokens": 1}]
)
@pytest.mark.parametrize("kind", [GlobalProbStyleAug, DSU])
def test_gradcheck(kind, options):
    layer = kind(2, p=1.0, **options).double()
    if kind is GlobalProbStyleAug:
        layer.decay = 1.0
        layer.running_variances.fill_(0.5)

    def run_seeded(z):
        torch.manual_seed(0)
        return layer(z)

    z = torch.randn((3, 4, 2) if "num_prefix_tokens" in options else (3, 2, 2, 2)).double()
    assert gradcheck(run_seeded, z.requires_grad_())
    assert gradgradcheck(run_seeded, z)


DEGENERATE_INPUTS = {
    "batch of 1": lambda: torch.randn(1, 4, 5, 5),
    "batch of 3": lambda: torch.randn(3, 4, 5, 5),
    "batch of 31": lambda: torch.randn(31, 4, 5, 5),
    "1x1 map": lambda: torch.randn(6, 4, 1, 1),
    "constant channel": lambda: torch.randn(6, 4, 5, 5).index_fill(1, torch.tensor(0), 3.0),
    "identical samples": lambda: torch.randn(1, 4, 5, 5).repeat(6, 1, 1, 1),
}


@every_layer
@pytest.mark.parametrize("case", [*DEGENERATE_INPUTS, "one token"])
def test_degenerate_input_stays_finite(kind, case):
    if case == "one token":
        layer, z = kind(4, p=1.0, layout="NLC", num_prefix_tokens=1), torch.randn(6, 2, 4)
    else:
        layer, z = kind(4, p=1.0), DEGENERATE_INPUTS[case]()
    assert all(tensor.isfinite().all() for tensor in run_with_gradient(layer, z))


@pytest.mark.parametrize("level", [1000.0, 1000.3])
def test_zero_variance_channel_gets_only_the_noise_of_its_mean(level):
    layer, z = GlobalProbStyleAug(1, p=1.0, decay=1.0), torch.full((64, 1, 1, 1), level)
    layer.running_variances[1] = 100.0
    assert_close(layer(z), z, atol=1e-2, rtol=0)


def test_a_lone_batch_of_one_gets_noise_and_keeps_the_running_variances():
    layer = GlobalProbStyleAug(3, p=1.0).double()
    layer(make_features(8, 3, 4, 4))
    before, z = layer.running_variances.clone(), make_features(1, 3, 4, 4)
    assert not torch.allclose(layer(z), z)
    assert torch.equal(layer.running_variances, before)


@every_layer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_features_with_a_large_deviation(kind, dtype):
    z = (300 * torch.randn(6, 4, 16, 16)).to(dtype)
    output, gradient = run_with_gradient(kind(4, p=1.0).to(dtype), z)
    expected = run_with_gradient(kind(4, p=1.0), z.float())
    assert output.dtype == gradient.dtype == dtype
    assert_close((output.float(), gradient.float()), expected, rtol=1e-2, atol=2e-2)


@pytest.mark.parametrize("bad_value", [torch.inf, torch.nan])
def test_non_finite_batch_leaves_running_variances_unchanged(bad_value):
    layer, z = GlobalProbStyleAug(3, p=1.0), torch.randn(4, 3, 4, 4)
    layer(z)
    before = layer.running_variances.clone()
    layer(z.index_fill(3, torch.tensor(0), bad_value))
    assert torch.equal(layer.running_variances, before)
    assert layer(z).isfinite().all()


@every_layer
@pytest.mark.parametrize("layout", ["NHWC", "NLC", "LNC", "NCL", "NCDHW", "NDHWC"])
@settings(max_examples=6)
@given(st.integers(1, 3), st.integers(2, 3), st.integers(0, 2), st.booleans())
def test_every_layout_gives_the_same_result(kind, layout, channels, side, prefix, channels_last):
    def run_layer(z, **options):
        return kind(channels, p=1.0, **options).double()(z)

    z, prefix = make_features(3, channels, side, side), prefix if layout in ("NLC", "LNC") else 0
    actual = run_with_gradient(
        lambda z: run_in_layout(run_layer, z, layout, prefix, channels_last), z
    )
    assert_close(actual, run_with_gradient(run_layer, z))


def test_batches_of_one_estimate_variances_from_successive_samples():
    layer, samples = GlobalProbStyleAug(3, p=1.0).double(), make_features(4, 3, 4, 4)
    statistics, expected = torch.stack(compute_moments(samples), 1), torch.zeros(2, 3).double()
    layer(samples[:1])
    for index in range(1, 4):
        layer(torch.full_like(samples[:1], torch.nan))
        layer(samples[index - 1, None])  # a repeated sample gives no estimate
        output = layer(samples[index, None])
        expected = 0.8 * expected + 0.2 * (statistics[index] - statistics[index - 1]) ** 2 / 2
        assert_close(layer.running_variances, expected)
        assert not torch.allclose(output, samples[index, None])


def test_batches_of_one_converge_to_the_population_variance():
    layer = GlobalProbStyleAug(64, p=1.0, decay=0.95)
    for _ in range(100):
        layer(5 + 2 * torch.randn(1, 64, 1, 1))
    assert layer.running_variances[0].mean() == pytest.approx(4, rel=0.15)


def test_a_larger_batch_clears_the_previous_sample():
    layer = GlobalProbStyleAug(3, p=1.0)
    layer(torch.randn(1, 3, 4, 4))
    assert layer.previous_statistics.all()
    layer(torch.randn(2, 3, 4, 4))
    assert not layer.previous_statistics.any()


@pytest.mark.parametrize("kind", [GlobalProbStyleAug, DSU])
@pytest.mark.parametrize("strength", [0, 0.5, 3])
def test_strength_scales_the_change(kind, strength):
    z = make_features(4, 3, 3, 3)
    output, _ = run_with_gradient(kind(3, p=1.0, strength=strength).double(), z)
    assert_close(output - z, strength * (run_with_gradient(REFERENCES[kind], z)[0] - z))


@pytest.mark.parametrize("name", ["p", "decay", "strength", "eps"])
@pytest.mark.parametrize("value", [-0.1, torch.nan, torch.inf, "0.5", None])
def test_invalid_assignment_raises_and_keeps_the_old_value(name, value):
    layer = GlobalProbStyleAug(3)
    setattr(layer, name, torch.tensor(0.25))
    with pytest.raises((ValueError, TypeError), match=f"^{name} must"):
        setattr(layer, name, value)
    assert getattr(layer, name) == 0.25


@pytest.mark.parametrize("kind", [MixStyle, EFDMix])
@pytest.mark.parametrize("labels", [[7, 0, 7, 3, 0], [1, 0, 0, 0, 0], [2, 2, 2, 2, 2]])
def test_partners_come_from_every_sample_of_the_other_domains(kind, labels):
    layer, z = kind(1, p=1.0, alpha=1e6), torch.arange(5.0).view(5, 1, 1, 1)  # lambda is 0.5
    with mix_across_domains(layer, labels):
        partners = torch.stack([(2 * layer(z) - z).round().flatten() for _ in range(60)])
    for index, label in enumerate(labels):
        expected = {other for other in range(5) if labels[other] != label} or set(range(5))
        assert set(partners[:, index].tolist()) == expected
    assert layer(z[:3]).shape == (3, 1, 1, 1)  # the labels ended with the context


def test_domain_labels_reach_inserted_layers():
    model = insert_style_aug(timm.create_model("test_resnet"), layer=MixStyle, p=1.0)
    with mix_across_domains(model, [0, 1, 1]), pytest.raises(ValueError, match="domain_labels"):
        model(torch.randn(2, 3, 32, 32))


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_does_not_inherit_an_open_context(make_copy):
    layer, z = MixStyle(3, p=1.0), torch.randn(4, 3, 2, 2)
    with style_aug_disabled(layer), mix_across_domains(layer, [0, 1]):
        layer_copy = make_copy(layer)
        assert layer(z) is z
    assert layer_copy(z) is not z


@every_layer
def test_torch_seed_determines_the_outputs_and_p_the_application_rate(kind):
    z = torch.randn(16, 2, 2, 2)

    def collect_outputs(seed):
        torch.manual_seed(seed)
        layer = kind(2, p=0.3)
        return [layer(z) for _ in range(200)]

    assert torch.equal(torch.stack(collect_outputs(1)), torch.stack(collect_outputs(1)))
    assert not torch.equal(torch.stack(collect_outputs(1)), torch.stack(collect_outputs(2)))
    assert 40 < sum(tensor is not z for tensor in collect_outputs(1)) < 80


def test_eval_and_nested_disabling_return_the_input():
    layer, z = GlobalProbStyleAug(3, p=1.0), torch.randn(4, 3, 4, 4)
    assert layer.eval()(z) is z
    with style_aug_disabled(layer.train()):
        with pytest.raises(KeyError), style_aug_disabled(layer):
            raise KeyError
        assert layer(z) is z
    assert not layer.running_variances.any()
    assert layer(z) is not z


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_backward_saves_only_the_input_and_small_tensors(dtype):
    z, saved = torch.randn(4, 3, 16, 16, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        GlobalProbStyleAug(3, p=1.0)(z)
    others = [tensor for tensor in saved if tensor.data_ptr() != z.data_ptr()]
    assert 0 < len(others) < len(saved)
    assert sum(tensor.numel() for tensor in others) <= 6 * 4 * 3


@given(mean=st.floats(-5, 5), std=st.floats(0.1, 5))
def test_restyle_sets_the_requested_statistics(mean, std):
    output = restyle(make_features(2, 3, 5, 5), lambda m, s: (mean - m, std - s), eps=1e-12)
    assert_close(output.mean((2, 3)), torch.full((2, 3), mean, dtype=torch.float64))
    assert_close(output.std((2, 3), correction=0), torch.full((2, 3), std, dtype=torch.float64))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GlobalProbStyleAug(3)(torch.zeros(2, 4, 3, 3)), r"\(B, 3, H, W\), got \(2, 4"),
        (lambda: GlobalProbStyleAug(3)(torch.zeros(2, 3, 3, 3).long()), "floating point"),
        (lambda: GlobalProbStyleAug(3, p=2), "p must be between"),
        (lambda: GlobalProbStyleAug(3, decay=-1), "decay"),
        (lambda: GlobalProbStyleAug(0.5), "num_channels"),
        (lambda: DSU(3, layout="BCHW"), "layout must be one of"),
        (lambda: DSU(3, num_prefix_tokens=1), "needs layout 'NLC'"),
        (lambda: DSU(3, layout="NLC", num_prefix_tokens=2)(torch.zeros(2, 2, 3)), "prefix"),
        (lambda: MixStyle(3, alpha=0), "alpha must be positive"),
        (lambda: mix_across_domains(DSU(3), [0]).__enter__(), "must contain a MixStyle"),
        (lambda: mix_across_domains(MixStyle(3), [0.5]).__enter__(), "must hold integers"),
    ],
)
def test_invalid_arguments_raise_with_their_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
