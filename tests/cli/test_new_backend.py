import importlib
import os
import random
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from tests.support.cli import refusal, shell, xlapy
from tests.support.minilm import minilm_path, padded_sentences
from tests.support.onnx_models import by_onnx_runtime
from tests.support.texts import FULL, corpus_root
from tests.test_public_api import private_imports
from xlapy import compile, load
from xlapy.cli.scaffold import KINDS
from xlapy_conformance.corpus.cases import find_cases
from xlapy_conformance.corpus.running import Status, run_case

pytestmark = pytest.mark.usefixtures("workspace")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "module"), [("acme", "xlapy_acme"), ("my-npu2", "xlapy_my_npu2")])
def test_the_package_is_complete_and_tidy(kind, name, module):
    assert f"xlapy conform {name}" in xlapy("new-backend", name, "--kind", kind).out
    folder = Path(f"xlapy-{name}")
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert project["entry-points"] == {"xlapy": {name: module}}
    assert (folder / module / "__init__.py").exists()
    assert not any(b"%{" in content for content in contents(folder).values())
    shell(sys.executable, "-m", "ruff", "check", "--no-cache", folder)
    shell(sys.executable, "-m", "ruff", "format", "--no-cache", "--check", folder)


def test_the_python_kind_is_short_and_computes_for_itself():
    xlapy("new-backend", "acme")
    code = "".join(path.read_text() for path in Path("xlapy-acme").rglob("*.py"))
    assert code.count("\n") <= 200
    assert not any(call in code for call in (".evaluate", ".compute", ".formula", "runtime"))


def test_the_device_kind_is_at_most_150_lines_with_its_test():
    xlapy("new-backend", "acme", "--kind", "device")
    code = "".join(path.read_text() for path in Path("xlapy-acme").rglob("*.py"))
    assert code.count("\n") <= 150
    assert list(private_imports(code, "xlapy_acme")) == []


def test_the_device_kind_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "install gcc" in scaffolded("bare", "device", monkeypatch).unavailable_reason()


@pytest.mark.parametrize(
    "name",
    ["", "Acme", "2x", "a b", "a-", "a--b", "../a", "a:b", "acme\n", "\u00e9", "a" * 33],
)
def test_an_invalid_name_is_refused(name):
    before = os.listdir()
    assert "cannot name a backend" in refusal("new-backend", name)
    assert os.listdir() == before


@pytest.mark.parametrize("name", ["cpu", "reference", "conformance"])
def test_a_name_that_xlapy_uses_is_refused(name):
    assert "taken" in refusal("new-backend", name)


def test_nothing_is_ever_overwritten():
    xlapy("new-backend", "acme")
    Path("xlapy-acme/xlapy_acme/kernels.py").write_text("a week of work")
    Path("xlapy-link").symlink_to("nowhere")
    before = contents(".")
    assert "already exists" in refusal("new-backend", "acme", "--kind", "llvm")
    assert "already exists" in refusal("new-backend", "link")
    assert "no folder x.npy" in refusal("new-backend", "other", "--directory", "x.npy")
    assert contents(".") == before


def test_the_workflow_installs_xlapy_from_the_given_source():
    source = "git+https://example.org/xlapy.git@v1"
    xlapy("new-backend", "acme", "--xlapy-source", source)
    assert f"|| '{source}' }}}}" in Path("xlapy-acme/.github/workflows/ci.yml").read_text()
    assert "not a URL" in refusal("new-backend", "other", "--xlapy-source", "' }} evil")


def scaffolded(name, kind, monkeypatch):
    xlapy("new-backend", name, "--kind", kind)
    monkeypatch.syspath_prepend(Path(f"xlapy-{name}").resolve())
    return importlib.import_module(f"xlapy_{name}").xlapy_backend()


@pytest.mark.integration
def test_the_scaffold_runs_minilm_with_no_fallback(monkeypatch):
    backend, inputs = scaffolded("fresh", "python", monkeypatch), padded_sentences(9, 4)
    (actual,) = compile(load(minilm_path()), backend, fallback=False)(*inputs)
    (expected,) = by_onnx_runtime(minilm_path(), inputs)
    assert np.abs(np.asarray(actual) - expected).max() < 1e-4 * np.ptp(expected)


@pytest.mark.integration
@pytest.mark.parametrize(("kind", "sample"), [("python", 60), ("graph", 20)])
def test_a_numpy_kind_passes_stablehlos_vectors_with_no_fallback(kind, sample, monkeypatch):
    cases = [case for case in find_cases(corpus_root(), "testdata/*") if case.name.count("/") == 1]
    backend = scaffolded(kind, kind, monkeypatch)
    chosen = cases if FULL else random.Random(1).sample(cases, sample)
    outcomes = (run_case(case, backend, fallback=False) for case in chosen)
    misses = [each for each in outcomes if each.status is not Status.PASSED]
    assert [str(each) for each in misses if not each.detail.startswith("upstream disables")] == []
