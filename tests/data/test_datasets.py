import gc
import os
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from ossdg_components import ImageReadError, load_image
from ossdg_components.data import UNKNOWN_NAME, find_images, read_labelled
from ossdg_components.images.decoding import hash_image
from tests.support.encoded_images import create_noise
from tests.support.trees import write_classes

ARRAYS = [create_noise(6, 8, seed) for seed in range(3)]
TENSORS = torch.from_numpy(np.stack(ARRAYS)).permute(0, 3, 1, 2)
LABELS = [1, 0, -1]


class ListDataset:
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class StreamDataset(IterableDataset):
    def __iter__(self):
        return zip(map(Image.fromarray, ARRAYS), LABELS, strict=True)


class NoiseDataset(ListDataset):
    def __getitem__(self, index):
        return torch.rand(3, 4, 4), self.items[index]


def assert_has_arrays(paths):
    assert torch.equal(torch.stack([load_image(path) for path in paths]), TENSORS)


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(TENSORS / 255, torch.tensor(LABELS)),
        ListDataset(zip(ARRAYS, np.array(LABELS), strict=True)),
        ListDataset({"image": x, "label": str(y)} for x, y in zip(ARRAYS, LABELS, strict=True)),
        Subset(TensorDataset(TENSORS.flip(0), torch.tensor(LABELS[::-1])), [2, 1, 0]),
        ConcatDataset([ListDataset([item]) for item in zip(ARRAYS, LABELS, strict=True)]),
        StreamDataset(),
    ],
    ids=lambda dataset: type(dataset).__name__,
)
def test_torch_dataset_gives_loadable_picklable_items(dataset):
    images = read_labelled(dataset)
    assert images.names == ("1", "0", UNKNOWN_NAME)
    assert len(set(images.paths)) == 3
    assert_has_arrays(pickle.loads(pickle.dumps(images)).paths)
    assert_has_arrays(find_images(dataset))
    assert read_labelled(images) is images


def test_image_folder_is_read_without_decoding(tmp_path):
    expected = read_labelled(write_classes(tmp_path, ["cat", "dog"]))
    dataset = ImageFolder(tmp_path, transform=lambda image: 1 / 0)
    assert read_labelled(dataset) == expected
    assert read_labelled(Subset(Subset(dataset, [5, 0, 1]), [1, 0])) == expected.subset([0, 5])
    dataset.target_transform = lambda label: -label
    assert read_labelled(dataset).names == ("0",) * 3 + (UNKNOWN_NAME,) * 3


def test_classes_attribute_names_the_labels():
    dataset = ListDataset(zip(ARRAYS, LABELS, strict=True))
    dataset.classes = ["cat", "dog"]
    assert read_labelled(dataset).names == ("dog", "cat", UNKNOWN_NAME)


def test_random_dataset_is_sampled_once_and_leaves_the_generator_unchanged():
    state = torch.get_rng_state()
    first, second = (read_labelled(NoiseDataset([0, 1])).paths for _ in range(2))
    assert hash_image(first[0]) == hash_image(first[0]) == hash_image(second[0])
    assert hash_image(first[0]) != hash_image(first[1])
    assert torch.equal(torch.get_rng_state(), state)


def test_stream_has_a_length_limit_and_removes_its_file(monkeypatch):
    paths = find_images(StreamDataset())
    file = paths[0].store.path
    del paths
    gc.collect()
    assert not os.path.exists(file)
    monkeypatch.setattr("ossdg_components.data.datasets.MAX_STREAM_LENGTH", 2)
    with pytest.raises(ValueError, match="at most 2 items"):
        find_images(StreamDataset())


@pytest.mark.parametrize("item", [ARRAYS[0], (ARRAYS[0], 0.5), (ARRAYS[0], torch.eye(2)[0])])
def test_item_without_one_label_is_named(item):
    with pytest.raises(ValueError, match=r"<ListDataset>\[0\] must be"):
        read_labelled(ListDataset([item]))
    assert len(find_images(ListDataset([item]))) == 1


def test_normalised_item_is_named():
    (path,) = find_images(TensorDataset(torch.randn(1, 3, 8, 8)))
    with pytest.raises(ImageReadError, match=r"<TensorDataset>\[0\].*without normalisation"):
        load_image(path)


def test_hugging_face_dataset_uses_its_class_label_names():
    import datasets

    features = {"photo": datasets.Image(), "kind": datasets.ClassLabel(names=["cat", "dog"])}
    columns = {"photo": [Image.fromarray(array) for array in ARRAYS], "kind": LABELS}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    reordered = dataset.select([2, 1, 0]).select([2, 1, 0]).with_transform(lambda batch: 1 / 0)
    for source in (dataset, dataset.with_format("torch"), reordered, dataset.to_iterable_dataset()):
        images = read_labelled(source)
        assert images.names == ("dog", "cat", UNKNOWN_NAME)
        assert_has_arrays(images.paths)
    assert_has_arrays(find_images(dataset.remove_columns("kind")))
    with pytest.raises(ValueError, match=r"holds the splits train.*dataset\['train'\]"):
        read_labelled(datasets.DatasetDict(train=dataset))
