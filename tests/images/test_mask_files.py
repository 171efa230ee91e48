import numpy as np
import pytest
from PIL import Image, ImageOps

from ossdg_components import load_mask
from tests.support.encoded_images import create_exif, create_noise

FOREGROUND = np.zeros((24, 48), bool)
FOREGROUND[4:16, 6:20] = True
LABELS = (FOREGROUND * (1 + np.arange(48) % 3)).astype(np.uint8)


def create_palette_mask(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8)).convert("P")
    image.putpalette([level for color in colors for level in color])
    return image


def create_color_mask(indices, colors):
    return Image.fromarray(np.array(colors, np.uint8)[indices.astype(int)])


BLACK, WHITE, RED = (0, 0, 0), (255, 255, 255), (255, 0, 0)
MASKS = {
    "bilevel.png": Image.fromarray(FOREGROUND),
    **{
        f"{np.dtype(dtype)}-{maximum}.tif": Image.fromarray(FOREGROUND.astype(dtype) * maximum)
        for dtype in (np.uint8, np.uint16, np.int32, np.float32)
        for maximum in (1, 255)
    },
    "16-bit.png": Image.fromarray(FOREGROUND * np.uint16(65535)),
    "probabilities.tif": Image.fromarray(FOREGROUND * np.float32(0.8) + np.float32(0.1)),
    "gray-ground.png": Image.fromarray(FOREGROUND * np.uint8(200) + np.uint8(30)),
    "lossy.jpg": Image.fromarray(FOREGROUND * np.uint8(255)),
    "lossy-red.jpg": create_color_mask(FOREGROUND, [BLACK, (255, 200, 200)]),
    "class-indices.png": Image.fromarray(LABELS),
    "class-indices-with-void.png": Image.fromarray(np.where(LABELS == 3, 255, LABELS)),
    "instances.png": Image.fromarray(
        (FOREGROUND.cumsum().reshape(24, 48) * FOREGROUND).astype("u2")
    ),
    "palette.png": create_palette_mask(LABELS, [BLACK, (64, 0, 0), (0, 128, 0), WHITE]),
    "palette-white-ground.png": create_palette_mask(FOREGROUND, [WHITE, RED]),
    "palette-black-on-white.png": create_palette_mask(FOREGROUND, [WHITE, BLACK]),
    "palette-all-black.png": create_palette_mask(FOREGROUND, [BLACK, BLACK]),
    "palette-white-first.png": create_palette_mask(~FOREGROUND, [WHITE, BLACK]),
    "colors.png": create_color_mask(LABELS, [BLACK, (64, 0, 0), (0, 128, 0), WHITE]),
    "red-on-white.png": create_color_mask(FOREGROUND, [WHITE, RED]),
    "yellow-on-purple.png": create_color_mask(FOREGROUND, [(68, 1, 84), (253, 231, 36)]),
    "white-on-transparent.png": create_color_mask(FOREGROUND, [(*WHITE, 0), (*WHITE, 255)]),
    "black-on-transparent.png": create_color_mask(FOREGROUND, [(*BLACK, 0), (*BLACK, 100)]),
    "opaque-alpha.png": create_color_mask(FOREGROUND, [(*BLACK, 255), (*WHITE, 255)]),
}


@pytest.mark.parametrize("name", MASKS)
def test_every_encoding_gives_the_drawn_foreground(name, tmp_path):
    MASKS[name].save(tmp_path / name)
    assert np.array_equal(load_mask(tmp_path / name)[0], FOREGROUND)


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "P"])
@pytest.mark.parametrize("level", [0, 255])
def test_uniform_mask_is_empty_or_full(mode, level, tmp_path):
    Image.new("L", (4, 4), level).convert(mode).save(tmp_path / "mask.png")
    assert load_mask(tmp_path / "mask.png").unique().tolist() == [level > 0]


@pytest.mark.parametrize("size", [8, 5])
def test_resized_mask_keeps_its_area(size, tmp_path):
    Image.fromarray(np.tile(np.arange(8) < 3, (8, 1)).astype(np.uint8)).save(tmp_path / "mask.png")
    loaded = load_mask(tmp_path / "mask.png", size)
    assert loaded[0, 0].tolist() == [column < round(3 * size / 8) for column in range(size)]


def write_rotated_pair(directory, orientation, suffix="jpg"):
    """Write an image and a tagged mask on its stored pixels. Return the image and upright mask."""
    image = directory / f"image.{suffix}"
    Image.fromarray(create_noise(24, 48)).save(image, exif=create_exif(orientation))
    Image.fromarray(FOREGROUND).save(directory / "tagged.png", exif=create_exif(orientation))
    return image, np.array(ImageOps.exif_transpose(Image.open(directory / "tagged.png")))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
def test_stored_upright_and_tagged_masks_align_with_the_image(orientation, suffix, tmp_path):
    image, upright = write_rotated_pair(tmp_path, orientation, suffix)
    Image.fromarray(FOREGROUND).save(tmp_path / "stored.png")
    Image.fromarray(upright).save(tmp_path / "upright.png")
    for name in ("stored.png", "upright.png", "tagged.png"):
        assert np.array_equal(load_mask(tmp_path / name, image=image)[0], upright)


@pytest.mark.parametrize(("orientation", "shape"), [(3, (24, 48)), (2, (24, 48)), (6, (32, 32))])
def test_ambiguous_orientation_needs_a_tag(orientation, shape, tmp_path):
    image, upright = write_rotated_pair(tmp_path, orientation)
    assert np.array_equal(load_mask(tmp_path / "tagged.png", image=image)[0], upright)
    Image.fromarray(np.ones(shape, bool)).save(tmp_path / "mask.png")
    with pytest.raises(ValueError, match=f"image.jpg has EXIF orientation {orientation}.*mask.png"):
        load_mask(tmp_path / "mask.png", image=image)


def test_transposed_mask_of_an_unrotated_image_is_rejected(tmp_path):
    Image.fromarray(FOREGROUND).save(tmp_path / "mask.png")
    with pytest.raises(ValueError, match=r"mask.png is 48 x 24, but its image .* is 24 x 48"):
        load_mask(tmp_path / "mask.png", image=create_noise(48, 24))
