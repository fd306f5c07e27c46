"""Renders grid routines for the host, so that a GPU backend can be tested with no GPU.

Each thread is a coroutine that suspends at a barrier. A block runs its threads in turn, each as
far as it can go, so a missing barrier gives a wrong value on every run and not just by bad luck.
Threads that run a matrix unit together also suspend at it, but only that team takes turns then.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial

from xlapy.codegen.arithmetic import Arithmetic
from xlapy.codegen.render import render_routine
from xlapy.codegen.target import Habits, host_target
from xlapy.codegen.text import Body, Pointer, Term, constant
from xlapy.errors import UnsupportedError
from xlapy.ir import I32
from xlapy.kernels import Routine
from xlapy.kernels.routine import (
    Barrier,
    LoadFragment,
    MultiplyAccumulate,
    Statement,
    all_statements,
)
from xlapy.kernels.space import ceil_div

#: Room for the registers that a team's threads show each other.
_EXCHANGE_BYTES = 16 * 1024

_SUPPORT = """
declare token @llvm.coro.id(i32, ptr, ptr, ptr)
declare i64 @llvm.coro.size.i64()
declare ptr @llvm.coro.begin(token, ptr)
declare i8 @llvm.coro.suspend(token, i1)
declare void @llvm.coro.end(ptr, i1, token)
declare i1 @llvm.coro.done(ptr)
declare void @llvm.coro.resume(ptr)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)

; `thread` gives null if it has no barriers and has finished, or else its suspended self.
; `exchange` starts with a count of the threads that wait for the rest of their team.
define internal i32 @run_grid(ptr %thread, ptr %arguments, i32 %blocks, i32 %threads, i64 %bytes,
    i32 %team, i64 %exchange.bytes) {
entry:
  %shared = alloca i8, i64 %bytes, align 64
  %exchange = alloca i8, i64 %exchange.bytes, align 64
  %handles = alloca ptr, i32 %threads
  br label %block
block:
  %b = phi i32 [0, %entry], [%b.next, %block.done]
  call void @llvm.memset.p0.i64(ptr %shared, i8 -1, i64 %bytes, i1 false)
  br label %start
start:
  %s = phi i32 [0, %block], [%s.next, %start]
  %new = call ptr %thread(ptr %arguments, ptr %shared, ptr %exchange, i32 %b, i32 %s)
  %s.place = getelementptr ptr, ptr %handles, i32 %s
  store ptr %new, ptr %s.place
  %s.next = add i32 %s, 1
  %started = icmp eq i32 %s.next, %threads
  br i1 %started, label %choose, label %start
choose:
  %plain = icmp eq ptr %new, null
  br i1 %plain, label %block.done, label %turn
turn:
  %first = phi i32 [0, %choose], [%first, %meet], [%r.next, %turn.done], [0, %round]
  %before = phi i32 [0, %choose], [%before, %meet], [%ended.next, %turn.done], [0, %round]
  %team.end = add i32 %first, %team
  %ragged = icmp ugt i32 %team.end, %threads
  %end = select i1 %ragged, i32 %threads, i32 %team.end
  store i32 0, ptr %exchange
  br label %resume
resume:
  %r = phi i32 [%first, %turn], [%r.next, %resume]
  %ended = phi i32 [%before, %turn], [%ended.next, %resume]
  %r.place = getelementptr ptr, ptr %handles, i32 %r
  %handle = load ptr, ptr %r.place
  call void @llvm.coro.resume(ptr %handle)
  %done = call i1 @llvm.coro.done(ptr %handle)
  %one = zext i1 %done to i32
  %ended.next = add i32 %ended, %one
  %r.next = add i32 %r, 1
  %resumed = icmp eq i32 %r.next, %end
  br i1 %resumed, label %count, label %resume
count:
  %waiting = load i32, ptr %exchange
  %none = icmp eq i32 %waiting, 0
  br i1 %none, label %turn.done, label %meet
meet:
  %whole = icmp eq i32 %waiting, %team
  br i1 %whole, label %turn, label %release
turn.done:
  %more = icmp ult i32 %r.next, %threads
  br i1 %more, label %turn, label %round
round:
  %all.waiting = icmp eq i32 %ended.next, 0
  br i1 %all.waiting, label %turn, label %release
release:
  %f = phi i32 [0, %round], [0, %meet], [%f.next, %release]
  %f.place = getelementptr ptr, ptr %handles, i32 %f
  %frame = load ptr, ptr %f.place
  call void @free(ptr %frame)
  %f.next = add i32 %f, 1
  %released = icmp eq i32 %f.next, %threads
  br i1 %released, label %judge, label %release
judge:
  %together = icmp eq i32 %ended.next, %threads
  br i1 %together, label %block.done, label %diverged
diverged:
  ret i32 1
block.done:
  %b.next = add i32 %b, 1
  %finished = icmp eq i32 %b.next, %blocks
  br i1 %finished, label %exit, label %block
exit:
  ret i32 0
}
"""


def host_grid_module(
    routines: Mapping[str, Routine], arithmetic: Callable[[Body], Arithmetic] = Arithmetic
) -> str:
    """LLVM IR, to compile with `coroutines=True`, with one function for each routine.

    `i32 name(ptr arguments, i32 blocks, i32 threads)` runs a whole grid. `arguments` holds the
    addresses of the routine's `used_operands`. It gives 1 if some threads of a block ended while
    others waited at a barrier, or left their team waiting at a matrix unit, and otherwise 0.
    """
    declarations: dict[str, str] = {}
    functions = [_define(name, r, arithmetic(Body(declarations))) for name, r in routines.items()]
    return "\n".join((*functions, _SUPPORT, *declarations.values()))


def run_team_model(body: Body, name: str, model: Routine, *given: Term) -> Term:
    """In a `host_grid_module`: an instruction that a team of threads runs together.

    Each thread gives some registers, and waits for the others. Then `model` runs, as one task. It
    has an operand for each register, with all the threads' lanes in order, and one for the result.
    """
    *inputs, output = model.operands
    team = inputs[0].size // given[0].lanes
    for symbol, text in _model_definitions(name, model).items():
        body.define(symbol, text)
    member = body.assign(f"urem i32 %thread, {team}")

    def place(number: int, register: Term) -> str:
        area = body.assign(
            f"getelementptr i8, ptr %exchange, i64 {_exchange_offset(model, number)}"
        )
        return body.assign(f"getelementptr {register.type}, ptr {area}, i32 {member}")

    for number, register in enumerate(given):
        body.line(f"store {register}, ptr {place(number, register)}, align 1")
    body.line(f"call void @{name}(ptr %exchange, i32 {team})")
    _suspend(body)
    result = Term("", output.element, output.size // team)
    load = f"load {result.type}, ptr {place(len(given), result)}, align 1"
    return body.term(result.element, result.lanes, load)


def _exchange_offset(model: Routine, number: int) -> int:
    """Results have a half of their own: one thread is on to the next model before all have read."""
    half = _EXCHANGE_BYTES // 2
    *given, result = (64 * ceil_div(x.size * x.element.itemsize, 64) for x in model.operands)
    if max(64 + sum(given), result) > half:
        raise UnsupportedError(f"a team's registers take over {half:,} bytes")
    return half if number == len(given) else 64 + sum(given[:number])


@cache
def _model_definitions(name: str, model: Routine) -> dict[str, str]:
    """A function that counts a thread in, and runs the model for the last one of its team."""
    definitions: dict[str, str] = {}
    body, pointers = Body(definitions), {}
    for number, memory in enumerate(model.operands):
        offset = _exchange_offset(model, number)
        pointers[memory] = Pointer(body.assign(f"getelementptr i8, ptr %exchange, i64 {offset}"))
    for memory in model.local_memories:
        size = memory.size * memory.element.itemsize
        pointers[memory] = Pointer(body.assign(f"alloca [{size} x i8], align {memory.alignment}"))
    waiting = body.assign(f"add i32 {body.assign('load i32, ptr %exchange')}, 1")
    body.line(f"store i32 {waiting}, ptr %exchange")
    body.line(f"br i1 {body.assign(f'icmp eq i32 {waiting}, %team')}, label %last, label %exit")
    body.start("last")
    render_routine(model, Arithmetic(body), pointers, constant(0, I32))
    body.line("br label %exit")
    body.start("exit")
    header = f"define internal void @{name}(ptr %exchange, i32 %team) nounwind"
    return definitions | {name: f"{header} {{\n{body}\n  ret void\n}}"}


def _suspend(body: Body, final: str = "false") -> None:
    state = body.assign(f"call i8 @llvm.coro.suspend(token none, i1 {final})")
    resumed = body.fresh("resumed")
    body.line(f"switch i8 {state}, label %yield [i8 0, label %{resumed}]")
    body.start(resumed)


def _team_size(statement: Statement) -> int:
    """How many threads run it together, or 0 if it is no matrix statement."""
    if isinstance(statement, MultiplyAccumulate):
        return statement.unit.threads
    return statement.layout.thread_count if isinstance(statement, LoadFragment) else 0


def _define(name: str, routine: Routine, arithmetic: Arithmetic) -> str:
    body, pointers = arithmetic.body, {}
    suspend, statements = partial(_suspend, body), list(all_statements(routine.body))
    team = max(map(_team_size, statements), default=0)
    waits = team or any(isinstance(each, Barrier) for each in statements)
    if waits:
        body.line("%id = call token @llvm.coro.id(i32 64, ptr null, ptr null, ptr null)")
        size = body.assign(f"add i64 {body.assign('call i64 @llvm.coro.size.i64()')}, 63")
        frame = body.assign(
            f"call ptr @aligned_alloc(i64 64, i64 {body.assign(f'and i64 {size}, -64')})"
        )
        body.line(f"%self = call ptr @llvm.coro.begin(token %id, ptr {frame})")
        suspend()
    for slot, number in enumerate(routine.used_operands()):
        place = body.assign(f"getelementptr ptr, ptr %arguments, i64 {slot}")
        pointers[routine.operands[number]] = Pointer(body.assign(f"load ptr, ptr {place}"))
    offsets, shared_size = routine.local_offsets()
    for memory, offset in offsets.items():
        pointers[memory] = Pointer(body.assign(f"getelementptr i8, ptr %shared, i64 {offset}"))
    block, thread = Term("%block", I32), Term("%thread", I32)
    quirks = Habits(hidden_masks=Habits.of(host_target()).hidden_masks)
    render_routine(routine, arithmetic, pointers, block, thread, suspend, quirks)
    if waits:
        suspend(final="true")
        body.line("unreachable")
        body.start("yield")
        body.line("call void @llvm.coro.end(ptr %self, i1 false, token none)")
    body.line(f"ret ptr {'%self' if waits else 'null'}")
    parameters = "ptr %arguments, ptr %shared, ptr %exchange, i32 %block, i32 %thread"
    grid = "ptr %arguments, i32 %blocks, i32 %threads"
    sizes = f"i64 {shared_size}, i32 {team or routine.threads}, i64 {_EXCHANGE_BYTES}"
    return (
        f"define internal ptr @{name}.thread({parameters}) nounwind"
        f"{' presplitcoroutine' if waits else ''} {{\n{body}\n}}\n"
        f"define i32 @{name}({grid}) nounwind {{\n"
        f"  %status = call i32 @run_grid(ptr @{name}.thread, {grid}, {sizes})\n"
        "  ret i32 %status\n}\n"
    )
