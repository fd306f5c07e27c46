"""An accelerator's bundle: its launch lists as C, and the backend's table of driver functions."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import cast

from attrs import field, frozen

from xlapy.backend import (
    AotCompilationOptions,
    AotProgram,
    BackendError,
    Compiler,
    LaunchExecutable,
)
from xlapy.backend.partition import Partition
from xlapy.codegen.bundles.assemble import assemble
from xlapy.codegen.bundles.c_text import check_bundle_name, defines
from xlapy.codegen.bundles.device.engine import DRIVER_VERSION, block_sizes, engine
from xlapy.codegen.bundles.example import EXAMPLE
from xlapy.codegen.bundles.kind import Kind
from xlapy.codegen.bundles.layout import plan_layout
from xlapy.errors import XlapyError

_HEADER = "xlapy_driver.h"
_MEMBERS = """\
  struct {name}_engine *engine;
  char message[XLAPY_DRIVER_MESSAGE_SIZE + 1024];
"""


@frozen
class DriverTable:
    """A C file that defines `const xlapy_driver symbol`. Each bundle gets a copy."""

    source: Path = field(converter=Path)
    symbol: str
    #: The names for the linker's -l.
    libraries: Sequence[str] = field(default=(), kw_only=True)
    #: What its `open` is given, unless the bundle's caller names a device.
    device: str = field(default="", kw_only=True)


def make_bundle(
    compiler: Compiler,
    table: DriverTable | None,
    programs: Sequence[AotProgram],
    options: AotCompilationOptions,
) -> dict[str, bytes]:
    """The compiler's executables must be launch lists."""
    name, chip = options.entry_point, compiler.describe_chip()
    check_bundle_name(name)
    own = {_HEADER: files(__package__).joinpath(_HEADER).read_bytes()}
    declarations = f'\n#include "{_HEADER}"\n'
    if table:
        own[table.source.name] = _read(table.source)
        declarations += f"\nextern const xlapy_driver {table.symbol};\n"
    else:
        warnings.warn(
            "the backend has no table of driver functions, so the bundle's caller must give one: "
            f"fill in {_HEADER}'s, and name its file in the compiler's driver_table",
            stacklevel=2,
        )
    # Some file systems ignore case.
    if taken := {f"{name}.c".lower(), f"{name}.h".lower()} & set(map(str.lower, own)):
        raise XlapyError(f"the bundle's name {name!r} is taken by its file {taken.pop()}")

    codes = [Partition(compiler, x.function, options.passes, x.aliases).code for x in programs]
    lists = [cast("LaunchExecutable", each.executable).launches for each in codes]
    layout = plan_layout(programs, [x.constants for x in codes], options, compiler.arena_alignment)
    device_bytes = sum(block_sizes(layout, lists))
    declarations += "\n/* The bytes that an instance allocates on the device. */\n"
    declarations += defines(name, {"DEVICE_MEM_SIZE": device_bytes})
    if options.listings:
        for number, code in enumerate(codes):
            for title, text in code.executable.listings().items():
                own[f"{name}.{number}.{title}.txt"] = text.encode()
    symbol, device = (table.symbol, table.device) if table else (None, "")
    kind = Kind(
        target={"chip": chip},
        made_for=chip or "an accelerator",
        engine=engine(layout, lists, symbol, device),
        files=own,
        sources=[table.source.name] if table else [],
        libraries=table.libraries if table else (),
        declarations=declarations,
        members=_MEMBERS.format(name=name),
        device_type="xlapy_device",
        manifest={
            "device_bytes": device_bytes,
            "driver": {"version": DRIVER_VERSION, "table": symbol, "device": device},
        },
    )
    return assemble(layout, kind, options)


def _read(source: Path) -> bytes:
    if source.name in (_HEADER, EXAMPLE):
        raise BackendError(f"the driver table cannot be in {source.name}: a bundle has its own")
    try:
        return source.read_bytes()
    except OSError as error:
        raise BackendError(f"cannot read the driver table {source}: {error.strerror}") from None
