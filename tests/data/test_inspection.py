import shutil

import numpy as np
import pytest
from PIL import Image

from ossdg_components import ImageReadError, load_image
from ossdg_components.data import ImageSet, inspection, read_labelled
from ossdg_components.data.inspection import check_label_conflicts, inspect_images, split_validation
from ossdg_components.data.masks import find_mask_files
from tests.support.trees import write_classes, write_images

RAMP = np.arange(1024).reshape(32, 32) % 256


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.hub.get_dir", lambda: tmp_path / ".cache")


def write_tiffs(directory, *arrays):
    paths = [str(directory / f"{index}.tif") for index in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        Image.fromarray(array).save(path)
    return paths


def test_every_unreadable_image_is_named(tmp_path):
    paths = read_labelled(write_classes(tmp_path, "a", 4)).paths
    (tmp_path / "a/0.png").write_bytes(b"")
    (tmp_path / "a/1.png").write_bytes((tmp_path / "a/1.png").read_bytes()[:99])
    (tmp_path / "a/3.png").unlink()
    for _ in range(2):
        with pytest.raises(ImageReadError, match=r"(?s)0\.png.*1\.png.*3\.png") as error:
            inspect_images(paths)
        assert "2.png" not in str(error.value)


def test_second_inspection_decodes_nothing(tmp_path, monkeypatch):
    paths = write_tiffs(tmp_path, RAMP.astype(np.uint8), (RAMP / 7 + 20).astype(np.float32))
    first = inspect_images(paths)
    monkeypatch.setattr(inspection, "measure_image", None)
    assert inspect_images(paths) == first
    assert inspect_images(paths[:1]).value_range is None


def test_one_range_keeps_levels_comparable_despite_dead_pixels(tmp_path):
    cold, warm = ((RAMP + offset).astype(np.uint16) for offset in (7000, 7255))
    assert inspect_images(write_tiffs(tmp_path, cold, warm)).value_range == (7000, 7510)
    cold[0, :2] = 0, 65535
    paths = write_tiffs(tmp_path, cold, warm)
    value_range = inspect_images(paths).value_range
    means = [load_image(path, value_range=value_range).float().mean() for path in paths]
    assert means[1] - means[0] > 90


def test_one_saturated_image_does_not_set_the_range(tmp_path):
    arrays = [(RAMP + 7000).astype(np.uint16)] * 20 + [np.full((8, 8), 65535, np.uint16)]
    assert inspect_images(write_tiffs(tmp_path, *arrays)).value_range[1] < 7400


def test_mixed_full_scale_formats_keep_their_levels(tmp_path):
    levels = RAMP // 2 + 20
    arrays = (levels.astype("u1"), (levels * 257).astype("u2"), (levels / 255).astype("f4"))
    paths = write_tiffs(tmp_path, *arrays)
    value_range = inspect_images(paths).value_range
    assert all(np.array_equal(load_image(p, value_range=value_range)[0], levels) for p in paths)


def test_incompatible_scales_are_named(tmp_path):
    paths = write_tiffs(tmp_path, (RAMP + 7000).astype("u2"), (RAMP / 255).astype("f4"))
    with pytest.raises(ValueError, match=r"No value range fits both .*1\.tif.*0\.tif"):
        inspect_images(paths)


def test_one_file_in_two_classes_is_named(tmp_path):
    shutil.copy(write_classes(tmp_path, ["cat", "dog"]) / "cat/0.png", tmp_path / "dog/copy.png")
    images = read_labelled(tmp_path)
    with pytest.raises(ValueError, match=r"0.png \(cat\) = .*copy.png \(dog\)"):
        check_label_conflicts(images, inspect_images(images.paths).digests)


def test_duplicates_are_assigned_to_one_split(tmp_path):
    for file in list(write_classes(tmp_path, "ab", 10).glob("*/*")):
        shutil.copy(file, file.with_stem(f"copy{file.stem}"))
    images = read_labelled(tmp_path)
    digests = inspect_images(images.paths).digests
    check_label_conflicts(images, digests)
    training, validation = split_validation(digests, images.labels("ab").tolist(), 0.2, 0)
    assert not {digests[i] for i in training} & {digests[i] for i in validation}
    assert images.subset(validation).names == ("a",) * 4 + ("b",) * 4


def test_mask_files_are_paired_by_relative_path_and_checked(tmp_path):
    write_images(tmp_path, "photo/a/1.jpg", "photo/a/2.jpg", "masks/a/1.png")
    images = read_labelled(tmp_path / "photo")
    with pytest.raises(ValueError, match=r"2.jpg must have one mask, such as .*2.png"):
        find_mask_files(images, tmp_path / "masks")
    write_images(tmp_path, "masks/a/2.jpg.png")
    expected = [str(tmp_path / "masks/a" / name) for name in ("1.png", "2.jpg.png")]
    assert find_mask_files(images, tmp_path / "masks") == expected
    (tmp_path / "masks/a/1.png").write_bytes(b"")
    with pytest.raises(ImageReadError, match=r"1\.png"):
        find_mask_files(images, tmp_path / "masks")


def test_domains_do_not_share_a_mask(tmp_path):
    write_images(tmp_path, "photo/a/1.jpg", "sketch/a/1.jpg", "masks/a/1.png")
    images = ImageSet.concatenate(read_labelled(tmp_path / name) for name in ("photo", "sketch"))
    with pytest.raises(ValueError, match="could be the mask of both"):
        find_mask_files(images, tmp_path / "masks")
    write_images(tmp_path, "masks/sketch/a/1.png")
    expected = [str(tmp_path / "masks" / name) for name in ("a/1.png", "sketch/a/1.png")]
    assert find_mask_files(images, tmp_path / "masks") == expected
