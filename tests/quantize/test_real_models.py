import numpy as np
import onnx
import pytest

import xlapy
from benchmarks.vision_models import resnet50
from tests.support import photographs
from tests.support.onnx_models import by_onnx_runtime
from xlapy.cli.demo import load_int8_task, load_task
from xlapy.ir import F32, TensorType
from xlapy.quantize import quantize
from xlapy.quantize.recording import record_profile

pytestmark = pytest.mark.integration


def accuracy(task, scores):
    return np.mean(np.argmax(np.asarray(scores), axis=1) == task.labels)


@pytest.mark.parametrize("backend", ["cpu", "dsp", "npu"])
def test_the_demo_model_gives_the_same_integers_everywhere(backend):
    task, in_float = load_int8_task(), load_task()
    scores, integers = xlapy.compile(task.model, backend, fallback=False)(task.images)
    np.testing.assert_array_equal(np.asarray(integers), task.integers)
    assert accuracy(task, scores) >= accuracy(task, in_float.expected) - 0.01


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet") / "resnet.onnx"
    onnx.save(resnet50(), path)
    return path, xlapy.compile(xlapy.load(path), fallback=False)


def test_resnet_matches_onnx_runtime(resnet):
    (path, run), image = resnet, photographs.held_out()[:1]
    (expected,) = by_onnx_runtime(str(path), [image])
    assert np.abs(np.asarray(run(image)[0]) - expected).max() < 1e-4 * np.ptp(expected)


def test_resnet_shrinks_and_keeps_its_logits_on_new_photographs(resnet):
    model = xlapy.load(resnet[0])
    profile = record_profile(model, photographs.for_calibration(), batch_size=1)
    result = quantize(model, profile=profile, types=[TensorType((1, 3, 224, 224), F32)])
    assert result.report.quantized_bytes <= 0.27 * result.report.float_bytes
    runs = resnet[1], xlapy.compile(result.model, fallback=False)
    for photograph in photographs.held_out():
        expected, actual = (np.asarray(run(photograph[None])[0])[0] for run in runs)
        assert actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected) >= 0.97
        # The logits share a large offset, which alone would give a high cosine.
        assert np.corrcoef(actual, expected)[0, 1] >= 0.9
