"""What every built-in score object guarantees."""

import json

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import ossdg_components as oc

NUM_FEATURES, NUM_CLASSES = 12, 4
FEATURE_SCORES = {
    "ridge": lambda: oc.RidgeScore(NUM_FEATURES, NUM_CLASSES, ridge=0.1),
    "mahalanobis": oc.MahalanobisScore,
    "combined": lambda: oc.CombinedScore(NUM_FEATURES, NUM_CLASSES, name_score=build_name_score()),
    "relative": lambda: oc.PrototypeScore(relative=True),
    "prototype": oc.PrototypeScore,
    "neighbour": lambda: oc.NeighbourScore(k=2),
}
SCORES = FEATURE_SCORES | {
    "names": lambda: build_name_score(),
    "entropy": oc.EntropyScore,
    "max_softmax": oc.MaxSoftmaxScore,
    "max_logit": oc.MaxLogitScore,
    "energy": oc.EnergyScore,
    "ova": lambda: oc.OVAScore(NUM_FEATURES, NUM_CLASSES),
    "openmax": oc.OpenMaxScore,
    "unknown_class": lambda: oc.UnknownClassScore(NUM_CLASSES - 1),
    "binary": lambda: oc.BinaryScore(NUM_CLASSES),
}


def build_name_score():
    words = torch.eye(NUM_FEATURES)
    return oc.NameScore(words[:NUM_CLASSES], words[NUM_CLASSES:], words[-2:-1], normalize=True)


@pytest.fixture
def source():
    labels = torch.arange(80) % NUM_CLASSES
    features = 6 * torch.eye(NUM_FEATURES)[labels] + torch.randn(80, NUM_FEATURES)
    return features, features[:, :NUM_CLASSES].contiguous(), labels


@pytest.fixture(params=SCORES)
def fitted_score(request, source):
    features, logits, labels = source
    score = SCORES[request.param]().eval()
    inputs = score.select_inputs(features, logits)
    return score.fit(inputs, labels), inputs


@pytest.mark.parametrize("assign", [False, True])
def test_arguments_and_state_dict_restore_score(fitted_score, assign):
    score, inputs = fitted_score
    with torch.device("meta" if assign else "cpu"):
        restored = type(score)(**json.loads(json.dumps(score.get_arguments())))
    restored.load_state_dict(score.state_dict(), assign=assign)
    assert torch.equal(restored(inputs), score(inputs))


def test_scores_lie_within_bounds(fitted_score):
    score, inputs = fitted_score
    values = score(torch.cat((inputs, -inputs, 0 * inputs)))
    assert score.bounds[0] - 1e-6 <= values.min() <= values.max() <= score.bounds[1] + 1e-6


def test_onnx_export_has_dynamic_batch(fitted_score):
    score, inputs = fitted_score
    program = torch.onnx.export(
        score, (inputs[:3],), dynamic_shapes=({0: "batch"},), input_names=["x"], verbose=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for batch in (inputs[:1], inputs[:7]):
        (actual,) = session.run(None, {"x": batch.contiguous().numpy()})
        assert_close(torch.from_numpy(actual), score(batch), atol=1e-4, rtol=1e-4)


def test_per_sample_gradients_match_autograd(fitted_score):
    score, inputs = fitted_score
    inputs = inputs[:5].clone().requires_grad_()
    (expected,) = torch.autograd.grad(score(inputs).sum(), inputs, materialize_grads=True)
    gradients = torch.vmap(torch.func.grad(lambda row: score(row[None])[0]))(inputs)
    assert_close(gradients, expected, atol=1e-4, rtol=1e-4)
    values = torch.vmap(score)(inputs[:, None])
    (gradients,) = torch.autograd.grad(values.sum(), inputs, materialize_grads=True)
    assert_close(gradients, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FEATURE_SCORES)
def test_unfitted_score_raises_value_error(name, source):
    with pytest.raises(ValueError, match="must first be fitted"):
        SCORES[name]()(source[0])


@pytest.mark.parametrize("name", FEATURE_SCORES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_feature_raises_and_keeps_previous_fit(name, value, source):
    features, _, labels = source
    score = SCORES[name]().fit(features, labels)
    expected, corrupted = score(features), features.clone()
    corrupted[3, 2] = value
    with pytest.raises(ValueError, match="inf or NaN in row 3"):
        score.fit(corrupted, labels)
    assert torch.equal(score(features), expected)


@pytest.mark.parametrize("name", FEATURE_SCORES)
def test_refit_on_class_subset_forgets_other_classes(name, source):
    features, _, labels = source
    subset = labels != 1
    refitted = SCORES[name]().fit(features, labels).fit(features[subset], labels[subset])
    expected = SCORES[name]().fit(features[subset], labels[subset])(features)
    assert torch.equal(refitted(features), expected)
    assert expected[~subset].median() > expected[subset].median()


@pytest.mark.parametrize("name", sorted(SCORES.keys() - {"ova", "binary", "unknown_class"}))
def test_calibrated_threshold_separates_unseen_cluster(name, source):
    features, logits, labels = source
    score = SCORES[name]()
    calibration = oc.calibrate_score(
        score, features, logits, labels, held_out=torch.arange(80) < 20
    )
    unseen = 6 * torch.eye(NUM_FEATURES)[-1] + torch.randn(50, NUM_FEATURES)
    unseen_scores = score(score.select_inputs(unseen, unseen[:, :NUM_CLASSES]))
    assert (unseen_scores >= calibration.threshold).float().mean() >= 0.75
    assert calibration.known_rejected < 0.2
    if score.reads == "features":
        assert calibration.unknown_caught > 0.8
    else:
        assert calibration.unknown_caught is None
