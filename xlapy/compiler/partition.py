"""A part of the graph that one backend runs in one launch, and its stages of compilation."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping

from xlapy.backend import BackendError, Executable
from xlapy.backend.compiler import takes_whole_graphs
from xlapy.compiler.blame import blaming
from xlapy.compiler.graph_compiler import compile_graph
from xlapy.compiler.target import Target
from xlapy.instructions import Program, build_program
from xlapy.ir import Array, Builder, Function, Node, TensorType, Value, ops
from xlapy.lazy import lazy
from xlapy.passes import PassOptions, rewrite

#: Smaller constants are not worth sharing.
_SHARED_CONSTANT_BYTES = 4096
_known_constants: weakref.WeakValueDictionary[tuple[int, TensorType], Array]
_known_constants = weakref.WeakValueDictionary()
_known_constants_lock = threading.Lock()


def _share_constant(node: Node, build: Builder) -> Value | None:
    """Weights that each specialisation folds or packs afresh end up as one array."""
    op = node.op
    if not isinstance(op, ops.Constant) or op.value.nbytes < _SHARED_CONSTANT_BYTES:
        return None
    with _known_constants_lock:
        known = _known_constants.setdefault((hash(op), node.type), op.value)
    if known is op.value or ops.Constant(known) != op:
        return None
    return build.apply(ops.Constant(known))


class Partition:
    """`graph` holds only nodes that the backend supports. Later stages are made on first use."""

    def __init__(
        self,
        target: Target,
        graph: Function,
        options: PassOptions,
        aliases: Mapping[int, int] | None = None,
    ) -> None:
        self.target = target
        self.graph = graph
        #: As in `Program`. A graph compiler plans its own memory, so it is given none.
        self.aliases = {} if takes_whole_graphs(type(target.compiler)) else dict(aliases or {})
        self.input_types = tuple(parameter.type for parameter in graph.parameters)
        self.output_types = tuple(result.type for result in graph.results)
        self._options = options

    @property
    def backend(self) -> str:
        return self.target.name

    @lazy
    def function(self) -> Function:
        """The graph after the backend's own passes."""
        with blaming(self.backend, "running its passes"):
            function = self.target.compiler.run_passes(self.graph, self._options)
            if not isinstance(function, Function):
                raise BackendError(f"run_passes gave {function!r}, not a Function")
            if _signature(function) != _signature(self.graph):
                change = f"{_signature(self.graph)} into {_signature(function)}"
                raise BackendError(f"run_passes turned {change}")
        return rewrite(function, [_share_constant])

    @lazy
    def program(self) -> Program | None:
        """The instructions, or None if the backend compiles whole graphs itself."""
        if takes_whole_graphs(type(self.target.compiler)):
            return None
        return build_program(
            self.function, self._options, self.target.compiler.arena_alignment, aliases=self.aliases
        )

    @lazy
    def executable(self) -> Executable:
        function, program, compiler = self.function, self.program, self.target.compiler
        with blaming(self.backend, "compiling"):
            if program is None:
                made = compile_graph(self.target, function)
            else:
                made = compiler.run_backend(program)
            if not isinstance(made, Executable):
                raise BackendError(f"it gave {made!r}, not an Executable")
        return made

    @property
    def constant_types(self) -> tuple[TensorType, ...]:
        return tuple(map(TensorType.of, self.executable.constants))

    @property
    def largest_tensor_bytes(self) -> int:
        """A graph compiler declares no arena, so this stands for the memory that it will need."""
        if self.program is not None:
            return 0
        results = (result.any_type for node in self.function.walk() for result in node.results)
        return max((each.nbytes for each in results if isinstance(each, TensorType)), default=0)


def _signature(function: Function) -> str:
    return f"{list(function.parameter_types)} -> {list(function.result_types)}"
