"""Running a method over a protocol's domains, seeds and a sweep of settings."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from ..._files import write_json
from ...data import ImageSet, Protocol, find_images
from ...data.directories import StrPath
from ...images.decoding import DECODER_VERSION, hash_image
from ...methods.registry import MethodFactory, MethodSpec, find_method
from ..config.layers import describe_setting_changes, flatten
from ..config.resolution import ConfigFiles, get_options, make_settings
from ..config.settings import MACHINE_SETTINGS, Settings
from ..engine.devices import start_fabric
from ..engine.split import hash_images, hash_text, hash_weights_file
from ..evaluate import evaluate
from ..runs.files import MANIFEST_FILE
from ..runs.loading import load_run
from ..runs.run import Run
from ..train import TrainingRequest, run_training
from .tasks import Task, get_protocol, list_tasks

if TYPE_CHECKING:
    from lightning_fabric import Fabric

type Result = dict[str, Any]

_RESULTS_FILE = "results.json"


def benchmark(
    protocol: str,
    root: StrPath,
    method: str | MethodFactory,
    *,
    preset: str = "quick",
    out: StrPath = "runs",
    seeds: Sequence[int] = (0,),
    sources: Sequence[str] | None = None,
    leave_one_out: bool | Sequence[str] = False,
    closed_set: bool = False,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    config: ConfigFiles = None,
    **settings: Any,
) -> list[Result]:
    """Train on each source with each seed, and test on its targets. Finished runs are skipped.

    Args:
        protocol: a key of :data:`~ossdg_components.data.PROTOCOLS`.
        root: the directory that holds the data set.
        method: as in :func:`make_settings`.
        preset: as in :func:`make_settings`.
        out: runs go to ``out/<protocol>/<method>-<preset>/<source>-<seed>``.
        seeds: one run for each.
        sources: by default all of the protocol's.
        leave_one_out: test on each domain, or on each of those named, after training on all others.
        closed_set: make every class known, as domain generalization papers without unknowns do.
        sweep: values to try, by the dotted name of a setting. Every combination is run.
        config: one or more YAML files of settings.
        settings: fields of :class:`Settings`.

    Returns:
        One row for each source, target, seed and combination, with the metrics and the settings,
        for :func:`format_table`. Empty on every rank but the first.

    Raises:
        FileExistsError: ``out`` holds a finished run with other settings or data.

    Example:
        >>> print(format_table(benchmark("pacs", "data/PACS", "erm")))  # doctest: +SKIP
    """
    spec, sweep = find_method(method), sweep or {}
    chosen_protocol = get_protocol(protocol, spec)
    if "seed" in settings or "seed" in sweep:
        raise ValueError("benchmark does not accept seed; pass seeds=[...]")
    if not (seeds and all(sweep.values())):
        raise ValueError(f"seeds and the lists in sweep must not be empty, got {seeds} and {sweep}")
    if leave_one_out and sources:
        raise ValueError("sources cannot be combined with leave_one_out, which uses all domains")
    if closed_set:
        all_classes = (*chosen_protocol.known, *(chosen_protocol.unknown or ()))
        chosen_protocol = replace(chosen_protocol, known=all_classes, unknown=())
    domains = sources if isinstance(leave_one_out, bool) else leave_one_out
    read_domain = cache(partial(chosen_protocol.read, root))
    resolve = partial(make_settings, spec, preset, protocol=protocol, config=config)

    plan = []
    for values, seed in product(product(*sweep.values()), dict.fromkeys(seeds)):
        swept = dict(zip(sweep, values, strict=True))
        resolved = resolve(seed=seed, **settings | swept)
        reads_target = spec.method_class.reads_target(get_options(resolved, spec))
        name_parts = [spec.name, preset, *["closed"] * closed_set]
        group_name = "-".join([*name_parts, *(f"{k}={v}" for k, v in swept.items())])
        group_directory = Path(out).expanduser() / protocol / quote(group_name, "=")
        for task in list_tasks(chosen_protocol, domains, bool(leave_one_out), reads_target):
            for name in task.sources:  # find what is missing before hours of training
                read_domain(name).require(chosen_protocol.known)
            for name in task.targets:
                read_domain(name, "test")
            plan.append((task, resolved, group_directory / f"{task.name}-{seed}"))

    fabric, rows = start_fabric(plan[0][1]), list[Result]()
    for task, resolved, directory in plan:
        if fabric.world_size == 1:
            fabric = start_fabric(resolved)  # a sweep may change the precision
        runner = _TaskRunner(fabric, spec, resolved, chosen_protocol, read_domain)
        row_settings = {
            name: value
            for name, value in flatten(json.loads(json.dumps(asdict(resolved)))).items()
            if name not in (*MACHINE_SETTINGS, "seed")
        }
        common = {
            "protocol": protocol,
            "method": spec.name,
            "preset": preset,
            "seed": resolved.seed,
            "source": "+".join(task.sources),
            "adaptation": spec.method_class.needs_target,
            "leave_one_out": bool(leave_one_out),
            "closed_set": closed_set,
            "settings": row_settings,
        }
        rows += [common | {"target": k} | v for k, v in runner.run(task, directory).items()]
        fabric.barrier()
    return rows


class _TaskRunner:
    """Trains and tests tasks, reusing only what was computed from the same settings and data."""

    def __init__(
        self,
        fabric: Fabric,
        spec: MethodSpec,
        settings: Settings,
        protocol: Protocol,
        read_domain: Callable[..., ImageSet],
    ) -> None:
        self.fabric, self.spec, self.settings = fabric, spec, settings
        self.protocol, self.read_domain = protocol, read_domain

    def run(self, task: Task, directory: Path) -> dict[str, Result]:
        """Return the metrics of each target; nothing on every rank but the first."""
        request = self._build_request(task, directory)
        is_finished = self.fabric.broadcast((directory / MANIFEST_FILE).exists())
        run = None if is_finished else run_training(self.fabric, request)
        if not self.fabric.is_global_zero:
            return {}
        manifest_text = (directory / MANIFEST_FILE).read_text("utf-8")
        manifest = json.loads(manifest_text)
        changes = describe_setting_changes(
            manifest["settings"], asdict(self.settings), MACHINE_SETTINGS
        )
        if manifest["history"].get("inputs") != request.provenance["inputs"]:
            changes.append("its images, masks or pretrained file differ")
        if changes:
            raise FileExistsError(
                f"{directory} holds another run: {'; '.join(changes)}. Choose another out."
            )
        targets = {t: self.protocol.as_target(self.read_domain(t, "test")) for t in task.targets}
        key = hash_text(
            repr((manifest_text, DECODER_VERSION, [*map(hash_images, targets.values())]))
        )
        return self._load_results(directory, key) or self._evaluate(run, directory, targets, key)

    def _build_request(self, task: Task, directory: Path) -> TrainingRequest:
        domains = [self.protocol.as_source(self.read_domain(name)) for name in task.sources]
        source = domains[0] if len(domains) == 1 else ImageSet.concatenate(domains)
        target_paths = None
        if self.spec.method_class.reads_target(get_options(self.settings, self.spec)):
            target_paths = self.protocol.as_target(self.read_domain(task.targets[0])).paths
        mask_files = find_images(self.settings.masks) if Path(self.settings.masks).is_dir() else []
        digests = (
            hash_images(source),
            sorted(map(hash_image, target_paths or ())),
            [*map(hash_image, mask_files)],
            hash_weights_file(self.settings),
        )
        return TrainingRequest(
            self.spec,
            self.settings,
            source,
            directory,
            self.protocol.known,
            target_paths,
            provenance={"inputs": hash_text(repr(digests))},
        )

    def _load_results(self, directory: Path, key: str) -> dict[str, Result] | None:
        try:
            results: dict[str, Result] = json.loads((directory / _RESULTS_FILE).read_bytes())[key]
        except OSError, ValueError, KeyError, TypeError:
            return None
        return results

    def _evaluate(
        self, run: Run | None, directory: Path, targets: dict[str, ImageSet], key: str
    ) -> dict[str, Result]:
        settings = self.settings
        run = run or load_run(
            directory,
            device=self.fabric.device,
            precision=settings.precision,
            workers=settings.workers,
        )
        run.cache_features = settings.frozen  # every source and seed is tested on the same images
        results = {
            name: evaluate(run, images, name=name).summary() for name, images in targets.items()
        }
        write_json(directory / _RESULTS_FILE, {key: results})
        return results
