"""The compile cache on disk."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.cli import shell
from tests.support.strict_device import install_strict
from xlapy import Builder
from xlapy.backend import get_backend
from xlapy.compiler import sources
from xlapy.passes import PassOptions

X = np.ones((2, 160), np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XLAPY_CACHE", str(tmp_path / "cache"))
    # Someone may edit xlapy while the tests run, which would rightly switch the cache off.
    monkeypatch.setattr(sources, "_stamp_package", str)
    return tmp_path / "cache/compiled-v2"


def is_a_hit(seed=0, backend="cpu", change=0, **options):
    weights = np.random.default_rng(seed).integers(-2, 3, (160, 160)).astype(np.float32)
    weights[77, 77] += change
    build = Builder()
    model = build.finish(build.matmul(build.input(X.shape, X.dtype), build.constant(weights)))
    run = xlapy.compile(model, backend, **options)
    np.testing.assert_array_equal(run(X)[0], X @ weights)
    return run.report.loaded_from == "the compile cache"


@pytest.mark.parametrize("backend", ["cpu", "cuda:mode=emulate", "npu"])
def test_the_second_compile_is_a_hit(backend):
    assert [is_a_hit(backend=backend) for _ in range(2)] == [False, True]


def test_the_key_covers_the_weights_the_options_and_the_chip():
    is_a_hit()
    assert not is_a_hit(change=1)
    assert not is_a_hit(backend="cpu:vector_bits=128")
    assert not is_a_hit(passes=PassOptions(disabled=["fuse"]))
    assert not is_a_hit(passes=PassOptions(dump=lambda *_: None))
    assert not is_a_hit(backend=evolve(get_backend("cpu"), summary="not the installed one"))
    assert is_a_hit(poison=True)


def test_a_damaged_file_is_only_a_miss(folder):
    is_a_hit(1)
    files = list(folder.iterdir())
    assert len(files) == 2
    for file in files:
        file.write_bytes(file.read_bytes()[:-9] + b"misplaced")
        gc.collect()  # Weights that the process still holds are not read again.
        assert [is_a_hit(1), is_a_hit(1)] == [False, True]


def test_a_folder_that_others_can_reach_is_not_used(folder):
    is_a_hit()
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    assert not is_a_hit()


@pytest.mark.parametrize("setting", ["off", "/dev/null/cache"])
def test_it_can_be_off_or_unwritable(setting, monkeypatch):
    monkeypatch.setenv("XLAPY_CACHE", setting)
    assert not is_a_hit() and not is_a_hit()


def test_the_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("XLAPY_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    is_a_hit()
    assert list(tmp_path.glob("xlapy/*/*.program"))


def test_it_stays_within_its_size_while_threads_race(folder, monkeypatch):
    monkeypatch.setenv("XLAPY_CACHE_SIZE", "300KB")
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(is_a_hit, [2, 2, 2, 3, 4, 5]))
    is_a_hit(6)
    assert sum(file.stat().st_size for file in folder.iterdir()) <= 300_000
    assert is_a_hit(6)


def test_a_profile_still_names_kernels_after_a_hit():
    build = Builder()
    model = build.finish(build.negate(build.input(X.shape, X.dtype)))
    cold, warm = (xlapy.compile(model) for _ in range(2))
    assert warm.report.loaded_from
    assert [each.name for each in warm.profile(X)] == [each.name for each in cold.profile(X)]


PLUGIN = """from tests.support import strict_device
from xlapy import hookimpl
from attrs import evolve

class Edited(strict_device.StrictCompiler):
    version = 1

@hookimpl
def xlapy_backend():
    return evolve(strict_device.xlapy_backend(), make_compiler=Edited)
"""
COMPILE = """import time, xlapy
from xlapy.compiler import sources
# Its guess at the start is early when other threads were busy, and may then precede the edit.
sources._STARTED_NS = time.time_ns()
real = sources._stamp_package
sources._stamp_package = lambda name: real(name) if name == "edited" else name
build = xlapy.Builder()
model = build.finish(build.negate(build.input((2,), "float16")))
print([bool(xlapy.compile(model, "strict").report.loaded_from) for _ in range(2)])
"""


@pytest.mark.integration
def test_an_edited_plugin_never_gets_a_stale_hit(tmp_path):
    found = install_strict(tmp_path)["PYTHONPATH"]
    next(tmp_path.glob("*/entry_points.txt")).write_text("[xlapy]\nstrict = edited\n")
    for source in (PLUGIN, PLUGIN.replace("version = 1", "version = 2")):
        (tmp_path / "edited.py").write_text(source)
        assert shell(sys.executable, "-B", "-c", COMPILE, PYTHONPATH=found).out == "[False, True]\n"


def test_a_package_that_changed_under_a_running_process_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.undo()
    (tmp_path / "just_edited.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("just_edited")
    assert sources._stamp_package("just_edited") is None
    assert sources._stamp_package("attr") is not None
