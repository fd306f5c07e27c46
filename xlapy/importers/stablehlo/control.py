"""Converters for loops, branches, calls and composites. Captures become operands here."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

import attrs

from xlapy.importers.stablehlo import chlo
from xlapy.importers.stablehlo.bounded import bounded_axes
from xlapy.importers.stablehlo.carried import Carried
from xlapy.importers.stablehlo.frozen_attributes import freeze
from xlapy.importers.stablehlo.nested_attributes import read_nested, read_quantized_op
from xlapy.importers.stablehlo.scope import is_read_inside, run_converter, with_outer_sizes
from xlapy.importers.stablehlo.site import Converted, Converter, Site
from xlapy.ir import BOOL, I32, Builder, Function, TensorType, Value, ops
from xlapy.ir.sizes import example, is_same, maximum
from xlapy.text.spelling import composite_class
from xlapy.text.syntax import Block, OpenTensorType, Operation, SourceError, admits


def _while(site: Site, *start: Value) -> Converted:
    scope, blocks = site.scope, site.blocks(2)
    returned = blocks[1].operations[-1].operands
    pairs = enumerate(zip(blocks[1].arguments, returned, start))
    unchanging = [index for index, (argument, result, _) in pairs if argument is result]
    carried = _changing_sizes(site, start, unchanging)
    state, captures = carried.pack(site.build, start), scope.passed_captures(blocks)
    condition, body = [
        scope.control_region(each, state, captures, unchanging, carried) for each in blocks
    ]
    body = _packing(body, carried)
    results = body.results + body.parameters[len(state) :]
    op = ops.While(condition, Function(body.name, body.parameters, body.nodes, results))
    captured = [scope.values[variable] for variable in captures]
    return carried.unpack(scope.frame, site.build.apply_all(op, *state, *captured)[: len(state)])


def _changing_sizes(site: Site, start: Sequence[Value], unchanging: Sequence[int]) -> Carried:
    """The bounded axes of a loop's state that a step may give another size."""
    body, bounds = site.op.regions[1], dict[tuple[int, int], int]()
    if not site.scope.translator.source.has_bounds:
        return Carried()
    is_resized = site.scope.translator.reads_sizes(body)
    for at, (value, *declared) in enumerate(
        zip(start, body.arguments, body.operations[-1].operands)
    ):
        for axis, bound in (pair for each in declared for pair in bounded_axes(each.type).items()):
            site.require(axis < value.type.rank, f"state {at} has too few axes")
            if at not in unchanging and (is_resized or is_same(value.shape[axis], bound)):
                bounds[at, axis] = bound
    return Carried(bounds, [example(start[at].shape[axis]) for at, axis in bounds])


def _packing(region: Function, carried: Carried) -> Function:
    if not carried.bounds:
        return region
    return Builder.trace(
        region.parameter_types, lambda build, *x: carried.pack(build, build.inline(region, *x))
    )


def _only_call(block: Block) -> Operation | None:
    """The call, if the block does nothing but return its results."""
    first, last = block.operations[0], block.operations[-1]
    alone = len(block.operations) == 2 and not block.arguments
    return first if alone and first.name == "func.call" and first.results == last.operands else None


def _branch(site: Site, index: Value, blocks: Sequence[Block]) -> Converted:
    """A branch that the sizes rule out need not fit them."""
    scope = site.scope
    chosen = site.known(index) if scope.translator.folds_branches else None
    if chosen is None:
        return _all_branches(site, index, blocks)
    if chosen.dtype == object:
        with suppress(SourceError):
            return _all_branches(site, index, blocks)
    number = int(scope.frame.known(index))
    return scope.inline(blocks[number if 0 <= number < len(blocks) else -1], ())


def _all_branches(site: Site, index: Value, blocks: Sequence[Block]) -> Converted:
    scope = site.scope
    calls = [call for call in map(_only_call, blocks) if call is not None]
    is_printed = len(calls) == len(blocks) and len({call.operands for call in calls}) == 1
    if is_printed and not scope.translator.source.has_bounds:
        # The printer's form, which keeps the order of the captures and those that go unused.
        captured = [scope.values[variable] for variable in calls[0].operands]
        branches = [scope.instantiate(Site(scope, c).callee("callee"), captured) for c in calls]
    else:
        captures = scope.passed_captures(blocks)
        captured = [scope.values[variable] for variable in captures]
        branches = [scope.control_region(block, (), captures) for block in blocks]
    carried = _differing_sizes(site, branches)
    branches = [with_outer_sizes(_packing(each, carried)) for each in branches]
    return carried.unpack(scope.frame, site.build.apply_all(ops.Case(branches), index, *captured))


def _differing_sizes(site: Site, branches: Sequence[Function]) -> Carried:
    """The open axes of the results that are not the same whichever branch runs."""
    bounds = {}
    for at, (result, *given) in enumerate(zip(site.op.results, *[x.results for x in branches])):
        declared, written = result.type, bounded_axes(result.type)
        if not isinstance(declared, OpenTensorType) or not all(
            admits(declared, x.any_type) for x in given
        ):
            continue
        for axis, sizes in enumerate(zip(*[each.shape for each in given])):
            is_outer = not any(map(is_read_inside, branches, sizes))
            is_one_size = is_outer and all(is_same(size, sizes[0]) for size in sizes)
            if not is_one_size and (axis in written or is_outer):
                bounds[at, axis] = written.get(axis, reduce(maximum, sizes))
    return Carried(bounds, list(map(example, bounds.values())))


def _case(site: Site, index: Value) -> Converted:
    site.require(index.type == TensorType((), I32), "the index must be an i32 scalar (I1)")
    site.require(bool(site.op.regions), "it needs at least one branch (C1)")
    return _branch(site, index, site.op.regions)


def _if(site: Site, predicate: Value) -> Converted:
    site.require(predicate.type == TensorType((), BOOL), "the predicate must be an i1 scalar (I1)")
    return _branch(site, site.build.convert(predicate, I32), site.blocks(2)[::-1])


def _call(site: Site, *operands: Value) -> Converted:
    return site.scope.call(site.callee("callee"), operands)


def _composite(site: Site, *operands: Value) -> Converted:
    name, callee = site.get("name", str), site.callee("decomposition")
    attributes = site.get("composite_attributes", dict, {})
    inner = site.with_attributes(attributes)
    is_opaque = "xlapy.opaque" in site.op.attributes
    if not is_opaque and (converter := chlo.WRAPPED.get(name)):
        return run_converter(converter, inner, operands)
    op_class = None if is_opaque else composite_class(name)
    if op_class is None or op_class is ops.NamedComposite or not hasattr(op_class, "result_type"):
        if site.scope.translator.source.has_bounds:
            return site.scope.call(callee, operands)
        body = site.scope.instantiate(callee, operands)
        return site.build.apply_all(ops.NamedComposite(name, freeze(attributes), body), *operands)
    declared = [argument.type for argument in callee.body.arguments]
    types = [operand.any_type for operand in operands]
    fits = len(declared) == len(types) and all(map(admits, declared, types))
    site.require(fits, f"its operands do not match the arguments of @{callee.name} (C3)")
    if op_class in (ops.Quantized, ops.QuantizeLinear):
        return site.build.apply_all(read_quantized_op(inner, op_class), *operands)
    if op_class.region_fields == ("body",):
        regions = {"body": site.scope.instantiate(callee, operands)}
    else:
        regions = _called_regions(site, op_class.region_fields)
    names = [field.name for field in attrs.fields(op_class)]
    given = {key: value for key, value in attributes.items() if key in names}
    values = {key: read_nested(site, value) or freeze(value) for key, value in given.items()}
    op = site.with_attributes(values).make(op_class, **regions)
    return site.build.apply_all(op, *operands)


def _called_regions(site: Site, names: Sequence[str]) -> dict[str, Function]:
    symbols = site.get("called_computations", tuple, ())
    site.require(len(symbols) == len(names), f"it needs {len(names)} called_computations")
    callees = [site.with_attributes({"callee": symbol}).callee("callee") for symbol in symbols]
    return dict(zip(names, map(site.scope.scalar_function, callees)))


def _infeed(site: Site, token: Value) -> Converted:
    return site.build.apply_all(ops.Infeed(site.result_types()[:-1]), token)


CONVERTERS: dict[str, Converter] = {
    "func.call": _call,
    "stablehlo.case": _case,
    "stablehlo.composite": _composite,
    "stablehlo.if": _if,
    "stablehlo.infeed": _infeed,
    "stablehlo.while": _while,
}
