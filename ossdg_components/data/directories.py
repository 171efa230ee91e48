"""Finding images in directories, and their classes in the directories' names."""

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from .class_names import format_names, normalize_name
from .image_set import ImageSet

StrPath = str | os.PathLike[str]
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".bmp", ".dib", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".avif", ".heic", ".heif", ".hif"),
    *(".jp2", ".j2k", ".jpx", ".jpf", ".tga", ".pcx", ".qoi"),
)
_UNSUPPORTED_SUFFIXES = (
    *(".dcm", ".dicom", ".nii", ".nii.gz", ".czi", ".nd2", ".svs", ".fits", ".exr", ".hdr", ".jxl"),
    *(".svg", ".eps", ".psd", ".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf"),
)
_RUN_FILES = ("run.json", "started.json")
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?|(dev)|(eval))(?:set)?(?![a-z])"
)
# Subdirectories that group a class's images by when or how they were taken.
_ACQUISITION_NAME = re.compile(
    r"(19|20)\d\d([ .]?\d\d){0,2}|(batch|part|day|week|session|cam|camera|site|plate|shard) ?\d+"
)


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def list_visible_entries(directory: StrPath) -> list[os.DirEntry[str]]:
    """Return the entries in order of name, without hidden files and archive metadata."""
    with os.scandir(directory) as entries:
        visible = [e for e in entries if e.name[0] != "." and e.name not in ("__MACOSX", "@eaDir")]
    return sorted(visible, key=lambda entry: entry.name)


def scan_directory(root: Path) -> list[str]:
    """Return the images at any depth under ``root``, in order of path."""
    ancestors = {root.resolve(), *root.resolve().parents}
    ancestors.update(parent.resolve() for parent in Path(os.path.abspath(root)).parents)
    entries = list_visible_entries(root)
    paths = [path for entry in entries for path in _scan_entry(entry, ancestors, set())]
    if not paths:
        raise ValueError(f"{root} holds no images ({', '.join(IMAGE_SUFFIXES)})")
    return paths


def read_class_directories(root: Path) -> ImageSet:
    """Read ``root/<class>/**/<image>``."""
    paths = scan_directory(root)
    prefix_length = len(os.path.join(root, ""))
    files = [path[prefix_length:].split(os.sep) for path in paths]
    first = files[0][0]
    if first.casefold() == "images" and all(p[0] == first and len(p) > 2 for p in files):
        return read_class_directories(root / first)
    if loose := [parts[0] for parts in files if len(parts) == 1]:
        raise ValueError(
            f"{root} must hold one directory for each class, but {len(loose)} images, such as "
            f"{loose[0]}, are outside any class directory"
        )
    _check_depth(root, files)
    names = tuple(parts[0] for parts in files)
    empty_classes = tuple(_find_empty_classes(root, set(names)))
    if empty_classes:
        warnings.warn(f"There are no images in {format_names(empty_classes)}", stacklevel=3)
    return ImageSet(root, tuple(paths), names, empty_classes=empty_classes)


def find_split_names(names: Iterable[str]) -> list[str]:
    """Return names that differ only in a split's word, as ``seg_train`` and ``seg_test`` do."""
    groups: dict[str, dict[str, int | None]] = defaultdict(dict)
    for name in names:
        if match := _SPLIT_WORD.search(name.casefold()):
            remainder = re.sub(r"[\W\d_]", "", _SPLIT_WORD.sub("", name.casefold()))
            groups[remainder][name] = match.lastindex
    return next((list(group) for group in groups.values() if len(set(group.values())) > 1), [])


def _scan_entry(entry: os.DirEntry[str], ancestors: set[Path], visited: set[Path]) -> Iterator[str]:
    """Follow links, except to ``ancestors`` or to a directory that was already ``visited``."""
    if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
        # A broken link is listed, so that it is reported as unreadable.
        if has_image_suffix(entry.name) and (entry.is_symlink() or entry.is_file()):
            yield entry.path
        return
    directory = Path(entry).resolve()
    if directory in ancestors or directory in visited:
        return
    if any((directory / name).is_file() for name in _RUN_FILES):
        return
    visited.add(directory)
    ancestors = ancestors.union(directory.parents)
    for child in list_visible_entries(entry):
        yield from _scan_entry(child, ancestors, visited)


def _find_empty_classes(root: Path, class_names: set[str]) -> Iterator[str]:
    """Yield directories without images, and reject those whose images cannot be reached or read."""
    for entry in list_visible_entries(root):
        if entry.name in class_names:
            continue
        if not os.path.exists(entry) and not os.path.splitext(entry.name)[1]:
            raise ValueError(f"{entry.path} links to {os.readlink(entry)}, which does not exist")
        if not os.path.isdir(entry) or root.resolve().is_relative_to(Path(entry).resolve()):
            continue
        files = [name for _, _, names in os.walk(entry) for name in names]
        if any(name in (*_RUN_FILES, ".lock") for name in files):
            continue
        if unsupported := [name for name in files if name.lower().endswith(_UNSUPPORTED_SUFFIXES)]:
            raise ValueError(
                f"{entry.path} has no image in a supported format. Convert its files, such as "
                f"{unsupported[0]}, to PNG, TIFF or JPEG, or move the directory."
            )
        yield entry.path


def _check_depth(root: Path, files: list[list[str]]) -> None:
    """Reject a directory one level too high, whose splits or domains would be read as classes."""
    subdirectories: dict[str, Counter[str]] = defaultdict(Counter)
    for top, *rest in files:
        rest = rest[1:] if rest[0].casefold() == "images" else rest
        subdirectories[top][normalize_name(rest[0]) if len(rest) > 1 else ""] += 1
    nested = {
        top: counts.keys() - {""}
        for top, counts in subdirectories.items()
        if 2 * counts[""] < counts.total()
    }
    tops = {top.casefold() for top in subdirectories}
    if "images" in tops and tops & {"masks", "labels", "annotations"}:
        raise ValueError(
            f"{root} holds images and their annotations ({format_names(subdirectories)}), not "
            "classes. Pass a directory of class directories, or a list file."
        )
    splits = find_split_names(subdirectories)
    if len(nested) == 1 and not splits:
        splits = [top for top in nested if top.casefold() == "train" and len(nested[top]) > 1]
    if 3 * len(splits) >= len(subdirectories):
        example = next((name for name in splits if "train" in name.casefold()), splits[0])
        raise ValueError(
            f"{root} seems to hold domains or splits ({format_names(subdirectories)}), not "
            f"classes. Pass one of them, such as {root / example}"
        )
    if len(nested) < len(subdirectories):
        return
    shared = sorted(set.intersection(*nested.values()))
    if len(shared) > 1 and not all(map(_ACQUISITION_NAME.fullmatch, shared)):
        raise ValueError(
            f"{root} seems to hold domains or splits ({format_names(nested)}), not classes: each "
            f"has the subdirectories {format_names(shared, 5)}. If those are the classes, pass one "
            f"domain, such as {root / next(iter(nested))}. Otherwise, pass a list file of paths "
            "and class names, or a torchvision ImageFolder."
        )
