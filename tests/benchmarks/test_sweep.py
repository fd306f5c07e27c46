import os
import subprocess
import sys

import attrs
import pytest

from benchmarks import sweep
from benchmarks.sweep_cases import FAMILIES, cases

pytestmark = pytest.mark.integration


def test_a_row_of_each_family_agrees_with_its_peers_and_the_worst_comes_first():
    chosen = {name.partition("/")[0]: name for name in reversed(cases())}
    assert chosen.keys() == FAMILIES.keys() and len(cases()) > 190
    # In a process of its own, since it keeps itself to one core.
    patterns = [] if os.environ.get("XLAPY_FULL") else chosen.values()
    command = [sys.executable, "-m", "benchmarks.sweep", "--rounds=1", *patterns]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = [line.split("|") for line in printed.splitlines() if "|" in line and "/" in line]
    assert {row[1].strip() for row in rows} >= set(chosen.values())
    ratios = [float(row[-3]) for row in rows]
    assert ratios == sorted(ratios, reverse=True)


def test_a_result_that_differs_from_the_peers_is_noticed(monkeypatch):
    on_xlapy = sweep.engines.on_xlapy

    def off_by_one(*arguments):
        call = on_xlapy(*arguments)
        return lambda: [array + 1 for array in call()]

    monkeypatch.setattr(sweep.engines, "on_xlapy", off_by_one)
    assert sweep.measure("bias", cases()["gather/swin_bias"], 1).error > sweep.TOLERANCE


def test_the_ratio_sets_our_slower_route_against_the_faster_peer():
    seconds = {"from ONNX": 2.0, "from JAX": 6.0, "ONNX Runtime": 1.0, "XLA": 4.0}
    result = sweep.Result("row", cases()["scan/down_rows"], seconds, 0.0)
    assert result.ratio == 6
    assert attrs.evolve(result, case=cases()["resize/photo_shrink"]).ratio == 2
