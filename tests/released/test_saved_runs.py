"""Runs saved by release 0.1.0 (format 1) open and predict as they did."""

import json
from pathlib import Path

import pytest
from torch.testing import assert_close

from ossdg_components.training import load_run

RUN_DIRECTORIES = sorted((Path(__file__).parent / "0.1.0" / "runs").iterdir())


@pytest.mark.parametrize("directory", RUN_DIRECTORIES, ids=lambda path: path.name)
def test_format_1_run_gives_released_predictions(directory, released_directory, released_outputs):
    run, manifest = load_run(directory, device="cpu"), (directory / "run.json").read_bytes()
    ((prediction, _),) = run.batches(sorted(map(str, (released_directory / "images").iterdir())))
    for name, actual in prediction._asdict().items():
        assert_close(actual, released_outputs[f"{directory.name}.{name}"], atol=1e-4, rtol=1e-4)
    saved = json.loads(manifest)
    assert (run.settings, run.history) == (saved["settings"], saved["history"])
    assert (run.classifier.score, run.classifier.threshold) == (saved["score"], saved["threshold"])
