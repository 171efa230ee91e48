"""One line puts GPSA into a timm model. The rest is an ordinary training loop.

python examples/timm_gpsa.py
python examples/timm_gpsa.py PACS/photo PACS/sketch --known dog guitar --model convnext_atto
"""

import argparse
from tempfile import TemporaryDirectory
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torchvision.transforms import v2
from tqdm import trange

import ossdg_components as oc
from ossdg_components.data import DEMO_KNOWN, DEMO_TARGETS, ImageSet, read_labelled, write_demo_data


def run(args: argparse.Namespace, digits: bool) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    source = read_labelled(args.source)
    known = source.require(args.known or source.class_names)
    source, targets = source.only(known), [read_labelled(each) for each in args.targets]
    labels, name = (
        source.labels(known),
        args.model or ("test_resnet" if digits else "resnet18.tv_in1k"),
    )
    config: Any = timm.get_pretrained_cfg(name)
    size, normalise = 64 if digits else config.input_size[1], v2.Normalize(config.mean, config.std)

    def load(images: ImageSet, batch: torch.Tensor) -> Any:
        pixels = torch.stack([oc.load_image(images.paths[i], size) for i in batch])
        return normalise(pixels / 255).to(device)

    for title in ("plain", "GPSA"):
        torch.manual_seed(args.seed)
        model = timm.create_model(name, pretrained=not digits, num_classes=len(known)).to(device)
        if title == "GPSA":
            oc.insert_style_aug(model)  # the one line
            print("Style layers after", ", ".join(oc.style_aug_layers(model)))
        optimizer = torch.optim.AdamW(model.parameters(), 2e-3 if digits else 5e-5)
        for _ in trange(args.steps, desc=title):
            batch = torch.randperm(len(source))[:32]
            optimizer.zero_grad()
            F.cross_entropy(model(load(source, batch)), labels[batch].to(device)).backward()
            optimizer.step()
        model.eval()
        for target in targets:
            with torch.no_grad():
                logits = [model(load(target, b)) for b in torch.arange(len(target)).split(64)]
            guesses = oc.predict_open_set(torch.cat(logits))
            metrics = oc.open_set_metrics(guesses, target.labels(known), len(known))
            print(f"{title:7}{metrics}  {target.root.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A timm model with and without GPSA")
    parser.add_argument("source", nargs="?", help="class directories; by default, built-in digits")
    parser.add_argument("targets", nargs="*", help="class directories of other domains")
    parser.add_argument("--known", nargs="+", help="the classes to learn; by default all")
    parser.add_argument("--model", help="a timm model; pretrained if directories are given")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        if digits := args.source is None:
            root = write_demo_data(temporary_directory)
            args.source, args.known = root / "paper", DEMO_KNOWN
            args.targets = [root / name for name in DEMO_TARGETS]
        elif not args.targets:
            parser.error("give one or more target directories to test on")
        run(args, digits)
