"""The supervisor of child processes."""

import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import pytest

from xlapy.child.supervisor import Child, ChildError, HungError, IdleWorkers, run_tool

JOB = """
import os, subprocess, sys, time
print("noise at import")
def answer(action, data=b""):
    if action == b"die":
        print("last words", file=sys.stderr, flush=True)
        os._exit(3)
    if action == b"hang":
        time.sleep(600)
    if action == b"spawn":
        data = b"%d" % subprocess.Popen(["sleep", "600"]).pid
    print("noise", flush=True)
    return [data, b""]
def start():
    return answer
"""


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    child = Child.worker(str(tmp_path / "job.py"), name="the job")
    assert child.ask(b"echo", timeout=60) == [b"", b""]
    yield child
    child.close()


def ends(pid):
    for _ in range(600):
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
        if state.strip()[:1] in (b"", b"Z"):
            return True
        time.sleep(0.05)
    return False


def test_large_frames_pass_whatever_the_job_prints(worker):
    data = os.urandom(1 << 20)
    assert worker.ask(b"echo", data, timeout=60) == [data, b""]
    assert "noise at import" in worker.messages()
    assert worker.messages() == ""


def test_a_death_gives_the_status_and_the_last_output(worker):
    worker.messages()
    with pytest.raises(ChildError, match="the job exited with status 3: last words"):
        worker.ask(b"die", timeout=60)


def test_a_hang_ends_the_worker_and_what_it_started(worker):
    tool = int(worker.ask(b"spawn", timeout=60)[0])
    with pytest.raises(HungError):
        worker.ask(b"hang", timeout=0.1)
    assert ends(worker.pid) and ends(tool)


def test_ctrl_c_ends_the_worker(worker, request):
    # A process that a shell starts in the background ignores the signal.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        worker.ask(b"hang", timeout=60)
    assert ends(worker.pid)


def test_a_fork_neither_uses_nor_ends_its_parents_workers(worker):
    idle = IdleWorkers(most=1)
    idle.keep(worker)
    assert Child(lambda: [repr(idle.take()).encode()], "fork").reply_of_fork(60) == [b"None"]
    assert idle.take("another key") is None
    assert idle.take().ask(b"echo", b"x", timeout=60) == [b"x", b""]


def test_a_tool_that_never_stops_talking_still_times_out():
    assert run_tool(["sh", "-c", "cat; echo a; echo b >&2; exit 2"], 60) == (2, "a\nb\n")
    with pytest.raises(HungError):
        run_tool(["sh", "-c", "while :; do echo a; sleep 0.01; done"], 0.2)
    with pytest.raises(ChildError, match="cannot start"):
        run_tool(["/no/such/tool"], 60)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs O_ASYNC on a pipe")
@pytest.mark.parametrize("program", ["['sleep', '600']", "lambda: time.sleep(600)"])
def test_a_child_does_not_outlive_its_killed_parent(program):
    script = f"""if True:
        import os, time
        from xlapy.child.supervisor import Child
        child = Child({program}, "sleeper")
        print(child.pid, flush=True)
        os.kill(os.getpid(), 9)
    """
    done = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, timeout=120)
    assert ends(int(done.stdout))
