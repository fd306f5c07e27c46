"""MLIR bytecode and StableHLO portable artifacts, turned into text by jaxlib.

The decoder is native code that can abort on corrupt input, so it runs in a process of its own.
"""

from __future__ import annotations

import importlib.util
from contextlib import closing
from pathlib import Path

from xlapy.child.supervisor import Child, ChildError
from xlapy.errors import UnsupportedError, XlapyError

MAGIC = b"ML\xefR"
_WORKER = Path(__file__).with_name("bytecode_worker.py")
_SECONDS_TO_START = 60
_SLOWEST_BYTES_PER_SECOND = 2_000_000


def to_text(data: bytes, filename: str) -> str:
    if importlib.util.find_spec("jaxlib") is None:
        raise UnsupportedError(
            f"{filename} is MLIR bytecode, which needs the jax extra: pip install 'xlapy[jax]'"
        )
    seconds = _SECONDS_TO_START + len(data) // _SLOWEST_BYTES_PER_SECOND
    try:
        with closing(Child.worker(str(_WORKER), name="the decoder")) as decoder:
            text, problem = decoder.ask(data, timeout=seconds)
            diagnostics = decoder.messages()
    except ChildError as error:
        reason = str(error)
    else:
        if not problem:
            return text.decode(errors="replace")
        reason = diagnostics + problem.decode(errors="replace")
    reason = " ".join(reason.split())[:500]
    raise XlapyError(f"{filename}: the bytecode is corrupt, or newer than jaxlib reads: {reason}")
