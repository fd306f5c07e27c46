"""Kernels to LLVM IR for any target, and that IR to machine code."""

from xlapy.codegen.arithmetic import NATIVE_ELEMENTS, Arithmetic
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
from xlapy.codegen.kernel_compiler import KernelCompiler
from xlapy.codegen.launch_compiler import LaunchCompiler
from xlapy.codegen.native import LoadedObject, compile_assembly, compile_object
from xlapy.codegen.render import render_routine
from xlapy.codegen.target import Habits, Target, host_target, with_own_units
from xlapy.codegen.text import Body, Pointer, Term, constant
from xlapy.codegen.whole_program import ENTRY, RenderedProgram, render_program
from xlapy.threads import usable_cores

__all__ = [
    "ENTRY",
    "NATIVE_ELEMENTS",
    "Arithmetic",
    "Body",
    "CrossCompiler",
    "CrossTarget",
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
    "Target",
    "Term",
    "compile_assembly",
    "compile_object",
    "constant",
    "describe_target",
    "host_grid_module",
    "host_target",
    "pipe_backend",
    "pipe_unavailable_reason",
    "prepare_products",
    "render_program",
    "render_routine",
    "run_team_model",
    "usable_cores",
    "with_own_units",
]
