import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck
from torch.testing import assert_close

from ossdg_components import (
    ClassBalanceLoss,
    EdgeOVALoss,
    EntropyWeightedConsistency,
    FeatureKDLoss,
    KnownAwareLoss,
    MultiBinaryHead,
    OVALoss,
    entropy_score,
)
from ossdg_components.losses import balance, targets
from tests.support import loss_reference as reference

WEIGHTINGS = ["entropy", "printed", "confidence"]


def sample_logits(*shape):
    return 3 * torch.randn(shape, dtype=torch.float64)


def flatten_positions(logits):
    return logits.movedim(1, -1).flatten(0, -2)


def assert_mean_equals(loss, sample_losses):
    assert loss.item() == pytest.approx(reference.compute_mean(sample_losses), rel=1e-8, abs=1e-12)


@given(batch_size=st.integers(1, 5), class_count=st.integers(2, 5), seed=st.integers(0, 999))
def test_one_vs_all_losses_match_their_equations(batch_size, class_count, seed):
    torch.manual_seed(seed)
    images, edges = sample_logits(2, batch_size, 2, class_count)
    labels = torch.randint(class_count, (batch_size,))
    assert_mean_equals(
        OVALoss()(images, labels), map(reference.compute_ova, images, labels, strict=True)
    )
    expected = map(reference.compute_edge_ova, images, edges, labels, strict=True)
    assert_mean_equals(EdgeOVALoss()(images, edges, labels), expected)


@given(
    batch_size=st.integers(1, 4),
    class_count=st.integers(2, 5),
    positions=st.sampled_from([(), (3,), (1, 1), (2, 3), (2, 1, 2)]),
    seed=st.integers(0, 999),
)
def test_kase_losses_match_their_equations(batch_size, class_count, positions, seed):
    torch.manual_seed(seed)
    student, teacher = sample_logits(2, batch_size, class_count, *positions)
    labels = torch.randint(-1, class_count, (batch_size, *positions))
    student_rows, teacher_rows = flatten_positions(student), flatten_positions(teacher)
    expected = reference.compute_known_aware(student_rows, labels.flatten())
    assert_mean_equals(KnownAwareLoss()(student, labels), [expected])
    assert_mean_equals(ClassBalanceLoss()(student), [reference.compute_class_balance(student_rows)])
    for weighting in WEIGHTINGS:
        expected = [
            reference.compute_consistency(*rows, weighting)
            for rows in zip(student_rows, teacher_rows, strict=True)
        ]
        losses = EntropyWeightedConsistency(weighting=weighting, reduction="none")(student, teacher)
        assert_close(losses, student.new_tensor(expected).view(labels.shape))
        loss = EntropyWeightedConsistency(weighting=weighting)(student, teacher)
        assert_mean_equals(loss, expected)


@pytest.mark.parametrize("positions", [(), (2, 3)])
def test_feature_kd_matches_its_equation(positions):
    student, teacher = sample_logits(2, 3, 4, *positions)
    rows = (flatten_positions(features) / 2 for features in (student, teacher))
    expected = map(reference.compute_kl_divergence, *rows, strict=True)
    assert_mean_equals(FeatureKDLoss(2.0)(student, teacher), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("layout", "convert"),
    [
        ("NCHW", lambda maps: maps),
        ("NHWC", lambda maps: maps.movedim(1, -1)),
        ("NCL", lambda maps: maps.flatten(2)),
        ("NLC", lambda maps: maps.flatten(2).mT),
        ("LNC", lambda maps: maps.flatten(2).permute(2, 0, 1)),
        ("NCDHW", lambda maps: maps.unflatten(3, (2, 2))),
        ("NDHWC", lambda maps: maps.unflatten(3, (2, 2)).movedim(1, -1)),
    ],
)
def test_feature_kd_is_equal_in_every_layout(layout, convert, reduction):
    student, teacher = sample_logits(2, 3, 4, 4, 4)
    loss = FeatureKDLoss(layout=layout, reduction=reduction)(convert(student), convert(teacher))
    assert_close(loss, FeatureKDLoss(reduction=reduction)(student, teacher))


def test_feature_kd_excludes_prefix_tokens():
    student, teacher = sample_logits(2, 3, 7, 4)
    loss = FeatureKDLoss(layout="NLC", num_prefix_tokens=2)(student, teacher)
    assert_close(loss, FeatureKDLoss(layout="NLC")(student[:, 2:], teacher[:, 2:]))


@pytest.mark.parametrize(
    "shape", [(7, 7, 768), (56, 56, 96), (16, 16, 6), (7, 10, 768), (197, 12), (4, 2, 2, 2)]
)
def test_feature_kd_requires_a_layout_for_an_ambiguous_shape(shape):
    features = torch.zeros(1, *shape)
    with pytest.raises(ValueError, match="layout must be given"):
        FeatureKDLoss()(features, features)


@pytest.mark.parametrize("shape", [(56, 80, 96), (64, 56, 80), (24, 78, 96)])
def test_feature_kd_warns_if_both_layouts_are_plausible(shape):
    student, teacher = torch.randn(2, 1, *shape)
    with pytest.warns(UserWarning, match=f"read as 'NCHW', with {shape[0]} channels"):
        loss = FeatureKDLoss()(student, teacher)
    assert_close(loss, FeatureKDLoss(layout="NCHW")(student, teacher))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(512, 7, 7), (64, 64, 64), (256, 56, 80), (256, 4, 32)])
def test_feature_kd_reads_channels_first_maps_by_default(shape):
    student, teacher = torch.randn(2, 1, *shape)
    assert_close(FeatureKDLoss()(student, teacher), FeatureKDLoss(layout="NCHW")(student, teacher))


def test_gradients_match_finite_differences():
    labels, teacher = torch.tensor([0, 2, 1]), sample_logits(3, 4, 2, 2)
    probabilities = torch.rand(3, 4, dtype=torch.float64) / 4
    rows, images, edges, maps = (
        sample_logits(*shape).requires_grad_()
        for shape in ((3, 4), (3, 2, 4), (3, 2, 4), (3, 4, 2, 2))
    )
    for target in (labels, probabilities):
        assert gradcheck(OVALoss(), (images, target))
        assert gradcheck(EdgeOVALoss(), (images, edges, target))
    assert gradcheck(KnownAwareLoss(), (rows, labels - 1))
    assert gradcheck(KnownAwareLoss(), (rows, probabilities))
    assert gradcheck(FeatureKDLoss(2.0), (maps, teacher))
    assert gradcheck(ClassBalanceLoss(), maps)
    assert gradcheck(entropy_score, rows)
    assert gradcheck(MultiBinaryHead(4, 3).double(), rows)
    unweighted = EntropyWeightedConsistency(weighting="confidence", min_confidence=0.0)
    assert gradcheck(unweighted, (maps, teacher))


@pytest.mark.parametrize("weighting", ["entropy", "printed"])
def test_consistency_weight_has_no_gradient(weighting):
    student, teacher = sample_logits(4, 3).requires_grad_(), sample_logits(4, 3)
    weights = [
        reference.compute_consistency_weight(row, row, weighting) for row in student.detach()
    ]
    squared_errors = (student.softmax(1) - teacher.softmax(1)).square().mean(1)
    expected = (student.new_tensor(weights) * squared_errors).mean()
    loss = EntropyWeightedConsistency(weighting=weighting)(student, teacher)
    assert_close(torch.autograd.grad(loss, student), torch.autograd.grad(expected, student))


@pytest.mark.parametrize("criterion", [FeatureKDLoss(), EntropyWeightedConsistency()])
def test_teacher_has_no_gradient(criterion):
    student, teacher = sample_logits(4, 3).requires_grad_(), sample_logits(4, 3).requires_grad_()
    criterion(student, teacher).backward()
    assert student.grad.any()
    assert teacher.grad is None


def test_multi_binary_head_is_one_linear_classifier_per_class():
    head, pooled = MultiBinaryHead(5, 3), torch.randn(4, 5)
    for k in range(3):
        weight, bias = head.linear.weight[[k, 3 + k]], head.linear.bias[[k, 3 + k]]
        assert_close(head(pooled)[:, :, k], pooled @ weight.T + bias)


@pytest.mark.parametrize("target", [[0], [[1.0, 0.0]]])
def test_log_odds_of_minus_40_give_loss_40_and_gradient_1(target):
    logits = torch.tensor([[[40.0, 99.0], [0.0, 0.0]]], requires_grad=True)
    loss = OVALoss()(logits, torch.tensor(target))
    loss.backward()
    assert loss.item() == pytest.approx(40)
    assert logits.grad[0, :, 0].tolist() == pytest.approx([1, -1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_logits_give_finite_losses_and_gradients(dtype):
    logits = (10_000 * torch.randn(6, 2, 3).sign()).to(dtype).requires_grad_()
    (student, teacher), labels = logits.unbind(1), torch.tensor([0, 1, 2, 0, 1, 2])
    for loss in (
        OVALoss()(logits, labels),
        OVALoss(label_smoothing=0.1)(logits, labels),
        EdgeOVALoss()(logits, -logits, labels),
        FeatureKDLoss()(student, teacher),
        KnownAwareLoss()(student, labels - 1),
        KnownAwareLoss(label_smoothing=0.1)(student, labels - 1),
        ClassBalanceLoss()(student[:1]),
        EntropyWeightedConsistency()(student, teacher),
        entropy_score(student).sum(),
    ):
        assert loss.isfinite()
        assert torch.autograd.grad(loss, logits, retain_graph=True)[0].isfinite().all()


@pytest.mark.parametrize("margin", [5.0, 22.0, 24.0, 40.0, 200.0])
def test_class_balance_is_exact_for_a_rare_class(margin):
    logits = torch.tensor([[margin, 0.0, margin - 1], [margin, 0.5, margin]], requires_grad=True)
    float64_logits = logits.detach().double().requires_grad_()
    loss, expected = ClassBalanceLoss()(logits), -float64_logits.softmax(1).mean(0).log().mean()
    assert_close(
        (loss, *torch.autograd.grad(loss, logits)),
        (expected, *torch.autograd.grad(expected, float64_logits)),
        check_dtype=False,
        atol=1e-6,
        rtol=1e-5,
    )


@pytest.mark.parametrize("target", [[0, -1], [[1.0, 0, 0, 0], [0, 0, 0, 0]]])
def test_masked_class_adds_no_loss(target):
    logits = sample_logits(2, 3)
    masked = torch.cat((logits, torch.full((2, 1), -torch.inf)), 1).requires_grad_()
    loss = KnownAwareLoss(unknown_weight=4.0)(masked, torch.tensor(target))
    assert_close(loss, KnownAwareLoss(unknown_weight=3.0)(logits, torch.tensor([0, -1])))
    assert_close(entropy_score(masked) * math.log(4), entropy_score(logits) * math.log(3))
    for value in (loss, entropy_score(masked).sum()):
        assert torch.autograd.grad(2**16 * value, masked)[0].isfinite().all()  # loss scaling


@pytest.mark.parametrize("labels", [[0, -1, 2, -1], [0, 1, 2, 0], [-1] * 4])
def test_accelerator_paths_equal_cpu_paths(labels, monkeypatch):
    def compute_losses_and_gradients():
        losses = (
            KnownAwareLoss()(logits[:, 0], labels),
            ClassBalanceLoss()(logits),
            OVALoss()(logits, labels.abs()),
        )
        return losses, [torch.autograd.grad(loss, logits) for loss in losses]

    logits, labels = sample_logits(4, 2, 3).requires_grad_(), torch.tensor(labels)
    expected = compute_losses_and_gradients()
    for module in (balance, targets):
        monkeypatch.setattr(module, "is_readable_without_sync", lambda _: False)
    assert_close(compute_losses_and_gradients(), expected)


@pytest.mark.parametrize("labels", [[0, 1], [-1, -1], []])
def test_term_without_samples_is_zero_and_differentiable(labels):
    logits = sample_logits(len(labels), 3).requires_grad_()
    loss = KnownAwareLoss()(logits, torch.tensor(labels, dtype=torch.int64))
    loss.backward()
    assert loss.item() == pytest.approx(reference.compute_known_aware(logits.detach(), labels))
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("loss_class", [FeatureKDLoss, EntropyWeightedConsistency])
def test_reductions_of_losses_with_a_teacher(loss_class):
    student, teacher = sample_logits(2, 3, 4, *((2, 5) if loss_class is FeatureKDLoss else ()))
    losses = loss_class(reduction="none")(student, teacher)
    assert_close(losses, torch.stack([loss_class()(student[[i]], teacher[[i]]) for i in range(3)]))
    assert_close(loss_class(reduction="sum")(student, teacher), losses.sum())
    assert loss_class()(student[:0], teacher[:0]) == 0


@pytest.mark.parametrize(
    ("criterion", "shapes", "message"),
    [
        (FeatureKDLoss(), [(2, 3, 2, 2), (2, 3, 1, 1)], "teacher must have"),
        (FeatureKDLoss(layout="NLC"), [(2, 3, 2, 2)] * 2, r"shape \(B, L, C\)"),
        (FeatureKDLoss(layout="NHWC"), [(2, 3, 2, 1)] * 2, "at least 2 channels"),
        (FeatureKDLoss(layout="NLC", num_prefix_tokens=3), [(2, 3, 2)] * 2, "3 prefix tokens"),
        (EntropyWeightedConsistency(), [(2, 3), (1, 3)], "teacher_logits"),
        (EntropyWeightedConsistency(), [(2, 3, 2, 2), (2, 3, 1, 1)], "teacher_logits"),
        (ClassBalanceLoss(), [(2, 1)], "at least 2 classes"),
        (ClassBalanceLoss(), [(2, 2, 0, 2)], "at least one sample"),
    ],
)
def test_invalid_shapes_raise_value_error(criterion, shapes, message):
    with pytest.raises(ValueError, match=message):
        criterion(*(torch.zeros(shape) for shape in shapes))


@pytest.mark.parametrize(
    ("module_class", "options", "message"),
    [
        (OVALoss, {"reduction": "avg"}, "reduction"),
        (OVALoss, {"label_smoothing": 2}, "label_smoothing"),
        (OVALoss, {"weight": torch.tensor([1.0, -1.0])}, "weight must hold finite"),
        (FeatureKDLoss, {"layout": "BCHW"}, "layout"),
        (FeatureKDLoss, {"num_prefix_tokens": 1}, "num_prefix_tokens"),
        (MultiBinaryHead, {"in_features": 4, "num_classes": 1}, "num_classes"),
    ],
)
def test_invalid_options_raise_value_error(module_class, options, message):
    with pytest.raises(ValueError, match=message):
        module_class(**options)
