"""A vendor's own LLVM: a command that takes IR text and gives back an object."""

from __future__ import annotations

import re
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from xlapy.child.supervisor import describe_exit, run_tool
from xlapy.codegen.cross.isolated import COMPILE_SECONDS, CodegenError, Compiled
from xlapy.errors import XlapyError

_LANES_OR_SPLAT = re.compile(r"<(\d+) x |splat \(((?:[^()]|\([^()]*\))*)\)")


def for_older_llvm(ir: str) -> str:
    """Write out each `splat`, which came in LLVM 18. Its width is that of the last type named."""
    lanes = 0

    def replace(match: re.Match[str]) -> str:
        nonlocal lanes
        if match[1]:
            lanes = int(match[1])
            return match[0]
        return f"<{', '.join([match[2]] * lanes)}>"

    return _LANES_OR_SPLAT.sub(replace, ir)


def _is_clang(program: str) -> bool:
    return "clang" in Path(program).name


def _standard_arguments(program: str, settings: Mapping[str, str]) -> list[str]:
    """How llc and clang are told the target. Any other command takes just the two files."""
    if _is_clang(program):
        pic = "-fPIC" if settings["relocation"] == "pic" else "-fno-pic"
        words = ["--target={triple}", pic, "-O2", "-Xclang", "-disable-llvm-passes", "-c"]
        words += ["-mabi={abi}"] if settings["abi"] else []
    elif "llc" in Path(program).name:
        words = ["-mtriple={triple}", "-relocation-model={relocation}", "-O2", "-filetype=obj"]
        flags = {"cpu": "-mcpu", "features": "-mattr", "abi": "-target-abi"}
        words += [f"{flag}={{{name}}}" for name, flag in flags.items() if settings[name]]
    else:
        words = []
    return [*words, "{input}", "-o", "{output}"]


def _with_target(ir: str, settings: Mapping[str, str]) -> str:
    named = (name for name in ("cpu", "features") if settings[name])
    attributes = "".join(f' "target-{name}"="{settings[name]}"' for name in named)
    ir = ir.replace(" nounwind", f" nounwind{attributes}")
    return f'target triple = "{settings["triple"]}"\n{for_older_llvm(ir)}\n'


def compile_externally(ir: str, command: str, settings: Mapping[str, str]) -> Compiled:
    """`settings` has the triple, cpu, features, abi and relocation, for `{triple}` and so on."""
    words = split_command(command)
    if not shutil.which(words[0]):
        package = "clang" if _is_clang(words[0]) else "llvm"
        advice = f"Debian's own comes with: apt install {package}"
        raise CodegenError(f"the compiler {words[0]!r} was not found. {advice}")
    if "{output}" not in command:
        words += _standard_arguments(words[0], settings)
    with tempfile.TemporaryDirectory(prefix="xlapy-") as folder:
        source, made = Path(folder, "module.ll"), Path(folder, "module.o")
        source.write_text(_with_target(ir, settings))
        words = fill_in(words, {**settings, "input": str(source), "output": str(made)})
        status, said = run_tool(words, COMPILE_SECONDS)
        if "-opaque-pointers mode" in said:
            # LLVM 14 reads `ptr` only on request, and later versions refuse the flag.
            flag = ["-mllvm", "-opaque-pointers"] if _is_clang(words[0]) else ["-opaque-pointers"]
            status, said = run_tool([*words, *flag], COMPILE_SECONDS)
        if status:
            raise CodegenError(f"the compiler {words[0]!r} {describe_exit(status, said)}")
        if complaint := re.search(r".*is not a recognized (processor|feature).*", said):
            raise CodegenError(f"the compiler {words[0]!r} says: {complaint[0]}")
        if not made.is_file() or not made.stat().st_size:
            raise CodegenError(f"the compiler {words[0]!r} wrote no object to {{output}}")
        return Compiled(made.read_bytes(), said)


def split_command(command: str) -> list[str]:
    """The words of a command line. No shell ever sees it."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise XlapyError(f"cannot read the command {command!r}: {error}") from None
    if not words:
        raise XlapyError("the command is empty")
    return words


def fill_in(words: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Replace each `{name}` that has a value. A value never becomes more than one word."""
    return [re.sub(r"\{(\w+)\}", lambda m: values.get(m[1], m[0]), word) for word in words]
