import csv
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import TensorDataset


def read_array(path):
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))


def read_tensor(path):
    return torch.from_numpy(read_array(path)).permute(2, 0, 1)


CONVERSIONS = {
    "str": str,
    "bytes": lambda path: path.read_bytes(),
    "PIL": Image.open,
    "array": read_array,
    "uint8 tensor": read_tensor,
    "float tensor": lambda path: read_tensor(path) / 255,
}


@pytest.mark.parametrize("form", CONVERSIONS)
def test_every_image_form_gives_the_same_result(form, run, paths):
    expected = run.classify(paths)
    assert run.classify(map(CONVERSIONS[form], paths)) == expected
    (single,) = run.classify(CONVERSIONS[form](paths[0]))
    assert (single.label, single.score) == (
        expected[0].label,
        pytest.approx(expected[0].score, abs=1e-5),
    )


def test_batches_and_data_sets_give_one_result_for_each_image(run, paths):
    tensors, expected = torch.stack([read_tensor(path) for path in paths]), run.classify(paths)
    arrays, names = tensors.permute(0, 2, 3, 1).numpy(), np.array([str(path) for path in paths])
    for images in (tensors, arrays, names, TensorDataset(tensors, torch.zeros(len(paths)).long())):
        assert run.classify(images) == expected
    assert run.classify([]) == []


def test_fields_agree_with_the_classifier(run, paths):
    _, scores, logits = run.classifier(run.preprocessing.normalise(run.preprocessing.load(paths)))
    run.classifier.threshold = threshold = scores.sort().values[14:16].mean().item()
    for result, score, row in zip(run.classify(paths), scores.tolist(), logits, strict=True):
        assert (
            result.nearest_class == run.class_names[row.argmax()] == result.get_top_classes(1)[0][0]
        )
        assert result.label == (result.nearest_class if score < threshold else None)
        expected = dict(zip(run.class_names, row.softmax(0).tolist(), strict=True))
        assert result.probabilities == pytest.approx(expected, abs=1e-5)


def test_jpeg_decoded_at_reduced_scale_is_within_the_score_tolerance(run, paths, tmp_path):
    for index, path in enumerate(paths[::5]):
        Image.fromarray(read_array(path)).resize((1600, 1200)).save(
            file := tmp_path / f"{index}.jpg"
        )
        reduced, whole = run.classify([file, read_array(file)])
        assert reduced.label == whole.label
        assert reduced.score == pytest.approx(whole.score, abs=0.02)


def test_invalid_input_is_named_by_its_index(run, paths):
    with pytest.raises(ValueError, match=r"images\[1\].*<3 bytes>"):
        run.classify([paths[0], b"abc"])
    with pytest.raises(ValueError, match=r"images\[0\].*without normalisation"):
        run.classify(torch.randn(2, 3, 8, 8))
    with pytest.raises(TypeError, match="got NoneType"):
        run.classify(None)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_concurrent_calls_equal_sequential_ones(precision, run, paths):
    run.precision = precision
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(run.classify, paths))
    assert results == [run.classify(path) for path in paths]


def test_callers_autocast_does_not_change_the_result(run, paths):
    with torch.autocast("cpu"), torch.inference_mode():
        results = run.classify(paths)
    assert results == run.classify(paths)


def test_command_adds_top_classes_to_csv_and_json_lines(ossdg, run, paths):
    command = "predict", run.directory, *paths[:3], "--precision=32-true", "--top"
    rows = list(csv.DictReader(ossdg(*command, 9).splitlines()))
    records = list(map(json.loads, ossdg(*command, 2, "--json").splitlines()))
    for path, row, record, result in zip(
        paths, rows, records, run.classify(paths[:3]), strict=False
    ):
        top_classes = result.get_top_classes(4)
        assert [row[f"class_{rank}"] for rank in range(1, 5)] == [name for name, _ in top_classes]
        assert_close(float(row["probability_1"]), top_classes[0][1], atol=1e-4, rtol=0)
        assert (record["path"], record["label"]) == (str(path), result.label)
        assert [item["class"] for item in record["top"]] == [row["class_1"], row["class_2"]]
    assert len(rows) == len(records) == 3
    assert "top must be at least 1" in ossdg(*command, 0, status=1)
