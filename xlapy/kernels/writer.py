"""Writes a routine, sharing repeated calculations and hoisting them out of loops as it goes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from attrs import define, evolve, field, frozen

from xlapy.ir import I32, I64, U32, U64, ElementType, Function, Op, element_type, ops
from xlapy.kernels import routine as loops
from xlapy.kernels.index import Atom, Guard, Index, Modulo, Quotient
from xlapy.kernels.matrix_unit import FragmentLayout, MatrixUnit
from xlapy.kernels.routine import Address, Memory, Register, Routine, Statement, Variable
from xlapy.kernels.scalar import result_element, trace_scalar_function

LOCAL_ALIGNMENT = 64
#: A strided store of so few lanes is cheaper as scalar stores off one address than as a scatter.
_MAX_SPLIT_LANES = 4
_UNSIGNED = {I32: U32, I64: U64}


@frozen(cache_hash=True)
class Known(Atom):
    """An index held in a register, with the range that its producer vouches for."""

    register: Register
    low: int
    high: int

    @property
    def span(self) -> tuple[int, int]:
        return self.low, self.high


@frozen
class Lane(Atom):
    """The number of the lane in a vector of `count`."""

    count: int

    @property
    def span(self) -> tuple[int, int]:
        return 0, self.count - 1


def lanes_of(index: Index) -> int:
    """How many lanes an index has: 1 if it is the same in all."""
    for leaf in index.leaves():
        if isinstance(leaf, Lane):
            return leaf.count
        if isinstance(leaf, Known) and leaf.register.lanes > 1:
            return leaf.register.lanes
    return 1


@define(eq=False)
class Block:
    depth: int
    statements: list[Statement] = field(factory=list)
    calculated: dict[Hashable, Register] = field(factory=dict)


class Writer:
    """`narrow_indices` makes scalar indices 32 bits wide where they fit, as vector ones are."""

    def __init__(
        self, operands: Sequence[Memory], tasks: int, threads: int = 1, narrow_indices: bool = False
    ) -> None:
        self.operands = tuple(operands)
        self._narrow_indices = narrow_indices
        self._root = self.block = Block(0)
        self._homes: dict[Register, Block] = {}
        self._indices: dict[tuple[Index, ElementType], Register] = {}
        self._unclamped: dict[Index, Index] = {}
        self._local_memories: list[Memory] = []
        self._task = Known(Register(self._counter_element(tasks)), 0, tasks - 1)
        self._thread = Known(Register(self._counter_element(threads)), 0, threads - 1)
        self.task, self.thread = self._task.index, self._thread.index
        self.busy_tasks: Register | None = None

    def finish(self) -> Routine:
        task, thread, body = self._task, self._thread, tuple(self._root.statements)
        launch = (task.register, task.high + 1, thread.register, thread.high + 1)
        memories = tuple(self._local_memories)
        return Routine(self.operands, memories, body, *launch, busy_tasks=self.busy_tasks)

    def local(self, element: ElementType, size: int, alignment: int = LOCAL_ALIGNMENT) -> Memory:
        self._local_memories.append(Memory(element, size, alignment))
        return self._local_memories[-1]

    # Values

    def constant(self, value: Any, element: ElementType | None = None, lanes: int = 1) -> Register:
        array = np.asarray(value, element.dtype if element else None)
        key = (array.dtype, array.tobytes(), lanes)
        if key not in self._root.calculated:
            self._root.calculated[key] = Register(element_type(array.dtype), lanes, array)
        return self._root.calculated[key]

    def apply(self, op: Op, *operands: Register) -> Register:
        if isinstance(op, ops.Convert) and op.element == operands[0].element:
            return operands[0]
        lanes = max(operand.lanes for operand in operands)
        spread = tuple([self.spread(operand, lanes) for operand in operands])
        result = Register(result_element(op, [operand.element for operand in operands]), lanes)
        return self._place((op, spread), spread, loops.Calculate(result, op, spread))

    def inline(self, function: Function, arguments: Sequence[Register]) -> tuple[Register, ...]:
        return trace_scalar_function(function, arguments, self.constant, self.apply)

    def convert(self, value: Register, element: ElementType) -> Register:
        return value if value.element == element else self.apply(ops.Convert(element), value)

    def shuffle(self, sources: Sequence[Register], picks: Sequence[int]) -> Register:
        result = Register(sources[0].element, len(picks))
        statement = loops.Shuffle(result, tuple(sources), tuple(picks))
        return self._place((statement.sources, statement.picks), sources, statement)

    def spread(self, value: Register, lanes: int) -> Register:
        """A scalar in every lane. A vector must have that many lanes already."""
        if value.lanes == lanes:
            return value
        assert value.lanes == 1
        if value.constant is not None:
            return self.constant(value.constant, value.element, lanes)
        return self.shuffle((value,), (0,) * lanes)

    def multiply_accumulate(
        self, unit: MatrixUnit, lhs: Register, rhs: Register, total: Register
    ) -> Register:
        """`total` plus the product of two fragments. A scalar stands for the same in every lane."""
        layouts = unit.lhs_layout, unit.rhs_layout, unit.total_layout
        fragments = [self.spread(x, at.lane_count) for x, at in zip((lhs, rhs, total), layouts)]
        assert [each.element for each in fragments] == [unit.lhs, unit.rhs, unit.total]
        result = Register(unit.total, unit.total_layout.lane_count)
        return self._produce(loops.MultiplyAccumulate(result, unit, *fragments))

    def _place(
        self,
        key: Hashable,
        operands: Sequence[Register],
        statement: loops.Calculate | loops.Shuffle | loops.LaneNumbers,
    ) -> Register:
        """Put a statement that cannot fail in the outermost block that has its operands."""
        home = self._root
        for operand in operands:
            block = self._homes.get(operand, home)
            home = block if block.depth > home.depth else home
        if key not in home.calculated:
            home.statements.append(statement)
            home.calculated[key] = statement.result
            self._homes[statement.result] = home
        return home.calculated[key]

    def _produce(
        self,
        statement: loops.Load
        | loops.Get
        | loops.Exchange
        | loops.MultiplyAccumulate
        | loops.LoadFragment,
    ) -> Register:
        self.block.statements.append(statement)
        self._homes[statement.result] = self.block
        return statement.result

    # Indices

    def _counter_element(self, magnitude: int, lanes: int = 1) -> ElementType:
        return I32 if magnitude < 2**31 and (self._narrow_indices or lanes > 1) else I64

    def index(self, index: Index | int, element: ElementType | None = None) -> Register:
        """The value of an index, in i32 or i64."""
        index = Index.of(index)
        if element is None:
            element = self._counter_element(_magnitude(index), lanes_of(index))
        if (index, element) not in self._indices:
            self._indices[index, element] = self._sum(index, element)
        return self._indices[index, element]

    def _sum(self, index: Index, element: ElementType) -> Register:
        terms = []
        for atom, weight in index.terms.items():
            term = self.convert(self._atom(atom), element)
            if weight != 1:
                term = self.apply(ops.Multiply(), term, self.constant(weight, element))
            terms.append(term)
        # Adding the outer loops' terms first lets their sum leave the inner loops.
        terms.sort(key=lambda term: (self._homes.get(term, self._root).depth, term.lanes))
        if index.constant or not terms:
            terms.insert(0, self.constant(index.constant, element))
        total = terms[0]
        for term in terms[1:]:
            total = self.apply(ops.Add(), total, term)
        return total

    def _atom(self, atom: Atom) -> Register:
        if isinstance(atom, Known):
            return atom.register
        if isinstance(atom, Lane):
            return self._place(atom, (), loops.LaneNumbers(Register(I32, atom.count)))
        assert isinstance(atom, Quotient | Modulo)
        base = self.index(atom.base)
        unsigned = _UNSIGNED[base.element]
        op = ops.Divide() if isinstance(atom, Quotient) else ops.Remainder()
        divisor = self.constant(atom.divisor, unsigned)
        return self.convert(self.apply(op, self.convert(base, unsigned), divisor), base.element)

    def at_most(self, index: Index, limit: int) -> Index:
        if index.high <= limit or index.low >= limit:
            return index if index.high <= limit else Index.of(limit)
        value = self.index(index)
        least = self.apply(ops.Minimum(), value, self.constant(limit, value.element))
        clamped = Known(least, index.low, limit).index
        self._unclamped[clamped] = index
        return clamped

    def _known(self, op: Op, left: Index, right: Index, low: int, high: int) -> Index:
        """An op on two scalar indices, whose result lies in `low..high`."""
        element = self._counter_element(max(_magnitude(left), _magnitude(right), high))
        value = self.apply(op, self.index(left, element), self.index(right, element))
        return Known(value, low, high).index

    def least(self, one: Index, other: Index) -> Index:
        if not other.terms:
            return self.at_most(one, other.constant)
        if one.high <= other.low or other.high <= one.low:
            return one if one.high <= other.low else other
        ends = min(one.low, other.low), min(one.high, other.high)
        return self._known(ops.Minimum(), one, other, *ends)

    def greatest(self, one: Index, other: Index | int) -> Index:
        other = Index.of(other)
        if one.high <= other.low or other.high <= one.low:
            return other if one.high <= other.low else one
        ends = max(one.low, other.low), max(one.high, other.high)
        return self._known(ops.Maximum(), one, other, *ends)

    def times(self, one: Index, other: Index) -> Index:
        """The product of two indices that are never negative."""
        if not (one.terms and other.terms):
            return one * other.constant if one.terms else other * one.constant
        return self._known(ops.Multiply(), one, other, one.low * other.low, one.high * other.high)

    def divide(self, index: Index, divisor: Index) -> tuple[Index, Index]:
        """The quotient and remainder of two that are never negative. A divisor of 0 counts as 1."""
        divisor = self.greatest(divisor, 1)
        if not divisor.terms:
            return index // divisor.constant, index % divisor.constant
        # Many processors divide 32 bits much faster than 64.
        wide = I32 if max(_magnitude(index), _magnitude(divisor)) < 2**31 else I64
        pair = [self.convert(self.index(x), _UNSIGNED[wide]) for x in (index, divisor)]
        whole = self.apply(ops.Divide(), *pair)
        rest = self.apply(ops.Subtract(), pair[0], self.apply(ops.Multiply(), whole, pair[1]))
        return (
            Known(self.convert(whole, wide), 0, index.high // divisor.low).index,
            Known(self.convert(rest, wide), 0, min(index.high, divisor.high - 1)).index,
        )

    def holds(self, guard: Guard) -> Register | None:
        """Whether the guard holds, or None for an empty one."""
        result = None
        for bound in guard:
            magnitude = max(_magnitude(bound.index), bound.limit)
            element = self._counter_element(magnitude, lanes_of(bound.index))
            # A negative index is a huge unsigned one.
            value = self.convert(self.index(bound.index, element), _UNSIGNED[element])
            inside = self.apply(ops.Compare("LT"), value, self.constant(bound.limit, value.element))
            result = inside if result is None else self.apply(ops.And(), result, inside)
        return result

    # Memory

    def _address(self, memory: Memory, offset: Index, guard: Guard, lanes: int) -> Address:
        mask = self.holds(guard)
        itemsize = memory.element.itemsize
        start = offset - Lane(lanes).index if lanes > 1 else offset
        if lanes > 1 and lanes_of(start) > 1:
            scattered = self.spread(self.index(offset), lanes)
            return Address(memory, scattered, 0, mask and self.spread(mask, lanes), itemsize)
        step = math.gcd(start.constant, *start.terms.values())
        alignment = math.gcd(step * itemsize, memory.alignment)
        return Address(memory, self.index(start - start.constant), start.constant, mask, alignment)

    def load_once(self, memory: Memory, offset: Index, guard: Guard = ()) -> Register:
        """`load` from memory that does not change, so that an earlier load may serve again."""
        key = (memory, offset, guard)
        if key not in self.block.calculated:
            self.block.calculated[key] = self.load(memory, offset, guard)
        return self.block.calculated[key]

    def load(self, memory: Memory, offset: Index, guard: Guard = ()) -> Register:
        lanes = max(map(lanes_of, (offset, *[bound.index for bound in guard])))
        address = self._address(memory, offset, guard, lanes)
        if address.offset.lanes > 1 and (mask := address.mask):
            # Where gathers are emulated a masked lane costs a branch, so read element 0 there.
            safe = self.apply(
                ops.Select(), mask, address.offset, self.constant(0, address.offset.element)
            )
            loaded = self._produce(
                loops.Load(Register(memory.element, lanes), evolve(address, offset=safe, mask=None))
            )
            return self.apply(ops.Select(), mask, loaded, self.constant(0, memory.element))
        return self._produce(loops.Load(Register(memory.element, lanes), address))

    def load_fragment(
        self, layout: FragmentLayout, memory: Memory, corner: Index, pitch: int, transposed: bool
    ) -> Register:
        address = self._address(memory, corner, (), 1)
        alignment = math.gcd(address.alignment, pitch * memory.element.itemsize)
        result, start = (
            Register(memory.element, layout.lane_count),
            evolve(address, alignment=alignment),
        )
        return self._produce(loops.LoadFragment(result, layout, start, pitch, transposed))

    def store(self, memory: Memory, offset: Index, value: Register, guard: Guard = ()) -> None:
        lanes = max(value.lanes, *map(lanes_of, (offset, *[bound.index for bound in guard])))
        stride = offset.terms.get(Lane(lanes), 1)
        start = offset - Lane(lanes).index * stride
        if stride != 1 and not guard and lanes <= _MAX_SPLIT_LANES and lanes_of(start) == 1:
            for lane in range(lanes):
                part = self.shuffle([value], [lane]) if value.lanes > 1 else value
                self.store(memory, start + lane * stride, part)
            return
        address = self._address(memory, offset, guard, lanes)
        self.block.statements.append(loops.Store(address, self.spread(value, lanes)))

    def prefetch(self, memory: Memory, offset: Index) -> None:
        self.block.statements.append(loops.Prefetch(self._address(memory, offset, (), 1)))

    def barrier(self) -> None:
        self.block.statements.append(loops.Barrier())

    def exchange(self, value: Register, distance: int) -> Register:
        """A scalar of the thread whose number is this one's xor `distance`."""
        assert value.lanes == 1
        return self._produce(loops.Exchange(Register(value.element), value, distance))

    def variable(self, initial: Register, lanes: int = 1) -> Variable:
        variable = Variable(initial.element, max(lanes, initial.lanes))
        self.set(variable, initial)
        return variable

    def get(self, variable: Variable) -> Register:
        return self._produce(loops.Get(Register(variable.element, variable.lanes), variable))

    def set(self, variable: Variable, value: Register) -> None:
        self.block.statements.append(loops.Set(variable, self.spread(value, variable.lanes)))

    # Control flow

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Write in `block`; in an enclosing one, that is just before the statement still open."""
        previous, self.block = self.block, block
        yield
        self.block = previous

    @contextmanager
    def _nested(self, close: Callable[[tuple[Statement, ...]], Statement]) -> Iterator[Block]:
        inner = Block(self.block.depth + 1)
        with self.inside(inner):
            yield inner
        self.block.statements.append(close(tuple(inner.statements)))

    @contextmanager
    def loop(self, stop: Index | int, start: Index | int = 0) -> Iterator[Index]:
        """Count from `start` up to `stop`, and give the counter."""
        start, stop = Index.of(start), Index.of(stop)
        if stop - start == Index.of(1):
            yield start
            return
        element = self._counter_element(max(_magnitude(start), _magnitude(stop)))
        counter = Register(element)
        first, last = self.index(start, element), self.index(stop, element)
        trips = min((stop - start).high, (self._unclamped.get(stop, stop) - start).high)
        with self._nested(lambda body: loops.For(counter, first, last, body, trips)) as block:
            self._homes[counter] = block
            yield Known(counter, start.low, max(stop.high - 1, start.low)).index

    @contextmanager
    def when(self, guard: Guard) -> Iterator[None]:
        """Run what is written inside only if the guard, the same in all lanes, holds."""
        condition = self.holds(guard)
        if condition is None:
            yield
            return
        with self._nested(lambda body: loops.If(condition, body)):
            yield


def _magnitude(index: Index) -> int:
    """A bound on the size of every weight and partial sum of the index."""
    sizes = (abs(weight) * max(map(abs, atom.span)) for atom, weight in index.terms.items())
    return abs(index.constant) + sum(sizes)
