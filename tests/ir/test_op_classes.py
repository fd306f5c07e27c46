import dataclasses

import pytest
from attrs import frozen

from xlapy import Builder, XlapyError
from xlapy.ir import F32, ops
from xlapy.passes import optimize


class Scaling(ops.Composite):
    factor = 2.0

    def result_type(self, x):
        return x

    def decompose(self, build, x):
        return build.multiply(x, self.factor)


class ByHand(Scaling):
    def __init__(self, factor):
        object.__setattr__(self, "factor", factor)


@dataclasses.dataclass(frozen=True)
class Data(Scaling):
    factor: float


@frozen(eq=False)
class Uncompared(Scaling):
    factor: float


@frozen
class Proper(Scaling):
    factor: float


def graph_of(*applied):
    build = Builder()
    x = build.input((2,), F32)
    return build.finish(*[build.apply(op, x) for op in applied])


@pytest.mark.parametrize("kind", [ByHand, Data])
def test_a_class_whose_attributes_would_be_lost_is_refused(kind):
    with pytest.raises(XlapyError, match=f"the op {kind.__name__} "):
        graph_of(kind(2.0), kind(3.0))


def test_only_equal_ops_are_merged():
    graph = graph_of(Proper(2.0), Proper(3.0), Proper(2.0), Scaling(), Scaling())
    assert [node.op for node in optimize(graph).nodes] == [Proper(2.0), Proper(3.0), Scaling()]
    assert len(optimize(graph_of(Uncompared(2.0), Uncompared(3.0))).nodes) == 2
