from pathlib import Path

import pytest

from ossdg_components.data import UNKNOWN_NAME, ImageSet


def create_set(*names, root="root"):
    return ImageSet(Path(root), tuple(f"{root}/{i}.png" for i in range(len(names))), names)


@pytest.mark.parametrize("names", [("A", "a", "B", "b"), ("A", "A+", "A-", "A--")])
def test_sibling_classes_stay_apart(names):
    images = create_set(*names)
    assert images.class_names == names
    assert images.labels(names).tolist() == [0, 1, 2, 3]
    assert images.labels(["A"]).tolist() == [0, -1, -1, -1]
    assert images.only(images.require([names[1]])).names == (names[1],)


def test_names_match_across_case_separators_and_unicode_forms():
    images = create_set("Alarm-Clock", "cafe\u0301", "A-")
    assert images.labels(["café", "alarm_clock", "A"]).tolist() == [1, 0, -1]


def test_ambiguous_match_raises():
    with pytest.raises(ValueError, match=r"\['DOG', 'Dog'\] and \['dog'\]"):
        create_set("Dog", "DOG").labels(["dog"])


def test_unknown_name_is_never_a_class():
    images = create_set("cat", UNKNOWN_NAME)
    assert images.class_names == ("cat",)
    assert images.labels([UNKNOWN_NAME, "cat"]).tolist() == [1, -1]
    assert images.only(["cat"]).names == ("cat",)
    assert images.only(["cat", UNKNOWN_NAME]) == images


def test_concatenate_keeps_domains_roots_and_the_first_spelling():
    first, second = create_set("Dog", "cat", root="a"), create_set("dog", "owl", root="b")
    images = ImageSet.concatenate([first, second])
    assert (images.names, images.domains) == (("Dog", "cat", "Dog", "owl"), (0, 0, 1, 1))
    dogs = images.only(["dog"])
    assert (dogs.domains, dogs.get_root(1)) == ((0, 1), Path("b"))
    assert ImageSet.concatenate([first, images]).domains == (0, 0, 1, 1, 2, 2)
    assert ImageSet.concatenate([first]).domains == ()


def test_check_compatible_requires_one_matching_name():
    create_set("Cat", "owl").check_compatible(["cat", "dog"])
    create_set(UNKNOWN_NAME).check_compatible(["cat", "dog"])
    with pytest.raises(ValueError, match=r"\(cats, dogs\).*\(cat, dog\)"):
        create_set("cats", "dogs").check_compatible(["cat", "dog"])
