"""Every code block and command of the manual, with tiny data and tiny random backbones."""

import re
import shutil
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.models import load_pretrained

import ossdg_components as oc
from benchmarks.files import BrightnessMasker
from docs.make_tutorial import BLOCK_WITH_OUTPUT, write_archive
from ossdg_components.data import PROTOCOLS
from ossdg_components.text import encoder as text_encoder
from ossdg_components.training import make_settings
from tests.support.manual import ROOT, check_synopsis, run_shell
from tests.support.trees import write_classes, write_images

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for pattern in ("README.md", "docs/*.md", "docs/reference/*.md")
    for path in sorted(ROOT.glob(pattern))
}
BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"# (\w+\.(?:py|yaml))\b")
INLINE_COMMAND = re.compile(r"`((?:ossdg|python|torchrun)\s[^`]+)`")
COMPLETE_OSSDG_COMMAND = re.compile(r"ossdg (methods|--version|sites [a-z]\S*)")
TINY_FEATURE_COUNT = 64


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    """The benchmarks' directories, with random images."""
    root = tmp_path_factory.mktemp("data")
    for name, directory in (("pacs", "PACS"), ("office31", "office31")):
        protocol = PROTOCOLS[name]
        classes = protocol.known + protocol.unknown + protocol.source_unknown[:1]
        for domain in protocol.domains:
            write_images(
                root / directory, *(f"{domain}/{c}/{i}.png" for c in classes for i in "012")
            )
    for domain in PROTOCOLS["digits"].domains:
        for split in ("train", "test"):
            write_classes(root / f"{domain}-images" / split, "0123456789")
    for domain in ("lab_a", "lab_b"):
        write_classes(root / "field" / "cells" / domain, "abcd", 6)
    write_classes(root / "field" / "steel" / "all", "efghij", 6)
    species = "daffodil sunflower dandelion buttercup tulip coltsfoot cowslip".split()  # noqa: SIM905
    write_archive(write_classes(root / "flowers17", species, 36), root / "17flowers.tgz")
    return root


@pytest.fixture
def working_directory(digits, data_root, tmp_path, monkeypatch):
    """Change to a directory with the files that the pages name."""
    monkeypatch.chdir(tmp_path)
    for digit, name in enumerate(("cat", "dog", "other")):
        for domain, split in (("paper", "train"), ("faded", "drawings"), ("outline", "sketches")):
            shutil.copytree(digits / domain / str(digit), f"pets/{split}/{name}")
    shutil.copytree(digits / "stained" / "0", "new_pictures")
    write_images(tmp_path, "cat.png")
    for path in (*data_root.iterdir(), ROOT / "benchmarks"):
        Path(path.name).symlink_to(path)
    for name in ("_pictures", "_tables"):
        Path("docs", name).mkdir(parents=True)
    shutil.copy(ROOT / "docs" / "tutorial.md", "docs")


def make_tiny_settings(*arguments, **values):
    """Validate the documented settings, then shrink the backbone and the schedule."""
    settings = make_settings(*arguments, **values)
    if settings.backbone.startswith("test_"):  # the speed benchmarks choose their own tiny size
        return settings
    tiny = {"image_size": 32, "steps": 2, "min_epochs": 0, "validations": 1, "batch_size": 8}
    tiny |= {"accelerator": "cpu", "precision": "32-true", "workers": 0}
    if not settings.backbone.startswith(("small", "custom:")):
        assert timm.is_model(settings.backbone), settings.backbone
        tiny["backbone"] = "test_vit" if settings.backbone.startswith("vit") else "test_resnet"
    if settings.masks in ("clip", "saliency") and not settings.frozen:
        tiny["masks"] = "none"
    return make_settings(*arguments, **values | tiny)


def load_local_weights(model, pretrained_cfg, **options):
    if pretrained_cfg.get("file") or pretrained_cfg.get("state_dict"):
        load_pretrained(model, pretrained_cfg, **options)


def select_one_task_per_group(iterate_tasks, *arguments):
    covered_groups = set()
    for task in iterate_tasks(*arguments):
        if groups := {test.group for test in task.tests} - covered_groups:
            covered_groups |= groups
            yield task


@pytest.fixture
def tiny_models(monkeypatch):
    """Use random models and few of a benchmark's tasks. A download from the hub raises."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    train, benchmark, suite = (
        import_module(f"ossdg_components.training.{name}")
        for name in ("train", "benchmarking.benchmark", "benchmarking.suite")
    )
    for module in (train, benchmark, suite):
        monkeypatch.setattr(module, "make_settings", make_tiny_settings)
    list_tasks, iterate_tasks = benchmark.list_tasks, suite.iterate_tasks
    monkeypatch.setattr(benchmark, "list_tasks", lambda *values: list_tasks(*values)[:1])
    monkeypatch.setattr(suite, "iterate_tasks", partial(select_one_task_per_group, iterate_tasks))
    monkeypatch.setattr("timm.models._builder.load_pretrained", load_local_weights)
    for name in ("ClipMasker", "SaliencyMasker"):
        monkeypatch.setattr(oc, name, BrightnessMasker)

    def sample_embeddings(count):
        return F.normalize(torch.randn(count, TINY_FEATURE_COUNT))

    monkeypatch.setitem(text_encoder._TOWERS, "test_vit", text_encoder._Tower("test", "{}"))
    monkeypatch.setattr(oc.TextEncoder, "backbones", tuple(text_encoder._TOWERS))
    monkeypatch.setattr(oc.TextEncoder, "_encode", lambda _, texts: sample_embeddings(len(texts)))
    monkeypatch.setattr(oc.TextEncoder, "load_nouns", lambda _: sample_embeddings(128))


def run_page(text, data_root):
    namespace = {"__name__": "__main__"}
    for language, code in BLOCK.findall(text):
        if file_name := FILE_NAME.match(code):
            Path(file_name[1]).write_text(code, "utf-8")
        match language:
            case "python":
                exec(code, namespace)
            case "sh":
                run_shell(code, data_root)
            case "py" | "yaml" if file_name:
                assert f" {file_name[1]}" in text.replace(code, ""), "no command uses this file"
            case "yaml":
                Path("unnamed.yaml").write_text(code, "utf-8")
                make_settings("probe", config="unnamed.yaml")
            case _:
                assert language in ("text", "bibtex") or language.startswith("{"), language
    for command in dict.fromkeys(INLINE_COMMAND.findall(BLOCK.sub("", text))):
        if command == "python -m ossdg_components":
            run_shell(f"{command} --help", data_root)
        elif command.startswith("ossdg") and not COMPLETE_OSSDG_COMMAND.fullmatch(command):
            check_synopsis(command)
        else:
            run_shell(" ".join(command.split()), data_root)


@pytest.mark.usefixtures("working_directory", "tiny_models")
@pytest.mark.parametrize("page", PAGES)
def test_page_runs(page, data_root):
    run_page(PAGES[page], data_root)


@pytest.mark.usefixtures("working_directory", "tiny_models")
@pytest.mark.parametrize(
    "text",
    [
        "```sh\nossdg predict no_such_run new_pictures\n```",
        "```sh\nossdg train probe --source pets/train --out run --backbone no_such_model\n```",
        "```sh\nno_such_program\n```",
        "```bash\nossdg methods\n```",
        "```yaml\nno_such_setting: 1\n```",
        "`ossdg evaluate RUN --no_such_flag`",
    ],
)
def test_invalid_page_fails(text, data_root):
    with pytest.raises((AssertionError, ValueError, pytest.fail.Exception), match=r"no_such|bash"):
        run_page(text, data_root)


def test_tutorial_shows_an_output_for_every_step():
    text = PAGES["docs/tutorial.md"]
    assert len(BLOCK_WITH_OUTPUT.findall(text)) == text.count("```text\n") > 0
    assert "```text\n```" not in text
    assert not re.search(r"```sh\nossdg [^`]*```\n\n(?!```text)", text)


@pytest.mark.parametrize("target", re.findall(r"\]\((?!https:)([^)#]+)", PAGES["README.md"]))
def test_readme_links_to_an_existing_file(target):
    assert (ROOT / target).is_file()
