"""The script of a Python worker. It imports nothing of xlapy, so that it starts quickly.

Its job is a module whose `start(*arguments)` gives a function from a request's frames to a reply's.
"""

from __future__ import annotations

import faulthandler
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType


def encode_frames(frames: Sequence[bytes]) -> Iterator[bytes]:
    """Their number, and then each one's length and content."""
    yield len(frames).to_bytes(8, "little")
    for frame in frames:
        yield len(frame).to_bytes(8, "little")
        yield frame


def read_frames(read: Callable[[int], bytes]) -> list[bytes]:
    """Empty if the other end is gone."""
    count = int.from_bytes(read(8), "little")
    return [read(int.from_bytes(read(8), "little")) for _ in range(count)]


def _load(job: str) -> ModuleType:
    """A module's name, or its file, which spares importing the package around it."""
    if not job.endswith(".py"):
        return importlib.import_module(job)
    spec = importlib.util.spec_from_file_location("job", job)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(job: str, arguments: Sequence[str]) -> None:
    # Whatever the job prints or reads, the conversation stays out of its way.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    answer = _load(job).start(*arguments)
    while request := read_frames(requests.read):
        # This timer needs no GIL, and ends a hung worker even if its parent is gone.
        faulthandler.dump_traceback_later(min(float(request[0]), 1e8), exit=True)
        reply = answer(*request[1:])
        faulthandler.cancel_dump_traceback_later()
        replies.writelines(encode_frames(reply))
        replies.flush()


if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[1])
    _serve(sys.argv[2], sys.argv[3:])
