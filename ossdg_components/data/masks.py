"""Pairing images with a user's mask files."""

import os
from collections import defaultdict
from pathlib import Path

from ..images.masks import load_mask
from ..images.sources import DatasetItem
from .directories import StrPath, scan_directory
from .image_set import ImageSet
from .inspection import map_checked


def find_mask_files(images: ImageSet, directory: StrPath, *, progress: bool = True) -> list[str]:
    """Return each image's mask file, after checking that it loads and can be aligned.

    The mask of ``<root>/dog/1.jpg`` is ``<directory>/dog/1.png`` or ``dog/1.jpg.png``, in any image
    format. With several domains, ``<directory>/<root's name>/dog/1.png`` is tried first.
    """
    directory = Path(directory).expanduser()
    if not directory.is_dir():
        raise ValueError(
            f"masks must be 'clip', 'saliency', 'none' or a directory, got '{directory}'"
        )
    by_stem = defaultdict(list)
    for file in scan_directory(directory):
        by_stem[os.path.splitext(os.path.relpath(file, directory))[0]].append(file)
    files = []
    first_users: dict[str, str] = {}
    for index, path in enumerate(images.paths):
        if isinstance(path, DatasetItem):
            raise ValueError(
                f"{path} has no file name to find its mask by. Set masks to 'clip', 'saliency' or "
                "'none', or pass the images as files."
            )
        root = images.get_root(index)
        relative = os.path.relpath(path, root)
        names = [relative]
        if images.domain_roots:
            names.insert(0, os.path.join(_get_domain_name(root, images.domain_roots), relative))
        stems = [stem for name in names for stem in (name, os.path.splitext(name)[0])]
        found = next((by_stem[stem] for stem in stems if stem in by_stem), [])
        if len(found) != 1:
            raise ValueError(
                f"{path} must have one mask, such as {directory / stems[1]}.png, "
                f"but has {len(found)}"
            )
        if (other := first_users.setdefault(found[0], path)) != path:
            raise ValueError(
                f"{found[0]} could be the mask of both {other} and {path}. Give each its own, "
                f"such as {directory / stems[0]}.png"
            )
        files += found

    def check_mask(index: int) -> None:
        load_mask(files[index], 1, image=images.paths[index])

    map_checked(check_mask, range(len(files)), "checking masks", progress=progress)
    return files


def _get_domain_name(root: Path, roots: tuple[Path, ...]) -> str:
    """Return the first part of ``root`` that differs among the domains."""
    common = os.path.commonpath([os.path.abspath(path) for path in roots])
    return os.path.relpath(root, common).split(os.sep)[0].removeprefix(os.curdir)
