"""Attention's meaning, its lowering and its vector schedule, against its definition in f64."""

import numpy as np
import pytest

import xlapy
from tests.support.attention import by_definition, random_attention
from tests.support.backends import host_backend
from tests.support.machines import VectorCompiler
from xlapy.codegen import JitCompiler, host_target
from xlapy.errors import UnsupportedError
from xlapy.importers.formats import parse
from xlapy.ir import BF16, BOOL, F16, F32, I32, Builder, Module, TensorType, evaluate, ops
from xlapy.ir.op import OpTypeError
from xlapy.kernels import GridMachine, Machine, Memory, describe, has_kernel, schedule_grid
from xlapy.passes import is_primitive, rewrite
from xlapy.text import print_module


def assert_close(actual, expected, error=2e-5):
    np.testing.assert_allclose(np.asarray(actual, float), expected, atol=error)


def one_node(op, *types):
    return Builder.trace(types, lambda build, *given: build.apply(op, *given))


HEADS = TensorType((1, 2, 5, 8), F32)


def test_the_decomposition_in_blocks_of_any_size():
    for seed in range(40):
        function, arguments, expected = random_attention(seed, (1, 2, 9), (1, 7, 30))

        def in_blocks(node, build, scores=(20, 300, 10**6)[seed % 3]):
            if isinstance(node.op, ops.Attention):
                return node.op.decompose(build, *node.operands, block_scores=scores)
            return None

        assert_close(evaluate(rewrite(function, [in_blocks]), arguments)[0], expected)


@pytest.mark.parametrize("seed", range(8))
def test_cpu(seed):
    function, arguments, expected = random_attention(seed)
    backend = ("cpu:threads=1", "cpu:threads=3,vector_bits=128")[seed % 2]
    assert_close(xlapy.compile(function, backend, fallback=False)(*arguments)[0], expected)


@pytest.mark.integration
@pytest.mark.parametrize("seed", range(6))
def test_the_routine_stays_in_bounds_on_any_machine(seed):
    function, arguments, expected = random_attention(seed, (1, 3, 9, 18), (1, 7, 30))
    lanes, registers = ((1, 8), (4, 32), (16, 32))[seed % 3]
    compiler = VectorCompiler(Machine(4 * lanes, registers, l2_bytes=4096, threads=2))
    compiler.cpu.fuses_attention = True
    backend = xlapy.Backend(name="machine", api_version=1, make_compiler=lambda: compiler)
    assert_close(xlapy.compile(function, backend, fallback=False)(*arguments)[0], expected)


def test_long_attention_needs_little_scratch_and_not_the_number_of_threads():
    function = one_node(ops.Attention(0.125, causal=True), *[TensorType((1, 8, 2048, 64), F32)] * 3)
    (partition,) = xlapy.compile(function, "cpu:threads=2").stages().partitions
    assert partition.executable.scratch_size < 1 << 20

    heads = np.random.default_rng(0).standard_normal((3, 1, 1, 300, 16), np.float32)
    function = one_node(ops.Attention(1, left_window=150), *map(TensorType.of, heads))
    one, many = (xlapy.compile(function, f"cpu:threads={n}")(*heads)[0] for n in (1, 5))
    np.testing.assert_array_equal(one, many)


def test_only_a_compiler_that_asks_is_given_the_kernel():
    node = one_node(ops.Attention(1), HEADS, HEADS, HEADS).nodes[0]
    assert not (
        has_kernel(node) or is_primitive(node) or JitCompiler(host_target(1)).supports(node)
    )
    (kernel,) = describe(node.op, node.operand_types)
    with pytest.raises(UnsupportedError, match="schedule_vectors"):
        schedule_grid(kernel, [Memory(F32, HEADS.size, 4)] * 4, GridMachine())


@pytest.mark.parametrize("element", [F16, BF16])
def test_a_device_with_no_f32_runs_narrow_attention(element):
    heads = np.random.default_rng(0).standard_normal((3, *HEADS.shape)).astype(element.dtype)
    op = ops.Attention(0.3, causal=True)

    def supports(node):
        return F32 not in node.elements and not isinstance(node.op, ops.Attention)

    function = one_node(op, *map(TensorType.of, heads))
    (result,) = xlapy.compile(function, host_backend(supports), fallback=False)(*heads)
    assert_close(result, by_definition(op, *heads), 0.03)


def test_no_keys_give_zeros():
    none = HEADS.with_shape((1, 2, 0, 8))
    run = xlapy.compile(one_node(ops.Attention(1, causal=True), HEADS, none, none), fallback=False)
    assert not np.any(run(*[np.ones(each.shape, "f") for each in (HEADS, none, none)])[0])


def test_it_prints_and_reads_back():
    for seed in range(6):
        function = random_attention(seed, (2,), (7,))[0]
        again = parse(print_module(Module(function))).specialize().main
        assert again.results[0].op == function.results[0].op


@pytest.mark.parametrize(
    ("op", "types", "problem"),
    [
        (ops.Attention(1), [HEADS, *[HEADS.with_shape((1, 3, 5, 8))] * 2], "must divide"),
        (ops.Attention(1), [HEADS, HEADS, HEADS.with_element(F16)], "one float type"),
        (ops.Attention(1, left_window=-1), [HEADS] * 3, "negative"),
        (ops.Attention(1, ["mask"]), [*[HEADS] * 3, HEADS.with_element(BOOL)], "broadcast"),
        (ops.Attention(1, ["lengths"]), [*[HEADS] * 3, TensorType((), I32)], r"i32 \[batch\]"),
        (ops.Attention(1, ["bias", "mask"]), [HEADS] * 5, "in that order"),
        (ops.RotaryEmbedding(), [HEADS] * 3, "two elements for each angle"),
    ],
)
def test_a_misfit_is_refused(op, types, problem):
    with pytest.raises(OpTypeError, match=problem):
        one_node(op, *types)
