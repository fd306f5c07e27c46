"""A vendor's graph compiler that rejects partitions, crashes or hangs."""

import os
import signal
import time

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.programs import assert_same_bits, counted_loop
from tests.support.strict_device import COMPILES, StrictCompiler, install_strict, strict_backend
from xlapy import Builder
from xlapy.backend import BackendError
from xlapy.ir import F16, TensorType, evaluate
from xlapy.runtime import UnsupportedNodesError

X = np.linspace(-1, 1, 16, dtype=np.float16).reshape(4, 4)


def deep_network(layers, odd_one=None):
    """Four nodes a layer, besides the weights, and results from all along it."""
    build, random = Builder(), np.random.default_rng(0)
    values = [build.input(X.shape, F16)]
    for layer in range(layers):
        x = build.matmul(values[-1], build.constant(random.normal(size=(4, 4)), F16))
        x = build.add(x, build.constant(random.normal(size=(4, 4)), F16))
        x = build.tanh(build.subtract(x, values[layer // 2]))
        values.append(build.exp(x) if layer == odd_one else x)
    return build.finish(values[-1], values[0], values[2], values[-1], build.constant(X))


def run_and_check(function, backend, fallback):
    COMPILES.clear()
    run = xlapy.compile(function, backend, fallback)
    assert_same_bits([np.asarray(each) for each in run(X)], evaluate(function, [X]))
    return run.report


def test_200_nodes_fit_a_cap_of_50_within_15_compiles():
    report = run_and_check(deep_network(50), strict_backend("max_nodes=50"), False)
    assert sum(each.nodes for each in report.placements) == 200
    assert len(COMPILES) <= 15
    assert "nodes are more than 50" in str(report)


@pytest.mark.parametrize(("names_culprit", "most_compiles"), [(False, 16), (True, 3)])
def test_only_the_rejected_node_falls_back(names_culprit, most_compiles):
    backend = strict_backend(f"rejects=exponential,names_culprit={names_culprit}")
    report = run_and_check(deep_network(20, odd_one=13), backend, "reference")
    assert [each.backend for each in report.placements] == [backend.spec, "reference", backend.spec]
    assert ["no schedule for exponential" in each.reason for each in report.fallbacks] == [True]
    assert len(COMPILES) <= most_compiles


def test_a_rejection_inside_a_loop_falls_back_too():
    build = Builder()
    x = build.input(X.shape, F16)
    state = counted_loop(build, 2, lambda inner, *held: [inner.tanh(inner.abs(held[-1]))], x)
    report = run_and_check(build.finish(state[-1]), strict_backend("rejects=tanh"), "reference")
    assert [each.op for each in report.fallbacks] == ["tanh"]


def test_a_rejection_with_no_fallback_names_the_node_and_the_reason():
    with pytest.raises(UnsupportedNodesError, match=r"exponential\(f16.*no schedule"):
        xlapy.compile(deep_network(3, odd_one=1), strict_backend("rejects=exponential"), False)


def isolated(options="", timeout=60, **methods):
    compiler = type("Isolated", (StrictCompiler,), {"compile_timeout": timeout, **methods})
    return evolve(strict_backend(options), make_compiler=compiler)


def test_executables_and_rejections_come_back_from_a_child_process():
    backend = isolated("rejects=exponential,names_culprit=true")
    assert len(run_and_check(deep_network(3, odd_one=1), backend, "reference").fallbacks) == 1
    assert not COMPILES


@pytest.mark.integration
def test_an_installed_plugin_compiles_with_no_fork(tmp_path, monkeypatch):
    monkeypatch.setenv("XLAPY_REPRODUCERS", str(tmp_path / "made on demand"))
    install_strict(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delattr(os, "fork")
    spec = "strict:compile_timeout=60,rejects=exponential,aborts=negate"
    assert len(run_and_check(deep_network(3, odd_one=1), spec, "reference").fallbacks) == 1
    assert not COMPILES
    with pytest.raises(BackendError, match=r"crashed \(Killed.*'.*made on demand.*mlir'"):
        xlapy.compile(Builder.trace([TensorType.of(X)], Builder.negate), spec)
    with pytest.raises(BackendError, match=r"hung, and was stopped after 0\.2 s"):
        xlapy.compile(deep_network(2), "strict:compile_timeout=0.2,compile_seconds=600")


@pytest.mark.parametrize(
    ("fault", "timeout", "message"),
    [
        (lambda *_: os.kill(os.getpid(), signal.SIGKILL), 60, r"crashed \(Killed"),
        (lambda *_: os._exit(3), 60, "status 3"),
        (lambda *_: time.sleep(600), 0.2, "hung, and was stopped after 0.2 s"),
        (lambda *_: 1 / 0, 60, "ZeroDivisionError"),
        (lambda *_: 1 / 0, None, "ZeroDivisionError"),
    ],
)
def test_a_compiler_that_fails_leaves_a_reproducer(fault, timeout, message, tmp_path, monkeypatch):
    monkeypatch.setenv("XLAPY_REPRODUCERS", str(tmp_path))
    function = deep_network(2)
    with pytest.raises(BackendError, match=message) as failure:
        xlapy.compile(function, isolated(timeout=timeout, compile=fault))
    (reproducer,) = tmp_path.iterdir()
    assert str(reproducer) in str(failure.value)
    saved = xlapy.load(reproducer).specialize().main
    assert_same_bits(evaluate(saved, [X]), evaluate(function, [X]))
