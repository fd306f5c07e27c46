"""Decodes image files for a model that takes them. It runs on the host, through Pillow."""

from __future__ import annotations

import io

import numpy as np

from xlapy.ir import Array

#: The target of the custom call that `decode_image` serves.
DECODE_IMAGE = "xlapy.decode_image"
#: Those that ONNX names. Pillow knows others, and starts a program to read some of them.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def decode_image(encoded: Array, numbers: Array) -> tuple[Array, Array]:
    """A flat buffer of pixels, and the height and width. Both are 0 if it is no image.

    `numbers` holds the file's length, the channels of a pixel and the buffer's size. An image that
    does not fit the buffer is only measured.
    """
    from PIL import Image

    length, channels, room = map(int, numbers)
    pixels = np.zeros(room, np.uint8)
    try:
        with Image.open(io.BytesIO(encoded[:length].tobytes()), formats=_FORMATS) as image:
            if (count := image.height * image.width * channels) <= room:
                pixels[:count] = np.asarray(image.convert("L" if channels == 1 else "RGB")).ravel()
            return pixels, np.array([image.height, image.width], np.int32)
    except OSError:
        return pixels, np.zeros(2, np.int32)
