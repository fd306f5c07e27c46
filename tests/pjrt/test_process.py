"""Start-up, threads, memory, Ctrl-C and exit. Each test is a program of its own."""

import signal
import sys
import textwrap

import pytest

from tests.support.cli import shell

pytestmark = pytest.mark.integration


def run(code, platforms="xlapy_cpu", status=0, **variables):
    # A hang then ends in a stack trace.
    start = "import faulthandler; faulthandler.dump_traceback_later(600, exit=True)\n"
    start += "import gc, sys, jax, jax.numpy as jnp, numpy as np\n"
    program = start + textwrap.dedent(code)
    return shell(sys.executable, "-c", program, status=status, JAX_PLATFORMS=platforms, **variables)


def test_a_program_that_does_not_ask_loads_and_prints_nothing():
    done = run(
        """
        from jax._src import xla_bridge
        assert jnp.ones(2).device.platform != "xlapy_cpu" and "xlapy_jax" in sys.modules
        assert not any(name.split(".")[0] in ("xlapy", "llvmlite") for name in sys.modules)
        assert not any(name.startswith("xlapy") for name in xla_bridge.backends())
        before = jax.default_backend()
        assert jax.devices("xlapy_reference")[0].platform == "xlapy_reference"
        assert jax.default_backend() == before
        """,
        platforms="",
    )
    assert done.out == "" and "xlapy" not in done.err


def test_a_jax_whose_internals_differ_is_left_alone():
    done = run(
        """
        import xlapy_jax
        from jax._src import xla_bridge
        moved = xla_bridge.__dict__.pop("canonicalize_platform")
        xlapy_jax.initialize()
        xla_bridge.canonicalize_platform = moved
        print(jnp.add(1, 2))
        """,
        platforms="cpu",
    )
    assert (done.out, done.err) == ("3\n", "")


def test_an_unknown_backend_is_named():
    assert "did you mean 'cpu'?" in run("jax.devices()", "xlapy_cpv", status=1).err


def test_options_are_never_dropped_in_silence():
    run(
        """
        import os
        os.environ["XLAPY_JAX_OPTIONS"] = "devices=2"
        try:
            jax.devices("xlapy_cpu")
        except RuntimeError as error:
            assert "in XLAPY_JAX_OPTIONS" in str(error) and "'devices=2'" in str(error), error
        os.environ["XLAPY_JAX_OPTIONS"] = "xlapy_cpu:devices=2 npu:devices=3"
        assert len(jax.devices("xlapy_cpu")) == 2
        """,
        platforms="cpu",
    )


def test_running_out_of_memory_is_recoverable():
    run(
        """
        held, block = [], np.zeros(1 << 18, np.float32)
        try:
            while len(held) < 100:
                held.append(jax.device_put(block))
        except jax.errors.JaxRuntimeError as error:
            assert "RESOURCE_EXHAUSTED: out of memory" in str(error), error
        assert 0 < len(held) < 100
        held.append(held)  # Only the garbage collector can free them now.
        del held
        assert (jax.device_put(block) + 1)[0] == 1
        """,
        "xlapy_npu",
        XLAPY_JAX_OPTIONS="npu:memory=16MiB",
    )


def test_ten_thousand_steps_leave_memory_flat():
    run(
        """
        import ctypes
        from xlapy.pjrt.handles import live

        # Unlike the resident size, the bytes that malloc has handed out do not depend on paging.
        class Heap(ctypes.Structure):
            _fields_ = [("counts", ctypes.c_size_t * 10)]

        heap = ctypes.CDLL(None).mallinfo2
        heap.restype, MAPPED, IN_ARENAS = Heap, 4, 7

        @jax.jit
        def loss(w, x):
            return jnp.mean(jnp.tanh(x @ w) ** 2)

        step = jax.jit(lambda w, x: (w - jax.grad(loss)(w, x), loss(w, x)), donate_argnums=0)
        w, marks = jnp.full((16, 16), 0.1), []
        for count in (1_000, 10_000):
            for _ in range(count):
                w, value = step(w, np.ones((8, 16), np.float32))
                float(value)
            gc.collect()
            counts = heap().counts
            host = counts[MAPPED] + counts[IN_ARENAS]
            device = w.device.memory_stats()["pool_bytes"]
            marks.append((device, len(live), sys.getallocatedblocks(), host))
        device, handles, objects, host = np.subtract(marks[1], marks[0])
        # The least that a step could take from malloc is 32 bytes.
        assert device == handles == 0 and objects < 500 and host < 16 * 10_000, marks
        """
    )


def test_threads_share_arrays():
    run(
        """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        shared, add = jnp.arange(8.0), jax.jit(jnp.add)

        def work(number):
            for step in range(200):
                assert add(shared, float(number)).block_until_ready()[...].tolist()[1] == number + 1
                np.asarray(shared), gc.collect(0)

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(6)))
        """
    )


def test_daemon_threads_outlive_the_program():
    run(
        """
        import threading, time
        shared, add, started = jnp.arange(8.0), jax.jit(jnp.add), threading.Barrier(17)

        def for_ever():
            add(shared, 1.0)
            started.wait()
            while True:
                np.asarray(add(shared, 1.0).block_until_ready())

        class SlowToFree:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        for _ in range(16):
            threading.Thread(target=for_ever, daemon=True).start()
        started.wait()
        time.sleep(0.05)
        sys.slow = SlowToFree()  # So that every thread asks for the GIL while Python shuts down.
        cycle = [jnp.ones(1 << 20)]
        cycle.append(cycle)
        """
    )


def test_threads_and_atexit_handlers_work_after_the_main_thread_has_ended():
    done = run(
        """
        import atexit, threading

        def work(size):
            total = jax.pmap(lambda x: jax.lax.psum(jnp.sort(jnp.tanh(x @ x)) @ x, "i"), "i")
            print(total(np.full((2, size, size), 9, np.float32)).max())

        jax.devices()
        threading.Thread(target=lambda: (threading.main_thread().join(), work(16))).start()
        atexit.register(work, 8)
        """,
        XLAPY_JAX_OPTIONS="cpu:devices=2",
    )
    assert done.out == "288.0\n144.0\n", done.err


def test_a_signal_at_any_point_of_a_call_arrives_as_what_its_handler_raises():
    run(
        """
        import itertools, signal, traceback
        signal.signal(signal.SIGINT, signal.default_int_handler)
        step = jax.jit(lambda x: x + 1)

        def work():
            return np.asarray(step(np.zeros(2, np.float32))).tolist()

        def signal_at_line(number, wanted):
            lines = itertools.count()

            def trace(frame, event, argument):
                if next(lines) == wanted:
                    signal.raise_signal(number)
                return trace

            def enter(frame, event, argument):
                # Python drops what __del__ raises.
                names = [each.f_code.co_name for each, _ in traceback.walk_stack(frame)]
                is_ours = frame.f_globals["__name__"].startswith("xlapy")
                if is_ours and "handler" in names and "__del__" not in names:
                    return trace(frame, event, argument)

            sys.settrace(enter)
            try:
                work()
            finally:
                sys.settrace(None)
            assert next(lines) <= wanted, f"the signal at line {wanted} was lost"

        def sweep(number, expected):
            for wanted in itertools.count():
                try:
                    signal_at_line(number, wanted)
                    break
                except expected:
                    assert work() == [1, 1]
            assert wanted > 100

        work(), work()
        gc.disable()  # Python drops what a collector's callback raises.
        sweep(signal.SIGINT, KeyboardInterrupt)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # As a notebook does for a cell.
        sweep(signal.SIGINT, KeyboardInterrupt)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        sweep(signal.SIGTERM, SystemExit)
        """
    )


def test_one_ctrl_c_waits_for_the_call_and_a_second_does_not():
    run(
        """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        survived = []

        def press(times):
            for _ in range(int(times)):
                signal.raise_signal(signal.SIGINT)
                survived.append(int(times))
            return times

        step = jax.jit(lambda x: jax.pure_callback(press, x, x))
        step(0)
        for times in (1, 2):
            try:
                step(times)
            except KeyboardInterrupt:
                survived.append("stopped")
        assert survived == [1, "stopped", 2, "stopped"] and step(0) == 0, survived
        """
    )


def test_a_program_exits_after_ctrl_c_in_a_compilation():
    run(
        """
        import os, signal, time
        from xlapy.pjrt import executable
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def endless(*arguments):
            os.kill(os.getpid(), signal.SIGINT)
            while True:
                time.sleep(0.01)

        executable.read_program = endless
        gc.disable()  # Python drops what a collector's callback raises.
        try:
            jax.jit(jnp.sin)(1.0)
        except KeyboardInterrupt:
            sys.exit(3)
        """,
        status=3,
    )


def test_a_third_ctrl_c_ends_a_call_that_python_cannot_interrupt():
    """To Python, a function of the C library is as deaf as a compiled loop."""
    done = run(
        """
        import ctypes, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        send = getattr(ctypes.CDLL(None), "raise")

        def press(times):
            list(map(send, [signal.SIGINT] * int(times)))
            return times

        step = jax.jit(lambda x: jax.pure_callback(press, x, x))
        step(0)
        for times in (2, 2, 3):
            try:
                step(times)
            except KeyboardInterrupt:
                print(times, flush=True)
        """,
        status=-signal.SIGINT,
    )
    assert done.out == "2\n2\n"
