"""Merges requests into batches: a bounded queue per version, and threads that all queues share."""

from __future__ import annotations

import math
import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from attrs import define, evolve, field, frozen

from xlapy.ir import Array
from xlapy.serving.batch_sizes import BatchingParameters
from xlapy.serving.status import Code, ServingError, as_serving_error
from xlapy.stopping import StopFlag, current_flag

R = TypeVar("R")

_Awaited: TypeAlias = "Future[Any] | Callable[[], Future[Any]]"

_LONGEST_WAIT = 3600.0


class PostponedError(Exception):
    """From a request's work: do it again, once the job that `start` begins is done."""

    def __init__(self, start: Callable[..., Future[Any]]) -> None:
        #: With `is_needed=False`, no request will wait for the job.
        self.start = start


class BatchRunner(Protocol):
    """Requests share a batch only if they name equal runners.

    If it has a true `is_ragged`, their other axes may differ too, and zeros fill the shorter ones.
    """

    def sizes(self, waiting_rows: int) -> Sequence[int]:
        """The batch sizes that can run now, increasing. It must not block."""

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """Row `i` of each result must depend only on row `i` of the arrays."""


@define(eq=False)
class _Request:
    future: Future[Any]
    #: Takes the results, or for a request that is not batched nothing, and gives the answer.
    finish: Callable[..., Any]
    #: The outcome of each part, once it has run.
    parts: list[Sequence[Array] | ServingError | None]
    started: bool = False
    #: That of the caller who submitted it.
    stop: StopFlag = field(factory=lambda: current_flag.get() or StopFlag())


@frozen(eq=False)
class _Task:
    request: _Request
    part: int = 0
    arrays: Sequence[Array] = ()
    rows: int = 0
    arrived: float = field(factory=time.monotonic)


@define
class _Lane:
    """The waiting tasks of one runner."""

    tasks: deque[_Task] = field(factory=deque)
    rows: int = 0


class Scheduler:
    """A pool of threads that visits the queues in turn."""

    def __init__(self, threads: int) -> None:
        self.changed = threading.Condition()
        #: The queues that hold work. One moves to the back when it is served.
        self.active: dict[BatchQueue, None] = {}
        self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, name="xlapy-batch", daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Finish the queued work, and stop."""
        with self.changed:
            self._closed = True
            self.changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while work := self._next_work():
            work()
            del work  # An idle thread must not keep a model alive.

    def _next_work(self) -> Callable[[], None] | None:
        with self.changed:
            while self.active or not self._closed:
                work = self._take()
                if not isinstance(work, float):
                    if self.active:
                        self.changed.notify()
                    return work
                self.changed.wait(work)
        return None

    def _take(self) -> Callable[[], None] | float:
        """Work that is due, or else the seconds until some is."""
        now, wait = time.monotonic(), _LONGEST_WAIT
        for queue in self.active:
            work = queue.take(float("inf") if self._closed else now)
            if isinstance(work, float):
                wait = min(wait, work)
                continue
            del self.active[queue]
            if queue.has_work:
                self.active[queue] = None
            return work
        return wait


class BatchQueue:
    """The waiting requests of one version. A future that is cancelled in time never runs.

    Args:
        parameters: How to batch, or None to run every request alone.
        max_calls: How many requests that run alone may wait, and how many may wait for `after`.
        observe: Told the rows and the padded size of each batch.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        parameters: BatchingParameters | None = None,
        max_calls: int = 512,
        observe: Callable[[int, int], None] = lambda rows, size: None,
    ) -> None:
        self.parameters = parameters
        self._scheduler, self._max_calls, self._observe = scheduler, max_calls, observe
        self._lanes: dict[BatchRunner | None, _Lane] = {}
        self._rows = self._parked = 0

    @property
    def has_work(self) -> bool:
        return bool(self._lanes)

    @property
    def depth(self) -> int:
        with self._scheduler.changed:
            return self._parked + sum(len(lane.tasks) for lane in self._lanes.values())

    def call(self, function: Callable[[], R], after: _Awaited | None = None) -> Future[R]:
        """Run `function` alone, once `after` is done. If that fails, so does this.

        `after` may be what starts a future, which is then not started if too many requests wait.
        """
        return self._admit(None, [_Task(_Request(Future(), function, []))], after)

    def submit(
        self,
        runner: BatchRunner,
        arrays: Sequence[Array],
        finish: Callable[[Sequence[Array]], R],
        after: Future[Any] | None = None,
    ) -> Future[R]:
        """Run arrays with the same number of rows in batches, and `finish` their results."""
        assert self.parameters is not None
        rows, step = len(arrays[0]), self.parameters.largest_batch
        self.parameters.check_request(rows)
        starts = range(0, rows, step)
        request = _Request(Future(), finish, [None] * len(starts))
        tasks = [
            _Task(request, part, [x[start : start + step] for x in arrays], min(step, rows - start))
            for part, start in enumerate(starts)
        ]
        return self._admit(runner, tasks, after)

    def _admit(
        self, runner: BatchRunner | None, tasks: list[_Task], after: _Awaited | None
    ) -> Future[Any]:
        if after is None:
            self._enqueue(runner, tasks)
        else:
            with self._scheduler.changed:
                if self._parked >= self._max_calls:
                    raise _full()
                self._parked += 1
            future = after if isinstance(after, Future) else after()
            future.add_done_callback(partial(self._unpark, runner, tasks))
        return tasks[0].request.future

    def _unpark(self, runner: BatchRunner | None, tasks: list[_Task], after: Future[Any]) -> None:
        with self._scheduler.changed:
            self._parked -= 1
        try:
            if (error := after.exception()) is None:
                return self._enqueue(runner, tasks)
        except Exception as refusal:
            error = refusal
        if _start(tasks[0].request):
            self._finish(tasks, [as_serving_error(error)] * len(tasks))
        return None

    def _postpone(self, runner: BatchRunner | None, task: _Task, error: PostponedError) -> None:
        try:
            # It has waited for a batch to fill once already.
            self._admit(runner, [evolve(task, arrived=-math.inf)], error.start)
        except ServingError as refusal:
            self._finish([task], [refusal])

    def _run_alone(self, task: _Task) -> None:
        if _start(request := task.request):
            try:
                _settle(request.future, partial(request.stop.call, request.finish))
            except PostponedError as error:
                self._postpone(None, task, error)

    def _enqueue(self, runner: BatchRunner | None, tasks: list[_Task]) -> None:
        rows = sum(task.rows for task in tasks)
        with self._scheduler.changed:
            lane = self._lanes.get(runner) or _Lane()
            if runner is None or self.parameters is None:
                if len(lane.tasks) >= self._max_calls:
                    raise _full()
            elif self._rows and self._rows + rows > self.parameters.queue_rows:
                raise _full()
            self._lanes[runner] = lane
            lane.tasks += tasks
            lane.rows += rows
            self._rows += rows
            self._scheduler.active[self] = None
            self._scheduler.changed.notify()

    def take(self, now: float) -> Callable[[], None] | float:
        """For the scheduler, under its lock: the oldest work that is due, or the wait for it."""
        wait = _LONGEST_WAIT
        for runner, lane in sorted(self._lanes.items(), key=lambda x: x[1].tasks[0].arrived):
            if runner is None or self.parameters is None:
                return partial(self._run_alone, self._pop(None, lane))
            due = lane.tasks[0].arrived + self.parameters.batch_timeout_micros / 1e6
            if due > now and lane.rows < self.parameters.largest_batch:
                wait = min(wait, due - now)
                continue
            sizes = runner.sizes(lane.rows)
            batch, room = list[_Task](), min(sizes[-1], self.parameters.largest_batch)
            while lane.tasks and (lane.tasks[0].rows <= room or not batch):
                task = self._pop(runner, lane)
                if _start(task.request):
                    batch.append(task)
                    room -= task.rows
            return partial(self._run_batch, runner, sizes, batch)
        return wait

    def _pop(self, runner: BatchRunner | None, lane: _Lane) -> _Task:
        task = lane.tasks.popleft()
        lane.rows -= task.rows
        self._rows -= task.rows
        if not lane.tasks:
            del self._lanes[runner]
        return task

    def _run_batch(self, runner: BatchRunner, sizes: Sequence[int], batch: list[_Task]) -> None:
        if not batch:
            return None
        outcomes: list[Sequence[Array] | ServingError]
        try:
            # Any one request stops the batch's loops, and the others then run again.
            with ExitStack() as stack:
                stop = StopFlag()
                for task in batch:
                    stack.enter_context(task.request.stop.listening(stop.set))
                outcomes = list(stop.call(self._run_together, runner, sizes, batch))
        except PostponedError as error:
            if len(batch) == 1:
                return self._postpone(runner, batch[0], error)
            # None waits for a program for the whole batch, if there is one for it alone.
            error.start(is_needed=False)
            outcomes = []
        except BaseException as error:
            outcomes = [as_serving_error(error)]
        if len(outcomes) < len(batch):
            # One of them may be at fault, and must not take the others with it.
            for task in batch:
                self._run_batch(runner, sizes, [task])
            return None
        return self._finish(batch, outcomes)

    def _finish(
        self, tasks: list[_Task], outcomes: Sequence[Sequence[Array] | ServingError]
    ) -> None:
        for task, outcome in zip(tasks, outcomes):
            request = task.request
            with self._scheduler.changed:
                request.parts = request.parts or [None]
                request.parts[task.part] = outcome
                is_complete = all(part is not None for part in request.parts)
            if is_complete:
                _settle(request.future, partial(_assemble, request))

    def _run_together(
        self, runner: BatchRunner, sizes: Sequence[int], batch: list[_Task]
    ) -> list[list[Array]]:
        edges = [0]
        for task in batch:
            edges.append(edges[-1] + task.rows)
        size = sizes[at] if (at := bisect_left(sizes, edges[-1])) < len(sizes) else edges[-1]
        columns = [list(column) for column in zip(*[task.arrays for task in batch])]
        if size > edges[-1]:
            # Copies of a real row are valid input, which zeros need not be.
            for column in columns:
                column.append(np.repeat(column[0][:1], size - edges[-1], axis=0))
        join = _joined_with_zeros if getattr(runner, "is_ragged", False) else _joined
        results = runner.run(list(map(join, columns)))
        self._observe(edges[-1], size)
        if any(result.shape[:1] != (size,) for result in results):
            problem = "Batched output tensor's 0th dimension does not equal the inputs' rows"
            raise ServingError(Code.FAILED_PRECONDITION, problem)
        return [[result[start:stop] for result in results] for start, stop in pairwise(edges)]


def call_now(function: Callable[[], R]) -> Future[R]:
    """Like `BatchQueue.call`, but on this thread: for work that is shorter than the handover."""
    _settle(future := Future[R](), function)
    return future


def then(first: Future[Any], finish: Callable[[Any], R]) -> Future[R]:
    """`first` gives what `finish` takes, or another future that will."""
    reply = Future[R]()
    reply.set_running_or_notify_cancel()

    def forward(done: Future[Any]) -> None:
        try:
            if isinstance(result := done.result(), Future):
                result.add_done_callback(forward)
            else:
                reply.set_result(finish(result))
        except BaseException as error:
            reply.set_exception(error)

    first.add_done_callback(forward)
    return reply


def _full() -> ServingError:
    problem = "The batch scheduling queue to which this task was submitted is full"
    return ServingError(Code.UNAVAILABLE, problem)


def _start(request: _Request) -> bool:
    if not request.started:
        request.started = True
        request.future.set_running_or_notify_cancel()
    return not request.future.cancelled()


def _settle(future: Future[R], function: Callable[[], R]) -> None:
    try:
        result = function()
    except PostponedError:
        raise
    except BaseException as error:
        future.set_exception(as_serving_error(error))
    else:
        future.set_result(result)


def _assemble(request: _Request) -> Any:
    parts = []
    for part in request.parts:
        if isinstance(part, ServingError):
            raise as_serving_error(part)
        parts.append(part or ())
    return request.finish(list(map(_joined_with_zeros, zip(*parts))))


def _joined(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _joined_with_zeros(arrays: Sequence[Array]) -> Array:
    longest = [max(sizes) for sizes in zip(*[each.shape[1:] for each in arrays])]
    if all(list(each.shape[1:]) == longest for each in arrays):
        return _joined(arrays)
    whole, start = np.zeros((sum(map(len, arrays)), *longest), arrays[0].dtype), 0
    for each in arrays:
        whole[start:][tuple(map(slice, each.shape))] = each
        start += len(each)
    return whole
