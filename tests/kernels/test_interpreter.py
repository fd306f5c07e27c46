import re

import numpy as np
import pytest
from attrs import evolve

from xlapy import XlapyError
from xlapy.ir import F32, I32, Builder, TensorType, ops
from xlapy.kernels import (
    Index,
    Kernel,
    Lane,
    Memory,
    RoutineError,
    Writer,
    describe,
    interpret_kernel,
    interpret_routine,
    interpreter,
    print_kernel,
    print_routine,
)
from xlapy.kernels.index import Axis, within
from xlapy.kernels.kernel import Read, Write
from xlapy.kernels.writer import Known

LANES = Lane(4).index


def written(body, tasks=1, threads=1):
    writer = Writer([Memory(F32, 8, 16), Memory(F32, 8, 16)], tasks, threads)
    body(writer, *writer.operands)
    return writer.finish()


def run(body, tasks=1, threads=1, in_place=False, **options):
    x = np.arange(8, dtype=np.float32)
    y = x if in_place else np.zeros_like(x)
    interpret_routine(written(body, tasks, threads), [x, y], **options)
    return y.tolist()


def reported(*parts):
    return pytest.raises(RoutineError, match=".*".join(map(re.escape, parts)))


@pytest.mark.parametrize(("shift", "task", "place"), [(1, 1, 8), (-1, 0, -1)])
def test_an_access_out_of_bounds(shift, task, place):
    def body(w, x, y, masked=False):
        at = w.task * 4 + LANES
        w.store(y, at, w.load(x, at + shift, within(at + shift, 8) if masked else ()))

    with reported("load operand0[", f"task {task}: out of bounds: operand0[{place}], of 8"):
        run(body, tasks=2)
    expected = [n if 0 <= n < 8 else 0 for n in range(shift, 8 + shift)]
    assert run(lambda *given: body(*given, masked=True), tasks=2) == expected


def test_a_message_gives_the_line_of_the_printed_routine():
    def body(w, x, y):
        with w.loop(9) as step, w.when(within(step - 1, 9)):
            w.store(y, step, w.constant(1, F32))

    assert print_routine(written(body)) == (
        "routine of 1 tasks, 1 threads in each {\n"
        "  operand0: f32[8] align 16\n"
        "  operand1: f32[8] align 16\n"
        "  for 0 <= %0 < 9 {\n"
        "    %1: i64 = add -1, %0\n"
        "    %2: ui64 = convert %1\n"
        "    %3: i1 = compare(LT) %2, 9\n"
        "    if %3 {\n"
        "      store 1.0: f32 to operand1[%0] align 4\n"
        "    }\n"
        "  }\n"
        "}\n"
    )
    with reported("line 9 (`store 1.0: f32 to operand1[%0] align 4`), task 0: out of bounds"):
        run(body)


def test_an_undeclared_memory_and_an_alignment_that_does_not_hold():
    def body(w, x, y):
        claimed = Memory(F32, 8, 16)
        w.store(y, LANES, w.load(claimed, LANES))

    with reported("neither an operand nor a local"):
        run(body)
    routine = written(lambda w, x, y: w.store(y, LANES, w.load(x, LANES + 1)))
    load, store = routine.body
    boastful = evolve(load, address=evolve(load.address, alignment=16))
    with reported("misaligned: operand0[1] is aligned to 4"):
        interpret_routine(evolve(routine, body=(boastful, store)), list(np.zeros((2, 8), "f")))


@pytest.mark.parametrize("kept", [3, 4])
def test_unwritten_lanes_are_a_fault_only_if_they_reach_a_result(kept):
    def body(w, x, y):
        first, second = w.local(F32, 4), w.local(F32, 4)
        w.store(first, LANES, w.load(x, LANES), within(LANES, 3))
        total = w.variable(w.apply(ops.Negate(), w.load(first, LANES)))
        w.store(second, LANES, w.shuffle([w.get(total)], [1, 0, 2, 3]))
        w.store(y, LANES, w.load(second, LANES), within(LANES, kept))

    if kept == 3:
        assert run(body)[:4] == [-1, 0, -2, 0]
        return
    with reported("to operand1[", "unwritten memory", "load local0[", "read local0[3] before"):
        run(body)


def test_an_unwritten_operand_and_an_unwritten_index():
    def accumulate(w, x, y):
        w.store(y, w.task, w.apply(ops.Add(), w.load(y, w.task), w.load(x, w.task)))

    assert run(accumulate, tasks=8) == list(range(8))
    with reported("read operand1[0] before anything wrote it"):
        run(accumulate, tasks=8, unwritten=[1])
    with reported("read local0[0]", "the address here"):
        run(lambda w, x, y: w.load(x, Known(w.load(w.local(I32, 1), Index.of(0)), 0, 7).index))


@pytest.mark.parametrize("batch", [1, 100])
def test_races_between_tasks_whether_or_not_they_run_together(batch, monkeypatch):
    monkeypatch.setattr(interpreter, "_BATCH", batch)
    with reported("race on operand1[3]: task", "stores it"):
        run(lambda w, x, y: w.store(y, w.task * 3 + LANES, w.constant(1, F32)), tasks=2)

    def shift(w, x, y):
        w.store(y, w.task, w.load(x, w.task + 1))

    assert run(shift, tasks=7) == [1, 2, 3, 4, 5, 6, 7, 0]
    with reported("task 1: race on operand1[1]: task 0 loads it on line 4"):
        run(shift, tasks=7, in_place=True)


@pytest.mark.parametrize(
    ("barriers", "message"),
    [("", "stores it"), ("after store", "loads it"), ("after store, after load", None)],
)
def test_threads_need_a_barrier_on_each_side_of_a_load(barriers, message):
    def body(w, x, y):
        shared, at = w.local(F32, 4), w.task * 4 + w.thread
        value = w.variable(w.load(x, at))
        with w.loop(2):
            w.store(shared, w.thread, w.get(value))
            if "after store" in barriers:
                w.barrier()
            w.set(value, w.load(shared, (w.thread + 1) % 4))
            if "after load" in barriers:
                w.barrier()
        w.store(y, at, w.get(value))

    if message is None:
        assert run(body, tasks=2, threads=4) == [2, 3, 0, 1, 6, 7, 4, 5]
        return
    with reported("task 0, thread", "race on local0[", message, "no barrier between"):
        run(body, tasks=2, threads=4)


def test_threads_may_loop_unequally_but_not_past_a_barrier():
    def body(w, x, y, waits=False):
        total = w.variable(w.constant(0, F32))
        with w.loop(w.thread + 1) as step:
            w.set(total, w.apply(ops.Add(), w.get(total), w.load(x, step)))
            if waits:
                w.barrier()
        w.store(y, w.thread, w.get(total))

    assert run(body, threads=8) == np.cumsum(range(8)).tolist()
    with reported("(`barrier`), task 0, thread 0: it skips a barrier"):
        run(lambda *given: body(*given, waits=True), threads=8)


def test_a_kernel_whose_points_collide_must_order_them():
    def last_of(axis):
        kernel = Kernel((axis,), (Write(F32, 1, Index.of(0), Read(F32, 0, axis.index)),))
        y = np.zeros(1, np.float32)
        interpret_kernel(kernel, [np.arange(8, dtype=np.float32), y])
        return y[0]

    assert last_of(Axis(8, ordered=True)) == 7
    with reported("race on operand1[0]"):
        last_of(Axis(8))
    with reported("out of bounds: operand0[8]"):
        last_of(Axis(9, ordered=True))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([np.zeros(8, "f")], "has 2 operands, not 1"),
        ([np.zeros(8, "f"), np.zeros(7, "f")], "operand 1 must be a dense array of 32 bytes"),
        ([np.zeros(16, "f")[::2], np.zeros(8, "f")], "operand 0 must be a dense array"),
        ([np.zeros(8, "i"), np.zeros(8, "f")], "operand 0 must hold f32, not int32"),
        ([np.zeros(8, "f"), np.frombuffer(bytes(32), "f")], "read-only"),
    ],
)
def test_unsuitable_arrays_are_refused(arrays, message):
    with pytest.raises(XlapyError, match=message):
        interpret_routine(written(lambda w, x, y: w.store(y, LANES, w.load(x, LANES))), arrays)


def test_a_printed_kernel_shows_folds_guards_and_lookups():
    matrix = TensorType((3, 5), F32)
    (total,) = describe(
        ops.Reduce((1,), Builder.trace([TensorType((), F32)] * 2, Builder.add)),
        [matrix, TensorType((), F32)],
    )
    assert print_kernel(total) == (
        "kernel over i0 < 3 {\n"
        "  %0: f32 = read operand1[0]\n"
        "  %1: f32 = read operand0[5*i0 + k0]\n"
        "  %2: f32 = fold [add] %1 from %0 over k0 < 5\n"
        "  write %2 to operand2[i0]\n"
        "}\n"
    )
    (put,) = describe(ops.Put("add"), [matrix, TensorType((2,), I32), TensorType((2, 5), F32)])
    text = print_kernel(put)
    assert "i0 < 2 in order, i1 < 5" in text
    assert "to operand3[5*clamp(%0, -1, 3) + i1] if 0 <= clamp(%0, -1, 3) < 3" in text
