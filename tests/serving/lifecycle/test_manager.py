"""A state machine drives the manager, with fake loaders, threads and time."""

import os

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from xlapy.errors import XlapyError
from xlapy.serving import Loader, Manager, availability_preserving, resource_preserving
from xlapy.serving.lifecycle.policy import State
from xlapy.serving.status import Code, ServingError

CAPACITY, RETRIES, INTERVAL = 10, 2, 5
NAMES = st.sampled_from("ab")
VERSIONS = st.integers(1, 4)
#: Its size, the step that fails, and how many attempts do. This is also its revision.
CONTENTS = st.tuples(
    st.sampled_from([1, 3, 6, 11]),
    st.sampled_from(["estimate", "load", "warm"]),
    st.sampled_from([0, 0, 0, 1, 99]),
)


class World:
    """Stands in for the executors and the clock, and records what the loaders do."""

    def __init__(self, policy):
        self.jobs, self.timers, self.now, self.holding = [], [], 0, []
        self.aspired, self.faults = {}, []
        self.manager = Manager(
            policy,
            capacity=lambda device: CAPACITY,
            max_retries=RETRIES,
            retry_seconds=INTERVAL,
            loads=self,
            unloads=self,
            clock=self.call_later,
        )

    def submit(self, function, *arguments):
        self.jobs.append(lambda: function(*arguments))

    def shutdown(self):
        pass

    def call_later(self, seconds, function):
        self.timers.append(timer := [self.now + seconds, function])
        return timer.clear

    def advance(self, seconds):
        self.now += seconds
        for timer in list(self.timers):
            if timer and timer[0] <= self.now:
                function = timer[1]
                timer.clear()
                function()

    def finish(self):
        while self.jobs:
            self.jobs.pop(0)()

    def aspire(self, name, versions):
        self.aspired[name] = versions
        loaders = {v: FakeLoader(self, name, v, contents) for v, contents in versions.items()}
        self.manager.aspire(name, loaders)
        return loaders

    def available(self, name):
        return {x.version for x in self.manager.status(name) if x.state is State.AVAILABLE}


class FakeLoader(Loader):
    """The manager would swallow a failed assertion, so faults are recorded."""

    def __init__(self, world, name, version, contents):
        self.world, self.name, self.version, self.revision = world, name, version, contents
        self.size, self.failing_step, self.failing_attempts = contents
        self.attempts = self.unloads = self.handles = 0
        self.is_warm = False

    @property
    def is_aspired(self):
        return self.world.aspired[self.name].get(self.version) == self.revision

    def step(self, name):
        if name == self.failing_step and self.attempts <= self.failing_attempts:
            raise XlapyError(f"{name} failed")

    def estimate_memory(self):
        self.attempts += 1
        self.step("estimate")
        return {"chip": self.size}

    def load(self):
        self.world.holding.append(self)
        self.world.on_load(self)
        self.step("load")
        return self

    def warm_up(self, servable):
        self.step("warm")
        self.is_warm = True

    def unload(self):
        self.unloads += 1
        self.is_warm = False
        if self.handles or self.unloads != self.attempts:
            self.world.faults.append("an unload was early or repeated")
        if self in self.world.holding:
            self.world.holding.remove(self)


class Machine(RuleBasedStateMachine):
    def __init__(self, policy):
        super().__init__()
        self.policy, self.world = policy, World(policy)
        self.world.on_load = self.on_load
        self.handles, self.promised = [], set()

    def on_load(self, loader):
        if sum(each.size for each in self.world.holding) > CAPACITY:
            self.world.faults.append("the device is over its memory")
        stale = [x for x in self.world.holding if x.name == loader.name and not x.is_aspired]
        if self.policy is resource_preserving and stale:
            self.world.faults.append("a load began while an unwanted version held memory")

    @rule(name=NAMES, versions=st.dictionaries(VERSIONS, CONTENTS, max_size=3))
    def aspire(self, name, versions):
        self.world.aspire(name, versions)
        if not versions:
            self.promised.discard(name)

    @rule(name=NAMES, version=VERSIONS, contents=CONTENTS)
    def add_or_drop_one(self, name, version, contents):
        versions = dict(self.world.aspired.get(name, {}))
        if not versions.pop(version, None):
            versions[version] = contents
        self.aspire(name, versions)

    @precondition(lambda self: self.world.jobs)
    @rule(index=st.integers(0, 9))
    def run_a_job(self, index):
        self.world.jobs.pop(index % len(self.world.jobs))()

    @rule()
    def run_all_jobs(self):
        self.world.finish()

    @rule(seconds=st.integers(1, INTERVAL))
    def pass_time(self, seconds):
        self.world.advance(seconds)

    @rule(name=NAMES, version=st.none() | VERSIONS, by_label=st.booleans())
    def acquire(self, name, version, by_label):
        available, manager = self.world.available(name), self.world.manager
        if version and by_label:
            manager.set_labels(name, {"label": version})
        asked = "label" if version and by_label else version
        if not available or version not in (None, *available):
            with pytest.raises(ServingError) as refusal:
                manager.acquire(name, asked)
            assert refusal.value.code is Code.NOT_FOUND
            return
        handle = manager.acquire(name, asked)
        latest = max(available & self.world.aspired[name].keys() or available)
        assert handle.version == handle.servable.version == (version or latest)
        handle.servable.handles += 1
        self.handles.append(handle)

    @precondition(lambda self: self.handles)
    @rule(index=st.integers(0, 9))
    def release(self, index):
        handle = self.handles.pop(index % len(self.handles))
        handle.servable.handles -= 1
        handle.release()
        handle.release()

    @invariant()
    def promises_hold(self):
        world = self.world
        assert not world.faults
        assert all(handle.servable.is_warm for handle in self.handles)
        reserved = world.manager.reserved_memory().get("chip", 0)
        assert reserved == sum(each.size for each in world.holding) <= CAPACITY
        serving = {
            name for name, wanted in world.aspired.items() if wanted and world.available(name)
        }
        if self.policy is availability_preserving:
            assert self.promised <= serving
        self.promised = serving

    def teardown(self):
        """Given time, every sound version that fits is served. Then nothing is left behind."""
        world = self.world
        while self.handles:
            self.release(0)
        for _ in range(RETRIES + 2):
            world.finish()
            world.advance(INTERVAL)
        assert not world.jobs and not any(world.timers)
        free = CAPACITY - sum(each.size for each in world.holding)
        for name, versions in world.aspired.items():
            for version, (size, _, failing_attempts) in versions.items():
                assert version in world.available(name) or failing_attempts == 99 or size > free
        world.manager.close(timeout=0)
        world.finish()
        assert world.manager.close(timeout=0)
        assert not world.holding and not world.faults


@pytest.mark.parametrize("policy", [availability_preserving, resource_preserving])
def test_the_manager_keeps_its_promises(policy, caplog):
    caplog.set_level("ERROR", "xlapy.serving")
    examples = 3000 if os.environ.get("XLAPY_FULL") else 120
    limits = settings(derandomize=True, deadline=None, database=None, max_examples=examples)
    run_state_machine_as_test(lambda: Machine(policy), settings=limits)


@pytest.fixture
def world():
    world = World(availability_preserving)
    world.on_load = lambda loader: None
    return world


def test_retries_are_spaced_and_counted(world):
    loader = world.aspire("a", {1: (1, "load", 99)})[1]
    attempts = []
    for _ in range(4 * INTERVAL):
        world.aspire("a", {1: (1, "load", 99)})
        world.finish()
        attempts.append(loader.attempts)
        world.advance(1)
    assert attempts == [1] * INTERVAL + [2] * INTERVAL + [3] * 2 * INTERVAL
    (status,) = world.manager.status("a")
    assert (status.state, str(status.error)) == (State.END, "load failed")


def test_a_load_that_does_not_fit_is_refused_until_there_is_room(world):
    world.aspire("a", {1: (6, "", 0)})
    world.aspire("b", {1: (6, "", 0)})
    world.finish()
    (status,) = world.manager.status("b")
    assert status.error.code is Code.RESOURCE_EXHAUSTED
    assert "needs 6 bytes on chip, where 4 of 10 are free" in str(status.error)
    world.aspire("a", {})
    world.finish()
    assert world.available("b") == {1}


def test_the_highest_version_loads_first(world):
    world.aspire("a", dict.fromkeys([1, 3, 2], (1, "", 0)))
    world.finish()
    assert [each.version for each in world.holding] == [3, 2, 1]
