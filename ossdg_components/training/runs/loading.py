"""Opening a saved run."""

import json
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ..._checks import check_count
from ..._modules import to_channels_last
from ..._torch_compat import tree_leaves
from ...data.directories import StrPath
from ...data.preprocessing import MAX_IMAGE_SIZE, Preprocessing
from ...methods import OpenSetClassifier
from ...openset import Score
from ..config.settings import CUSTOM_PREFIX, Precision, check_threshold
from ..engine.backbone import create_untrained_model
from ..engine.devices import resolve_device, resolve_precision
from .files import MANIFEST_FILE, WEIGHTS_FILE
from .migrations import migrate_format_1
from .parts import CustomPart, build_custom_part, build_part
from .run import Run
from .saving import FORMAT_VERSION, hash_file

_RANDOM_STATE_LOCK = threading.Lock()


def load_run(
    directory: StrPath,
    *,
    device: torch.device | str | None = None,
    precision: Precision = "auto",
    workers: int | None = None,
    parts: Sequence[CustomPart] = (),
) -> Run:
    """Load a saved :class:`Run`. This needs no network, and executes no code from the files.

    Args:
        directory: the run's directory.
        device: the device for prediction. The default is a CUDA GPU if there is one.
        precision: the precision of the encoder: ``"32-true"``, ``"bf16-mixed"``, ``"16-mixed"`` or
            ``"auto"``. The last is bfloat16 on hardware that supports it, but float32 for a run
            from release 0.1.0. The head and the score always use float32.
        workers: the number of threads that load images. The default is one for each core.
        parts: any classes of your own that the run's classifier contains, or instances of them.

    Raises:
        ValueError: the directory is not a finished run, is damaged, needs a newer release, or
            needs a class that ``parts`` lacks.

    Example:
        >>> load_run("runs/digits").class_names
        ('0', '1', '2', '3')
    """
    path, target_device = Path(directory).expanduser(), resolve_device(device)
    resolve_precision(precision, target_device.type)  # validates it
    if workers is not None:
        check_count("workers", workers, 0)
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if not (path / MANIFEST_FILE).is_file():
        raise ValueError(
            f"{path} is not a finished run: it has no {MANIFEST_FILE}. If its training was "
            "stopped, repeat the command to resume it."
        )
    try:
        manifest = _read_manifest(path)
        with ThreadPoolExecutor(1) as executor:  # the checksum is computed while the model is built
            verification = executor.submit(_verify_checksum, path, manifest)
            try:
                manifest, classifier = _load_classifier(path, manifest, parts)
            finally:
                verification.result()
        default_precision = manifest.get("precision", "auto")
        resolve_precision(default_precision, target_device.type)
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in manifest["preprocessing"].items()
        }
        return Run(
            path,
            to_channels_last(classifier.eval().to(target_device)),
            tuple(manifest["class_names"]),
            Preprocessing(**fields),
            manifest["method"],
            manifest["settings"],
            manifest["history"],
            default_precision if precision == "auto" else precision,
            workers=workers,
            default_precision=default_precision,
            backbone=manifest["backbone"],
            backbone_arguments=manifest["predictor"]["backbone_arguments"],
        )
    except (ValueError, KeyError, TypeError, OSError, RuntimeError, SafetensorError) as error:
        reason = str(error) if type(error) is ValueError else repr(error)
        raise ValueError(f"Cannot load the run in {path}: {reason:.600}") from error


def _read_manifest(directory: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((directory / MANIFEST_FILE).read_bytes())
    if manifest["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"its format is {manifest['format_version']}, and this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade ossdg_components."
        )
    return manifest


def _verify_checksum(directory: Path, manifest: dict[str, Any]) -> None:
    has_checksum = manifest["format_version"] > 1
    if has_checksum and hash_file(directory / WEIGHTS_FILE) != manifest["weights_sha256"]:
        raise ValueError(f"{WEIGHTS_FILE} is damaged: it fails the checksum in {MANIFEST_FILE}")


def _load_classifier(
    directory: Path, manifest: dict[str, Any], parts: Sequence[CustomPart]
) -> tuple[dict[str, Any], OpenSetClassifier]:
    """Return the manifest in the current format, and its classifier on the CPU."""
    # Not memory-mapped: overwriting the file must not change or crash a loaded run.
    weights = load_file(directory / WEIGHTS_FILE, backend="pread")
    if manifest["format_version"] == 1:
        manifest = migrate_format_1(manifest, weights)
    size = manifest["preprocessing"]["size"]
    check_count("size", size, maximum=MAX_IMAGE_SIZE)
    example_input = torch.zeros(1, 3, size, size)
    # On the meta device, nothing is initialised and no random number is drawn.
    with suppress(Exception):  # a constructor that reads a tensor's values fails with any error
        with torch.device("meta"):
            classifier = _build_classifier(manifest, example_input, [])
        dtypes = {name: tensor.dtype for name, tensor in classifier.state_dict().items()}
        state = {name: t.to(dtypes.get(name, t.dtype)) for name, t in weights.items()}
        classifier.load_state_dict(state, assign=True)
        if not _has_meta_tensors(classifier):
            return manifest, classifier
    # Custom parts, and tensors outside the state dict such as rotary tables, need a real build.
    with _RANDOM_STATE_LOCK, torch.random.fork_rng(devices=[]):
        classifier = _build_classifier(manifest, example_input, list(parts))
    classifier.load_state_dict(weights)
    return manifest, classifier


def _has_meta_tensors(model: nn.Module) -> bool:
    values = tree_leaves([vars(module) for module in model.modules()])
    return any(isinstance(value, Tensor) and value.is_meta for value in values)


def _build_classifier(
    manifest: dict[str, Any], example_input: Tensor, parts: list[CustomPart]
) -> OpenSetClassifier:
    name, predictor, threshold = manifest["backbone"], manifest["predictor"], manifest["threshold"]
    if (name_count := len(manifest["class_names"])) != predictor["class_count"]:
        raise ValueError(
            f"class_names must have {predictor['class_count']} names, got {name_count}"
        )
    if name.startswith(CUSTOM_PREFIX):
        model = build_custom_part(name, predictor["backbone_arguments"], parts)
    else:
        model = create_untrained_model(name, predictor["backbone_arguments"])
    score = build_part(predictor["score"], parts)
    if not isinstance(score, Score):
        raise ValueError(f"its score must be a Score, got {type(score).__name__}")
    classifier = OpenSetClassifier(
        model,
        name_count,
        score=score,
        threshold=float(threshold),
        example_input=example_input,
    )
    check_threshold(classifier.threshold, classifier.score, score.bounds)
    if manifest["score"] != classifier.score:
        raise ValueError(
            f"score is {manifest['score']!r}, but it was fitted as {classifier.score!r}"
        )
    classifier.head = build_part(predictor["head"], parts)
    return classifier
