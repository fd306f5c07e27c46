"""Puts the kit's checks in a pytest session, and gathers their results, from xdist workers too."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Generator, Iterator
from functools import cached_property, partial
from typing import Any, TypeAlias

import pytest
from attrs import evolve

from xlapy.errors import XlapyError
from xlapy_conformance.case import Case
from xlapy_conformance.checks import list_checks
from xlapy_conformance.corpus.cases import find_cases
from xlapy_conformance.encoding import Json
from xlapy_conformance.hardware.board import BoardError
from xlapy_conformance.hardware.judging import PackedJudge
from xlapy_conformance.hardware.opening import open_judge
from xlapy_conformance.isolation import OutOfTimeError
from xlapy_conformance.judging import Judge
from xlapy_conformance.outcomes import Result
from xlapy_conformance.reports import write_reports
from xlapy_conformance.reports.summary import Summary, ran_nothing
from xlapy_conformance.reports.terminal import summary_lines
from xlapy_conformance.reproducers import (
    KnownFailure,
    parse_reproducer,
    read_known_failures,
    read_reproducer,
    write_known_failures,
)
from xlapy_conformance.settings import Settings

#: Runs one check.
Task: TypeAlias = Callable[[Judge], Result]
_RESULTS = pytest.StashKey[list[Json]]()
_OUT_OF_TIME = "the time limit was reached"
#: A time limit waits for at most this many checks to find one that the backend runs itself.
_MOST_CHECKS_AWAITED = 32


class CheckItem(pytest.Item):
    def __init__(self, *, run: ConformanceRun, task: Task, **options: Any) -> None:
        super().__init__(**options)
        self._run, self._task = run, task
        self.add_marker("xlapy")

    def runtest(self) -> None:
        run = self._run
        if run.problem or (run.is_out_of_time() and not run.judge.has_answers(self.name)):
            pytest.skip(_OUT_OF_TIME)
        try:
            result = self._task(run.judge)
        except OutOfTimeError:
            pytest.skip(_OUT_OF_TIME)
        except BoardError as error:
            run.problem = str(error)
            raise
        _conclude(self, result)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, pytest.fail.Exception | XlapyError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[str, int, str]:
        return "xlapy-conformance", 0, self.name


def _conclude(item: pytest.Item, result: Result) -> None:
    item.stash.setdefault(_RESULTS, []).append(result.to_json())
    if new := [finding for finding in result.findings if not finding.known]:
        pytest.fail("\n".join(map(str, new)), pytrace=False)
    if result.findings:
        pytest.xfail(f"known failure {result.findings[0].key}")
    if result.unexpected_pass:
        pytest.fail("it passes now: remove it from the known failures", pytrace=False)
    if not result.outcome.passes:
        pytest.skip(f"{result.outcome}: {result.note}")


class ConformanceRun:
    """A plugin that exists only in a run with `--xlapy-backend`."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        config.addinivalue_line("markers", "xlapy: a check of the xlapy conformance kit")
        self.settings = settings
        given = getattr(config, "workerinput", {})
        self._started: float = given.get("xlapy_started", time.monotonic())
        self._shared = given.get("xlapy")
        self._results: list[Result] = []
        self._untested: list[str] = []
        #: Why no more checks can run.
        self.problem = ""
        self._summary: Summary | None = None
        path = settings.known_failures
        creating = settings.update_known_failures and path is not None and not path.exists()
        self._known = read_known_failures(path) if path and not creating else {}
        # Before any process starts, so that bad input is refused at once.
        self._choose_tasks(settings)
        deadline = self._started + (settings.budget or float("inf"))
        processes = getattr(config.option, "numprocesses", None) or 1
        self.judge = open_judge(settings, deadline, self._shared, self._known, processes)
        config.add_cleanup(self.judge.close)
        if isinstance(self.judge, PackedJudge):
            # There is one board, so what -n multiplies is the compilers, and xdist stays out.
            config.option.dist, config.option.tx = "no", []
            self._choose_tasks(self.judge.settings)

    def _choose_tasks(self, settings: Settings) -> None:
        self._checks = {} if settings.replay else {x.id: x for x in list_checks(settings)}
        self._tasks = dict(self._list_tasks())
        if not self._tasks:
            raise XlapyError("no check matches these ops, element types and groups")

    @cached_property
    def _time_limit(self) -> float | None:
        limits = self.settings.time_limit or self.settings.profile.time_limit, self.settings.budget
        return min(filter(None, limits), default=None)

    def is_out_of_time(self) -> bool:
        """Starting up may use a whole time limit, and that must not fail a sound backend."""
        seconds, results = time.monotonic() - self._started, self._results
        if seconds > (self.settings.budget or float("inf")):
            return True
        if seconds <= (self._time_limit or float("inf")):
            return False
        has_findings = (each.findings for each in results)
        return len(results) >= _MOST_CHECKS_AWAITED or any(has_findings) or not ran_nothing(results)

    def _list_tasks(self) -> Iterator[tuple[str, Task]]:
        settings = self.settings
        for path in settings.replay:
            yield f"replay[{path}]", _replaying("replay", path.name, read_reproducer(path))
        if settings.replay:
            return
        tasks: dict[str, Task] = {
            name: partial(Judge.run, check=check) for name, check in self._checks.items()
        }
        if settings.corpus and (not settings.groups or "corpus" in settings.groups):
            for case in find_cases(settings.corpus):
                tasks[f"corpus[{case.name}]"] = partial(Judge.run_corpus_case, case=case)
        for key, entry in self._known.items():
            if entry.reproducer:
                stored = parse_reproducer(entry.reproducer, f"{settings.known_failures} ({key})")
                yield f"known[{key}]", _replaying("known", key, stored)
            elif entry.check in tasks:
                yield f"known[{key}]", partial(_as_known, key, tasks.pop(entry.check))
        names = list(tasks)
        if self._time_limit:  # Whatever fits in the time is then a fair sample.
            random.Random(settings.seed).shuffle(names)
            # The few interface checks come early, but leave time for programs between them.
            for turn, name in enumerate([each for each in names if each.startswith("interface")]):
                names.remove(name)
                names.insert(4 * turn + 3, name)
        yield from ((name, tasks[name]) for name in names)

    def check_own_case(self, item: pytest.Item, case: Case) -> None:
        _conclude(item, self.judge.run_case("own", item.name, case, shrink=True))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["xlapy"] = self.judge.description
        node.workerinput["xlapy_started"] = self._started
        self.judge.close()  # Only xdist's workers need the device from here on.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        # Before -k and -m have their say.
        for name, task in self._tasks.items():
            nodeid = f"xlapy-conformance::{name}"
            items.append(
                CheckItem.from_parent(session, name=name, nodeid=nodeid, run=self, task=task)
            )
            session.ihook.pytest_itemcollected(item=items[-1])
        if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
            reporter.pytest_collectreport(
                pytest.CollectReport("", "passed", None, [*items[-len(self._tasks) :]])
            )
        return (yield)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        names = (item.name for item in session.items if isinstance(item, CheckItem))
        self.judge.foresee([self._checks[name] for name in names if name in self._checks])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if call.when == "call" and (isinstance(item, CheckItem) or _RESULTS in item.stash):
            report.xlapy_results = item.stash.get(_RESULTS, [])
            item.stash[_RESULTS] = []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._results += map(Result.from_json, getattr(report, "xlapy_results", ()))
        if _was_not_run(report):
            self._untested.append(report.nodeid.partition("::")[2])

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """Thousands of checks may be past the time limit, and get no mark each."""
        return ("not run", "", "") if _was_not_run(report) else None

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._shared is not None or session.config.getoption("collectonly"):
            return
        seconds = time.monotonic() - self._started
        results = tuple(sorted(self._results, key=lambda result: (result.group, result.name)))
        untested, notes = tuple(sorted(self._untested)), tuple(self.judge.notes())
        summary = Summary(self.settings, self.judge.description, results, untested, seconds, notes)
        self._summary = summary = evolve(summary, ended_badly=exitstatus != 0, problem=self.problem)
        if not summary.passed and exitstatus == 0:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        try:
            write_reports(summary)
            if self.settings.update_known_failures and self.settings.known_failures:
                write_known_failures(self.settings.known_failures, self._updated_known(summary))
        except XlapyError as error:
            self._summary = evolve(summary, problem=str(error))
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _updated_known(self, summary: Summary) -> list[KnownFailure]:
        fixed = set(summary.unexpected_passes)
        kept = {key: entry for key, entry in self._known.items() if key not in fixed}
        found = {
            each.key: self._known.get(each.key, KnownFailure.of(each)) for each in summary.findings
        }
        for key in fixed & set(found):  # The stored case passes, but another shows the fault.
            found[key] = KnownFailure.of(next(x for x in summary.findings if x.key == key))
        return list((kept | found).values())

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary is not None:
            terminalreporter.section(f"xlapy conformance of {self.settings.backend}")
            for line in summary_lines(self._summary):
                terminalreporter.line(line)


def _was_not_run(report: pytest.TestReport) -> bool:
    return report.skipped and getattr(report, "xlapy_results", None) == []


def _replaying(group: str, name: str, case: Case) -> Task:
    return lambda judge: judge.run_case(group, name, case, shrink=False)


def _as_known(key: str, task: Task, judge: Judge) -> Result:
    return evolve(task(judge), group="known", name=key)
