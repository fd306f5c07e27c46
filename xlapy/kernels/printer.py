"""Kernels and routines as text, for people to read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from attrs import astuple

from xlapy.ir import Op, ops
from xlapy.kernels import routine as loops
from xlapy.kernels.index import Atom, Axis, Guard, Index, Modulo, Quotient
from xlapy.kernels.kernel import (
    Apply,
    Expr,
    Holds,
    IndexValue,
    Kernel,
    Literal,
    Lookup,
    Provided,
    Read,
    Reduced,
    Reduction,
    Write,
)
from xlapy.kernels.routine import Address, Memory, Register, Routine, Statement, Variable


def print_routine(routine: Routine) -> str:
    """Its memories, then one line for each statement. `f32x4` is a vector of four lanes."""
    return "\n".join([*RoutineText(routine).lines, ""])


def print_kernel(kernel: Kernel) -> str:
    """Its axes, then one line for each expression, after those that it needs."""
    return "\n".join([*_KernelText(kernel).lines, ""])


def _op(op: Op) -> str:
    """The result's type already shows what a conversion converts to."""
    attributes = () if isinstance(op, ops.Convert | ops.Bitcast) else astuple(op, recurse=False)
    shown = [str(each) for each in attributes if each is not False]
    return f"{op.name}({', '.join(shown)})" if shown else op.name


class RoutineText:
    def __init__(self, routine: Routine) -> None:
        self.lines = [f"routine of {routine.tasks} tasks, {routine.threads} threads in each {{"]
        #: Each statement's line, counted from 1.
        self.numbers: dict[Statement, int] = {}
        self.memories: dict[Memory, str] = {}
        self._names: dict[Register | Variable, str] = {}
        self._given = {routine.task: "%task", routine.thread: "%thread"}
        for kind, memories in (("operand", routine.operands), ("local", routine.local_memories)):
            for number, memory in enumerate(memories):
                name = self.memories[memory] = f"{kind}{number}"
                self.lines.append(
                    f"  {name}: {memory.element}[{memory.size}] align {memory.alignment}"
                )
        self._block(routine.body, "  ")
        self.lines.append("}")

    def _block(self, body: Sequence[Statement], indent: str) -> None:
        for statement in body:
            self.lines.append(indent + self._statement(statement))
            self.numbers[statement] = len(self.lines)
            if isinstance(statement, loops.For | loops.If):
                self._block(statement.body, indent + "  ")
                self.lines.append(indent + "}")

    def name(self, value: Register | Variable) -> str:
        if isinstance(value, Register) and value.constant is not None:
            return str(value.constant)
        if isinstance(value, Register) and value in self._given:
            return self._given[value]
        sign = "%" if isinstance(value, Register) else "$"
        return self._names.setdefault(value, f"{sign}{len(self._names)}")

    def _typed(self, value: Register | Variable) -> str:
        return f"{self.name(value)}: {value.element}" + f"x{value.lanes}" * (value.lanes > 1)

    def _address(self, address: Address) -> str:
        shift = f" {'-' if address.shift < 0 else '+'} {abs(address.shift)}" * bool(address.shift)
        mask = f" if {self.name(address.mask)}" if address.mask else ""
        memory = self.memories.get(address.memory, "undeclared")
        return f"{memory}[{self.name(address.offset)}{shift}] align {address.alignment}{mask}"

    def _statement(self, each: Statement) -> str:
        name, typed = self.name, self._typed
        match each:
            case loops.Calculate():
                return (
                    f"{typed(each.result)} = {_op(each.op)} {', '.join(map(name, each.operands))}"
                )
            case loops.Shuffle():
                sources = ", ".join(map(name, each.sources))
                return f"{typed(each.result)} = shuffle {sources} {list(each.picks)}"
            case loops.LaneNumbers():
                return f"{typed(each.result)} = lane_numbers"
            case loops.Load():
                return f"{typed(each.result)} = load {self._address(each.address)}"
            case loops.Store():
                return f"store {typed(each.value)} to {self._address(each.address)}"
            case loops.Prefetch():
                return f"prefetch {self._address(each.address)}"
            case loops.Get():
                return f"{typed(each.result)} = {name(each.variable)}"
            case loops.Set():
                return f"{typed(each.variable)} = {name(each.value)}"
            case loops.For():
                return f"for {name(each.start)} <= {name(each.counter)} < {name(each.stop)} {{"
            case loops.If():
                return f"if {name(each.condition)} {{"
            case loops.Barrier():
                return "barrier"
            case loops.Exchange():
                return f"{typed(each.result)} = exchange {name(each.value)} xor {each.distance}"
            case loops.MultiplyAccumulate():
                operands = ", ".join(map(name, (each.lhs, each.rhs, each.total)))
                return f"{typed(each.result)} = multiply_accumulate({each.unit.name}) {operands}"
            case loops.LoadFragment():
                lines = f"pitch {each.pitch}" + " transposed" * each.transposed
                return f"{typed(each.result)} = load_fragment {self._address(each.address)} {lines}"


class _KernelText:
    def __init__(self, kernel: Kernel) -> None:
        folded = dict.fromkeys(axis for each in kernel.reductions for axis in each.axes)
        self._axes = {axis: f"i{number}" for number, axis in enumerate(kernel.axes)}
        self._axes |= {axis: f"k{number}" for number, axis in enumerate(folded)}
        self._names: dict[Expr, str] = {}
        self._count = 0
        lines = [f"  {line}" for line in self._body(kernel)]
        self.lines = [f"kernel over {self._ranges(kernel.axes)} {{", *lines, "}"]

    def _ranges(self, axes: Sequence[Axis]) -> str:
        ends = (self._index(x.length or Index.of(x.extent)) for x in axes)
        ranges = (
            f"{self._axes[x]} < {end}" + " in order" * x.ordered for x, end in zip(axes, ends)
        )
        return ", ".join(ranges) or "one point"

    def _body(self, kernel: Kernel) -> Iterator[str]:
        # A chain of expressions may be longer than Python's stack is deep.
        pending = [need for write in reversed(kernel.writes) for need in reversed(write.needs)]
        lengths = (leaf for x in self._axes if x.length for leaf in x.length.leaves())
        pending += [leaf.value for leaf in lengths if isinstance(leaf, Lookup)]
        while pending:
            expr = pending[-1]
            needs = expr.needs
            if isinstance(expr, Reduced):
                needs = (*expr.reduction.initial, *expr.reduction.inputs)
            if missing := [each for each in needs if each not in self._names]:
                pending += reversed(missing)
            elif pending.pop() in self._names:
                continue
            elif isinstance(expr, Literal):
                self._names[expr] = str(expr.value)
            else:
                results = expr.reduction.results if isinstance(expr, Reduced) else (expr,)
                yield f"{', '.join(map(self._define, results))} = {self._expression(expr)}"
        for write in kernel.writes:
            yield f"write {self._names[write.value]} to {self._place(write)}"

    def _define(self, expr: Expr) -> str:
        self._names[expr] = f"%{self._count}"
        self._count += 1
        return f"{self._names[expr]}: {expr.element}"

    def _list(self, expressions: Sequence[Expr]) -> str:
        return ", ".join(self._names[each] for each in expressions)

    def _expression(self, expr: Expr) -> str:
        match expr:
            case Read():
                return f"read {self._place(expr)}"
            case IndexValue():
                return self._index(expr.index)
            case Holds():
                return self._guard(expr.guard) or "True"
            case Apply():
                return f"{_op(expr.op)} {self._list(expr.operands)}"
            case Provided():
                return "attention()"
        assert isinstance(expr, Reduced)
        return self._fold(expr.reduction)

    def _fold(self, reduction: Reduction) -> str:
        body = " ".join(node.op.name for node in reduction.body.nodes)
        inputs, initial = self._list(reduction.inputs), self._list(reduction.initial)
        return f"fold [{body}] {inputs} from {initial} over {self._ranges(reduction.axes)}"

    def _place(self, access: Read | Write) -> str:
        guard = f" if {self._guard(access.guard)}" if access.guard else ""
        return f"operand{access.operand}[{self._index(access.offset)}]{guard}"

    def _guard(self, guard: Guard) -> str:
        return " and ".join(f"0 <= {self._index(each.index)} < {each.limit}" for each in guard)

    def _index(self, index: Index) -> str:
        terms = [
            {1: "", -1: "-"}.get(weight, f"{weight}*") + self._atom(atom)
            for atom, weight in index.terms.items()
        ]
        if index.constant or not terms:
            terms.append(str(index.constant))
        return " + ".join(terms).replace("+ -", "- ")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Quotient | Modulo):
            base = self._index(atom.base)
            base = base if atom.base.as_atom() else f"({base})"
            return f"({base} {'//' if isinstance(atom, Quotient) else '%'} {atom.divisor})"
        if isinstance(atom, Lookup):
            return f"clamp({self._names[atom.value]}, {atom.low}, {atom.high})"
        assert isinstance(atom, Axis)
        return self._axes[atom]
