"""Renders routines as kernels in a dialect of C.

A register may have more lanes than the dialect's vectors, or the dialect may have none. So each
register is a list of terms of equal width, and each statement is written once for each of them.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from xlapy.codegen.c.accesses import Accesses, Place, Region
from xlapy.codegen.c.arithmetic import Arithmetic
from xlapy.codegen.c.dialect import C99, Dialect
from xlapy.codegen.c.text import Term, Text, fill, held_as, word
from xlapy.errors import UnsupportedError, XlapyError
from xlapy.ir import BOOL, U8, Array, ElementType, Op, ops
from xlapy.kernels import routine as loops
from xlapy.kernels.routine import Address, Memory, Register, Routine, Statement, Variable
from xlapy.kernels.scalar import FusibleProduct


def render_c(routines: Mapping[str, Routine], dialect: Dialect = C99) -> str:
    """A source file with a kernel for each routine, which takes its `used_operands` in order."""
    declarations: dict[str, str] = {}
    kernels = []
    for name, routine in routines.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise XlapyError(f"{name!r} cannot name a kernel in C")
        try:
            kernels.append(_Renderer(routine, Text(dialect, declarations)).kernel(name))
        except UnsupportedError as error:
            raise UnsupportedError(f"kernel {name}: {error}") from None
    parts = dialect.prelude.strip("\n"), "\n".join(declarations.values()), *kernels
    return "\n\n".join(filter(None, parts)) + "\n"


class _Renderer:
    def __init__(self, routine: Routine, text: Text) -> None:
        self.routine, self.text, self.dialect = routine, text, text.dialect
        self.arithmetic = Arithmetic(text)
        self.accesses = Accesses(self.arithmetic)
        self.regions: dict[Memory, Region] = {}
        self.values: dict[Register | Variable, Sequence[Term]] = {}

    def kernel(self, name: str) -> str:
        routine, dialect, text = self.routine, self.dialect, self.text
        if routine.threads > 1 and not (dialect.thread and dialect.barrier):
            problem = "but the dialect has no `thread` and `barrier`"
            raise UnsupportedError(f"it has {routine.threads} threads, {problem}")
        parameters = self._declare_operands()
        self._declare_local_memories()
        thread = dialect.thread if routine.threads > 1 else "0"
        for register, number in ((routine.task, dialect.task), (routine.thread, thread)):
            model = Term("", register.element, 1, register.element)
            self.values[register] = [text.define(model, f"({text.type(model.held)})({number})")]
        sets = (x for x in loops.all_statements(routine.body) if isinstance(x, loops.Set))
        for variable in dict.fromkeys(each.variable for each in sets):
            width = self._width(variable.lanes)
            starts = range(0, variable.lanes, width)
            self.values[variable] = [text.declare(variable.element, width) for _ in starts]
        self._block(routine.body)
        launch = {"tasks": routine.tasks, "threads": routine.threads}
        return fill(dialect.kernel, name=name, parameters=parameters, body=text.finish(), **launch)

    def _add_region(self, memory: Memory, element: ElementType, *, is_local: bool) -> Region:
        held = U8 if element.is_bool else held_as(element)
        space = self.dialect.local_space if is_local else self.dialect.global_space
        self.regions[memory] = Region(f"m{len(self.regions)}", held, memory.size, space, is_local)
        return self.regions[memory]

    def _declare_operands(self) -> str:
        """Gives the kernel's parameters."""
        dialect, parameters = self.dialect, []
        used = [self.routine.operands[number] for number in self.routine.used_operands()]
        integers = {(x.size, x.element.bits) for x in used if x.element.is_integer}
        for number, memory in enumerate(used):
            # An output may take over an input of its size, and C lets no float alias an integer.
            element = memory.element
            may_alias = element.is_float and (memory.size, element.bits) in integers
            region = self._add_region(
                memory, word(element) if may_alias else element, is_local=False
            )
            type_ = self.text.type(region.held)
            pointer = f"{region.space} {type_} *".lstrip()
            address = fill(dialect.operand, number=number, alignment=memory.alignment)
            self.text.line(f"{pointer}{region.name} = ({pointer})({address})", region.name)
            if dialect.parameter:
                fields = {"number": number, "type": type_, "space": region.space}
                parameters.append(fill(dialect.parameter, **fields).strip())
        return ", ".join(parameters) or "void"

    def _declare_local_memories(self) -> None:
        for memory, offset in self.routine.local_offsets()[0].items():
            region = self._add_region(memory, memory.element, is_local=True)
            declaration = fill(
                self.dialect.local,
                space=region.space,
                type=self.text.type(region.held),
                name=region.name,
                size=max(memory.size, 1),
                alignment=memory.alignment,
                offset=offset,
            )
            self.text.line(declaration.strip(), region.name)

    # Registers

    def _width(self, lanes: int) -> int:
        return math.gcd(lanes, self.dialect.vectors.lanes) if self.dialect.vectors else 1

    def _constant(self, lanes: Array) -> list[Term]:
        return [self.text.constant(part) for part in lanes.reshape(-1, self._width(len(lanes)))]

    def _terms(self, register: Register) -> Sequence[Term]:
        if register not in self.values:
            assert register.constant is not None
            width = self._width(register.lanes)
            term = self.text.constant(register.constant.reshape(1).repeat(width))
            self.values[register] = [term] * (register.lanes // width)
        return self.values[register]

    def _scalar(self, register: Register) -> Term:
        return self._terms(register)[0]

    def _calculate(self, op: Op, *operands: Sequence[Term]) -> list[Term]:
        # The terms of a scalar that was spread are all one, and so are their results.
        columns = list(zip(*operands))
        results = {each: self.arithmetic.calculate(op, *each) for each in dict.fromkeys(columns)}
        return [results[column] for column in columns]

    def _pick(self, terms: Sequence[Term], picks: Iterable[int]) -> list[Term]:
        lanes = [(term, lane) for term in terms for lane in range(term.lanes)]
        chosen = [lanes[pick % len(lanes)] for pick in picks]
        width = self._width(len(chosen))
        groups = [tuple(chosen[start : start + width]) for start in range(0, len(chosen), width)]
        results = {group: self.arithmetic.gather_lanes(group) for group in dict.fromkeys(groups)}
        return [results[group] for group in groups]

    # Statements

    def _block(self, body: Iterable[Statement]) -> None:
        text, values, terms = self.text, self.values, self._terms
        for each in body:
            match each:
                case loops.Calculate():
                    values[each.result] = self._calculate(each.op, *map(terms, each.operands))
                case loops.Shuffle():
                    sources = [term for source in each.sources for term in terms(source)]
                    values[each.result] = self._pick(sources, each.picks)
                case loops.LaneNumbers():
                    values[each.result] = self._constant(np.arange(each.result.lanes, dtype="i4"))
                case loops.Load():
                    values[each.result] = self._load(each.address, each.result.lanes)
                case loops.Store():
                    places = self._places(each.address, each.value.lanes)
                    for place, value in zip(places, terms(each.value)):
                        self.accesses.store(place, self._as_stored(value, place.region))
                case loops.Prefetch():
                    self.accesses.prefetch(next(self._places(each.address, 1)))
                case loops.Get():
                    values[each.result] = [text.copy(term) for term in values[each.variable]]
                case loops.Set():
                    for variable, value in zip(values[each.variable], terms(each.value)):
                        held = text.mask(value, variable.held) if value.element.is_bool else value
                        text.line(f"{variable.text} = {held.text}", variable.text)
                case loops.For():
                    self._loop(each)
                case loops.If():
                    with text.block(f"if ({self._scalar(each.condition).text})"):
                        self._block(each.body)
                case loops.Barrier():
                    if self.routine.threads > 1:
                        text.line(str(self.dialect.barrier))
                case loops.Exchange():
                    values[each.result] = [self._exchange(each)]
                case loops.MultiplyAccumulate():
                    values[each.result] = self._multiply_accumulate(each)
                case loops.LoadFragment():
                    values[each.result] = self._load_fragment(each)

    def _loop(self, loop: loops.For) -> None:
        name, element = self.text.fresh(), loop.counter.element
        self.values[loop.counter] = [Term(name, element, 1, element)]
        start, stop = self._scalar(loop.start).text, self._scalar(loop.stop).text
        trips = max(loop.trips, 0)
        probability = f"{min(trips / (trips + 1), 0.999):.3f}f"
        test = fill(self.dialect.loop_test, f"{name} < {stop}", probability=probability)
        header = f"for ({self.text.type(element)} {name} = {start}; {test}; ++{name})"
        with self.text.block(header):
            self._block(loop.body)

    def _exchange(self, each: loops.Exchange) -> Term:
        if not (template := self.dialect.exchange):
            raise UnsupportedError("the machine has subgroups, but the dialect has no `exchange`")
        value = self._scalar(each.value)
        return self.text.call(template, value.element, 1, value, distance=each.distance)

    # Memory

    def _places(self, address: Address, lanes: int) -> Iterator[Place]:
        region, width = self.regions[address.memory], self._width(lanes)
        offsets = self._terms(address.offset)
        masks = self._terms(address.mask) if address.mask else [None]
        for number in range(lanes // width):
            skipped = number * width if address.offset.lanes == 1 else 0
            alignment = math.gcd(address.alignment, skipped * region.held.itemsize)
            offset, mask = offsets[number % len(offsets)], masks[number % len(masks)]
            yield Place(region, offset, address.shift + skipped, mask, alignment)

    def _load(self, address: Address, lanes: int) -> list[Term]:
        places, width = self._places(address, lanes), self._width(lanes)
        return self._as_loaded([self.accesses.load(x, width) for x in places], address.memory)

    def _as_loaded(self, terms: Sequence[Term], memory: Memory) -> list[Term]:
        element = memory.element
        return self._calculate(
            ops.Convert(BOOL) if element.is_bool else ops.Bitcast(element), terms
        )

    def _as_stored(self, value: Term, region: Region) -> Term:
        if value.element.is_bool:
            return self.arithmetic.calculate(ops.Convert(U8), value)
        return self.text.bitcast(value, region.held)

    # Matrix units

    def _multiply_accumulate(self, each: loops.MultiplyAccumulate) -> list[Term]:
        unit, text = each.unit, self.text
        lhs, rhs, total = map(self._terms, (each.lhs, each.rhs, each.total))
        if template := self.dialect.matrix_units.get(unit):
            result, count = text.fresh(), each.result.lanes
            text.line(f"{text.type(unit.total)} {result}[{count}]", result)
            text.line(fill(template, *map(self._array, (lhs, rhs, total)), result=result), result)
            lanes = [Term(f"{result}[{n}]", unit.total, 1, unit.total) for n in range(count)]
            return self._pick(lanes, range(count))
        if unit.threads > 1:
            raise UnsupportedError(f"the dialect does not spell the matrix unit {unit.name}")
        sides = []
        for factor, layout, lines in zip(
            (lhs, rhs), (unit.lhs_layout, unit.rhs_layout), unit.total_layout.places[:, 0]
        ):
            lane_of = {(line, step): n for n, (line, step) in enumerate(layout.places[:, 0].T)}
            picks = ([lane_of[line, step] for line in lines] for step in range(unit.depth))
            widen = ops.Convert(unit.total)
            sides.append([self._calculate(widen, self._pick(factor, lanes)) for lanes in picks])
        for factors in zip(*sides):
            total = self._calculate(ops.Add(), total, self._calculate(FusibleProduct(), *factors))
        return list(total)

    def _array(self, terms: Sequence[Term]) -> str:
        text, name = self.text, self.text.fresh()
        lanes = [text.lane(term, lane).text for term in terms for lane in range(term.lanes)]
        text.line(f"{text.type(terms[0].held)} {name}[] = {{{', '.join(lanes)}}}", name)
        return name

    def _load_fragment(self, load: loops.LoadFragment) -> list[Term]:
        """Its plain meaning: each thread loads the elements that its lanes hold."""
        layout, calculate, like = load.layout, self.arithmetic.calculate, self.text.like
        pitches = (1, load.pitch) if load.transposed else (load.pitch, 1)
        corner = next(self._places(load.address, 1))
        offset = corner.offset
        thread = calculate(ops.Convert(offset.element), self._scalar(self.routine.thread))
        for radix, *steps in layout.threads:
            digit = calculate(ops.Remainder(), thread, like(offset, radix))
            distance = calculate(ops.Multiply(), digit, like(offset, int(np.dot(pitches, steps))))
            offset = calculate(ops.Add(), offset, distance)
            thread = calculate(ops.Divide(), thread, like(offset, radix))
        region = corner.region
        shifts = (np.dot(pitches, layout.places[:, 0]) + corner.shift).tolist()
        places = [Place(region, offset, shift, None, region.held.itemsize) for shift in shifts]
        lanes = self._as_loaded([self.accesses.load(x, 1) for x in places], load.address.memory)
        return self._pick(lanes, range(len(lanes)))
