"""Renders a routine as the body of an LLVM function, for any target."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from xlapy.codegen.arithmetic import Arithmetic
from xlapy.codegen.induction import Induction
from xlapy.codegen.target import Habits
from xlapy.codegen.text import Body, Pointer, Term, constant, scalar_type, shuffle, vector_type
from xlapy.errors import UnsupportedError
from xlapy.ir import BOOL, I32, I64, U8, ElementType
from xlapy.kernels import routine as loops
from xlapy.kernels.routine import Address, Memory, Register, Routine, Statement, Variable

T = TypeVar("T")

#: Software pipelining, on targets that have it, takes seconds on a long loop and gains nothing.
_MAX_PIPELINED_LINES = 250
_MAX_WEIGHT = 1000
_NO_PIPELINING = '!900 = distinct !{!900, !{!"llvm.loop.pipeline.disable", i1 true}}'


def render_routine(
    routine: Routine,
    arithmetic: Arithmetic,
    pointers: Mapping[Memory, Pointer],
    task: Term,
    thread: Term | None = None,
    barrier: Callable[[], None] | None = None,
    habits: Habits | None = None,
) -> Mapping[Register, Term]:
    """Append one thread's work to `arithmetic.body`, and give what stands for each register.

    How a routine is launched is the caller's affair: it has already written the function's
    prologue, which gives the address of each memory and the numbers of the task and the thread.
    """
    renderer = _Renderer(arithmetic, pointers, barrier, habits or Habits(), task)
    renderer.terms[routine.task] = arithmetic.convert(task, routine.task.element)
    if thread is not None:
        renderer.thread = thread
        renderer.terms[routine.thread] = arithmetic.convert(thread, routine.thread.element)
    renderer.block(routine.body)
    return renderer.terms


def _stored(element: ElementType) -> ElementType:
    return U8 if element.is_bool else element


class _Renderer:
    def __init__(
        self,
        arithmetic: Arithmetic,
        pointers: Mapping[Memory, Pointer],
        barrier: Callable[[], None] | None,
        quirks: Habits,
        task: Term,
    ) -> None:
        self.quirks, self.task = quirks, task
        self.thread = constant(0, I32)
        #: Of the innermost open loop.
        self.induction: Induction | None = None
        self.arithmetic, self.pointers, self.barrier = arithmetic, pointers, barrier
        self.body: Body = arithmetic.body
        self.terms: dict[Register, Term] = {}
        #: Values that are the same on every run, such as the mask of a row's ragged end.
        self.fixed: set[Register] = set()
        #: Variables live in SSA form from the start, so no IR pass has to run.
        self.variables: dict[Variable, Term] = {}

    def term(self, register: Register) -> Term:
        if register not in self.terms:
            assert register.constant is not None
            self.terms[register] = constant(register.constant, register.element, register.lanes)
        return self.terms[register]

    def block(self, statements: Iterable[Statement]) -> None:
        for each in statements:
            match each:
                case loops.Calculate() if self.induction and (at := self.induction.multiple(each)):
                    self.terms[each.result] = at
                case loops.Calculate():
                    operands = map(self.term, each.operands)
                    self.terms[each.result] = self.arithmetic.calculate(each.op, *operands)
                    if all(x.constant is not None or x in self.fixed for x in each.operands):
                        self.fixed.add(each.result)
                case loops.Shuffle():
                    self.terms[each.result] = self._shuffle(each)
                case loops.LaneNumbers():
                    numbers = ", ".join(f"i32 {lane}" for lane in range(each.result.lanes))
                    self.terms[each.result] = Term(f"<{numbers}>", I32, each.result.lanes)
                    self.fixed.add(each.result)
                case loops.Load():
                    self.terms[each.result] = self._load(each.address, each.result.lanes)
                case loops.Store():
                    self._store(each.address, self.term(each.value))
                case loops.Prefetch():
                    self._prefetch(each.address)
                case loops.Get():
                    self.terms[each.result] = self.variables[each.variable]
                case loops.Set():
                    self.variables[each.variable] = self.term(each.value)
                case loops.For():
                    self._loop(each)
                case loops.If():
                    self._if(each)
                case loops.Barrier():
                    assert self.barrier, "only a routine with several threads has barriers"
                    self.barrier()
                case loops.Exchange():
                    raise UnsupportedError("LLVM has no `Exchange`: leave subgroup_threads at 1")
                case loops.MultiplyAccumulate():
                    operands = map(self.term, (each.lhs, each.rhs, each.total))
                    total = self.arithmetic.multiply_accumulate(each.unit, *operands)
                    self.terms[each.result] = total
                case loops.LoadFragment():
                    space = self.pointers[each.address.memory].address_space
                    corner = Pointer(self._pointer(each.address)[1], space)
                    self.terms[each.result] = self.arithmetic.load_fragment(
                        each, corner, self.thread
                    )

    def _shuffle(self, statement: loops.Shuffle) -> Term:
        first, second = self.term(statement.sources[0]), self.term(statement.sources[-1])
        picks = statement.picks
        if first.lanes == 1:
            return self.arithmetic.pick_lanes(first, picks)
        return self.body.term(first.element, len(picks), shuffle(first, second, picks))

    # Memory

    def _pointer(self, address: Address) -> tuple[str, str]:
        """The type and the value of an address, or of a vector of addresses."""
        base, offset = self.pointers[address.memory], self.term(address.offset)
        scalar = scalar_type(_stored(address.memory.element))
        start = f"getelementptr {scalar}, {base.type} {base.text}"
        if self.induction and (parts := self.induction.split(address.offset)):
            fixed, offset = map(self.term, parts)
            start = (
                f"getelementptr {scalar}, {base.type} {self.induction.hoist(f'{start}, {fixed}')}"
            )
        place = self.body.assign(f"{start}, {offset}")
        if address.shift:
            # Hexagon's code generator aborts if it merges indices of two widths.
            shift = constant(address.shift, offset.element if abs(address.shift) < 2**31 else I64)
            place = self.body.assign(f"getelementptr {scalar}, {base.type} {place}, {shift}")
        return vector_type(base.type, offset.lanes), place

    def _masked(
        self, address: Address, data: Term, action: str
    ) -> tuple[str, list[tuple[str, str]]]:
        """The intrinsic for an access that is not plain, and its pointer, alignment and mask."""
        mask = self.term(address.mask) if address.mask else constant(True, BOOL, data.lanes)
        if address.mask and self.quirks.hidden_masks:
            never = self.arithmetic.test("slt", self.task, constant(0, self.task.element))
            nowhere = self.arithmetic.select(
                never, *(constant(x, BOOL, data.lanes) for x in (1, 0))
            )
            mask = self.arithmetic.binary("xor", mask, nowhere)
        space = f"p{self.pointers[address.memory].address_space}"
        if address.offset.lanes > 1:
            action, space = {"load": "gather", "store": "scatter"}[action], f"v{data.lanes}{space}"
        arguments = [
            self._pointer(address),
            ("i32", str(address.alignment)),
            (mask.type, mask.text),
        ]
        return f"llvm.masked.{action}.{data.suffix}.{space}", arguments

    @staticmethod
    def _is_plain(address: Address) -> bool:
        return address.offset.lanes == 1 and (address.mask is None or address.mask.lanes == 1)

    def _load(self, address: Address, lanes: int) -> Term:
        element = _stored(address.memory.element)
        zero = constant(0, element, lanes)

        def plain() -> str:
            pointer = " ".join(self._pointer(address))
            return self.body.assign(f"load {zero.type}, {pointer}, align {address.alignment}")

        def masked() -> str:
            name, arguments = self._masked(address, zero, "load")
            call = self.body.call(zero.type, name, *arguments, (zero.type, zero.text))
            return self.body.assign(call)

        def choose(condition: Term, otherwise: Callable[[], str] | None) -> str:
            ways = self._either(condition, plain, otherwise)
            sources = ", ".join(f"[{value or zero.text}, %{block}]" for value, block in ways)
            return self.body.assign(f"phi {zero.type} {sources}")

        if self._is_plain(address):
            loaded = choose(self.term(address.mask), None) if address.mask else plain()
        elif self.quirks.slow_masked_loads and (full := self._is_full(address)):
            loaded = choose(full, masked)
        else:
            loaded = masked()
        return self.arithmetic.convert(Term(loaded, element, lanes), address.memory.element)

    def _store(self, address: Address, value: Term) -> None:
        value = self.arithmetic.convert(value, U8) if value.element.is_bool else value

        def plain() -> None:
            pointer = " ".join(self._pointer(address))
            self.body.line(f"store {value}, {pointer}, align {address.alignment}")

        def masked() -> None:
            name, arguments = self._masked(address, value, "store")
            self.body.line(self.body.call("void", name, (value.type, value.text), *arguments))

        if self._is_plain(address) and address.mask:
            self._either(self.term(address.mask), plain, None)
        elif self._is_plain(address):
            plain()
        elif self.quirks.slow_masked_stores and (full := self._is_full(address)):
            self._either(full, plain, masked)
        else:
            masked()

    def _is_full(self, address: Address) -> Term | None:
        """Whether a contiguous access takes all its lanes, unless that never changes."""
        if address.offset.lanes > 1 or not address.mask or address.mask in self.fixed:
            return None
        mask = self.term(address.mask)
        bits = self.body.assign(f"bitcast {mask} to i{mask.lanes}")
        return self.body.term(BOOL, 1, f"icmp eq i{mask.lanes} {bits}, -1")

    def _prefetch(self, address: Address) -> None:
        name = f"llvm.prefetch.p{self.pointers[address.memory].address_space}"
        for_reading_data = (("i32", "0"), ("i32", "2"), ("i32", "1"))
        self.body.line(self.body.call("void", name, self._pointer(address), *for_reading_data))

    # Control flow

    def _open(self, condition: Term) -> tuple[str, str]:
        """Start code that runs only if `condition`. Gives the blocks before and after it."""
        before, then, end = self.body.label, self.body.fresh("then"), self.body.fresh("end")
        self.body.line(f"br {condition}, label %{then}, label %{end}")
        self.body.start(then)
        return before, end

    def _either(
        self, condition: Term, then: Callable[[], T], otherwise: Callable[[], T] | None
    ) -> list[tuple[T | None, str]]:
        """Write two ways, and give what each made with the block that it ends in."""
        before, second = self._open(condition)
        end = self.body.fresh("end") if otherwise else second
        taken = then(), self.body.label
        self.body.line(f"br label %{end}")
        self.body.start(second)
        return [taken, (otherwise(), self._close(end)) if otherwise else (None, before)]

    def _close(self, end: str) -> str:
        last = self.body.label
        self.body.line(f"br label %{end}")
        self.body.start(end)
        return last

    def _updated(self, statements: tuple[Statement, ...]) -> dict[Variable, Term]:
        """The present value of each variable that the statements change."""
        sets = (each for each in loops.all_statements(statements) if isinstance(each, loops.Set))
        return {
            s.variable: self.variables[s.variable] for s in sets if s.variable in self.variables
        }

    def _merge(self, before: dict[Variable, Term], skipped: str, taken: str) -> None:
        for variable, old in before.items():
            sources = f"[{self.variables[variable].text}, %{taken}], [{old.text}, %{skipped}]"
            merged = self.body.term(old.element, old.lanes, f"phi {old.type} {sources}")
            self.variables[variable] = merged

    def _if(self, statement: loops.If) -> None:
        before = self._updated(statement.body)
        skipped, end = self._open(self.term(statement.condition))
        self.block(statement.body)
        self._merge(before, skipped, self._close(end))

    def _loop(self, loop: loops.For) -> None:
        body, before = self.body, self._updated(loop.body)
        start, stop = self.term(loop.start), self.term(loop.stop)
        line_before, outer = len(body.lines), self.induction
        induction = self.induction = (
            Induction(loop, body) if self.quirks.scaled_addressing else None
        )
        certain = start.known is not None and stop.known is not None and loop.trips > 0
        if certain:
            skipped, end = self._close(body.fresh("loop")), body.fresh("end")
        else:
            skipped, end = self._open(self.arithmetic.test("slt", start, stop))
        head, first_line = body.label, len(body.lines)
        counter = self.terms[loop.counter] = Term(body.fresh(), start.element)
        carried = {v: Term(body.fresh(), old.element, old.lanes) for v, old in before.items()}
        self.variables.update(carried)
        self.block(loop.body)
        self.induction = outer
        phis = [(carried[v], old, self.variables[v]) for v, old in before.items()]
        if induction:
            following = induction.advance(counter, 1)
            for factor, value in induction.multiples.items():
                first = Term(induction.hoist(f"mul {start}, {factor}"), start.element)
                phis.append((value, first, induction.advance(value, factor)))
        else:
            following = self.arithmetic.binary("add nsw", counter, constant(1, start.element))
        again, latch = self.arithmetic.test("slt", following, stop), body.label
        hint = ""
        if len(body.lines) - first_line > _MAX_PIPELINED_LINES:
            body.define("!900", _NO_PIPELINING)
            hint = ", !llvm.loop !900"
        if self.quirks.weighted_loops:
            repeats = min(max(loop.trips - 1, 1), _MAX_WEIGHT)
            hint += f', !prof !{{!"branch_weights", i32 {repeats}, i32 1}}'
        body.line(f"br {again}, label %{head}, label %{end}{hint}")
        body.lines[first_line:first_line] = [
            f"  {phi.text} = phi {phi.type} [{old.text}, %{skipped}], [{new.text}, %{latch}]"
            for phi, old, new in [(counter, start, following), *phis]
        ]
        body.lines[line_before:line_before] = induction.preamble() if induction else []
        body.start(end)
        if not certain:
            self._merge(before, skipped, latch)
