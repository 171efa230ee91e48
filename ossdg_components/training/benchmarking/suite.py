"""Running one method over all of the suite's tasks, on cached features."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from ..._checks import check_choice, check_count
from ..._progress import create_progress_bar
from ...backbones.encoder import add_texture_features
from ...data import ImageSet
from ...data.directories import StrPath
from ...images.decoding import hash_image
from ...methods import OpenSetClassifier
from ...methods.registry import MethodFactory, MethodSpec, find_method
from ...openset import auroc, open_set_metrics
from ...text import TextEncoder
from ..config.resolution import ConfigFiles, get_options, make_settings
from ..config.settings import Settings
from ..engine.backbone import build_backbone
from ..engine.devices import preserve_random_state, start_fabric
from ..engine.encoding import ImageEncoder
from ..engine.job import TrainingJob
from ..engine.names import list_class_texts
from ..engine.split import HashedImages, split_hashed
from .benchmark import Result
from .suite_tasks import SuiteTask, Test, iterate_tasks, read_domains

Naming = Literal["real", "numbers", "misleading"]

_MIN_IMAGES_PER_CLASS = 9
_MISLEADING_NAMES = """
    apple bridge candle dog elephant forest guitar hammer island jacket keyboard lemon mountain
    newspaper owl piano river sunflower tractor umbrella
""".split()  # noqa: SIM905


def run_suite(
    root: StrPath,
    method: str | MethodFactory = "probe",
    *,
    preset: str | None = None,
    seeds: Sequence[int] = (100, 101, 102),
    images_per_class: int | None = None,
    naming: Naming = "real",
    groups: Sequence[str] | None = None,
    config: ConfigFiles = None,
    **settings: Any,
) -> list[Result]:
    """Train and test a method with a frozen backbone on many class splits. It saves no runs.

    Args:
        root: a directory with any of ``PACS/``, ``office31/`` and ``field/``.
        method: as in :func:`make_settings`.
        preset: as in :func:`make_settings`.
        seeds: each decides the known classes, the training images and the run's seed.
        images_per_class: use a fixed sample of this size, and a third of it for Office-31.
        naming: what the method is told that the classes are called.
        groups: only these kinds of test, by the ``group`` of their rows.
        config: one or more YAML files of settings.
        settings: fields of :class:`Settings`.

    Returns:
        One row of metrics for each test.

    Example:
        >>> run_suite("data", "probe", preset="quick")[0]["h_score"]  # doctest: +SKIP
    """
    check_choice("naming", naming, get_args(Naming))
    if images_per_class is not None:
        check_count("images_per_class", images_per_class, _MIN_IMAGES_PER_CLASS)
    if "seed" in settings or not seeds:
        raise ValueError(f"run_suite takes a non-empty list seeds and no seed, got seeds={seeds}")
    spec = find_method(method)
    resolved = make_settings(spec, preset, config=config, **settings)
    if not resolved.frozen or resolved.devices != 1:
        raise ValueError(
            "The suite needs frozen_stages 'all' and devices 1, as in the preset 'best', got "
            f"{resolved.frozen_stages!r} and {resolved.devices}"
        )
    domains = read_domains(Path(root).expanduser(), images_per_class)
    tasks = [
        replace(task, tests=tests)
        for seed in dict.fromkeys(seeds)
        for task in iterate_tasks(domains, seed)
        if (tests := tuple(test for test in task.tests if not groups or test.group in groups))
    ]
    if not tasks:
        raise ValueError(f"groups must name a kind of test that {root} has data for, got {groups}")
    runner, rows = _SuiteRunner(spec, resolved, domains, naming), list[Result]()
    with (
        preserve_random_state(runner.fabric.device),
        create_progress_bar("tasks", len(tasks)) as bar,
    ):
        for task in tasks:
            rows += runner.run_task(task)
            bar.update()
    return rows


class _SuiteRunner:
    """Encodes every image once, and trains on each task as :func:`train` does."""

    def __init__(
        self, spec: MethodSpec, settings: Settings, domains: Mapping[str, ImageSet], naming: Naming
    ) -> None:
        self.spec, self.settings = spec, settings
        self.fabric = start_fabric(settings)
        self.backbone = backbone = build_backbone(settings, self.fabric.device)
        paths = [path for images in domains.values() for path in images.paths]
        self.digests = {path: hash_image(path) for path in paths}
        encoder = ImageEncoder(
            add_texture_features(backbone.encoder),
            backbone.preprocessing,
            settings.precision,
            settings.workers,
            backbone.fingerprint,
        )
        features = encoder.encode(paths, [self.digests[path] for path in paths])
        class_names = sorted({name for images in domains.values() for name in images.class_names})
        numbers = map(str, range(len(_MISLEADING_NAMES)))
        names = {"real": class_names, "numbers": [*numbers], "misleading": _MISLEADING_NAMES}
        self.other_names = None if naming == "real" else tuple(names[naming])
        # Fill the cache now, or each task with a new name would load the text encoder.
        if texts := list_class_texts(settings, backbone.name, names[naming]):
            TextEncoder(backbone.name).embed(texts)
        self.features = dict(zip(paths, features.to(self.fabric.device), strict=True))

    def run_task(self, task: SuiteTask) -> Iterator[Result]:
        adapts = self.spec.method_class.reads_target(get_options(self.settings, self.spec))
        predictor = None
        for test in task.tests:
            # No method adapts to unrelated images: they meet the predictor of the previous test.
            if predictor is None or (adapts and test.group != "unrelated"):
                target = task.training if test.group == "unrelated" else test.images
                predictor = self._train(task, target.paths if adapts else ())
            yield self._evaluate(predictor, task, test)

    def _train(self, task: SuiteTask, target_paths: Sequence[str]) -> OpenSetClassifier:
        settings, images = replace(self.settings, seed=task.seed), task.training
        job = TrainingJob(self.fabric, self.spec, settings, self.backbone, len(task.known))
        if job.method.needs_unknown:
            if (others := task.source_unknown) is None:
                raise ValueError(f"{self.spec.name} needs source unknowns: add PACS and Office-31")
            paths, names = images.paths + others.paths, images.names + others.names
            images = ImageSet(images.root, paths, names)
        digests = [self.digests[path] for path in images.paths]
        source = HashedImages(images, images.labels(task.known), digests)
        target_digests = {path: self.digests[path] for path in target_paths}
        class_names = (self.other_names or task.known)[: len(task.known)]
        with torch.enable_grad():
            return job.fit(split_hashed(source, class_names, target_digests, settings))[0]

    @torch.no_grad()
    def _evaluate(self, predictor: OpenSetClassifier, task: SuiteTask, test: Test) -> Result:
        labels = test.images.labels(task.known)
        features = torch.stack([self.features[path] for path in test.images.paths])
        prediction = predictor.decide(features[:, : predictor.encoder.num_features])
        metrics = open_set_metrics(prediction.labels, labels, len(task.known))
        closed_set = open_set_metrics(prediction.logits.argmax(1), labels, len(task.known))
        return {
            "group": test.group,
            "source": task.source,
            "target": test.domain,
            "seed": task.seed,
            "known": task.known,
            "h_score": metrics.h_score,
            "acc_known": metrics.acc_known,
            "acc_unknown": metrics.acc_unknown,
            "auroc": auroc(prediction.scores, labels),
            "closed_set_accuracy": closed_set.acc_known,
        }
