import threading

import pytest

from xlapy.errors import LimitError, XlapyError
from xlapy.serving.servables.shapes import SECONDS_PER_EXTRA_SHAPE, Family, ShapeCache
from xlapy.serving.status import Code, ServingError


class Shapes:
    def __init__(self, limit):
        self.now, self.compiled, self.error, self.gate = 0.0, [], None, threading.Event()
        self.cache = ShapeCache(limit, lambda: self.now)
        self.gate.set()

    def request(self, key, size=1):
        def compile(size):
            self.gate.wait()
            self.compiled.append((key, size))
            if self.error:
                raise self.error
            return list

        family, after = self.cache.find(key, size, lambda: Family(self.cache, compile, int))
        if after:
            after.result()
        return family


def test_new_shapes_are_rationed_and_old_ones_dropped():
    shapes = Shapes(limit=2)
    for key in "abab":
        shapes.request(key)
    with pytest.raises(ServingError, match="too many different input shapes") as caught:
        shapes.request("c")
    assert caught.value.code is Code.RESOURCE_EXHAUSTED
    shapes.now += 100 * SECONDS_PER_EXTRA_SHAPE
    for key in "cba":
        shapes.request(key)
    assert [key for key, _ in shapes.compiled] == list("abca")
    with pytest.raises(ServingError, match="too many"):
        shapes.request("c")


def test_a_batch_never_waits_for_a_better_size():
    shapes = Shapes(limit=8)
    family = shapes.request("a", 2)
    shapes.gate.clear()
    assert family.sizes(4) == family.sizes(4) == [2]
    shapes.gate.set()
    shapes.request("a", 4)
    assert (family.sizes(4), shapes.compiled) == ([2, 4], [("a", 2), ("a", 4)])


@pytest.mark.parametrize(("error", "attempts"), [(XlapyError("no"), 1), (LimitError("no"), 2)])
def test_only_a_failure_for_want_of_room_is_tried_again(error, attempts):
    shapes = Shapes(limit=8)
    shapes.error = error
    for seconds in (0, 1, SECONDS_PER_EXTRA_SHAPE):
        shapes.now += seconds
        with pytest.raises(ServingError, match="no"):
            shapes.request("a")
    assert len(shapes.compiled) == attempts
