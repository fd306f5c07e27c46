"""Complex emulation: each op on complex tensors is rewritten on their real and imaginary parts."""

from __future__ import annotations

from attrs import evolve

from xlapy.ir import I32, Builder, ElementType, Node, Op, Value, ops
from xlapy.passes.lowering.carriers import (
    Carrier,
    apply_to_each_part,
    carry_through_regions,
    move_parts,
)
from xlapy.passes.rewrite import Replacement, Rule

PAIRS = Carrier(
    covers=lambda element: element.is_complex,
    split=lambda build, value: (build.real(value), build.imag(value)),
    join=lambda build, parts, element: build.complex(*parts),
    partwise=(ops.Add,),
)


def on_parts(node: Node, build: Builder) -> Replacement:
    """The ops that are exact, or bilinear, in the parts. See also `complex_functions`."""
    op = node.op
    if not any(element.is_complex for element in node.elements):
        return None
    if isinstance(op, ops.Add | ops.Subtract | ops.Negate):
        return apply_to_each_part(node, build, PAIRS, range(len(node.operands)), lambda part: op)
    if rule := _RULES.get(type(op)):
        return rule(node, build)
    return move_parts(node, build, PAIRS) or carry_through_regions(node, build, PAIRS)


def _parts_as(build: Builder, value: Value, part: ElementType) -> tuple[Value, Value]:
    """The parts of a value of any type, converted to `part`."""
    if value.element.is_complex:
        return build.convert(build.real(value), part), build.convert(build.imag(value), part)
    return build.convert(value, part), build.full(value.type.with_element(part), 0)


def _convert(node: Node, build: Builder) -> Value:
    (operand,), target = node.operands, node.type.element
    if target.is_complex:
        return build.complex(*_parts_as(build, operand, target.real))
    return build.convert(build.real(operand), target)


def _iota(node: Node, build: Builder) -> Value:
    assert isinstance(node.op, ops.Iota)
    return build.convert(build.iota(node.type.shape, I32, node.op.axis), node.type.element)


def _product(node: Node, build: Builder) -> Value:
    element = node.type.element
    op = node.op
    if isinstance(op, ops.DotGeneral | ops.Convolution):
        op = evolve(op, element=element.real)
    if not element.is_complex:
        return build.apply(op, *[build.convert(operand, element) for operand in node.operands])
    (a, b), (c, d) = (_parts_as(build, operand, element.real) for operand in node.operands)
    real = build.subtract(build.apply(op, a, c), build.apply(op, b, d))
    return build.complex(real, build.add(build.apply(op, a, d), build.apply(op, b, c)))


def _compare(node: Node, build: Builder) -> Value:
    """Lexicographic order, in which a NaN in either part leaves a number unordered."""
    assert isinstance(node.op, ops.Compare)
    direction = node.op.direction
    (a, b), (c, d) = (PAIRS.split(build, operand) for operand in node.operands)
    by_imag = build.compare(direction, b, d)
    if direction == "NE":
        return build.or_(build.compare("NE", a, c), by_imag)
    tied = build.and_(build.compare("EQ", a, c), by_imag)
    if direction == "EQ":
        return tied
    ordered = build.and_(build.compare("EQ", b, b), build.compare("EQ", d, d))
    return build.or_(build.and_(build.compare(direction[0] + "T", a, c), ordered), tied)


def _extremum(node: Node, build: Builder) -> Value:
    direction = "GT" if isinstance(node.op, ops.Maximum) else "LT"
    (a, b), (c, d) = (PAIRS.split(build, operand) for operand in node.operands)
    tied = build.and_(build.compare("EQ", a, c), build.compare(direction, b, d))
    return build.select(build.or_(build.compare(direction, a, c), tied), *node.operands)


def _resize(node: Node, build: Builder) -> Value:
    (operand,), target = node.operands, node.type.element
    parts = build.apply(ops.Reinterpret(operand.element.real), operand)
    return build.apply(ops.Reinterpret(target), build.apply(ops.BitcastResize(target.real), parts))


def _conjugate(node: Node, build: Builder) -> Value:
    (operand,) = node.operands
    if not operand.element.is_complex:
        return operand
    return build.complex(build.real(operand), build.negate(build.imag(operand)))


_RULES: dict[type[Op], Rule] = {
    ops.Convert: _convert,
    ops.Iota: _iota,
    ops.Multiply: _product,
    ops.DotGeneral: _product,
    ops.Convolution: _product,
    ops.Compare: _compare,
    ops.Maximum: _extremum,
    ops.Minimum: _extremum,
    ops.Bitcast: lambda node, build: node.operands[0],
    ops.BitcastResize: _resize,
}


def read_part(node: Node, build: Builder) -> Value:
    """A part that did not cancel against a `Complex` is every other element of the storage."""
    (operand,), at = node.operands, int(isinstance(node.op, ops.Imag))
    if not operand.element.is_complex:
        return build.full(operand.type, 0) if at else operand
    stored = build.apply(ops.Reinterpret(node.type.element), operand)
    return build.reshape(build.slice_axis(stored, -1, at, at + 1), operand.shape)


def store_parts(node: Node, build: Builder) -> Value:
    columns = [build.reshape(part, (*part.shape, 1)) for part in node.operands]
    stored = build.concatenate(columns, node.type.rank)
    return build.apply(ops.Reinterpret(node.type.element), stored)


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = {
    Op: (on_parts,),
    ops.Real: (read_part,),
    ops.Imag: (read_part,),
    ops.Complex: (store_parts,),
    ops.Conj: (_conjugate,),
}
