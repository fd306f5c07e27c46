"""The old_python backend. It runs xlapy's primitives, and xlapy lowers every other op to those."""

from collections.abc import Sequence

from attrs import frozen

from xlapy.backend import Backend, Compiler, DeviceBuffer, Executable, Stream, hookimpl, interpret
from xlapy.instructions import Program
from xlapy.ir import Node, ops
from xlapy.passes import is_primitive

from .kernels import run_kernel


@frozen
class OldPythonExecutable(Executable):
    program: Program

    def execute_async(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> None:
        # `interpret` does the copies, loops and branches, and hands each op to `run_kernel`.
        stream.enqueue(lambda: interpret(self.program, buffers, run_kernel))


class OldPythonCompiler(Compiler):
    def supports(self, node: Node) -> bool:
        # Any further op that you accept here reaches `run_kernel` whole.
        return is_primitive(node) or isinstance(node.op, ops.While | ops.Case)

    def run_backend(self, program: Program) -> Executable:
        return OldPythonExecutable(program)


@hookimpl
def xlapy_backend() -> Backend:
    # For a device with memory of its own, add make_executor= with your StreamExecutor.
    return Backend(
        name="old_python",
        api_version=1,
        summary="The primitives as NumPy kernels",
        make_compiler=OldPythonCompiler,
    )
