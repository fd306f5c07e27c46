import re
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support import cli, driver_device
from tests.support.backends import remote_backend
from tests.support.driver_device import BUILDS, driven
from tests.support.serving import adder, publish
from xlapy.backend import BackendError, BackendUnavailableError
from xlapy.compiler import cache
from xlapy.errors import UnsupportedError
from xlapy.ir import F32
from xlapy.runtime import Device, compile_parallel
from xlapy.serving.servables.interface import LoadContext
from xlapy.serving.servables.model import ModelLoader
from xlapy_conformance.interface import PROPERTIES, Subject

X = np.float32([1, 4, 9])


def three_ops():
    build = xlapy.Builder()
    x = build.input((3,), F32)
    return build.module(build.negate(build.sqrt(build.add(x, x))))


def test_prepare_builds_once_and_counts_it_as_compiling():
    run = xlapy.compile(three_ops(), driven("build_seconds=0.05"))
    before = run.report.compile_seconds
    assert not BUILDS
    run.prepare()
    assert len(BUILDS) == 1 and run.report.compile_seconds >= before + 0.05
    run.prepare()
    run(X)
    assert [each[0] for each in BUILDS] == [run.device.executor]


def test_concurrent_first_calls_build_once():
    run = xlapy.compile(three_ops(), driven("build_seconds=0.05"))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run, [X] * 4))
    assert len(BUILDS) == 1 and run.report.compile_seconds >= 0.05


def test_cached_and_saved_programs_are_built_too(tmp_path, monkeypatch):
    monkeypatch.setenv("XLAPY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "fingerprint", lambda _: "as if it were installed")
    backend = driven("build_seconds=0.05")
    xlapy.compile(three_ops(), backend).save(tmp_path / "m.xlapy")
    assert not BUILDS
    for count, model in enumerate((three_ops(), xlapy.load(tmp_path / "m.xlapy")), 1):
        run = xlapy.compile(model, backend)
        run.prepare()
        assert run.report.loaded_from and run.report.compile_seconds >= 0.05
        np.testing.assert_array_equal(run(X)[0], -np.sqrt(X + X))
        assert len(BUILDS) == count


def test_every_bucket_is_built():
    run = xlapy.compile(xlapy.parse(adder(1)), driven(), buckets={"0:0": [2, 8]})
    run.prepare()
    built = len(BUILDS)
    for rows in (1, 2, 7):
        run(np.ones((rows, 3), np.float32))
    assert len(BUILDS) == built >= 2


def test_preparing_and_saving_need_no_device(tmp_path):
    run = xlapy.compile(three_ops(), evolve(driven(), check_available=lambda: "no board"))
    run.prepare()
    run.save(tmp_path / "m.xlapy")
    with pytest.raises(BackendUnavailableError, match="no board"):
        run(X)


def test_prepare_opens_no_device_for_code_with_no_load_step():
    opened = []
    backend = evolve(remote_backend(), make_executor=lambda: opened.append(1))
    xlapy.compile(three_ops(), backend).prepare()
    assert not opened


def test_each_device_of_a_parallel_run_builds_once():
    run = compile_parallel(three_ops(), driven(), replicas=3, devices=[0, 1, 0])
    run([X], [X], [X])
    assert [each[0].ordinal for each in BUILDS] == [0, 1]


def test_a_fallback_backend_builds_on_the_device_that_runs_it():
    declining = remote_backend(lambda node: node.op.name != "sqrt")
    run = xlapy.compile(three_ops(), declining, driven())
    run.prepare()
    ((executor, names, _),) = BUILDS
    run(X)
    assert "sqrt" in names and executor.counts["uploads"] and len(BUILDS) == 1


def test_a_failed_build_gives_the_log_the_code_and_a_reproducer():
    backend = driven("fails_on=sqrt")
    with pytest.raises(BackendError, match="1:7: error: no builtin sqrt") as caught:
        xlapy.compile(three_ops(), backend)(X)
    message = str(caught.value)
    assert "sqrt" in Path(re.search(r"its code is in (\S+)", message)[1]).read_text()
    *command, path = shlex.split(message.partition("to reproduce it: ")[2])
    assert command == ["xlapy", "run", "--random", "--backend", backend.spec]
    with pytest.raises(BackendError, match="no builtin sqrt"):
        xlapy.compile(xlapy.load(path), backend).prepare()


def test_a_failed_build_of_a_file_names_the_file(tmp_path):
    backend = driven("fails_on=sqrt")
    xlapy.compile(three_ops(), backend).save(tmp_path / "m.xlapy")
    with pytest.raises(BackendError, match=r"(?s)no builtin sqrt.*its code is in.*m.xlapy for f32"):
        xlapy.compile(xlapy.load(tmp_path / "m.xlapy"), backend).prepare()


def test_what_the_driver_rejects_is_split_off():
    run = xlapy.compile(three_ops(), driven("rejects=sqrt"), "reference")
    np.testing.assert_array_equal(run(X)[0], -np.sqrt(X + X))
    (note,) = run.report.fallbacks
    assert note.op == "sqrt" and "too many registers" in note.reason
    with pytest.raises(UnsupportedError, match=r"(?s)too many registers.*to reproduce it"):
        xlapy.compile(three_ops(), driven("rejects=sqrt"), False).prepare()


def test_bench_counts_the_build_as_compiling(tmp_path, monkeypatch):
    cli.install_plugin(tmp_path, "driven", f"from {driver_device.__name__} import xlapy_backend")
    monkeypatch.syspath_prepend(tmp_path)
    path = publish(tmp_path, 1, adder(1, "2x3")) / "model.mlir"
    spec, call, built = driven("build_seconds=0.05").spec, xlapy.CompiledModel.__call__, []

    def counting(*arguments):
        built.append(len(BUILDS))
        return call(*arguments)

    monkeypatch.setattr(xlapy.CompiledModel, "__call__", counting)
    (entry,) = cli.xlapy("bench", path, "-b", spec, "--seconds", 0, "--json").json["results"]
    assert set(built) == {1} and entry["compile_seconds"] >= 0.05


COUNT_UP = """func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %r = stablehlo.while(%n = %x) : tensor<f32> cond {
    %t = stablehlo.constant dense<9.0> : tensor<f32>
    %c = stablehlo.compare LT, %n, %t : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %c : tensor<i1>
  } do {
    %m = stablehlo.add %n, %n : tensor<f32>
    stablehlo.return %m : tensor<f32>
  }
  return %r : tensor<f32>
}"""


def test_a_server_builds_in_its_warm_up_even_what_it_does_not_run(tmp_path):
    publish(tmp_path, 1, COUNT_UP)
    loader = ModelLoader(tmp_path / "1", LoadContext(Device(driven())))
    loader.estimate_memory()
    assert not BUILDS
    loader.load()
    assert len(BUILDS) == 1
    loader.unload()


def test_a_server_builds_a_new_shape_on_its_compile_thread(tmp_path):
    publish(tmp_path, 1, adder(1))
    loader = ModelLoader(tmp_path / "1", LoadContext(Device(driven())))
    servable = loader.load()
    BUILDS.clear()
    (name,) = servable.signatures["serving_default"].inputs
    servable.predict("serving_default", {name: np.ones((500, 3), np.float32)})
    loader.unload()
    assert {thread.partition("_")[0] for *_, thread in BUILDS} == {"xlapy-compile"}


def test_the_kit_finds_code_that_is_tied_to_the_last_device_to_load_it(monkeypatch):
    subject, kind = Subject(driven(), "0", 1), driver_device.BuiltExecutable
    PROPERTIES["load_step"](subject)
    execute, latest = kind.execute_async, threading.local()

    def only_on_the_latest(self, stream, buffers):
        if stream.executor is getattr(latest, "executor", stream.executor):
            execute(self, stream, buffers)

    monkeypatch.setattr(kind, "load_on", lambda _, executor: setattr(latest, "executor", executor))
    monkeypatch.setattr(kind, "execute_async", only_on_the_latest)
    with pytest.raises(AssertionError, match="once loaded for a second executor"):
        PROPERTIES["load_step"](subject)
