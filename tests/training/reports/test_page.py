import shutil
import stat

import pytest

from ossdg_components.training import evaluate, write_report


@pytest.mark.parametrize("name", ["model.safetensors", "run.json", "own.html"])
def test_report_never_replaces_another_kind_of_file(name, ossdg, finished, digits, tmp_path):
    directory = shutil.copytree(finished.directory, tmp_path / "run")
    (directory / "own.html").write_text("<!doctype html><title>Run notes</title>")
    content = (directory / name).read_bytes()
    arguments = "evaluate", directory, digits / "faded", "--report", directory / name
    assert "is not a report" in ossdg(*arguments, status=1)
    assert (directory / name).read_bytes() == content


def test_replaced_report_keeps_its_permissions(finished, digits, tmp_path):
    path, evaluation = tmp_path / "report.html", evaluate(finished, digits / "paper", name="second")
    write_report(path, finished, [])
    path.chmod(0o600)
    write_report(path, finished, [evaluation])
    assert "second" in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_evaluation_report_shows_no_training_images(train_tiny, tmp_path):
    run = train_tiny(tmp_path / "run", report=True)
    write_report(tmp_path / "report.html", run, [])
    assert "image/png" in (tmp_path / "run" / "report.html").read_text()
    assert "image/png" not in (tmp_path / "report.html").read_text()
