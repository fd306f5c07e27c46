"""Routines for processors, and code generators, that have no vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from attrs import evolve

from xlapy.errors import UnsupportedError
from xlapy.ir import I32, Op, ops
from xlapy.kernels import routine as loops
from xlapy.kernels.routine import Address, Register, Routine, Statement, Variable


def unroll_lanes(routine: Routine) -> Routine:
    """The same work on scalars alone, with no `Shuffle`, `LaneNumbers` or `Prefetch` left.

    A matrix unit that one thread runs becomes plain products and sums.
    """
    return evolve(routine, body=_Unroller().block(routine.body))


class _Unroller:
    def __init__(self) -> None:
        self._registers: dict[Register, Sequence[Register]] = {}
        self._variables: dict[Variable, Sequence[Variable]] = {}

    def lanes(self, register: Register) -> Sequence[Register]:
        if register not in self._registers:
            parts = [register]
            if register.lanes > 1 and register.constant is not None:
                parts = [evolve(register, lanes=1)] * register.lanes
            elif register.lanes > 1:
                parts = [Register(register.element) for _ in range(register.lanes)]
            self._registers[register] = parts
        return self._registers[register]

    def _parts(self, variable: Variable) -> Sequence[Variable]:
        if variable not in self._variables:
            self._variables[variable] = [Variable(variable.element) for _ in range(variable.lanes)]
        return self._variables[variable]

    def _addresses(self, address: Address, count: int) -> Iterator[Address]:
        offsets, memory = self.lanes(address.offset), address.memory
        masks = self.lanes(address.mask) if address.mask else [None]
        for lane in range(count):
            shift = address.shift + (lane if len(offsets) == 1 else 0)
            offset, mask = offsets[lane % len(offsets)], masks[lane % len(masks)]
            yield Address(memory, offset, shift, mask, memory.element.itemsize)

    def block(self, body: Sequence[Statement]) -> tuple[Statement, ...]:
        return tuple(part for statement in body for part in self._unroll(statement))

    def _unroll(self, each: Statement) -> Iterator[Statement]:
        lanes = self.lanes
        match each:
            case loops.Calculate():
                # Lanes that compute the same from the same, as those of a spread scalar do, share.
                results: dict[tuple[Register, ...], Register] = {}
                columns = list(zip(*map(lanes, each.operands)))
                for column, result in zip(columns, lanes(each.result)):
                    results.setdefault(column, result)
                self._registers[each.result] = [results[column] for column in columns]
                yield from (loops.Calculate(r, each.op, column) for column, r in results.items())
            case loops.Shuffle():
                sources = [lane for source in each.sources for lane in lanes(source)]
                self._registers[each.result] = [sources[p % len(sources)] for p in each.picks]
            case loops.LaneNumbers():
                numbers = np.arange(each.result.lanes, dtype=np.int32)
                self._registers[each.result] = [Register(I32, 1, np.asarray(n)) for n in numbers]
            case loops.Load():
                addresses = self._addresses(each.address, each.result.lanes)
                yield from map(loops.Load, lanes(each.result), addresses)
            case loops.Store():
                addresses = self._addresses(each.address, each.value.lanes)
                yield from map(loops.Store, addresses, lanes(each.value))
            case loops.Get():
                yield from map(loops.Get, lanes(each.result), self._parts(each.variable))
            case loops.Set():
                yield from map(loops.Set, self._parts(each.variable), lanes(each.value))
            case loops.For():
                start, stop = lanes(each.start)[0], lanes(each.stop)[0]
                yield evolve(each, start=start, stop=stop, body=self.block(each.body))
            case loops.If():
                yield loops.If(lanes(each.condition)[0], self.block(each.body))
            case loops.Barrier():
                yield each
            case loops.Exchange():
                yield evolve(each, value=lanes(each.value)[0])
            case loops.MultiplyAccumulate() if each.unit.threads == 1:
                yield from self._multiply_accumulate(each)
            case loops.MultiplyAccumulate() | loops.LoadFragment():
                raise UnsupportedError("a matrix unit of several threads cannot be unrolled")

    def _multiply_accumulate(self, each: loops.MultiplyAccumulate) -> Iterator[Statement]:
        unit, statements = each.unit, []

        def apply(op: Op, *operands: Register) -> Register:
            statements.append(loops.Calculate(Register(unit.total), op, operands))
            return statements[-1].result

        lhs, rhs = (
            {
                (line, step): apply(ops.Convert(unit.total), lane)
                for line, step, lane in zip(*layout.places[:, 0], self.lanes(factor))
            }
            for factor, layout in ((each.lhs, unit.lhs_layout), (each.rhs, unit.rhs_layout))
        )
        sums = self._registers[each.result] = list(self.lanes(each.total))
        for lane, (row, column) in enumerate(unit.total_layout.places[:, 0].T):
            for step in range(unit.depth):
                term = apply(ops.Multiply(), lhs[row, step], rhs[column, step])
                sums[lane] = apply(ops.Add(), sums[lane], term)
        yield from statements
