"""Kernels to source in the C family, or to LLVM IR for any target and that to machine code."""

from importlib import import_module
from typing import TYPE_CHECKING

from xlapy.codegen.arithmetic import NATIVE_ELEMENTS, Arithmetic
from xlapy.codegen.bundles.device.bundle import DriverTable
from xlapy.codegen.c.compiler import SourceCompiler
from xlapy.codegen.c.dialect import Dialect, Vectors
from xlapy.codegen.c.render import render_c
from xlapy.codegen.kernel_compiler import KernelCompiler
from xlapy.codegen.launch_compiler import LaunchCompiler
from xlapy.codegen.text import Body, Pointer, Term, constant
from xlapy.threads import usable_cores

# These load LLVM, which a backend that renders C never needs, so they wait until they are used.
if TYPE_CHECKING:
    from xlapy.codegen.compiler import JitCompiler, JitExecutable, prepare_products
    from xlapy.codegen.cross.backend import (
        PipeCompiler,
        PipeExecutable,
        pipe_backend,
        pipe_unavailable_reason,
    )
    from xlapy.codegen.cross.compiler import CrossCompiler
    from xlapy.codegen.cross.executor import ObjectCode, PipeExecutor
    from xlapy.codegen.cross.portable import PortableArithmetic
    from xlapy.codegen.cross.ports import RunnerPort
    from xlapy.codegen.cross.target import CrossTarget, describe_target
    from xlapy.codegen.grid_on_host import host_grid_module, run_team_model
    from xlapy.codegen.native import LoadedObject, compile_assembly, compile_object
    from xlapy.codegen.render import render_routine
    from xlapy.codegen.target import Habits, Target, host_target, with_own_units
    from xlapy.codegen.whole_program import ENTRY, RenderedProgram, render_program
else:

    def __getattr__(name: str) -> object:
        for path in _LLVM_MODULES if name in __all__ else ():
            if name in vars(module := import_module(f"{__name__}.{path}")):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_LLVM_MODULES = (
    "compiler",
    "grid_on_host",
    "native",
    "render",
    "target",
    "whole_program",
    "cross.backend",
    "cross.compiler",
    "cross.executor",
    "cross.portable",
    "cross.ports",
    "cross.target",
)

__all__ = [
    "ENTRY",
    "NATIVE_ELEMENTS",
    "Arithmetic",
    "Body",
    "CrossCompiler",
    "CrossTarget",
    "Dialect",
    "DriverTable",
    "Habits",
    "JitCompiler",
    "JitExecutable",
    "KernelCompiler",
    "LaunchCompiler",
    "LoadedObject",
    "ObjectCode",
    "PipeCompiler",
    "PipeExecutable",
    "PipeExecutor",
    "Pointer",
    "PortableArithmetic",
    "RenderedProgram",
    "RunnerPort",
    "SourceCompiler",
    "Target",
    "Term",
    "Vectors",
    "compile_assembly",
    "compile_object",
    "constant",
    "describe_target",
    "host_grid_module",
    "host_target",
    "pipe_backend",
    "pipe_unavailable_reason",
    "prepare_products",
    "render_c",
    "render_program",
    "render_routine",
    "run_team_model",
    "usable_cores",
    "with_own_units",
]
