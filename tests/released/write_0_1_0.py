"""Write the files under ``0.1.0/``. Run it with release 0.1.0 (commit 97511df) on the path."""

import contextlib
import json
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

import timm
import torch
from ossdg_components.training.presets import FOR_PROTOCOL, METHODS, PRESETS
from safetensors.torch import save_file

import ossdg_components as oc
from ossdg_components.data import DEMO_KNOWN, write_demo_data
from ossdg_components.training import make_settings, train

OUTPUT_DIRECTORY = Path(__file__).resolve().parent / "0.1.0"
FROZEN = {"backbone": "test_efficientnet", "pretrained": "efficientnet.pth", "steps": 60}
TUNED = FROZEN | {"preset": "quick", "frozen_stages": 0, "lr": 0.02, "backbone_lr_scale": 1.0}
TARGET = {"target": "digits/faded"}
RUNS = {
    "debug-frozen-ridge": ("debug", FROZEN),
    "debug-frozen-prototype": ("debug", FROZEN | {"score": "prototype"}),
    "debug-frozen-neighbour": ("debug", FROZEN | {"score": "neighbour"}),
    "erm-frozen-max_logit": ("erm", FROZEN | {"score": "max_logit"}),
    # 40 px is no multiple of the 16 px patch.
    "erm-frozen-vit": (
        "erm",
        FROZEN | {"backbone": "test_vit3", "pretrained": "vit.pth", "image_size": 40},
    ),
    "kase-frozen-entropy": ("kase", FROZEN | TARGET),
    "debug-tuned-entropy": ("debug", TUNED | {"backbone": "small", "pretrained": False}),
    "debug-tuned-energy": ("debug", TUNED | {"score": "energy"}),
    "dsu-ova-tuned-ova": ("dsu-ova", TUNED | {"score": "ova"}),
    "kase-tuned-binary": ("kase", TUNED | TARGET | {"score": "binary", "lr": 0.003}),
}


def write_runs():
    digits = write_demo_data("digits")
    for directory in digits.glob("*/*"):
        for file in sorted(directory.iterdir())[12:]:
            file.unlink()
    model = timm.create_model("test_efficientnet")
    images = torch.stack([oc.load_image(path) for path in digits.glob("paper/*/*")]) / 127.5 - 1
    for _ in range(40):  # estimates the BatchNorm statistics
        model(images)
    torch.save(model.state_dict(), "efficientnet.pth")
    torch.save(timm.create_model("test_vit3").state_dict(), "vit.pth")
    (image_directory := OUTPUT_DIRECTORY / "images").mkdir(parents=True)
    for domain in ("paper", "faded"):
        for directory in sorted((digits / domain).iterdir()):
            shutil.copy(
                min(directory.iterdir()), image_directory / f"{domain}-{directory.name}.png"
            )
    outputs = {}
    for name, (method, settings) in RUNS.items():
        common = {"known": DEMO_KNOWN, "masks": "digits/masks", "image_size": 32}
        run = train(method, "digits/paper", OUTPUT_DIRECTORY / "runs" / name, **common | settings)
        ((prediction, _),) = run.batches(sorted(map(str, image_directory.iterdir())))
        outputs |= {f"{name}.{key}": value.clone() for key, value in prediction._asdict().items()}
    return outputs


def write_state_dicts():
    images = torch.randn(4, 3, 32, 32)
    model = oc.insert_style_aug(timm.create_model("test_efficientnet", num_classes=3), p=1.0)
    teacher = oc.EMATeacher(model, decay=0.9, warmup=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(images).square().mean().backward()
        optimizer.step()
        teacher.update(model)
    torch.save(model.state_dict(), OUTPUT_DIRECTORY / "inserted.pt")
    torch.save(teacher.state_dict(), OUTPUT_DIRECTORY / "teacher.pt")
    outputs = {"images": images, "teacher.eval": teacher(images)}
    with torch.no_grad():
        teacher.update(model)
        outputs |= {"teacher.updated": teacher(images), "inserted.eval": model.eval()(images)}
        torch.manual_seed(0)
        return outputs | {"inserted.train": model.train()(images)}


def write_settings():
    """One line for each method, preset and protocol."""
    lines = []
    for method, overrides in METHODS.items():
        family = "kase" if "kase" in overrides else "debug"
        protocols = [key[1:] for key in FOR_PROTOCOL if key[0] == family == method]
        for preset, protocol in [(name, None) for name in (None, *PRESETS[family])] + protocols:
            settings = asdict(make_settings(method, preset, protocol=protocol))
            del settings["debug" if family == "kase" else "kase"]
            lines.append(json.dumps([method, preset, protocol, settings]) + "\n")
    (OUTPUT_DIRECTORY / "settings.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    assert oc.__version__ == "0.1.0"
    with tempfile.TemporaryDirectory() as work_directory, contextlib.chdir(work_directory):
        torch.hub.set_dir("cache")
        torch.manual_seed(0)
        save_file(write_runs() | write_state_dicts(), OUTPUT_DIRECTORY / "outputs.safetensors")
        write_settings()
