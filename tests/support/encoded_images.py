"""Image files and metadata that Pillow cannot write."""

import io
import struct
import zlib

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin


def create_noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def encode(image, image_format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def encode_16_bit_color_png(values):
    height, width, channel_count = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {3: 2, 4: 6}[channel_count], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    buffer = io.BytesIO()
    buffer.write(b"\x89PNG\r\n\x1a\n")
    for chunk in ((b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")):
        PngImagePlugin.putchunk(buffer, *chunk)
    return buffer.getvalue()


def encode_16_bit_color_tiff(values, *, compressed):
    height, width, _ = values.shape
    data = values.astype("<u2").tobytes()
    data = zlib.compress(data) if compressed else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1, 262: 2}
    tags |= {273: 8, 277: 3, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory


def create_srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def create_swapped_profile():
    """sRGB with its red and blue primaries exchanged."""
    profile = create_srgb_profile()
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
