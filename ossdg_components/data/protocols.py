"""The papers' benchmarks: their domains, and their classes by name."""

from dataclasses import dataclass, field, replace
from itertools import permutations
from pathlib import Path
from typing import Self

from .class_names import normalize_name
from .digits import extract_digit_directory
from .directories import StrPath, list_visible_entries
from .image_set import ImageSet
from .reading import read_labelled


@dataclass(frozen=True)
class Protocol:
    """The definition of a benchmark: its domains, its class split, and what is trained on what.

    Example:
        >>> PROTOCOLS["pacs"].known
        ('dog', 'elephant', 'giraffe', 'guitar')
    """

    title: str
    """The benchmark's name in tables and messages."""
    origin: str
    """Where to get the data."""
    domains: tuple[str, ...]
    """The names of the domains, which are also the names of their directories."""
    known: tuple[str, ...]
    """The names of the known classes."""
    unknown: tuple[str, ...] | None
    """The classes that count as unknown in a target. ``None`` means all that are not known."""
    pairs: tuple[tuple[str, str], ...]
    """The pairs of a source domain, which is trained on, and a target domain, which is tested on.
    """
    aliases: dict[str, str] = field(default_factory=dict)
    """Other directory names, and the domain that each stands for."""
    source_unknown: tuple[str, ...] | None = ()
    """The source classes that serve as examples of unknown. ``None`` means all that are not known.
    """
    adaptation_pairs: tuple[tuple[str, str], ...] = ()
    """The pairs for methods that adapt, where those differ."""
    from_torchvision: bool = False
    """Whether the domains are torchvision's digit data sets, which have test splits."""

    def for_adaptation(self) -> Self:
        """Return the protocol with the pairs for methods that adapt to a target, such as KASE."""
        if self.source_unknown == ():
            raise ValueError(f"{self.title} defines no unknown source classes, which KASE needs")
        return replace(self, pairs=self.adaptation_pairs or self.pairs)

    def as_source(self, images: ImageSet) -> ImageSet:
        """Return those of ``images`` that may be used for training."""
        unknown = self.source_unknown
        return images if unknown is None else images.only(self.known + unknown)

    def as_target(self, images: ImageSet) -> ImageSet:
        """Return those of ``images`` that are used for testing."""
        return images if self.unknown is None else images.only(self.known + self.unknown)

    @property
    def sources(self) -> tuple[str, ...]:
        """The domains that are trained on."""
        return tuple(dict.fromkeys(source for source, _ in self.pairs))

    def targets(self, source: str) -> tuple[str, ...]:
        """Return the domains on which a model that was trained on ``source`` is tested."""
        return tuple(target for name, target in self.pairs if name == source)

    def domain(self, name: str) -> str:
        """Return the protocol's spelling of the domain ``name``."""
        if (domain := self._spellings.get(normalize_name(name))) is None:
            raise ValueError(
                f"{self.title} has the domains {', '.join(self.domains)}, not {name!r}"
            )
        return domain

    def read(self, root: StrPath, domain: str, split: str = "train") -> ImageSet:
        """Read a domain's images from ``root``, or from up to two directory levels below it.

        Only the digits have a ``"test"`` split that differs from ``"train"``.

        Raises:
            ValueError: the domain is missing. The message shows the expected tree.
        """
        domain, level = self.domain(domain), [Path(root).expanduser()]
        if self.from_torchvision:
            return read_labelled(extract_digit_directory(level[0], domain, split))
        for _ in range(3):
            level = [
                Path(entry.path)
                for directory in level
                if directory.is_dir()
                for entry in list_visible_entries(directory)
                if entry.is_dir()
            ]
            found = [
                path for path in level if self._spellings.get(normalize_name(path.name)) == domain
            ]
            if len(found) > 1:
                raise ValueError(f"{found[0]} and {found[1]} could both be {domain}. Keep one.")
            if found:
                return self._read_list(found[0]) or read_labelled(found[0])
        tree = "".join(f"\n  {root}/{name}/{self.known[0]}/*.jpg" for name in self.domains)
        raise ValueError(
            f"{self.title}'s domain {domain} is not under {root}. Expected a directory for each "
            f"class, as in:{tree}\nGet the data from {self.origin}"
        )

    @property
    def _spellings(self) -> dict[str, str]:
        names = {name: name for name in self.domains} | self.aliases
        return {normalize_name(name): domain for name, domain in names.items()}

    @staticmethod
    def _read_list(directory: Path) -> ImageSet | None:
        """Prefer a list beside the directory: DomainNet-126 omits some of its classes' images."""
        file = directory.with_name(f"{directory.name}_list.txt")
        return read_labelled(file) if file.is_file() else None


def _split_names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _build_all_pairs_protocol(
    title: str, origin: str, domains: str, classes: str, known: int, **aliases: str
) -> Protocol:
    names, domain_names = _split_names(classes), _split_names(domains)
    pairs = tuple(permutations(domain_names, 2))
    return Protocol(title, origin, domain_names, names[:known], names[known:], pairs, aliases)


_OFFICE_31 = Protocol(
    "Office-31",
    "https://faculty.cc.gatech.edu/~judy/domainadapt/",
    domains=("amazon", "dslr", "webcam"),
    known=_split_names(
        "back_pack bike calculator headphones keyboard laptop_computer monitor mouse mug projector"
    ),
    unknown=_split_names(
        "pen phone printer punchers ring_binder ruler scissors speaker stapler tape_dispenser "
        "trash_can"
    ),
    pairs=(("amazon", "dslr"), ("amazon", "webcam")),
    source_unknown=_split_names(
        "bike_helmet bookcase bottle desk_chair desk_lamp desktop_computer file_cabinet "
        "letter_tray mobile_phone paper_notebook"
    ),
    adaptation_pairs=tuple(permutations(("amazon", "dslr", "webcam"), 2)),
)

PROTOCOLS = {
    "pacs": _build_all_pairs_protocol(
        "PACS",
        "the page of Li et al., 'Deeper, Broader and Artier Domain Generalization' (ICCV 2017)",
        "art_painting cartoon sketch photo",
        "dog elephant giraffe guitar horse house person",
        known=4,
        art="art_painting",
    ),
    "office31": _OFFICE_31,
    "office-home": _build_all_pairs_protocol(
        "Office-Home",
        "https://www.hemanthdv.org/officeHomeDataset.html",
        "Art Clipart Product Real_World",
        """
        Alarm_Clock Backpack Batteries Bed Bike Bottle Bucket Calculator Calendar Candles Chair
        Clipboards Computer Couch Curtains Desk_Lamp Drill Eraser Exit_Sign Fan File_Cabinet
        Flipflops Flowers Folder Fork Glasses Hammer Helmet Kettle Keyboard Knives Lamp_Shade
        Laptop Marker Monitor Mop Mouse Mug Notebook Oven Pan Paper_Clip Pen Pencil Postit_Notes
        Printer Push_Pin Radio Refrigerator Ruler Scissors Screwdriver Shelf Sink Sneakers Soda
        Speaker Spoon TV Table Telephone ToothBrush Toys Trash_Can Webcam
        """,
        known=15,
        real="Real_World",
        realworld="Real_World",
    ),
    "domainnet126": _build_all_pairs_protocol(
        "DomainNet-126",
        "https://ai.bu.edu/M3SDA/, with the <domain>_list.txt files beside the domains",
        "clipart painting real sketch",
        """
        aircraft_carrier alarm_clock ant anvil asparagus axe banana basket bathtub bear bee bird
        blackberry blueberry bottlecap broccoli bus butterfly cactus cake calculator camel camera
        candle cannon canoe carrot castle cat ceiling_fan cello cell_phone chair chandelier
        coffee_cup compass computer cow crab crocodile cruise_ship dog dolphin dragon drums duck
        dumbbell elephant eyeglasses feather fence fish flamingo flower foot fork frog giraffe
        goatee grapes guitar hammer helicopter helmet horse kangaroo lantern laptop leaf lion
        lipstick lobster microphone monkey mosquito mouse mug mushroom onion panda peanut pear peas
        pencil penguin pig pillow pineapple potato power_outlet purse rabbit raccoon rhinoceros
        rifle saxophone screwdriver sea_turtle see_saw sheep shoe skateboard snake speedboat spider
        squirrel strawberry streetlight string_bean submarine swan table teapot teddy-bear
        television The_Eiffel_Tower The_Great_Wall_of_China tiger toe train truck umbrella vase
        watermelon whale zebra
        """,
        known=63,
    ),
    "digits": Protocol(
        "Digits",
        "torchvision.datasets",
        domains=("mnist", "usps", "svhn"),
        known=tuple("0123"),
        source_unknown=tuple("456"),
        unknown=tuple("789"),
        pairs=(("mnist", "usps"), ("usps", "mnist"), ("svhn", "mnist")),
        from_torchvision=True,
    ),
    "syn2real-o": Protocol(
        "Syn2Real-O",
        "https://ai.bu.edu/syn2real/",
        domains=("train", "validation"),
        known=_split_names(
            "aeroplane bicycle bus car horse knife motorcycle person plant skateboard train truck"
        ),
        source_unknown=None,
        unknown=None,
        pairs=(("train", "validation"),),
    ),
}
"""The benchmarks by name."""
