"""Renders a whole program, loops and branches included, as one LLVM module with one entry.

The entry is `void ENTRY(ptr buffers, ptr launcher, ptr context)`. `buffers` holds the addresses
of the inputs, outputs, constants and scratch. `launcher` may be null; otherwise it is called as
`launcher(context, routine, buffers, slots, tasks, workspace, workspace_size)` for each routine of
several tasks, and must call `routine(buffers, slots, task, workspace + n * workspace_size)` for
every task, where `n` numbers the thread that does so.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby

from attrs import define, evolve, field, frozen

from xlapy.codegen.arithmetic import Arithmetic
from xlapy.codegen.render import render_routine
from xlapy.codegen.target import Habits, Target
from xlapy.codegen.text import Body, Pointer, Term
from xlapy.codegen.unit_arithmetic import UnitArithmetic
from xlapy.instructions.program import Block, Branch, Compute, Copy, Loop, Program, View
from xlapy.ir import I64
from xlapy.kernels import Launch, Routine, RoutineTable, schedule_vectors
from xlapy.kernels.routine import Calculate, Load, Statement

ENTRY = "xlapy_main"
_ALIGNMENT = 64
#: Each module costs LLVM a few milliseconds to start, so small routines share one.
#: The first ones are small, so that the other threads start soon.
_MIN_MODULE_LINES, _AMPLE_MODULE_LINES = 120, 600

# Straight-line code is a table of steps, since LLVM is slow on one very long basic block.
_RUN_STEPS_DECLARATION = (
    "declare hidden void @run_steps(ptr, i64, ptr, ptr, ptr, ptr, i64) nounwind"
)
_RUN_STEPS = """void @run_steps(ptr %steps, i64 %count, ptr %buffers, ptr %launcher, ptr %context,
    ptr %workspace, i64 %workspace_size) nounwind noinline {
entry:
  %alone = icmp eq ptr %launcher, null
  br label %step
step:
  %number = phi i64 [0, %entry], [%next, %done]
  %place = getelementptr {ptr, ptr, i64}, ptr %steps, i64 %number
  %record = load {ptr, ptr, i64}, ptr %place
  %routine = extractvalue {ptr, ptr, i64} %record, 0
  %slots = extractvalue {ptr, ptr, i64} %record, 1
  %tasks = extractvalue {ptr, ptr, i64} %record, 2
  %single = icmp eq i64 %tasks, 1
  %direct = or i1 %alone, %single
  br i1 %direct, label %serial, label %parallel
serial:
  %task = phi i64 [0, %step], [%later, %serial]
  call void %routine(ptr %buffers, ptr %slots, i64 %task, ptr %workspace)
  %later = add i64 %task, 1
  %finished = icmp eq i64 %later, %tasks
  br i1 %finished, label %done, label %serial
parallel:
  call void %launcher(ptr %context, ptr %routine, ptr %buffers, ptr %slots, i64 %tasks,
    ptr %workspace, i64 %workspace_size)
  br label %done
done:
  %next = add i64 %number, 1
  %last = icmp eq i64 %next, %count
  br i1 %last, label %exit, label %step
exit:
  ret void
}
"""
RUN_STEPS_MODULE = f"define hidden {_RUN_STEPS}"
# These steps each have a function as well, or null, that counts the tasks with work to do.
_RUN_LIVE_STEPS = """define internal void @run_live_steps(ptr %steps, i64 %count, ptr %buffers,
    ptr %launcher, ptr %context, ptr %workspace, i64 %workspace_size) nounwind noinline {
entry:
  %copy = alloca {ptr, ptr, i64}
  br label %step
step:
  %number = phi i64 [0, %entry], [%next, %run]
  %place = getelementptr {ptr, ptr, i64, ptr}, ptr %steps, i64 %number
  %counter.field = getelementptr {ptr, ptr, i64, ptr}, ptr %place, i64 0, i32 3
  %counter = load ptr, ptr %counter.field
  %fixed = icmp eq ptr %counter, null
  br i1 %fixed, label %run, label %ask
ask:
  %record = load {ptr, ptr, i64}, ptr %place
  %slots = extractvalue {ptr, ptr, i64} %record, 1
  %tasks = call i64 %counter(ptr %buffers, ptr %slots, i64 0, ptr %workspace)
  %counted = insertvalue {ptr, ptr, i64} %record, i64 %tasks, 2
  store {ptr, ptr, i64} %counted, ptr %copy
  br label %run
run:
  %chosen = phi ptr [%place, %step], [%copy, %ask]
  call void @run_steps(ptr %chosen, i64 1, ptr %buffers, ptr %launcher, ptr %context,
    ptr %workspace, i64 %workspace_size)
  %next = add i64 %number, 1
  %last = icmp eq i64 %next, %count
  br i1 %last, label %exit, label %step
exit:
  ret void
}
"""


@frozen
class RenderedProgram:
    ir: str
    #: The arena, then a workspace for each thread.
    scratch_size: int
    #: With probes, the name of the routine for each number.
    probed: Sequence[str] = ()
    #: The local memory of one thread, in bytes.
    workspace_size: int = 0
    #: The module to link with those that `hand_over` received, and with `RUN_STEPS_MODULE`.
    rest: str = ""


def render_program(
    program: Program,
    target: Target,
    arithmetic: Callable[[Body], Arithmetic] | None = None,
    table: RoutineTable | None = None,
    separate_workspace: bool = False,
    probes: bool = False,
    hand_over: Callable[[str], None] | None = None,
    habits: Habits | None = None,
) -> RenderedProgram:
    """To use a schedule other than `schedule_vectors`, pass a new `table` made with it.

    With `separate_workspace`, local memories lie in one more buffer, passed after the scratch.
    With `probes`, `buffers` ends with a `void probe(i64 number)`, which is called just before and
    just after each launch of a routine. `hand_over` receives modules of routines as soon as they
    are written, so that they can be compiled meanwhile.
    """
    arithmetic = arithmetic or partial(UnitArithmetic, target=target)
    table = table or RoutineTable(partial(schedule_vectors, machine=target.machine))
    routines = _Routines(arithmetic, habits or Habits.of(target), hand_over)
    entry = _Entry(program, table, routines, separate_workspace, probes)
    entry.block(program.body)
    workspace = max((each.local_offsets()[1] for each in table.routines.values()), default=0)
    workspace += -workspace % _ALIGNMENT
    main = entry.definition(workspace)
    run_steps = [_RUN_STEPS] if entry.tables else []
    whole = routines.module("internal", [*routines.functions.values(), *run_steps], *main)
    rest = routines.rest(_RUN_STEPS_DECLARATION, *main)
    scratch_size = program.arena.size
    if workspace and not separate_workspace:
        scratch_size += _ALIGNMENT + workspace * target.machine.threads
    return RenderedProgram(whole, scratch_size, entry.probed, workspace, rest)


def _address(body: Body, buffer: str, offset: str) -> str:
    place = body.assign(f"getelementptr ptr, ptr %buffers, i64 {buffer}")
    return body.assign(
        f"getelementptr i8, ptr {body.assign(f'load ptr, ptr {place}')}, i64 {offset}"
    )


def _task_counter(routine: Routine) -> tuple[Statement, ...]:
    """The statements that calculate `busy_tasks`."""
    wanted, kept = {routine.busy_tasks}, []
    for each in reversed(routine.body):
        if isinstance(each, Calculate | Load) and each.result in wanted:
            kept.append(each)
            wanted.update(
                (each.address.offset, each.address.mask)
                if isinstance(each, Load)
                else each.operands
            )
    return tuple(reversed(kept))


def _define(
    name: str, routine: Routine, arithmetic: Arithmetic, quirks: Habits, counts: bool = False
) -> str:
    """`slots` holds a buffer's number and a byte offset for each operand that it uses.

    A function that `counts` does no work, and gives the routine's `busy_tasks`.
    """
    body, pointers = arithmetic.body, {}
    for number, memory in enumerate(routine.operands[n] for n in routine.used_operands()):
        places = [
            body.assign(f"getelementptr i64, ptr %slots, i64 {2 * number + k}") for k in (0, 1)
        ]
        slot = [body.assign(f"load i64, ptr {place}") for place in places]
        pointers[memory] = Pointer(_address(body, *slot))
    for memory, offset in routine.local_offsets()[0].items():
        pointers[memory] = Pointer(body.assign(f"getelementptr i8, ptr %workspace, i64 {offset}"))
    if counts:
        routine = evolve(routine, body=_task_counter(routine))
    terms = render_routine(routine, arithmetic, pointers, Term("%task", I64), habits=quirks)
    result = (
        arithmetic.convert(terms[routine.busy_tasks], I64)
        if counts and routine.busy_tasks
        else "void"
    )
    parameters = "ptr %buffers, ptr %slots, i64 %task, ptr %workspace"
    header = f'{"i64" if counts else "void"} @{name}({parameters}) nounwind "no-builtins"'
    return f"{header} {{\n{body}\n  ret {result}\n}}\n"


@define
class _Routines:
    """The text of each routine's function, from its return type on."""

    arithmetic: Callable[[Body], Arithmetic]
    quirks: Habits
    hand_over: Callable[[str], None] | None
    declarations: dict[str, str] = field(factory=dict)
    functions: dict[str, str] = field(factory=dict)
    kept: dict[str, str] = field(factory=dict)
    kept_lines: int = 0
    lines: int = 0

    def add(self, name: str, routine: Routine) -> None:
        if name in self.functions:
            return
        body = Body(self.declarations)
        text = _define(name, routine, self.arithmetic(body), self.quirks)
        self.functions[name] = self.kept[name] = text
        self.kept_lines += len(body.lines)
        if routine.busy_tasks:
            arithmetic, counter = self.arithmetic(Body(self.declarations)), f"{name}.tasks"
            text = _define(counter, routine, arithmetic, self.quirks, counts=True)
            self.functions[counter] = self.kept[counter] = text
        self.lines += len(body.lines)
        enough = min(max(self.lines // 3, _MIN_MODULE_LINES), _AMPLE_MODULE_LINES)
        if self.hand_over and self.kept_lines >= enough:
            self.hand_over(self.module("hidden", self.kept.values()))
            self.kept, self.kept_lines = {}, 0

    def module(self, linkage: str, functions: Iterable[str], *more: str) -> str:
        defined = (f"define {linkage} {each}" for each in functions)
        return "\n".join((*defined, *more, *self.declarations.values()))

    def rest(self, *more: str) -> str:
        gone = (
            text.split("(")[0] for name, text in self.functions.items() if name not in self.kept
        )
        declared = (f"declare hidden {each}(ptr, ptr, i64, ptr) nounwind" for each in gone)
        return self.module("internal", self.kept.values(), *declared, *more)


class _Entry:
    def __init__(
        self,
        program: Program,
        table: RoutineTable,
        routines: _Routines,
        separate_workspace: bool,
        probes: bool,
    ) -> None:
        self.program, self.table, self.routines = program, table, routines
        self.body = Body(routines.declarations)
        passed = (*program.inputs, *program.outputs, *program.constants)
        self.slots: list[int] = []
        self.tables: list[str] = []
        # The workspace is a buffer of its own, or else follows the arena in the scratch.
        home = len(passed) + 1 if separate_workspace else len(passed)
        start = 0 if separate_workspace else program.arena.size
        end = _address(self.body, str(home), str(start + _ALIGNMENT - 1))
        excess = self.body.assign(
            f"and i64 {self.body.assign(f'ptrtoint ptr {end} to i64')}, {_ALIGNMENT - 1}"
        )
        back = self.body.assign(f"sub i64 0, {excess}")
        self.body.line(f"%workspace = getelementptr i8, ptr {end}, i64 {back}")
        self.body.line("%workspace_size = load i64, ptr @workspace_size")
        self.probed: list[str] = []
        self._probe = _address(self.body, str(home + 1), "0") if probes else None

    def definition(self, workspace_size: int) -> Sequence[str]:
        slots = ", ".join(f"i64 {each}" for each in self.slots)
        signature = f"void @{ENTRY}(ptr %buffers, ptr %launcher, ptr %context)"
        return (
            f"@workspace_size = private constant i64 {workspace_size}",
            f"@slots = private constant [{len(self.slots)} x i64] [{slots}]",
            *self.tables,
            f"\ndefine {signature} nounwind {{\n{self.body}\n  ret void\n}}",
        )

    def _read(self, view: View, type_: str) -> str:
        return self.body.assign(
            f"load {type_}, ptr {_address(self.body, *map(str, self.program.slot(view)))}"
        )

    def block(self, block: Block) -> None:
        for nested, group in groupby(block, lambda each: isinstance(each, Loop | Branch)):
            if not nested:
                work = (each for each in group if isinstance(each, Compute | Copy))
                self._run([launch for each in work for launch in self._launches(each)])
                continue
            for instruction in group:
                if isinstance(instruction, Loop):
                    self._loop(instruction)
                elif isinstance(instruction, Branch):
                    self._branch(instruction)

    def _launches(self, instruction: Compute | Copy) -> Sequence[Launch]:
        launches = self.table.launches(instruction)
        for launch in launches:
            self.routines.add(launch.name, launch.routine)
        return launches

    def _run(self, launches: Sequence[Launch]) -> None:
        if self._probe is None:
            self._steps(launches)
            return
        for launch in launches:
            call = f"call void {self._probe}(i64 {len(self.probed)})"
            self.probed.append(launch.name)
            self.body.line(call)
            self._steps([launch])
            self.body.line(call)

    def _steps(self, launches: Sequence[Launch]) -> None:
        if not launches:
            return
        # A short run of small kernels needs no table, which saves a third of its compile time.
        direct = len(launches) <= 8 and all(launch.routine.tasks == 1 for launch in launches)
        is_live = any(launch.routine.busy_tasks for launch in launches)
        record = "{ptr, ptr, i64, ptr}" if is_live else "{ptr, ptr, i64}"
        records = []
        for launch in launches:
            slots = f"ptr getelementptr (i64, ptr @slots, i64 {len(self.slots)})"
            used = [launch.views[number] for number in launch.routine.used_operands()]
            self.slots.extend(part for view in used for part in self.program.slot(view))
            if direct:
                self.body.line(
                    f"call void @{launch.name}(ptr %buffers, {slots}, i64 0, ptr %workspace)"
                )
            else:
                fields = f"ptr @{launch.name}, {slots}, i64 {launch.routine.tasks}"
                if is_live:
                    fields += (
                        f", ptr @{launch.name}.tasks" if launch.routine.busy_tasks else ", ptr null"
                    )
                records.append(f"\n  {record} {{{fields}}}")
        if direct:
            return
        name = f"@steps{len(self.tables)}"
        array = f"[{len(records)} x {record}] [{','.join(records)}]"
        self.tables.append(f"{name} = private constant {array}")
        shared = "ptr %buffers, ptr %launcher, ptr %context, ptr %workspace, i64 %workspace_size"
        if is_live and _RUN_LIVE_STEPS not in self.tables:
            self.tables.append(_RUN_LIVE_STEPS)
        runner = "run_live_steps" if is_live else "run_steps"
        self.body.line(f"call void @{runner}(ptr {name}, i64 {len(records)}, {shared})")

    def _loop(self, loop: Loop) -> None:
        body = self.body
        test, repeat, end = body.fresh("test"), body.fresh("repeat"), body.fresh("end")
        body.line(f"br label %{test}")
        body.start(test)
        self.block(loop.condition)
        going = body.assign(f"icmp ne i8 {self._read(loop.predicate, 'i8')}, 0")
        body.line(f"br i1 {going}, label %{repeat}, label %{end}")
        body.start(repeat)
        if flag := self.program.stop_flag:
            stop, go_on = body.fresh("stop"), body.fresh("go_on")
            # Volatile, since another thread sets it.
            is_set = body.assign(f"icmp ne i32 {self._read(flag, 'volatile i32')}, 0")
            body.line(f"br i1 {is_set}, label %{stop}, label %{go_on}")
            body.start(stop)
            body.line("ret void")
            body.start(go_on)
        self.block(loop.body)
        body.line(f"br label %{test}")
        body.start(end)

    def _branch(self, branch: Branch) -> None:
        body = self.body
        labels, end = [body.fresh("case") for _ in branch.blocks], body.fresh("end")
        cases = " ".join(
            f"i32 {number}, label %{label}" for number, label in enumerate(labels[:-1])
        )
        body.line(f"switch i32 {self._read(branch.index, 'i32')}, label %{labels[-1]} [{cases}]")
        for label, block in zip(labels, branch.blocks):
            body.start(label)
            self.block(block)
            body.line(f"br label %{end}")
        body.start(end)
