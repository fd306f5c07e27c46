"""Reads users' text, and writes files so that a reader never sees half of one."""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from xlapy.errors import XlapyError

#: Bytes, whole or in pieces.
Content = bytes | memoryview | Iterator[bytes | memoryview]


def decode_text(data: bytes, filename: str | os.PathLike[str]) -> str:
    """Users' text is UTF-8, with or without a byte-order mark."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.end].splitlines())
        raise XlapyError(f"{filename}:{line}: this is not UTF-8 text: save it as UTF-8") from None


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        return decode_text(Path(path).read_bytes(), path)
    except OSError as error:
        raise XlapyError(f"cannot read {path}: {error.strerror or error}") from error


def write_atomically(
    path: str | os.PathLike[str], data: str | Content, *, durable: bool = True
) -> None:
    """Replace `path` with `data` (text as UTF-8). After a failure the old file is untouched."""
    content = data.encode() if isinstance(data, str) else data
    pieces = content if isinstance(content, Iterator) else [content]
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # Renaming would destroy a pipe or a device. On a folder this gives the right error.
            with open(path, "wb") as file:
                file.writelines(pieces)
        else:
            _replace(Path(os.path.realpath(path)), pieces, durable)
    except OSError as error:
        raise XlapyError(f"cannot write {path}: {error.strerror or error}") from error


def _replace(target: Path, pieces: Iterable[bytes | memoryview], durable: bool) -> None:
    temporary = target.with_name(f".xlapy-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            file.writelines(pieces)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
