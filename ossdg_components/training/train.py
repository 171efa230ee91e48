"""From a user's images to a saved run."""

import json
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._checks import UNKNOWN
from .._modules import copy_module
from ..backbones import remove_style_aug
from ..data import ImageSet
from ..data.directories import StrPath
from ..methods.registry import MethodFactory, MethodSpec, find_method
from ..openset import Score
from .config.resolution import ConfigFiles, make_settings
from .config.settings import Settings
from .engine.backbone import build_backbone
from .engine.devices import (
    preserve_random_state,
    seed_generators,
    start_fabric,
    use_deterministic_kernels,
)
from .engine.directory import RunDirectory
from .engine.job import TrainingJob
from .engine.loggers import open_loggers
from .engine.split import read_source, read_target, select_source_images, split_data
from .evaluate import evaluate
from .reports.page import write_report
from .reports.plots import save_views
from .runs.calibration import sample_digests
from .runs.files import REPORT_FILE, VIEWS_FILE
from .runs.loading import load_run
from .runs.run import Run
from .runs.saving import write_run

if TYPE_CHECKING:
    from lightning_fabric import Fabric

_COLLAPSE_FRACTION = 0.9


@dataclass(frozen=True)
class TrainingRequest:
    """The resolved arguments of :func:`train`."""

    spec: MethodSpec
    settings: Settings
    source: ImageSet
    output_directory: Path
    known: Sequence[str] | None = None
    target_paths: Sequence[str] | None = None
    report: bool = False
    custom_backbone: nn.Module | None = None
    custom_score: Score | None = None
    loggers: Sequence[Any] = ()
    provenance: dict[str, Any] = field(default_factory=dict)
    """Saved in the run's history, for a caller that must recognise the run later."""


def train(
    method: str | MethodFactory,
    source: Any,
    out: StrPath,
    *,
    known: Sequence[str] | None = None,
    target: Any = None,
    preset: str | None = None,
    config: ConfigFiles = None,
    report: bool = False,
    loggers: Sequence[Any] = (),
    list_root: StrPath | None = None,
    **settings: Any,
) -> Run | None:
    """Train an open-set classifier and save it. Repeating the call resumes an interrupted run.

    Args:
        method: a name such as ``"probe"`` or ``"erm"``, or your own
            :class:`~ossdg_components.methods.Method`, as in :func:`make_settings`.
        source: the labelled training images: class directories, a list file or a data set. A list
            of these gives several source domains.
        out: a new directory for the run.
        known: the names of the classes to learn. The default is all classes.
        target: unlabelled images, for a method that adapts to them.
        preset: the name of one of the method's presets, as in :func:`make_settings`.
        config: one or more YAML files of settings, or saved runs.
        report: also write ``report.html`` and ``views.png``, which show some training images.
        loggers: Lightning Fabric loggers, which get the losses and the validation metrics.
        list_root: the directory that the paths in list files are relative to.
        settings: fields of :class:`Settings`. ``backbone`` may also be an ``nn.Module``, and
            ``score`` a :class:`~ossdg_components.Score`. Both are copied.

    Returns:
        The :class:`Run`. In distributed training, every rank but the first gets ``None``.

    Raises:
        ValueError: a setting, a class or an image is invalid. This is found before the first step.
        FileExistsError: ``out`` contains anything other than this unfinished run.
        FloatingPointError: a loss or a weight became NaN.

    Example:
        With your own photographs, start with ``train("probe", source, out)``, which downloads a
        pretrained backbone. This example runs offline, on the built-in digits.

        >>> data = write_demo_data("digits")
        >>> run = train(
        ...     "erm", data / "paper", "runs/digits", known=["0", "1", "2", "3"], preset="quick",
        ...     backbone="small", pretrained=False, frozen_stages=0, image_size=32,
        ...     steps=100, lr=0.02, backbone_lr_scale=1.0,
        ... )
        >>> run.class_names
        ('0', '1', '2', '3')
    """
    spec, backbone, score = find_method(method), settings.get("backbone"), settings.get("score")
    if isinstance(score, nn.Module) and not isinstance(score, Score):
        raise TypeError(f"score must be a name or a Score, got {type(score).__name__}")
    resolved = make_settings(spec, preset, config=config, **settings)
    RunDirectory(output_directory := Path(out).expanduser()).check_available()
    request = TrainingRequest(
        spec,
        resolved,
        read_source(source, list_root),
        output_directory,
        known,
        read_target(target, list_root),
        report,
        backbone if isinstance(backbone, nn.Module) else None,
        copy_module(score) if isinstance(score, Score) else None,
        loggers,
    )
    return run_training(start_fabric(resolved), request)


def run_training(fabric: Fabric, request: TrainingRequest) -> Run | None:
    """Train in processes that are already launched, leaving the caller's random state as it is."""
    deterministic_mode = use_deterministic_kernels(request.settings.deterministic)
    with preserve_random_state(fabric.device), deterministic_mode, torch.enable_grad():
        run = _train_and_save(fabric, request)
    for message in run.history["warnings"] if run else ():
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return run


def _train_and_save(fabric: Fabric, request: TrainingRequest) -> Run | None:
    settings, source, is_first_rank = request.settings, request.source, fabric.is_global_zero
    class_names = source.require(request.known)
    if len(class_names) < 2:
        raise ValueError(f"Training needs at least 2 known classes, got {list(class_names)}")
    seed_generators(settings.seed, fabric.device)
    backbone = build_backbone(settings, fabric.device, request.custom_backbone)
    job = TrainingJob(
        fabric, request.spec, settings, backbone, len(class_names), request.custom_score
    )
    source = select_source_images(job.method, source, class_names, request.target_paths is not None)
    split = split_data(source, class_names, request.target_paths or (), settings, is_first_rank)
    inputs = job.load_inputs(split)
    is_function = not isinstance(request.spec.factory, type)
    method_name = type(job.method).__name__ if is_function else request.spec.name

    directory = RunDirectory(request.output_directory)
    with ExitStack() as stack:
        loggers: Sequence[Any] = ()
        if is_first_rank:
            stack.enter_context(directory.lock({"method": method_name, **job.identity}))
            loggers = stack.enter_context(open_loggers(settings, directory.path, request.loggers))
        loop = job.create_loop(loggers)
        if state := fabric.broadcast(directory.load_checkpoint() if is_first_rank else None):
            loop.load_state_dict(state)
        loop.fit(lambda: directory.save_checkpoint(loop.state_dict()) if is_first_rank else None)
        if not is_first_rank:
            return None
        if request.report and not job.method.classifier.takes_features:
            batch = inputs.prepare_batch(next(inputs.iterate_batches(range(1))))
            save_views(directory.path / VIEWS_FILE, job.method.train(), batch, inputs.preprocessing)
        predictor, history = job.finish(loop)
        run = Run(
            directory.path,
            remove_style_aug(predictor),
            class_names,
            inputs.preprocessing,
            method_name,
            json.loads(json.dumps(asdict(settings))),
            history | request.provenance,
            settings.precision,
            workers=settings.workers,
            backbone=backbone.name,
            backbone_arguments=backbone.arguments,
        )
        run.history["source_digests"] = sample_digests(split.training.digests)
        run.history["warnings"] = _detect_collapse(run, inputs.encode_target_sample())
        write_run(run, directory.path)
    if request.report:
        run.cache_features = settings.frozen
        validation = evaluate(run, split.validation.images, name="source validation")
        write_report(directory.path / REPORT_FILE, run, [validation], training_views=True)
    # Loading it proves that the saved files give this predictor.
    modules = [*predictor.encoder.children(), *predictor.head.modules(), predictor.unknown_score]
    options: dict[str, Any] = {"precision": settings.precision, "workers": settings.workers}
    return load_run(directory.path, device=fabric.device, parts=modules, **options)


@torch.no_grad()
def _detect_collapse(run: Run, target_features: torch.Tensor) -> list[str]:
    """Return a warning if nearly all target images get one label. No true label is read."""
    if not len(target_features):
        return []
    labels = run.classifier.decide(target_features).labels.cpu()
    mode = int(labels.mode().values)
    fraction = (labels == mode).float().mean().item()
    if fraction < _COLLAPSE_FRACTION:
        return []
    label = "unknown" if mode == UNKNOWN else f"as the class {run.class_names[mode]!r}"
    return [
        f"The run may have collapsed: it labels {fraction:.0%} of the target images {label}. "
        "Unless that is expected, train for more steps, start the adaptation later, or lower the "
        "weight of its loss."
    ]
