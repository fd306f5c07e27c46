"""Where versions come from, and which of them are wanted."""

from __future__ import annotations

import contextlib
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from attrs import frozen

from xlapy.serving.lifecycle.loader import Loader, T
from xlapy.serving.lifecycle.manager import Manager
from xlapy.serving.lifecycle.policy import State
from xlapy.serving.status import Code, ServingError

_VERSION = re.compile(r"[0-9]{1,19}")
#: On the wire, an entry of a tensor's `external_data` with this key, up to the length of its value.
_ONNX_LOCATION = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x00-\x7f])")
_LONGEST_ENTRY = 1 << 15


class Source(ABC):
    """Finds the versions of one stream."""

    @abstractmethod
    def versions(self) -> Mapping[int, Path]:
        """The local file or folder of each. After an error, the last answer stands."""


@frozen
class FileSystemSource(Source):
    """Each folder under `base_path` whose name is a number."""

    base_path: Path

    def versions(self) -> Mapping[int, Path]:
        try:
            with os.scandir(self.base_path) as entries:
                names = [x.name for x in entries if _VERSION.fullmatch(x.name) and x.is_dir()]
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            problem = f"Could not find base path {self.base_path}: {cause}"
            raise ServingError(Code.NOT_FOUND, problem) from None
        return {int(name): self.base_path / name for name in sorted(names) if int(name) < 1 << 63}


@frozen
class SingleSource(Source):
    """One file or folder, as version 1."""

    path: Path

    def versions(self) -> Mapping[int, Path]:
        if not self.path.exists():
            raise ServingError(Code.NOT_FOUND, f"cannot read {self.path}: there is no such file")
        return {1: self.path}


@frozen
class VersionChoice:
    """The `latest` few versions, or all if that is None, among the `specific` ones if given."""

    latest: int | None = 1
    specific: frozenset[int] | None = None


class Stillness:
    """Remembers from poll to poll how long each version of a stream has stayed as it is."""

    def __init__(self) -> None:
        #: How long new contents must stay the same before they are loaded.
        self.seconds = 0.0
        #: The wanted versions that the last poll held back.
        self.moving: set[int] = set()
        self._seen: dict[int, tuple[Hashable, float]] = {}

    def has_stood(self, version: int, revision: Hashable) -> bool:
        now, seen = time.monotonic(), self._seen.get(version)
        if seen is None or seen[0] != revision:
            self._seen[version] = seen = revision, now
        return now - seen[1] >= self.seconds

    def keep_only(self, versions: Collection[int]) -> None:
        self._seen = {version: x for version, x in self._seen.items() if version in versions}


def announce(
    manager: Manager[T],
    name: str,
    source: Source,
    choice: VersionChoice,
    make_loader: Callable[[Path], Loader[T]],
    *,
    stillness: Stillness | None = None,
) -> set[int]:
    """Poll once, tell the manager what is aspired, and return those versions.

    A version that failed to load stays aspired, but does not count among the latest. So the one
    before it serves meanwhile, even after a restart. Nor does one count that `stillness` holds
    back, unless its old contents serve.
    """
    failures, before = manager.failures(name), manager.aspired(name)
    serving = {each.version for each in manager.status(name) if each.state is State.AVAILABLE}
    stillness = stillness or Stillness()
    stillness.moving = moving = set()
    stillness.keep_only(versions := source.versions())
    loaders: dict[int, Loader[T]] = {}
    sound = 0
    for version, path in sorted(versions.items(), reverse=True):
        if sound == choice.latest:
            break
        if choice.specific is not None and version not in choice.specific:
            continue
        loader, old = make_loader(path), before.get(version)
        is_known = old is not None and old.revision == loader.revision
        if not stillness.has_stood(version, loader.revision) and not is_known:
            moving.add(version)
            if old is None or version not in serving:
                continue
            loader = old
        loaders[version] = loader
        sound += version in serving or (version, loader.revision) not in failures
    if moving and not sound:
        # What serves now has no successor yet, as in the first poll of a rollback.
        loaders = {version: x for version, x in before.items() if version in serving} | loaders
    if loaders or not moving or not serving:
        manager.aspire(name, loaders)
    return set(loaders)


def revision_of(path: Path) -> Hashable:
    """Changes when a file of the model at `path` is added, removed or written."""
    files = _files_under(path) if path.is_dir() else [path, *_external_data(path, _stamp(path))]
    return path, frozenset(map(_stamp, files))


@lru_cache(maxsize=64)
def _external_data(model: Path, stamp: Hashable) -> frozenset[Path]:
    """The weights beside an ONNX file. A search needs no whole file, and holds little of it."""
    names, text = set(), b""
    if model.suffix.lower() == ".onnx" and model.is_file():
        with contextlib.suppress(OSError), model.open("rb") as file:
            while block := file.read(1 << 20):
                text = text[-_LONGEST_ENTRY:] + block
                for found in _ONNX_LOCATION.finditer(text):
                    length = found[1][0] % 128 + 128 * sum(found[1][1:])
                    names.add(text[found.end() : found.end() + length])
    return frozenset(model.parent / os.fsdecode(name) for name in names if b"\0" not in name)


def _files_under(path: Path) -> Iterator[Path]:
    visited = set()
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders.sort()
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
        else:
            visited.add(real)
            yield from (Path(folder, name) for name in names)


def _stamp(path: Path) -> Hashable:
    try:
        status = path.stat()
    except OSError:
        return path
    # Copying tools set the time of modification back, and cannot do so with that of change.
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
