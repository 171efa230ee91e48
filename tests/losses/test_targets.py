"""Targets and options as CrossEntropyLoss takes them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from timm.data import Mixup
from torch.testing import assert_close

from ossdg_components import EdgeOVALoss, KnownAwareLoss, OVALoss
from tests.support import loss_reference as reference

LOSSES = {
    OVALoss: ([(2, 4)], reference.compute_ova),
    EdgeOVALoss: ([(2, 4), (2, 4)], reference.compute_edge_ova),
    KnownAwareLoss: ([(4,)], reference.compute_cross_entropy),
}
every_loss = pytest.mark.parametrize("loss_class", LOSSES)
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def sample_inputs(loss_class, batch_size=6):
    shapes, _ = LOSSES[loss_class]
    return [3 * torch.randn(batch_size, *shape, dtype=torch.float64) for shape in shapes]


def compute_label_losses(loss_class, inputs):
    """Return (B, K): the reference loss of each sample for each label."""
    _, compute_loss = LOSSES[loss_class]
    losses = [[compute_loss(*sample, k) for k in range(4)] for sample in zip(*inputs, strict=True)]
    return torch.tensor(losses, dtype=torch.float64)


@every_loss
@every_reduction
@given(
    has_weight=st.booleans(),
    ignore_index=st.sampled_from([-100, -1, 2, 255]),
    smoothing=st.sampled_from([0.0, 0.2]),
)
def test_options_match_their_formulas(loss_class, reduction, has_weight, ignore_index, smoothing):
    inputs, labels = sample_inputs(loss_class), torch.tensor([0, 1, 2, 3, ignore_index, 1])
    weight = torch.rand(4, dtype=torch.float64) / 10 if has_weight else None
    class_weights = weight if has_weight else torch.ones(4, dtype=torch.float64)
    criterion = loss_class(
        weight=weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
    )
    is_labelled, indices = labels != ignore_index, labels.clamp(0, 3)
    soft_target = torch.randn(6, 4, dtype=torch.float64).softmax(1)
    for target, probabilities, mask, denominator in (
        (
            labels,
            F.one_hot(indices).double(),
            is_labelled,
            class_weights[indices][is_labelled].sum(),
        ),
        (soft_target, soft_target, 1, 6),
    ):
        coefficients = class_weights * ((1 - smoothing) * probabilities + smoothing / 4)
        losses = mask * (coefficients * compute_label_losses(loss_class, inputs)).sum(1)
        expected = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / denominator}
        assert_close(criterion(*inputs, target), expected[reduction])


@every_reduction
@pytest.mark.parametrize("positions", [(), (3, 2)])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_known_aware_without_unknowns_is_cross_entropy(reduction, positions, label_smoothing):
    logits, labels = torch.randn(5, 4, *positions), torch.randint(4, (5, *positions))
    labels[0] = -100
    options = {"weight": torch.rand(4), "reduction": reduction, "label_smoothing": label_smoothing}
    for target in (labels, torch.randn_like(logits).softmax(1)):
        expected = F.cross_entropy(logits, target, **options)
        assert_close(KnownAwareLoss(**options)(logits, target), expected)


@every_loss
@every_reduction
def test_one_hot_target_equals_labels(loss_class, reduction):
    inputs = [logits.requires_grad_() for logits in sample_inputs(loss_class)]
    labels = torch.tensor([0, 1, 2, 3, *([-1, -1] if loss_class is KnownAwareLoss else [0, 1])])
    one_hot = F.one_hot(labels + 1)[:, 1:].float()
    loss, expected = (
        loss_class(reduction=reduction)(*inputs, target) for target in (one_hot, labels)
    )
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(value.sum(), inputs) for value in (loss, expected)))


def test_mixup_with_an_unknown_class_mixes_the_sample_losses():
    logits, labels = torch.randn(4, 3), torch.tensor([0, -1, 2, 1])
    mixup = Mixup(label_smoothing=0.0, num_classes=4)
    _, mixed = mixup(torch.zeros(4, 1, 2, 2), labels % 4)
    fraction, criterion = mixed[0, 0], KnownAwareLoss(reduction="none")
    expected = criterion(logits, labels.flip(0)).lerp(criterion(logits, labels), fraction)
    assert_close(criterion(logits, mixed[:, :-1]), expected, atol=1e-4, rtol=0)


def test_mean_with_unknown_probabilities_matches_its_formula():
    logits = torch.randn(3, 2, dtype=torch.float64)
    target = logits.new_tensor([[0.1, 0.1], [0.0, 0.5], [1.0, 0.0]])
    entropies = logits.new_tensor([reference.compute_entropy(row) for row in logits])
    known_term = -(target * logits.log_softmax(1)).sum() / 1.7
    unknown_term = (0.8 * entropies[0] + 0.5 * entropies[1]) / 2 / 1.3
    assert_close(KnownAwareLoss(unknown_weight=3)(logits, target), known_term - 3 * unknown_term)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_error_of_probabilities_is_not_unknown(dtype):
    logits, target = torch.randn(4096, 3), torch.randn(4096, 3).softmax(1).to(dtype)
    assert_close(KnownAwareLoss()(logits, target), F.cross_entropy(logits, target.float()))


@every_loss
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_fully_ignored_batch_has_zero_loss_and_gradient(loss_class, label_smoothing):
    inputs = [logits.requires_grad_() for logits in sample_inputs(loss_class)]
    labels = torch.full((6,), 255, dtype=torch.uint8)
    loss = loss_class(ignore_index=255, label_smoothing=label_smoothing)(*inputs, labels)
    assert loss == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, inputs))


def test_dense_labels_can_be_known_unknown_and_ignored():
    logits, labels = torch.randn(1, 3, 2, 2), torch.tensor([[[2, 255], [-1, 0]]])
    expected = KnownAwareLoss()(logits[0].flatten(1).T[[0, 2, 3]], torch.tensor([2, -1, 0]))
    assert_close(KnownAwareLoss(ignore_index=255)(logits, labels), expected)


def test_weight_is_a_buffer_that_stays_float32():
    criterion = OVALoss(weight=torch.tensor([1e-9, 1e6])).half()
    assert_close(criterion.state_dict(), {"weight": torch.tensor([1e-9, 1e6])}, atol=0, rtol=0)
    assert not OVALoss().state_dict()


@every_loss
@pytest.mark.parametrize(
    ("target", "error_class", "message"),
    [
        ([0, 4], ValueError, "below 4.*got 4"),
        ([0, -2], ValueError, "ignore_index=-100.*got -2"),
        ([0], ValueError, r"target must have shape \(2\)"),
        ([0.0, 1.0], TypeError, "integer class indices, or probabilities"),
        ([True, False], TypeError, "integer"),
        ([[1.0, 0, 0, 0]], ValueError, r"target must have shape \(2, 4\)"),
        ([[1.0], [1.0]], ValueError, r"target must have shape \(2, 4\)"),
        ([[1.0, 0, 0, -0.5]] * 2, ValueError, "between 0 and 1, got -0.5"),
        ([[torch.nan, 0, 0, 0]] * 2, ValueError, "between 0 and 1, got nan"),
    ],
)
def test_invalid_target_raises(loss_class, target, error_class, message):
    with pytest.raises(error_class, match=message):
        loss_class()(*sample_inputs(loss_class, 2), torch.tensor(target))


def test_invalid_one_vs_all_inputs_raise_value_error():
    logits, labels = torch.zeros(2, 2, 3), torch.tensor([0, 1])
    with pytest.raises(ValueError, match="got -1"):
        OVALoss()(logits, labels - 1)
    with pytest.raises(ValueError, match=r"weight must have shape \(3\)"):
        OVALoss(weight=torch.ones(1))(logits, labels)
    with pytest.raises(ValueError, match="at least 2 classes"):
        OVALoss()(logits[..., :1], labels)
    with pytest.raises(ValueError, match="edge_logits"):
        EdgeOVALoss()(logits, logits[:1], labels)
