"""From a user's images to checked training, validation and target sets."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from ..._checks import UNKNOWN
from ...data import ImageSet, find_images, read_labelled
from ...data.directories import StrPath
from ...data.inspection import check_label_conflicts, inspect_images, split_validation
from ...images.decoding import ValueRange, hash_image
from ...methods import Method
from ..config.settings import Settings


@dataclass(frozen=True)
class HashedImages:
    """Labelled images, with the content digest of each."""

    images: ImageSet
    labels: Tensor
    digests: Sequence[str]

    def __len__(self) -> int:
        return len(self.images)

    def select(self, indices: Sequence[int]) -> Self:
        digests = [self.digests[index] for index in indices]
        return type(self)(self.images.subset(indices), self.labels[list(indices)], digests)

    def sample_indices(self, count_per_class: int, label_minimum: int = 0) -> list[int]:
        """Return the indices of the images with the lowest digests in each class."""
        by_label: dict[int, list[int]] = {}
        labels = self.labels.tolist()
        for index in sorted(range(len(self)), key=self.digests.__getitem__):
            by_label.setdefault(labels[index], []).append(index)
        kept_labels = sorted(label for label in by_label if label >= label_minimum)
        return [index for label in kept_labels for index in by_label[label][:count_per_class]]


@dataclass(frozen=True)
class DataSplit:
    class_names: tuple[str, ...]
    training: HashedImages
    validation: HashedImages
    target_paths: Sequence[str]
    target_digests: Sequence[str]
    value_range: ValueRange | None
    digest: str
    """Changes with any image, label or domain, but not when the directories move."""


def read_source(source: Any, list_root: StrPath | None = None) -> ImageSet:
    """Read one domain, or a list of domains."""
    if not _is_list_of_domains(source):
        return read_labelled(source, list_root=list_root)
    if not source:
        raise ValueError("source must name at least one domain, got an empty list")
    domains = [read_labelled(domain, list_root=list_root) for domain in source]
    return domains[0] if len(domains) == 1 else ImageSet.concatenate(domains)


def read_target(target: Any, list_root: StrPath | None = None) -> list[str] | None:
    """List the images of one unlabelled set, or of a list of them."""
    if target is None:
        return None
    targets = target if _is_list_of_domains(target) else [target]
    return [path for item in targets for path in find_images(item, list_root=list_root)]


def select_source_images(
    method: Method, source: ImageSet, class_names: Sequence[str], has_target: bool
) -> ImageSet:
    """Return the source images that ``method`` trains on, and check that its inputs are given."""
    name, known_images = type(method).__name__, source.only(class_names)
    if method.needs_target and not has_target:
        raise ValueError(f"{name} adapts to unlabelled images. Pass their directory as target.")
    if has_target and not method.needs_target:
        raise ValueError(
            f"{name} does not read target images. Leave target out, or train a method that "
            "`ossdg methods` lists under adaptation."
        )
    if method.needs_unknown and len(known_images) == len(source):
        raise ValueError(
            f"{name} learns from source images of unknown classes, but all of "
            f"{', '.join(class_names)} are known. Add a directory of other things and leave it "
            "out of known, or train 'probe', which needs none."
        )
    return source if method.needs_unknown or method.accepts_unknown else known_images


def split_data(
    source: ImageSet,
    class_names: tuple[str, ...],
    target_paths: Sequence[str],
    settings: Settings,
    progress: bool = True,
) -> DataSplit:
    """Decode every image once, and hold out validation images."""
    inspection = inspect_images(source.paths, progress=progress)
    check_label_conflicts(source, inspection.digests)
    target_digests = inspect_images(target_paths, progress=progress).digests
    hashed = HashedImages(source, source.labels(class_names), inspection.digests)
    target = dict(zip(target_paths, target_digests, strict=True))
    return split_hashed(hashed, class_names, target, settings, inspection.value_range)


def split_hashed(
    source: HashedImages,
    class_names: tuple[str, ...],
    target_digests: dict[str, str],
    settings: Settings,
    value_range: ValueRange | None = None,
) -> DataSplit:
    """Split images that are already inspected. ``target_digests`` is keyed by path."""
    labels = source.labels.tolist()
    training, validation = split_validation(
        source.digests, labels, settings.validation_share, settings.seed
    )
    if all(labels[index] == UNKNOWN for index in validation):
        raise ValueError(
            f"{source.images.root} needs two or more images in a class, to hold one out"
        )
    # Ordered by content, so that the names of the target's directories cannot affect the run.
    target_paths = sorted(target_digests, key=target_digests.__getitem__)
    sorted_digests = [target_digests[path] for path in target_paths]
    contents = source.digests, labels, source.images.domains, sorted_digests
    return DataSplit(
        class_names,
        source.select(training),
        source.select(validation),
        target_paths,
        sorted_digests,
        settings.value_range or value_range,
        hash_text(repr(contents)),
    )


def hash_images(images: ImageSet) -> str:
    """Return a digest of the images' content, classes and domains, without decoding them."""
    return hash_text(
        repr(([hash_image(path) for path in images.paths], images.names, images.domains))
    )


def hash_weights_file(settings: Settings) -> str | None:
    """Return a digest of the file that ``pretrained`` names, if it names one."""
    if not isinstance(settings.pretrained, str):
        return None
    with Path(settings.pretrained).expanduser().open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _is_list_of_domains(source: Any) -> bool:
    # A list of (image, label) pairs is a data set.
    return isinstance(source, list | tuple) and not any(isinstance(x, tuple | dict) for x in source)
