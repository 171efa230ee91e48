"""Writing files atomically, and never over a file of another kind."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4


def check_replaceable(path: Path, kind: str, is_earlier_output: Callable[[Path], bool]) -> None:
    """Raise FileExistsError unless ``path`` is absent or an earlier output of this ``kind``."""
    if path.exists() and not (path.is_file() and is_earlier_output(path)):
        raise FileExistsError(
            f"{path} exists and is not {kind} written by ossdg, so it is not replaced. "
            "Choose another path."
        )


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces ``path`` when the block succeeds.

    A replaced file keeps its permissions, and a symbolic link keeps pointing to it.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid4().hex}.partial{path.suffix}")
    try:
        # Created first, so that private content is never readable under wider permissions.
        temporary_path.touch(0o600 if path.exists() else 0o666)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        os.replace(temporary_path, path)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")
