"""Each op that the renderer spells gives the reference's bits, on the values that C leaves open."""

import numpy as np
import pytest
from attrs import evolve

from examples import c_backend
from tests.support.c_kernels import CHECKED, STRICT, no_undefined_behaviour, run_routine  # noqa: F401
from tests.support.cross import FULL, needs
from tests.support.scalar_math import all_pairs, assert_identical, edge_values
from xlapy.codegen import NATIVE_ELEMENTS, Dialect, Vectors
from xlapy.ir import BF16, BOOL, F16, F32, F64, I8, I32, I64, U8, U16, integer_type, ops
from xlapy.kernels import Lane, Memory, Writer, interpret_routine
from xlapy.kernels.scalar import FusibleProduct

pytestmark = [needs("cc"), pytest.mark.usefixtures("no_undefined_behaviour")]

DIALECTS = {"scalars": (Dialect(), 1), "vectors": (Dialect(vectors=Vectors()), 4)}
ELEMENTS = sorted(NATIVE_ELEMENTS | {F16, BF16}, key=str)
BINARY = [
    *(ops.Add(), ops.Subtract(), ops.Multiply(), ops.Divide(), ops.Maximum(), ops.Minimum()),
    *(ops.And(), ops.Or(), ops.Xor(), ops.Remainder()),
    *(ops.ShiftLeft(), ops.ShiftRightLogical(), ops.ShiftRightArithmetic()),
    *map(ops.Compare, ("EQ", "NE", "LT", "LE", "GT", "GE")),
]
UNARY = [
    *(ops.Negate(), ops.Abs(), ops.Not(), ops.Popcnt(), ops.CountLeadingZeros()),
    *(ops.Floor(), ops.Ceil(), ops.RoundNearestEven(), ops.Sqrt()),
    *map(ops.Convert, ELEMENTS),
]


def run_on_each(body, inputs, element, lanes, dialect, **options):
    """`body` gives named registers. Gives each one's values from C, and from the interpreter."""
    inputs = [np.resize(x, len(x) + -len(x) % lanes) for x in inputs]
    size, sources = len(inputs[0]), [Memory(element, len(x), 1) for x in inputs]
    writer, results = Writer(sources, tasks=1), {}
    with writer.loop(size // lanes) as step:
        at = step * lanes + Lane(lanes).index
        for name, value in body(writer, *[writer.load(x, at) for x in sources]):
            results[name] = Memory(value.element, size, value.element.itemsize)
            writer.store(results[name], at, value)
    routine = evolve(writer.finish(), operands=(*sources, *results.values()))
    actual, expected = ([np.zeros(size, x.element.dtype) for x in results.values()] for _ in "ab")
    run_routine(routine, [*inputs, *actual], dialect, **options)
    interpret_routine(routine, [*inputs, *expected])
    return inputs, zip(results, actual, expected)


def every_op(writer, x, y):
    element = x.element
    # A float's remainder is a long formula, which the conformance kit checks.
    fits = [op for op in BINARY if element.kind in op.kinds]
    fits = [op for op in fits if not (element.is_float and isinstance(op, ops.Remainder))]
    known = [-0.0, 0.0, np.nan] if element.is_float else [0, 1]
    known += element.integer_range if element.is_integer else []
    for op in fits:
        yield op, writer.apply(op, x, y)
        yield (op, "itself"), writer.apply(op, x, x)
        for number, value in enumerate(known if element in (BOOL, I8, I64, U16, F32) else ()):
            pair = x, writer.constant(value, element)
            yield (op, number), writer.apply(op, *pair[:: -1 if number == 1 else 1])
    yield from ((op, writer.apply(op, x)) for op in UNARY if element.kind in op.kinds)
    # The mask is made in lanes of one width, and used in those of another.
    less = writer.apply(ops.Compare("LT"), x, y)
    for goal in (BOOL, U8, F64):
        yield goal, writer.apply(ops.Select(), less, *[writer.convert(z, goal) for z in (x, y)])
    if not element.is_bool:
        yield "bits", writer.apply(ops.Bitcast(integer_type(element.bits, signed=True)), x)


def check_every_op(element, kind, **options):
    dialect, lanes = DIALECTS[kind]
    pairs = all_pairs(edge_values(element, 10))
    inputs, results = run_on_each(every_op, pairs, element, lanes, dialect, **options)
    for name, actual, expected in results:
        assert_identical(actual, expected, *inputs, name)


PAIRS = [(element, kind) for element in ELEMENTS for kind in DIALECTS]
#: Promotion, signed overflow, and floats.
CHOSEN = [(U16, "scalars"), (I32, "vectors"), (F32, "vectors"), (BOOL, "scalars")]


@pytest.mark.parametrize(("element", "kind"), PAIRS if FULL else CHOSEN, ids=str)
def test_every_op_on_edge_values(element, kind):
    check_every_op(element, kind, options=CHECKED if FULL else f"{CHECKED} -O0")


@needs("clang")
@pytest.mark.parametrize(("element", "kind"), PAIRS if FULL else [(F32, "scalars")], ids=str)
def test_every_op_from_clang(element, kind, monkeypatch):
    monkeypatch.setattr(c_backend, "COMPILER", ["clang"])
    check_every_op(element, kind, options=f"{STRICT} -O2")


@pytest.mark.parametrize("kind", DIALECTS)
@pytest.mark.parametrize("compiler", ["cc", pytest.param("clang", marks=needs("clang"))])
def test_only_a_marked_product_joins_its_sum(kind, compiler, monkeypatch):
    """These flags ask the compiler to fuse all that it can, on a processor that can."""
    monkeypatch.setattr(c_backend, "COMPILER", [compiler])
    dialect, lanes = DIALECTS[kind]
    dialect = evolve(dialect, multiply_add={F32: "fmaf({0}, {1}, {2})"})
    x = np.float32([1 + 2**-12] * 4)
    lost = np.float64(x[0]) ** 2 - x[0] * x[0]

    def body(writer, x, y):
        for product in (ops.Multiply(), FusibleProduct()):
            square = writer.apply(product, x, x)
            yield (product, "+"), writer.apply(ops.Add(), writer.apply(ops.Negate(), y), square)
            yield (product, "-"), writer.apply(ops.Subtract(), square, y)
            yield (product, "from"), writer.apply(ops.Subtract(), y, square)

    _, results = run_on_each(body, [x, x * x], F32, lanes, dialect, options="-O2 -march=native")
    assert lost and [actual[0] for _, actual, _ in results] == [0, 0, 0, lost, lost, -lost]


def test_fast_math_is_refused():
    with pytest.raises(RuntimeError, match="need IEEE arithmetic"):
        run_on_each(
            lambda _, x: [("x", x)], [np.ones(2, "f4")], F32, 1, Dialect(), options="-Ofast"
        )
