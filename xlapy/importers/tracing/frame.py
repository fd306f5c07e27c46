"""Works out, on demand, the values that decide shapes. Every importer's one shape evaluator."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

import numpy as np

from xlapy.errors import LimitError
from xlapy.importers.trace import NotKnownError, Trace, current_trace
from xlapy.importers.tracing.numbering import Numbering
from xlapy.importers.tracing.shape_arithmetic import Datum, as_objects, fold, has_data
from xlapy.ir import I32, I64, Array, Builder, Node, TensorType, Value, formulas, ops
from xlapy.ir.numerics import convert
from xlapy.ir.ops.sizes import DataSize, map_sizes, open_sizes_in
from xlapy.ir.sizes import Size, example, formula_of, is_open, is_same, settled, size_of

#: Results with more elements are data, never shape arithmetic.
MAX_FOLDED_ELEMENTS = 4096
#: The most elements of any tensor on the way from constants to a shape.
MAX_KNOWN_SIZE = 1 << 24
#: The most numbers that one op may need at compile time, where they come from inputs or data.
MAX_STATIC_SIZE = 64
#: What a size from data is taken to be until a run says. Few models treat it as a special case.
_GUESSED_SIZE = 67
#: A count that has outgrown its room gets this many times what it needed.
_ROOM_FACTOR = 4
#: Ops with no value at import, and those whose work is not bounded by the size of their results.
_NEVER_FOLDED = (
    ops.Placeholder,
    ops.CustomCall,
    ops.Resharding,
    ops.While,
    ops.Convolution,
    ops.ReduceWindow,
    ops.SelectAndScatter,
)

_Place: TypeAlias = "tuple[Frame, Value]"
#: What the numbers are for: an axis or the like, the length of one, or a place along one.
_Role: TypeAlias = Literal["number", "size", "position"]


class Frame:
    """What is known of the values of the function that `build` makes, in one use of it."""

    def __init__(self, build: Builder, trace: Trace | None = None) -> None:
        self.build, self.trace = build, trace or current_trace()
        #: The values asked about so far: plain arrays, arrays of objects, or None for data.
        self.values: dict[Value, Array | None] = {}
        #: Parameters that always equal a value of another frame.
        self.bindings: dict[Value, _Place] = {}
        #: The position of each parameter that is an input of the model.
        self.inputs: dict[Value, int] = {}
        self._callees: dict[Node, Frame] = {}
        self._numbering = Numbering()
        self._symbols: ChainMap[object, int] = ChainMap()

    def folded(self, value: Value) -> Array | None:
        """Its elements, if they follow from constants and sizes. It fixes and assumes little."""
        array = self._fold(value)
        return None if has_data(array) else array

    def constant(self, value: Value) -> Array | None:
        """Its numbers, if they are the same in every call. Unlike `folded`, it may be large."""
        return self._compute(value, MAX_KNOWN_SIZE, None, None)

    def known(self, value: Value) -> Array:
        """Its numbers. The trace is then right only for the sizes and inputs that give those."""
        if (array := self._fold(value)) is not None and array.dtype != object:
            return array
        if not (value.element.is_integer or value.element.is_bool):
            computed = self._compute(value, MAX_KNOWN_SIZE, int, self.trace.compile_in)
            if computed is None:
                raise NotKnownError
            return computed
        read = bool if value.element.is_bool else int
        numbers = list(map(read, self._resolve(value, "number")))
        return convert(np.array(numbers), value.element).reshape(tuple(map(int, value.shape)))

    def sizes(self, value: Value, *, are_positions: bool = False) -> list[int]:
        """Its integers as sizes, which stay open if they follow from open sizes or from data."""
        return self._resolve(value, "position" if are_positions else "size")

    def count(self, value: Value, bound: int, guess: int | None = None) -> int:
        """The size that an integer scalar gives, which the caller knows is from 0 to `bound`."""
        if (array := self.folded(value)) is not None:
            return as_objects(array).item()  # type: ignore[no-any-return]
        if (key := (self._numbering.of(value), 0)) not in self._symbols:
            number = example(bound) if guess is None else guess
            self._symbols[key] = self._define(value, 0, number, is_guess=True, bound=bound)
        return self._symbols[key]

    def follows_from_inputs(self, value: Value) -> bool:
        """Whether the small inputs of this request give its value, outside any loop or branch."""
        if self.folded(value) is not None:
            return True
        given = self.trace.request.values.get
        found = self._compute(value, MAX_FOLDED_ELEMENTS, example, given)
        return found is not None and not self.trace.depth

    def reserve(self, least: int) -> tuple[int, Callable[[Value], None]]:
        """Room for a count that has no bound, and a function to tell the count once it is made.

        A call whose count is beyond the room runs again, in a program that has more.
        """
        name = self.trace.new_name()
        room = max(least, _ROOM_FACTOR * self.trace.request.measured.get(name, 0))

        def confirm(count: Value) -> None:
            fits = self._define(count, 0, 0, is_guess=False, name=name) <= room
            assert fits

        return room, confirm

    @contextmanager
    def region(self) -> Iterator[None]:
        """While a loop or a branch is built. The sizes that it reads from data end with it."""
        outer, self._symbols = self._symbols, self._symbols.new_child()
        self.trace.depth += 1
        try:
            yield
        finally:
            self._symbols = outer
            self.trace.depth -= 1

    def _resolve(self, value: Value, role: _Role) -> list[int]:
        array = self._fold(value)
        if array is not None and not has_data(array):
            return list(map(settled, as_objects(array).flat))
        may_pin = role == "number" or (role == "size" and self.trace.depth)
        computed = self._compute(value, MAX_KNOWN_SIZE, int if may_pin else None, None)
        if computed is not None:
            return list(as_objects(computed).flat)
        if role == "size" and (computed := self._from_steady_inputs(value)) is not None:
            return list(as_objects(computed).flat)
        if int(value.type.size) > MAX_STATIC_SIZE:
            raise LimitError(f"at most {MAX_STATIC_SIZE} numbers may come from data to a shape")
        elements = (self._unknown(value) if array is None else array).flat
        return [self._read(x, role) if type(x) is Datum else settled(x) for x in elements]

    def _from_steady_inputs(self, value: Value) -> Array | None:
        """Arithmetic on sizes that inputs give is compiled in, as they are, until they vary."""
        request, read = self.trace.request, set[int]()

        def steady(index: int) -> Array | None:
            type_ = request.types[index]
            assert isinstance(type_, TensorType)
            if index in request.varying or not type_.element.is_integer:
                return None
            read.add(index)
            # With no value at hand, compiling it in will ask for one.
            return request.values.get(index, np.ones(type_.shape, type_.dtype))

        # What is summed or searched is data, however small it is.
        computed = self._compute(value, MAX_STATIC_SIZE, None, steady, takes_folds=False)
        for index in read if computed is not None else ():
            self.trace.compile_in(index)
        return computed

    def _read(self, datum: Datum, role: _Role) -> int:
        trace, place = self.trace, (self._numbering.of(datum.value), datum.index)
        if datum.source and role != "position":
            source, index = datum.source
            if role == "number" or source not in trace.request.varying:
                return int(trace.compile_in(source).flat[index]) * datum.scale + datum.offset
        if place not in self._symbols:
            # Symbols must be numbered in the order in which a run reads them.
            is_first = role != "position" and not self._symbols
            if datum.value in self.bindings and (is_first or self._is_read(datum)):
                return self._read_outside(datum, role) * datum.scale + datum.offset
            if trace.depth and role != "position":
                # A region with a frame of its own is never unrolled, so it fixes the inputs.
                read = trace.compile_in if self.bindings else None
                fixed = self._compute(datum.value, MAX_KNOWN_SIZE, int, read)
                if fixed is None:
                    raise NotKnownError
                return int(fixed.flat[datum.index]) * datum.scale + datum.offset
            values = trace.request.values
            found = self._compute(datum.value, MAX_FOLDED_ELEMENTS, example, values.get)
            # A position is guessed to be the first, where a slice of fixed length is whole.
            first = -(example(datum.offset) // (example(datum.scale) or 1))
            guess = {"size": _GUESSED_SIZE, "position": first, "number": 0}[role]
            number = guess if found is None else int(found.flat[datum.index])
            self._symbols[place] = self._define(datum.value, datum.index, number, found is None)
        return self._symbols[place] * datum.scale + datum.offset

    def _is_read(self, datum: Datum) -> bool:
        """Whether it has a symbol already, here or in a frame that this one lies in."""
        if (self._numbering.of(datum.value), datum.index) in self._symbols:
            return True
        outer, value = self.bindings.get(datum.value, (self, None))
        array = None if value is None else outer._fold(value)
        element = None if array is None else array.flat[datum.index]
        return type(element) is Datum and outer._is_read(element)

    def _read_outside(self, datum: Datum, role: _Role) -> int:
        """What a region captures is read before the region, so that both have the one symbol."""
        outer, value = self.bindings[datum.value]
        self.trace.depth -= 1
        try:
            return outer._resolve(value, role)[datum.index]
        finally:
            self.trace.depth += 1

    def _define(
        self,
        value: Value,
        index: int,
        number: int,
        is_guess: bool,
        bound: int | None = None,
        name: str = "",
    ) -> int:
        trace, symbols, build = self.trace, self.trace.symbols, self.build
        if trace.depth and trace.request.unrolls:
            raise NotKnownError
        name = name or trace.new_name()
        low = 0 if bound is not None or value.element.is_bool else -math.inf
        number = trace.request.measured.get(name, number)
        symbol = symbols.new(name, number if bound is None else min(number, example(bound)), low)
        symbols.from_data.add(symbol)
        if bound is not None:
            symbols.atoms[symbol].bound = formula_of(bound, symbols)
        if is_guess and name not in trace.request.measured:
            trace.guessed.add(symbol)
        if self.inputs and not trace.depth:
            trace.top = build
        one = build.slice_axis(build.reshape(value, (value.type.size,)), 0, index, index + 1)
        wide = I32 if value.element.bits < 32 or value.element == I32 else I64
        build.apply_all(DataSize(symbol), build.convert(build.reshape(one, ()), wide))
        return size_of(formulas.atom(symbol), symbols)

    def _compute(
        self,
        value: Value,
        limit: int,
        read_size: Callable[[Size], int] | None,
        read_input: Callable[[int], Array | None] | None,
        *,
        takes_folds: bool = True,
    ) -> Array | None:
        """By each op's own meaning. No size or input is read unless all the rest is at hand."""
        order: list[_Place] = []
        arrays: dict[_Place, Any] = {}
        inputs: dict[_Place, int] = {}
        pending, seen = [((self, value), False)], set[_Place]()
        while pending:
            place, is_ready = pending.pop()
            frame, current = place
            if is_ready:
                order.append(place)
            elif place not in seen:
                seen.add(place)
                held, sources = frame.values.get(current), frame._sources(current, limit)
                if held is not None and held.dtype != object:
                    arrays[place] = held
                elif read_input and current in frame.inputs and _is_small(current):
                    inputs[place] = frame.inputs[current]
                elif (
                    sources is None
                    or not (read_size or _is_fixed(current.op))
                    or (current.op.regions and not takes_folds)
                ):
                    return None
                else:
                    pending += [(place, True), *[(each, False) for each in sources]]
        arrays |= {place: read_input and read_input(index) for place, index in inputs.items()}
        if any(each is None for each in arrays.values()):
            return None
        for frame, current in order:
            if alias := frame._alias(current):
                arrays[frame, current] = arrays[alias]
                continue
            op, operands = map_sizes(current.op, read_size or int), current.operands
            with np.errstate(all="ignore"):
                results = op.compute([arrays[frame, each] for each in operands])
            arrays[frame, current] = np.asarray(results[current.index])
        return arrays[self, value]  # type: ignore[no-any-return]

    def _fold(self, value: Value) -> Array | None:
        pending: list[_Place] = [(self, value)]
        while pending:
            frame, current = pending[-1]
            if current in frame.values:
                pending.pop()
                continue
            is_fixed = _is_fixed(current.any_type)
            sources = frame._sources(current, MAX_FOLDED_ELEMENTS) if is_fixed else None
            if missing := [(owner, x) for owner, x in sources or () if x not in owner.values]:
                pending += missing
            else:
                given = None if sources is None else [owner.values[x] for owner, x in sources]
                frame.values[current] = frame._step(current, given)
        return self.values[value]

    def _step(self, value: Value, operands: Sequence[Array | None] | None) -> Array | None:
        unknown = self._unknown(value) if _is_small(value) and _is_whole(value) else None
        arrays = [each for each in operands or () if each is not None]
        if operands is None or len(arrays) < len(operands):
            return unknown
        if self._alias(value):
            result: Array | None = arrays[0]
        elif any(each.dtype == object for each in arrays) or open_sizes_in(value.op):
            result = fold(value.node, arrays) if len(value.node.results) == 1 else None
        else:
            with np.errstate(all="ignore"):
                return np.asarray(value.op.compute(arrays)[value.index])
        if result is None or result.dtype != object:
            return unknown if result is None else result
        elements: list[Any] = list(map(settled, result.flat))
        if all(type(each) in (int, float) for each in elements):
            return convert(np.array(elements), value.element).reshape(result.shape)
        for index, each in enumerate(elements):
            if each is None:
                elements[index] = Datum(value, index)
            elif type(each) is Datum and self._alias(value):
                # Another function's values cannot be read from this one.
                is_plain = is_same(each.scale, 1) and is_same(each.offset, 0)
                elements[index] = Datum(value, index, source=each.source if is_plain else None)
        return np.array(elements, object).reshape(result.shape)

    def _unknown(self, value: Value) -> Array:
        source, shape = self.inputs.get(value), tuple(map(int, value.shape))
        data = [
            Datum(value, index, source=None if source is None else (source, index))
            for index in range(math.prod(shape))
        ]
        return np.array(data, object).reshape(shape)

    def _sources(self, value: Value, limit: int) -> list[_Place] | None:
        """What it is worked out from, or None if it cannot be."""
        if alias := self._alias(value):
            return [alias]
        node = value.node
        if not isinstance(node.op, ops.Constant):
            inside = (node.op, *[each.op for region in node.op.regions for each in region.walk()])
            if any(isinstance(op, _NEVER_FOLDED) or op.has_effects for op in inside):
                return None
            if any(open_sizes_in(op) for op in inside[1:]):
                return None
            if not all(
                isinstance(x, TensorType) and example(x.size) <= limit for x in node.result_types
            ):
                return None
        return [(self, each) for each in node.operands]

    def _alias(self, value: Value) -> _Place | None:
        """Another value that this one always equals."""
        node, index = value.node, value.index
        if isinstance(node.op, ops.Call | ops.NamedComposite):
            (callee,) = node.op.regions
            if node not in self._callees:
                frame = self._callees[node] = Frame(self.build, self.trace)
                frame.bindings = {p: (self, x) for p, x in zip(callee.parameters, node.operands)}
            return self._callees[node], callee.results[index]
        if isinstance(node.op, ops.While):
            unchanged = node.op.body.results[index] is node.op.body.parameters[index]
            return (self, node.operands[index]) if unchanged else None
        return self.bindings.get(value)


def _is_fixed(held: object) -> bool:
    return not any(map(is_open, open_sizes_in(held)))


def _is_small(value: Value) -> bool:
    type_ = value.any_type
    return isinstance(type_, TensorType) and _is_fixed(type_) and type_.size <= MAX_STATIC_SIZE


def _is_whole(value: Value) -> bool:
    return value.element.is_integer or value.element.is_bool
