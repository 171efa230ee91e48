import shutil

import pytest
import torch

from ossdg_components.data import read_labelled
from ossdg_components.training import evaluate


def test_closed_set_accuracy_ignores_rejection_and_unknown_images(finished, digits, monkeypatch):
    known = read_labelled(digits / "faded").only(finished.class_names)
    logits = torch.cat([prediction.logits for prediction, _ in finished.batches(known.paths)])
    expected = (logits.argmax(1) == known.labels(finished.class_names)).double().mean().item()
    monkeypatch.setattr(finished.classifier, "threshold", 0.0)
    result = evaluate(finished, digits / "faded")
    assert result.closed_set_accuracy == expected > result.metrics.acc_known == 0


def test_set_without_known_classes_needs_them_named_as_unknown(finished, digits, tmp_path):
    shutil.copytree(digits / "faded" / "8", tmp_path / "eight")
    with pytest.raises(ValueError, match="eight"):
        evaluate(finished, tmp_path)
    assert evaluate(finished, tmp_path, unknown=["eight"]).metrics.acc_unknown is not None
