"""Labelled images, without their pixels."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations, takewhile
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from .._checks import UNKNOWN
from .class_names import UNKNOWN_NAME, format_names, match_names, normalize_name


@dataclass(frozen=True)
class ImageSet:
    """A list of image paths with the name of each one's class. It holds no pixels.

    :func:`read_labelled` creates one. Class names match between sets regardless of case, and of
    whether words are separated by spaces, ``_`` or ``-``. An exact match has priority, so ``A`` and
    ``a`` in one set are two classes.

    Example:
        >>> images = ImageSet(Path("pets"), ("pets/1.jpg", "pets/2.jpg"), ("Dog", "cat"))
        >>> images.labels(["dog"])
        tensor([ 0, -1])
    """

    root: Path
    """The directory that contains the files, or the name of the data set."""
    paths: tuple[str, ...]
    """Each image's path, or its name in a data set. :func:`.load_image` reads both."""
    names: tuple[str, ...]
    """The class of each image."""
    domains: tuple[int, ...] = ()
    """The domain index of each image. Empty if there is one domain."""
    domain_roots: tuple[Path, ...] = field(default=(), kw_only=True)
    """The ``root`` of each domain. Empty if there is one domain."""
    list_labels: tuple[tuple[str, int], ...] = field(default=(), kw_only=True, compare=False)
    """Each class name with its number, if a list file numbers the classes."""
    empty_classes: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    """The paths of class directories that contain no image."""

    def __post_init__(self) -> None:
        for name, values in (("names", self.names), ("domains", self.domains or self.paths)):
            if len(values) != len(self.paths):
                raise ValueError(
                    f"{name} must have one entry for each of {len(self)} paths, got {len(values)}"
                )

    def __len__(self) -> int:
        return len(self.paths)

    @classmethod
    def concatenate(cls, sets: Iterable[Self]) -> Self:
        """Join sets, one domain each. A class is spelled as in the first set that has it."""
        sets = list(sets)
        if not sets:
            raise ValueError("sets must contain at least one ImageSet")
        if len(sets) == 1:
            return sets[0]
        paths: list[str] = []
        names: list[str] = []
        domains: list[int] = []
        roots: list[Path] = []
        for images in sets:
            spellings = match_names(images.class_names, names)
            paths += images.paths
            names += (spellings.get(name, name) for name in images.names)
            domains += (len(roots) + index for index in images.domains or [0] * len(images))
            roots += images._get_roots()
        for images, other in permutations(sets, 2):
            images._check_list_labels(other.class_names)
        return cls(
            sets[0].root,
            tuple(paths),
            tuple(names),
            tuple(domains),
            domain_roots=tuple(roots),
            empty_classes=tuple(path for images in sets for path in images.empty_classes),
        )

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        """The classes that have images, in alphabetical order whatever their case."""
        return tuple(sorted(sorted(set(self.names) - {UNKNOWN_NAME}), key=str.casefold))

    def require(self, class_names: Iterable[str] | None = None) -> tuple[str, ...]:
        """Return ``class_names`` as this set spells them. Raise ``ValueError`` if one is absent.

        By default, every class is required, including those whose directories have no image.
        """
        if class_names is None:
            empty = {os.path.basename(path): path for path in self.empty_classes}
            if missing := sorted(empty.keys() - match_names(empty, self.class_names).keys()):
                raise ValueError(
                    f"There are no images in {format_names(empty[name] for name in missing)}. Add "
                    "images, remove the directory, or list the classes to learn in the argument "
                    f"known (--known). Classes found: {format_names(self.class_names)}"
                )
            return self.class_names
        expected = [class_names] if isinstance(class_names, str) else list(class_names)
        spellings = {
            name: match
            for name in expected
            for match in match_names([name], self._similar_names[normalize_name(name)]).values()
        }
        if missing := [name for name in expected if name not in spellings]:
            raise ValueError(
                f"{self.root} has no images of {format_names(map(repr, missing))}. "
                f"Classes found: {format_names(self.class_names)}"
            )
        return tuple(dict.fromkeys(spellings[name] for name in expected))

    def check_compatible(self, class_names: Sequence[str]) -> None:
        """Raise ValueError if a run with these classes cannot be evaluated on this set."""
        if self.class_names and not match_names(self.class_names, class_names):
            raise ValueError(
                f"No class of {self.root} ({format_names(self.class_names)}) matches a class of "
                f"the run ({format_names(class_names)}), so every image would count as unknown. "
                "Use the run's class names or, if all are unknown, list them in the argument "
                "unknown (--unknown)."
            )
        self._check_list_labels(class_names)

    def labels(self, known: Sequence[str]) -> Tensor:
        """Return each image's index in ``known``, or -1, as an int64 tensor :math:`(N)`."""
        indices = {name: index for index, name in enumerate(known)}
        by_name = {name: indices[m] for name, m in match_names(self.class_names, known).items()}
        return torch.tensor([by_name.get(name, UNKNOWN) for name in self.names], dtype=torch.int64)

    def only(self, class_names: Sequence[str]) -> Self:
        """Return the images of these classes. ``UNKNOWN_NAME`` selects those labelled -1."""
        kept = {*match_names(self.class_names, class_names), *{UNKNOWN_NAME} & {*class_names}}
        return self.subset([index for index, name in enumerate(self.names) if name in kept])

    def subset(self, indices: Sequence[int]) -> Self:
        """Return the images at these indices."""
        return replace(
            self,
            paths=tuple(self.paths[index] for index in indices),
            names=tuple(self.names[index] for index in indices),
            domains=self.domains and tuple(self.domains[index] for index in indices),
            empty_classes=(),
        )

    def get_root(self, index: int) -> Path:
        """Return the root directory of the domain of image ``index``."""
        return self.domain_roots[self.domains[index]] if self.domain_roots else self.root

    def _get_roots(self) -> tuple[Path, ...]:
        return self.domain_roots or (self.root,) * (max(self.domains, default=0) + 1)

    @cached_property
    def _similar_names(self) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for name in self.class_names:
            groups[normalize_name(name)].append(name)
        return groups

    def _check_list_labels(self, class_names: Sequence[str]) -> None:
        """Reject a list's class that is one of ``class_names`` by its number or its directory."""
        if not self.list_labels:
            return
        matches, numbers = match_names(self.class_names, class_names), dict(self.list_labels)
        unmatched = {normalize_name(name): name for name in {*class_names} - {*matches.values()}}
        pairs = set(zip(self.names, map(os.path.dirname, self.paths), strict=True))
        # The directories that all images share, such as "train", identify no class.
        levels = zip(*(Path(directory).parts for _, directory in pairs), strict=False)
        shared_depth = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        for name, directory in sorted(pairs):
            if name in matches or name not in numbers:
                continue
            aliases = Path(directory).parts[shared_depth:]
            # Where directories are numbers too, a label may count from another base than they do.
            for alias in aliases if name.isdigit() else (str(numbers[name]), *aliases):
                if other := unmatched.get(normalize_name(alias)):
                    raise ValueError(
                        f"Label {numbers[name]} of the list, with images in {directory}, is named "
                        f"{name!r} but seems to be the class {other!r}. The list has the classes "
                        f"{format_names(self.class_names)}; expected {format_names(class_names)}. "
                        "Write class names in place of the numbers in the lists."
                    )
