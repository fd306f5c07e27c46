"""A kernel: an iteration space, and the scalar value that each point stores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

from attrs import field, frozen

from xlapy.errors import UnsupportedError
from xlapy.ir import BOOL, Array, ElementType, Function, Op
from xlapy.kernels.index import Atom, Axis, Guard, Index


@frozen(eq=False, repr=False)
class Expr:
    """A scalar that depends on the point of the iteration space. Compared by identity."""

    element: ElementType
    #: The axes that it varies with.
    axes: frozenset[Axis] = field(init=False)
    #: The expressions to compute before it, at the same point.
    needs: tuple[Expr, ...] = field(init=False)

    def __attrs_post_init__(self) -> None:
        leaves = [leaf for index in self.indices for leaf in index.leaves()]
        needs = (*self._operands(), *[leaf.value for leaf in leaves if isinstance(leaf, Lookup)])
        axes = frozenset([leaf for leaf in leaves if isinstance(leaf, Axis)])
        object.__setattr__(self, "needs", needs)
        object.__setattr__(self, "axes", axes.union(self._more_axes(), *[n.axes for n in needs]))

    @property
    def indices(self) -> tuple[Index, ...]:
        return ()

    def _operands(self) -> tuple[Expr, ...]:
        return ()

    def _more_axes(self) -> Iterable[Axis]:
        return ()


@frozen(eq=False)
class Lookup(Atom):
    """An index read from data, and clamped into `low..high`."""

    value: Expr
    low: int
    high: int

    @property
    def span(self) -> tuple[int, int]:
        return self.low, self.high


@frozen(eq=False, repr=False)
class Literal(Expr):
    value: Array


@frozen(eq=False, repr=False)
class Provided(Expr):
    """What only the schedule that knows this kind of kernel can compute."""

    #: What is computed from it then stays inside the scope that provides it.
    varies_with: tuple[Axis, ...] = ()

    def _more_axes(self) -> Iterable[Axis]:
        return self.varies_with


@frozen(eq=False, repr=False)
class Read(Expr):
    """An element of operand number `operand`, or zero where `guard` fails.

    Operands are numbered inputs first, then outputs. A read of an output lists in `after` the axes
    whose earlier points may have written it.
    """

    operand: int
    offset: Index
    guard: Guard = ()
    after: tuple[Axis, ...] = ()

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.offset, *[bound.index for bound in self.guard])

    def _more_axes(self) -> Iterable[Axis]:
        return self.after


@frozen(eq=False, repr=False)
class IndexValue(Expr):
    index: Index

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@frozen(eq=False, repr=False)
class Holds(Expr):
    """Whether a guard holds."""

    guard: Guard
    element: ElementType = field(default=BOOL, init=False)

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(bound.index for bound in self.guard)


@frozen(eq=False, repr=False)
class Apply(Expr):
    """An elementwise op of the graph IR."""

    op: Op
    operands: tuple[Expr, ...]

    def _operands(self) -> tuple[Expr, ...]:
        return self.operands


@frozen(eq=False, repr=False)
class Widened(Apply):
    """A factor of a dot or a convolution, converted by that op itself to the type of its sums.

    So its operand has the type that the program gave it, which is what asks for a matrix unit.
    """


@frozen(eq=False, repr=False)
class Reduction:
    """Folds `inputs` over `axes` in order with `body`, starting from `initial`.

    `combiner` is the body's one op if the order of the inputs does not matter to it.
    """

    axes: tuple[Axis, ...]
    initial: tuple[Expr, ...]
    inputs: tuple[Expr, ...]
    body: Function
    combiner: Op | None

    @cached_property
    def results(self) -> tuple[Reduced, ...]:
        return tuple(Reduced(each.element, self) for each in self.initial)

    @cached_property
    def free_axes(self) -> frozenset[Axis]:
        parts = (*self.initial, *self.inputs)
        return frozenset[Axis]().union(*[part.axes for part in parts]).difference(self.axes)


@frozen(eq=False, repr=False)
class Reduced(Expr):
    """One of a reduction's `results`."""

    reduction: Reduction

    def _more_axes(self) -> Iterable[Axis]:
        return self.reduction.free_axes


@frozen(eq=False, repr=False)
class Write(Expr):
    """Store `value` in operand number `operand`, where `guard` holds."""

    operand: int
    offset: Index
    value: Expr
    guard: Guard = ()

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.offset, *[bound.index for bound in self.guard])

    def _operands(self) -> tuple[Expr, ...]:
        return (self.value,)


@frozen(eq=False)
class Kernel:
    """At each point of `axes`, compute every write's value and then store them all.

    No axis has an extent below 2, and the last one is the fastest-moving in the outputs.
    """

    axes: tuple[Axis, ...]
    writes: tuple[Write, ...]

    @cached_property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(walk(self.writes))

    @cached_property
    def reductions(self) -> tuple[Reduction, ...]:
        found = (each.reduction for each in self.expressions if isinstance(each, Reduced))
        return tuple(dict.fromkeys(found))

    @cached_property
    def has_lengths(self) -> bool:
        folded = (axis for reduction in self.reductions for axis in reduction.axes)
        return any(axis.length for axis in (*self.axes, *folded))

    def refuse_lengths(self, schedule: str) -> None:
        if self.has_lengths:
            raise UnsupportedError(f"{schedule} follows no lengths: leave live_extents false")


def walk(roots: Iterable[Expr], *, into_reductions: bool = True) -> Iterator[Expr]:
    """Each expression that the roots depend on, once."""
    pending = list(roots)
    seen = set(pending)
    while pending:
        expr = pending.pop()
        yield expr
        parts = expr.needs
        if into_reductions and isinstance(expr, Reduced):
            parts = (*expr.reduction.initial, *expr.reduction.inputs)
        for part in parts:
            if part not in seen:
                seen.add(part)
                pending.append(part)
