import json
import shutil
from pathlib import Path

import pytest
import timm
import torch

from ossdg_components.data import PROTOCOLS, ImageSet
from ossdg_components.training import run_suite
from ossdg_components.training.benchmarking.suite_tasks import iterate_tasks


@pytest.fixture
def suite_root(digits, tmp_path):
    for domain, name in (("paper", "lab_a"), ("faded", "lab_b")):
        for digit in "0123":
            shutil.copytree(digits / domain / digit, tmp_path / "field" / "cells" / name / digit)
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pth")
    return tmp_path


def build_domain(name, class_names):
    pairs = [(f"{name}/{c}/{index}.png", c) for c in class_names for index in range(6)]
    return ImageSet(Path(name), *map(tuple, zip(*pairs, strict=True)))


def test_tasks_are_seeded_and_never_test_on_training_images():
    pacs = PROTOCOLS["pacs"]
    domains = {name: build_domain(name, pacs.known + pacs.unknown) for name in pacs.domains}
    domains["steel"] = build_domain("steel", "abcdef")
    tasks = list(iterate_tasks(domains, 0))
    assert tasks == list(iterate_tasks(domains, 0)) != list(iterate_tasks(domains, 1))
    assert sum(test.group == "pacs" for task in tasks for test in task.tests) == len(pacs.pairs)
    for task in tasks:
        assert set(task.training.names) == set(task.known)
        for test in task.tests:
            labels = test.images.labels(task.known)
            assert not set(test.images.paths) & set(task.training.paths)
            assert (labels == -1).any()
            assert (labels >= 0).any() == (test.group != "unrelated")


def test_command_adds_rows_to_its_tables(suite_root, ossdg):
    output_directory = suite_root / "tables"
    flags = ["suite", "--root", suite_root, "--seeds", 0, "--out", output_directory]
    flags += ["--backbone", "test_vit", "--pretrained", suite_root / "vit.pth", "--image_size", 32]
    assert "New domain, specialist" in ossdg(*flags)
    ossdg(*flags, "--naming", "numbers", "--label", "numbers", "--groups", "same_specialist")
    results = json.loads((output_directory / "suite.json").read_text())["ossdg_suite"]
    assert len(results["probe"]) == 8
    assert results["numbers"] == [r for r in results["probe"] if r["group"] == "same_specialist"]
    assert len((output_directory / "suite.md").read_text().splitlines()) == 4


def test_command_keeps_a_foreign_file(suite_root, ossdg):
    (suite_root / "suite.md").write_text("notes")
    assert "not replaced" in ossdg("suite", "--root", suite_root, "--out", suite_root, status=1)
    assert (suite_root / "suite.md").read_text() == "notes"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "root must contain"),
        ({"method": "erm", "preset": "quick"}, "needs frozen_stages 'all'"),
        ({"seeds": []}, "non-empty list seeds"),
    ],
)
def test_invalid_arguments_raise_value_error(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run_suite(tmp_path, **arguments)
