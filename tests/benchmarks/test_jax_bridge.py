import numpy as np
import pytest

from benchmarks import jax_bridge
from benchmarks.timing import Effort

pytestmark = pytest.mark.integration


def test_every_engine_is_timed():
    timings = jax_bridge.measure(lambda x: x + 1, [np.zeros(8, np.float32)], Effort(1, 0))
    assert [timing.calls for timing in timings] == [2] * len(jax_bridge.ENGINES)
