"""Each test of a method fails if the method's own idea is switched off or negated."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from sklearn.svm import SVC
from torch.testing import assert_close

from ossdg_components import SmallConvNet, freeze_stages, mk_mmd_loss
from ossdg_components.methods import (
    ATI,
    DAN,
    DANN,
    DFRODA,
    OSBP,
    AdaBN,
    GroupLassoCoder,
    OneVsOneHead,
    OpenSetClassifier,
    OVANet,
)
from ossdg_components.methods.registry import find_method
from ossdg_components.training import make_settings
from tests.support.loss_reference import compute_entropy, compute_mean, compute_ova
from tests.support.training_data import TensorData, build_feature_classifier, train_on_batch

WIDTH = 12


def sample_clusters(labels, noise=0.5):
    """The label -1 has the last axis."""
    return 4 * torch.eye(WIDTH)[labels] + noise * torch.randn(len(labels), WIDTH)


@pytest.fixture
def batch():
    labels = torch.arange(48) % 3
    return sample_clusters(labels), labels, sample_clusters(labels) + 2 * torch.randn(WIDTH)


def assert_gradient_is_reversed(loss, plain_loss, reversed_weight, plain_weight, scale):
    weights = reversed_weight, plain_weight
    reversed_gradient, plain_gradient = torch.autograd.grad(plain_loss, weights)
    assert reversed_gradient.abs().max() > 1e-3
    assert_close(loss, plain_loss)
    assert_close(torch.autograd.grad(loss, weights), (-scale * reversed_gradient, plain_gradient))


def test_dan_reduces_the_discrepancy_between_the_domains(batch):
    discrepancies = []
    for options in (DAN.Options(width=16), DAN.Options(weight=0, width=16)):
        method = train_on_batch(DAN(build_feature_classifier(WIDTH, 3), options), *batch)
        features = [method.classifier.apply_head(rows)[0] for rows in batch[::2]]
        discrepancies.append(mk_mmd_loss(*features, estimator="biased"))
    assert discrepancies[0] < discrepancies[1] / 3


@pytest.mark.parametrize(("progress", "scale"), [(0.0, 0.0), (0.1, 0.462117), (1.0, 0.999909)])
def test_dann_ramps_only_the_reversed_gradient(batch, progress, scale):
    method = DANN(build_feature_classifier(WIDTH, 3), DANN.Options(width=8, discriminator_width=8))
    method.progress.fill_(progress)
    head, discriminator = method.classifier.head, method.discriminator
    log_odds = discriminator(head[:-1](torch.cat(batch[::2])))[:, 0]
    plain_loss = F.binary_cross_entropy_with_logits(log_odds, (torch.arange(96) < 48).float())
    weights = head[0].weight, discriminator[0].weight
    assert_gradient_is_reversed(method(*batch)["domain"], plain_loss, *weights, scale)


def test_osbp_reverses_the_gradient_before_the_last_layer(batch):
    method = OSBP(build_feature_classifier(WIDTH, 3), OSBP.Options(width=8))
    head = method.classifier.head
    unknown = head(batch[2]).softmax(1)[:, 3]
    plain_loss = F.binary_cross_entropy(unknown, torch.full_like(unknown, 0.5))
    loss = method(*batch)["boundary"]
    assert_gradient_is_reversed(loss, plain_loss, head[3].weight, head[-1].weight, 1.0)


def test_ovanet_trains_the_scores_head_on_the_source_and_the_target(batch):
    method = OVANet(build_feature_classifier(WIDTH, 3, "ova"))
    train_on_batch(method, *batch, step_count=3)
    source, labels, target = batch
    head, losses = method.classifier.scorer, method(*batch)
    assert_close(head.linear.weight.norm(dim=1), torch.ones(6))
    assert not head.linear.bias.any()
    with torch.no_grad():
        ova = compute_mean(map(compute_ova, head(source), labels, strict=True))
        entropy = compute_mean(map(compute_entropy, head(target).mT.flatten(0, 1)))
    assert losses["ova"].item() == pytest.approx(0.5 * ova, rel=1e-5)
    assert losses["entropy"].item() == pytest.approx(0.1 * entropy, rel=1e-5)
    assert torch.autograd.grad(losses["entropy"], head.linear.weight)[0].any()


def test_source_unknowns_become_a_class_and_otherwise_confidence_decides():
    labels = torch.arange(48) % 3 - 1
    source, method = sample_clusters(labels), DAN(build_feature_classifier(WIDTH, 2))
    method.before_training(TensorData(source, labels))
    classifier = train_on_batch(method, source, labels, source, step_count=20).classifier
    assert torch.equal(classifier(source).labels, labels)

    method.before_training(TensorData(source, labels.abs()))
    prediction = classifier(0.2 * torch.randn(100, WIDTH))
    is_unconfident = prediction.logits.softmax(1).amax(1) < 0.8
    assert 0 < is_unconfident.sum() < 100
    assert torch.equal(prediction.labels == -1, is_unconfident)


@pytest.mark.parametrize("name", ["dan", "dann", "adabn"])
@pytest.mark.parametrize("preset", ["quick", "paper"])
def test_only_quick_weights_the_unknown_class_as_one_class(name, preset):
    spec, labels = find_method(name), torch.tensor([0, -1, -1, -1])  # class 1 is absent
    options = getattr(make_settings(name, preset), spec.options_section)
    method, logits = spec.build(OpenSetClassifier(SmallConvNet(), 2), options), torch.randn(4, 3)
    losses = F.cross_entropy(logits, torch.tensor([0, 2, 2, 2]), reduction="none")
    expected = (losses[0] + losses[1:].mean()) / 2 if preset == "quick" else losses.mean()
    assert_close(method.compute_cross_entropy(logits, labels), expected)


def test_adabn_quick_freezes_every_weight_of_its_backbone():
    settings = make_settings("adabn", "quick")
    model = freeze_stages(
        timm.create_model(settings.backbone, num_classes=0), settings.frozen_stages
    )
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("frozen_batch_norm", [False, True])
def test_adabn_normalises_each_domain_by_its_own_statistics(frozen_batch_norm):
    model, source = SmallConvNet(), torch.randn(12, 3, 16, 16) - 1
    target = 3 * torch.randn(11, 3, 16, 16) + torch.linspace(0, 1, 11).view(-1, 1, 1, 1)
    (convolution, norm, _), data = (
        model.stages[0],
        TensorData(source, torch.arange(12) % 2, target, 8),
    )
    method = AdaBN(OpenSetClassifier(model, 2, frozen_batch_norm=frozen_batch_norm))
    method.before_training(data)
    source_mean = convolution(source).mean((0, 2, 3))
    assert_close(norm.running_mean, source_mean * frozen_batch_norm)
    assert norm.training != frozen_batch_norm
    method.eval().after_training(data)
    variance, mean = torch.var_mean(convolution(target), (0, 2, 3))
    assert_close(norm.running_mean, mean)
    assert_close(norm.running_var, variance, atol=0, rtol=0.05)
    assert (norm.training, norm.momentum) == (False, 0.1)


def test_adabn_rejects_a_backbone_without_batch_norm():
    with pytest.raises(ValueError, match="needs a backbone with BatchNorm layers"):
        AdaBN(OpenSetClassifier(timm.create_model("test_vit", num_classes=0), 2))
    with pytest.raises(ValueError, match="AdaBN needs images"):
        AdaBN(build_feature_classifier(WIDTH, 2))


@pytest.mark.parametrize("class_count", [2, 4])
def test_one_vs_one_head_predicts_as_the_svm(class_count):
    labels = torch.arange(80) % class_count
    source, queries = sample_clusters(labels, 1.5), sample_clusters(labels, 1.5)
    top_logits, classes = OneVsOneHead(WIDTH, class_count).fit(source, labels, 0.1)(queries).max(1)
    expected = torch.tensor(SVC(C=0.1, kernel="linear").fit(source, labels).predict(queries))
    assert (top_logits > 0).sum() > 70
    assert torch.equal(classes[top_logits > 0], expected[top_logits > 0])


def test_ati_round_matches_the_reference_and_omits_outliers():
    labels = torch.arange(30) % 3
    source, target = sample_clusters(labels).double(), sample_clusters(labels).double() + 0.5
    target[0] += 20
    means = np.stack([source[labels == label].mean(0) for label in range(3)])
    distances = np.linalg.norm(target.numpy()[:, None] - means, axis=2)
    is_kept = distances.min(1) <= (distances.min() + distances.max()) / 2
    assert is_kept.sum() == 29
    assigned = means[distances.argmin(1)][is_kept]
    offsets = target.numpy()[is_kept] - assigned
    mapping = np.eye(WIDTH) + np.linalg.lstsq(assigned, offsets, rcond=1e-10)[0]
    method = ATI(build_feature_classifier(WIDTH, 3), ATI.Options(rounds=1))
    expected = 0.34 * source + 0.66 * source @ torch.tensor(mapping)
    assert_close(method.transform_source(source, labels, target), expected)


@pytest.mark.parametrize("lowest_label", [-1, 0])
def test_ati_adapts_when_each_class_moves_towards_another(lowest_label):
    labels, margins = torch.arange(144) % (3 - lowest_label) + lowest_label, []
    source = sample_clusters(labels, 0.3) + 3
    target = sample_clusters(labels, 0.1) + 0.6 * sample_clusters(labels.roll(1), 0.3) + 3
    for rounds in (4, 0):
        options = ATI.Options(rounds=rounds, width_fraction=1.0, svm_penalty=1.0)
        method = ATI(build_feature_classifier(WIDTH, 3), options).eval()
        method.after_training(TensorData(source, labels, target))
        margins.append(method.classifier.compute_outputs(target)[range(144), labels].mean())
        if rounds:
            assert (method.classifier(target).labels == labels).float().mean() > 0.8
            outlier = sample_clusters([10 if lowest_label == 0 else -1], 0) + 3
            assert method.classifier(outlier).labels == -1
    assert margins[0] > margins[1] + 0.1


@pytest.mark.parametrize("svm_image_count", [None, 100])
def test_ati_ignores_the_source_size_only_with_svm_image_count(svm_image_count):
    labels, logits = torch.arange(24) % 3, []
    source, target = sample_clusters(labels) + 3, sample_clusters(labels) + 3
    options = ATI.Options(
        rounds=0, width_fraction=1.0, svm_penalty=1e-6, svm_image_count=svm_image_count
    )
    for copy_count in (1, 4):
        method = ATI(build_feature_classifier(WIDTH, 3), options).eval()
        method.after_training(
            TensorData(source.repeat(copy_count, 1), labels.repeat(copy_count), target)
        )
        logits.append(method.classifier.compute_outputs(target))
    assert torch.allclose(*logits, atol=0.02) == (svm_image_count is not None)


def test_group_lasso_satisfies_its_optimality_conditions():
    coder, features = GroupLassoCoder(40, 2, 1.5).double(), torch.randn(50, 40).double()
    coder.set_bases(F.normalize(torch.randn(4, 40).double()))
    codes = coder(features)
    gradients = (2 * (features - codes @ coder.bases) @ coder.bases.T).view(-1, 2)
    groups = codes.view(-1, 2)
    is_zero = groups.norm(dim=1) == 0
    assert 0 < is_zero.sum() < len(groups)
    assert (gradients[is_zero].norm(dim=1) <= 1.5).all()
    assert_close(gradients[~is_zero], 1.5 * F.normalize(groups[~is_zero]), atol=1e-4, rtol=0)


def test_d_froda_rejects_the_targets_private_subspace():
    basis, labels = torch.linalg.qr(torch.randn(WIDTH, WIDTH))[0], torch.arange(120) % 4
    centres = torch.cat((basis[:2], -basis[:2], basis[2:4], -basis[2:4]))
    source = centres[labels] + 0.03 * torch.randn(120, WIDTH)
    target = centres[torch.arange(120) % 8] + 0.03 * torch.randn(120, WIDTH)
    expected, accuracies = torch.tensor([0, 1, 2, 3, -1, -1, -1, -1]).repeat(15), []
    for unknown_ratio in (0.2, 1e-6):
        options = DFRODA.Options(rank=2, rounds=10, unknown_ratio=unknown_ratio)
        method = DFRODA(build_feature_classifier(WIDTH, 4), options).eval()
        method.after_training(TensorData(source, labels, target))
        accuracies.append((method.classifier(target).labels == expected).float().mean())
    assert accuracies[0] == 1 > 0.7 > accuracies[1]


@pytest.mark.parametrize(("class_count", "expected_rank"), [(3, 3), (8, WIDTH // 2)])
def test_d_froda_without_a_rank_uses_the_class_count(class_count, expected_rank):
    labels, options = torch.arange(48) % class_count, DFRODA.Options(rank=None, rounds=1)
    method = DFRODA(build_feature_classifier(WIDTH, class_count), options)
    coder, _ = method.factorize(sample_clusters(labels), labels, sample_clusters(labels))
    assert coder.rank == expected_rank


def test_d_froda_rounds_and_label_term_lower_their_errors():
    labels = torch.arange(90) % 3
    source, target = (F.normalize(sample_clusters(y, 1.5)).double() for y in (labels, labels + 2))

    def compute_errors(**options):
        method = DFRODA(build_feature_classifier(WIDTH, 3), DFRODA.Options(rank=3, **options))
        coder, codes = method.factorize(source, labels, target)
        assert coder.bases.norm(dim=1).max() <= 1 + 1e-9
        one_hot = F.one_hot(labels).double()
        label_error = (codes @ torch.linalg.pinv(codes) @ one_hot - one_hot).square().sum()
        return (coder(target) @ coder.bases - target).square().sum(), label_error

    target_error, label_error = compute_errors(rounds=10)
    assert target_error < 0.7 * compute_errors(rounds=0)[0]
    assert label_error < 0.8 * compute_errors(rounds=10, label_weight=0)[1]
