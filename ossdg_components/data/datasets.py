"""Reading torch and Hugging Face data sets."""

import operator
import os
import pickle
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from .._checks import UNKNOWN
from .._progress import create_progress_bar
from ..images.sources import (
    DatasetItem,
    ImageReadError,
    ImageSource,
    ImageStore,
    hash_image,
    is_single_image,
    report_read_errors,
)
from .class_names import UNKNOWN_NAME
from .image_set import ImageSet
from .order import seeded

MAX_STREAM_LENGTH = 2_000_000
_IMAGE_KEYS = ("image", "img", "images", "pixel_values", "jpg", "png", "path", "file", "x")
_LABEL_KEYS = ("label", "labels", "target", "class", "cls", "category", "y")
# Data sets are written for one thread in each process: many share a file handle.
_DATASET_LOCK = threading.RLock()


def is_dataset(source: object) -> bool:
    """Whether ``source`` is a torch or a Hugging Face data set."""
    if isinstance(source, Dataset) or _is_hugging_face(source, "Dataset", "IterableDataset"):
        return True
    if _is_hugging_face(source, "DatasetDict", "IterableDatasetDict"):
        return True
    # torch accepts any object with these two methods as a map-style data set.
    is_indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return (
        is_indexable and not isinstance(source, Sequence | Mapping) and not is_single_image(source)
    )


def read_dataset(dataset: Any, *, labelled: bool) -> ImageSet:
    """Return a data set's images. Unless ``labelled``, no label is read and every name is ''."""
    name = f"<{type(dataset).__name__}>"
    if isinstance(dataset, Mapping):
        raise ValueError(
            f"{name} holds the splits {', '.join(dataset)}. Pass one of them, as in "
            f"dataset[{next(iter(dataset), 'train')!r}]"
        )
    is_hugging_face = _is_hugging_face(dataset, "Dataset", "IterableDataset")
    with seeded(0):  # random transforms repeat, and leave the caller's generator unchanged
        read = _read_hugging_face if is_hugging_face else _read_torch
        paths, names = read(dataset, name, labelled)
    if not paths:
        raise ValueError(f"{name} has no images")
    root = Path(name)
    if not any(isinstance(path, DatasetItem) for path in paths):
        inner = dataset
        while isinstance(inner, Subset):
            inner = inner.dataset
        root = Path(getattr(inner, "root", None) or name)
    return ImageSet(root, tuple(paths), tuple(names) if labelled else ("",) * len(paths))


def _is_hugging_face(source: object, *class_names: str) -> bool:
    module = sys.modules.get("datasets")  # absent unless the caller has imported it
    return any(isinstance(source, getattr(module, name, ())) for name in class_names)


@dataclass(frozen=True, eq=False)
class _IndexedImages:
    dataset: Any
    image_key: str | None = None

    def __getitem__(self, index: int) -> ImageSource:
        with _DATASET_LOCK:
            return _get_image(self.dataset[index], self.image_key)


class _SpooledImages:
    """A stream's images in a temporary file, as training reads them repeatedly and out of order."""

    def __init__(self) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="ossdg_stream_")
        os.close(descriptor)
        weakref.finalize(self, _remove_spool, self.path, os.getpid())

    def append(self, image: ImageSource) -> int:
        """Store an image, and return its offset, which is its index."""
        if isinstance(image, Tensor):
            image = image.detach().cpu().clone()  # a view would be stored with its whole batch
        with open(self.path, "ab") as file:
            offset = file.tell()
            pickle.dump(image, file)
        return offset

    def __getitem__(self, offset: int) -> ImageSource:
        with open(self.path, "rb") as file:  # written by append only, with permissions 0600
            file.seek(offset)
            image: ImageSource = pickle.load(file)
        return image


def _remove_spool(path: str, owner_process_id: int) -> None:
    if os.getpid() == owner_process_id:
        Path(path).unlink(missing_ok=True)


def _read_torch(dataset: Any, name: str, labelled: bool) -> tuple[list[str], list[str]]:
    if isinstance(dataset, IterableDataset):
        return _read_stream(dataset, name, labelled, _get_class_names(dataset))
    if type(dataset) is ConcatDataset:
        parts = [
            _read_torch(part, f"{name}.datasets[{index}]", labelled)
            for index, part in enumerate(dataset.datasets)
        ]
        return [p for paths, _ in parts for p in paths], [n for _, names in parts for n in names]
    base: Any = dataset
    indices = list(range(len(dataset)))
    while type(base) is Subset:
        base, indices = base.dataset, [int(base.indices[index]) for index in indices]
    if type(base) is ConcatDataset or _is_hugging_face(base, "Dataset"):
        images = read_dataset(base, labelled=labelled).subset(indices)
        return list(images.paths), list(images.names)
    class_names = _get_class_names(base)
    if _is_plain_image_folder(base):
        samples = [base.samples[index] for index in indices]
        transform = base.target_transform or (lambda label: label)
        names = [_name_label(transform(y), class_names, path) for path, y in samples if labelled]
        return [os.fspath(path) for path, _ in samples], names
    paths, names = _create_items(name, _IndexedImages(dataset), len(indices)), []
    if _is_random(paths):  # one sample of each image is kept, so that its digest stays valid
        return _read_stream((dataset[i] for i in range(len(paths))), name, labelled, class_names)
    if labelled:
        with create_progress_bar("labels", len(paths)) as bar:
            for index, path in enumerate(paths):
                with report_read_errors(path):
                    item = dataset[index]
                names.append(_name_label(_get_label(item, None, path), class_names, path))
                bar.update()
    return paths, names


def _is_plain_image_folder(dataset: Any) -> bool:
    """Whether the files in ``samples`` are the images, apart from ``transform``."""
    from torchvision.datasets import folder

    return (
        isinstance(dataset, folder.DatasetFolder)
        and type(dataset).__getitem__ is folder.DatasetFolder.__getitem__
        and dataset.loader in (folder.default_loader, folder.pil_loader)
    )


def _is_random(items: Sequence[str]) -> bool:
    """Whether an item changes between two reads, in 32 trials."""
    with suppress(ImageReadError):  # reported when the image is used
        trials = islice(cycle(items), 32)
        return any(hash_image(item) != hash_image(item) for item in trials)
    return False


def _read_hugging_face(dataset: Any, name: str, labelled: bool) -> tuple[list[str], list[str]]:
    module, features = sys.modules["datasets"], dataset.features
    if features is None:  # a stream whose columns are not declared
        return _read_stream(dataset, name, labelled, None)
    image_key = _choose_column(features, module.Image, _IMAGE_KEYS, "image")
    label_key = (
        _choose_column(features, module.ClassLabel, _LABEL_KEYS, "label") if labelled else ""
    )
    class_names = getattr(features.get(label_key), "names", None)
    dataset = dataset.with_format(None).select_columns([image_key, label_key][: 1 + labelled])
    if isinstance(features[image_key], module.Image):
        dataset = dataset.cast_column(image_key, module.Image(decode=False))
    if isinstance(dataset, module.IterableDataset):
        return _read_stream(dataset, name, labelled, class_names, image_key, label_key)
    paths = _create_items(name, _IndexedImages(dataset, image_key), len(dataset))
    labels = zip(dataset[label_key][:], paths, strict=True) if labelled else ()
    return paths, [_name_label(label, class_names, path) for label, path in labels]


def _choose_column(
    features: Mapping[str, Any], feature_type: type, keys: Sequence[str], role: str
) -> str:
    typed = [key for key, feature in features.items() if isinstance(feature, feature_type)]
    if role in features:
        return role
    if len(typed) == 1:
        return typed[0]
    if len(named := [key for key in typed or features if key in keys]) == 1:
        return named[0]
    raise ValueError(
        f"Cannot tell which of the columns {', '.join(features)} is the {role}. Name it {role!r} "
        "with rename_column."
    )


def _read_stream(
    stream: Iterable[Any],
    name: str,
    labelled: bool,
    class_names: Sequence[str] | None,
    image_key: str | None = None,
    label_key: str | None = None,
) -> tuple[list[str], list[str]]:
    store = _SpooledImages()
    paths: list[str] = []
    names = []
    for index, item in enumerate(stream):
        if index == MAX_STREAM_LENGTH:
            raise ValueError(f"{name} must end after at most {MAX_STREAM_LENGTH:,} items")
        path = f"{name}[{index}]"
        with report_read_errors(path):
            paths.append(DatasetItem(path, store, store.append(_get_image(item, image_key))))
        if labelled:
            names.append(_name_label(_get_label(item, label_key, path), class_names, path))
    return paths, names


def _create_items(name: str, store: ImageStore, count: int) -> list[str]:
    return [DatasetItem(f"{name}[{index}]", store, index) for index in range(count)]


def _get_class_names(dataset: Any) -> Sequence[str] | None:
    """Return torchvision's ``classes``, unless a transform has changed what the labels mean."""
    classes = getattr(dataset, "classes", None)
    if getattr(dataset, "target_transform", None) or not isinstance(classes, list | tuple):
        return None
    return classes if all(isinstance(name, str) for name in classes) else None


def _get_image(item: Any, key: str | None) -> ImageSource:
    if isinstance(item, Mapping):
        if (key := key or next((key for key in _IMAGE_KEYS if key in item), None)) is None:
            raise ValueError(f"the item must have the key 'image', got {list(item)}")
        item = item[key]
    elif isinstance(item, tuple | list):
        item = item[0]
    if isinstance(item, Mapping):  # an undecoded Hugging Face image
        item = item["bytes"] or item["path"]
    image: ImageSource = item
    return image


def _get_label(item: Any, key: str | None, path: str) -> Any:
    if isinstance(item, Mapping):
        if key := key or next((key for key in _LABEL_KEYS if key in item), None):
            return item[key]
    elif isinstance(item, tuple | list) and len(item) > 1:
        return item[1]
    raise ValueError(f"{path} must be (image, label), or a dict with the keys 'image' and 'label'")


def _name_label(label: Any, class_names: Sequence[str] | None, path: str) -> str:
    if isinstance(label, str) and label:
        return UNKNOWN_NAME if label == str(UNKNOWN) else str(label)
    try:
        value = label.item() if hasattr(label, "item") else label
        index = int(value) if isinstance(value, float) and value.is_integer() else value
        index = int(operator.index(index))
    except TypeError, ValueError, RuntimeError:
        raise ValueError(
            f"The label of {path} must be one integer or class name, got {label!r:.80}"
        ) from None
    if index == UNKNOWN:
        return UNKNOWN_NAME
    if index < 0 or (class_names and index >= len(class_names)):
        raise ValueError(f"The label of {path} must be -1 or the index of a class, got {index}")
    return class_names[index] if class_names else str(index)
