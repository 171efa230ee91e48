"""Writing a run in the current format."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from ... import __version__
from ..._files import replace_atomically, write_json
from ...backbones.attachment import get_plain_state_dict
from ...data.directories import list_visible_entries
from ..config.settings import CUSTOM_PREFIX, check_threshold
from .files import MANIFEST_FILE, WEIGHTS_FILE
from .parts import describe_part

if TYPE_CHECKING:
    from .run import Run

FORMAT_VERSION = 2


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_output_directory(directory: Path) -> None:
    """Raise FileExistsError unless ``directory`` is absent or empty."""
    if directory.exists() and (not directory.is_dir() or list_visible_entries(directory)):
        content = "holds a run" if (directory / MANIFEST_FILE).exists() else "is not empty"
        raise FileExistsError(
            f"{directory} {content}, and is not replaced. Choose a new directory."
        )


def save_run(run: Run, directory: Path) -> None:
    """Write ``run`` into an absent or empty directory, which a failure leaves empty."""
    check_output_directory(directory)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / WEIGHTS_FILE).touch(exist_ok=False)  # of two concurrent saves, one fails here
    try:
        write_run(run, directory)
    except BaseException:
        for name in (MANIFEST_FILE, WEIGHTS_FILE):
            (directory / name).unlink(missing_ok=True)
        raise


def write_run(run: Run, directory: Path) -> None:
    """Write the weights, and then the manifest: a directory that has a manifest is complete."""
    classifier, backbone_arguments = run.classifier, run.backbone_arguments
    if run.backbone.startswith(CUSTOM_PREFIX):
        backbone_arguments = describe_part(classifier.encoder.model).get("arguments")
    check_threshold(classifier.threshold, classifier.score, classifier.unknown_score.bounds)
    with replace_atomically(directory / WEIGHTS_FILE) as temporary_path:
        mode = temporary_path.stat().st_mode
        try:
            save_file(_collect_weights(classifier), temporary_path)
        except SafetensorError as error:  # it reports a full disk this way
            raise OSError(str(error)) from error
        temporary_path.chmod(mode)  # save_file replaces the file with a private one
        digest = hash_file(temporary_path)
    manifest = {
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "method": run.method,
        "class_names": run.class_names,
        "threshold": float(classifier.threshold),
        "score": classifier.score,
        "backbone": run.backbone,
        "preprocessing": asdict(run.preprocessing),
        "precision": run.default_precision,
        "predictor": {
            "backbone_arguments": backbone_arguments,
            "class_count": classifier.num_classes,
            "head": describe_part(classifier.head),
            "score": describe_part(classifier.unknown_score),
        },
        "weights_sha256": digest,
        "settings": run.settings,
        "history": run.history,
    }
    write_json(directory / MANIFEST_FILE, manifest)


def _collect_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return the state as contiguous CPU tensors. Only those that share a storage are copied."""
    weights, addresses = {}, set()
    for name, tensor in get_plain_state_dict(module).items():
        tensor = tensor.cpu().contiguous()
        storage = tensor.untyped_storage()
        is_shared = storage.data_ptr() in addresses or storage.nbytes() != tensor.nbytes
        addresses.add(storage.data_ptr())
        weights[name] = tensor.clone() if is_shared else tensor
    return weights
