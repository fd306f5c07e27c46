import threading
from concurrent.futures import Future

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xlapy.errors import XlapyError
from xlapy.serving import BatchQueue, Scheduler
from xlapy.serving.batch_sizes import BatchingParameters
from xlapy.serving.status import Code, ServingError

FOR_EVER = 10**12


class Doubler:
    """Fails on a negative number."""

    def __init__(self, *sizes):
        self.allowed, self.batches = sizes, []

    def sizes(self, waiting_rows):
        return self.allowed

    def run(self, arrays):
        self.batches.append(arrays[0].tolist())
        if (arrays[0] < 0).any():
            raise XlapyError("negative")
        return [arrays[0] * 2]


class Bench:
    """A scheduler whose only thread is held until `release`, so that work piles up."""

    def __enter__(self):
        self.scheduler, self._gate, held = Scheduler(1), threading.Event(), threading.Event()
        BatchQueue(self.scheduler).call(lambda: (held.set(), self._gate.wait()))
        held.wait()
        return self

    def queue(self, max_calls=512, **parameters):
        return BatchQueue(self.scheduler, BatchingParameters(**parameters), max_calls)

    def release(self):
        self._gate.set()

    def __exit__(self, *_):
        self.release()
        self.scheduler.close()


def submit(queue, runner, *rows, after=None):
    return queue.submit(runner, [np.array(rows)], lambda results: results[0].tolist(), after)


def refusal(action):
    with pytest.raises(ServingError) as caught:
        action()
    return caught.value.code


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 20), st.booleans()), max_size=12))
def test_each_request_gets_its_own_rows_whatever_its_neighbours_do(requests):
    runners, sent = [Doubler(2, 8), Doubler(8)], []
    with Bench() as bench:
        queue = bench.queue(
            max_batch_size=8, enable_large_batch_splitting=True, max_enqueued_batches=99
        )
        for index, (which, count, is_bad) in enumerate(requests):
            rows = [1000 * which + 20 * index + row for row in range(count)]
            rows[-1] = -1 if is_bad else rows[-1]
            sent.append((rows, submit(queue, runners[which], *rows)))
    for rows, future in sent:
        if -1 in rows:
            assert str(future.exception()) == "negative"
        else:
            assert future.result() == [2 * row for row in rows]
    for which, runner in enumerate(runners):
        assert {len(batch) for batch in runner.batches} <= set(runner.allowed)
        assert {row // 1000 for batch in runner.batches for row in batch} <= {which, -1}


def test_batches_fill_up_and_are_padded_with_a_real_row():
    runner = Doubler(2, 4)
    with Bench() as bench:
        queue = bench.queue(max_batch_size=4)
        for rows in ([1], [2, 3], [4, 5], [6]):
            submit(queue, runner, *rows)
    assert runner.batches == [[1, 2, 3, 1], [4, 5, 6, 4]]


def test_a_batch_waits_for_its_timeout_unless_it_is_full():
    runner = Doubler(2)
    with Bench() as bench:
        patient = bench.queue(max_batch_size=2, batch_timeout_micros=FOR_EVER)
        first = submit(patient, runner, 1)
        bench.release()
        assert submit(bench.queue(batch_timeout_micros=1000), Doubler(2), 5).result() == [10]
        assert not first.done()
        assert submit(patient, runner, 2).result() == [4]
    assert runner.batches == [[1, 2]]


def test_queues_take_turns():
    runner = Doubler(1)
    with Bench() as bench:
        for rows in ([1, 2, 3], [10, 20]):
            queue = bench.queue(max_batch_size=1)
            for row in rows:
                submit(queue, runner, row)
    assert runner.batches == [[1], [10], [2], [20], [3]]


def test_a_full_queue_is_unavailable():
    with Bench() as bench:
        queue, runner = bench.queue(1, max_batch_size=2, max_enqueued_batches=2), Doubler(2)
        accepted = [submit(queue, runner, 1, 2), submit(queue, runner, 3, 4), queue.call(list)]
        parked = submit(queue, runner, 5, after=(compiled := Future()))
        assert queue.depth == 4
        assert refusal(lambda: submit(queue, runner, 5)) is Code.UNAVAILABLE
        assert refusal(lambda: queue.call(list)) is Code.UNAVAILABLE
        assert refusal(lambda: queue.call(list, after=compiled)) is Code.UNAVAILABLE
        compiled.set_result(None)
        assert parked.exception().code is Code.UNAVAILABLE
    assert [each.result() for each in accepted] == [[2, 4], [6, 8], []]


@pytest.mark.parametrize("splits", [False, True])
def test_a_request_over_the_maximum_is_invalid(splits):
    with Bench() as bench:
        queue = bench.queue(
            max_batch_size=2, enable_large_batch_splitting=splits, max_execution_batch_size=1
        )
        assert refusal(lambda: submit(queue, Doubler(2), 1, 2, 3)) is Code.INVALID_ARGUMENT


def test_a_cancelled_request_never_runs():
    runner = Doubler(1, 2)
    with Bench() as bench:
        queue = bench.queue()
        assert submit(queue, runner, 1).cancel()
        submit(queue, runner, 2)
    assert runner.batches == [[2]]


SPLITTING = {
    "max_batch_size": 128,
    "enable_large_batch_splitting": True,
    "max_execution_batch_size": 32,
}


@pytest.mark.parametrize("sizes", [[8, 32, 128], [8, 64, 128], [8, 32]])
def test_allowed_sizes_past_the_execution_size_are_accepted_and_never_run(sizes):
    parameters = BatchingParameters(**SPLITTING, allowed_batch_sizes=sizes)
    assert (parameters.allowed_batch_sizes, parameters.largest_request) == ((8, 32), 128)


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_batch_size": 0},
        {**SPLITTING, "allowed_batch_sizes": [8, 64]},
        {"batch_timeout_micros": -1},
        {"max_batch_size": 4, "allowed_batch_sizes": [2, 1, 4]},
        {"max_batch_size": 4, "allowed_batch_sizes": [0, 4]},
        {"max_batch_size": 4, "allowed_batch_sizes": [1, 2]},
        {"max_batch_size": 4, "enable_large_batch_splitting": True, "max_execution_batch_size": 8},
    ],
)
def test_bad_parameters_are_named(parameters):
    with pytest.raises(ServingError, match=list(parameters)[-1]):
        BatchingParameters(**parameters)
