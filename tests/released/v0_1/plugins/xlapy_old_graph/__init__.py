"""The old_graph backend. Its compiler receives whole partitions of the graph."""

from collections.abc import Sequence

from attrs import evolve, field, frozen

from xlapy.backend import (
    Backend,
    Capabilities,
    Compiler,
    DeviceBuffer,
    Executable,
    Stream,
    as_host,
    hookimpl,
    pack,
    unpack,
)
from xlapy.ir import Array, Function, Node, ops
from xlapy.passes import is_primitive, lift_constants

from .toolchain import Layer, Network, compile_network, run_network


@frozen(eq=False)
class OldGraphExecutable(Executable):
    network: Network
    input_count: int
    #: xlapy uploads these once for all shapes of a model, and saves them once.
    constants: Sequence[Array] = field()
    scratch_size = 0

    def execute_async(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> None:
        *memory, _scratch = map(as_host, buffers)
        first, last = self.input_count, self.input_count + len(self.network.outputs)
        read, written = memory[:first] + memory[last:], memory[first:last]
        stream.enqueue(lambda: run_network(self.network, read, written))

    def serialize(self) -> bytes:
        return pack((self.network, self.input_count, self.constants))

    def serialize_code(self) -> bytes:
        return evolve(self, constants=()).serialize()


class OldGraphCompiler(Compiler):
    # Each compile runs in a child process. A crash or a hang is reported with a reproducer.
    compile_timeout = 600

    def supports(self, node: Node) -> bool:
        # A composite that you accept arrives whole. `patterns` can claim several nodes as one.
        return is_primitive(node) or isinstance(node.op, ops.Softmax)

    def compile(self, function: Function) -> Executable:
        # Skip the lifting if your compiler must see the weights: they are `Constant` nodes.
        lifted, weights = lift_constants(function)
        return OldGraphExecutable(compile_network(lifted), len(function.parameters), weights)

    def load_executable(self, data: bytes) -> Executable:
        return OldGraphExecutable(*unpack(data, (Network, Layer)))

    def describe_chip(self) -> str:
        # Saved and cached code is used only where this is the same.
        return "old_graph revision 1"


@hookimpl
def xlapy_backend() -> Backend:
    # For a device with memory of its own, add make_executor= with your StreamExecutor.
    return Backend(
        name="old_graph",
        api_version=1,
        version="0.1.0",
        summary="A graph compiler, with NumPy for a device",
        # Declare your element types, rank, sizes and layout here, and xlapy fits graphs to them.
        capabilities=Capabilities(),
        make_compiler=OldGraphCompiler,
    )
