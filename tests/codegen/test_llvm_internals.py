import subprocess
import sys

import llvmlite
import pytest

from xlapy.codegen import llvm_internals
from xlapy.codegen.native import prepare_object
from xlapy.codegen.target import host_target

FORKS = """
import os, signal, threading, time
import numpy as np, xlapy
from xlapy.codegen.native import compile_object, prepare_object
from xlapy.codegen.target import host_target

def compiles(size):
    build, x = xlapy.Builder(), np.ones(size, np.float32)
    function = build.finish(build.negate(build.input(x.shape, np.float32)))
    return np.asarray(xlapy.compile(function, "cpu")(x)[0]).sum() == -size

def keep_busy(work):
    while not done.is_set():
        work()

compiles(1)
ir = "".join(f"define i32 @f{n}(i32 %x) {{ ret i32 %x }}" for n in range(50))
done, target, sizes = threading.Event(), host_target(), iter(range(100, 10**9))
for work in (
    lambda: compile_object(ir, target),
    lambda: prepare_object(ir, target)(),
    lambda: compiles(next(sizes)),
):
    threading.Thread(target=keep_busy, args=[work]).start()
try:
    for size in range(2, 22):
        time.sleep(0.01)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            os._exit(not compiles(size))
        assert os.waitpid(child, 0)[1] == 0, f"fork {size - 1} failed"
finally:
    done.set()
"""


@pytest.mark.integration
def test_a_fork_while_other_threads_compile_can_compile(monkeypatch):
    monkeypatch.setenv("XLAPY_CACHE", "off")
    subprocess.run([sys.executable, "-W", "ignore", "-c", FORKS], check=True, timeout=300)


def test_an_unknown_llvmlite_gives_the_same_code_through_its_public_api(monkeypatch):
    ir = "define i32 @f(i32 %x) { ret i32 %x }"
    expected = prepare_object(ir, host_target())()
    monkeypatch.setattr(llvmlite, "__version__", "9.0.0")
    monkeypatch.delattr(llvm_internals, "ffi")
    assert prepare_object(ir, host_target())() == expected
