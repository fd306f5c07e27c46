"""One list orders the passes, for code that runs now and for code that is built ahead of time."""

import json

import numpy as np
import pytest

import xlapy
from xlapy.backend import AotCompilationOptions
from xlapy.ir import F32
from xlapy.passes import PASS_NAMES, PassOptions
from xlapy.passes.order import PIPELINE
from xlapy.runtime import compile_ahead_of_time

ORDER = [name for stage in PIPELINE.values() for name in stage]


def model():
    build = xlapy.Builder()
    x, state = build.input((4, 64), F32), build.input((4, 64), F32, "state")
    product = build.matmul(x, build.constant(np.eye(64, dtype=np.float32)))
    return build.finish(build.add(state, build.tanh(product)))


@pytest.mark.parametrize("backend", ["cpu", "npu", "dsp", "cuda:mode=emulate"])
@pytest.mark.parametrize("compile", [xlapy.compile, compile_ahead_of_time])
def test_passes_run_in_the_order_of_the_list(compile, backend):
    ran = []
    options = PassOptions({"recognize"}, lambda name, _: ran.append(name))
    compile(model(), backend=backend, passes=options)
    remaining = iter(ORDER)
    assert all(name in remaining for name in ran), ran
    assert ran[-1] == "fuse" and "recognize" not in ran


def test_the_list_has_every_pass():
    assert PASS_NAMES.keys() <= set(ORDER)


def test_a_bundles_output_lies_in_its_donated_input():
    files = compile_ahead_of_time(model(), AotCompilationOptions(), donate=["state"])
    manifest = json.loads(files["net.manifest.json"])
    assert manifest["outputs"][0]["offset"] == manifest["inputs"][1]["offset"]
    assert manifest["mutable_bytes"] == 2 * 4 * 64 * 4
