import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ossdg_components as oc
from ossdg_components.openset import distances
from tests.support import reference
from tests.support.loss_reference import compute_mean, compute_softmax

LABELS = torch.tensor([0, 0, 0, 0, 1, 1, 2, 2, 2])
score_tensors = st.lists(st.integers(-3, 3).map(float), min_size=1, max_size=25).map(torch.tensor)


def test_logit_scores_match_their_formulas():
    logits, pairs = torch.randn(6, 3).double(), torch.randn(6, 2, 3).double()
    rows = logits.tolist()
    assert oc.max_logit_score(logits).tolist() == [-max(row) for row in rows]
    energies = [-math.log(sum(map(math.exp, row))) for row in rows]
    assert oc.energy_score(logits).tolist() == pytest.approx(energies)
    negative_probs = [
        compute_softmax(p[:, r.index(max(r))])[0] for r, p in zip(rows, pairs, strict=True)
    ]
    assert oc.ova_score(logits, pairs).tolist() == pytest.approx(negative_probs)
    assert oc.energy_score(torch.tensor([[1e4, -1e4]]).half()).item() == -1e4


@pytest.mark.parametrize("k", [1, 4, 99])
@pytest.mark.parametrize("chunk_elements", [1, 20, 2**24])
def test_neighbour_score_matches_sorted_distances_for_any_chunk_size(
    k, chunk_elements, monkeypatch
):
    monkeypatch.setattr(distances, "_MAX_CHUNK_ELEMENTS", chunk_elements)
    source, features = torch.randn(9, 5), torch.randn(6, 5)
    expected = [sorted(1 - reference.cosine(f, s) for s in source)[min(k, 9) - 1] for f in features]
    assert oc.NeighbourScore(k=k).fit(source)(features).tolist() == pytest.approx(
        expected, abs=1e-6
    )


def test_prototype_score_matches_the_distance_to_class_means():
    source, features = torch.randn(9, 5), torch.randn(6, 5)
    means = [sum(row / row.norm() for row in source[k == LABELS]) for k in range(3)]
    expected = [min(1 - reference.cosine(f, mean) for mean in means) for f in features]
    scores = oc.PrototypeScore().fit(source, LABELS)(features)
    assert scores.tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("width", [4, 20])
def test_ridge_score_matches_least_squares(width):
    source, features = torch.randn(9, width), torch.randn(6, width)
    scores = oc.RidgeScore(width, 3).fit(source, LABELS)(features)
    expected = reference.ridge_scores(source, LABELS, features, 0.03)
    assert scores.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "create_score", [oc.NeighbourScore, oc.PrototypeScore, lambda: oc.RidgeScore(5, 3)]
)
def test_fitted_scores_round_trip_state_dicts_and_are_finite_for_zero_features(create_score):
    fitted, loaded = create_score().fit(torch.randn(9, 5), LABELS), create_score()
    loaded.load_state_dict(fitted.state_dict())
    assert torch.equal(loaded(features := torch.randn(4, 5)), fitted(features))
    assert create_score().fit(torch.zeros(9, 5), LABELS)(torch.zeros(1, 5)).isfinite().all()
    with pytest.raises(ValueError, match=r"shape \(B, 5\)"):
        fitted(torch.randn(2, 6))


@given(score_tensors, st.sampled_from([0.05, 0.5, 0.95, 1.0]))
def test_threshold_keeping_returns_the_lowest_threshold_for_the_fraction(scores, fraction):
    threshold = oc.threshold_keeping(scores, fraction)
    accepted = oc.predict_open_set(torch.ones(len(scores), 2), scores=scores, threshold=threshold)
    assert (accepted == 0).sum().item() / len(scores) >= fraction
    assert (scores < threshold - 0.01).sum().item() / len(scores) < fraction


@given(score_tensors, score_tensors)
def test_threshold_between_maximizes_the_h_score(known, unknown):
    def compute_h_score(threshold):
        a, r = (
            compute_mean((known < threshold).tolist()),
            compute_mean((unknown >= threshold).tolist()),
        )
        return 2 * a * r / (a + r) if a + r else 0

    best = max(compute_h_score(threshold) for threshold in range(-4, 5))
    assert compute_h_score(oc.threshold_between(known, unknown)) == pytest.approx(best)


@given(score_tensors, score_tensors)
def test_fpr95_matches_reference_counts(known, unknown):
    threshold = next(c for c in range(-4, 5) if compute_mean((known <= c).tolist()) >= 0.95)
    target = torch.tensor([0] * len(known) + [-1] * len(unknown))
    actual = oc.fpr95(torch.cat((known, unknown)), target)
    assert actual == pytest.approx(compute_mean((unknown <= threshold).tolist()))


@pytest.mark.parametrize("compute_threshold", [oc.threshold_keeping, oc.threshold_halfway])
def test_thresholds_raise_value_error_for_empty_or_non_finite_scores(compute_threshold):
    for scores, message in (([], "at least one"), ([0.1, math.nan], "finite")):
        with pytest.raises(ValueError, match=message):
            compute_threshold(torch.tensor(scores))
