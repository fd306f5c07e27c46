"""The kit on a slow compiler and one shared board."""

import fcntl
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest

from tests.support.faulty_backends import FAULTS
from tests.support.strict_boards import BOARD_FAULTS
from xlapy_conformance.checks import list_checks
from xlapy_conformance.hardware.board import BoardError, SharedBoard
from xlapy_conformance.hardware.cases import within_elements
from xlapy_conformance.hardware.judging import PackedJudge
from xlapy_conformance.isolation import OutOfTimeError
from xlapy_conformance.reproducers import read_reproducer
from xlapy_conformance.settings import Settings
from xlapy_conformance.worker import Worker

FULL = os.environ.get("XLAPY_FULL") == "1"
pytestmark = pytest.mark.usefixtures("faulty_plugin")


@cache
def limits():
    """Every backend here has the same."""
    worker = Worker("strict")
    worker.open(device=False)
    return worker.limits()


def open_packed(backend, **options):
    settings = within_elements(Settings(backend=backend, **options), limits())
    board = SharedBoard(backend, Path("board.lease"), float("inf"), settings.cache)
    return PackedJudge(settings, limits(), board)


def results(backend, pattern, **options):
    """Of the checks of `quick` whose ids match, up to the first finding."""
    with closing(open_packed(backend, **options)) as judge:
        checks = [each for each in list_checks(judge.settings) if re.match(pattern, each.id)]
        judge.foresee(checks)
        found = []
        for check in checks:
            found.append(judge.run(check))
            if found[-1].findings:
                break
        return found


def compiles():
    return len(Path("log").read_text().splitlines())


@pytest.mark.integration
def test_quick_needs_few_compiles_and_a_rerun_none(tmp_path):
    pattern = "" if FULL else r"op\[(add-|transpose-f16|sort-i8)"
    first = results("strict:log=log", pattern, cache=str(tmp_path / "cache"))
    count, outcomes = compiles(), {x.name: x.outcome for x in first if x.group == "op"}
    assert not first[-1].findings
    assert 0 < count <= (100 if FULL else 1)
    assert [outcomes[f"add-{each}"] for each in ("f16", "i32", "i8")] == ["native"] * 3
    assert outcomes["sort-i8"] == "unsupported"

    assert results("strict:log=log", pattern, cache=str(tmp_path / "cache")) == first
    assert compiles() == count


@pytest.mark.integration
@pytest.mark.parametrize("name", BOARD_FAULTS if FULL else ["maximum_ignores_zero_sign"])
def test_packed_quick_catches(name):
    fault = FAULTS[name]
    (finding, *_) = results(f"board:fault={name}", fault.found_by)[-1].findings
    assert finding.outcome == fault.outcome, finding
    if finding.standard != "interface":
        assert 1 <= len(read_reproducer(Path(finding.path)).operations) <= 3, finding.reproducer


@pytest.mark.integration
def test_rounding_twice_passes_only_when_it_is_declared():
    (declared,) = results("board:rounds_twice=true,declares_it=true", r"op\[rescale")
    assert (declared.outcome, declared.computed) == ("native", declared.cases)
    (undeclared,) = results("board:rounds_twice=true", r"op\[rescale")
    assert [each.key for each in undeclared.findings] == ["rescale-i32-wrong"]


@pytest.mark.integration
def test_quantized_ops_are_judged_by_the_declared_rules():
    def outcome(options):
        (result,) = results(f"board:takes_groups=true,{options}", r"op\[quantized")
        return result.outcome

    assert outcome("rounds_twice=true,adds_in_one_scale=true,declares_it=true") == "native"
    assert outcome("adds_in_one_scale=true") == "wrong"


@pytest.mark.integration
def test_two_runs_share_a_board_that_wedges(tmp_path, monkeypatch):
    monkeypatch.setattr(PackedJudge, "attempts", 0)  # Each try at shrinking would hang again.
    backend = f"board:folder={tmp_path},wedges=negate"
    bystander = open_packed(backend, timeout=4, ops=("abs",))
    with closing(bystander), ThreadPoolExecutor(1) as thread:
        check = list_checks(bystander.settings)[0]
        outcomes = [bystander.run(check).outcome]
        wedging = thread.submit(results, backend, r"op\[negate-i8", timeout=4)
        while not (tmp_path / "wedged").exists() and not wedging.done():
            time.sleep(0.05)
        outcomes.append(bystander.run(check).outcome)
        (hung,) = wedging.result()
    assert [each.key for each in hung.findings] == ["negate-i8-hung"]
    assert outcomes == ["native"] * 2
    assert not (tmp_path / "wedged").exists()


@pytest.mark.integration
def test_the_budget_ends_a_compile_and_the_report_lists_what_is_left(conform):
    arguments = ["board:stalls=abs", "--lease", "board.lease", "--op", "abs", "--only", "op"]
    # On a busy machine a short budget may not even open the backend.
    runs = (conform(*arguments, "--budget", seconds) for seconds in ("12", "60", "300"))
    done = next(run for run in runs if run.report)
    assert done.report["untested"] == ["op[abs-f16]", "op[abs-i32]", "op[abs-i8]"]
    assert "untested, 3 of group op: abs-f16, abs-i32, abs-i8" in done.stdout
    assert done.report["findings"] == []
    assert done.returncode == 1  # A run that tested nothing has not passed.


def test_a_board_that_was_left_busy_and_cannot_be_reset_is_an_error():
    Path("lease").write_text('{"version": 1, "resets": 0, "busy": true}'.ljust(96))
    with (
        closing(SharedBoard("board:resets=false", Path("lease"), float("inf"))) as board,
        pytest.raises(BoardError, match=r"could not be reset.*another building"),
    ):
        board.ask("describe", 60)


def test_another_file_is_not_taken_for_a_lease():
    Path("notes").write_text("{}")
    with pytest.raises(BoardError, match="not a lease"):
        SharedBoard("board", Path("notes"), float("inf")).ask("describe", 60)
    assert Path("notes").read_text() == "{}"


def test_the_budget_bounds_the_wait_for_the_lease():
    with open("lease", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(OutOfTimeError, match="before lease was free"):
            SharedBoard("board", Path("lease"), time.monotonic() + 0.1).ask("describe", 60)
