import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ossdg_components import auroc, entropy_score, open_set_metrics, oscr_curve, predict_open_set
from tests.support.loss_reference import compute_entropy, compute_mean

rows = st.lists(st.tuples(st.integers(-1, 2), st.integers(-1, 2), st.integers(0, 3)), max_size=20)


@pytest.mark.parametrize("class_count", [2, 4, 63])
def test_default_rule_equals_half_the_maximum_entropy_in_bits(class_count):
    logits = torch.randn(100, class_count).double() * torch.linspace(0, 8, 100)[:, None]
    bits = [compute_entropy(row) / math.log(2) for row in logits]
    expected = [
        int(row.argmax()) if entropy < math.log2(class_count) / 2 else -1
        for row, entropy in zip(logits, bits, strict=True)
    ]
    assert predict_open_set(logits).tolist() == expected
    assert 10 < expected.count(-1) < 90
    assert (entropy_score(logits) * math.log2(class_count)).tolist() == pytest.approx(bits)


def test_predict_open_set_rejects_nan_and_scores_at_the_threshold():
    scores = torch.tensor([1.9, 2.0, torch.nan])
    assert predict_open_set(torch.eye(3), scores=scores, threshold=2).tolist() == [0, -1, -1]


@given(rows)
def test_open_set_metrics_match_reference_counts(rows):
    rows = [(0, 0, 0), (-1, -1, 0), *rows]
    predictions, target, _ = torch.tensor(rows).T
    by_class = {y: compute_mean(p == y for p, t, _ in rows if t == y) for _, y, _ in rows}
    known, unknown = compute_mean(v for y, v in by_class.items() if y >= 0), by_class[-1]
    metrics = open_set_metrics(predictions, target, 3)
    assert (metrics.acc_known, metrics.acc_unknown, metrics.acc, metrics.h_score) == pytest.approx(
        (known, unknown, compute_mean(by_class.values()), 2 * known * unknown / (known + unknown))
    )


def test_absent_class_is_excluded_without_shifting_class_indices():
    metrics = open_set_metrics(torch.tensor([0, 2, 0, -1]), torch.tensor([0, 2, 2, -1]), 3)
    assert metrics.per_class == (1.0, None, 0.5)
    assert metrics.acc_known == 0.75


def test_metrics_are_zero_or_none_for_degenerate_labels():
    assert open_set_metrics(torch.tensor([-1, 0]), torch.tensor([0, -1]), 2).h_score == 0
    closed = open_set_metrics(torch.tensor([0]), torch.tensor([0]), 2)
    assert (closed.acc_unknown, closed.h_score, closed.acc) == (None, None, 1.0)
    assert auroc(torch.ones(2), torch.tensor([0, 1])) is None
    with pytest.raises(ValueError, match="target must hold class indices below 2"):
        open_set_metrics(torch.tensor([0]), torch.tensor([2]), 2)


def test_auroc_is_one_for_large_separable_scores():
    assert auroc(torch.linspace(20, 50, 10), torch.tensor([0] * 5 + [-1] * 5)) == 1.0


@given(rows)
def test_ranking_metrics_with_ties_equal_brute_force(rows):
    rows = [(0, 0, 1), (0, -1, 2), *((max(p, 0), t, s) for p, t, s in rows)]
    predictions, target, scores = torch.tensor(rows).T
    known, unknown = [r for r in rows if r[1] >= 0], [r[2] for r in rows if r[1] < 0]
    expected_auroc = compute_mean((u > k[2]) + (u == k[2]) / 2 for u in unknown for k in known)
    assert auroc(scores.float(), target) == pytest.approx(expected_auroc)
    expected = {
        (
            round(compute_mean(u <= threshold for u in unknown), 9),
            round(compute_mean(s <= threshold and p == t for p, t, s in known), 9),
        )
        for threshold in range(-1, 4)
    }
    fpr, ccr = oscr_curve(torch.eye(3)[predictions], scores.float(), target)
    points = [(round(x, 9), round(y, 9)) for x, y in zip(fpr.tolist(), ccr.tolist(), strict=True)]
    assert points == sorted(expected)
    assert ccr[-1] == pytest.approx(compute_mean(p == t for p, t, _ in known))
