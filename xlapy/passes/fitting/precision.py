"""Narrows a float model, and its 64-bit indices. This changes values, so it is an option."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import attrs
import ml_dtypes
import numpy as np
from attrs import frozen

from xlapy.ir import (
    BF16,
    F16,
    F32,
    F64,
    I64,
    Array,
    Builder,
    ElementType,
    Function,
    Node,
    Op,
    OpTypeError,
    TensorType,
    Type,
    Value,
    ops,
)
from xlapy.ir.numerics import convert, widen
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.fitting.excess_precision import ExcessPrecision
from xlapy.passes.fitting.host_ops import recast
from xlapy.passes.packing import derive_from

PRECISIONS = {"f16": F16, "bf16": BF16}

#: Their meaning depends on the width of their elements.
_BITWISE = (ops.Bitcast, ops.BitcastResize, ops.Reinterpret, ops.RngBitGenerator)
_SHIFTS = (ops.ShiftLeft, ops.ShiftRightLogical)
_TRANSPARENT = (
    ops.Check,
    ops.While,
    ops.Case,
    ops.Call,
    ops.NamedComposite,
    ops.OptimizationBarrier,
)


def names_of(node: Node) -> set[str]:
    """What an exemption may call it: its op, its name in the model, or its place in the file."""
    place = node.location
    line = f"{place.file}:{place.line}" if place and place.line else ""
    return {node.op.name, *((place.name, str(place), line) if place else ())} - {""}


@frozen
class Overflow:
    """A node whose value on the sample is beyond the narrow type."""

    op: str
    signature: str
    location: str
    largest: float

    def __str__(self) -> str:
        place = f"{self.location}: " if self.location else ""
        return f"{place}{self.signature} reaches {self.largest:.6g}"


@frozen
class Narrowing:
    #: What each wide element type becomes.
    elements: Mapping[ElementType, ElementType]
    exempt: frozenset[str]

    @staticmethod
    def of(
        function: Function, floats: ElementType, indices: ElementType | None, exempt: frozenset[str]
    ) -> Narrowing:
        elements = dict.fromkeys({F16, BF16, F32, F64} - {floats}, floats)
        if indices and not any(_needs_64_bits(node, indices) for node in function.walk()):
            elements[I64] = indices
        return Narrowing(elements, exempt)

    def narrowed(self, type_: Type) -> Any:
        if isinstance(type_, TensorType) and type_.element in self.elements:
            return type_.with_element(self.elements[type_.element])
        return type_

    def spares(self, node: Node) -> bool:
        op = node.op
        if isinstance(op, _BITWISE) or any(element.is_complex for element in node.elements):
            return True
        foreign = op.takes_any_type and not isinstance(op, _TRANSPARENT)
        return foreign or not self.exempt.isdisjoint(names_of(node))

    def apply(
        self, function: Function, holds: Callable[[ElementType], bool], keeps_excess: bool = False
    ) -> Function:
        """The signature stays. The host converts the types for which the device `holds` none."""
        narrower = _Narrower(self, holds)
        return eliminate_dead_code(narrower.run(function, keeps_excess, is_entry=True))

    def overflows(self, function: Function, arguments: Sequence[Any]) -> Iterator[Overflow]:
        """Runs the wide model with its masks clamped. Of a loop or branch it sees the results."""
        last_use = {operand: node for node in function.nodes for operand in node.operands}
        values = dict(zip(function.parameters, arguments, strict=True))
        for node in (*[each.node for each in function.parameters], *function.nodes):
            if node.results and node.results[0] not in values:
                with np.errstate(all="ignore"):
                    results = node.op.compute([values[each] for each in node.operands])
                narrow = isinstance(node.op, ops.Constant) and self.elements.get(node.type.element)
                if narrow and not _holds_large_data(results[0], narrow):
                    results = (_clamped(results[0], narrow),)
                values.update(zip(node.results, results))
            beyond = [self._excess(each, values[each]) for each in node.results]
            if any(beyond) and not self.spares(node):
                yield Overflow(node.op.name, str(node), str(node.location or ""), max(beyond))
            for operand in node.operands:
                if last_use[operand] is node:
                    values.pop(operand, None)

    def _excess(self, value: Value, array: Array) -> float:
        if self.narrowed(value.any_type) == value.any_type:
            return 0
        sizes = np.abs(np.asarray(array, np.float64))
        largest = float(sizes.max(initial=0, where=np.isfinite(sizes)))
        return largest if largest > _largest(self.elements[value.element]) else 0


def _largest(element: ElementType) -> float:
    return (
        float(ml_dtypes.finfo(element.dtype).max) if element.is_float else element.integer_range[1]
    )


def _holds_large_data(array: Array, element: ElementType) -> bool:
    """Whether clamping would change more than masks, which are negative or stand for no bound."""
    wide = np.asarray(array, np.float64)
    return bool(np.any((wide > _largest(element)) & (wide < 1e9)))


def _needs_64_bits(node: Node, indices: ElementType) -> bool:
    """Whether it shows that the model's i64 values are more than indices."""
    if I64 not in node.elements or not isinstance(node.op, (ops.Constant, *_SHIFTS)):
        return False
    if not isinstance(node.op, ops.Constant):
        return True
    sizes = np.abs(node.op.value.astype(np.float64))
    # The ends of the type only stand for "no bound".
    return bool(np.any((sizes > _largest(indices) + 1) & (sizes < 2.0**62)))


def _clamped(array: Array, element: ElementType) -> Array:
    """The same type, with every finite value brought within the range of `element`."""
    if array.dtype == element.dtype:
        return array
    if not element.is_float:
        return np.asarray(np.clip(array, *element.integer_range))
    wide, largest = widen(array), _largest(element)
    if array.size == 1 and wide.item():
        # A guard such as 1e-12 must not become 0.
        tiny = float(ml_dtypes.finfo(element.dtype).smallest_subnormal)
        wide = np.copysign(np.maximum(np.abs(wide), tiny), wide)
    if np.any(beyond := (np.abs(wide) > largest) & np.isfinite(wide)):
        # Half the range, so that a mask plus a score is still finite.
        wide = np.where(beyond, np.where(wide < 0, -largest / 2, largest), wide)
    return np.asarray(wide).astype(array.dtype, copy=False)


class _Narrower:
    def __init__(self, narrowing: Narrowing, holds: Callable[[ElementType], bool]) -> None:
        self._narrowing, self._holds = narrowing, holds

    def run(self, function: Function, keeps_excess: bool, is_entry: bool = False) -> Function:
        build, narrowed = Builder(function.name), self._narrowing.narrowed
        #: Each old value, wide or narrow as its node left it, and then in any type that was needed.
        made: dict[Value, Value] = {}
        converted: dict[tuple[Value, Type], Value] = {}
        if is_entry:
            build.parameters.extend(function.parameters)
        for each in function.parameters:
            made[each] = each if is_entry else build.parameter(narrowed(each.any_type))

        def as_type(old: Value, type_: Any, at_edge: bool = False) -> Value:
            if (old, type_) not in converted:
                at_edge = is_entry and (at_edge or isinstance(old.op, ops.Placeholder))
                converted[old, type_] = self._convert(build, made[old], type_, at_edge)
            return converted[old, type_]

        def as_f32(reader: Node, old: Value) -> Value:
            if old.element != F32:
                return as_type(old, old.type)
            if isinstance(old.op, ops.Constant):
                # A mask must stay finite when a later value is rounded.
                narrow = self._narrowing.elements[F32]
                clamp = partial(_clamped, element=narrow)
                return build.constant(derive_from(old, ("clamped", narrow), clamp))
            if made[old].element == F32 and excess.reads_rounded(reader, old):
                return build.convert(as_type(old, narrowed(old.type)), F32)
            return as_type(old, old.type)

        excess = ExcessPrecision.plan(function, is_entry) if keeps_excess else ExcessPrecision()
        for node in function.nodes:
            build.location = node.location
            op = self._narrow_op(node, keeps_excess)
            narrows_only_f32 = node.elements & self._narrowing.elements.keys() == {F32}
            if op and narrows_only_f32 and node in excess.nodes:
                results = build.apply_all(node.op, *[as_f32(node, x) for x in node.operands])
                for old, new in zip(node.results, results):
                    type_ = old.type if old in excess.values else narrowed(old.type)
                    made[old] = self._convert(build, new, type_, at_edge=False)
                continue
            if op and narrows_only_f32 and excess.keeps_total(node):
                op = node.op
            types = node.operand_types if op is None else map(narrowed, node.operand_types)
            operands = [as_type(*pair) for pair in zip(node.operands, types)]
            made.update(zip(node.results, build.apply_all(op or node.op, *operands)))
        types = function.result_types if is_entry else map(narrowed, function.result_types)
        return build.finish(*[as_type(*pair, True) for pair in zip(function.results, types)])

    def _convert(self, build: Builder, value: Value, type_: Any, at_edge: bool) -> Value:
        if value.any_type == type_:
            return value
        if isinstance(value.op, ops.Constant):
            element = type_.element
            with np.errstate(all="ignore"):
                narrow = derive_from(
                    value, element, lambda x: convert(_clamped(x, element), element)
                )
            return build.constant(narrow)
        must_check = value.element.is_integer and value.element.bits > type_.element.bits
        if must_check or (at_edge and not all(map(self._holds, (value.element, type_.element)))):
            return recast(build, value, type_)
        return build.convert(value, type_.element)

    def _narrow_op(self, node: Node, keeps_excess: bool) -> Op | None:
        """None if it stays wide. So does a constant, until something reads it narrow."""
        if isinstance(node.op, ops.Constant) or self._narrowing.spares(node):
            return None
        fields = (each for each in attrs.fields(type(node.op)) if each.init)
        # The body of a reduction or a scatter must stay the plain op that schedules look for.
        field = partial(self._field, keeps_excess and isinstance(node.op, _TRANSPARENT))
        op = attrs.evolve(node.op, **{x.alias: field(getattr(node.op, x.name)) for x in fields})
        try:
            op.infer([self._narrowing.narrowed(each) for each in node.operand_types])
        except OpTypeError:
            return None
        return op

    def _field(self, keeps_excess: bool, value: Any) -> Any:
        if isinstance(value, Function):
            return self.run(value, keeps_excess)
        if isinstance(value, ElementType):
            return self._narrowing.elements.get(value, value)
        if isinstance(value, tuple):
            return tuple(self._field(keeps_excess, each) for each in value)
        return self._narrowing.narrowed(value)
