"""The shared LLVM compiler, aimed at this machine and given a thread pool."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from attrs import evolve

from xlapy.backend import AotCompilationOptions
from xlapy.codegen import CrossCompiler, JitCompiler, JitExecutable, Target, describe_target
from xlapy.ir import Function
from xlapy_cpu import pool

T = TypeVar("T", bound=Target)


def with_narrow_storage(target: T) -> T:
    return evolve(target, machine=evolve(target.machine, narrow_storage=True))


class CpuExecutable(JitExecutable):
    def launcher(self) -> tuple[int | None, int | None]:
        threads = self.target.machine.threads
        return pool.launcher(threads) if threads > 1 else (None, None)


class CpuCompiler(JitCompiler):
    executable_type = CpuExecutable
    bundles_hidden_values = True
    fuses_attention = True
    live_extents = True

    def compile_ahead_of_time(
        self, function: Function, options: AotCompilationOptions
    ) -> Mapping[str, bytes]:
        target = with_narrow_storage(describe_target(options))
        return CrossCompiler(target).compile_ahead_of_time(function, options)
