"""The forms in which an image can be given: naming, hashing and validating them."""

import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

type EncodedImage = bytes | bytearray | memoryview
type ImageSource = str | os.PathLike[str] | EncodedImage | Image.Image | NDArray[Any] | Tensor
"""A path, encoded bytes, a PIL image, an HWC or HW array, a CHW tensor, or a data set's item."""

MAX_PIXELS = 150_000_000
ENCODED_TYPES = (bytes, bytearray, memoryview)
_CHANNEL_COUNTS = (1, 3, 4)
_UNIT_TOLERANCE = 1e-3  # interpolation leaves values slightly outside [0, 1]
# PIL loads lazily from a file position, so two threads must not load the same object at once.
_LOAD_LOCKS = tuple(threading.Lock() for _ in range(61))


class ImageReadError(ValueError):
    """The ``ValueError`` for an unreadable image. Its message names the image and the cause.

    Example:
        >>> try:
        ...     load_image(torch.full((3, 8, 8), 255.0))
        ... except ImageReadError as error:
        ...     print("floating-point pixels must be in [0, 1]" in str(error))
        True
    """


class ImageStore(Protocol):
    def __getitem__(self, index: int, /) -> ImageSource: ...


class DatasetItem(str):
    """The name of a data set's image, such as ``"<MNIST>[12]"``, which can also load it."""

    store: ImageStore
    item_index: int

    def __new__(cls, name: str, store: ImageStore, item_index: int) -> Self:
        item = super().__new__(cls, name)
        item.store, item.item_index = store, item_index
        return item

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str.__str__(self), self.store, self.item_index)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __str__(self) -> str:
        return self  # so that str(path) can still be loaded


def check_pixel_count(width: int, height: int) -> None:
    if not width or not height:
        raise ValueError("it has no pixels")
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} x {height} is above the limit of {MAX_PIXELS:,} pixels")


def resolve_source(source: ImageSource) -> ImageSource:
    """Fetch a data set's item, and load a PIL image's pixels. Other sources are returned as is."""
    if isinstance(source, DatasetItem):
        source = source.store[source.item_index]
    if isinstance(source, Image.Image):
        check_pixel_count(*source.size)
        with _LOAD_LOCKS[id(source) % len(_LOAD_LOCKS)]:
            source.load()
    return source


def describe_source(source: object) -> str:
    """Return a path as text, or a short description of an image in memory."""
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    if isinstance(source, ENCODED_TYPES):
        return f"<{len(source)} bytes>"
    if isinstance(source, Image.Image):
        filename = os.fsdecode(getattr(source, "filename", ""))
        return filename or f"<PIL image, {source.mode}, {source.width} x {source.height}>"
    if isinstance(source, np.ndarray | Tensor):
        kind = "tensor" if isinstance(source, Tensor) else "array"
        return f"<{kind}, {source.dtype}, shape {tuple(source.shape)}>"
    return f"<{type(source).__name__}>"


@contextmanager
def report_read_errors(source: object) -> Iterator[None]:
    """Turn any failure to read ``source`` into an :class:`ImageReadError`."""
    try:
        yield
    except ImageReadError:
        raise
    except Exception as error:  # decoders and data sets raise errors of every class
        cause = str(error) or type(error).__name__
        if isinstance(error, Image.UnidentifiedImageError):
            cause = "it is empty, damaged or in a format that Pillow cannot identify"
        raise ImageReadError(f"Cannot read the image {describe_source(source)}: {cause}") from error


def is_single_image(value: object) -> bool:
    """Whether ``value`` is one image, as opposed to a sequence or a 4-dimensional batch."""
    if isinstance(value, np.ndarray):
        return value.ndim < 4 and value.dtype.kind not in "OSUT"
    if isinstance(value, Tensor):
        return value.ndim < 4
    return isinstance(value, (str, os.PathLike, Image.Image, *ENCODED_TYPES))


def hash_image(source: ImageSource) -> str:
    """Return the SHA-256 digest of an image's content. A file and its bytes have the same one."""
    with report_read_errors(source):
        content = resolve_source(source)
        if isinstance(content, str | os.PathLike):
            with open(content, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        if isinstance(content, ENCODED_TYPES):
            return hashlib.sha256(content).hexdigest()
        if isinstance(content, Image.Image):
            keys = ("exif", "xmp", "XML:com.adobe.xmp", "icc_profile", "transparency")
            metadata = [content.info.get(key) for key in keys]
            header = repr((content.mode, content.size, content.getpalette(None), metadata))
            return hashlib.sha256(header.encode() + content.tobytes()).hexdigest()
        array = convert_to_array(content)
        return hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()


def convert_to_array(source: object) -> NDArray[Any]:
    """Return an array or a tensor as an HW or HWC array, after checking its layout."""
    if isinstance(source, Tensor):
        if source.ndim != 2 and (source.ndim != 3 or len(source) not in _CHANNEL_COUNTS):
            raise ValueError(
                "a tensor must have shape (C, H, W) with 1, 3 or 4 channels, or (H, W), "
                f"got {tuple(source.shape)}"
            )
        tensor = source.detach().cpu()
        tensor = tensor.to(torch.float32) if tensor.is_floating_point() else tensor
        array = (tensor.permute(1, 2, 0) if tensor.ndim == 3 else tensor).numpy()
    elif isinstance(source, np.ndarray):
        if source.ndim != 2 and (source.ndim != 3 or source.shape[2] not in _CHANNEL_COUNTS):
            raise ValueError(
                "an array must have shape (H, W, C) with 1, 3 or 4 channels, or (H, W), "
                f"got {source.shape}"
            )
        array = source
    else:
        raise ValueError("expected a path, encoded bytes, a PIL image, an array or a tensor")
    check_pixel_count(array.shape[1], array.shape[0])
    return array[..., 0] if array.shape[2:] == (1,) else array


def quantize_unit_floats(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Convert floats in [0, 1] to uint8, and reject others, whose scale is unknown."""
    low, high = float(array.min()), float(array.max())
    if not -_UNIT_TOLERANCE <= low <= high <= 1 + _UNIT_TOLERANCE:
        raise ValueError(
            f"floating-point pixels must be in [0, 1], got {low:.4g} to {high:.4g}. Pass the image "
            "without normalisation, as uint8, or (for sensor values) as a PIL image of mode F"
        )
    return np.rint(array.astype(np.float32, copy=False) * 255).astype(np.uint8)
