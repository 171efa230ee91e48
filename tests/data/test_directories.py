import pytest

from ossdg_components.data import find_images, read_labelled
from tests.support.trees import write_classes, write_images


def test_hidden_and_other_files_are_ignored(tmp_path):
    write_images(tmp_path, "a/1.JPG", "b/1.jp2", "__MACOSX/a/1.jpg", "a/.ipynb_checkpoints/1.png")
    for name in (".DS_Store", "a/._1.jpg", "a/Thumbs.db", "notes.txt"):
        (tmp_path / name).write_text("x")
    assert read_labelled(tmp_path).names == ("a", "b")


@pytest.mark.parametrize("marker", ["run.json", "started.json"])
def test_run_directories_are_skipped(marker, tmp_path, monkeypatch):
    write_images(tmp_path, "a/1.png", "b/1.png", "runs/first/views.png")
    (tmp_path / "runs/first" / marker).write_text("{}")
    monkeypatch.chdir(tmp_path)
    assert read_labelled(".").require() == ("a", "b")
    assert len(find_images(".")) == 2


@pytest.mark.parametrize("target", [".", "..", "../..", "../../.."])
def test_link_to_an_ancestor_adds_no_images(target, tmp_path):
    write_images(tmp_path, "data/train/a/1.png", "data/train/b/1.png", "data/test/a/1.png")
    (tmp_path / "data/train/b/link").symlink_to(target)
    (tmp_path / "data/train/parent").symlink_to("..")
    assert read_labelled(tmp_path / "data/train").names == ("a", "b")


def test_linked_class_directory_is_followed(tmp_path):
    write_images(tmp_path, "source/a/1.png", "store/b/1.png")
    (tmp_path / "source/b").symlink_to("../store/b")
    assert read_labelled(tmp_path / "source").names == ("a", "b")


@pytest.mark.parametrize(
    "directories",
    [
        "photo/cat photo/dog sketch/cat sketch/dog",
        "paper/0 paper/1 faded/0 faded/1",
        "train/cat train/dog test",
        "train/cat train/dog unlabelled",
        "train/cat/images train/dog/images val/images test/images",
        "seg_train/cat seg_train/dog seg_test seg_pred",
        "Training Testing",
        "train2017 val2017",
        "cat/train cat/test dog/train dog/test",
    ],
)
def test_domains_and_splits_are_not_read_as_classes(directories, tmp_path):
    with pytest.raises(ValueError, match="seems to hold domains or splits"):
        read_labelled(write_classes(tmp_path, directories.split(), 1))


@pytest.mark.parametrize(
    "directories",
    [
        "cat/2023 cat/2024 dog/2023 dog/2024",
        "cat/batch_1 cat/batch_2 dog/batch_1 dog/batch_2",
        "cat/persian cat/siamese dog/pug dog/husky",
        "train truck",
        "train_station test_tube",
        "valid invalid",
    ],
)
def test_classes_may_have_subdirectories_or_contain_a_split_word(directories, tmp_path):
    images = read_labelled(write_classes(tmp_path, directories.split(), 1))
    assert set(images.class_names) == {name.split("/")[0] for name in directories.split()}


def test_images_without_class_directories_are_rejected(tmp_path):
    write_classes(tmp_path, ["images", "masks"], 1)
    with pytest.raises(ValueError, match="images and their annotations"):
        read_labelled(tmp_path)
    with pytest.raises(ValueError, match="outside any class directory"):
        read_labelled(tmp_path / "images")


def test_empty_class_raises_unless_the_classes_are_named(tmp_path):
    (write_classes(tmp_path, ["cat", "dog"]) / "fish").mkdir()
    with pytest.warns(UserWarning, match="fish"):
        images = read_labelled(tmp_path)
    assert images.require(["Cat", "dog"]) == ("cat", "dog")
    with pytest.raises(ValueError, match=r"no images in .*fish.*Classes found: cat, dog"):
        images.require()
    with pytest.raises(ValueError, match=r"no images of 'fish', 'dgo'. Classes found: cat, dog"):
        images.require(["fish", "dgo"])


def test_unreachable_or_unsupported_class_is_named(tmp_path):
    (write_classes(tmp_path, ["cat", "dog"]) / "bird").symlink_to("unmounted/bird")
    with pytest.raises(ValueError, match="bird links to unmounted/bird"):
        read_labelled(tmp_path)
    (tmp_path / "bird").unlink()
    with pytest.raises(ValueError, match=r"fish has no image in a supported format.*1.dcm"):
        read_labelled(write_images(tmp_path, "fish/1.dcm"))
