"""Data sets as input, and training again after images are added."""

import shutil

import pytest
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor

from ossdg_components.data import read_labelled
from ossdg_components.training import evaluate, write_report
from ossdg_components.training.engine import encoding


def create_torch_dataset(directory):
    return ImageFolder(directory, pil_to_tensor)


def create_hugging_face_dataset(directory):
    from datasets import ClassLabel, Dataset

    images = read_labelled(directory)
    labels = images.labels(images.class_names).tolist()
    dataset = Dataset.from_dict({"image": list(map(Image.open, images.paths)), "label": labels})
    return dataset.cast_column("label", ClassLabel(names=list(images.class_names)))


@pytest.mark.parametrize("create_dataset", [create_torch_dataset, create_hugging_face_dataset])
def test_data_sets_serve_training_evaluation_and_calibration(
    create_dataset, train_frozen, digits, tmp_path
):
    run = train_frozen("run", "probe", create_dataset(digits / "paper"))
    dataset = create_dataset(digits / "faded")
    assert run.calibrate(dataset).threshold == run.calibrate(digits / "faded").threshold
    evaluation = evaluate(run, dataset)
    assert evaluation.summary() == evaluate(run, digits / "faded").summary()
    write_report(tmp_path / "report.html", run, [evaluation], gallery=True)
    assert "image/jpeg" in (tmp_path / "report.html").read_text()


def test_added_class_and_images_are_the_only_ones_encoded(
    train_frozen, digits, tmp_path, monkeypatch
):
    source, counts, original = tmp_path / "source", [], encoding.compute_pooled_features

    def count_images(encoder, images, precision):
        counts.append(len(images))
        return original(encoder, images, precision)

    monkeypatch.setattr(encoding, "compute_pooled_features", count_images)
    for name in "01":
        shutil.copytree(digits / "paper" / name, source / name)
    train_frozen("first", "probe", source, known=None)
    assert sum(counts) == 24
    shutil.copytree(digits / "paper" / "2", source / "2")
    shutil.copy(min((digits / "faded" / "0").iterdir()), source / "0" / "new.png")
    assert train_frozen("second", "probe", source, known=None).class_names == ("0", "1", "2")
    assert sum(counts) == 24 + 13
