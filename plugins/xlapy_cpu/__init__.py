"""The `cpu` backend: vectorised, threaded native code for the machine that it runs on."""

from __future__ import annotations

from typing import Literal

from attrs import field, fields, frozen, validators

from xlapy.backend import (
    Backend,
    Compiler,
    HostMemoryExecutor,
    PipeOptions,
    StreamExecutor,
    hookimpl,
)


@frozen
class CpuOptions(PipeOptions):
    """With a `target`, code runs on that processor, on one thread, under an emulator."""

    #: 0 means one for each core that the process may run on.
    threads: int = field(default=0, validator=[validators.ge(0), validators.le(1024)])
    #: Use no wider vectors than this, to try what an older processor would run.
    vector_bits: Literal[128, 256, 512] = 512

    def __attrs_post_init__(self) -> None:
        for each in fields(PipeOptions):
            if not self.target and getattr(self, each.name) != each.default:
                raise ValueError(f"{each.name} needs a target")

    #: How many devices to show. They share the cores, so more than one is for trying collectives.
    devices: int = field(default=1, validator=[validators.ge(1), validators.le(64)])


def _make_compiler(options: CpuOptions) -> Compiler:
    # Imported here, so that listing the backends does not load LLVM.
    from xlapy.codegen import PipeCompiler, host_target, usable_cores
    from xlapy_cpu.compiler import CpuCompiler, with_narrow_storage

    if options.target:
        compiler = PipeCompiler(options)
        compiler.target = with_narrow_storage(compiler.target)
        return compiler
    target = host_target(options.threads or usable_cores(), options.vector_bits)
    return CpuCompiler(with_narrow_storage(target))


def _make_executor(options: CpuOptions) -> StreamExecutor:
    if not options.target:
        return HostMemoryExecutor()
    from xlapy.codegen import PipeExecutor

    return PipeExecutor(options)


def _unavailable_reason(options: CpuOptions) -> str | None:
    if not options.target:
        return None
    from xlapy.codegen import pipe_unavailable_reason

    return pipe_unavailable_reason(options)


@hookimpl
def xlapy_backend() -> Backend:
    return Backend(
        name="cpu",
        api_version=1,
        summary="This machine's processor, through LLVM",
        options=CpuOptions,
        count_devices=lambda options: options.devices,
        make_compiler=_make_compiler,
        make_executor=_make_executor,
        check_available=_unavailable_reason,
    )
