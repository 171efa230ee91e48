"""A finished run, and predicting with it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from io import IOBase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...data import DataSource, ImageSet, find_images
from ...data.datasets import is_dataset
from ...data.directories import StrPath
from ...data.loading import iterate_on_host
from ...data.preprocessing import Preprocessing
from ...images.decoding import ImageReadError, ImageSource, is_single_image
from ...methods import OpenSetClassifier, Prediction
from ..config.settings import Precision
from ..engine.backbone import hash_module
from ..engine.encoding import ErrorHandler, ImageEncoder
from ..engine.precision import require_full_precision
from .calibration import ThresholdCalibration, calibrate_run
from .classification import Classification, convert_prediction, get_label_name
from .export import export_run
from .saving import save_run

_MAX_LISTED_ERRORS = 20


@dataclass
class Run:
    """A trained classifier with its class names, preprocessing and threshold.

    :func:`train` and :func:`load_run` return one. Do not construct it directly.

    Example:
        >>> run = load_run("runs/digits")
        >>> run.method, run.preprocessing.size, run.settings["steps"]
        ('erm', 32, 100)
    """

    directory: Path
    """The directory that the run was loaded from."""
    classifier: OpenSetClassifier
    """The :class:`~ossdg_components.methods.OpenSetClassifier`, in eval mode, without style layers.
    """
    class_names: tuple[str, ...]
    """The names of the known classes, in the order of the logits."""
    preprocessing: Preprocessing
    """The ``size``, ``mean``, ``std`` and ``value_range`` with which images are prepared."""
    method: str
    """The name of the method that trained the run."""
    settings: dict[str, Any]
    """The resolved settings that it was trained with."""
    history: dict[str, Any]
    """The training's ``losses``, ``validations``, ``calibration`` and ``warnings``, and
    ``kept_step``, which is the step of the saved weights.
    """
    precision: Precision = "auto"
    """The precision of the encoder, as in :func:`load_run`."""
    cache_features: bool = False
    """Whether each image's features are cached on disk, for runs with the same frozen backbone."""
    _: KW_ONLY
    workers: int | None = None
    """The number of threads that load images. The default is one for each core."""
    default_precision: Precision = "auto"
    """The precision that is saved with the run, and replaces ``"auto"`` in :func:`load_run`."""
    backbone: str = ""
    """The name of the architecture."""
    backbone_arguments: Any = field(default_factory=dict)
    """The arguments with which the backbone is constructed when the run is loaded."""

    def classify(
        self, images: ImageSource | Iterable[ImageSource] | DataSource
    ) -> list[Classification]:
        """Return one :class:`Classification` for each image, in order. It is thread-safe.

        Args:
            images: one image, a list or a 4-dimensional batch of images, or a data set. An image
                is a path, encoded bytes, a PIL image, a uint8 RGB array :math:`(H, W, C)`, or a
                tensor :math:`(C, H, W)` that is uint8 or float in :math:`[0, 1]`. Sizes may differ.

        Raises:
            ValueError: an image cannot be read. The message gives its index and the cause.

        Example:
            >>> (result,) = load_run("runs/digits").classify(["digits/paper/0/0010.png"])
            >>> result.nearest_class, list(result.probabilities)
            ('0', ['0', '1', '2', '3'])
        """
        sources = _list_sources(images)

        def raise_with_index(source: ImageSource, error: ImageReadError) -> None:
            index = next(index for index, item in enumerate(sources) if item is source)
            raise ImageReadError(f"images[{index}]: {error}")

        return [
            classification
            for _, prediction, _ in self._iterate_predictions(sources, None, raise_with_index)
            for classification in convert_prediction(prediction, self.class_names)
        ]

    def predict(
        self,
        *paths: DataSource,
        on_error: Callable[[str, ValueError], object] | None = None,
        list_root: StrPath | None = None,
    ) -> Iterator[tuple[str, str | None, float]]:
        """Yield the path, the class (``None`` for unknown) and the score of each image.

        Args:
            paths: images, directories, list files or data sets.
            on_error: a function that is called with the path and the error of each unreadable file.
                Such a file has no row. By default, the errors are raised after the last row.
            list_root: the directory that the paths in list files are relative to.

        Raises:
            ValueError: some files could not be read. The message names them.

        Example:
            >>> rows = list(load_run("runs/digits").predict("digits/faded/7"))
            >>> path, label, score = rows[0]
            >>> len(rows), Path(path).name
            (179, '0007.png')
        """
        for files, (labels, scores, _) in self._predict_files(paths, on_error, list_root):
            for file, label, score in zip(files, labels.tolist(), scores.tolist(), strict=True):
                yield file, get_label_name(label, self.class_names), score

    def classify_files(
        self,
        *paths: DataSource,
        on_error: Callable[[str, ValueError], object] | None = None,
        list_root: StrPath | None = None,
    ) -> Iterator[tuple[str, Classification]]:
        """Like :meth:`predict`, but yield each path with its whole :class:`Classification`."""
        for files, prediction in self._predict_files(paths, on_error, list_root):
            yield from zip(files, convert_prediction(prediction, self.class_names), strict=True)

    def batches(self, files: Sequence[str], title: str = "") -> Iterator[tuple[Prediction, Tensor]]:
        """Yield the predictions and the pooled features :math:`(B, D)` of each batch of ``files``.

        The tensors are on the CPU. ``title`` labels the progress bar.
        """
        for _, prediction, pooled in self._iterate_predictions(files, title):
            yield prediction, pooled

    def calibrate(
        self,
        images: DataSource,
        *,
        acceptance: float | None = None,
        unknown: Sequence[str] | None = None,
    ) -> ThresholdCalibration:
        """Set the threshold from images that were not trained on. Call :meth:`save` to store it.

        Args:
            images: class directories, a list file or a data set. Classes that the run does not
                know count as unknown. In a directory without subdirectories, all count as known.
            acceptance: the fraction of known images to accept. By default it is 0.95 if all images
                are known; otherwise the threshold with the best h-score is chosen.
            unknown: as in :func:`evaluate`.

        Returns:
            The threshold, and the metrics at several thresholds, as a
            :class:`ThresholdCalibration`.

        Raises:
            ValueError: no image is of a known class.

        Example:
            >>> run = load_run("runs/digits")
            >>> result = run.calibrate("digits/faded", acceptance=0.9)
            >>> run.classifier.threshold == result.threshold
            True
        """
        return calibrate_run(self, images, acceptance, unknown)

    def save(self, output_directory: StrPath) -> None:
        """Write the run, with its current threshold, into a new or empty directory.

        Raises:
            FileExistsError: the directory is not empty. So a saved run is never overwritten.

        Example:
            >>> run = load_run("runs/digits")
            >>> run.classifier.threshold = 0.25
            >>> run.save("runs/digits-strict")
            >>> load_run("runs/digits-strict").classifier.threshold
            0.25
        """
        save_run(self, Path(output_directory).expanduser())

    def export(self, path: StrPath) -> None:
        """Write one file that maps images to labels, and needs neither this package nor the run.

        It contains the resizing, the normalisation, the model, the threshold and the class names.
        Its outputs are compared with the run's before it is moved to ``path``.
        :ref:`exported-model` gives the names and shapes.

        Args:
            path: the output file. The suffix ``.onnx`` selects ONNX, which needs the ``export``
                extra, and ``.pt2`` selects a :mod:`torch.export` program.

        Raises:
            ValueError: the predictor cannot be exported, or the file's outputs differ from its own.
            FileExistsError: ``path`` exists and is not an earlier export.

        Example:
            >>> load_run("runs/digits").export("digits.pt2")
            >>> model = torch.export.load("digits.pt2").module()
            >>> labels, scores, probabilities = model(torch.zeros(5, 48, 64, 3, dtype=torch.uint8))
            >>> probabilities.shape
            torch.Size([5, 4])
        """
        export_run(self, Path(path).expanduser())

    def _predict_files(
        self,
        paths: Sequence[DataSource],
        on_error: Callable[[str, ValueError], object] | None,
        list_root: StrPath | None,
    ) -> Iterator[tuple[list[str], Prediction]]:
        errors: list[ValueError] = []
        handle_error: Any = on_error or (lambda _, error: errors.append(error))
        files: list[str] = []
        for path in paths:
            try:
                files += find_images(path, list_root=list_root)
            except ValueError as error:
                handle_error(str(path), error)
        for indices, prediction, _ in self._iterate_predictions(files, "", handle_error):
            yield [files[index] for index in indices], prediction
        if errors:
            lines = [str(error) for error in errors[:_MAX_LISTED_ERRORS]]
            raise ImageReadError("\n".join([f"{len(errors)} inputs could not be read:", *lines]))

    def _iterate_predictions(
        self,
        sources: Sequence[ImageSource],
        title: str | None,
        on_error: ErrorHandler | None = None,
    ) -> Iterator[tuple[Sequence[int], Prediction, Tensor]]:
        module: Any = self.classifier.encoder
        fingerprint = hash_module(module.model) if self.cache_features else None
        encoder = ImageEncoder(
            module, self.preprocessing, self.precision, self.workers, fingerprint
        )

        def decide(pooled: Tensor) -> tuple[Tensor, ...]:
            with torch.no_grad(), require_full_precision(pooled.device):
                return *self.classifier.decide(pooled), pooled

        features = encoder.iterate_features(sources, title, on_error=on_error)
        batches = ((indices, decide(pooled)) for indices, pooled in features)
        for indices, (*outputs, pooled) in iterate_on_host(batches):
            yield indices, Prediction(*outputs), pooled


def _list_sources(images: Any) -> Sequence[ImageSource]:
    if is_single_image(images):
        return [images]
    if isinstance(images, Tensor):
        return list(images.cpu())
    # An array or a pandas column of paths also has the two methods of a data set.
    if not hasattr(images, "__array__") and (isinstance(images, ImageSet) or is_dataset(images)):
        return find_images(images)
    if not isinstance(images, Iterable) or isinstance(images, Mapping | IOBase):
        raise TypeError(
            "images must be a path, bytes, a PIL image, an array or a tensor, or a list or a data "
            f"set of them, got {type(images).__name__}"
        )
    return list(images)
