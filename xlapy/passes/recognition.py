"""Finds softmax, layer norm, RMS norm and gelu written out, and makes each one op again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from attrs import frozen

from xlapy.ir import BF16, F16, F32, F64, Builder, ElementType, Function, Node, Op, Value, ops
from xlapy.passes.matching import number_of, splat_of
from xlapy.passes.patterns import (
    Bindings,
    Pattern,
    any_number,
    anything,
    binary,
    either,
    number,
    reduced,
    repeated,
    unary,
)
from xlapy.passes.rebuild import Rebuilder, bottom_up

_add, _subtract = partial(binary, ops.Add), partial(binary, ops.Subtract)
_times, _over = partial(binary, ops.Multiply), partial(binary, ops.Divide)
_X, _SCALE = anything("x"), anything("scale")


def _square(of: Pattern) -> Pattern:
    return either(_times(of, of), unary(ops.Square, of))


def _maybe_in_f32(step: Callable[[Pattern], Pattern], of: Pattern) -> Pattern:
    """Frameworks widen a narrow float to add it up."""
    widened = unary(ops.Convert, step(unary(ops.Convert, of)))

    def match(value: Value, bindings: Bindings) -> Iterator[Bindings]:
        yield from step(of)(value, bindings)
        if value.element in (F16, BF16):
            source = value.operands[0] if isinstance(value.op, ops.Reshape) else value
            if [each.element for each in source.operands] == [F32]:
                yield from widened(value, bindings)

    return match


def _as_it_is(name: str, fill: float, of: Pattern) -> Pattern:
    return of


def _maybe_masked(name: str, fill: float, of: Pattern) -> Pattern:
    """The padding pass masks what a reduction folds. The mask is bound to `name`."""

    def masked(value: Value, bindings: Bindings) -> Iterator[Bindings]:
        if isinstance(value.op, ops.Mask | ops.Select) and number_of(value.operands[2]) == fill:
            yield from of(
                value.operands[isinstance(value.op, ops.Select)], {**bindings, name: value}
            )

    return either(of, masked)


def _softmax(folded: Callable[[str, float, Pattern], Pattern] = _as_it_is) -> Pattern:
    def total(of: Pattern) -> Pattern:
        return reduced(ops.Add, 0, folded("total_mask", 0, of))

    peak = reduced(ops.Maximum, -math.inf, folded("peak_mask", -math.inf, _X))
    weights = unary(ops.Exp, _subtract(_X, repeated(peak)))
    return _over(weights, repeated(_maybe_in_f32(total, weights)))


def _mean(of: Pattern) -> Pattern:
    total = reduced(ops.Add, 0, of)
    return either(_over(total, any_number("count")), _times(total, any_number("share")))


def _layer_norm(one_pass: bool) -> Pattern:
    centred = _subtract(_X, repeated(_mean(_X)))
    variance = _mean(_square(centred))
    if one_pass:
        difference = _subtract(_mean(_square(_X)), _square(_mean(_X)))
        variance = binary(ops.Maximum, difference, number(0))
    return _normalised(centred, variance)


def _normalised(centred: Pattern, variance: Pattern) -> Pattern:
    padded = _add(variance, any_number("epsilon"))
    spread = unary(ops.Sqrt, padded)
    inverse = repeated(either(unary(ops.Rsqrt, padded), _over(number(1), spread)))
    numerator = either(centred, _times(centred, _SCALE))
    return either(
        _times(numerator, inverse),
        _over(numerator, repeated(spread)),
        _times(centred, _times(inverse, _SCALE)),
    )


def _gelu(twice_cdf: Pattern) -> Pattern:
    # Not (x * twice_cdf) / 2, which overflows where gelu does not.
    half = number(0.5)
    return either(_times(_X, _times(twice_cdf, half)), _times(_times(_X, half), twice_cdf))


def _tanh_gelu() -> Pattern:
    cube = _times(_square(_X), _X)
    inner = _times(number(math.sqrt(2 / math.pi)), _add(_X, _times(number(0.044715), cube)))
    return _gelu(_add(number(1), unary(ops.Tanh, inner)))


def _exact_gelu() -> Pattern:
    def scaled(of: Pattern, sign: int) -> Pattern:
        root = sign * math.sqrt(2)
        return either(_times(of, number(1 / root)), _over(of, number(root)))

    by_erfc = unary(ops.Erfc, either(scaled(unary(ops.Negate, _X), 1), scaled(_X, -1)))
    return _gelu(either(by_erfc, _add(number(1), unary(ops.Erf, scaled(_X, 1)))))


def _matched_axis(found: Bindings) -> int:
    long_axes = [axis for axis, size in enumerate(found["x"].shape) if size != 1]
    position: int = found["axis"][0]
    return long_axes[position]


def _norm_op(make: Callable[[float], Op], found: Bindings) -> Op | None:
    length = found["axis"][1]
    divides = found.get("count", length) == length and found.get("share", 1 / length) == 1 / length
    last = _matched_axis(found) == found["x"].type.rank - 1
    usual = divides and last and 0 <= found["epsilon"] < math.inf
    return make(found["epsilon"]) if usual else None


@frozen
class _Formula:
    #: The formula cannot be in a function that has none of these.
    telltales: tuple[type[Op], ...]
    pattern: Pattern
    make_op: Callable[[Bindings], Op | None]
    elements: tuple[ElementType, ...] = (F32, F64)


_PADDED_SOFTMAX = _softmax(_maybe_masked)
_ROOTS = (ops.Rsqrt, ops.Sqrt)
_FORMULAS = (
    _Formula((ops.Exp,), _softmax(), lambda found: ops.Softmax(_matched_axis(found))),
    _Formula(_ROOTS, _layer_norm(False), partial(_norm_op, ops.LayerNorm)),
    _Formula(_ROOTS, _layer_norm(True), partial(_norm_op, partial(ops.LayerNorm, one_pass=True))),
    _Formula((ops.Tanh,), _tanh_gelu(), lambda found: ops.Gelu(approximate=True)),
    _Formula((ops.Erf, ops.Erfc), _exact_gelu(), lambda found: ops.Gelu(approximate=False)),
)
_MEAN_SQUARE = _maybe_in_f32(_mean, _square(_X))
_RMS_NORM = _Formula(
    _ROOTS,
    _normalised(_X, either(_MEAN_SQUARE, binary(ops.Maximum, _MEAN_SQUARE, number(0)))),
    partial(_norm_op, ops.RmsNorm),
    (F16, BF16, F32, F64),
)


def recognize_composites(function: Function) -> Function:
    """Expects a simplified function with no dead code and no common subexpressions."""
    return bottom_up(function, partial(_recognize_here, _FORMULAS, lambda node: True))


def find_rms_norms(function: Function, wanted: Callable[[Node], bool]) -> Function:
    return _recognize_here([_RMS_NORM], wanted, function)


def spelt_out_softmax(value: Value) -> tuple[Value, int, tuple[Value, ...]] | None:
    """In any float type: its operand, its axis, and the masks of both its reductions or of none."""
    for found in _PADDED_SOFTMAX(value, {}):
        masks = tuple(found[name] for name in ("peak_mask", "total_mask") if name in found)
        if len(masks) != 1:
            return found["x"], _matched_axis(found), masks
    return None


def _recognize_here(
    known: Sequence[_Formula], wanted: Callable[[Node], bool], function: Function
) -> Function:
    kinds = {type(node.op) for node in function.nodes}
    if not (formulas := [each for each in known if kinds.intersection(each.telltales)]):
        return function
    build, users, returned = Rebuilder(function), function.users(), set(function.results)

    def recognize(node: Node) -> Value | None:
        for formula in formulas:
            if node.type.element not in formula.elements:
                continue
            for found in formula.pattern(node.result, {}):
                op = formula.make_op(found)
                inputs = [found[name] for name in ("x", "scale") if name in found]
                if op is None or found["x"].element != node.type.element:
                    continue
                if _is_self_contained(node, inputs, users, returned) and wanted(
                    Node(op, (inputs[0],))
                ):
                    return _emit(build, op, node.type.shape, *build.current(inputs))
        return None

    for node in function.nodes:
        build.location = node.location
        if isinstance(node.op, ops.Multiply | ops.Divide) and (whole := recognize(node)):
            build.bind(node.results, [whole])
        else:
            build.keep(node)
    return build.done()


def _emit(
    build: Builder, op: Op, shape: tuple[int, ...], x: Value, scale: Value | None = None
) -> Value:
    result = build.reshape(build.apply(op, x), shape)
    return build.multiply(result, build.reshape(scale, shape)) if scale else result


def _is_self_contained(
    root: Node, inputs: list[Value], users: dict[Value, list[Node]], returned: set[Value]
) -> bool:
    """Whether nothing else, such as a gradient, reads its steps. They would then run twice."""
    steps, pending = {root}, [root]
    while pending:
        for operand in pending.pop().operands:
            source = operand.operands[0] if isinstance(operand.op, ops.Reshape) else operand
            outside = operand in inputs or source in inputs or splat_of(operand) is not None
            if not outside and operand.node not in steps:
                steps.add(operand.node)
                pending.append(operand.node)
    inner = [step.result for step in steps if step is not root]
    return returned.isdisjoint(inner) and all(steps.issuperset(users[value]) for value in inner)
