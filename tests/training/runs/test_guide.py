import re
import subprocess
import sys
from pathlib import Path

GUIDE = (Path(__file__).parents[3] / "docs" / "deploy.md").read_text("utf-8")


def test_serving_script_agrees_with_the_run_without_the_package(run, digits, paths, tmp_path):
    (script,) = re.findall(r"^```py\n# serve.py.*?\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)
    assert len(script.splitlines()) <= 10
    run.calibrate(digits / "stained")
    run.export(tmp_path / "model.onnx")
    block_imports = "import sys; sys.modules.update(torch=None, ossdg_components=None)\n"
    command = [sys.executable, "-c", block_imports + script, *paths]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    expected = [result.label or "unknown" for result in run.classify(paths)]
    assert [line.split()[-2] for line in output.splitlines()] == expected
    assert len(set(expected)) > 1
