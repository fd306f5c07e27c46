"""The loop IR: what a schedule makes of a kernel, and all that a code generator must render."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TypeAlias

from attrs import field, frozen

from xlapy.ir import Array, ElementType, Op
from xlapy.kernels.matrix_unit import FragmentLayout, MatrixUnit


@frozen(eq=False)
class Register:
    """A scalar or a vector, set once. A `constant` has that value in each lane and no statement."""

    element: ElementType
    lanes: int = 1
    constant: Array | None = None


@frozen(eq=False)
class Variable:
    """A scalar or a vector that changes. It is first set outside any loop that updates it."""

    stored_as = "RoutineVariable"

    element: ElementType
    lanes: int = 1


@frozen(eq=False)
class Memory:
    """An operand, or local memory: private to a task, shared by its threads, unset at its start."""

    element: ElementType
    size: int
    #: What its address is known to be a multiple of, in bytes.
    alignment: int


@frozen(eq=False)
class Calculate:
    """An elementwise op of the graph IR, on operands with the result's number of lanes."""

    result: Register
    op: Op
    operands: tuple[Register, ...]


@frozen(eq=False)
class Shuffle:
    """Pick lanes from one source, or from two of equal width laid end to end."""

    result: Register
    sources: tuple[Register, ...]
    picks: tuple[int, ...]


@frozen(eq=False)
class LaneNumbers:
    """The vector 0, 1, 2 and so on."""

    result: Register


@frozen
class Address:
    """Elements from `offset + shift` on; with a vector `offset`, one element for each lane.

    Where `mask` is false nothing is touched, and a load gives zero. A scalar mask covers all lanes.
    """

    memory: Memory
    offset: Register
    shift: int
    mask: Register | None
    #: What the address is known to be a multiple of, in bytes.
    alignment: int


@frozen(eq=False)
class Load:
    result: Register
    address: Address


@frozen(eq=False)
class Store:
    address: Address
    value: Register


@frozen(eq=False)
class Prefetch:
    """A hint to bring a line into L2, which may point anywhere and may be ignored."""

    address: Address


@frozen(eq=False)
class Get:
    result: Register
    variable: Variable


@frozen(eq=False)
class Set:
    variable: Variable
    value: Register


@frozen(eq=False)
class For:
    """Run `body` for `start <= counter < stop`, in steps of 1."""

    counter: Register
    start: Register
    stop: Register
    body: tuple[Statement, ...]
    #: At most how often it goes round, which tells a register allocator what matters.
    trips: int


@frozen(eq=False)
class If:
    condition: Register
    body: tuple[Statement, ...]


@frozen(eq=False)
class Barrier:
    """Wait for every thread of the task, and see what they stored in local memory."""


@frozen(eq=False)
class Exchange:
    """The scalar `value` of the thread whose number is this one's xor `distance`, a power of two.

    Each run of `2 * distance` threads must reach it together. Only a `GridMachine` with at least
    that many `subgroup_threads` is given this.
    """

    result: Register
    value: Register
    distance: int


@frozen(eq=False)
class MultiplyAccumulate:
    """Run a matrix unit on fragments. All of the unit's threads must reach it together.

    Only a machine that lists the unit is given this.
    """

    result: Register
    unit: MatrixUnit
    lhs: Register
    rhs: Register
    total: Register


@frozen(eq=False)
class LoadFragment:
    """All of a unit's threads load a factor's matrix, whose first element is at `address`.

    The matrix lies in local memory, in lines that are `pitch` elements apart. Each line runs along
    the depth, or across it if `transposed`, and starts at a multiple of the address's alignment.
    Only a `GridMachine` that lists a unit is given this.
    """

    result: Register
    layout: FragmentLayout
    address: Address
    pitch: int
    transposed: bool


Statement: TypeAlias = (
    Calculate
    | Shuffle
    | LaneNumbers
    | Load
    | Store
    | Prefetch
    | Get
    | Set
    | For
    | If
    | Barrier
    | Exchange
    | MultiplyAccumulate
    | LoadFragment
)


@frozen(eq=False)
class Routine:
    """Run `body` once for each of `tasks` independent tasks, on `threads` threads in each."""

    operands: tuple[Memory, ...]
    local_memories: tuple[Memory, ...]
    body: tuple[Statement, ...] = field(repr=False)
    task: Register
    tasks: int
    thread: Register
    threads: int
    #: Whether it matters more that nothing spills than that many tasks run at once.
    keeps_tiles_in_registers: bool = False
    #: A number from 1 up, the same in every task, that the body's outermost statements calculate.
    #: Tasks from that one on do nothing, so they need not be launched.
    busy_tasks: Register | None = field(default=None, kw_only=True)

    def used_operands(self) -> list[int]:
        """The numbers of the operands that it touches."""
        return self._used_operands

    @cached_property
    def _used_operands(self) -> list[int]:
        accesses = (s for s in all_statements(self.body) if isinstance(s, Load | Store | Prefetch))
        touched = {access.address.memory for access in accesses}
        return [number for number, memory in enumerate(self.operands) if memory in touched]

    def local_offsets(self) -> tuple[dict[Memory, int], int]:
        """Each local memory's byte offset in one shared block, and the size of the block."""
        offsets, end = {}, 0
        for memory in self.local_memories:
            offsets[memory] = end + -end % memory.alignment
            end = offsets[memory] + memory.size * memory.element.itemsize
        return offsets, end


def all_statements(body: tuple[Statement, ...]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For | If):
            yield from all_statements(statement.body)
