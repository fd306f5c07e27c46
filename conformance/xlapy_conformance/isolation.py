"""Keeps the backend in a process of its own, so that a crash or a hang is only a finding."""

from __future__ import annotations

import json
import math
import signal
import time
from typing import Any

from xlapy.child.supervisor import Child, ChildError, HungError
from xlapy.errors import XlapyError
from xlapy_conformance.encoding import Json
from xlapy_conformance.outcomes import Outcome

#: The worker ends itself when its time is up. This much later it is killed.
_GRACE_SECONDS = 10
#: Starting Python and importing a plugin are not held to a short timeout meant for one case.
_START_SECONDS = 60
_LOG_LINES = 14
#: A worker that starts with one of these requests does not open the device.
_DEVICELESS = ("limits", "compile", "reset")


class StoppedError(XlapyError):
    """The run cannot go on. That is no finding, and what it has found so far stands."""


class OutOfTimeError(StoppedError):
    """The budget is spent."""


class IsolatedBackend:
    """Starts a worker when first asked, and another after each that dies."""

    module = "xlapy_conformance.worker"

    def __init__(self, spec: str, deadline: float = math.inf, cache: str = "off") -> None:
        self.spec = spec
        #: By `time.monotonic`. No request outlasts it.
        self.deadline = deadline
        #: More fields for each worker's first request.
        self.opening: Json = {}
        self._cache = cache
        self._worker: Child | None = None

    def ask(self, request: str, timeout: float, **fields: Any) -> Json:
        """The worker's reply. It has an `outcome` that fails if the worker died or hung."""
        self.check_deadline()
        if (worker := self._worker) is None:
            worker = self._worker = Child.worker(
                self.module,
                self.spec,
                name="the process",
                environment={"XLAPY_CACHE": self._cache},
                may_dump_core=True,
            )
            opening = {"request": "open", "device": request not in _DEVICELESS, **self.opening}
            opened = self._exchange(worker, opening, max(timeout, _START_SECONDS))
            if opened["outcome"] != Outcome.NATIVE:
                self.close()
                return opened
        reply = self._exchange(worker, {"request": request, **fields}, timeout)
        if reply.get("restart"):
            self.close()
        return reply

    def check_deadline(self) -> None:
        if time.monotonic() >= self.deadline:
            raise OutOfTimeError("the budget ran out")

    def kill(self) -> None:
        """End the request that another thread waits for."""
        if worker := self._worker:
            worker.interrupt()

    def _exchange(self, worker: Child, request: Json, timeout: float) -> Json:
        patience = min(timeout + _GRACE_SECONDS, self.deadline - time.monotonic())
        try:
            (reply,) = worker.ask(
                json.dumps(request).encode(), timeout=patience, own_timeout=timeout
            )
        except ChildError as error:
            self.close()
            if error.status in (None, -signal.SIGKILL):
                self.check_deadline()
            return _post_mortem(error, timeout)
        except BaseException:
            self.close()
            raise
        worker.messages()  # They have no bearing on a later crash.
        return dict(json.loads(reply))

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close(grace=1)  # The backend may want to release its device.


def _post_mortem(error: ChildError, timeout: float) -> Json:
    lines = [line for line in error.output.splitlines() if line.strip()]
    # The stacks that faulthandler writes start with one of these.
    marks = [n for n, line in enumerate(lines) if line.startswith(("Timeout (", "Fatal Python"))]
    timed_out = bool(marks) and lines[marks[-1]].startswith("Timeout (")
    shown = lines[max(marks[-1] - 3, 0) :][:_LOG_LINES] if marks else lines[-_LOG_LINES:]
    if timed_out or isinstance(error, HungError):
        outcome, cause = Outcome.HUNG, f"no answer in {timeout:g} seconds"
    elif (status := error.status) is None:
        outcome, cause = Outcome.CRASHED, str(error)
    elif status < 0:
        outcome, cause = Outcome.CRASHED, f"the process died: {signal.strsignal(-status)}"
    else:
        outcome, cause = Outcome.CRASHED, f"the process exited with status {status}"
    return {"outcome": outcome, "message": "\n".join([cause, *shown]), "fatal": True}
