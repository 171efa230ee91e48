"""The Mahalanobis, name and combined scores, the linear head, and the calibrator."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import ossdg_components as oc
from ossdg_components.openset.folds import Folds, Sample
from ossdg_components.openset.names import compute_noun_log_weights, compute_noun_margin

NUM_FEATURES = 48


class Clusters:
    """Classes around one common direction, as a pretrained encoder's are."""

    def __init__(self, class_count, separation=0.25, noise=0.02):
        self.common = F.normalize(torch.randn(NUM_FEATURES), dim=0)
        self.directions = F.normalize(torch.randn(class_count, NUM_FEATURES))
        self.centers, self.noise = self.common + separation * self.directions, noise

    def draw(self, counts):
        labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        return self.centers[labels] + self.noise * torch.randn(len(labels), NUM_FEATURES), labels


def compute_rejected_fraction(score, features, threshold=0.5):
    return (score(features) >= threshold).float().mean().item()


def test_mahalanobis_matches_float64_formula():
    source, queries = torch.randn(9, 5), torch.randn(6, 5)
    labels = torch.tensor([0, 0, 0, 0, 1, 1, 3, 3, 3])
    groups = [F.normalize(source.double())[labels == label] for label in (0, 1, 3)]
    covariance = sum(group.T.cov(correction=0) for group in groups) / 3
    precision = (covariance + (0.25 + 5 / 9) * covariance.trace() / 5 * torch.eye(5)).inverse()
    square_sums = [(group - group.mean(0)).square().sum() for group in groups]
    pooled = sum(square_sums) / 6

    def compute_distance(query, group, square_sum):
        residual, variance = query - group.mean(0), (square_sum / pooled + 4) / (len(group) + 3)
        return math.sqrt(residual @ precision @ residual / (1 + 1 / len(group)) / variance.sqrt())

    expected = [
        min(compute_distance(query, *pair) for pair in zip(groups, square_sums, strict=True))
        for query in F.normalize(queries.double())
    ]
    actual = oc.MahalanobisScore().fit(source, labels)(queries)
    assert actual.tolist() == pytest.approx(expected, rel=1e-4)


def test_name_score_matches_float64_formula():
    names, nouns, rejects, queries = (
        F.normalize(torch.randn(n, 8).double()) for n in (3, 20, 2, 5)
    )
    kept = sorted(nouns, key=lambda noun: max(names @ noun))[:18]

    def compute_log_sum(query, texts):
        return math.log(sum(math.exp(100 * query @ text) for text in texts))

    score = oc.NameScore(names, nouns, rejects).fit(queries[:2], torch.tensor([0, 2]))
    expected = [
        compute_log_sum(query, [*kept, *rejects]) - compute_log_sum(query, names[[0, 2]])
        for query in queries
    ]
    assert score(queries).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("score_class", [oc.PrototypeScore, oc.NeighbourScore])
def test_relative_distance_adds_mean_cosine(score_class):
    source, labels, queries = torch.randn(9, 5), torch.arange(9) % 3, torch.randn(4, 5)
    plain = score_class().fit(source, labels)
    cosines = F.cosine_similarity(queries[:, None], plain.references, dim=2)
    actual = score_class(relative=True).fit(source, labels)(queries)
    assert_close(actual, plain(queries) + cosines.mean(1))


@pytest.mark.parametrize("counts", [[40, 40], [5, 5, 5], [130, 130, 6], [5] * 60])
def test_combined_score_separates_unseen_classes(counts):
    clusters, class_count = Clusters(len(counts) + 3), len(counts)
    score = oc.CombinedScore(NUM_FEATURES, class_count).fit(*clusters.draw(counts))
    features, labels = clusters.draw([30] * (class_count + 3))
    assert compute_rejected_fraction(score, features[labels < class_count]) < 0.15
    assert compute_rejected_fraction(score, features[labels == class_count - 1]) < 0.3
    assert compute_rejected_fraction(score, features[labels >= class_count]) > 0.9
    assert compute_rejected_fraction(score, torch.randn(200, NUM_FEATURES)) == 1


def test_combined_score_accepts_known_classes_in_a_shifted_domain():
    clusters = Clusters(6, separation=0.8)
    score = oc.CombinedScore(NUM_FEATURES, 4).fit(*clusters.draw([40] * 4))
    features, labels = clusters.draw([30] * 6)
    shift = torch.linalg.svd(clusters.centers).Vh[-1]  # orthogonal to every class
    shifted = features + 0.9 * shift
    assert compute_rejected_fraction(score, shifted[labels < 4]) < 0.1
    assert compute_rejected_fraction(score, shifted[labels >= 4]) > 0.9


def test_name_weight_is_one_for_true_names_and_zero_for_swapped_names():
    clusters = Clusters(4, separation=0.8)
    source, nouns = clusters.draw([20] * 4), torch.randn(200, NUM_FEATURES)
    weights = [
        oc.CombinedScore(NUM_FEATURES, 4, name_score=oc.NameScore(names, nouns, normalize=True))
        .fit(*source)
        .name_weight.item()
        for names in (clusters.directions, clusters.directions.roll(1, 0))
    ]
    assert weights == [1, 0]


def test_thing_to_reject_overrides_resemblance_to_a_class():
    clusters, nouns = Clusters(2, separation=0.8, noise=0.05), torch.randn(200, NUM_FEATURES)
    source, thing = clusters.draw([60, 60]), torch.linalg.svd(clusters.centers).Vh[-1]
    lookalikes = clusters.draw([50, 0])[0] + 0.3 * thing
    fractions = []
    for rejects in (None, (thing + 0.6 * clusters.directions[0])[None]):
        names = oc.NameScore(
            clusters.directions + torch.randn(2, NUM_FEATURES) / 6, nouns, rejects, normalize=True
        )
        score = oc.CombinedScore(NUM_FEATURES, 2, name_score=names).fit(*source)
        fractions.append(compute_rejected_fraction(score, lookalikes))
        assert compute_rejected_fraction(score, source[0]) < 0.1
    assert fractions[0] < 0.5 < 0.8 < fractions[1]


def test_noun_margin_matches_float64_formula():
    means, nouns, queries = (F.normalize(torch.randn(n, 8).double()) for n in (3, 20, 5))

    def compute_probabilities(vector):
        exponentials = [math.exp(100 * vector @ noun) for noun in nouns]
        return torch.tensor(exponentials, dtype=torch.float64) / sum(exponentials)

    roots = (sum(map(compute_probabilities, 0.9 * means)) / 3).sqrt()
    expected = [-math.log(compute_probabilities(query) @ roots / roots.sum()) for query in queries]
    log_weights = compute_noun_log_weights(0.9 * means, nouns.float())
    actual = compute_noun_margin(queries.float(), nouns.float(), log_weights)
    assert actual.tolist() == pytest.approx(expected, abs=1e-4)


def test_texture_rejects_a_class_that_the_pooled_features_miss():
    pooled, texture = Clusters(4), Clusters(4)
    pooled.centers[3] = pooled.centers[0]

    def draw(counts):
        features, labels = pooled.draw(counts)
        return torch.cat((features, texture.draw(counts)[0]), 1), labels

    score = oc.CombinedScore(NUM_FEATURES, 3, num_texture_features=NUM_FEATURES)
    score.fit(*draw([40] * 3))
    features, labels = draw([50] * 4)
    assert compute_rejected_fraction(score, features[labels < 3]) < 0.1
    assert compute_rejected_fraction(score, features[labels == 3]) > 0.7
    with pytest.raises(ValueError, match=r"shape \(B, 96\)"):
        score(features[:, :NUM_FEATURES])


@given(st.lists(st.integers(1, 7), min_size=2, max_size=4), st.sampled_from([0.0, 0.02]))
def test_degenerate_sources_give_finite_results_that_accept_the_source(counts, noise):
    torch.manual_seed(0)
    features, labels = Clusters(len(counts), noise=noise).draw(counts)
    score = oc.CombinedScore(NUM_FEATURES, len(counts)).fit(features, labels)
    head = oc.fit_linear_head(features, labels, len(counts))
    assert score(torch.cat((features, -features, 0 * features))).isfinite().all()
    assert torch.equal(oc.predict_open_set(head(features), scores=score(features)), labels)


def test_head_predicts_a_rare_class_as_often_as_a_common_one():
    clusters = Clusters(3, separation=0.12, noise=0.04)
    head = oc.fit_linear_head(*clusters.draw([300, 300, 6]), 3)
    features, labels = clusters.draw([300] * 3)
    common, _, rare = oc.open_set_metrics(head(features).argmax(1), labels, 3).per_class
    assert rare > max(0.7, common - 0.2)


def test_head_confidence_matches_its_accuracy():
    clusters = Clusters(4, separation=0.06, noise=0.04)
    head = oc.fit_linear_head(*clusters.draw([100] * 4), 4)
    features, labels = clusters.draw([500] * 4)
    confidence, predicted = head(features).softmax(1).max(1)
    accuracy = (predicted == labels).float().mean().item()
    assert accuracy < 0.8
    assert confidence.mean().item() == pytest.approx(accuracy, abs=0.08)


def test_head_uses_true_names_and_ignores_swapped_names():
    clusters = Clusters(3, separation=0.1, noise=0.04)
    source, (features, labels) = clusters.draw([6] * 3), clusters.draw([500] * 3)
    plain, true, swapped = (
        (oc.fit_linear_head(*source, 3, class_embeddings=names)(features).argmax(1) == labels).sum()
        for names in (None, clusters.directions, clusters.directions.roll(1, 0))
    )
    assert swapped == plain < true - 100


def test_head_raises_for_a_missing_class():
    with pytest.raises(ValueError, match="lack 1"):
        oc.fit_linear_head(torch.randn(4, 3), torch.tensor([0, 0, 2, 2]), 3)


@given(st.lists(st.integers(1, 30), min_size=2, max_size=12))
def test_folds_never_fit_the_rows_that_they_evaluate(counts):
    labels = torch.arange(len(counts) + 1).repeat_interleave(torch.tensor([*counts, 2]))

    def count_fitted(is_fitted, rows):
        assert not is_fitted[rows].any()
        return labels[is_fitted].bincount(minlength=len(counts) + 1)[labels[rows]]

    assert Folds(labels).evaluate_known(count_fitted).values.all()
    assert not Folds(labels).evaluate_left_out(count_fitted).values.any()


def test_sample_weighs_classes_equally():
    sample = Sample(torch.tensor([0.0, 0.0, 0.0, 4.0]), torch.arange(4), torch.tensor([0, 0, 0, 1]))
    assert sample.compute_quantile(0.5) == 2
    assert sample.compute_fraction(sample.values > 1) == pytest.approx(0.5)


def test_estimates_match_new_images():
    clusters = Clusters(40, separation=0.15, noise=0.03)
    features, labels = clusters.draw([50] * 20)
    score, held_out = oc.CombinedScore(NUM_FEATURES, 20), torch.ones(1000, dtype=torch.bool)
    estimates = oc.calibrate_score(
        score, features, torch.zeros(1000, 20), labels, held_out=held_out
    )
    known, unknown = clusters.draw([50] * 40)[0].chunk(2)
    assert estimates.known_rejected == pytest.approx(
        compute_rejected_fraction(score, known), abs=0.08
    )
    assert estimates.unknown_caught == pytest.approx(
        compute_rejected_fraction(score, unknown), abs=0.08
    )


def test_uninformative_score_accepts_known_images_with_two_held_out():
    logits, labels = torch.randn(40, 2), torch.arange(40) % 2
    score, held_out = oc.EnergyScore(), torch.arange(40) < 2
    threshold = oc.calibrate_score(score, logits, logits, labels, held_out=held_out).threshold
    assert compute_rejected_fraction(score, torch.randn(1000, 2), threshold) < 0.15


def test_real_source_unknowns_set_the_threshold_of_a_logit_score():
    labels = torch.arange(90) % 3 - 1
    logits = torch.tensor([[6.0, 6.0], [10.0, 0.0], [0.0, 10.0]])[labels + 1]
    held_out = torch.ones(90, dtype=torch.bool)
    result = oc.calibrate_score(oc.MaxLogitScore(), logits, logits, labels, held_out=held_out)
    assert (result.threshold, result.known_rejected, result.unknown_caught) == pytest.approx(
        (-10 + 0.55 * 4, 0, 1)
    )
