"""`ImageDecoder`, a call to the host. The image's height and width are sizes from data."""

from __future__ import annotations

from importlib.util import find_spec

from xlapy.errors import UnsupportedError
from xlapy.importers.images import DECODE_IMAGE
from xlapy.importers.onnx.operators.registry import choose, operator
from xlapy.importers.tracing.tensor import Tensor, read_sizes, require
from xlapy.ir import I32, U8, TensorType, ops
from xlapy.ir.sizes import example, is_open

#: The first room for a file of open length, and for its pixels, in bytes.
_LEAST_ROOM = 1 << 20


@operator("ImageDecoder")
def image_decoder(encoded: Tensor, *, pixel_format: str) -> Tensor:
    if not find_spec("PIL"):
        raise UnsupportedError("it needs Pillow: pip install pillow")
    channels = choose("pixel_format", pixel_format, {"RGB": 3, "BGR": 3, "Grayscale": 1})
    require(encoded.rank == 1 and encoded.element == U8, "the input must be a vector of bytes")
    # A custom call has static shapes.
    length = encoded.size
    capacity = max(4 * example(length), _LEAST_ROOM) if is_open(length) else length
    assert length <= capacity
    room, confirm = encoded.build.frame.reserve(_LEAST_ROOM)
    room = min(room, I32.integer_range[1])
    call = ops.CustomCall(DECODE_IMAGE, (TensorType((room,), U8), TensorType((2,), I32)))
    operands = encoded.pad(0, 0, capacity - length), encoded.like([length, channels, room], I32)
    pixels, sizes = map(encoded.wrap, encoded.build.apply_all(call, *[x.value for x in operands]))
    confirm((sizes.at(0, 0) * sizes.at(0, 1) * channels).value)
    height, width = read_sizes(sizes)
    image = pixels.slice(0, 0, height * width * channels).reshape((height, width, channels))
    return image.reverse(2) if pixel_format == "BGR" else image
