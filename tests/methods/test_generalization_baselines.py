"""Each test of a method fails if the method's own idea is switched off or negated."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ossdg_components import SmallConvNet, entropy_score
from ossdg_components.methods import ADA, L2D, CrossMatch, OneRing, OpenSetClassifier
from tests.support import baseline_reference as reference
from tests.support.loss_reference import compute_entropy, compute_mean, compute_ova, compute_softmax
from tests.support.training_data import TensorData, build_feature_classifier, train_on_batch

ASCENT = {"step_size": 3.0, "step_count": 3}


@pytest.fixture
def data():
    labels = torch.arange(6) % 3
    return TensorData(torch.eye(3)[labels, :, None, None] + torch.rand(6, 3, 20, 20), labels)


@pytest.fixture
def classifier(data):
    method = ADA(OpenSetClassifier(SmallConvNet(), 3, example_input=data.source))
    for norm in (stage[1] for stage in method.classifier.encoder.model.stages):
        norm.momentum = 1.0
    return train_on_batch(method, data.source, data.labels, step_count=2, lr=0.001).classifier


def run_rounds(method, data, step_count=2):
    method.train().before_training(data)
    for data.step in range(step_count):
        method.before_step(data)
    assert method.training
    return method.eval()


def compute_pool_logits(method):
    return method.classifier.compute_outputs(method.pool.inputs.float())


def test_ada_trains_on_images_with_a_higher_loss(classifier, data):
    state = copy.deepcopy(classifier.state_dict())
    method = run_rounds(ADA(classifier, ADA.Options(**ASCENT)), data)
    assert_close(classifier.state_dict(), state, atol=0, rtol=0)
    source_loss = F.cross_entropy(classifier.compute_outputs(data.source), data.labels)
    assert F.cross_entropy(compute_pool_logits(method), method.pool.labels) > 1.2 * source_loss
    assert method(data.source.repeat(5, 1, 1, 1), data.labels.repeat(5))["ce"] > 1.05 * source_loss


@pytest.mark.parametrize(("limit", "sizes"), [(100, [0, 6, 18, 18]), (4, [0, 4, 8, 8])])
def test_ada_doubles_its_images_up_to_the_limit_within_the_pixel_range(
    classifier, data, limit, sizes
):
    method = ADA(classifier, ADA.Options(step_size=1e4, step_count=1, images_per_round=limit))
    for data.step, size in enumerate(sizes):
        method.before_step(data)
        assert len(method.pool) == size
    assert (method.pool.inputs.min(), method.pool.inputs.max()) == (-1, 3)


def test_me_ada_raises_the_entropy(classifier, data):
    entropies = []
    for weight in (10.0, 0.0):
        options = ADA.Options(entropy_weight=weight, step_size=0.3, step_count=3)
        logits = compute_pool_logits(run_rounds(ADA(classifier, options), data))
        entropies.append(entropy_score(logits).mean())
    assert entropies[0] > entropies[1] + 0.02


def test_ascent_objectives_match_their_formulas(classifier):
    method = CrossMatch(classifier, CrossMatch.Options(entropy_weight=10)).requires_grad_(False)
    pooled, label = torch.randn(1, 128), torch.tensor([1])
    logits, accepted = classifier.head(pooled)[0], method.binary_head(pooled).softmax(1)[0, 1]
    expected = -math.log(compute_softmax(logits)[1]) + 10 * compute_entropy(logits)
    assert method.compute_objective(pooled, label).item() == pytest.approx(expected, rel=1e-5)
    expected = -accepted[1].log() + (1 - accepted[0]).log() + (1 - accepted[2]).log()
    assert_close(method.compute_unknown_objective(pooled, label)[0], expected)


@pytest.mark.parametrize("augments_known", [False, True])
def test_crossmatch_generates_images_that_every_class_rejects(classifier, data, augments_known):
    options = CrossMatch.Options(**ASCENT, augments_known=augments_known)
    method = run_rounds(CrossMatch(classifier, options), data)
    assert (len(method.pool), len(method.unknown_pool)) == (6 * augments_known, 6)
    source_acceptance, unknown_acceptance = (
        method.binary_head(classifier.encoder(images).pooled).softmax(1)[:, 1].mean()
        for images in (data.source, method.unknown_pool.inputs.float())
    )
    assert unknown_acceptance < source_acceptance - 0.02


@torch.no_grad()
def test_crossmatch_losses_match_the_reference(classifier, data):
    method = CrossMatch(classifier, CrossMatch.Options(consistency_weight=3)).eval()
    method.unknown_pool.add(torch.randn(1, 3, 20, 20), torch.tensor([0]))
    losses = {name: loss.item() for name, loss in method(data.source, data.labels).items()}
    source, unknown = (
        classifier.encoder(images).pooled
        for images in (data.source, method.unknown_pool.inputs.float())
    )
    pairs, probabilities = method.binary_head(unknown)[0].T, classifier.head(unknown)[0].softmax(0)
    distances = (pairs.softmax(1) - torch.stack((1 - probabilities, probabilities), 1)).square()
    expected = {
        "ce": F.cross_entropy(classifier.head(source), data.labels).item(),
        "ova": compute_mean(map(compute_ova, method.binary_head(source), data.labels, strict=True)),
        "entropy": sum(map(compute_entropy, pairs)),
        "consistency": 3 * distances.sum().item(),
    }
    assert losses == pytest.approx(expected, rel=1e-4)


def compute_l2d_terms(method, images, restyled):
    """Return z, z+, e and v in eval mode."""
    pooled, restyled_pooled = (method.classifier.encoder(x).pooled for x in (images, restyled))
    means, generated = (method.classifier.head[:2](rows) for rows in (pooled, restyled_pooled))
    log_variances = method.log_variance_head(pooled)
    return means, generated, lambda rows: (means - rows) ** 2 / log_variances.exp(), log_variances


@torch.no_grad()
def test_l2d_network_losses_match_the_reference(classifier, data):
    method = L2D(classifier, L2D.Options(width=8)).double().eval()
    images, labels = data.source.double(), data.labels.repeat(2)
    torch.manual_seed(1)
    losses = {name: loss.item() for name, loss in method(images, data.labels).items()}
    torch.manual_seed(1)
    *views, compute_errors, log_variances = compute_l2d_terms(
        method, images, method.generator(images)
    )
    embeddings = torch.cat(views)
    assert losses == pytest.approx(
        {
            "ce": F.cross_entropy(classifier.head[2](embeddings), labels).item(),
            "ova": compute_mean(
                map(compute_ova, method.binary_head(embeddings), labels, strict=True)
            ),
            "contrastive": reference.compute_supervised_contrastive(embeddings, labels),
            "likelihood": (compute_errors(views[1]) + log_variances).mean().item(),
        }
    )
    noisy, means, log_variances = method.train().embed_views(images, images)
    assert ((noisy[:6] - means) / (log_variances / 2).exp()).std() == pytest.approx(0.2, rel=0.3)


def test_l2d_generator_descends_its_reference_losses(classifier, data):
    method = L2D(classifier, L2D.Options(width=8)).double().eval()
    method.before_training(data)
    assert method.generator.mean[0] == method.generator.std[0] == 0.25
    images, labels = data.source.double(), data.labels

    def compute_losses():
        torch.manual_seed(1)
        return method.forward_generator(images, labels)

    restyled = method.generator(images, resample=False)
    means, generated, compute_errors, _ = compute_l2d_terms(method, images, restyled)
    torch.manual_seed(1)
    differences = compute_errors(generated[torch.randperm(6)]) - compute_errors(generated)
    expected = {
        "mmd": reference.compute_class_mmd(means, generated, labels, labels, "biased"),
        "information": 0.1 * 0.5 * differences.sum(1).mean(),
    }
    assert_close(losses := compute_losses(), expected)
    sum(losses.values()).backward()
    method.build_optimizers()["generator"].step()
    assert sum(compute_losses().values()) < sum(losses.values())


def test_onering_makes_unknown_the_second_choice():
    labels = torch.arange(60) % 3
    features = 4 * torch.eye(8)[labels] + 0.3 * torch.randn(60, 8)
    method = train_on_batch(OneRing(build_feature_classifier(8, 3)), features, labels, lr=0.05)
    ranking = method.classifier.compute_outputs(features).topk(2).indices
    assert ranking.tolist() == [[label, 3] for label in labels.tolist()]
    assert method.classifier(features[:3].mean(0, keepdim=True)).labels == -1
    assert_close(method.classifier.head.weight.norm(dim=1), torch.ones(4))
