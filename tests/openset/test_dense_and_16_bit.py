import pytest
import torch
from torch.testing import assert_close

import ossdg_components as oc


@pytest.mark.parametrize(
    "function",
    [
        oc.entropy_score,
        oc.max_softmax_score,
        oc.max_logit_score,
        oc.energy_score,
        oc.predict_open_set,
        lambda logits: oc.ova_score(logits, torch.stack((logits.sin(), logits.cos()), 1)),
    ],
)
@pytest.mark.parametrize("shape", [(2, 3, 1), (2, 3, 4, 5), (1, 2, 2, 2, 2)])
def test_dense_logits_are_scored_at_each_position(function, shape):
    logits = 3 * torch.randn(shape)
    expected = function(logits.movedim(1, -1).flatten(0, -2)).view(shape[0], *shape[2:])
    assert_close(function(logits), expected)


def test_max_softmax_keeps_precision_for_confident_logits():
    logits = torch.tensor([[1.0, 0.0, 2.0], [30.0, 0.0, 1.0]])
    expected = 1 - logits.double().softmax(1).amax(1)
    assert_close(oc.max_softmax_score(logits).double(), expected, atol=0, rtol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [0, 0.5])
def test_threshold_keeping_accepts_its_fraction_of_16_bit_scores(dtype, scale):
    scores = (scale * (torch.randn(500) + 40)).to(dtype)
    threshold = oc.threshold_keeping(scores)
    labels = oc.predict_open_set(torch.ones(500, 2), scores=scores, threshold=threshold)
    assert (labels == 0).sum() == (scores < threshold).sum() >= 475


def test_threshold_is_not_rounded_to_16_bits():
    scores = torch.ones(1, dtype=torch.bfloat16)
    assert oc.predict_open_set(torch.ones(1, 2), scores=scores, threshold=1.001).item() == 0
