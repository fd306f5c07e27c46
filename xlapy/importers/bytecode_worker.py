"""The job of the worker that turns MLIR bytecode into text. It imports nothing of xlapy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from xlapy_jax.internals import register_dialects


def load_quant_dialect(context: object) -> None:
    """jaxlib has no call that registers it, but reading any portable artifact loads it."""
    from jaxlib.mlir.dialects import stablehlo

    empty = stablehlo.serialize_portable_artifact_str("module {}", stablehlo.get_current_version())
    stablehlo.deserialize_portable_artifact(context, empty)


def decode(data: bytes) -> bytes:
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

    registry = ir.DialectRegistry()
    register_dialects(registry)
    with ir.Context() as context:
        context.enable_multithreading(False)
        context.append_dialect_registry(registry)
        context.load_all_available_dialects()
        for dialect in (stablehlo, chlo, sdy):
            dialect.register_dialect(context)
        mhlo.register_mhlo_dialect(context)
        # A portable artifact names its producer at the start of the header.
        if b"StableHLO_v" in data[:32]:
            module = stablehlo.deserialize_portable_artifact(context, data)
        else:
            load_quant_dialect(context)
            module = ir.Module.parse(data)
        return bytes(module.operation.get_asm(binary=True, enable_debug_info=True))


def _limit_resources(input_size: int) -> None:
    """A corrupt length must end in an error, and neither fill memory nor leave a core file."""
    # Each thread's stack and buffers would count toward the limit, and machines can have hundreds.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        allowed = (2 << 30) + 16 * input_size
        resource.setrlimit(resource.RLIMIT_DATA, (allowed, allowed))


def _answer(data: bytes) -> tuple[bytes, bytes]:
    """The text, or what is wrong."""
    _limit_resources(len(data))
    try:
        return decode(data), b""
    except Exception as error:
        return b"", (str(error) or type(error).__name__).encode(errors="replace")


def start() -> Callable[[bytes], tuple[bytes, bytes]]:
    return _answer
