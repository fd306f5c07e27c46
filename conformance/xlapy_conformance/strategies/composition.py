"""Programs of many ops, with shared values, aliasing and control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from attrs import evolve

from xlapy.ir import I32, Builder, ElementType, Function, TensorType, Value, ops
from xlapy.ir.numerics import convert
from xlapy_conformance.case import with_results
from xlapy_conformance.strategies.choices import Choices
from xlapy_conformance.strategies.draft import ROOM, Binding, Draft, Recipe, Style

#: What models are mostly made of, and so what compilers fuse and rewrite.
COMMON = (
    *("add", "multiply", "subtract", "divide", "maximum", "minimum", "negate", "abs", "select"),
    *("compare", "convert", "exponential", "log", "tanh", "sqrt", "floor", "and", "xor", "not"),
    *("shift_left", "shift_right_arithmetic", "broadcast_in_dim", "reshape", "transpose", "slice"),
    *("reverse", "pad", "concatenate", "dynamic_update_slice", "reduce", "dot_general"),
)
CONTROL = ("while", "case", "call", "composite", "tuple", "optimization_barrier")
_MAX_DEPTH = 2
_MIRROR = str.maketrans("LG", "GL")


class ProgramDraft(Draft):
    """A draft whose operands are often values that it has already computed."""

    def __init__(
        self,
        choose: Choices,
        style: Style,
        elements: Sequence[ElementType],
        recipes: Sequence[Recipe] = (),
        depth: int = 0,
    ) -> None:
        super().__init__(choose, style, elements)
        self.recipes = recipes
        self.depth = depth
        self.pool: list[Value] = []
        self._previous: Recipe | None = None

    def operand(self, shape: Iterable[int], element: ElementType) -> Value:
        type_ = TensorType(shape, element)
        alike = [value for value in self.pool if value.type == type_]
        if alike and not self.choose.chance(3):
            return self.choose.one_of(alike[::-1])
        larger = [value for value in self.pool if _contains(value.type, type_)]
        if larger and self.choose.chance(3):
            return self._part_of(self.choose.one_of(larger), type_.shape)
        if self.pool and type_.rank > 1 and self.choose.chance(3):
            axis = self.choose.integer(0, type_.rank - 1)
            line = super().operand(type_.shape[axis : axis + 1], element)
            return self.build.broadcast_in_dim(line, type_.shape, (axis,))
        value = super().operand(type_.shape, element)
        self.pool.insert(0, value)
        return value

    def _part_of(self, value: Value, shape: tuple[int, ...]) -> Value:
        starts = [self.choose.integer(0, whole - n) for whole, n in zip(value.shape, shape)]
        return self.build.slice(value, starts, map(sum, zip(starts, shape)))

    def recent(self) -> Value:
        """Usually the newest value, so that ops form chains."""
        return self.pool[-1 - self.choose.integer(0, len(self.pool) - 1, (0, 0, 0, 0, 1, 2, 3))]

    def step(self) -> None:
        first = self.recent()
        fitting = [recipe for recipe in self.recipes if self.fits(recipe, first)]
        favoured = [recipe for recipe in fitting if recipe.name in COMMON]
        favoured += [recipe for recipe in fitting if recipe.name in CONTROL[:2]] * 2
        if self._previous in fitting:  # Two of a kind are what rewrites merge.
            favoured += [self._previous] * 5
        if not fitting:
            return
        recipe = self.choose.one_of(fitting if self.choose.chance(4) else favoured or fitting)
        self._previous = recipe
        results = self.choose.shuffled(recipe.results(self, first))[:2]
        self.pool.extend(value for value in results if value.type.size <= 4 * ROOM)

    def fits(self, recipe: Recipe, first: Value) -> bool:
        too_deep = recipe.name in CONTROL and self.depth >= _MAX_DEPTH
        ranked = recipe.ranks[0] <= first.type.rank <= recipe.ranks[1]
        return recipe.takes(first.element) and ranked and not (recipe.first or too_deep)

    def chosen_results(self) -> list[Value]:
        """The newest value and a few others, which may be arguments or repeats."""
        read = {operand for node in self.build.nodes for operand in node.operands}
        unread = [value for value in self.pool[::-1] if value not in read][:4]
        others = [self.choose.one_of(self.pool) for _ in range(self.choose.integer(0, 2))]
        return (unread or self.pool[-1:]) + others


def _contains(whole: TensorType, part: TensorType) -> bool:
    alike = whole.element == part.element and whole.rank == part.rank and whole != part
    return alike and all(n <= size for n, size in zip(part.shape, whole.shape))


def _region(
    draft: Draft,
    operands: Sequence[Value],
    body: Callable[[ProgramDraft, list[Value]], Sequence[Value]],
) -> Function:
    """A closed function of the operands' types: whatever else it needs is a constant."""
    recipes, depth = (draft.recipes, draft.depth) if isinstance(draft, ProgramDraft) else ((), 0)
    style = evolve(draft.style, binding=Binding.CONSTANTS)
    inner = ProgramDraft(draft.choose, style, draft.elements, recipes, depth + 1)
    inner.build.name = "region"
    parameters = [inner.build.parameter(operand.type) for operand in operands]
    results = body(inner, parameters)
    return with_results(inner.build.finish(), results)


def _transform(inner: ProgramDraft, values: list[Value]) -> list[Value]:
    """New values of the same types. Each may be computed, left alone, or swapped for another."""
    choose, build = inner.choose, inner.build
    inner.pool = values[::-1]
    for _ in range(choose.integer(0, 3)):
        inner.step()
    results = []
    for value in values:
        alike = [other for other in inner.pool[::-1] if other.type == value.type]
        other = choose.one_of(alike)
        if choose.chance(3):
            results.append(other)
        elif value.shape and choose.chance(3):  # Wrong if it is done in place.
            results.append(build.add(build.apply(ops.Reverse((0,)), value), other))
        else:
            results.append(build.add(value, other))
    return results


def _captures(draft: Draft, first: Value) -> list[Value]:
    count = draft.choose.integer(0, 2, (0, 1, 1, 2))
    return [first, *(draft.operand(first.shape, first.element) for _ in range(count))]


def _scan_step(inner: ProgramDraft, value: Value, counter: Value) -> Value:
    """Read the row that the counter names, and write to the next."""
    build = inner.build
    zeros = [build.constant(0, counter.element)] * (value.type.rank - 1)
    row = build.apply(ops.DynamicSlice((1, *value.shape[1:])), value, counter, *zeros)
    return build.apply(ops.DynamicUpdateSlice(), value, row, build.add(counter, 1), *zeros)


def _while(draft: Draft, first: Value) -> tuple[Value, ...]:
    choose = draft.choose
    signed = [each for each in draft.elements if each.is_signed and each.bits >= 8]
    element = choose.one_of([I32, I32, *signed])
    stride = choose.one_of((1, 1, 1, 2, 3, -1, -2))
    start = choose.one_of((0, 0, 1, -3, 5))
    direction = choose.one_of(("LT", "LE") if stride > 0 else ("GT", "GE"))
    distance = choose.integer(0, 7, (0, 1, 2, 3, 3, 4, 5, 7)) * (1 if stride > 0 else -1)
    if choose.chance(4):  # Count through the end of the type, and wrap around.
        start = element.integer_range[stride > 0] - stride
        direction, distance = "NE", abs(distance) * stride
    limit = convert(np.asarray((start + distance) % 2**64, np.uint64), element)
    constant, mirrored = choose.chance(), choose.chance(4)
    bound = draft.build.constant(limit) if constant else draft.bind(limit)
    state = [draft.build.constant(start, element), bound, *_captures(draft, first)]

    def condition(build: Builder, counter: Value, bound: Value, *_: Value) -> Value:
        end = build.constant(limit) if constant else bound
        if mirrored:
            return build.compare(direction.translate(_MIRROR), end, counter)
        return build.compare(direction, counter, end)

    def body(inner: ProgramDraft, parameters: list[Value]) -> list[Value]:
        counter, bound, *values = parameters
        if first.shape and first.shape[0] and choose.chance(3):
            values[0] = _scan_step(inner, values[0], counter)
        return [inner.build.add(counter, stride), bound, *_transform(inner, values)]

    test = Builder.trace([value.type for value in state], condition)
    results = draft.build.apply_all(ops.While(test, _region(draft, state, body)), *state)
    return (*results[2:], results[0])


def _case(draft: Draft, first: Value) -> tuple[Value, ...]:
    captures = _captures(draft, first)
    branches = [_region(draft, captures, _transform) for _ in range(draft.choose.integer(1, 4))]
    index = draft.bind(draft.indices((), len(branches) - 1, I32))
    return draft.build.apply_all(ops.Case(tuple(branches)), index, *captures)


def _call(draft: Draft, first: Value) -> tuple[Value, ...]:
    """The same callee twice, so that its buffers cannot belong to one call."""
    captures = _captures(draft, first)
    call = ops.Call(_region(draft, captures, _transform))
    return draft.build.apply_all(call, *draft.build.apply_all(call, *captures))


def _composite(draft: Draft, first: Value) -> tuple[Value, ...]:
    captures = _captures(draft, first)
    op = ops.NamedComposite("conformance.step", (), _region(draft, captures, _transform))
    return draft.build.apply_all(op, *captures)


def _tuple(draft: Draft, first: Value) -> Value:
    build = draft.build
    inner = build.apply(ops.Tuple(), draft.operand(first.shape, first.element), first)
    outer = build.apply(ops.Tuple(), first, inner)
    member = ops.GetTupleElement(draft.choose.integer(0, 1))
    return build.add(build.apply(member, build.apply(ops.GetTupleElement(1), outer)), first)


def _barrier(draft: Draft, first: Value) -> list[Value]:
    held = draft.build.apply_all(ops.OptimizationBarrier(), *_captures(draft, first))
    return [draft.build.add(held[0], held[-1]), *held]


RECIPES = (
    Recipe("while", _while),
    Recipe("case", _case),
    Recipe("call", _call),
    Recipe("composite", _composite),
    Recipe("tuple", _tuple),
    Recipe("optimization_barrier", _barrier),
)
