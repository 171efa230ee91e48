import pytest

from ossdg_components.data import UNKNOWN_NAME, ImageSet, find_images, read_labelled
from tests.support.trees import write_classes, write_images

PATHS = ["d/big dog/a, 1.png", "d/big dog/young/2.png", "d/café/1.png", "d/café/b.png"]


def write_list(directory, text):
    (directory / "list.csv").write_bytes(text.encode())
    return directory / "list.csv"


def read_numbered(root, labels, relabelled=None):
    write_classes(root, labels, 4)
    rows = {f"{name}/{i}.png": label for name, label in labels.items() for i in range(4)}
    rows |= relabelled or {}
    return read_labelled(write_list(root, "".join(f"{p} {n}\n" for p, n in rows.items())))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{path} {label}\n"),
        ("", "{path} 1{label}\r"),
        ("", "{path},{label}\n"),
        ("", "{path} {name}\n"),
        ("\ufeff", "{windows_path}\t{label} \r\n\r\n"),
        ("# a comment\n", "./{path}   {label}\n# d/old.png 3\n"),
        ("", '{label} "{path}"\n'),
        ("", "{root}/{path} {label}\n"),
        ("path,label\n", '"{path}",{label}.0,\n,,\n'),
        ("sep=;\nMy images;;\n\nDatei;Klasse\n", "{path};{label},0\n"),
        (",0,1\n", '{index},"{path}",{label}\n'),
        ("", '{index},"{path}",{label}\n'),
        ('"Class", "File", "width"\n', '"{name}", "{path}", "8"\n'),
        ("file|class_id|class_name|split\n", "{path}|{label}|{name}|train\n"),
        ("path\tlabel\n", "{path}\t{label}\npath\tlabel\n"),
    ],
)
def test_list_equals_a_directory_scan(header, row, tmp_path):
    write_images(tmp_path, *PATHS)
    text = header + "".join(
        row.format(
            path=path,
            windows_path=path.replace("/", "\\").replace("é", "e\u0301"),
            label=int("dog" in path),
            name=path.split("/")[1],
            index=index,
            root=tmp_path,
        )
        for index, path in enumerate(reversed(PATHS))
    )
    images, expected = read_labelled(write_list(tmp_path, text)), read_labelled(tmp_path / "d")
    assert (images.paths, images.names) == (expected.paths, expected.names)
    assert find_images(tmp_path / "list.csv") == list(expected.paths)


@pytest.mark.parametrize("text", ["a 1.png\nb.png", "path\na 1.png\nb.png\n", "b.png,?\na 1.png,"])
def test_find_images_reads_no_labels(text, tmp_path):
    write_images(tmp_path, "a 1.png", "b.png")
    assert find_images(write_list(tmp_path, text)) == find_images(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no images"),
        ("path,label\n", "lists no images"),
        ("a" + " " * 50_000 + "x.png\n", "line 1: there is no file"),
        ("x" * 200_000, "a line of more than"),
        ("missing.png,0\na.png,1\n", "line 1: there is no file"),
        ("path,label\na.png,0\nmissing.png,1\n", r"line 3: there is no file.*missing.png"),
        ("a.png\nb.png\n", "lacks labels"),
        ("a.png,0\nb.png,\n", "line 2.*is missing"),
        ("a.png,0\nb.png,NaN\n", "line 2.*is missing"),
        ("a.png,0\nb.png,0.5\n", "line 2.*must be an integer"),
        ("a.png;0\nb.png;1.000\n", "line 2.*is ambiguous"),
        ("a.png 0\nb.png 1\nc.png 1 # check\n", "line 3.*one number or class name"),
        ("a.png 0\nb.png 1\nc.png todo\n", "line 3.*one number or class name"),
        ("a.png 0 1\nb.png 1 0\n", "line 1.*one number or class name"),
        ("a.png 0 train\nb.png 1 test\n", "line 1.*one number or class name"),
        ("a.png,Dog\nb.png,dog\n", "line 2.*differs from 'Dog'"),
        ("a.png 0\na.png 1\n", "line 2.*same file on line 1"),
        ('c.png,0,\na.png,0,"note\nb.png,1,note\n', "invalid CSV"),
        ("path,age,site\na.png,4,x\nb.png,4,y\n", "several columns.*age, site"),
        ("path,label,split\na.png,0,train\nb.png,1,test\n", "mixes the splits test, train"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_list_raises_with_its_cause(text, message, tmp_path):
    write_images(tmp_path, "a.png", "b.png", "c.png")
    with pytest.raises(ValueError, match=message):
        read_labelled(write_list(tmp_path, text))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_list_encoding_follows_the_byte_order_mark(encoding, tmp_path):
    write_images(tmp_path, "é.png", "b.png")
    text = "\ufeffpath\tlabel\r\né.png\t猫\r\nb.png\tdog\r\n"
    (tmp_path / "list.txt").write_bytes(text.encode(encoding))
    assert read_labelled(tmp_path / "list.txt").names == ("dog", "猫")


@pytest.mark.parametrize("content", ["é.png 7\n".encode("cp1252"), b"\0\0\0\x18ftypmp42"])
def test_list_in_a_legacy_or_binary_encoding_raises_value_error(content, tmp_path):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(ValueError, match="UTF-8"):
        read_labelled(tmp_path / "list.txt")


def test_flat_directory_gives_numbers_as_names(tmp_path):
    write_images(tmp_path / "data", "all/1.png", "all/2.png", "all/3.png")
    file = write_list(tmp_path, "all/1.png 7\nall/2.png 3\nall/3.png 7\n")
    assert read_labelled(file, list_root=tmp_path / "data").names == ("7", "3", "7")
    with pytest.raises(ValueError, match=r"line 1: there is no file.*list_root"):
        read_labelled(file)


def test_label_minus_one_is_unknown(tmp_path):
    images = read_numbered(tmp_path, {"cat": 0, "dog": 1, "tree": -1})
    assert images.class_names == ("cat", "dog")
    assert images.names[8:] == (UNKNOWN_NAME,) * 4


def test_names_survive_an_added_class_and_a_corrected_label(tmp_path):
    labels = {"animals/cat": 0, "animals/dog": 1, "vehicles/car": 2}
    known = read_numbered(tmp_path, labels).class_names
    assert known == ("car", "cat", "dog")
    images = read_numbered(tmp_path, labels | {"vehicles/bus": 3}, {"animals/cat/0.png": 1})
    images.check_compatible(known)
    assert images.labels(known).tolist() == [2, 1, 1, 1] + [2] * 4 + [-1] * 4 + [0] * 4


def test_label_with_different_names_in_two_lists_raises(tmp_path):
    merged = read_numbered(tmp_path, {"cat": 0, "lynx": 0, "dog": 1})
    plain = read_numbered(tmp_path, {"cat": 0, "dog": 1})
    assert merged.class_names == ("0", "dog")
    for images, other in ((merged, plain), (plain, merged)):
        with pytest.raises(ValueError, match="Label 0 of the list"):
            images.check_compatible(other.class_names)
        with pytest.raises(ValueError, match="Label 0 of the list"):
            ImageSet.concatenate([images, other])


def test_shared_directory_is_not_mistaken_for_an_absent_class(tmp_path):
    images = read_numbered(tmp_path, {"train/car": 0, "train/bus": 1})
    images.check_compatible(["car", "train"])
    assert images.labels(["car", "train"]).tolist() == [-1] * 4 + [0] * 4
