"""Renders grid routines for the host, so that a GPU backend can be tested with no GPU.

Each thread is a coroutine that suspends at a barrier. A block runs its threads in turn, each as
far as it can go, so a missing barrier gives a wrong value on every run and not just by bad luck.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from xlapy.codegen.arithmetic import Arithmetic
from xlapy.codegen.render import render_routine
from xlapy.codegen.target import Habits, host_target
from xlapy.codegen.text import Body, Pointer, Term
from xlapy.ir import I32
from xlapy.kernels import Routine
from xlapy.kernels.routine import Barrier, all_statements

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
define internal i32 @run_grid(ptr %thread, ptr %arguments, i32 %blocks, i32 %threads, i64 %bytes) {
entry:
  %shared = alloca i8, i64 %bytes, align 64
  %handles = alloca ptr, i32 %threads
  br label %block
block:
  %b = phi i32 [0, %entry], [%b.next, %block.done]
  call void @llvm.memset.p0.i64(ptr %shared, i8 -1, i64 %bytes, i1 false)
  br label %start
start:
  %s = phi i32 [0, %block], [%s.next, %start]
  %new = call ptr %thread(ptr %arguments, ptr %shared, i32 %b, i32 %s)
  %s.place = getelementptr ptr, ptr %handles, i32 %s
  store ptr %new, ptr %s.place
  %s.next = add i32 %s, 1
  %started = icmp eq i32 %s.next, %threads
  br i1 %started, label %choose, label %start
choose:
  %plain = icmp eq ptr %new, null
  br i1 %plain, label %block.done, label %resume
resume:
  %r = phi i32 [0, %choose], [%r.next, %resume], [0, %round]
  %ended = phi i32 [0, %choose], [%ended.next, %resume], [0, %round]
  %r.place = getelementptr ptr, ptr %handles, i32 %r
  %handle = load ptr, ptr %r.place
  call void @llvm.coro.resume(ptr %handle)
  %done = call i1 @llvm.coro.done(ptr %handle)
  %one = zext i1 %done to i32
  %ended.next = add i32 %ended, %one
  %r.next = add i32 %r, 1
  %resumed = icmp eq i32 %r.next, %threads
  br i1 %resumed, label %round, label %resume
round:
  %all.waiting = icmp eq i32 %ended.next, 0
  br i1 %all.waiting, label %resume, label %release
release:
  %f = phi i32 [0, %round], [%f.next, %release]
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
    others waited at a barrier, and otherwise 0.
    """
    declarations: dict[str, str] = {}
    functions = [_define(name, r, arithmetic(Body(declarations))) for name, r in routines.items()]
    return "\n".join((*functions, _SUPPORT, *declarations.values()))


def _define(name: str, routine: Routine, arithmetic: Arithmetic) -> str:
    body, pointers = arithmetic.body, {}

    def suspend(final: str = "false") -> None:
        state, resumed = (
            body.assign(f"call i8 @llvm.coro.suspend(token none, i1 {final})"),
            body.fresh("resumed"),
        )
        body.line(f"switch i8 {state}, label %yield [i8 0, label %{resumed}]")
        body.start(resumed)

    waits = any(isinstance(each, Barrier) for each in all_statements(routine.body))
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
    parameters = "ptr %arguments, ptr %shared, i32 %block, i32 %thread"
    grid = "ptr %arguments, i32 %blocks, i32 %threads"
    return (
        f"define internal ptr @{name}.thread({parameters}) nounwind"
        f"{' presplitcoroutine' if waits else ''} {{\n{body}\n}}\n"
        f"define i32 @{name}({grid}) nounwind {{\n"
        f"  %status = call i32 @run_grid(ptr @{name}.thread, {grid}, i64 {shared_size})\n"
        "  ret i32 %status\n}\n"
    )
