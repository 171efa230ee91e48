import io
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin
from torch.testing import assert_close

from ossdg_components import ImageReadError, load_image
from ossdg_components.images import decoding
from ossdg_components.images.decoding import hash_image, is_single_image
from tests.support.encoded_images import (
    create_exif,
    create_noise,
    create_srgb_profile,
    create_swapped_profile,
    encode,
    encode_16_bit_color_png,
    encode_16_bit_color_tiff,
)

RAMP = np.tile(np.arange(256), (4, 1))


def load_array(source, size=None, **options):
    return load_image(source, size, **options).permute(1, 2, 0).numpy()


def decode_whole_image(content, size):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
    return np.array(image.resize((size, size), Image.Resampling.BILINEAR) if size else image)


@pytest.mark.parametrize("orientation", range(1, 9))
@given(
    height=st.integers(1, 70),
    width=st.integers(1, 70),
    size=st.none() | st.integers(1, 50),
    mode=st.sampled_from(["RGB", "L", "P", "1"]),
    strip_pixels=st.sampled_from([100, 1 << 20]),
)
def test_pixels_equal_whole_image_decoding(orientation, height, width, size, mode, strip_pixels):
    image = Image.fromarray(create_noise(height, width)).convert(mode)
    content = encode(image, exif=create_exif(orientation))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_STRIP_PIXELS", strip_pixels)
        difference = load_array(content, size).astype(int) - decode_whole_image(content, size)
    is_resized_in_strips = size and mode in ("P", "1") and height * width > strip_pixels
    assert np.abs(difference).max() <= (1 if is_resized_in_strips else 0)


@pytest.mark.parametrize("image_format", ["JPEG", "TIFF", "WEBP"])
def test_rotated_file_and_pil_image_equal_whole_image_decoding(image_format):
    content = encode(create_noise(40, 60), image_format, exif=create_exif(6))
    for source in (content, Image.open(io.BytesIO(content))):
        assert load_image(source).shape == (3, 60, 40)
        assert np.array_equal(load_array(source, 16), decode_whole_image(content, 16))


def test_reduced_scale_jpeg_is_close_to_full_decoding():
    image = Image.fromarray(create_noise(30, 40)).resize((1000, 750), Image.Resampling.BICUBIC)
    content = encode(image, "JPEG", quality=90)
    difference = load_array(content, 56).astype(int) - decode_whole_image(content, 56)
    assert 0 < np.abs(difference).mean() < 4


@pytest.mark.parametrize("size", [None, 16])
@pytest.mark.parametrize("channels", [0, slice(3), [0, 1, 2, 0]], ids=["gray", "rgb", "rgba"])
def test_every_form_gives_the_same_pixels(channels, size, tmp_path):
    array = create_noise(20, 30)[..., channels]
    (path := tmp_path / "image.png").write_bytes(content := encode(array))
    tensor = torch.from_numpy(np.atleast_3d(array).copy()).permute(2, 0, 1)
    forms = [str(path), content, bytearray(content), Image.open(path), array, tensor]
    for source in (*forms, tensor / 255, (tensor / 255).half(), array / 255):
        assert is_single_image(source)
        assert torch.equal(load_image(source, size), load_image(path, size))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (torch.linspace(-2, 2, 192).view(3, 8, 8), "without normalisation"),
        (torch.full((3, 8, 8), torch.nan), r"must be in \[0, 1\]"),
        (np.full((8, 8, 3), 200.0), r"must be in \[0, 1\]"),
        (torch.zeros(8, 8, 3), r"shape \(C, H, W\)"),
        (np.zeros((3, 8, 8), np.uint8), r"shape \(H, W, C\)"),
        (np.zeros((8, 8, 3), np.int64), "int64 pixels is ambiguous"),
        (np.zeros((0, 8), np.uint8), "no pixels"),
        (b"", "<0 bytes>: it is empty"),
        ("missing.png", "missing.png"),
        (None, "expected a path"),
        (encode(create_noise(64, 64), "JPEG")[:900], "truncated"),
        (encode(create_noise(8, 8), "EPS"), "EPS is not supported"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_invalid_image_raises_image_read_error(source, message):
    with pytest.raises(ImageReadError, match=message):
        load_image(source)


def test_oversized_image_is_rejected(monkeypatch):
    monkeypatch.setattr("ossdg_components.images.sources.MAX_PIXELS", 4000)
    with pytest.raises(ImageReadError, match="64 x 64 is above the limit"):
        load_image(encode(create_noise(64, 64)))


def test_batches_and_sequences_are_not_single_images():
    batches = (torch.zeros(2, 3, 8, 8), np.zeros((2, 8, 8, 3)), ["a.png"], np.array(["a.png"]))
    assert not any(map(is_single_image, batches))


def test_hash_depends_on_content_only(tmp_path):
    array = create_noise(8, 12)
    (path := tmp_path / "image.png").write_bytes(encode(array))
    assert hash_image(path) == hash_image(path.read_bytes())
    assert hash_image(array) == hash_image(torch.from_numpy(array).permute(2, 0, 1))
    rotated = Image.open(io.BytesIO(encode(array, exif=create_exif(3))))
    different = (array, array.reshape(12, 8, 3), array[::-1], Image.open(path), rotated)
    assert len(set(map(hash_image, different))) == len(different)


def test_one_lazy_pil_image_loads_from_several_threads():
    array = create_noise(400, 400)
    image = Image.open(io.BytesIO(encode(array, compress_level=1)))
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(loaded, array) for loaded in pool.map(load_array, [image] * 4))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_ground_becomes_white(mode):
    image = Image.new("RGBA", (2, 1))
    image.putpixel((0, 0), (0, 0, 0, 255))
    image = image.quantize() if mode == "P" else image.convert(mode)
    assert load_array(encode(image)).tolist() == [[[0] * 3, [255] * 3]]


@pytest.mark.parametrize(
    ("mode", "image_format"), [("CMYK", "JPEG"), ("LAB", "TIFF"), ("RGB", "JPEG2000")]
)
def test_other_modes_and_formats_keep_their_color(mode, image_format):
    content = encode(Image.new("RGB", (8, 8), (200, 30, 90)).convert(mode), image_format)
    assert load_array(content)[0, 0].tolist() == pytest.approx([200, 30, 90], abs=4)


def test_heic_is_read():
    pillow_heif.from_pillow(Image.new("RGB", (64, 32), (200, 30, 30))).save(buffer := io.BytesIO())
    assert load_array(buffer.getvalue(), 8)[0, 0].tolist() == pytest.approx([200, 30, 30], abs=4)


@pytest.mark.parametrize("padding", [0, 2 << 20])
@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF"])
def test_color_profile_is_applied(image_format, padding):
    image = Image.new("RGB", (8, 8), (200, 90, 30))
    content = encode(image, image_format, icc_profile=create_swapped_profile() + bytes(padding))
    assert load_array(content)[0, 0].tolist() == pytest.approx([30, 90, 200], abs=3)


@pytest.mark.parametrize("profile", [create_srgb_profile(), b"damaged"], ids=["srgb", "damaged"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_srgb_or_invalid_profile_changes_nothing(profile, mode):
    image = Image.fromarray(create_noise(8, 8)).convert(mode)
    assert torch.equal(load_image(encode(image, icc_profile=profile)), load_image(image))


def test_png_with_large_text_is_read():
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Comment", "x" * (2 << 20), zip=True)
    array = create_noise(8, 8)
    assert np.array_equal(load_array(encode(array, pnginfo=metadata)), array)


def test_exif_field_of_unexpected_type_does_not_prevent_rotation():
    fields = struct.pack("<HHI4s", 274, 3, 1, b"\6") + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + fields + bytes(4)
    assert load_image(encode(create_noise(48, 64), "JPEG", exif=exif)).shape == (3, 64, 48)


@pytest.mark.parametrize(
    "values",
    [
        (RAMP * 257).astype(np.uint16),
        (RAMP * 257).astype(">u2"),
        (RAMP + 7000).astype(np.uint16),
        (RAMP / 255).astype(np.float32),
        (RAMP * 0.1 - 5).astype(np.float32),
        RAMP.astype(np.float32),
        RAMP.astype(np.int32),
        (RAMP * 4000).astype(np.int32),
    ],
    ids=lambda values: f"{values.dtype}-{values.max()}",
)
def test_high_depth_ramp_keeps_its_levels(values):
    assert np.array_equal(load_array(encode(values, "TIFF"))[..., 0], RAMP)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
def test_value_range_maps_linearly_and_clips(dtype):
    values = np.array([[900, 1000, 1200, 1510, 9000]], dtype)
    for source in (encode(values, "TIFF"), values, Image.fromarray(values)):
        assert load_array(source, value_range=(1000, 1510))[0, :, 0].tolist() == [
            0,
            0,
            100,
            255,
            255,
        ]


def test_value_range_leaves_8_bit_images_unchanged():
    array = create_noise(8, 8)
    for source in (array, torch.from_numpy(array).permute(2, 0, 1) / 255):
        assert np.array_equal(load_array(source, value_range=(1000, 2000)), array)


@pytest.mark.parametrize("value_range", [(0, 1), (0, 65535)])
def test_full_scale_range_serves_floats_and_integers(value_range):
    for values in ((RAMP * 257).astype(np.uint16), (RAMP / 255).astype(np.float32)):
        assert np.array_equal(
            load_array(encode(values, "TIFF"), value_range=value_range)[..., 0], RAMP
        )


def test_dead_and_nan_pixels_do_not_flatten_an_image():
    values = (RAMP + 7000).astype(np.float32)
    values[0, :3] = np.nan, 0, 65535
    assert len(load_image(encode(values, "TIFF")).unique()) > 120


@pytest.mark.parametrize("value_range", [(1, 1), (2, 1), (0, float("inf")), (1,)])
def test_invalid_value_range_raises(value_range):
    with pytest.raises(ValueError, match="value_range must be"):
        load_image(create_noise(2, 2), value_range=value_range)


@pytest.mark.parametrize(
    "encode_values",
    [
        encode_16_bit_color_png,
        lambda values: encode_16_bit_color_png(np.dstack([values, np.full((8, 12), 65535)])),
        lambda values: encode_16_bit_color_tiff(values, compressed=False),
        lambda values: encode_16_bit_color_tiff(values, compressed=True),
    ],
)
def test_16_bit_color_keeps_its_low_bytes(encode_values):
    levels = create_noise(8, 12)
    content = encode_values(levels.astype(np.uint16) + 7000)
    assert_close(load_array(content, value_range=(7000, 7255)), levels)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_image_is_held_once(tmp_path):
    image = Image.new("RGBA", (4000, 4000), (9, 9, 9, 200))
    image.save(path := tmp_path / "large.png", compress_level=1, exif=create_exif(6))
    program = f"""
import re, pathlib, ossdg_components
def read_kilobytes(key):
    return int(re.search(key + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
before = read_kilobytes("VmRSS")
ossdg_components.load_image({str(path)!r}, 32)
print(read_kilobytes("VmHWM") - before)
"""
    kilobytes = int(subprocess.check_output([sys.executable, "-c", program]))
    assert kilobytes * 1024 < 1.8 * 4000 * 4000 * 4
