"""What the loop reads: images or, for a frozen backbone, their cached features."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ...backbones.encoder import add_texture_features
from ...data.augmentation import Augmentation
from ...data.loading import get_worker_count, load_batches, move_to_device
from ...data.order import BatchOrder
from ...data.preprocessing import stack_images
from ...images.decoding import hash_image, load_image
from ...methods import FeatureView, Method, OpenSetClassifier, TrainingData
from ...methods.classifier import FeaturesAsInput
from ...openset import NameScore
from ...views import load_mask
from ..config.settings import Settings
from .backbone import Backbone
from .devices import get_local_process_count
from .encoding import ImageEncoder
from .masks import get_mask_directory, get_mask_files
from .names import build_name_score, list_class_texts
from .split import DataSplit, HashedImages, hash_text

if TYPE_CHECKING:
    from lightning_fabric import Fabric

type Batch = dict[str, Tensor]

_IMAGE_MEMORY_LIMIT = 4 * 2**30  # bytes of decoded images on each machine
_FEATURES_PER_BATCH = 1024
_CALIBRATION_FEATURES = 40_000  # the calibrator copies them, and more would hardly change its fit


class Inputs(TrainingData):
    """One rank's view of a run's data. The subclass is chosen once, by :func:`get_inputs_class`."""

    mask_digest: str | None = None
    calibration_count: int
    """How many images of each class are encoded to fit the score and the threshold."""

    def __init__(
        self,
        fabric: Fabric,
        split: DataSplit,
        backbone: Backbone,
        method: Method,
        settings: Settings,
    ) -> None:
        self.fabric, self.split, self.settings = fabric, split, settings
        self.method, self.device = method, fabric.device
        self.preprocessing = replace(backbone.preprocessing, value_range=split.value_range)
        self.worker_count = get_worker_count(settings.workers, get_local_process_count(fabric))
        self.image_encoder = ImageEncoder(
            backbone.encoder, self.preprocessing, settings.precision, self.worker_count
        )
        self.class_names, self.labels = split.class_names, split.training.labels
        self._backbone_name = backbone.name
        self._class_texts = list_class_texts(settings, backbone.name, self.class_names)
        self.domains = torch.tensor(split.training.images.domains or [0] * len(self.labels))
        extremes = torch.tensor([0, 255], device=self.device).view(2, 1, 1, 1).expand(2, 3, 1, 1)
        black, white = self.preprocessing.normalise(extremes)
        self.pixel_range = black, white
        steps_per_epoch = max(len(self.labels) // settings.batch_size, 1)
        self.step_count = max(
            settings.steps or settings.epochs * steps_per_epoch,
            round(settings.min_epochs * steps_per_epoch),
        )
        known_indices = (split.validation.labels >= 0).nonzero()[:, 0].tolist()
        self.validation = split.validation.select(
            known_indices[fabric.global_rank :: fabric.world_size]
        )

    @staticmethod
    @abstractmethod
    def get_training_encoder(backbone: Backbone) -> nn.Module:
        """Return the classifier's encoder during training."""

    @abstractmethod
    def attach_encoder(self, predictor: OpenSetClassifier, with_texture: bool) -> None:
        """After training, make ``predictor`` take images, and :meth:`encode` use its encoder.

        With ``with_texture``, that encoder appends the texture features if the backbone has any.
        """

    @abstractmethod
    def iterate_batches(self, steps: range) -> Iterator[Batch]:
        """Yield each step's batch. It uses no random numbers, so it can run ahead of the steps."""

    @abstractmethod
    def iterate_inputs(self, images: HashedImages) -> Iterator[Tensor]:
        """Yield batches of the model's input for ``images``, without augmentation."""

    def prepare_batch(self, batch: Batch) -> Batch:
        """Turn a batch into the arguments of ``forward``, on the device."""
        return {name: move_to_device(tensor, self.device) for name, tensor in batch.items()}

    def encode(self, images: HashedImages, view: FeatureView | None = None) -> Tensor:
        return self.image_encoder.encode(images.images.paths, images.digests, view)

    def encode_target_sample(self, count: int = 512) -> Tensor:
        paths, digests = self.split.target_paths[:count], self.split.target_digests[:count]
        return self.image_encoder.encode(paths, digests).to(self.device)

    def encode_view(self, view: FeatureView, indices: Sequence[int]) -> Tensor:
        return self.encode(self.split.training.select(indices), view).to(self.device)

    def build_name_score(self) -> NameScore | None:
        if self._class_texts is None:
            return None
        return build_name_score(
            self._backbone_name, self._class_texts, self.settings.list_rejects()
        )

    def sample_indices(self, count_per_class: int) -> list[int]:
        return self.split.training.sample_indices(count_per_class)

    def iterate_source(
        self, indices: Sequence[int] | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        images = self.split.training if indices is None else self.split.training.select(indices)
        start = 0
        for inputs in self.iterate_inputs(images):
            yield inputs, images.labels[start : start + len(inputs)].to(self.device)
            start += len(inputs)

    @cached_property
    def order(self) -> BatchOrder:
        return BatchOrder(
            self.labels,
            self.domains,
            len(self.split.target_paths),
            self.settings.batch_size,
            self.settings.seed,
            self.settings.balanced,
            self.fabric.global_rank,
            self.fabric.world_size,
        )

    def _get_label_batch(self, indices: Sequence[int] | Tensor) -> Batch:
        batch = {"labels": self.labels[indices]}
        return batch | ({"domains": self.domains[indices]} if self.method.needs_domains else {})

    def _fill_cache_across_ranks[T](self, fill: Callable[[slice], T]) -> T:
        """A machine's processes each fill a shard of a cache, and then each reads all of it."""
        if self.fabric.world_size > 1:
            fill(slice(self.fabric.local_rank, None, get_local_process_count(self.fabric)))
            self.fabric.barrier()
        return fill(slice(None))


class ImageInputs(Inputs):
    """Images are decoded in threads, kept in memory while they fit, and augmented on the device."""

    calibration_count = 256

    def __init__(
        self,
        fabric: Fabric,
        split: DataSplit,
        backbone: Backbone,
        method: Method,
        settings: Settings,
    ) -> None:
        super().__init__(fabric, split, backbone, method, settings)
        self.augmentation = Augmentation(
            self.preprocessing.size, settings.crop, settings.flip, settings.colour, settings.distort
        )
        self.mask_files = self._get_mask_files() if method.needs_masks else None
        self._decoded: dict[tuple[str, int], tuple[Tensor, Tensor | None]] = {}
        image_bytes = 4 * self.augmentation.input_size**2 * get_local_process_count(fabric)
        self._max_decoded_count = _IMAGE_MEMORY_LIMIT // image_bytes

    @staticmethod
    def get_training_encoder(backbone: Backbone) -> nn.Module:
        return backbone.encoder

    def attach_encoder(self, predictor: OpenSetClassifier, with_texture: bool) -> None:
        self._decoded.clear()
        self.image_encoder = replace(self.image_encoder, encoder=predictor.encoder)  # type: ignore[arg-type]

    def iterate_batches(self, steps: range) -> Iterator[Batch]:
        def list_keys(step: int) -> list[tuple[str, int]]:
            source_keys = [("source", index) for index in self.order.get_source_indices(step)]
            return source_keys + [("target", i) for i in self.order.get_target_indices(step)]

        for loaded in load_batches(
            self._load, map(list_keys, steps), self.worker_count, self.device
        ):
            source = [item for item in loaded if item[0][0] == "source"]
            batch = self._get_label_batch([index for (_, index), _, _ in source])
            batch["images"] = stack_images([image for _, image, _ in source])
            if self.mask_files:
                batch["masks"] = torch.stack([mask for _, _, mask in source if mask is not None])
            if target := loaded[len(source) :]:
                batch["target_images"] = stack_images([image for _, image, _ in target])
            yield batch

    def prepare_batch(self, batch: Batch) -> Batch:
        batch = super().prepare_batch(batch)
        pixels, masks = self.augmentation(batch["images"], batch.get("masks"))
        batch["images"] = self.preprocessing.normalise(pixels)
        if masks is not None:
            batch["masks"] = masks
        if "target_images" in batch:
            batch["target_images"] = self.preprocessing.normalise(batch["target_images"])
        return batch

    def iterate_inputs(self, images: HashedImages) -> Iterator[Tensor]:
        return self._iterate_images(images.images.paths)

    def iterate_target(self) -> Iterator[Tensor]:
        return self._iterate_images(self.split.target_paths)

    def _iterate_images(self, paths: Sequence[str]) -> Iterator[Tensor]:
        for _, pixels in self.image_encoder.iterate_pixels(paths):
            yield self.preprocessing.normalise(pixels)

    def _load(self, key: tuple[str, int]) -> tuple[tuple[str, int], Tensor, Tensor | None]:
        if key in self._decoded:
            return key, *self._decoded[key]
        (kind, index), mask = key, None
        if kind == "target":
            image = self.preprocessing.load_one(self.split.target_paths[index])
        else:
            path, size = self.split.training.images.paths[index], self.augmentation.input_size
            image = load_image(path, size, value_range=self.preprocessing.value_range)
            if self.mask_files:
                mask = load_mask(
                    self.mask_files[index], size, image=path if self.mask_digest else None
                )
        if len(self._decoded) < self._max_decoded_count:
            self._decoded[key] = image, mask
        return key, image, mask

    def _get_mask_files(self) -> list[str]:
        images, masks = self.split.training.images, self.settings.masks
        if self.settings.distort:
            raise ValueError(
                "distort cannot be combined with masks. Set distort to false, or masks to 'none'."
            )

        def get_shard_files(shard: slice) -> list[str]:
            with self.fabric.autocast():
                subset = images.subset(range(len(images))[shard])
                return get_mask_files(subset, masks, self.device, self.split.value_range)

        if get_mask_directory(masks) is None:
            return self._fill_cache_across_ranks(get_shard_files)
        files = get_shard_files(slice(None))
        self.mask_digest = hash_text("".join(map(hash_image, files)))
        return files


class FeatureInputs(Inputs):
    """Each image is encoded once, through the feature cache, and training reads the features."""

    def __init__(
        self,
        fabric: Fabric,
        split: DataSplit,
        backbone: Backbone,
        method: Method,
        settings: Settings,
    ) -> None:
        super().__init__(fabric, split, backbone, method, settings)
        self.image_encoder = replace(self.image_encoder, fingerprint=backbone.fingerprint)
        extended = add_texture_features(backbone.encoder)
        self._caching_encoder = replace(self.image_encoder, encoder=extended)
        parts = split.training, split.validation
        paths = [*(path for part in parts for path in part.images.paths), *split.target_paths]
        digests = [*(digest for part in parts for digest in part.digests), *split.target_digests]
        self._cached_features = self._fill_cache_across_ranks(
            lambda shard: self._caching_encoder.encode(paths[shard], digests[shard])
        )
        self._features = self._cached_features[:, : backbone.encoder.num_features]
        self.calibration_count = max(_CALIBRATION_FEATURES // len(self.class_names), 32)
        self._rows = {digest: row for row, digest in enumerate(digests)}
        self._target_features = self._features[len(paths) - len(split.target_paths) :]

    @staticmethod
    def get_training_encoder(backbone: Backbone) -> nn.Module:
        return FeaturesAsInput(backbone.encoder.num_features)

    def attach_encoder(self, predictor: OpenSetClassifier, with_texture: bool) -> None:
        predictor.encoder = (self._caching_encoder if with_texture else self.image_encoder).encoder
        if texture_count := predictor.encoder.num_texture_features:
            # Negative padding removes the texture features, which only the score reads.
            predictor.set_head(nn.ZeroPad1d((0, -texture_count)), *predictor.head_modules)
            self._features = self._cached_features

    def encode_target_sample(self, count: int = 512) -> Tensor:
        return self._target_features[:count].to(self.device)

    def encode(self, images: HashedImages, view: FeatureView | None = None) -> Tensor:
        if view is not None:
            return super().encode(images, view)
        return self._features[[self._rows[digest] for digest in images.digests]]

    def iterate_batches(self, steps: range) -> Iterator[Batch]:
        for step in steps:
            indices = torch.tensor(self.order.get_source_indices(step))
            batch = self._get_label_batch(indices) | {"images": self._features[indices]}
            if target_indices := self.order.get_target_indices(step):
                batch["target_images"] = self._target_features[target_indices]
            yield batch

    def iterate_inputs(self, images: HashedImages) -> Iterator[Tensor]:
        for digests in batched(images.digests, _FEATURES_PER_BATCH, strict=False):
            yield self._features[[self._rows[digest] for digest in digests]].to(self.device)

    def iterate_target(self) -> Iterator[Tensor]:
        for start in range(0, len(self._target_features), _FEATURES_PER_BATCH):
            yield self._target_features[start : start + _FEATURES_PER_BATCH].to(self.device)


def get_inputs_class(settings: Settings) -> type[ImageInputs | FeatureInputs]:
    return FeatureInputs if settings.frozen else ImageInputs
