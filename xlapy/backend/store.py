"""The cache's folder: private, bounded in size, and safe for many processes at once."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import BinaryIO

import platformdirs

from xlapy.archive.container import FORMAT_VERSION
from xlapy.backend.options import parse_size
from xlapy.errors import XlapyError
from xlapy.files import Content, write_atomically

DEFAULT_LIMIT = "2GiB"
#: However small they are, there are no more files than this, so that trimming stays quick.
MAX_FILES = 8192
_OFF = ("off", "0", "false", "no", "none")


class Store:
    """Files by name. Each is replaced whole, and those used longest ago are removed first."""

    #: For each folder, what this process has written there since it last trimmed it.
    _written: dict[Path, int] = {}  # noqa: RUF012

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit

    @staticmethod
    def open() -> Store | None:
        """As the environment says. None if that is off, or if the folder is not ours alone."""
        setting = os.environ.get("XLAPY_CACHE", "")
        if setting.lower() in _OFF:
            return None
        size = os.environ.get("XLAPY_CACHE_SIZE") or DEFAULT_LIMIT
        try:
            limit = parse_size(size)
        except ValueError as error:
            raise XlapyError(f"XLAPY_CACHE_SIZE={size} is not valid: {error}") from None
        try:
            root = Path(setting).expanduser() if setting else platformdirs.user_cache_path("xlapy")
            # A folder of its own, so that trimming never meets anyone else's files.
            folder = root / f"compiled-v{FORMAT_VERSION}"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.lstat()
        except (OSError, RuntimeError):
            return None
        # An entry is code, so whoever can write one can run anything as this user.
        if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o077):
            return None
        return Store(folder, limit)

    def read(self, name: str) -> BinaryIO:
        self.touch(name)
        return (self.folder / name).open("rb")

    def touch(self, name: str) -> bool:
        """Mark it as just used. False if it is not there."""
        try:
            os.utime(self.folder / name)
        except OSError:
            return False
        return True

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()

    def write(self, name: str, data: Content) -> None:
        # A file that a power cut damages is only a miss, so it need not wait for the disk.
        write_atomically(self.folder / name, data, durable=False)
        counted = max((self.folder / name).stat().st_size, self.limit // MAX_FILES)
        self._written[self.folder] = self._written.get(self.folder, self.limit) + counted

    def trim(self) -> None:
        """It leaves a sixteenth of the limit free, and looks again when that is used up."""
        spare = self.limit // 16
        if self._written.get(self.folder, 0) <= spare:
            return
        self._written[self.folder], files, total = 0, [], 0
        for entry in list(os.scandir(self.folder)):
            with contextlib.suppress(OSError):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        for count, (_, size, name) in enumerate(sorted(files, reverse=True)):
            total += size
            if total > self.limit - spare or count >= MAX_FILES:
                self.remove(name)
