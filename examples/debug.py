"""DEBUG (Jiao et al.) in plain PyTorch: train on one domain, test on unseen ones.

python examples/debug.py
python examples/debug.py PACS/photo PACS/cartoon PACS/sketch --known dog elephant giraffe guitar
"""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.transforms import v2
from tqdm import trange

import ossdg_components as oc
from ossdg_components.data import DEMO_KNOWN, DEMO_TARGETS, ImageSet, read_labelled, write_demo_data


class Baseline(nn.Module):
    def __init__(self, backbone: nn.Module, num_classes: int) -> None:
        super().__init__()
        self.encoder = oc.TimmEncoder(backbone)
        self.head = nn.Linear(self.encoder.num_features, num_classes)

    def forward(self, images: Tensor) -> Any:
        return self.head(self.encoder(images).pooled)

    def loss(self, images: Tensor, masks: Tensor, labels: Tensor) -> Any:
        return F.cross_entropy(self(images), labels)


class DEBUG(Baseline):
    def __init__(self, backbone: nn.Module, num_classes: int, sites: Any = None) -> None:
        super().__init__(oc.insert_style_aug(backbone, sites), num_classes)  # GPSA, Eq. 2 to 10
        self.binary_head = oc.MultiBinaryHead(self.encoder.num_features, num_classes)
        self.edges = oc.EdgeMap.for_model(backbone, p_invert=0.5)
        self.ce = nn.CrossEntropyLoss(label_smoothing=0.05)
        self.distil, self.edge_ova = oc.FeatureKDLoss(), oc.EdgeOVALoss()

    def loss(self, images: Tensor, masks: Tensor, labels: Tensor) -> Any:
        spatial, pooled = self.encoder(images)
        edges = self.edges(images)
        with torch.no_grad():
            suppressed = self.encoder(oc.suppress_background(images, masks)).spatial
        with oc.style_aug_disabled(self.encoder):
            edge_pooled = self.encoder(edges).pooled
        return (
            self.ce(self.head(pooled), labels)  # these three terms are Eq. 14
            + self.edge_ova(self.binary_head(pooled), self.binary_head(edge_pooled), labels)
            + 0.1 * self.distil(spatial, suppressed)
            + 0.5 * self.ce(self.head(edge_pooled), labels)  # in the authors' code, not the paper
        )


def run(args: argparse.Namespace, digits: bool) -> None:
    size, batch_size = (32, 32) if digits else (112, 16)
    backbone_rate, head_rate = (0.02, 0.02) if digits else (0.0008, 0.004)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    source = read_labelled(args.source)
    known = source.require(args.known or source.class_names)
    source, targets = source.only(known), [read_labelled(each) for each in args.targets]
    labels = source.labels(known)
    if digits:
        masks = [
            source.root.parent / "masks" / Path(p).relative_to(source.root) for p in source.paths
        ]
    else:
        masks = oc.MaskCache(oc.ClipMasker()).files(source.paths, source.names, device=device)
    crop = v2.RandomResizedCrop(size, (0.8 if digits else 0.6, 1))
    colour = [v2.ColorJitter(0.5, 0.5, 0.5, 0.25), v2.RandomGrayscale(0.125)]
    augment = v2.Compose([crop, v2.RandomHorizontalFlip(0 if digits else 0.5), *colour])

    def load(index: int) -> Any:  # as a tv_tensors.Mask, the mask follows its image
        mask = tv_tensors.Mask(oc.load_mask(masks[index], 2 * size))
        return augment(oc.load_image(source.paths[index], 2 * size), mask)

    for name, method in (("baseline", Baseline), ("DEBUG", partial(DEBUG, sites=args.sites))):
        torch.manual_seed(args.seed)
        backbone: Any = (
            oc.SmallConvNet() if digits else timm.create_model(args.model, True, num_classes=0)
        )
        normalise = v2.Normalize(backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"])
        model = method(backbone, len(known)).to(device)
        heads = [w for key, w in model.named_parameters() if not key.startswith("encoder.")]
        groups = [{"params": backbone.parameters(), "lr": backbone_rate}, {"params": heads}]
        optimizer = torch.optim.SGD(groups, head_rate, 0.9, weight_decay=5e-4, nesterov=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
        for _ in trange(args.steps, desc=name):
            batch = torch.randperm(len(source))[:batch_size].tolist()
            images, foreground = (torch.stack(each) for each in zip(*map(load, batch), strict=True))
            images = normalise(images / 255).to(device, memory_format=torch.channels_last)
            optimizer.zero_grad()
            model.loss(images, foreground.to(device), labels[batch].to(device)).backward()
            optimizer.step()
            schedule.step()
        for target in targets:
            metrics = evaluate(model.eval(), target, known, size, normalise, device)
            print(f"{name:10}{metrics}  {target.root.name}")


@torch.no_grad()
def evaluate(
    model: nn.Module,
    images: ImageSet,
    known: tuple[str, ...],
    size: int,
    normalise: Any,
    device: str,
) -> oc.OpenSetMetrics:
    predictions = []
    for start in range(0, len(images), 64):
        pixels = torch.stack([oc.load_image(p, size) for p in images.paths[start : start + 64]])
        predictions.append(oc.predict_open_set(model(normalise(pixels / 255).to(device))))
    return oc.open_set_metrics(torch.cat(predictions), images.labels(known), len(known))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="DEBUG beside a baseline")
    parser.add_argument("source", nargs="?", help="class directories; by default, built-in digits")
    parser.add_argument("targets", nargs="*", help="class directories of other domains")
    parser.add_argument("--known", nargs="+", help="the classes to learn; by default all")
    parser.add_argument("--model", default="resnet18.tv_in1k", help="a timm model, for real images")
    parser.add_argument("--sites", nargs="+", help="the modules that GPSA follows")
    parser.add_argument("--steps", type=int, default=240)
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
