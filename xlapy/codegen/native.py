"""From LLVM IR to machine code, and from machine code to functions in this process."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from xlapy.codegen.llvm_internals import emit_object, llvm_lock
from xlapy.codegen.target import Target, host_target
from xlapy.errors import UnsupportedError

_library_numbers = itertools.count()


def _new_machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        backend = llvm.Target.from_triple(triple)
    except RuntimeError as error:
        raise UnsupportedError(f"LLVM has no code generator for {triple!r}") from error
    if "+avx" in features.split(","):
        # SSE4a has no AVX encoding, and one such instruction among AVX code can cost 100 ns.
        features += ",-sse4a"
    return backend.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


_target_machine = cache(_new_machine)


@cache
def _idle_machines(triple: str, cpu: str, features: str) -> list[Any]:
    return []


def _prepare(ir: str, target: Target, coroutines: bool) -> tuple[Any, Any]:
    machine = _target_machine(target.triple, target.cpu, target.features)
    # A context of its own, or every constant ever compiled would stay in memory.
    module = llvm.parse_assembly(ir, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    if coroutines:
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0))
        passes.getModulePassManager().run(module, passes)
    return machine, module


def compile_object(ir: str, target: Target, *, coroutines: bool = False) -> bytes:
    """An object file. No IR pass runs, except those that `coroutines` need."""
    machine, module = _prepare(ir, target, coroutines)
    return bytes(machine.emit_object(module))


def prepare_object(ir: str, target: Target) -> Callable[[], bytes]:
    """`compile_object` in two steps, of which the second may run on several threads at once."""
    _, module = _prepare(ir, target, coroutines=False)
    key = target.triple, target.cpu, target.features

    def finish() -> bytes:
        try:
            machine = _idle_machines(*key).pop()
        except IndexError:
            machine = _new_machine(*key)
        code = emit_object(machine, module)
        _idle_machines(*key).append(machine)
        return code

    return finish


def compile_assembly(ir: str, target: Target) -> str:
    machine, module = _prepare(ir, target, coroutines=False)
    return str(machine.emit_assembly(module))


@cache
def _jit() -> Any:
    host = host_target()
    machine = _target_machine(host.triple, host.cpu, host.features)
    # JITLink keeps an object's sections together, as the small code model needs.
    return llvm.create_lljit_compiler(machine, use_jit_link=True)


class LoadedObject:
    """Object files linked into this process. They stay until this object is collected."""

    def __init__(self, code: bytes | Sequence[bytes], exports: Sequence[str]) -> None:
        library = llvm.JITLibraryBuilder().add_current_process()
        for each in [code] if isinstance(code, bytes) else code:
            library.add_object_img(each)
        for name in exports:
            library.export_symbol(name)
        with llvm_lock:
            self._tracker = library.link(_jit(), f"xlapy{next(_library_numbers)}")

    def address(self, name: str) -> int:
        return int(self._tracker[name])
