"""Gradient reversal, MK-MMD, and the OSBP and OneRing losses."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import ossdg_components as oc
from tests.support import baseline_reference as reference

ESTIMATORS = ["unbiased", "biased", "linear"]


def sample_rows(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("scale", [0.0, 0.3, torch.tensor(2.0)])
def test_reversal_is_the_identity_with_a_negated_gradient(scale):
    features, weights = sample_rows(3, 2).requires_grad_(), sample_rows(3, 2)
    output = oc.reverse_gradient(features, scale)
    assert torch.equal(output, features)
    (output.relu_() * weights).sum().backward()
    assert_close(features.grad, -scale * weights * (features > 0), atol=1e-15, rtol=0)


@pytest.mark.parametrize("transform", ["fx", "compile", "vmap"])
def test_reversal_survives_transforms(transform):
    layer, features = oc.GradientReversal(0.5), torch.tensor([[1.0, -torch.inf]]).requires_grad_()
    output = {
        "fx": torch.fx.symbolic_trace,
        "compile": lambda module: torch.compile(module, fullgraph=True, backend="aot_eager"),
        "vmap": torch.vmap,
    }[transform](layer)(features)
    assert torch.equal(output, features)
    assert torch.autograd.grad(output.sum(), features)[0].tolist() == [[-0.5, -0.5]]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_mmd_and_its_gradient_match_the_reference(estimator):
    sets = sample_rows(4, 3), sample_rows(4 if estimator == "linear" else 5, 3) + 1
    sets = [rows.requires_grad_() for rows in sets]
    actual = oc.MKMMDLoss(estimator=estimator)(*sets)
    expected = reference.compute_mmd(*sets, estimator)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, sets), torch.autograd.grad(expected, sets))


@pytest.mark.parametrize("estimator", ["unbiased", "biased"])
def test_mmd_with_labels_averages_the_classes_of_both_sets(estimator):
    labels = torch.tensor([0, 0, 0, 1, 5, 5, 7]), torch.tensor([5, 0, 1, 1, 0, 5, 5, 9])
    sets = sample_rows(7, 3), sample_rows(8, 3)
    expected = reference.compute_class_mmd(*sets, *labels, estimator)
    assert_close(oc.mk_mmd_loss(*sets, *labels, estimator=estimator), expected)
    assert oc.mk_mmd_loss(*sets, labels[0], labels[1] + 10, estimator=estimator) == 0


@given(st.sampled_from(ESTIMATORS), st.floats(1e-3, 1e3), st.floats(-1e3, 1e3))
def test_mmd_ignores_a_common_scale_and_shift(estimator, scale, shift):
    source, target = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    moved = oc.mk_mmd_loss(scale * (source + shift), scale * (target + shift), estimator=estimator)
    assert_close(moved, oc.mk_mmd_loss(source, target, estimator=estimator), atol=1e-3, rtol=0)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_mmd_of_identical_rows_is_zero_with_a_zero_gradient(estimator):
    rows = torch.full((3, 2), 0.1, requires_grad=True)
    loss = oc.mk_mmd_loss(rows, rows.detach(), estimator=estimator)
    assert loss == 0
    assert not torch.autograd.grad(loss, rows)[0].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: oc.mk_mmd_loss(x, x[:, :1]), r"target must have shape \(M, 3\)"),
        (lambda x: oc.mk_mmd_loss(x[:1], x), "source needs 2 or more rows"),
        (lambda x: oc.mk_mmd_loss(x, x[:3], estimator="linear"), r"shape \(4, 3\)"),
        (lambda x: oc.mk_mmd_loss(x, x, torch.arange(4)), "must be given together"),
        (lambda x: oc.MKMMDLoss(bandwidths=[0]), "bandwidths must be positive"),
        (lambda x: oc.GradientReversal(-1), "scale must be at least 0"),
        (lambda x: oc.OSBPLoss(boundary=2), "boundary must be between 0 and 1"),
        (lambda x: oc.one_ring_loss(x, torch.tensor([0, 1, 2, 0])), "below 2, got 2"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(4, 3))


def test_osbp_matches_the_reference():
    logits = 3 * sample_rows(6, 4)
    expected = [reference.compute_osbp(row, 0.3) for row in logits]
    assert oc.OSBPLoss(boundary=0.3, reduction="none")(logits).tolist() == pytest.approx(expected)


def test_one_ring_matches_the_reference_for_labels_and_probabilities():
    logits, labels = 3 * sample_rows(6, 4), torch.arange(6) % 3
    table = logits.new_tensor(
        [[reference.compute_one_ring(r, k) for k in range(3)] for r in logits]
    )
    assert_close(oc.OneRingLoss()(logits, labels), table[range(6), labels].mean())
    probabilities, weight = sample_rows(6, 3).softmax(1), sample_rows(3).abs()
    actual = oc.OneRingLoss(weight=weight, reduction="none")(logits, probabilities)
    assert_close(actual, (table * probabilities * weight).sum(1))


@pytest.mark.parametrize(
    ("compute_loss", "expected"),
    [
        (oc.osbp_loss, 1e4),
        (lambda logits: oc.one_ring_loss(logits, torch.tensor([0, 0])), 1.5e4),
        (lambda logits: oc.one_ring_loss(logits, torch.tensor([[1.0, 0], [1, 0]])), 1.5e4),
    ],
    ids=["osbp", "one-ring", "one-ring-probabilities"],
)
def test_saturated_logits_give_exact_losses_and_finite_gradients(compute_loss, expected):
    logits = torch.tensor([[1e4, 0.0, -1e4], [-1e4, -1e4, 1e4]], requires_grad=True)
    loss = compute_loss(logits)
    assert loss.item() == pytest.approx(expected, rel=1e-4)
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()
