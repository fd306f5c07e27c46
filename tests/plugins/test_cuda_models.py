"""Whole models on the cuda backend, and NVIDIA's own assembler on every kernel."""

import os
import subprocess
from importlib.metadata import files

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import xlapy
from tests.support.gpu import CUDA_MODES
from tests.support.kernel_cases import CASES
from tests.support.matrix_units import convolution, dot
from tests.support.texts import FULL
from xlapy.cli.demo import TOLERANCE, load_task
from xlapy.ir import BF16, ELEMENT_TYPES, F16, F32, F64, I8, I32, U8, Builder, TensorType, ops
from xlapy_conformance.checks import list_checks
from xlapy_conformance.settings import Settings

pytestmark = pytest.mark.integration

ARCHITECTURES = ("sm_80", "sm_90")
_SHARDS = 4
#: A prime, so that the sample has every element type. It leaves about a third of the checks.
_SAMPLING_STRIDE = 13


@pytest.fixture(scope="module")
def minilm():
    path = os.environ.get("XLAPY_MINILM") or hf_hub_download(
        "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
    )
    tokens = np.random.default_rng(0).integers(1000, 20000, (2, 24))
    mask = (np.arange(24) < np.array([[24], [17]])).astype(np.int64)
    return path, {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}


def ptx_of(model, *arrays):
    stages = xlapy.compile(model, "cuda", fallback=False, lazy=True).stages(
        *map(TensorType.of, arrays)
    )
    return [partition.executable.launches.code.image for partition in stages.partitions]


def assemble(images, folder):
    """Assemble each module for each architecture, and give what ptxas says of the kernels."""
    (ptxas,) = [each.locate() for each in files("nvidia-cuda-nvcc") if each.name == "ptxas"]
    source, reports = folder / "module.ptx", []
    for image in dict.fromkeys(images):
        source.write_bytes(image)
        for architecture in ARCHITECTURES:
            command = [ptxas, "-v", f"-arch={architecture}", source, "-o", folder / "module.cubin"]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            reports.append(done.stderr)
    return "".join(reports)


def spills_in_products(report):
    kernels = report.split("Function properties for ")[1:]
    products = [
        k
        for k in kernels
        if any(word in k.split()[0] for word in ("contraction", "dot_general", "convolution"))
    ]
    assert products
    return [k for k in products if " 0 bytes spill stores, 0 bytes spill loads" not in k]


@pytest.mark.parametrize("backend", CUDA_MODES)
def test_the_demo_model(backend):
    task = load_task()
    (actual,) = xlapy.compile(task.model, backend, fallback=False)(task.images)
    np.testing.assert_allclose(np.asarray(actual), task.expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("backend", CUDA_MODES)
def test_minilm(backend, minilm):
    path, inputs = minilm
    (expected,) = onnxruntime.InferenceSession(path).run(None, inputs)
    (actual,) = xlapy.compile(xlapy.load(path), backend, fallback=False)(**inputs)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=1e-4 * np.ptp(expected))


def test_ptxas_assembles_the_models_with_no_spills_in_their_products(minilm, tmp_path):
    task = load_task()
    images = ptx_of(task.model, task.images) + ptx_of(xlapy.load(minilm[0]), *minilm[1].values())
    assert spills_in_products(assemble(images, tmp_path)) == []


def test_no_tiling_of_the_product_spills(tmp_path):
    images = ptx_of(CASES["large_dense"]())
    for side, element in [
        (4096, F32),
        (4099, F32),
        (1024, F32),
        (100, F32),
        (4096, F64),
        (4096, I32),
    ]:
        images += ptx_of(Builder.trace([TensorType((side, side), element)] * 2, Builder.matmul))
    assert spills_in_products(assemble(images, tmp_path)) == []


def test_no_tensor_core_kernel_spills(tmp_path):
    def gelu_layer(build, x, w, bias):
        y = build.add(build.matmul(x, w), build.broadcast_to(bias, x.shape))
        return build.apply(ops.Gelu(True), y)

    square = TensorType((4096, 4096), F16)
    functions = [
        dot(4096, 4096, 4096, BF16, BF16, total=BF16),
        dot(4104, 4104, 4104, BF16, BF16, transposed="lr"),
        dot(4099, 4099, 4099, F16, F16),
        dot(4096, 4096, 4096, I8, I8),
        dot(4099, 4099, 4099, U8, I8),
        convolution(64, 128, BF16, BF16, weights=False, side=224),
        Builder.trace([square, square, TensorType((4096,), F16)], gelu_layer),
    ]
    images = [image for function in functions for image in ptx_of(function)]
    assert all(b"mma.sync.aligned" in image and b"ldmatrix" in image for image in images)
    assert spills_in_products(assemble(images, tmp_path)) == []


@pytest.mark.parametrize("shard", range(_SHARDS))
def test_ptxas_assembles_the_kernels_of_the_quick_profile(shard, tmp_path):
    settings, functions = Settings(backend="cuda"), {}
    for check in list_checks(settings)[shard :: _SHARDS if FULL else _SAMPLING_STRIDE]:
        if check.generator_for:
            generator = check.generator_for(list(ELEMENT_TYPES.values()))
            functions |= {case.function: None for case, _ in check.cases(generator, settings.seed)}
    images = [image for function in functions for image in ptx_of(function)]
    assert "Compiling entry function" in assemble(images, tmp_path)


def test_a_64_bit_shift_amount_is_clamped_before_ptx_narrows_it():
    (image,) = ptx_of(Builder.trace([TensorType((4,), np.int64)] * 2, Builder.shift_left))
    assert image.index(b"min.u64") < image.rindex(b"shl.b64")


def largest_negated(dtype, negate=Builder.negate):
    return Builder.trace(
        [TensorType((64, 5), dtype)], lambda build, x: build.reduce_max(negate(build, x), axis=1)
    )


def times_minus_one(build, x):
    return build.multiply(x, build.constant(np.full(x.type.shape, -1, x.type.element.dtype)))


@pytest.mark.parametrize("negate", [Builder.negate, times_minus_one])
@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32])
def test_ptxas_is_shown_no_integer_negation(dtype, negate):
    (image,) = ptx_of(largest_negated(dtype, negate))
    assert b"neg.s" not in image and b"sub.s" in image


@pytest.mark.parametrize("backend", CUDA_MODES)
@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32])
def test_a_maximum_sees_every_negation(backend, dtype):
    x = np.random.default_rng(0).integers(-128, 127, (64, 5)).astype(dtype)
    x[0, 0] = np.iinfo(dtype).min
    (actual,) = xlapy.compile(largest_negated(dtype), backend, fallback=False)(x)
    np.testing.assert_array_equal(np.asarray(actual), (-x).max(axis=1))
