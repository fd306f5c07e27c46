"""One life of the runner: our side of the protocol that runner.ll describes."""

from __future__ import annotations

import enum
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path

from xlapy.child.supervisor import Child, ChildError
from xlapy.codegen.cross.external import fill_in
from xlapy.codegen.cross.target import CrossTarget

_GREETING = b"xlapy:1\n"
_REQUEST = struct.Struct("<4Q")
_REPLY = struct.Struct("<Q8I")
_READ_AND_EXECUTE = 5
#: Linux gives an error as one of the last numbers that a word can hold.
_ERRORS = 4096


class _Action(enum.IntEnum):
    MAP = 0
    UNMAP = 1
    PROTECT = 2
    WRITE = 3
    READ = 4
    CALL = 5


class Runner:
    """Not thread-safe. After a `ChildError` it is gone, with all its memory."""

    def __init__(
        self, command: Sequence[str], program: bytes, target: CrossTarget, timeout: float
    ) -> None:
        self._word_bytes = target.pointer_bytes
        self._private_and_anonymous = 0x802 if target.parts.arch.startswith("mips") else 0x22
        with tempfile.TemporaryDirectory(prefix="xlapy-") as folder:
            path = Path(folder, "runner")
            path.write_bytes(program)
            path.chmod(0o700)
            name = f"the runner under {Path(command[0]).name}"
            self.child = Child(fill_in(command, {"runner": str(path)}), name, timeout)
            try:
                if (said := self.child.receive(len(_GREETING))) != _GREETING:
                    raise ChildError(f"{name} began with {said!r}: its output must be only its own")
            except BaseException:
                self.child.close()
                raise

    def _ask(
        self,
        action: _Action,
        *arguments: int,
        given: bytes | memoryview = b"",
        wanted: memoryview | None = None,
    ) -> tuple[int, ...]:
        try:
            self.child.send(_REQUEST.pack(action, *(*arguments, 0, 0, 0)[:3]))
            self.child.send(given)
            if wanted is not None:
                self.child.receive_into(wanted)
            return _REPLY.unpack(self.child.receive(_REPLY.size))
        except BaseException:
            # After Ctrl-C too, since the two sides would be out of step.
            self.child.close()
            raise

    def map(self, size: int) -> int | None:
        """The address of fresh pages, or None if there is no room."""
        limit = 1 << 8 * self._word_bytes
        if size >= limit // 2:
            return None
        address = self._ask(_Action.MAP, 0, size, self._private_and_anonymous)[0]
        return address if address < limit - _ERRORS else None

    def unmap(self, address: int, size: int) -> None:
        self._ask(_Action.UNMAP, address, size)

    def write(self, address: int, data: bytes | memoryview) -> None:
        self._ask(_Action.WRITE, address, len(data), given=data)

    def read(self, address: int, data: memoryview) -> None:
        self._ask(_Action.READ, address, len(data), wanted=data)

    def make_executable(self, address: int, size: int) -> bool:
        """Linux brings the instruction cache up to date as it does so."""
        return not self._ask(_Action.PROTECT, address, size, _READ_AND_EXECUTE)[0]

    def call(self, entry: int, table: int, addresses: Sequence[int]) -> list[int]:
        """Run a program on buffers, whose addresses go at `table`. Gives each count's rise."""
        self.write(table, b"".join(x.to_bytes(self._word_bytes, "little") for x in addresses))
        counts = self._ask(_Action.CALL, entry, table)[1:]
        return [(after - before) % 2**32 for before, after in zip(counts[:4], counts[4:])]
