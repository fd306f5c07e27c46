"""What ONNX Runtime checks of operators that are built from the standard's function bodies."""

from __future__ import annotations

from collections.abc import Callable

from xlapy.importers.onnx.operators.indexing import check_range
from xlapy.importers.tracing.tensor import Tensor


def _attention(_: Tensor, keys: Tensor, *rest: Tensor | None) -> None:
    if len(rest) > 4 and (lengths := rest[4]) is not None:
        check_range(lengths, "a length", 0, keys.shape[-2])


def _rotary_embedding(_: Tensor, cosines: Tensor, *rest: Tensor | None) -> None:
    if len(rest) > 1 and (positions := rest[1]) is not None:
        check_range(positions, "a position", 0, cosines.shape[0] - 1)


#: Each takes the operator's inputs.
PRECONDITIONS: dict[str, Callable[..., None]] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
}
