"""OpenMax, and the score of a K + 1 head."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.special import logsumexp, softmax
from torch.testing import assert_close

from ossdg_components import OpenMaxScore, UnknownClassScore


def compute_distance(logits, mean):
    cosine = logits @ mean / np.linalg.norm(logits) / np.linalg.norm(mean)
    return np.linalg.norm(logits - mean) / 200 + 1 - cosine


def fit_distribution_function(tail):
    logs = np.log(np.array(tail) - min(tail) + 10_000)
    shape = brentq(lambda k: softmax(k * logs) @ logs - 1 / k - logs.mean(), 1, 1e7)
    log_scale = (logsumexp(shape * logs) - math.log(len(tail))) / shape

    def compute_probability(distance):
        log_hazard = shape * (math.log(distance - min(tail) + 10_000) - log_scale)
        return 1 - math.exp(-math.exp(min(log_hazard, 100)))

    return compute_probability


def compute_openmax(source, labels, queries, rank_count):
    models = []
    for label in range(source.shape[1]):
        rows = source[(labels == label) & (source.argmax(1) == label)]
        tail = sorted(compute_distance(row, rows.mean(0)) for row in rows)
        tail = tail[-min(20, len(tail) // 4) :]
        models.append((rows.mean(0), fit_distribution_function(tail)))
    for logits in queries:
        weights = np.zeros(len(logits))
        for rank, label in enumerate(np.argsort(-logits)[:rank_count], 1):
            mean, compute_probability = models[label]
            probability = compute_probability(compute_distance(logits, mean))
            weights[label] = probability * (rank_count + 1 - rank) / rank_count
        yield softmax([*(logits * (1 - weights)), logits @ weights])[-1]


@pytest.mark.parametrize("rank_count", [2, 10])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-5), (torch.float32, 1e-4)])
def test_openmax_matches_the_reference(rank_count, dtype, tolerance):
    labels = torch.tensor([0] * 120 + [1] * 40 + [2] * 12 + [3] * 30)
    source, queries = 3 * torch.eye(4)[labels].double() + torch.randn(2, len(labels), 4)
    expected = [
        *compute_openmax(source.numpy(), labels.numpy(), queries.numpy(), min(rank_count, 4))
    ]
    score = OpenMaxScore(rank_count=rank_count).fit(source.to(dtype), labels)
    assert_close(score(queries.to(dtype)).double(), torch.tensor(expected), atol=tolerance, rtol=0)


def test_openmax_fits_single_misclassified_and_absent_classes():
    source = torch.tensor([[9.0, 0, 0], [9, 1, 0], [9, 2, 0]])
    score = OpenMaxScore().fit(source, torch.tensor([0, 1, 1]))
    absent_class, far_from_single = score(torch.tensor([[0.0, 0, 9], [9, 0, 4]]))
    assert score.weibulls.isfinite().all()
    assert min(absent_class, far_from_single) > 0.9


def test_openmax_requires_a_fit_to_finite_logits():
    with pytest.raises(ValueError, match="must first be fitted"):
        OpenMaxScore()(torch.zeros(1, 2))
    with pytest.raises(ValueError, match="inf or NaN in row 1"):
        OpenMaxScore().fit(torch.tensor([[1.0, 0], [0, torch.nan]]), torch.arange(2))


def test_unknown_class_score_at_one_half_is_the_argmax_rule():
    logits = torch.randn(200, 4).double()
    scores, probabilities = UnknownClassScore(3)(logits), logits.softmax(1)
    assert_close(scores, probabilities[:, 3] / (probabilities[:, 3] + probabilities[:, :3].amax(1)))
    assert torch.equal(scores >= 0.5, logits.argmax(1) == 3)
    with pytest.raises(ValueError, match=r"shape \(B, 4\), got \(200, 3\)"):
        UnknownClassScore(3)(logits[:, :3])
