"""Finds the linker and the emulator, or says how to install them, and links."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from xlapy.backend import BackendUnavailableError, PipeOptions
from xlapy.child.supervisor import describe_exit, run_tool
from xlapy.codegen.cross import elf
from xlapy.codegen.cross.external import split_command
from xlapy.codegen.cross.isolated import COMPILE_SECONDS, CodegenError
from xlapy.codegen.cross.ports import PORTS, RunnerPort, runner_ir
from xlapy.codegen.cross.target import SCALAR_BYTES, CrossTarget
from xlapy.codegen.whole_program import ENTRY

#: Newest first, since an old linker may not know the relocations that a new LLVM writes.
_LINKERS = (*(f"ld.lld-{version}" for version in range(30, 16, -1)), "ld.lld")
_QEMU_NAMES = {"thumb": "arm", "powerpc64le": "ppc64le"}
_SCRIPT = """SECTIONS {{
  . = {base:#x};
  .text : {{ *(.text .text.*) }}
  /DISCARD/ : {{ *(.note .note.* .eh_frame .ARM.exidx .ARM.exidx.*) }}
}}
"""


def _find(names: Sequence[str], package: str) -> str:
    for name in names:
        if shutil.which(name):
            return name
    raise BackendUnavailableError(f"{names[-1]} is not installed; run: sudo apt install {package}")


def _given(command: str) -> list[str]:
    words = split_command(command)
    if words[0] != "{runner}" and not shutil.which(words[0]):
        raise BackendUnavailableError(f"the program {words[0]!r} was not found")
    return words


def linker_command(options: PipeOptions) -> list[str]:
    return _given(options.linker) if options.linker else [_find(_LINKERS, "lld-19")]


def emulator_command(target: CrossTarget) -> list[str]:
    """The words that go before a Linux program's path to run it under qemu-user."""
    triple = target.parts
    name = f"qemu-{_QEMU_NAMES.get(triple.arch, triple.arch)}"
    command = [_find([f"{name}-static", name], "qemu-user")]
    if triple.is_riscv and target.machine.vector_bytes > SCALAR_BYTES:
        length = 8 * target.machine.vector_bytes
        return [*command, "-cpu", f"rv{triple.arch[-2:]},v=true,vlen={length},vext_spec=v1.0"]
    has_max = triple.is_arm or triple.arch in ("aarch64", "x86_64", "i386")
    return [*command, "-cpu", "max"] if has_max else command


def start_command(options: PipeOptions, target: CrossTarget) -> list[str]:
    words = _given(options.command) if options.command else emulator_command(target)
    return words if "{runner}" in options.command else [*words, "{runner}"]


def choose_port(options: PipeOptions, target: CrossTarget) -> RunnerPort | None:
    if options.cc:
        _given(options.cc)
        return None
    if target.parts.arch not in PORTS:
        advice = "give the option cc, a C compiler that links programs for it"
        raise BackendUnavailableError(f"xlapy has no system calls for {target.triple}: {advice}")
    return PORTS[target.parts.arch]


def _link(command: Sequence[str], code: bytes, script: str = "") -> bytes:
    with tempfile.TemporaryDirectory(prefix="xlapy-") as folder:
        source, made, layout = (Path(folder, name) for name in ("code.o", "program", "layout.ld"))
        source.write_bytes(code)
        layout.write_text(script)
        scripted = ["-T", str(layout)] if script else []
        # The object comes first, since GNU ld searches only the libraries that follow it.
        words = [command[0], str(source), *command[1:], *scripted, "-o", str(made)]
        status, said = run_tool(words, COMPILE_SECONDS)
        if status or not made.is_file() or not elf.is_elf(linked := made.read_bytes()):
            error = CodegenError(f"the linker {command[0]!r} {describe_exit(status, said)}")
            if "undefined" in said:
                error.add_note("Name the target's libgcc.a or compiler-rt in the option linker.")
            raise error
        return linked


@lru_cache(maxsize=16)
def build_runner(options: PipeOptions, target: CrossTarget, port: RunnerPort | None) -> bytes:
    """The runner, as a program for the target's Linux."""
    code = target.compile(runner_ir(target, port)).code
    return _link([*linker_command(options), "-static"] if port else _given(options.cc), code)


def link_at(linker: Sequence[str], code: bytes, base: int) -> elf.Image:
    """A program's object, ready to run at the address `base`."""
    linked = _link([*linker, "-static", "-n", "-e", ENTRY], code, _SCRIPT.format(base=base))
    return elf.load_image(linked, base)
