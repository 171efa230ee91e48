"""KASE's offset and calibration for a target domain."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ossdg_components.data import find_images
from ossdg_components.methods import FeatureShift, OpenSetClassifier
from ossdg_components.methods.adaptation.recentring import match_target, recalibrate_on_target
from ossdg_components.methods.classifier import FeaturesAsInput
from ossdg_components.training import make_settings

pytestmark = pytest.mark.filterwarnings("ignore:The run may have collapsed")


def sample_features(labels, offset=0.0):
    return 7 * (torch.eye(32)[labels] + 0.02 * torch.randn(len(labels), 32) + offset)


@pytest.mark.parametrize("length", [0.0, 0.3])
def test_offset_is_that_of_the_known_classes_in_a_target_with_unknown_ones(length):
    labels, target_labels = torch.arange(3).repeat(30), torch.arange(6).repeat(30)
    source = sample_features(labels)
    target = sample_features(target_labels, length * torch.eye(32)[-1])
    expected = F.normalize(target[target_labels < 3]).mean(0) - F.normalize(source).mean(0)
    offset, indices = match_target(source, labels, target)
    assert (offset - expected).norm() < 0.04
    assert (target_labels[indices] == torch.arange(3)).all()
    assert (F.normalize(target).mean(0) - F.normalize(source).mean(0) - expected).norm() > 0.3


def test_offset_is_finite_for_one_target_image_and_for_constant_features():
    labels = torch.arange(2)
    for features in (sample_features(labels), torch.zeros(2, 32)):
        assert match_target(features, labels, features[:1]).offset.isfinite().all()


def test_feature_shift_moves_target_images_and_leaves_source_images():
    shift, labels, direction = FeatureShift(32), torch.arange(3).repeat(10), torch.eye(32)[-1]
    source, target = sample_features(labels), sample_features(labels, 0.5 * direction)
    assert torch.equal(shift(target), target)
    shift.center = F.normalize(source).mean(0)
    shift.offset = F.normalize(target).mean(0) - shift.center
    assert torch.equal(shift(source), source)
    assert_close(F.normalize(shift(target)), F.normalize(F.normalize(target) - shift.offset))


def test_recalibration_fits_only_the_matches_that_the_predictor_confirms():
    predictor, labels = OpenSetClassifier(FeaturesAsInput(32), 3), torch.arange(3).repeat(10)
    predictor.set_head(torch.nn.Linear(32, 3, bias=False))
    torch.nn.init.eye_(predictor.head.weight)
    source, target = sample_features(labels), sample_features(torch.tensor([0, 1, 2, 1, 2, 9]))
    target[5, 0] = 1  # an unknown image, nearest to class 0
    predictor.fit_score("neighbour", source, labels)
    indices = torch.tensor([[0, 1, 2], [5, 4, 3]])  # the images 3 and 4 are of other classes
    recalibrate_on_target(predictor, source, labels, target, indices)
    expected = F.normalize(torch.cat((source, target[:3])))
    assert_close(predictor.unknown_score.references, expected)
    assert predictor(target).labels.tolist() == [0, 1, 2, 1, 2, -1]


def test_saved_run_holds_the_offset_and_keeps_a_fixed_threshold(train_frozen, digits):
    settings = {"method": "kase", "target": digits / "faded", "score": "neighbour"}
    run = train_frozen("a", **settings, threshold=1.5)
    plain = train_frozen("b", **settings, kase={"recentre": False})
    assert run.classifier.head[0].offset.any()
    assert run.classifier.head[0].center.any()
    assert not isinstance(plain.classifier.head[0], FeatureShift)
    assert run.classifier.threshold == 1.5


def test_a_tuned_backbone_gets_the_schedule_for_a_random_head():
    frozen, tuned = make_settings("kase"), make_settings("kase", frozen_stages=0)
    assert (frozen.steps, frozen.score, tuned.steps, tuned.score) == (
        120,
        "combined",
        600,
        "entropy",
    )


def test_a_target_of_one_image_trains(train_frozen, digits, tmp_path):
    (target := tmp_path / "target").mkdir()
    shutil.copy(find_images(digits / "faded")[0], target)
    assert len(list(train_frozen("a", "kase", target=target).predict(target))) == 1
