"""Where everything lies in a bundle's three regions of memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from attrs import evolve, frozen

from xlapy.instructions import Program
from xlapy.ir import Function, TensorType, ops
from xlapy.passes.hidden import Hidden


@frozen
class Port:
    """An input or an output, `offset` bytes into the mutable region."""

    name: str
    type: TensorType
    offset: int


@frozen
class Layout:
    alignment: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    mutable_size: int
    constant_offsets: tuple[int, ...]
    constant_size: int
    #: The scratch holds the arena, then the kernels' local memory, then the buffers' addresses.
    workspace_offset: int
    table_offset: int
    scratch_size: int
    #: What follows the inputs: the random state, which lies in the mutable region too.
    random_state: Port | None
    #: What follows the outputs, by its offset in the scratch. The first is the code to return.
    status_offsets: tuple[int, ...]
    checks: tuple[ops.CheckNote, ...]

    def naming_outputs(self, names: Sequence[str]) -> Layout:
        named = [evolve(port, name=name) for port, name in zip(self.outputs, names)]
        return evolve(self, outputs=(*named, *self.outputs[len(named) :]))


def _pack(sizes: Iterable[int], alignment: int) -> tuple[tuple[int, ...], int]:
    """Offsets, and a total that is never zero, since C has no empty array."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(end)
        end += size + -size % alignment
    return tuple(offsets), max(end, alignment)


def plan_layout(
    function: Function,
    program: Program,
    workspace_size: int,
    pointer_bytes: int,
    alignment: int,
    hidden: Hidden,
) -> Layout:
    shown = len(program.outputs) - hidden.result_count
    passed, status = (*program.inputs, *program.outputs[:shown]), program.outputs[shown:]
    # An output that replaces a donated input lies where that does.
    homes = [*range(len(passed))]
    for output, donor in program.aliases.items():
        homes[len(program.inputs) + output] = donor
    sizes = (buffer.type.nbytes * (homes[at] == at) for at, buffer in enumerate(passed))
    starts, mutable_size = _pack(sizes, alignment)
    offsets = [starts[home] for home in homes]
    names = [x.op.label if isinstance(x.op, ops.Placeholder) else "" for x in function.parameters]
    names += [""] * len(program.outputs)
    ports = tuple(map(Port, names, (buffer.type for buffer in passed), offsets))
    constants = _pack((buffer.type.nbytes for buffer in program.constants), alignment)
    table_size = pointer_bytes * (len(passed) + len(status) + len(program.constants) + 2)
    (_, workspace, table, *status_offsets), total = _pack(
        (program.arena.size, workspace_size, table_size, *[x.type.nbytes for x in status]),
        alignment,
    )
    inputs, outputs = ports[: len(program.inputs)], ports[len(program.inputs) :]
    inputs, state = (inputs[:-1], inputs[-1]) if hidden.takes_seed else (inputs, None)
    regions = mutable_size, *constants, workspace, table, total
    return Layout(alignment, inputs, outputs, *regions, state, tuple(status_offsets), hidden.checks)
