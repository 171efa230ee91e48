"""Foreground masks kept on disk."""

import atexit
import hashlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import batched
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from PIL import ExifTags, Image
from torch import Tensor

from .._extras import explain_download_errors
from .._files import replace_atomically
from .._progress import create_progress_bar
from ..images.decoding import DECODER_VERSION, ImageSource, ValueRange, hash_image, load_images
from ..images.masks import load_mask

__all__ = ["MaskCache", "Masker", "guard_model_loading", "load_mask", "prepare_model_input"]

MASK_SIZE = 224


class Masker(Protocol):
    """The interface of a mask generator for :class:`MaskCache`, such as :class:`ClipMasker`.

    Shape:
        - Input: images :math:`(B, 3, H, W)` in :math:`[0, 1]`, and :math:`B` class names.
        - Output: masks :math:`(B, 1, H, W)` or :math:`(B, H, W)`. They are boolean, integer (0 is
          background) or probabilities (above 0.5 is foreground).

    Example:
        >>> class BrightPixels:
        ...     fingerprint = "mean above 0.5"
        ...
        ...     def __call__(self, images, class_names):
        ...         return images.mean(1) > 0.5
        >>> (file,) = MaskCache(BrightPixels(), "masks").files([torch.ones(3, 8, 8)], ["dog"])
        >>> load_mask(file).all()
        tensor(True)
    """

    @property
    def fingerprint(self) -> str:
        """Text that identifies the masker in cache keys. It must change if the masks change."""

    def __call__(self, images: Tensor, class_names: Sequence[str]) -> Tensor:
        """Return a foreground mask for each image."""


@contextmanager
def guard_model_loading(model_name: str) -> Iterator[None]:
    """Explain download errors, and restore the random state, which must not depend on the cache."""
    advice = "set masks to a directory of your own, or to 'none'"
    with explain_download_errors(model_name, advice), torch.random.fork_rng(devices=[]):
        yield


def prepare_model_input(
    images: Tensor, size: int | Sequence[int], config: Mapping[str, Any]
) -> Tensor:
    """Resize images in [0, 1], and normalise them by the ``mean`` and ``std`` in ``config``."""
    mean, std = (
        torch.tensor(config[key], device=images.device).view(3, 1, 1) for key in ("mean", "std")
    )
    resized: Tensor = F.interpolate(images.float(), size, mode="bilinear", antialias=True)
    return (resized - mean) / std


class MaskCache:
    """Computes each image's foreground mask once, and stores it as a small PNG file.

    A file's name is a hash of the image's content, its class name, the masker's fingerprint and the
    decoder's version. A changed image or class therefore gets a new mask, a moved image reuses its
    mask, and several runs can use one directory. Masks are 224 x 224 pixels and cover the whole
    image, after its EXIF rotation.

    A damaged file is computed again. If ``directory`` is not writable, new masks are written to a
    temporary directory, which is deleted when the process exits.

    Args:
        masker: the :class:`Masker` that computes the missing masks.
        directory: where the files are stored. The default is ``ossdg_masks`` in
            :func:`torch.hub.get_dir`.

    Example:
        >>> class Everything:
        ...     fingerprint = "everything is foreground"
        ...
        ...     def __call__(self, images, class_names):
        ...         return images[:, 0] >= 0
        >>> (file,) = MaskCache(Everything(), "masks").files([torch.rand(3, 48, 64)], ["dog"])
        >>> load_mask(file, 112).shape
        torch.Size([1, 112, 112])
    """

    def __init__(self, masker: Masker, directory: str | PathLike[str] | None = None) -> None:
        self.masker = masker
        self.directory = Path(directory or Path(torch.hub.get_dir(), "ossdg_masks")).expanduser()

    def files(
        self,
        images: Sequence[ImageSource],
        class_names: Sequence[str],
        *,
        device: torch.device | str = "cpu",
        batch_size: int = 16,
        value_range: ValueRange | None = None,
    ) -> list[Path]:
        """Return the path of each image's mask, which :func:`load_mask` reads.

        Args:
            images: the images, in any form that :func:`load_image` accepts.
            class_names: the class name of each image.
            device: the device on which the missing masks are computed.
            batch_size: the number of images in each call of the masker.
            value_range: as in :func:`load_image`.
        """
        if len(images) != len(class_names):
            raise ValueError(
                f"class_names must name each of the {len(images)} images, got {len(class_names)}"
            )
        bounds = value_range and [float(bound) for bound in value_range]
        recipe = (DECODER_VERSION, self.masker.fingerprint, bounds)
        keys = [
            hashlib.sha256(repr((recipe, hash_image(image), name)).encode()).hexdigest()
            for image, name in zip(images, class_names, strict=True)
        ]
        indices = {key: index for index, key in enumerate(keys)}
        files = {key: _get_file(self.directory, key) for key in indices}
        missing = [index for key, index in indices.items() if not _is_intact(files[key])]
        with create_progress_bar("masks", len(missing)) as bar:
            for batch in batched(missing, batch_size, strict=False):
                pixels = load_images([images[i] for i in batch], MASK_SIZE, value_range=value_range)
                output = self.masker(pixels.to(device) / 255, [class_names[i] for i in batch])
                for index, mask in zip(batch, _binarize(output, len(batch)), strict=True):
                    files[keys[index]] = self._save_file(keys[index], mask)
                bar.update(len(batch))
        return [files[key] for key in keys]

    def _save_file(self, key: str, mask: Tensor) -> Path:
        try:
            return _write_mask(_get_file(self.directory, key), mask)
        except OSError:
            return _write_mask(_get_file(Path(_create_temporary_directory().name), key), mask)


@cache
def _create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    directory = tempfile.TemporaryDirectory(prefix="ossdg_masks_")
    atexit.register(directory.cleanup)
    return directory


def _get_file(directory: Path, key: str) -> Path:
    return directory / key[:2] / f"{key[2:]}.png"


def _is_intact(file: Path) -> bool:
    try:
        with Image.open(file, formats=["PNG"]) as image:
            image.verify()  # the checksum of every chunk
    except Exception:  # Pillow reports damage with errors of many classes
        return False
    return True


def _write_mask(file: Path, mask: Tensor) -> Path:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 1  # tells load_mask that the mask is upright
    with replace_atomically(file) as temporary_path:
        Image.fromarray(mask.numpy()).save(temporary_path, exif=exif)
    return file


def _binarize(output: Tensor, batch_size: int) -> Tensor:
    """Return a masker's output as boolean ``(B, H, W)`` on the CPU."""
    masks = torch.as_tensor(output).detach().cpu()
    if masks.shape[:-2] not in ((batch_size,), (batch_size, 1)):
        raise ValueError(
            f"masker must return shape ({batch_size}, 1, H, W), got {tuple(masks.shape)}"
        )
    masks = masks.reshape(batch_size, *masks.shape[-2:])
    if not masks.is_floating_point():
        return masks > 0
    if not ((masks >= 0) & (masks <= 1)).all():
        raise ValueError(
            "masker must return booleans or probabilities in [0, 1], got values from "
            f"{masks.min():.4g} to {masks.max():.4g}. Apply a sigmoid to logits."
        )
    return masks > 0.5
