"""Each structural op, lowered to the primitives, keeps its own meaning."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import structure as cases
from tests.support.structure import assert_same, binary, function_of, region, run, seeded
from xlapy.ir import BF16, F32, I32, Builder, TensorType, evaluate, ops
from xlapy.passes import is_primitive, lower
from xlapy.passes.lowering import convolution

STRATEGIES = (
    cases.pads,
    cases.reverses,
    cases.dynamic_windows,
    cases.dots,
    cases.convolutions,
    cases.reductions,
    cases.reduce_windows,
    cases.select_and_scatters,
    cases.gathers,
    cases.scatters,
    cases.sorts,
    cases.top_ks,
)


def lowered_nodes(function, supports=is_primitive):
    lowered = lower(function, supports)
    for node in lowered.walk():
        assert isinstance(node.op, ops.While | ops.Case) or supports(node), node
    return lowered, list(lowered.walk())


def check(op, operands, supports=is_primitive):
    operands = [np.asarray(operand) for operand in operands]
    function = function_of(op, operands)
    lowered, nodes = lowered_nodes(function, supports)
    zero_sign = not isinstance(op, ops.DotGeneral | ops.Convolution)
    assert_same(evaluate(lowered, operands), run(op, *operands), zero_sign)
    if (
        all(array.dtype.itemsize < 8 for array in operands)
        and function.results[0].element.bits < 64
    ):
        assert all(element.bits < 64 for node in nodes for element in node.elements)
    return nodes


def count(nodes, kind):
    return sum(isinstance(node.op, kind) for node in nodes)


@pytest.mark.parametrize("strategy", STRATEGIES)
@seeded
@given(data=st.data())
def test_lowering_keeps_the_meaning(strategy, data):
    check(*data.draw(strategy()))


@pytest.mark.parametrize("strategy", STRATEGIES)
@settings(seeded, max_examples=8)
@given(data=st.data())
def test_lowering_keeps_the_meaning_of_an_emulated_type(strategy, data):
    check(*data.draw(strategy(dtypes=(ml_dtypes.bfloat16,))))


@settings(seeded, max_examples=30)
@given(cases.convolutions())
def test_a_convolution_with_too_many_patches_loops_over_them(case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "MAX_PATCH_ELEMENTS", 200)
        check(*case)


def test_a_dot_of_narrow_floats_accumulates_in_the_wider_result():
    ones = np.ones(600, ml_dtypes.bfloat16)
    check(ops.DotGeneral((), (), (0,), (0,), F32), [ones, ones])


def test_a_dot_does_not_round_its_operands_to_a_narrower_result():
    check(ops.DotGeneral((), (), (0,), (0,), BF16), [np.float32([257, -256]), np.float32([1, 1])])


def test_padding_that_mostly_cancels_builds_nothing_large():
    nodes = check(
        ops.Pad((-(10**9),), (2 - 10**9,), (10**9 - 1,)), [np.int32([1, 2, 3]), np.int32(7)]
    )
    assert max(node.type.size for node in nodes) <= 3


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2])
def test_indices_narrower_than_a_byte(dtype):
    at = np.array([1, 3, 0], dtype)
    check(ops.Gather((), (0,), (), (), (0,), 1, (1,)), [np.arange(300, dtype=np.int32), at])


@pytest.mark.parametrize("unique", [False, True])
def test_a_scatter_of_products_does_not_take_a_turn_per_update(unique):
    random = np.random.default_rng(0)
    at = random.permutation(500) - 3 if unique else random.integers(-1, 4, 500)
    op = ops.Scatter((1,), (0,), (), (), (0,), 1, binary(ops.Multiply(), "int32"), unique)
    updates = random.integers(0, 9, (500, 2), np.int32) | 1
    nodes = check(op, [np.full((400, 2), 3, np.int32), at, updates])
    assert any(isinstance(node.op, ops.While) for node in nodes) != unique, "a sort has loops"
    assert not count(nodes, ops.Reduce), "only the loop of turns asks whether any update is left"


def test_a_sort_loses_no_element_when_the_comparator_is_no_order():
    values = np.random.default_rng(0).choice(np.float32([np.nan, 1, 2, 3]), 45)
    less = region(
        ["float32"] * 2 + ["int32"] * 2, lambda build, a, b, *_: build.compare("LT", a, b)
    )
    operands = [values, np.arange(45, dtype=np.int32)]
    function = function_of(ops.Sort(0, less), operands)
    for version in (function, lower(function, is_primitive)):
        moved, order = evaluate(version, operands)
        assert sorted(order) == list(range(45))
        assert_same([moved], [values[order]])


def collatz_steps(build, start):
    def step(inner, n, steps):
        halve = region(["int32"], lambda b, n: b.divide(n, 2))
        grow = region(["int32"], lambda b, n: b.add(b.multiply(n, 3), 1))
        return inner.apply(ops.Case([halve, grow]), inner.remainder(n, 2), n), inner.add(steps, 1)

    unfinished = region(["int32"] * 2, lambda b, n, _: b.compare("GT", n, 1))
    loop = ops.While(unfinished, region(["int32"] * 2, step))
    return build.apply_all(loop, start, build.constant(0, I32))[1]


def through_a_matrix(build, x):
    row = build.reshape(x, (1,))
    pair = build.concatenate([row, build.add(row, build.iota((1,), I32))], 0)
    matrix = build.transpose(build.broadcast_to(build.multiply(pair, pair), (3, 2)), (1, 0))
    return build.reshape(build.slice(matrix, (1, 2), (2, 3)), ())


def sum_of_copies(build, x):
    return build.reduce_sum(build.broadcast_to(x, (3,)), 0)


@pytest.mark.parametrize(
    ("body", "loops", "one_at_a_time"),
    [
        (lambda build, x: build.constant(2.5, F32), 0, False),
        (lambda build, x: build.convert(build.negate(x), F32), 0, False),
        (through_a_matrix, 0, False),
        (collatz_steps, 1, False),
        (sum_of_copies, 1, True),
    ],
)
def test_a_map_runs_all_positions_together_where_it_can(body, loops, one_at_a_time):
    nodes = check(ops.Map(region(["int32"], body)), [np.arange(12, dtype=np.int32).reshape(3, 4)])
    assert (count(nodes, ops.While), count(nodes, ops.Put)) == (loops, one_at_a_time)


def test_bodies_with_control_flow_work_in_reduce_and_sort():
    values = np.arange(1, 12, dtype=np.int32)

    def fewer_steps(build, a, b):
        return build.compare("LT", collatz_steps(build, a), collatz_steps(build, b))

    slower = region(["int32"] * 2, lambda build, a, b: build.select(fewer_steps(build, a, b), b, a))
    check(ops.Sort(0, region(["int32"] * 2, fewer_steps)), [values])
    check(ops.Reduce((0,), slower), [values, np.int32(1)])


def test_a_cumulative_sum_takes_log_linear_work():
    length = 50_000
    op = ops.ReduceWindow(
        (length,), (1,), (1,), (1,), (length - 1,), (0,), binary(ops.Add(), "int32")
    )
    values = np.random.default_rng(0).integers(0, 9, length, np.int32)
    assert_same(run(op, values, np.int32(0)), [np.cumsum(values, dtype=np.int32)])
    nodes = check(op, [values, np.int32(0)])
    assert sum(node.type.size for node in nodes) < 150 * length


def _convolution(taps):
    axes = (0, 1, 2, 3)
    return ops.Convolution(
        (1, 1), (0, 0), (0, 0), (1, 1), (1, 1), (0, 0), axes, axes, axes, 1, 1, F32
    ), [
        (1, 2, 1000, 1000),
        (2, 2, taps, taps),
    ]


MAXIMUM, SUM = binary(ops.Maximum(), "float32"), binary(ops.Add(), "float32")
AT_LEAST, LESS = binary(ops.Compare("GE"), "float32"), binary(ops.Compare("LT"), "float32")


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (ops.Sort(0, LESS), [(10**7,)]),
        (ops.TopK(5), [(10**7,)]),
        (ops.Reduce((0,), binary(ops.Multiply(), "float32")), [(10**7,), ()]),
        (ops.ReduceWindow((999,), (1,), (1,), (1,), (0,), (0,), MAXIMUM), [(10**7,), ()]),
        (ops.SelectAndScatter((999,), (1,), (0,), (0,), AT_LEAST, SUM), [(1998,), (1000,), ()]),
        _convolution(101),
    ],
)
def test_the_graph_stays_small_for_large_operands(op, shapes):
    types = [TensorType(shape, F32) for shape in shapes]
    _, nodes = lowered_nodes(Builder.trace(types, lambda build, *xs: build.apply_all(op, *xs)))
    assert len(nodes) < 1000
    assert max(node.type.size for node in nodes) < 10**8


@pytest.mark.parametrize(
    ("op", "operands", "richer"),
    [
        (ops.TopK(2), [[3, 1, 4]], ops.Sort),
        (ops.DynamicSlice((2,)), [[3, 1, 4], np.int32(1)], ops.Gather),
        (ops.DynamicUpdateSlice(), [[3, 1, 4], [5], np.int32(1)], ops.Scatter),
        (
            ops.SelectAndScatter((10,), (1,), (4,), (4,), AT_LEAST, SUM),
            [np.float32([3, 1, 4]), np.float32([5, 6]), np.float32(0)],
            ops.ReduceWindow,
        ),
    ],
)
def test_lowering_stops_at_a_richer_op_that_the_backend_has(op, operands, richer):
    nodes = check(op, operands, lambda node: isinstance(node.op, richer) or is_primitive(node))
    assert count(nodes, richer) == 1


def test_any_convolution_reaches_a_backend_that_has_only_the_channels_last_one():
    def supports(node):
        if not isinstance(node.op, ops.Convolution):
            return is_primitive(node)
        return node.op.input_axes == (0, 2, 1) and node.op.lhs_dilation == (1,)

    axes = (0, 1, 2)
    op = ops.Convolution((1,), (-1,), (2,), (2,), (1,), (1,), axes, axes, axes, 1, 2, F32)
    image = np.arange(16, dtype=np.float32).reshape(2, 2, 4)
    nodes = check(op, [image, image[..., :2]], supports)
    assert (count(nodes, ops.Convolution), count(nodes, ops.DotGeneral)) == (1, 0)


@pytest.mark.parametrize(("shape", "lowers"), [((2**20, 2**12), True), ((2**32, 1), False)])
def test_a_gather_is_left_whole_only_if_its_rows_outnumber_an_i32(shape, lowers):
    op = ops.Gather((1,), (0,), (), (), (0,), 1, (1, shape[1]))
    types = TensorType(shape, F32), TensorType((4,), I32)
    function = Builder.trace(types, lambda build, *operands: build.apply(op, *operands))
    assert all(map(is_primitive, lower(function, is_primitive).nodes)) == lowers
