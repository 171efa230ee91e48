import csv
import os
import shutil
import subprocess
import sys

import pytest

from ossdg_components.cli import main


@pytest.fixture
def partly_broken(digits, tmp_path):
    directory = shutil.copytree(digits / "faded" / "0", tmp_path / "images")
    (directory / "0000-empty.png").touch()
    return directory


def test_unreadable_file_raises_after_the_last_row(finished, partly_broken):
    rows = []
    with pytest.raises(ValueError, match=r"(?s)2 inputs.*missing.png.*0000-empty\.png"):
        rows.extend(finished.predict(partly_broken, "missing.png"))
    assert len(rows) == 12


@pytest.mark.parametrize("cache_features", [False, True])
def test_error_handler_gets_each_unreadable_file(
    cache_features, finished, partly_broken, monkeypatch
):
    monkeypatch.setattr(finished, "cache_features", cache_features)
    failed_paths = []
    rows = list(finished.predict(partly_broken, on_error=lambda path, _: failed_paths.append(path)))
    assert failed_paths == [str(partly_broken / "0000-empty.png")]
    assert sorted(row[0] for row in rows) == sorted(
        set(map(str, partly_broken.iterdir())) - {*failed_paths}
    )


def test_command_prints_readable_rows_and_exits_non_zero(finished, partly_broken, capsys):
    assert main(["predict", str(finished.directory), str(partly_broken)]) == 1
    output, errors = capsys.readouterr()
    assert len(list(csv.DictReader(output.splitlines()))) == 12
    assert "0000-empty.png" in errors


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_command_prints_any_file_name_and_reports_a_closed_pipe(finished, digits, tmp_path):
    names = [b"caf\xe9.png", "犬.png".encode()]
    for name in names:
        shutil.copy(min((digits / "faded" / "0").iterdir()), tmp_path / os.fsdecode(name))
    command = [sys.executable, "-m", "ossdg_components", "predict", finished.directory, tmp_path]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    output = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    assert all(name in output for name in names)
    read_end, write_end = os.pipe()
    os.close(read_end)
    assert subprocess.run(command, stdout=write_end, check=False).returncode == 141
    os.close(write_end)
