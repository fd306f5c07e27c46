"""`xlapy conform` and the pytest plugin, end to end."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import xlapy
from xlapy.errors import XlapyError
from xlapy_conformance.isolation import IsolatedBackend
from xlapy_conformance.reproducers import read_known_failures, read_reproducer
from xlapy_conformance.settings import Settings
from xlapy_conformance.strategies.networks import MODELS

TIES = "faulty:fault=ties_round_away"
ROUNDING = ("--only", "op", "--op", "round_nearest_even", "--op", "floor", "--dtype", "f32")


@pytest.mark.integration
def test_a_finding_is_shrunk_reported_everywhere_and_replayed(conform):
    done = conform(TIES, *ROUNDING, "--junit", "junit.xml", "--out", "my findings", "-n2")

    assert done.returncode == 1, done.stdout + done.stderr
    assert done.report["matrix"] == {
        "floor": {"f32": "native"},
        "round_nearest_even": {"f32": "wrong"},
    }
    (finding,) = done.report["findings"]
    assert finding["replay"] in done.stdout and "FAILED: 1 new finding(s)" in done.stdout
    (failure,) = ElementTree.parse("junit.xml").iter("failure")
    assert finding["replay"] in failure.text
    text = Path(finding["path"]).read_text()
    assert all(f"// {label} 0: f32[" in text for label in ("input", "expected", "actual"))
    (argument,) = read_reproducer(Path(finding["path"])).arguments
    assert argument.size == 1 and argument.item() % 1 == 0.5
    (rounded,) = xlapy.compile(xlapy.load(finding["path"]), "reference")(argument)
    assert rounded.item() % 2 == 0
    assert conform(*shlex.split(finding["replay"])[2:]).returncode == 1
    assert conform("faulty", "--replay", finding["path"]).returncode == 0


@pytest.mark.integration
def test_known_failures_are_stored_replayed_and_reported_once_fixed(conform):
    known = ("--known-failures", "known.json")
    assert conform(TIES, *ROUNDING, *known, "--update-known-failures").returncode == 1
    assert list(read_known_failures(Path("known.json"))) == ["round_nearest_even-f32-wrong"]

    expected = conform(TIES, *ROUNDING, *known, "--seed", "5")
    assert expected.returncode == 0 and "2 xfailed" in expected.stdout

    fixed = conform("faulty", "--only", "known", *known, "--update-known-failures")
    assert fixed.returncode == 1
    assert fixed.report["unexpected_passes"] == ["round_nearest_even-f32-wrong"]
    assert read_known_failures(Path("known.json")) == {}


@pytest.mark.integration
def test_the_run_goes_on_after_a_crash(conform):
    chosen = ("--only", "op", "--op", "divide", "--op", "xor", "--dtype", "i32")
    done = conform("faulty:fault=division_overflow_traps", *chosen)
    assert done.report["matrix"] == {"divide": {"i32": "crashed"}, "xor": {"i32": "native"}}
    assert "Segmentation fault" in done.stdout and "division_overflow_traps" in done.stdout


@pytest.mark.integration
def test_a_hung_worker_is_replaced():
    backend = IsolatedBackend("reference")
    endless = """func.func @main() -> tensor<i1> {
      %0 = stablehlo.constant dense<true> : tensor<i1>
      %1 = stablehlo.while(%x = %0) : tensor<i1>
      cond { stablehlo.return %x : tensor<i1> } do { stablehlo.return %x : tensor<i1> }
      return %1 : tensor<i1>
    }"""
    assert backend.ask("run", 0.5, program=endless, inputs=[], op="")["outcome"] == "hung"
    assert backend.ask("describe", 60)["backend"] == "reference"
    backend.close()


@pytest.mark.integration
def test_a_convention_is_told_from_the_spec(conform):
    chosen = ("faulty:fault=division_by_zero_gives_zero", "-k", "op[divide-i32]")
    assert [each["standard"] for each in conform(*chosen).report["findings"]] == ["xla"]
    assert conform(*chosen, "--spec-only").returncode == 0


@pytest.mark.integration
def test_a_declared_deviation_is_allowed_and_shown(conform):
    done = conform("faulty:fault=declared_flushing", "-k", "op[multiply-f32] or pair[divide-f32]")
    assert done.returncode == 0, done.stdout
    assert "declared deviation: flushes_subnormals" in done.stdout


@pytest.mark.integration
def test_fallback_is_no_pass(conform):
    chosen = ("--only", "op", "--op", "sqrt", "--op", "negate", "--op", "add", "--dtype", "f32")
    done = conform("faulty:fault=partial", *chosen)
    outcomes = {op: row["f32"] for op, row in done.report["matrix"].items()}
    assert outcomes == {"add": "native", "negate": "lowered", "sqrt": "fallback"}
    assert done.returncode == 0 and "2 passed, 1 skipped" in done.stdout


@pytest.mark.integration
def test_a_backend_that_runs_nothing_fails(conform):
    done = conform("faulty:fault=runs_nothing", "-k", "op[add-f32] or op[real-f32] or alignment")
    assert done.returncode == 1 and "the backend ran nothing itself" in done.stdout


@pytest.mark.integration
def test_a_time_limit_leaves_checks_out_and_says_so(conform):
    done = conform("faulty", "--time-limit", "0.001", "--only", "model")
    (check,) = done.report["checks"]  # Starting up took all the time, but a sample is never empty.
    assert done.returncode == 0
    assert done.report["untested"] == sorted(f"model[{x}]" for x in {*MODELS} - {check["name"]})
    assert done.report["not_run"] == len(MODELS) - 1


@pytest.mark.integration
def test_a_time_limit_ends_the_run_of_a_backend_that_runs_nothing(conform):
    done = conform("faulty:fault=runs_nothing", "--time-limit", "0.001", "--only", "op")
    assert "the backend ran nothing itself" in done.stdout
    assert len(done.report["checks"]) == 32


@pytest.mark.integration
def test_the_corpus_is_run_in_the_worker(conform):
    Path("vectors").mkdir()
    Path("vectors/tie.mlir").write_text("""func.func @tie() {
      %0 = stablehlo.constant dense<2.5> : tensor<f32>
      %1 = stablehlo.round_nearest_even %0 : tensor<f32>
      check.expect_eq_const %1, dense<2.0> : tensor<f32>
      func.return
    }""")
    done = conform(TIES, "--corpus", "vectors", "--only", "corpus")
    (finding,) = done.report["findings"]
    assert conform("faulty", *shlex.split(finding["replay"])[3:]).returncode == 0


@pytest.mark.integration
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cppu"], "did you mean 'cpu'"),
        (["faulty:fault=dies_on_opening"], "the process died: Aborted"),
        (["cpu", "--op", "dot_genral"], "did you mean 'dot_general'"),
    ],
)
def test_bad_input_gives_a_message_and_status_2(conform, arguments, message):
    done = conform(*arguments)
    assert (done.returncode, done.report) == (2, None)
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"profile_name": "quik"}, "did you mean 'quick'"),
        ({"elements": ("float32",)}, "unknown element type"),
        ({"timeout": float("nan")}, "above 0"),
        ({"update_known_failures": True}, "name their file"),
        ({"html": Path("no/such/page.html")}, "a folder that exists"),
        ({"corpus": Path("no such folder")}, "not a folder"),
    ],
)
def test_bad_settings_are_refused(given, message):
    with pytest.raises(XlapyError, match=message):
        Settings(backend="cpu", **given)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "damaged JSON"),
        ("[]", "has version None"),
        (json.dumps({"version": 2, "failures": []}), "has version 2"),
        (json.dumps({"version": 1, "failures": [3]}), "not a known-failures file"),
        (json.dumps({"version": 1, "failures": [{"key": "a"}]}), "not a known-failures file"),
    ],
)
def test_a_damaged_known_failures_file_is_refused(tmp_path, content, message):
    (tmp_path / "known.json").write_text(content)
    with pytest.raises(XlapyError, match=message):
        read_known_failures(tmp_path / "known.json")


VENDOR_TESTS = """
import sys

def test_own_case(xlapy_check):
    import numpy as np
    from xlapy.ir import F32, Builder, ops
    from xlapy_conformance.strategies import Case

    build = Builder()
    rounded = build.apply(ops.RoundNearestEven(), build.abs(build.input((2,), F32)))
    xlapy_check(Case(build.finish(rounded), (np.float32([1.0, -2.5]),)))

def test_nothing_heavy_is_loaded():
    assert not {"xlapy", "numpy"} & set(sys.modules)
"""


def vendor_pytest(*arguments):
    Path("test_vendor.py").write_text(VENDOR_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "xlapy_conformance.plugin", *arguments]
    return subprocess.run(command, capture_output=True, text=True).stdout


def test_the_plugin_is_inert_without_a_backend(faulty_plugin):
    assert "1 passed, 1 skipped" in vendor_pytest()


@pytest.mark.integration
def test_a_vendors_pytest_runs_the_kit_beside_its_own_cases(faulty_plugin):
    output = vendor_pytest(f"--xlapy-backend={TIES}", "-k", "own_case or op[floor-f32]")
    assert "1 failed, 1 passed" in output and "round_nearest_even-f32-wrong" in output
