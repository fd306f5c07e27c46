import json

import jax
import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks import contest, cpu, engines, measurements
from benchmarks.timing import Effort, Timing, time_interleaved
from benchmarks.workloads import ODD_OFFSET, workloads

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def environment_is_restored(monkeypatch):
    monkeypatch.setenv("XLAPY_CACHE", "off")


def test_there_are_14_workloads_and_the_offset_reaches_each():
    even, odd = workloads(), workloads(ODD_OFFSET)
    assert len(even) == 14
    for name, workload in even.items():
        assert workload.size != odd[name].size
        assert workload.arguments[0].shape != odd[name].arguments[0].shape


@pytest.mark.parametrize("offset", [0, ODD_OFFSET])
@pytest.mark.parametrize("name", workloads())
def test_each_workload_agrees_with_xla(name, offset):
    workload = workloads(offset)[name]
    lowered, inputs = workload.lower(), workload.inputs()
    assert all(array.dtype == np.float32 and array.ctypes.data % 64 == 0 for array in inputs)
    ours = engines.on_xlapy(lowered.as_text(), inputs, "cpu")()
    theirs = engines.on_xla(lowered, inputs)()
    assert contest.relative_error(ours, theirs) <= contest.TOLERANCE


def test_the_error_notices_nan_and_shapes():
    good = np.array([1.0, -4.0])
    assert contest.relative_error([good, good + 1], [good, good]) == 0.25
    assert np.isnan(contest.relative_error([good, good * np.nan], [good, good]))
    assert contest.relative_error([good[None]], [good]) == np.inf


def test_a_very_fast_row_counts_as_the_floor():
    assert contest.geometric_mean([0.01, 8.0], cpu.RATIO_FLOOR) == pytest.approx(2.0)


def test_engines_take_turns_at_going_first():
    calls = []
    engines = [lambda: calls.append("a"), lambda: calls.append("b")]
    timings = time_interleaved(engines, Effort(rounds=2, seconds_per_turn=0))
    assert "".join(calls) == "aaabbbbbbaaa"
    assert [timing.calls for timing in timings] == [4, 4]
    assert Timing.of([1, 2, 3, 4, 50]).spread == pytest.approx(2 / 3)


def test_the_runner_reports_the_chosen_rows(tmp_path):
    arguments = ["matvec", "threads", "arena", "call", "--odd", "--rounds=1", "--no-iree"]
    arguments += [f"--json={tmp_path}/out", f"--chart={tmp_path}/chart.svg"]
    done = CliRunner().invoke(cpu.main, arguments, catch_exceptions=False)
    assert done.exit_code == 0
    assert "4x4099x1027" in done.output
    results = json.loads((tmp_path / "out").read_text())
    (row,) = results["rows"]
    ours, theirs = (row["entries"][name]["timing"]["median"] for name in ("xlapy", "XLA"))
    assert f"{ours / theirs:.2f} of XLA" in (tmp_path / "chart.svg").read_text()
    assert row["bound"] in ("bytes", "flops")
    assert results["threads"]["two_threads"]["calls"] >= 2
    assert 1 <= results["arena"]["ratio"] <= 1.2
    assert results["machine"]["jax"] == jax.__version__


def test_the_runner_fails_on_a_wrong_result(monkeypatch):
    def zeros(text, inputs, backend):
        return lambda: [np.zeros((1, 1024), np.float32)]

    monkeypatch.setattr(engines, "on_xlapy", zeros)
    done = CliRunner().invoke(cpu.main, ["matvec", "--rounds=1", "--no-iree"])
    assert done.exit_code == 1
    assert "from the peer's results: matvec" in done.output


def test_the_chains_compile():
    assert len(measurements.measure_compile_scaling("cpu", (10, 100)).seconds) == 2
