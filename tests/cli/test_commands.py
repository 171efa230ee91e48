import base64
import csv
import json
import re
import runpy
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from ossdg_components import __version__
from ossdg_components.cli import main, parse_command
from tests.support.runs import TINY_FLAGS


def test_evaluate_prints_one_object_for_each_directory(ossdg, finished, digits, tmp_path):
    closed = tmp_path / "closed"
    shutil.copytree(digits / "paper" / "2", closed / "2")
    lines = ossdg("evaluate", finished.directory, digits / "faded", closed, "--json").splitlines()
    full, known_only = map(json.loads, lines)
    assert list(full) == [
        "dir",
        "acc_known",
        "acc_unknown",
        "acc",
        "h_score",
        "auroc",
        "fpr95",
        "oscr",
        "closed_set_accuracy",
    ]
    assert full["acc"] == pytest.approx((4 * full["acc_known"] + full["acc_unknown"]) / 5)
    assert known_only["h_score"] is known_only["auroc"] is None
    assert known_only["acc"] == known_only["acc_known"] > 0


def test_evaluate_and_predict_agree_on_named_unknowns(ossdg, finished, digits):
    rows = list(
        csv.DictReader(ossdg("predict", finished.directory, digits / "faded" / "8").splitlines())
    )
    assert all(
        (float(row["score"]) >= finished.classifier.threshold) == (row["label"] == "unknown")
        for row in rows
    )
    evaluate = "evaluate", finished.directory, digits / "faded", "--json", "--unknown"
    rejected = sum(row["label"] == "unknown" for row in rows) / len(rows)
    assert json.loads(ossdg(*evaluate, 8))["acc_unknown"] == rejected
    assert "Classes found" in ossdg(*evaluate, "eight", status=1)
    assert "the run knows" in ossdg(*evaluate, 0, status=1)


def test_special_class_names_stay_text(ossdg, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for digit, name in enumerate(["unknown", "<b>", "$x^$", "=1+1"]):
        shutil.copytree(digits / "paper" / str(digit), Path("=in", name))
    ossdg(
        "train",
        "erm",
        "--source==in",
        "--out=run",
        *TINY_FLAGS,
        "--steps=40",
        "--threshold=1",
        "--validation_share=0.2",
        "--report",
    )
    rows = list(csv.DictReader(ossdg("predict", "run", "=in").splitlines()))
    assert {row["label"] for row in rows} == {"'unknown", "<b>", "$x^$", "'=1+1"}
    assert all(row["path"].startswith("./=in") and Path(row["path"]).exists() for row in rows)
    page = Path("run/report.html").read_text()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    plots = b"".join(map(base64.b64decode, re.findall(r"svg\+xml;base64,([^\"]*)", page)))
    assert b"$x^$" in plots
    assert b"&lt;b&gt;" in plots
    assert "image/png" in page


@pytest.mark.filterwarnings("ignore:The run may have collapsed")
def test_kase_reads_a_list_of_unlabelled_target_images(ossdg, digits, tmp_path):
    names = [str(path.relative_to(digits)) for path in digits.glob("faded/*/*")]
    (tmp_path / "target.txt").write_text("\n".join(names))
    data = "--source", digits / "paper", "--target", tmp_path / "target.txt", "--list_root", digits
    ossdg("train", "kase", *data, "--out", tmp_path / "run", "--known", 0, 1, *TINY_FLAGS)
    assert "h_score" in ossdg("evaluate", tmp_path / "run", digits / "faded")


def test_sites_lists_default_sites_and_rejects_an_unknown_model(ossdg):
    assert re.search(r"1 +64 +4 +NCHW +yes +layer1", ossdg("sites", "resnet10t"))
    assert "not a timm model" in ossdg("sites", "resnet19", status=1)


def test_demo_prints_metrics_and_writes_a_report(ossdg, tmp_path):
    assert len(re.findall("h_score", ossdg("demo", "--out", tmp_path, "--steps", 2))) == 6
    assert "t-SNE" in (tmp_path / "1" / "debug.html").read_text()


@pytest.mark.parametrize("name", ["debug", "kase", "timm_gpsa"])
def test_examples_run_offline(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--steps", "2"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.count("h_score") >= 2


def test_core_imports_only_torch_and_missing_extra_prints_one_line():
    code = """if True:
        import sys, ossdg_components
        print(sorted({"timm", "kornia", "torchvision", "sklearn"} & sys.modules.keys()))
        sys.modules["jsonargparse"] = None
        from ossdg_components.cli import main
        main(["demo"])
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "[]\n"
    assert re.fullmatch(
        r'ossdg: This needs jsonargparse.*pip install "\.\[train\]"\n', result.stderr
    )


def test_missing_device_or_run_is_named_in_the_error(ossdg, finished, digits):
    assert "Cannot use the device 'gpu'" in ossdg(
        "predict", finished.directory, digits, "--device=gpu", status=1
    )
    assert "nowhere does not exist" in ossdg("predict", "nowhere", digits, status=1)


def test_version_and_methods_are_printed(ossdg, capsys):
    assert re.search(r"kase +adaptation +best\* quick paper +Known-class", ossdg("methods"))
    with pytest.raises(SystemExit):
        ossdg("--version")
    assert capsys.readouterr().out == f"ossdg {__version__}\n"


def test_repeated_flags_accumulate_and_the_method_may_follow_them():
    line = "train --source a --known x --config f --source b --known y z --config g erm --out o"
    assert parse_command(line.split())[1] == {
        "method": "erm",
        "source": ["a", "b"],
        "known": ["x", "y", "z"],
        "config": ["f", "g"],
        "out": "o",
    }


def test_warning_is_printed_as_one_line(finished, digits, tmp_path, capsys):
    shutil.copytree(digits / "faded" / "0", tmp_path / "0")
    (tmp_path / "1").mkdir()
    handler = warnings.showwarning
    assert main(["evaluate", str(finished.directory), str(tmp_path)]) == 0
    assert capsys.readouterr().err == f"ossdg: warning: There are no images in {tmp_path / '1'}\n"
    assert warnings.showwarning is handler


def test_help_gives_one_default_for_each_flag(ossdg, capsys):
    with pytest.raises(SystemExit):
        ossdg("calibrate", "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert "by default one for each core (type: int) --acceptance" in text
    assert "by default RUN-calibrated --list_root" in text
