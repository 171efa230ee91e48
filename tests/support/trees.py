"""Small image trees."""

import zlib

import numpy as np
from PIL import Image


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(zlib.crc32(name.encode())).integers(
            0, 255, (8, 8, 3), "uint8"
        )
        Image.fromarray(pixels).save(root / name, "PNG")
    return root


def write_classes(root, classes, count=3):
    return write_images(root, *(f"{name}/{i}.png" for name in classes for i in range(count)))
