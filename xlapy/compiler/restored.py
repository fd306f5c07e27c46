"""An executable that comes back from bytes, joined again with its constants."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.backend import ArchiveError, BackendError, DeviceBuffer, Executable, Stream
from xlapy.compiler.blame import blaming
from xlapy.compiler.target import Target
from xlapy.ir import Array

_DELEGATED = ("execute", "listings", "profile", "serialize_code")


class _WithConstants(Executable):
    def __init__(self, code: Executable, constants: Sequence[Array], scratch_size: int) -> None:
        self._code = code
        # Bound directly, so that a call pays nothing for this wrapper.
        vars(self).update({name: getattr(code, name) for name in _DELEGATED})
        vars(self).update(constants=constants, scratch_size=scratch_size)

    def execute_async(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> None:
        self._code.execute_async(stream, buffers)


def restore_executable(
    target: Target, code: bytes, constants: Sequence[Array], scratch_size: int
) -> Executable:
    """`code` is from `Executable.serialize_code`."""
    with blaming(target.name, "loading an executable", ArchiveError):
        loaded = target.compiler.load_executable(code)
        if not isinstance(loaded, Executable):
            raise BackendError(f"it gave {loaded!r}, not an Executable")
    return _WithConstants(loaded, constants, scratch_size)
