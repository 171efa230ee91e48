"""Reading images and labels from any kind of source."""

import os
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from .datasets import is_dataset, read_dataset
from .directories import StrPath, has_image_suffix, read_class_directories, scan_directory
from .image_set import ImageSet
from .lists import label_table
from .tables import read_table

type DataSource = StrPath | ImageSet | Dataset[Any]
"""A directory, a list file, an :class:`ImageSet`, or a torch or Hugging Face data set."""


def read_labelled(path: DataSource, *, list_root: StrPath | None = None) -> ImageSet:
    """Read the paths and labels of class directories, a list file or a data set.

    Hidden files, files that are not images and the outputs of earlier runs are ignored. If the
    class directories are all inside one ``images/`` directory, that level is skipped. If a list
    file numbers its classes, they are named after their directories where those distinguish the
    labels, and after the numbers otherwise.

    Args:
        path: a directory with one subdirectory for each class, a list file in UTF-8 or UTF-16, a
            :class:`torch.utils.data.Dataset` or a Hugging Face data set. An :class:`ImageSet` is
            returned unchanged.
        list_root: the directory that a list's paths are relative to; by default the list's
            directory, or its parent.

    Returns:
        The images as an :class:`ImageSet`.

    Raises:
        ValueError: the labels are missing or ambiguous, or the directory holds domains or splits.

    Example:
        >>> read_labelled("digits/paper").class_names
        ('0', '1', '2', '3', '4', '5', '6')
        >>> from torch.utils.data import TensorDataset
        >>> dataset = TensorDataset(torch.rand(3, 3, 8, 8), torch.tensor([0, 1, -1]))
        >>> read_labelled(dataset).class_names
        ('0', '1')
    """
    if isinstance(path, ImageSet):
        return path
    if is_dataset(path):
        return read_dataset(path, labelled=True)
    root = _check_path(path)
    if root.is_dir():
        return read_class_directories(root)
    if has_image_suffix(root.name):
        raise ValueError(f"{root} is one image. Expected class directories or a list file.")
    return label_table(read_table(root, list_root))


def find_images(path: DataSource, *, list_root: StrPath | None = None) -> list[str]:
    """List the images at any depth under a directory, in a list file or in a data set.

    No label is read. ``path`` and ``list_root`` are as in :func:`read_labelled`, and ``path`` may
    also be one image.

    Example:
        >>> [Path(path).name for path in find_images("digits/faded/7")[:2]]
        ['0007.png', '0017.png']
    """
    if isinstance(path, ImageSet):
        return list(path.paths)
    if is_dataset(path):
        return list(read_dataset(path, labelled=False).paths)
    root = _check_path(path)
    if root.is_dir():
        return scan_directory(root)
    if has_image_suffix(root.name):
        return [str(root)]
    table = read_table(root, list_root)
    return [str(table.root / row.path) for row in table.rows]


def _check_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            "Expected a directory, a list file, an ImageSet or a data set, "
            f"got {type(path).__name__}"
        )
    if not os.fspath(path):
        raise ValueError("The path of the images is empty. Use '.' for the current directory.")
    if not (root := Path(path).expanduser()).exists():
        raise ValueError(f"{root} does not exist")
    return root
