"""KASE (Lian et al.) in plain PyTorch: adapt to an unlabelled target that holds unknown classes.

python examples/kase.py
python examples/kase.py amazon webcam --known back_pack bike calculator

The source's other classes are its unknowns. The target's labels are read only for the final score.
"""

import argparse
from tempfile import TemporaryDirectory
from typing import Any

import kornia.augmentation as K
import timm
import torch
from torch import Tensor, nn
from torchvision.transforms import v2
from tqdm import trange

import ossdg_components as oc
from ossdg_components.data import DEMO_KNOWN, ImageSet, read_labelled, write_demo_data


class KASE(nn.Module):
    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        self.student = student
        # In train mode with its own buffers, the teacher's BatchNorm follows the target.
        self.teacher = oc.EMATeacher(student, decay=0.99, buffers="own", mode="train", warmup=True)
        self.recognition, self.balance = oc.KnownAwareLoss(), oc.ClassBalanceLoss()
        self.consistency = oc.EntropyWeightedConsistency(weighting="printed")

    def loss(
        self, images: Tensor, labels: Tensor, views: tuple[Tensor, Tensor], done: float
    ) -> Any:
        recognition = self.recognition(self.student(images), labels)
        logits, teacher_logits = self.student(views[0]), self.teacher(views[1])
        # At full weight from the start, agreeing that everything is unknown is the easy way out.
        ramp = min(max((done - 0.15) / 0.4, 0), 1)
        adaptation = 10 * self.consistency(logits, teacher_logits) + 0.1 * self.balance(logits)
        return recognition + ramp * adaptation


def run(args: argparse.Namespace, digits: bool) -> None:
    size, rate = (32, 1e-3) if digits else (112, 1e-4)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    source, target = read_labelled(args.source), read_labelled(args.target)
    known = source.require(args.known)
    labels = source.labels(known)
    groups = [(labels >= 0).nonzero()[:, 0], (labels == oc.UNKNOWN).nonzero()[:, 0]]
    if not len(groups[1]):
        raise SystemExit("KASE needs unknown source images: leave some classes out of --known.")
    augment = K.RandomAffine(10, (0.1, 0.1), (0.8, 1.25), padding_mode="border", p=1.0)

    for name in ("source only", "KASE"):
        torch.manual_seed(args.seed)
        backbone: Any = (
            oc.SmallConvNet() if digits else timm.create_model(args.model, True, num_classes=0)
        )
        normalise = v2.Normalize(backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"])

        def load(images: ImageSet, batch: Tensor, normalise: Any = normalise) -> Any:
            pixels = torch.stack([oc.load_image(images.paths[i], size) for i in batch])
            return normalise(pixels / 255).to(device)

        student = nn.Sequential(
            backbone, nn.Linear(oc.TimmEncoder(backbone).num_features, len(known))
        )
        model = KASE(student).to(device)
        optimizer = torch.optim.Adam(student.parameters(), rate)
        for step in trange(args.steps, desc=name):
            batch = torch.cat([group[torch.randint(len(group), (16,))] for group in groups])
            images, classes = augment(load(source, batch)), labels[batch].to(device)
            if name == "KASE":
                unlabelled = load(target, torch.randint(len(target), (32,)))
                views = augment(unlabelled), augment(unlabelled)
                loss = model.loss(images, classes, views, step / args.steps)
            else:
                loss = model.recognition(student(images), classes)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            model.teacher.update(student)
        judge = (model.teacher.module if name == "KASE" else student).eval()
        with torch.no_grad():
            batches = torch.arange(len(target)).split(64)
            guesses = torch.cat([oc.predict_open_set(judge(load(target, b))) for b in batches])
        print(f"{name:13}{oc.open_set_metrics(guesses, target.labels(known), len(known))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="KASE beside a baseline")
    parser.add_argument("source", nargs="?", help="class directories; by default, built-in digits")
    parser.add_argument("target", nargs="?", help="class directories of another domain")
    parser.add_argument("--known", nargs="+", help="the source classes that are known")
    parser.add_argument("--model", default="resnet18.tv_in1k", help="a timm model, for real images")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        if digits := args.source is None:
            root = write_demo_data(temporary_directory)
            args.source, args.target, args.known = root / "paper", root / "stained", DEMO_KNOWN
        elif not (args.target and args.known):
            parser.error("give a target directory and --known")
        run(args, digits)
