import re
import shutil
from dataclasses import replace

import pytest
import torch

from ossdg_components import open_set_metrics, oscr
from ossdg_components.training import evaluate, write_report
from ossdg_components.training.reports import mistakes
from ossdg_components.training.reports.tradeoff import compute_tradeoff


@pytest.fixture(scope="module")
def evaluation(finished, digits):
    return evaluate(finished, digits / "faded")


@pytest.fixture
def six_images(evaluation):
    """Class 0: correct, wrong, rejected. Class 1: correct. Unknown: accepted as 1, rejected."""
    return replace(
        evaluation,
        images=evaluation.images.subset([0, 1, 2, 12, -2, -1]),
        labels=torch.tensor([0, 0, 0, 1, -1, -1]),
        nearest_classes=torch.tensor([0, 1, 0, 1, 1, 0]),
        scores=torch.tensor([0.1, 0.2, 0.5, 0.3, 0.4, 0.9]),
        threshold=0.5,
    )


def test_figures_of_each_class_count_its_outcomes(six_images):
    assert mistakes.compute_class_figures(six_images, "abc") == [
        mistakes.ClassFigures("a", 3, 1 / 3, 1 / 3, 1 / 3, 1.0, 0),
        mistakes.ClassFigures("b", 1, 1.0, 0.0, 0.0, 1 / 3, 1),
        mistakes.ClassFigures("c", 0, None, None, None, None, 0),
    ]
    expected = mistakes.UnknownClassFigures("9", 2, 0.5, 1)
    assert mistakes.compute_unknown_class_figures(six_images) == [expected]


@pytest.mark.parametrize("threshold", [0.0, 0.25, 0.3, 0.5, 1.0])
def test_tradeoff_equals_the_metrics_at_each_threshold(threshold, six_images):
    predictions = replace(six_images, threshold=threshold).predictions
    expected, actual = (
        open_set_metrics(predictions, six_images.labels, 3),
        compute_tradeoff(six_images, [threshold]),
    )
    for name in ("acc_known", "acc_unknown", "h_score"):
        assert getattr(actual, name)[0] == pytest.approx(getattr(expected, name))


def test_oscr_equals_that_of_the_whole_logits(finished, evaluation):
    logits = torch.cat([batch.logits for batch, _ in finished.batches(evaluation.images.paths)])
    assert evaluation.oscr == oscr(logits, evaluation.scores, evaluation.labels)


def test_gallery_starts_with_the_most_confident_mistake(finished, six_images):
    groups = mistakes.iterate_gallery(replace(six_images, threshold=0.25), finished.preprocessing)
    scores = [[round(item.score, 1) for item in items] for _, items in groups]
    assert scores == [[0.2], [0.5, 0.3]]


def test_confusion_matrix_has_the_unknown_row_and_column(finished, six_images, tmp_path):
    evaluation = replace(six_images, features=torch.zeros(1, 2))
    write_report(tmp_path / "report.html", finished, [evaluation])
    cells = re.findall(r"<title>(.*?) → (.*?): 1 ", (tmp_path / "report.html").read_text())
    assert cells == [
        *(("0", "0"), ("0", "1"), ("0", "(rejected)"), ("1", "1")),
        *(("(unknown)", "1"), ("(unknown)", "(rejected)")),
    ]


def test_gallery_is_written_only_on_request(ossdg, finished, digits, tmp_path):
    shutil.copytree(digits / "faded" / "8", tmp_path / "images" / "0")
    command = "evaluate", finished.directory, tmp_path / "images"
    for flags in ([], ["--gallery"]):
        ossdg(*command, "--report", tmp_path / "report.html", *flags)
        page = (tmp_path / "report.html").read_text()
        assert ("image/jpeg" in page) == (".png" in page) == bool(flags)
    assert "needs --report" in ossdg(*command, "--gallery", status=1)
