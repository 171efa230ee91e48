"""Draw the manual's pictures. The group "components" downloads CLIP and DINOv2."""

import argparse
from pathlib import Path

import matplotlib
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_images
from torch import Tensor

import ossdg_components as oc

OUTPUT_DIRECTORY = Path(__file__).parent / "_pictures"
KNOWN_COLOUR, UNKNOWN_COLOUR = "#1f5fa8", "#c2570c"
Boxes = dict[str, tuple[float, float]]


def load_photographs() -> Tensor:
    """scikit-learn's two samples, a tower and a flower, as squares in [0, 1]."""
    tower, flower = (torch.tensor(image) for image in load_sample_images().images)
    squares = torch.stack((tower[:, :427], flower[:, 106:533])).permute(0, 3, 1, 2) / 255
    return F.interpolate(squares, 224, mode="bilinear", antialias=True)


def save_jpeg(figure: Figure, name: str) -> None:
    figure.savefig(OUTPUT_DIRECTORY / f"{name}.jpg", dpi=120, pil_kwargs={"quality": 82})


def save_svg(figure: Figure, name: str) -> None:
    with matplotlib.rc_context({"svg.hashsalt": name}):
        figure.savefig(OUTPUT_DIRECTORY / f"{name}.svg", metadata={"Creator": None, "Date": None})


def draw_grid(name: str, columns: dict[str, Tensor]) -> None:
    rows = len(next(iter(columns.values())))
    figure = Figure((1.7 * len(columns), 1.7 * rows + 0.25), layout="constrained")
    axes = figure.subplots(rows, len(columns), squeeze=False)
    for cells, (title, images) in zip(axes.T, columns.items(), strict=True):
        cells[0].set_title(title)
        for cell, image in zip(cells, images, strict=True):
            cell.imshow(image.permute(1, 2, 0).clamp(0, 1).numpy())
            cell.set(xticks=[], yticks=[])
    save_jpeg(figure, name)


def draw_diagram(name: str, boxes: Boxes, arrows: str) -> None:
    """Boxes at (column, row), joined by arrows such as '0>3', which count the boxes in order."""
    axes = (figure := Figure((6, 3.3))).add_axes((0, 0, 1, 1))
    axes.set(xlim=(-0.55, 2.55), ylim=(3.45, -0.45))
    axes.axis("off")
    colours, drawn = ("#f0f0f0", "#dbe9f6", "#dbe9f6", "#fde8cf"), []
    for text, (x, y) in boxes.items():
        box = {"boxstyle": "round,pad=0.45", "fc": colours[round(y)], "ec": "#555555"}
        drawn.append(axes.text(x, y, text, ha="center", va="center", bbox=box, size=11))
    for arrow in arrows.split():
        start, end = (drawn[int(index)] for index in arrow.split(">"))
        style = {"arrowstyle": "-|>", "color": "#555555", "shrinkA": 5, "shrinkB": 5}
        axes.annotate("", (0.5, 1), (0.5, 0), xycoords=end, textcoords=start, arrowprops=style)
    save_svg(figure, name)


def sample_style(layer: oc.StyleLayer, images: Tensor) -> Tensor:
    """A draw that changes both images visibly; the mixing layers often keep their input."""
    draws = [layer(images) for _ in range(12)]
    draws.sort(key=lambda draw: float((draw - images).abs().mean((1, 2, 3)).min()))
    result: Tensor = draws[-4]
    return result


def draw_problem() -> None:
    """Draw a training image and three test images, each with its expected answer."""
    tower, flower = load_photographs()
    sketch = oc.EdgeMap("sobel", mean=[0.0] * 3, std=[1.0] * 3)(flower[None])[0]
    panels = [
        ("Training image", flower, 'label: "flower"', "black"),
        ("New colours", 0.35 + 0.55 * flower[[1, 1, 0]], 'answer: "flower"', KNOWN_COLOUR),
        ("New style", sketch**2, 'answer: "flower"', KNOWN_COLOUR),
        ("New class", tower, 'answer: "unknown"', UNKNOWN_COLOUR),
    ]
    figure = Figure((7.2, 2.35), layout="constrained")
    for axes, (title, image, answer, colour) in zip(figure.subplots(1, 4), panels, strict=True):
        axes.imshow(image.permute(1, 2, 0).clamp(0, 1).numpy())
        axes.set(xticks=[], yticks=[])
        axes.set_title(title, size=13)
        axes.set_xlabel(answer, color=colour, size=12)
    save_jpeg(figure, "problem")


def draw_threshold() -> None:
    """Draw simulated scores, and the metrics at each threshold. Every nearest class is correct."""
    count, threshold = 5000, 0.5
    scores = torch.cat((0.33 + 0.12 * torch.randn(count), 0.68 + 0.14 * torch.randn(count)))
    target = torch.tensor([0, -1]).repeat_interleave(count)
    thresholds = torch.linspace(0, 1, 41).tolist()
    metrics = [oc.open_set_metrics(-(scores >= value).long(), target, 1) for value in thresholds]

    figure = Figure((5.6, 5), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True)
    groups = {"known classes": KNOWN_COLOUR, "unknown classes": UNKNOWN_COLOUR}
    for values, (label, colour) in zip(scores.split(count), groups.items(), strict=True):
        upper.hist(values.numpy(), thresholds, color=colour, alpha=0.5, histtype="stepfilled")
        upper.text(float(values.mean()), 0.093 * count, label, color=colour, ha="center", size=11)
    upper.set(ylabel="number of images", yticks=[], ylim=(0, 0.105 * count), xlim=(0, 1))
    upper.set_title(
        "accepted \N{LEFTWARDS ARROW}   threshold   \N{RIGHTWARDS ARROW} rejected ", size=12
    )
    curves = {"acc_known": KNOWN_COLOUR, "acc_unknown": UNKNOWN_COLOUR, "h_score": "black"}
    for name, colour in curves.items():
        percentages = [100 * getattr(row, name) for row in metrics]
        lower.plot(thresholds, percentages, "--" if name == "h_score" else "-", color=colour)
    lower.legend(curves, loc="lower center", bbox_to_anchor=(0.5, 0.03), framealpha=1)
    lower.set(xlabel="score (above) and threshold (below)", ylabel="percent", ylim=(0, 103))
    for axes in (upper, lower):
        axes.axvline(threshold, color="#555555", linewidth=1)
        axes.spines[["top", "right"]].set_visible(False)
    save_svg(figure, "threshold")


def draw_components() -> None:
    images, mean, std = load_photographs(), [0.0] * 3, [1.0] * 3
    styles = {
        "GPSA": sample_style(oc.GlobalProbStyleAug(3, p=1.0), images),
        "DSU": sample_style(oc.DSU(3, p=1.0), images),
        "MixStyle": sample_style(oc.MixStyle(3, p=1.0, alpha=1.0), images),
        "EFDMix": sample_style(oc.EFDMix(3, p=1.0, alpha=1.0), images),
    }
    edges = {
        "Sobel": oc.EdgeMap("sobel", mean=mean, std=std)(images),
        "Canny": oc.EdgeMap("canny", mean=mean, std=std)(images),
    }
    masks = {
        name: oc.suppress_background(images, masker(images, ["tower", "flower"]), fill=0.5)
        for name, masker in (
            ("ClipMasker", oc.ClipMasker()),
            ("SaliencyMasker", oc.SaliencyMasker()),
        )
    }
    draw_grid("styles", {"image": images, **styles})
    draw_grid("edges", {"image": images, **edges, "Sobel, inverted": 1 - edges["Sobel"]})
    draw_grid("masks", {"image": images, **masks})
    views = {"GPSA": styles["GPSA"], "no background": masks["ClipMasker"], "edges": edges["Sobel"]}
    draw_grid("views", {name: view[1:] for name, view in {"image": images, **views}.items()})


def draw_methods() -> None:
    debug: Boxes = {"no background": (0, 0), "image": (1, 0), "edge map": (2, 0)}
    debug |= {"encoder, GPSA\nno gradient": (0, 1), "encoder, GPSA": (1, 1), "encoder": (2, 1)}
    debug |= {"linear head": (1, 2), "one-vs-all head": (2, 2)}
    debug |= {"distillation": (0, 3), "cross-entropy": (1, 3), "edge one-vs-all": (2, 3)}
    draw_diagram("debug", debug, "0>3 1>4 2>5 3>8 4>8 4>6 4>7 5>7 6>9 7>10")
    kase: Boxes = {"source image": (0, 0), "target image": (1.5, 0)}
    kase |= {"a view": (0, 1), "first view": (1, 1), "second view": (2, 1)}
    kase |= {"student": (0, 2), "the same student": (1, 2), "teacher: its\nmoving average": (2, 2)}
    kase |= {"recognition": (0, 3), "balance": (1, 3), "consistency": (2, 3)}
    draw_diagram("kase", kase, "0>2 1>3 1>4 2>5 3>6 4>7 5>8 6>9 6>10 7>10")


GROUPS = {
    "problem": draw_problem,
    "threshold": draw_threshold,
    "components": draw_components,
    "methods": draw_methods,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", choices=GROUPS, help="by default all")
    for name in parser.parse_args().groups or GROUPS:
        torch.manual_seed(0)
        GROUPS[name]()


if __name__ == "__main__":
    main()
