"""Pads a whole graph, node by node, and gives the record that the runtime needs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce

from xlapy.ir import I64, Function, Node, TensorType, Type, Value, formulas, ops
from xlapy.ir.formulas import Formula
from xlapy.ir.ops.sizes import DataSize, map_sizes, open_sizes_in
from xlapy.ir.sizes import formula_of, is_open, range_of, settled
from xlapy.ir.symbols import Bounds, Symbols
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.padding import folding, moving
from xlapy.passes.padding.extents import Extents, outgrown
from xlapy.passes.padding.loops import by_loops
from xlapy.passes.padding.scope import Restart, Scope, capacity, pin

_RULES = folding.RULES | moving.RULES
#: A size from data is cut to this, so that no arithmetic on it wraps around.
HUGE = 1 << 40
#: A size from data that a guard keeps to this, or less, needs no capacity of its own.
_TIGHT = 512
#: Positions are i32.
_MAX_CAPACITY = (1 << 31) - 1


def tensor_types(function: Function) -> list[TensorType]:
    """Those that have open sizes, with few repeats."""
    values = (*function.parameters, *[x for node in function.walk() for x in node.results])
    types = (each.any_type for each in values if open_sizes_in(each.any_type))
    return list({_key(x): x for x in types if isinstance(x, TensorType)}.values())


def _key(type_: TensorType) -> object:
    return type_.element, *[getattr(size, "formula", size) for size in type_.shape]


def unbounded_symbols(function: Function, symbols: Symbols) -> set[int]:
    """Those without whose capacities some tensor has none, or only what a loose guard gives it."""
    # A position that is clamped to an input's axis needs no capacity of its own.
    given = [x for x, atom in enumerate(symbols.atoms) if not atom.definition]
    clamped = Bounds(symbols, {x: _MAX_CAPACITY for x in given if x not in symbols.from_data})
    found = set()
    for size in (settled(size) for type_ in tensor_types(function) for size in type_.shape):
        for symbol in symbols.symbols_of(formula := formula_of(size, symbols)):
            atom = symbols.atoms[symbol]
            loose = atom.high if atom.high > _TIGHT else math.inf
            _, high = clamped.of(formula) if symbol in symbols.from_data else range_of(size)
            if atom.bound is None and high >= loose:
                found.add(symbol)
    return found


def pad_to_capacities(
    function: Function,
    symbols: Symbols,
    places: Mapping[tuple[int, int], int],
    limits: Mapping[int, int],
    *,
    is_live: bool = False,
    measures_all: bool = False,
) -> tuple[Function, Extents]:
    """`limits` gives the capacity of each unbounded symbol. It adds to the guards of `symbols`."""
    symbols.move_to("")
    for symbol, limit in limits.items():
        # Each holds for the example, and so becomes a guard that narrows the symbol's range.
        symbols.decide(formulas.constant(limit), formulas.atom(symbol), ">=")
        if not symbols.decide(formulas.atom(symbol), (), ">="):
            symbols.decide(formulas.atom(symbol), formulas.constant(-limit), ">=")
    for size in (size for type_ in tensor_types(function) for size in type_.shape):
        if range_of(size)[1] > _MAX_CAPACITY:
            int(size)
    while True:
        with suppress(Restart):
            return _Padder(symbols, is_live).run(function, places, measures_all)


class _Padder:
    def __init__(self, symbols: Symbols, is_live: bool) -> None:
        self._symbols, self._is_live = symbols, is_live
        self._pinned = len(symbols.pinned)
        self._on_data = self._guards_on_data()
        self._checked: list[str] = []

    def _guards_on_data(self) -> dict[int, list[formulas.Guard]]:
        """Each is checked where the last of its symbols is read."""
        found: dict[int, list[formulas.Guard]] = {}
        for guard in self._symbols.guards:
            if (symbol := self._symbols.last_from_data(guard[0])) >= 0:
                found.setdefault(symbol, []).append(guard)
        return found

    def run(
        self, function: Function, places: Mapping[tuple[int, int], int], measures_all: bool
    ) -> tuple[Function, Extents]:
        symbols, scope = self._symbols, Scope(self._symbols, self._is_live)
        appends, types = _appends(function), list(map_sizes(function.parameter_types, capacity))
        for source, target in appends.items():
            types[source] = moving.joined_type(function.results[target].node)
        self._enter(scope, function, types)
        results, shapes = [], {}
        for at, result in enumerate(function.results):
            sizes = [size for size in open_sizes_in(result.any_type) if is_open(size)]
            if sizes and not isinstance(result.any_type, TensorType):
                pin(sizes)
            if sizes:
                shapes[at] = tuple(formula_of(settled(x), symbols) for x in result.shape)
            is_appended = at in appends.values()
            results.append(
                scope.mark(scope.values[result], result.shape)
                if is_appended
                else scope.marked(result)
            )
        dimensions = [each for shape in shapes.values() for each in shape]
        for symbol in sorted(set(symbols.closure(dimensions)) & symbols.from_data):
            scope.leaf(formulas.atom(symbol))
        if self._guards_on_data() != self._on_data:
            raise Restart
        guards = [
            x for x in symbols.guards if symbols.last_from_data(x[0]) in (-1, *scope.measured)
        ]
        needed = symbols.closure([*dimensions, *[guard[0] for guard in guards], *scope.captures])
        measures = [each for each in scope.measured if measures_all or each in needed]
        scope.build.name = function.name
        padded = eliminate_dead_code(
            scope.build.finish(*results, *[scope.measured[each] for each in measures])
        )
        used = {*padded.results, *[operand for node in padded.nodes for operand in node.operands]}
        lengths = {formula: value for formula, value in scope.captures.items() if value in used}
        extents = Extents(
            types=tuple(types),
            places=dict(places),
            steps=tuple((x, made) for x in needed if (made := symbols.atoms[x].definition)),
            guards=tuple(guards),
            lengths=tuple(lengths),
            measures={symbols.atoms[each].name: each for each in measures},
            checked=tuple(self._checked),
            shapes=shapes,
            appends=appends,
        )
        return _with_parameters(padded, list(lengths.values())), extents

    def _enter(self, scope: Scope, function: Function, types: Sequence[Type]) -> None:
        for parameter, type_ in zip(function.parameters, types, strict=True):
            assert isinstance(parameter.op, ops.Placeholder)
            scope.build.location = parameter.node.location
            scope.values[parameter] = scope.build.parameter(type_, parameter.op.label)
        self._add_nodes(scope, function)

    def _add_nodes(self, scope: Scope, function: Function) -> None:
        outer = scope.build.location
        for node in function.nodes:
            scope.build.location = node.location or outer
            scope.values.update(zip(node.results, self._node(scope, node), strict=True))
        scope.build.location = outer

    def _node(self, scope: Scope, node: Node) -> Sequence[Value]:
        op, operands = node.op, list(map(scope.get, node.operands))
        if isinstance(op, DataSize):
            return self._measure(scope, op.symbol, *operands)
        if any(map(_holds_sizes, op.regions)):
            return self._control(scope, node)
        if not (sizes := open_sizes_in((op, *node.operand_types, *node.result_types))):
            return scope.build.apply_all(op, *operands)
        op = map_sizes(op, settled)
        if not any(map(is_open, sizes)):
            return scope.build.apply_all(op, *operands)
        self._symbols.move_to(scope.build.location or node.op.name)
        outcome = _RULES.get(type(op), by_loops)(scope, node, op, operands)
        if len(self._symbols.pinned) != self._pinned:
            raise Restart
        if isinstance(outcome, Function):
            return self._inline(scope, outcome, node)
        return [outcome] if isinstance(outcome, Value) else outcome

    def _inline(self, scope: Scope, function: Function, node: Node) -> list[Value]:
        scope.values.update(zip(function.parameters, [scope.values[x] for x in node.operands]))
        self._add_nodes(scope, function)
        return [scope.values[result] for result in function.results]

    def _measure(self, scope: Scope, symbol: int, value: Value) -> tuple[()]:
        build, name = scope.build, self._symbols.atoms[symbol].name
        is_cut = value.element == I64 and self._symbols.atoms[symbol].bound is None
        scope.measured[symbol] = (
            build.minimum(build.maximum(value, -HUGE), HUGE) if is_cut else value
        )
        if guards := self._on_data.get(symbol):
            self._checked.append(name)
            holds = reduce(build.and_, map(scope.holds, guards))
            build.apply_all(ops.Check(outgrown(name)), holds, value)
        return ()

    def _control(self, scope: Scope, node: Node) -> Sequence[Value]:
        """A loop or a branch takes the lengths that it needs as further operands."""
        op, inner = node.op, list[Scope]()
        if not isinstance(op, ops.While | ops.Case | ops.NamedComposite):
            return self._inline(scope, op.regions[0], node)
        originals = node.operands[isinstance(op, ops.Case) :]
        types = map_sizes(tuple(each.any_type for each in originals), capacity)
        for region in op.regions:
            inner.append(Scope(self._symbols, self._is_live, scope))
            self._enter(inner[-1], region, types)
        wanted = map_sizes(node.result_types, capacity)
        results = [
            [_fitted(each, x, type_) for x, type_ in zip(region.results, wanted)]
            if region is not getattr(op, "condition", None)
            else [each.values[region.results[0]]]
            for each, region in zip(inner, op.regions)
        ]
        captured: list[Formula] = list(dict.fromkeys(x for each in inner for x in each.captures))
        if captured and isinstance(op, ops.NamedComposite):
            return self._inline(scope, op.body, node)
        regions: list[Function] = []
        for each, given in zip(inner, results):
            lengths = list(map(each.leaf, captured))
            passed_on = lengths if isinstance(op, ops.While) and regions else ()
            regions.append(_with_parameters(each.build.finish(*given, *passed_on), lengths))
        operands = [*map(scope.marked, node.operands), *map(scope.leaf, captured)]
        return scope.build.apply_all(op.with_regions(regions), *operands)[: len(node.results)]


def _fitted(scope: Scope, result: Value, type_: Type) -> Value:
    """State that is only passed through gets no mark, so that it is still seen to be that."""
    value = scope.values[result]
    if not isinstance(type_, TensorType) or (
        value in scope.build.parameters and value.type == type_
    ):
        return value
    return scope.mark(scope.fit(value, type_.shape), result.shape)


def _with_parameters(function: Function, more: Sequence[Value]) -> Function:
    return Function(function.name, (*function.parameters, *more), function.nodes, function.results)


def _holds_sizes(function: Function) -> bool:
    nodes = (*[each.node for each in function.parameters], *function.walk())
    return any(isinstance(x.op, DataSize) or open_sizes_in(x.op) for x in nodes)


def _appends(function: Function) -> dict[int, int]:
    """The inputs that a result is a longer copy of, as a key-value cache is."""
    found: dict[int, int] = {}
    positions = {parameter: at for at, parameter in enumerate(function.parameters)}
    for at, result in enumerate(function.results):
        op, first = result.op, next(iter(result.operands), None)
        if not (isinstance(op, ops.Concatenate) and first in positions):
            continue
        # A result of fixed size is not trimmed, so it cannot have the input's spare room.
        if is_open(first.shape[op.axis]) and is_open(result.shape[op.axis]):
            found.setdefault(positions[first], at)
    return found
