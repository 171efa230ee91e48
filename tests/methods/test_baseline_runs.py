"""The baselines' presets, and their runs."""

import shutil

import pytest
import torch
from torch.testing import assert_close

from ossdg_components.methods.presets import SHARED_PRESETS
from ossdg_components.training import load_run, make_settings
from ossdg_components.training.engine.stepper import Stepper
from tests.support.runs import assert_same_run

ADAPTATION = ["dan", "dann", "adabn", "osbp", "ovanet", "ati", "d-froda"]
GENERALIZATION = ["ada", "me-ada", "erm-cm", "ada-cm", "me-ada-cm", "l2d-ova", "onering"]
ASCENT = {"step_count": 1, "images_per_round": 4, "interval": 0.3}
TINY_OPTIONS = {
    "d-froda": {"dfroda": {"rounds": 2}},
    "me-ada": {"ada": ASCENT},
    "ada-cm": {"cross_match": ASCENT},
}


@pytest.fixture(scope="module")
def source(digits, tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    for name in "012":
        shutil.copytree(digits / "paper" / name, root / name)
    return root


@pytest.mark.parametrize("name", ADAPTATION + GENERALIZATION)
def test_presets_share_the_backbone_and_the_budget(name):
    quick, paper = make_settings(name, "quick"), make_settings(name, "paper")
    assert (paper.threshold, quick.flip, paper.flip) == (0.5, False, False)
    assert quick.threshold == (0.5 if name in ADAPTATION else "midrange")
    expected = {key: value for key, value in SHARED_PRESETS["quick"].items() if key != "score"}
    if name in ADAPTATION:
        names = "backbone", "image_size", "steps", "min_epochs", "batch_size", "optimizer", "keep"
        kase_settings = make_settings("kase", "quick")
        assert (kase_settings.kase.probe_start, kase_settings.kase.recentre) == (False, False)
        expected = {key: getattr(kase_settings, key) for key in names}
        assert quick.frozen == (name != "adabn")
    assert {key: getattr(quick, key) for key in expected} == expected


def test_variants_set_their_options():
    assert [make_settings(name).ada.entropy_weight for name in ("ada", "me-ada")] == [0, 10]
    options = [make_settings(name).cross_match for name in ("erm-cm", "ada-cm", "me-ada-cm")]
    actual = [(item.augments_known, item.entropy_weight) for item in options]
    assert actual == [(False, 0), (True, 0), (True, 10)]


@pytest.mark.filterwarnings("ignore:The run may have collapsed")
@pytest.mark.parametrize("name", [*ADAPTATION, "me-ada", "ada-cm", "l2d-ova", "onering"])
def test_run_resumes_loads_predicts_and_exports(
    name, train_tiny, source, digits, tmp_path, interrupt_at_call
):
    settings = {"source": source, "known": ["0", "1"], "steps": 4, "validations": 2}
    settings |= {"report": False, "batch_size": 4} | TINY_OPTIONS.get(name, {})
    settings |= {"target": digits / "faded" / "0"} if name in ADAPTATION else {}
    unbroken = train_tiny(tmp_path / "unbroken", name, **settings)
    if unbroken.history["losses"]:
        with interrupt_at_call(Stepper, "run_step", 3):
            train_tiny(tmp_path / "repeated", name, **settings)
    assert_same_run(train_tiny(tmp_path / "repeated", name, **settings), unbroken)

    run = load_run(tmp_path / "repeated")
    rows = list(run.predict(digits / "stained" / "1"))
    assert len(rows) == 12
    assert all(0 <= score <= 1 for _, _, score in rows)
    images = torch.randn(3, 3, 32, 32)
    program = torch.export.export(
        run.classifier, (images[:2],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    assert_close(tuple(program.module()(images)), tuple(run.classifier(images)))


@pytest.mark.filterwarnings("ignore:The run may have collapsed")
@pytest.mark.parametrize(
    ("name", "score"), [("dann", "ConfidenceScore"), ("ati", "ClassDistanceScore")]
)
def test_rule_without_source_unknowns_is_saved(name, score, train_frozen, source, digits, tmp_path):
    settings = {"known": None, "target": digits / "faded" / "0", "steps": 2, "report": False}
    train_frozen("run", name, source, **settings)
    assert load_run(tmp_path / "run").classifier.score == score


@pytest.mark.parametrize("name", ["ada", "erm-cm", "l2d-ova"])
def test_image_generators_reject_a_frozen_backbone(name, train_frozen):
    with pytest.raises(ValueError, match="needs images"):
        train_frozen("run", name, frozen_stages="all", crop=1, colour=0)
