import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ossdg_components.data import read_labelled
from ossdg_components.training import evaluate, load_run
from ossdg_components.training.runs import saving
from tests.support.runs import assert_same_run

RELEASED_RUNS = Path(__file__).parents[2] / "released/0.1.0/runs"


@pytest.fixture
def known_images(run, digits):
    return read_labelled(digits / "faded").only(run.class_names)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("acceptance", "accepted_count"), [(None, 47), (0.5, 25), (1, 48)])
def test_known_images_are_accepted_at_the_requested_rate(
    acceptance, accepted_count, run, known_images
):
    result = run.calibrate(known_images, acceptance=acceptance)
    results = run.classify(known_images)
    assert sum(item.label is not None for item in results) == accepted_count  # ceil(rate * 49)
    assert min(abs(item.score - result.threshold) for item in results) > 1e-6
    assert run.history["calibration"]["known_rejected"] == pytest.approx(1 - accepted_count / 48)


def test_unknown_images_give_the_threshold_with_the_best_h_score(run, digits):
    result, evaluation = run.calibrate(digits / "faded"), evaluate(run, digits / "faded")
    (row,) = (row for row in result.tradeoff if row["threshold"] == run.classifier.threshold)
    assert row["h_score"] == pytest.approx(evaluation.metrics.h_score)
    is_known, is_correct = evaluation.labels >= 0, evaluation.nearest_classes == evaluation.labels
    for threshold in evaluation.scores:
        is_accepted = evaluation.scores < threshold
        known = (is_accepted & is_correct)[is_known].double().mean()
        unknown = (~is_accepted)[~is_known].double().mean()
        assert 2 * known * unknown <= (row["h_score"] + 1e-9) * (known + unknown)


def test_directory_without_classes_counts_as_known(run, digits):
    with pytest.warns(RuntimeWarning, match="needs at least 19 known images, got 12"):
        result = run.calibrate(digits / "faded" / "0")
    assert (result.known_count, result.unknown_count) == (12, 0)
    assert "acc_known" not in str(result)


def test_training_images_give_a_warning(run, digits):
    with pytest.warns(RuntimeWarning, match="trained on some of these images"):
        run.calibrate(digits / "paper")


def test_invalid_arguments_leave_the_threshold_unchanged(run, finished, digits):
    with pytest.raises(ValueError, match="at most 1, got 95"):
        run.calibrate(digits / "faded", acceptance=95)
    with pytest.raises(ValueError, match="needs images of known classes"):
        run.calibrate(read_labelled(digits / "faded").only(["8"]), unknown=["8"])
    assert_same_run(run, finished)


def test_command_saves_a_new_run_and_keeps_the_original(ossdg, finished, digits, tmp_path):
    original = shutil.copytree(finished.directory, tmp_path / "run")
    files = read_files(original)
    for name in ("run-calibrated", "run-calibrated-2"):
        output = ossdg("calibrate", f"{original}/", digits / "faded", "--acceptance", 0.8)
        threshold = load_run(tmp_path / name).classifier.threshold
        assert f"Threshold {threshold:.6g}" in output
        assert "h_score" in output
    assert threshold != finished.classifier.threshold
    assert "holds a run" in ossdg(
        "calibrate", original, digits / "faded", "--out", original, status=1
    )
    assert read_files(original) == files


def test_save_round_trips_and_never_replaces_files(run, known_images, tmp_path):
    run.calibrate(known_images)
    run.save(tmp_path / "saved")
    assert_same_run(load_run(tmp_path / "saved", device="cpu"), run)
    files = read_files(tmp_path)
    assert len({path.stat().st_mode for path in files}) == 1
    for destination in (tmp_path, tmp_path / "saved", tmp_path / "saved" / "run.json"):
        with pytest.raises(FileExistsError):
            run.save(destination)
    assert read_files(tmp_path) == files


def test_interrupted_save_can_be_repeated(run, interrupt_at_call, tmp_path):
    with interrupt_at_call(saving, "hash_file", 1):
        run.save(tmp_path)
    run.save(tmp_path)
    assert_same_run(load_run(tmp_path, device="cpu"), run)


def test_threshold_that_could_not_be_loaded_is_not_saved(run, tmp_path):
    run.classifier.threshold = 80
    with pytest.raises(ValueError, match="threshold must be finite and between"):
        run.save(tmp_path)
    assert read_files(tmp_path) == {}


@pytest.mark.parametrize("name", ["debug-frozen-ridge", "kase-tuned-binary", "erm-frozen-vit"])
def test_format_1_run_is_saved_with_its_precision_and_value_range(name, paths, tmp_path):
    run = load_run(RELEASED_RUNS / name)
    run.save(tmp_path)
    saved = load_run(tmp_path)
    assert saved.precision == "32-true"
    assert saved.classify(paths) == run.classify(paths)
    levels = np.arange(16, dtype=np.uint8).reshape(4, 4)  # dark, so a viewer would rescale it
    assert saved.classify(Image.fromarray(levels * np.uint16(257))) == run.classify(levels)
