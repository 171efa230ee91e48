"""The suite's data sets, and its seeded splits into known and unknown classes."""

import os
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from zlib import crc32

from ...data import PROTOCOLS, ImageSet, read_labelled

GROUP_TITLES = {
    "same_specialist": "Same domain, specialist",
    "same_everyday": "Same domain, everyday",
    "new_everyday": "New domain, everyday",
    "new_specialist": "New domain, specialist",
    "unrelated": "Unrelated rejected",
    "pacs": "PACS, standard",
    "office31": "Office-31, standard",
}
HELD_OUT_DOMAINS = ("cartoon", "dslr")
"""No default was chosen on these."""

_TRAINING_FRACTION = 2 / 3
_UNRELATED_DOMAINS = ("steel", "aerial", "lab_a", "flowers", "photo", "amazon")


@dataclass(frozen=True)
class DataSet:
    name: str
    domains: tuple[str, ...]
    known_counts: tuple[int, ...]
    """Each seed draws one set of known classes of each of these sizes, for each source."""
    other_domain: str
    """Supplies the source's unknown images to methods that need some. It is never their test."""
    sample_divisor: int = 1

    @property
    def kind(self) -> str:
        return "everyday" if self.name in PROTOCOLS else "specialist"


DATA_SETS = (
    DataSet("steel", ("steel",), (2, 3, 4), "art_painting"),
    DataSet("flowers", ("flowers",), (2, 5, 10), "art_painting"),
    DataSet("land", ("satellite", "aerial"), (2, 3, 4), "art_painting"),
    DataSet("cells", ("lab_a", "lab_b"), (2, 3), "art_painting"),
    DataSet("pacs", PROTOCOLS["pacs"].domains, (2, 4, 5), "webcam"),
    DataSet("office31", PROTOCOLS["office31"].domains, (5, 10, 20), "art_painting", 3),
)


@dataclass(frozen=True)
class Test:
    group: str
    domain: str
    images: ImageSet


@dataclass(frozen=True)
class SuiteTask:
    """One training set, and the tests of the predictor that is trained on it."""

    source: str
    seed: int
    known: tuple[str, ...]
    training: ImageSet
    source_unknown: ImageSet | None
    tests: tuple[Test, ...]


def read_domains(root: Path, images_per_class: int | None) -> dict[str, ImageSet]:
    """Read the domains of every data set that is under ``root``."""
    domains = {}
    for data_set in DATA_SETS:
        limit = images_per_class and -(-images_per_class // data_set.sample_divisor)
        for name in data_set.domains:
            if images := _read_domain(root, data_set, name):
                domains[name] = sample_classes(images, limit)
    if not domains:
        raise ValueError(f"root must contain PACS/, office31/ or field/, but {root} has none")
    return domains


def iterate_tasks(domains: Mapping[str, ImageSet], seed: int) -> Iterator[SuiteTask]:
    """Yield the random splits of one seed, and the standard ones."""
    for data_set in DATA_SETS:
        present = [name for name in data_set.domains if name in domains]
        for source in present:
            for known_count in data_set.known_counts:
                yield _draw_task(domains, data_set, source, known_count, seed)
        if (protocol := PROTOCOLS.get(data_set.name)) and len(present) == len(data_set.domains):
            for source in protocol.sources:
                tests = tuple(
                    Test(data_set.name, target, protocol.as_target(domains[target]))
                    for target in protocol.targets(source)
                )
                training, others = domains[source].only(protocol.known), data_set.other_domain
                yield SuiteTask(source, seed, protocol.known, training, domains.get(others), tests)


def _draw_task(
    domains: Mapping[str, ImageSet], data_set: DataSet, source: str, known_count: int, seed: int
) -> SuiteTask:
    generator, images = random.Random(f"{source} {known_count} {seed}"), domains[source]
    targets = [name for name in data_set.domains if name in domains and name != source]
    shared = set(images.class_names).intersection(*(domains[t].class_names for t in targets))
    known = tuple(sorted(generator.sample(sorted(shared), known_count)))
    training_indices, test_indices = [], []
    for name, indices in _group_by_class(images):
        generator.shuffle(indices)
        count = round(_TRAINING_FRACTION * len(indices))
        training_indices += indices[:count] if name in known else []
        test_indices += indices[count:]
    tests = [Test(f"same_{data_set.kind}", source, images.subset(test_indices))]
    tests += [Test(f"new_{data_set.kind}", name, domains[name]) for name in targets]
    if data_set.kind == "specialist":
        unrelated = [n for n in _UNRELATED_DOMAINS if n in domains and n not in data_set.domains]
        tests += [Test("unrelated", name, domains[name]) for name in unrelated]
    others = domains.get(data_set.other_domain)
    return SuiteTask(source, seed, known, images.subset(training_indices), others, tuple(tests))


def _read_domain(root: Path, data_set: DataSet, name: str) -> ImageSet | None:
    if data_set.name in PROTOCOLS:
        directory = root / {"pacs": "PACS"}.get(data_set.name, data_set.name)
        return PROTOCOLS[data_set.name].read(directory, name) if directory.is_dir() else None
    directory = root / "field" / data_set.name / ("all" if name == data_set.name else name)
    return read_labelled(directory) if directory.is_dir() else None


def _group_by_class(images: ImageSet) -> Iterator[tuple[str, list[int]]]:
    """Yield each class with its indices, in the order of a checksum of their file names."""
    checksums = [crc32(os.fsencode(os.path.basename(path))) for path in images.paths]
    order: Sequence[int] = sorted(range(len(images)), key=lambda i: (images.names[i], checksums[i]))
    for name, indices in groupby(order, images.names.__getitem__):
        yield name, list(indices)


def sample_classes(images: ImageSet, limit: int | None) -> ImageSet:
    return images.subset([i for _, indices in _group_by_class(images) for i in indices[:limit]])
