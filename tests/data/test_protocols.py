import pytest

from ossdg_components.data import PROTOCOLS
from tests.support.trees import write_classes


@pytest.mark.parametrize("level", ["", "images"])
def test_office31_is_read_with_or_without_an_images_subdirectory(level, tmp_path):
    write_classes(tmp_path / "amazon" / level, [f"c{i}" for i in range(31)], 1)
    assert len(PROTOCOLS["office31"].read(tmp_path, "amazon").class_names) == 31


@pytest.mark.parametrize("spelling", ["Real World", "Real_World", "Real", "real_world"])
def test_domains_and_classes_match_by_name(spelling, tmp_path):
    write_classes(
        tmp_path / "OfficeHomeDataset_10072016" / spelling, ["alarm clock", "Bed", "TV"], 1
    )
    protocol = PROTOCOLS["office-home"]
    images = protocol.read(tmp_path, "Real World")
    labels = dict(zip(images.names, images.labels(protocol.known).tolist(), strict=True))
    assert labels == {"alarm clock": 0, "Bed": 3, "TV": -1}


def test_protocol_class_counts_match_the_papers():
    counts = {name: (len(p.known), len(p.unknown or ())) for name, p in PROTOCOLS.items()}
    expected = {
        "pacs": (4, 3),
        "office31": (10, 11),
        "office-home": (15, 50),
        "domainnet126": (63, 63),
    }
    assert counts.items() >= expected.items()
    names = PROTOCOLS["domainnet126"].known + PROTOCOLS["domainnet126"].unknown
    assert (names[91], names[111], names[112]) == ("rabbit", "table", "teapot")


def test_domainnet_list_takes_precedence_over_its_directory(tmp_path):
    write_classes(tmp_path / "real", ["ant", "axe", "zigzag"])
    (tmp_path / "real_list.txt").write_text("real/ant/0.png 2\nreal/axe/1.png 5\n")
    assert PROTOCOLS["domainnet126"].read(tmp_path, "real").names == ("ant", "axe")


def test_missing_data_set_error_gives_the_expected_tree_and_origin(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)sketch/dog/\*.jpg.*Get the data from"):
        PROTOCOLS["pacs"].read(tmp_path, "photo")
