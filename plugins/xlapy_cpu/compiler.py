"""The shared LLVM compiler, aimed at this machine and given a thread pool."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from attrs import evolve

from xlapy.backend import AotCompilationOptions, AotProgram
from xlapy.codegen import (
    CrossCompiler,
    JitCompiler,
    JitExecutable,
    Target,
    describe_target,
    with_own_units,
)
from xlapy.ir import Function
from xlapy.passes import PassOptions
from xlapy_cpu import pool

T = TypeVar("T", bound=Target)


def with_all_features(target: T) -> T:
    """Opts in to narrow storage and to the processor's matrix instructions."""
    return with_own_units(evolve(target, machine=evolve(target.machine, narrow_storage=True)))


class CpuExecutable(JitExecutable):
    def launcher(self) -> tuple[int | None, int | None]:
        threads = self.target.machine.threads
        return pool.launcher(threads) if threads > 1 else (None, None)


class _BundleCompiler(CrossCompiler):
    def run_passes(self, function: Function, options: PassOptions) -> Function:
        """Those of `cpu` itself. A microcontroller has no memory for the pieces of a long sum."""
        if self.target.workspace_limit:
            return super().run_passes(function, options)
        return JitCompiler(self.target).run_passes(function, options)


class CpuCompiler(JitCompiler):
    executable_type = CpuExecutable
    fuses_attention = True
    live_extents = True

    def compile_bundle(
        self, programs: Sequence[AotProgram], options: AotCompilationOptions
    ) -> Mapping[str, bytes]:
        target = with_all_features(describe_target(options))
        return _BundleCompiler(target).compile_bundle(programs, options)
