"""A loop that never ends is stopped by a flag, or by Ctrl-C."""

import gc
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xlapy
from tests.support.every_backend import every_backend  # noqa: F401
from xlapy.ir import I32, Builder, TensorType, ops

ENDS, NEVER_ENDS = np.int32(2), np.int32(0)


def counting():
    """Counts by its input until it gets to 6."""
    types, build = [TensorType((), I32)] * 2, Builder()
    test = Builder.trace(types, lambda b, count, _: b.compare("NE", count, 6))
    loop = ops.While(test, Builder.trace(types, lambda b, count, step: (b.add(count, step), step)))
    return build.finish(build.apply_all(loop, build.constant(0, I32), build.parameter(types[0]))[0])


def soon(action):
    threading.Timer(0.05, action).start()


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.fixture
def on_ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    # Python drops a KeyboardInterrupt that arrives while the collector runs a finalizer.
    gc.disable()
    yield lambda handler: signal.signal(signal.SIGINT, handler)
    gc.enable()
    signal.signal(signal.SIGINT, previous)


def test_a_flag_and_ctrl_c_stop_it(backend, on_ctrl_c):
    run, flag = xlapy.compile(counting(), backend, fallback=False), xlapy.StopFlag()
    assert int(flag.call(run, ENDS)[0]) == 6
    soon(flag.set)
    with pytest.raises(xlapy.StoppedError):
        flag.call(run, NEVER_ENDS)
    with pytest.raises(KeyboardInterrupt):
        soon(press_ctrl_c)
        run(NEVER_ENDS)
    assert int(run(ENDS)[0]) == 6


def test_each_call_of_a_saved_file_has_its_own_flag(tmp_path):
    xlapy.compile(counting(), donate=[0]).save(tmp_path / "model.xlapy")
    run = xlapy.compile(xlapy.load(tmp_path / "model.xlapy"))
    flags = [xlapy.StopFlag(), xlapy.StopFlag()]
    with ThreadPoolExecutor(2) as threads:
        first, second = (threads.submit(flag.call, run, NEVER_ENDS) for flag in flags)
        soon(flags[0].set)
        assert isinstance(first.exception(), xlapy.StoppedError)
        went_on = int(run(ENDS)[0]) == 6 and not second.done()
        flags[1].set()
        assert went_on and isinstance(second.exception(), xlapy.StoppedError)


def test_a_handler_that_returns_lets_the_call_go_on(on_ctrl_c):
    run, flag, presses = xlapy.compile(counting()), xlapy.StopFlag(), []
    on_ctrl_c(lambda *_: (presses.append(1), soon(flag.set)))
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno())
        soon(press_ctrl_c)
        with pytest.raises(xlapy.StoppedError):
            flag.call(run, NEVER_ENDS)
        # An event loop keeps its descriptor, and hears of the signal.
        assert signal.set_wakeup_fd(previous) == writer.fileno()
        assert (presses, list(reader.recv(8))) == ([1], [signal.SIGINT])
