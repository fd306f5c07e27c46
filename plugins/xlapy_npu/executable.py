"""A compiled program, and its serialised form."""

from __future__ import annotations

import bisect
import json
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
from attrs import asdict, frozen

from xlapy import Executable
from xlapy.backend import BackendError, DeviceBuffer, DeviceError, ProfileEvent, Stream
from xlapy.ir import Array
from xlapy_npu.executor import NpuExecutor
from xlapy_npu.machine import Config, FaultError
from xlapy_npu.machine.assembly import disassemble
from xlapy_npu.machine.encoding import decode
from xlapy_npu.machine.faults import BadCodeError
from xlapy_npu.machine.simulator import Run

_MAGIC, _VERSION = b"XLAPYNPU", 1
#: The magic, the version, then the size and the CRC-32 of the rest, and the manifest's size.
_HEADER = struct.Struct("<8sIQII")


@frozen
class Manifest:
    """What a program needs, and the names that faults and traces use."""

    #: The least size in bytes of each buffer that it is given, the scratch buffer last.
    windows: Sequence[int]
    scratchpad: int
    accumulators: int
    #: The first instruction of each kernel, ascending, and the kernel's name.
    kernel_starts: Sequence[int]
    kernel_names: Sequence[str]

    def kernel_at(self, position: int) -> str:
        return ["start", *self.kernel_names][bisect.bisect(self.kernel_starts, position)]


class NpuExecutable(Executable):
    """Its constants are bytes that already have the device's layout."""

    def __init__(
        self,
        binary: bytes,
        manifest: Manifest,
        constants: Sequence[Array],
        more_listings: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        self.binary, self.manifest, self._more_listings = binary, manifest, more_listings
        self.constants = constants  # type: ignore[misc]
        self.scratch_size = manifest.windows[-1]  # type: ignore[misc]

    def execute_async(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> None:
        held = list(buffers)
        stream.enqueue(lambda: self._launch(stream, held))

    def profile(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> Sequence[ProfileEvent]:
        runs: list[Run] = []
        stream.run(lambda: stream.enqueue(lambda: runs.append(self._launch(stream, buffers, True))))
        cycle = 1e-6 / _device_of(stream).config.megahertz
        return [
            ProfileEvent(
                f"{self.manifest.kernel_at(each.position)}: {each.opcode}",
                each.start * cycle,
                each.cycles * cycle,
                f"{each.engine} (simulated)",
                {"instruction": each.position, "cycles": each.cycles},
            )
            for each in runs[0].activities
        ]

    def _launch(self, stream: Stream, buffers: Sequence[DeviceBuffer], trace: bool = False) -> Run:
        if len(buffers) != len(self.manifest.windows):
            wanted = len(self.manifest.windows)
            raise DeviceError(f"the program takes {wanted} buffers, not {len(buffers)}")
        try:
            return _device_of(stream).launch(self.binary, buffers, trace)
        except FaultError as fault:
            kernel = self.manifest.kernel_at(fault.position or 0)
            raise DeviceError(f"device fault in {kernel}: {fault}") from None

    def listings(self) -> Mapping[str, str]:
        notes = dict(zip(self.manifest.kernel_starts, self.manifest.kernel_names))
        return {"assembly": disassemble(self.binary, notes), **self._more_listings()}

    def serialize_code(self) -> bytes:
        return NpuExecutable(self.binary, self.manifest, ()).serialize()

    def serialize(self) -> bytes:
        """A header, the manifest as JSON, the code, and the constants."""
        sections = [self.binary, *[each.tobytes() for each in self.constants]]
        manifest = json.dumps([asdict(self.manifest), list(map(len, sections))]).encode()
        body = b"".join([manifest, *sections])
        return _HEADER.pack(_MAGIC, _VERSION, len(body), zlib.crc32(body), len(manifest)) + body


def _device_of(stream: Stream) -> NpuExecutor:
    if not isinstance(stream.executor, NpuExecutor):
        raise DeviceError("an npu executable runs only on a stream of an npu")
    return stream.executor


def deserialize(data: bytes, config: Config) -> NpuExecutable:
    if data[: len(_MAGIC)] != _MAGIC:
        raise BackendError("this is not an npu executable")
    if len(data) < _HEADER.size:
        raise BackendError("the npu executable is truncated inside its header")
    _, version, size, checksum, manifest_size = _HEADER.unpack_from(data)
    body = bytes(data[_HEADER.size :])
    if version != _VERSION:
        raise BackendError(
            f"the npu executable has version {version}; this plugin reads {_VERSION}"
        )
    if len(body) < size:
        raise BackendError(f"the npu executable is truncated: {len(body):,} of {size:,} bytes")
    if len(body) > size or zlib.crc32(body) != checksum:
        raise BackendError("the npu executable is damaged: its checksum does not match")
    try:
        fields, sizes = json.loads(body[:manifest_size])
        manifest = Manifest(**fields)
        ends = list(accumulate(sizes, initial=manifest_size))
        code, *constants = (np.frombuffer(body, np.uint8, b - a, a) for a, b in pairwise(ends))
        decode(code.tobytes())
        _check_fits(manifest, config)
        return NpuExecutable(code.tobytes(), manifest, constants)
    except (BadCodeError, LookupError, TypeError, ValueError) as error:
        raise BackendError(f"the npu executable is malformed: {error}") from None


def _check_fits(manifest: Manifest, config: Config) -> None:
    for name in ("scratchpad", "accumulators"):
        if (needed := getattr(manifest, name)) > (present := getattr(config, name)):
            raise BackendError(
                f"the npu executable needs {needed:,} bytes of {name}; this device has {present:,}"
            )
