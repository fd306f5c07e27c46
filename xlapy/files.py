"""Reads users' text, and writes files so that a reader never sees half of one."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from xlapy.errors import XlapyError

#: Bytes, whole or in pieces.
Content = bytes | memoryview | Iterator[bytes | memoryview]

_unfinished: set[Path] = set()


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


def check_destinations(written: Iterable[Path | None], read: Iterable[Path | None] = ()) -> None:
    """Refuse a file that cannot be made, or that is already in use under this name or any other."""
    in_use = {_identity(path): f"the command reads {path}" for path in read if path}
    for path in filter(None, written):
        if not path.parent.is_dir():
            raise XlapyError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_dir():
            raise XlapyError(f"cannot write {path}: it is a folder")
        if _is_special(path):
            continue
        if use := in_use.get(identity := _identity(path)):
            raise XlapyError(f"cannot write {path}: {use}, and each output needs a file of its own")
        in_use[identity] = f"the command also writes {path}"


def _identity(path: Path) -> tuple[int, int] | str:
    """Equal for a file and every link to it, hard or symbolic."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _is_special(path: str | os.PathLike[str]) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


def write_atomically(
    path: str | os.PathLike[str], data: str | Content, *, durable: bool = True
) -> None:
    """Replace `path` with `data` (text as UTF-8). After a failure the old file is untouched."""
    write_together([(path, data)], durable=durable)


def write_together(
    files: Iterable[tuple[str | os.PathLike[str], str | Content]], *, durable: bool = True
) -> None:
    """Like `write_atomically` for each, but none is replaced until all are written."""
    renames = []
    try:
        with contextlib.ExitStack() as stack:
            for path, data in files:
                content = data.encode() if isinstance(data, str) else data
                pieces = content if isinstance(content, Iterator) else [content]
                if _is_special(path):
                    # Renaming would destroy a pipe or a device. A folder gives the right error.
                    with open(path, "wb") as file:
                        file.writelines(pieces)
                else:
                    target = Path(os.path.realpath(path))
                    temporary = stack.enter_context(staging_for(target))
                    _write_like(target, temporary, pieces, durable)
                    renames.append((path, temporary, target))
            for path, temporary, target in renames:  # noqa: B007 (an error names the path)
                temporary.replace(target)
    except OSError as error:
        raise XlapyError(f"cannot write {path}: {error.strerror or error}") from error


def _write_like(
    model: Path, path: Path, pieces: Iterable[bytes | memoryview], durable: bool
) -> None:
    """The new file gets the permissions of `model`, if that exists."""
    with path.open("xb") as file:
        with contextlib.suppress(FileNotFoundError):
            path.chmod(stat.S_IMODE(model.stat().st_mode))
        file.writelines(pieces)
        file.flush()
        if durable:
            os.fsync(file.fileno())


@contextlib.contextmanager
def staging_for(target: Path) -> Iterator[Path]:
    """A name beside `target` for a file or folder in the making. What is left there is removed."""
    path = target.with_name(f".xlapy-{secrets.token_hex(8)}.tmp")
    _unfinished.add(path)
    try:
        yield path
    finally:
        _remove(path)
        _unfinished.discard(path)


def remove_unfinished() -> None:
    """For a process that is about to end without unwinding."""
    for path in _unfinished.copy():
        _remove(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
