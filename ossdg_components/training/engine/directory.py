"""A run's directory during training: its lock and its checkpoint."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch

from ..._extras import require_extra
from ..._files import replace_atomically, write_json
from ...data.directories import list_visible_entries
from ..config.layers import describe_setting_changes
from ..config.settings import MACHINE_SETTINGS
from ..runs.files import CHECKPOINT_FILE, LOCK_FILE, MANIFEST_FILE, STARTED_FILE


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check_available(self) -> None:
        """Reject a finished run, and a directory that holds anything but an unfinished one."""
        path = self.path
        if (path / MANIFEST_FILE).exists():
            raise FileExistsError(f"{path} holds a finished run. Choose another directory.")
        is_empty = not path.exists() or (path.is_dir() and not list_visible_entries(path))
        if not (is_empty or (path / STARTED_FILE).exists()):
            raise FileExistsError(f"{path} exists and is not a run. Choose a new directory.")

    @contextmanager
    def lock(self, identity: Mapping[str, Any]) -> Iterator[None]:
        """Hold the directory for a new run, or for the run that its checkpoint belongs to."""
        with require_extra():
            from filelock import FileLock, Timeout

        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / LOCK_FILE).acquire(blocking=False)
        except Timeout:
            raise FileExistsError(f"Another process is training in {self.path}") from None
        with lock:
            self.check_available()
            if (self.path / CHECKPOINT_FILE).exists():
                self._check_identity(identity)
            for partial_file in self.path.glob(".*.partial.*"):
                partial_file.unlink()
            write_json(self.path / STARTED_FILE, identity)
            yield
            (self.path / CHECKPOINT_FILE).unlink(missing_ok=True)
            (self.path / STARTED_FILE).unlink()
        (self.path / LOCK_FILE).unlink(missing_ok=True)

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        with replace_atomically(self.path / CHECKPOINT_FILE) as temporary_path:
            try:
                torch.save(state, temporary_path)
            except RuntimeError as error:  # torch's writer reports a full disk this way
                raise OSError(f"{error!s:.200}") from error

    def load_checkpoint(self) -> dict[str, Any] | None:
        file = self.path / CHECKPOINT_FILE
        if not file.exists():
            return None
        with self._explain_damage(file):
            with ZipFile(file) as archive:  # torch.load does not verify the checksums
                if member := archive.testzip():
                    raise ValueError(f"{member} has a wrong checksum")
            state: dict[str, Any] = torch.load(file, "cpu", weights_only=True)
            if "stepper" not in state:
                raise ValueError("release 0.1.0 wrote it, and only that release can resume it")
        return state

    def _check_identity(self, identity: Mapping[str, Any]) -> None:
        with self._explain_damage(self.path / STARTED_FILE):
            saved = json.loads((self.path / STARTED_FILE).read_bytes())
        if changes := describe_setting_changes(saved, identity, MACHINE_SETTINGS):
            raise FileExistsError(
                f"{self.path} holds an unfinished run that differs: {'; '.join(changes)}. "
                "Repeat its command to resume it, or choose another directory."
            )

    @contextmanager
    def _explain_damage(self, file: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a damaged archive or pickle raises many kinds
            raise ValueError(
                f"Cannot resume from {file}: {error!s:.200}. Delete "
                f"{self.path / CHECKPOINT_FILE} to train from the start."
            ) from error
