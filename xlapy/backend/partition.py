"""The tail of the pipeline: a graph that one backend runs in one launch, down to its code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from attrs import evolve, field, frozen

from xlapy.backend.compiler import Compiler, compile_whole, takes_aliases, takes_whole_graphs
from xlapy.backend.errors import BackendError, blaming
from xlapy.backend.executable import Executable
from xlapy.instructions import Buffer, Program, Role, View, build_program
from xlapy.ir import I32, Array, Builder, Function, Node, TensorType, Value, ops
from xlapy.ir.mapping import evict
from xlapy.ir.weights import share
from xlapy.lazy import lazy
from xlapy.passes import PassOptions, rewrite

STOP_FLAG_TYPE = TensorType((), I32)


class Code(NamedTuple):
    """An executable that was loaded from `serialize_code` need not know the other two."""

    executable: Executable
    constants: Sequence[Array]
    scratch_size: int

    @staticmethod
    def of(made: object) -> Code:
        made = checked_executable(made)
        return Code(made, tuple(made.constants), made.scratch_size)


def checked_executable(made: object) -> Executable:
    if not isinstance(made, Executable):
        raise BackendError(f"it gave {made!r}, not an Executable")
    return made


@frozen(eq=False, slots=False)
class Partition:
    """`graph` holds only nodes that the backend supports. Later stages are made on first use."""

    compiler: Compiler
    graph: Function
    options: PassOptions
    #: For each result that may take over the memory of a parameter, that parameter's position.
    donations: Mapping[int, int] = field(factory=dict)
    backend: str = field()
    #: Stands guard over `Compiler.compile`.
    compile_graph: Callable[[Function, Mapping[int, int]], Code] | None = None
    #: Whether the runtime will launch it, and so can pass it a stop flag.
    may_stop: bool = False

    @backend.default
    def _compiler_name(self) -> str:
        return type(self.compiler).__name__

    @property
    def aliases(self) -> dict[int, int]:
        """As in `Program`. A graph compiler plans its own memory, and has none unless it asks."""
        return dict(self.donations) if takes_aliases(type(self.compiler)) else {}

    @lazy
    def function(self) -> Function:
        """The graph after the backend's own passes."""
        with blaming(self.backend, "running its passes"):
            function = self.compiler.run_passes(self.graph, self.options)
            if not isinstance(function, Function):
                raise BackendError(f"run_passes gave {function!r}, not a Function")
            if _signature(function) != _signature(self.graph):
                change = f"{_signature(self.graph)} into {_signature(function)}"
                raise BackendError(f"run_passes turned {change}")
        return rewrite(function, [_share_constant])

    @lazy
    def program(self) -> Program | None:
        """The instructions, or None if the backend compiles whole graphs itself."""
        if takes_whole_graphs(type(self.compiler)):
            return None
        alignment = self.compiler.arena_alignment
        program = build_program(self.function, self.options, alignment, aliases=self.aliases)
        has_loops = any(isinstance(node.op, ops.While) for node in self.function.walk())
        if not (self.may_stop and self.compiler.reads_stop_flag and has_loops):
            return program
        flag = Buffer("stop", STOP_FLAG_TYPE, Role.INPUT)
        return evolve(program, inputs=(*program.inputs, flag), stop_flag=View(flag, flag.type))

    @lazy
    def code(self) -> Code:
        function, program = self.function, self.program
        with blaming(self.backend, "compiling"):
            if program is not None:
                code = Code.of(self.compiler.run_backend(program))
            elif self.compile_graph:
                code = self.compile_graph(function, self.aliases)
            else:
                code = Code.of(compile_whole(self.compiler, function, self.aliases))
        for node in self.graph.walk():
            if isinstance(node.op, ops.Constant):
                evict(node.op.value)
        return code

    @property
    def executable(self) -> Executable:
        return self.code.executable

    @property
    def largest_tensor_bytes(self) -> int:
        """A graph compiler declares no arena, so this stands for the memory that it will need."""
        if self.program is not None:
            return 0
        results = (result.any_type for node in self.function.walk() for result in node.results)
        return max((each.nbytes for each in results if isinstance(each, TensorType)), default=0)


def _share_constant(node: Node, build: Builder) -> Value | None:
    """Weights that a backend's passes make afresh for each shape end up as one array."""
    if not isinstance(node.op, ops.Constant):
        return None
    given, shared = node.op.value, share(node.op.value)
    is_same = shared is given or shared.ctypes.data == given.ctypes.data
    return None if is_same else build.apply(ops.Constant(shared))


def _signature(function: Function) -> str:
    return f"{list(function.parameter_types)} -> {list(function.result_types)}"
