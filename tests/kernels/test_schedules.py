import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.gpu import CUDA_MODES
from tests.support.kernel_cases import CASES, inputs_for
from xlapy.codegen import JitCompiler, host_target
from xlapy.ir import F32, I8, Builder, TensorType, evaluate, ops
from xlapy.kernels import Machine, Memory, describe, schedule_vectors

BACKENDS = ["cpu", "cpu:threads=5,vector_bits=256", "cpu:threads=1,vector_bits=128", *CUDA_MODES]


@pytest.mark.integration
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_every_schedule_gives_the_reference_values(name, backend):
    function = CASES[name]()
    inputs = inputs_for(function)
    run = xlapy.compile(function, backend, fallback=False, poison=True)
    for actual, expected in zip(run(*inputs), evaluate(function, inputs), strict=True):
        np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape", [(1, 16), (3, 5, 77), (130, 1027), (2, 40000)])
def test_softmax_with_its_exponentials_kept(shape, backend):
    x = np.random.default_rng(0).normal(0, 3, shape).astype(np.float32)
    softmax = ops.Softmax(len(shape) - 1)
    function = Builder.trace([TensorType.of(x)], lambda build, x: build.apply(softmax, x))
    (actual,) = xlapy.compile(function, backend, fallback=False, poison=True)(x)
    np.testing.assert_allclose(np.asarray(actual), evaluate(function, [x])[0], rtol=1e-5)


@pytest.mark.parametrize("vector_bytes", [64, 128])
@pytest.mark.parametrize("name", ["bytes7x8x5i8", "bytes1x64x70ui8", "transpose(259, 515)f32"])
def test_a_machine_may_be_wider_than_its_processor(name, vector_bytes):
    machine = Machine(vector_bytes, 32, l1_bytes=4096, l2_bytes=16384, multiplies_bytes=True)
    target = evolve(host_target(vector_bits=256), machine=machine)
    backend = xlapy.Backend(name="wide", api_version=1, make_compiler=lambda: JitCompiler(target))
    function = CASES[name]()
    inputs = inputs_for(function)
    (actual,) = xlapy.compile(function, backend, fallback=False, poison=True)(*inputs)
    np.testing.assert_array_equal(np.asarray(actual), evaluate(function, inputs)[0])


@pytest.mark.parametrize(("element", "rows", "width"), [(I8, 4, 4), (I8, 16, 16), (F32, 4, 16)])
def test_the_tile_of_a_thin_transpose_fits_the_cache(element, rows, width):
    machine, thin = Machine(vector_bytes=width), TensorType((rows, 500_000), element)
    (kernel,) = describe(ops.Transpose((1, 0)), [thin])
    routine = schedule_vectors(kernel, [Memory(element, thin.size, 4) for _ in range(2)], machine)
    assert 0 < routine.local_offsets()[1] <= machine.l2_bytes
