"""MNIST, USPS and SVHN, from torchvision's files to class directories."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .._progress import create_progress_bar


def extract_digit_directory(root: Path, domain: str, split: str) -> Path:
    """Return ``root/<domain>-images/<split>``, first writing it from torchvision's files."""
    directory = root / f"{domain}-images" / split
    if directory.is_dir():
        return directory
    dataset = _load_torchvision_dataset(root, domain, split)
    directory.parent.mkdir(exist_ok=True)
    with (
        TemporaryDirectory(prefix=".", dir=directory.parent) as temporary_directory,
        create_progress_bar(f"extracting {domain}", len(dataset)) as bar,
    ):
        partial = Path(temporary_directory, split)
        for index in range(len(dataset)):
            image, digit = dataset[index]
            (partial / str(digit)).mkdir(parents=True, exist_ok=True)
            image.save(partial / str(digit) / f"{index:05}.png")
            bar.update()
        try:
            partial.rename(directory)
        except OSError:
            if not directory.is_dir():  # otherwise another rank finished first
                raise
    return directory


def _load_torchvision_dataset(root: Path, domain: str, split: str) -> Any:
    from torchvision import datasets

    name, split_argument = domain.upper(), split if domain == "svhn" else split == "train"
    try:
        return getattr(datasets, name)(root, split_argument)
    except (RuntimeError, OSError) as error:
        raise ValueError(
            f"{name}'s {split} files are not in {root}. Get them with: "
            f"torchvision.datasets.{name}({str(root)!r}, {split_argument!r}, download=True)"
        ) from error
