"""Computes a kernel's expressions at the points that a schedule has chosen."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from xlapy.errors import UnsupportedError
from xlapy.ir import I32, I64, U64, ops
from xlapy.kernels.index import Atom, Axis, Guard, Index, within
from xlapy.kernels.kernel import (
    Apply,
    Expr,
    Holds,
    IndexValue,
    Literal,
    Lookup,
    Provided,
    Read,
    Reduced,
    Reduction,
    Write,
)
from xlapy.kernels.routine import Register
from xlapy.kernels.space import Bindings
from xlapy.kernels.writer import Known, Writer, lanes_of

Reducer = Callable[["Scope", Reduction], Sequence[Register]]


class Scope:
    """A place in a routine where some axes have values.

    An expression is computed once, in the outermost scope that binds all its axes. A point outside
    the space has any value and writes nothing, so a schedule may round tiles up freely.
    """

    def __init__(self, writer: Writer, reducer: Reducer, parent: Scope | None = None) -> None:
        self.writer = writer
        self._reducer = reducer
        self._parent = parent
        self._block = writer.block
        self._bindings: Bindings = dict(parent._bindings) if parent else {}
        self._own_axes: frozenset[Axis] = frozenset()
        self._values: dict[Expr, Register] = {}

    def bind(self, *bindings: Bindings) -> Scope:
        """A scope inside this one, at the writer's present place."""
        inner = Scope(self.writer, self._reducer, self)
        for each in bindings:
            inner._bindings.update(each)
            inner._own_axes = inner._own_axes.union(each)
        return inner

    def provide(self, expr: Expr, value: Register) -> None:
        """Use `value` for an expression that the schedule has computed its own way."""
        self._values[expr] = value

    def lanes(self, axes: Iterable[Axis]) -> int:
        """The number of lanes of a value that varies with `axes`."""
        return max((lanes_of(self._bindings[axis][0]) for axis in axes), default=1)

    def inside_space(self, axes: Iterable[Axis]) -> Guard:
        wanted = set(axes)
        guards = (guard for axis, (_, guard) in self._bindings.items() if axis in wanted)
        return tuple(bound for guard in guards for bound in guard)

    def value(self, root: Expr) -> Register:
        pending = [(self._owner(root), root)]
        while pending:
            scope, expr = pending[-1]
            if expr in scope._values:
                pending.pop()
                continue
            needs = [(scope._owner(need), need) for need in reversed(expr.needs)]
            missing = [(owner, need) for owner, need in needs if need not in owner._values]
            if missing:
                pending.extend(missing)
            else:
                with self.writer.inside(scope._block):
                    scope._values[expr] = scope._compute(expr)
        return self._owner(root)._values[root]

    def write(self, writes: Sequence[Write], also: Guard = ()) -> None:
        values = [self.value(write.value) for write in writes]
        places = [(self.resolve(write.offset), self._guard(write.guard)) for write in writes]
        inside = (*self.inside_space(self._bindings), *also)
        for write, value, (offset, guard) in zip(writes, values, places):
            self.writer.store(self.writer.operands[write.operand], offset, value, inside + guard)

    def resolve(self, index: Index) -> Index:
        """An index of the kernel, in terms of registers and lanes."""
        return index.substitute(self._leaf)

    def _owner(self, expr: Expr) -> Scope:
        scope = self
        while scope._parent and expr not in scope._values and scope._own_axes.isdisjoint(expr.axes):
            scope = scope._parent
        return scope

    def _compute(self, expr: Expr) -> Register:
        writer = self.writer
        match expr:
            case Apply():
                operands = [self._owner(operand)._values[operand] for operand in expr.operands]
                return writer.apply(expr.op, *operands)
            case Literal():
                return writer.constant(expr.value)
            case Read():
                memory, offset = writer.operands[expr.operand], self.resolve(expr.offset)
                may_stray = within(offset, memory.size)
                guard = self.inside_space(expr.axes if may_stray else ()) + self._guard(expr.guard)
                return (writer.load if expr.after else writer.load_once)(memory, offset, guard)
            case IndexValue():
                return writer.convert(writer.index(self.resolve(expr.index)), expr.element)
            case Holds():
                return writer.holds(self._guard(expr.guard)) or writer.constant(True)
            case Provided():
                raise UnsupportedError("only schedule_vectors can compute this kernel")
        assert isinstance(expr, Reduced)
        self._values.update(zip(expr.reduction.results, self._reducer(self, expr.reduction)))
        return self._values[expr]

    def _guard(self, guard: Guard) -> Guard:
        resolved = (within(self.resolve(bound.index), bound.limit) for bound in guard)
        return tuple(bound for each in resolved for bound in each)

    def _leaf(self, leaf: Atom) -> Index:
        if isinstance(leaf, Axis):
            return self._bindings[leaf][0]
        assert isinstance(leaf, Lookup)
        writer, value = self.writer, self.value(leaf.value)
        if value.constant is not None:
            return Index.of(min(max(int(value.constant), leaf.low), leaf.high))
        if value.element == U64:
            value = writer.apply(ops.Minimum(), value, writer.constant(leaf.high, U64))
        fits = max(value.element.integer_range[1], -leaf.low, leaf.high) < 2**31
        value = writer.convert(value, I32 if fits else I64)
        value = writer.apply(ops.Maximum(), value, writer.constant(leaf.low, value.element))
        value = writer.apply(ops.Minimum(), value, writer.constant(leaf.high, value.element))
        return Known(value, leaf.low, leaf.high).index
