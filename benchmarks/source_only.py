"""Compare the methods that read the source alone, on PACS and Office-31 with ResNet-18.

Each method is trained once for each source and seed, and tested under every recipe. The table shows
the recipe with the best mean h-score on the development pairs. Finished runs are skipped.
"""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ossdg_components import auroc, open_set_metrics, predict_open_set
from ossdg_components.data import PROTOCOLS, ImageSet
from ossdg_components.methods import ADA
from ossdg_components.methods.registry import find_method
from ossdg_components.training import make_settings
from ossdg_components.training.benchmarking.benchmark import Result
from ossdg_components.training.benchmarking.published import PUBLISHED
from ossdg_components.training.benchmarking.suite_tasks import sample_classes
from ossdg_components.training.benchmarking.tables import format_cell, format_markdown_table
from ossdg_components.training.config.resolution import get_options
from ossdg_components.training.engine.backbone import build_backbone
from ossdg_components.training.engine.calibration import calibrate_predictor
from ossdg_components.training.engine.devices import seed_generators, start_fabric
from ossdg_components.training.engine.job import TrainingJob
from ossdg_components.training.engine.norms import PretrainedStatistics
from ossdg_components.training.engine.split import split_data

METHODS = "erm onering dsu-ova debug ada me-ada erm-cm ada-cm me-ada-cm l2d-ova".split()  # noqa: SIM905
_DIRECTORIES = {"pacs": "PACS", "office31": "office31"}
_NORM_WEIGHTS = (0.0, 0.5)
_PAPER_THRESHOLD = 0.5


def is_development_pair(row: Result) -> bool:
    return row["source"] in ("photo", "sketch") or row["target"] == "webcam"


@cache
def read_domain(root: Path, protocol: str, domain: str, images_per_class: int | None) -> ImageSet:
    images = PROTOCOLS[protocol].read(root / _DIRECTORIES[protocol], domain)
    return sample_classes(images, images_per_class)


def measure_run(run: Mapping[str, Any], root: Path) -> Iterator[Result]:
    """Train once, and yield the metrics of each recipe on each target."""
    spec, protocol = find_method(run["method"]), PROTOCOLS[run["protocol"]]
    overrides = {"seed": run["seed"], "keep": "last", "validations": 1, "pretrained_norm_share": 0}
    overrides |= {"threshold": None} | run["settings"]
    if spec.options_section == "debug":
        overrides["debug.patch_masks"] = True  # so that no method uses a second network
    settings, preset = make_settings(spec, "quick", **overrides), make_settings(spec, "quick")
    if issubclass(spec.method_class, ADA) and settings.steps and preset.steps:
        # The number of generated images stays in proportion to the steps.
        count = get_options(preset, spec).images_per_round * settings.steps // preset.steps
        overrides[f"{spec.options_section}.images_per_round"] = max(count, 1)
        settings = make_settings(spec, "quick", **overrides)
    fabric = start_fabric(settings)
    seed_generators(settings.seed, fabric.device)
    backbone = build_backbone(settings, fabric.device)
    statistics = [PretrainedStatistics(backbone.encoder, weight) for weight in _NORM_WEIGHTS]
    job = TrainingJob(fabric, spec, settings, backbone, len(protocol.known))
    source = read_domain(root, run["protocol"], run["source"], run["source_images"])
    predictor, _ = job.fit(split_data(source.only(protocol.known), protocol.known, (), settings))

    for mixture in statistics:
        with mixture.mix_into_model(), torch.no_grad():
            if mixture.weight:
                calibrate_predictor(predictor, job.inputs, settings)
            thresholds = {"0.5": _PAPER_THRESHOLD, "calibrated": predictor.threshold}
            for target in protocol.targets(run["source"]):
                images = read_domain(root, run["protocol"], target, run["target_images"])
                images = protocol.as_target(images)
                features = job.inputs.image_encoder.encode(images.paths).to(fabric.device)
                scores, logits = (tensor.cpu() for tensor in predictor.decide(features)[1:])
                labels = images.labels(protocol.known)
                for rule, threshold in thresholds.items():
                    predictions = predict_open_set(logits, scores=scores, threshold=threshold)
                    metrics = open_set_metrics(predictions, labels, len(protocol.known))
                    yield {
                        "target": target,
                        "recipe": f"{mixture.weight:g}, {rule}",
                        "h_score": metrics.h_score,
                        "auroc": auroc(scores, labels),
                    }


def select_recipe(rows: Sequence[Result]) -> str:
    """Return the recipe with the best mean h-score on the development pairs."""
    h_scores: dict[str, list[float]] = {}
    for row in filter(is_development_pair, rows):
        h_scores.setdefault(row["recipe"], []).append(row["h_score"])
    return max(h_scores, key=lambda recipe: fmean(h_scores[recipe]))


def format_results(rows: Sequence[Result], protocol: str) -> str:
    metrics = "Development", "Held out", "h-score", "Published", "AUROC"
    lines = [["Method", "BatchNorm", "Threshold", "Seeds", *metrics]]
    for method in dict.fromkeys(row["method"] for row in rows):
        members = [row for row in rows if (row["method"], row["protocol"]) == (method, protocol)]
        recipe = select_recipe(members)
        members = [row for row in members if row["recipe"] == recipe]
        published = PUBLISHED[protocol].get(method)
        cells = [
            str(len({row["seed"] for row in members})),
            format_cell([row for row in members if is_development_pair(row)], "h_score"),
            format_cell([row for row in members if not is_development_pair(row)], "h_score"),
            format_cell(members, "h_score"),
            f"{published.h_score:.1f}" if published else "",
            format_cell(members, "auroc"),
        ]
        lines.append([f"`{method}`", *recipe.split(", "), *cells])
    return format_markdown_table(lines)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.source_only", description=__doc__)
    add = parser.add_argument
    add("--root", type=Path, required=True, help="the directory that holds PACS/ and office31/")
    add("--out", type=Path, required=True, help="the directory for the tables")
    add("--runs", type=Path, default="runs/source_only.jsonl", help="the file of finished runs")
    add("--methods", nargs="+", default=METHODS)
    add("--protocols", nargs="+", choices=list(_DIRECTORIES), default=list(_DIRECTORIES))
    add("--seeds", nargs="+", type=int, default=[0])
    add("--source_images", type=int, help="train on at most this many images of each class")
    add("--target_images", type=int, help="test on at most this many images of each class")
    add("--steps", type=int, help="by default, that of the preset quick")
    add("--image_size", type=int, help="by default, that of the preset quick")
    add("--backbone", help="by default, that of the preset quick")
    options = vars(parser.parse_args(arguments))
    path, rows = options["runs"], []
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    common = {name: options[name] for name in ("source_images", "target_images")}
    common["settings"] = {k: options[k] for k in ("steps", "image_size", "backbone") if options[k]}
    finished = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    for method, protocol, seed in product(*map(options.get, ("methods", "protocols", "seeds"))):  # type: ignore[arg-type]
        for source in PROTOCOLS[protocol].sources:
            run = {"method": method, "protocol": protocol, "source": source, "seed": seed} | common
            record = next((record for record in finished if record["run"] == run), None)
            if record is None:
                record = {"run": run, "results": list(measure_run(run, options["root"]))}
                with path.open("a", encoding="utf-8") as file:
                    print(json.dumps(record), file=file)
            rows += [run | result for result in record["results"]]
    options["out"].mkdir(parents=True, exist_ok=True)
    for protocol in options["protocols"]:
        table = format_results(rows, protocol)
        (options["out"] / f"source_only_{protocol}.md").write_text(table + "\n", "utf-8")
        print(table, end="\n\n")


if __name__ == "__main__":
    main()
