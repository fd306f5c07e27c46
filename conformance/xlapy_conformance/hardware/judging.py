"""Judges checks whose cases run many to a program, and takes a pack apart only if it fails."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from attrs import evolve

from xlapy.ir import BOOL
from xlapy_conformance.case import Case
from xlapy_conformance.checks import Check
from xlapy_conformance.encoding import Json, encode_arrays
from xlapy_conformance.hardware.board import SharedBoard
from xlapy_conformance.hardware.cases import Member, batches, members_of
from xlapy_conformance.hardware.compilers import WORKER_MODULE, Compilers
from xlapy_conformance.hardware.packing import side_by_side
from xlapy_conformance.isolation import StoppedError
from xlapy_conformance.judging import Judge, Verdict, verdict_of
from xlapy_conformance.oracle import Rules
from xlapy_conformance.outcomes import Finding, Outcome
from xlapy_conformance.settings import Settings
from xlapy_conformance.strategies.generators import Generator


class PackedJudge(Judge):
    #: Each try at shrinking is a slow compile.
    attempts = 80

    def __init__(
        self,
        settings: Settings,
        limits: Json,
        board: SharedBoard,
        known: Collection[str] = (),
        processes: int = 1,
    ) -> None:
        board.module = WORKER_MODULE
        super().__init__(settings, None, known, board)
        self._limits = limits
        if declared := limits["elements"]:
            self._usable = [each for each in self._usable if each.name in declared]
            self._usable += [BOOL] * (limits["holds_booleans"] and BOOL not in self._usable)
        self._compile_allowance = settings.compile_timeout
        self._compilers = Compilers(settings, processes, board.deadline)
        self._coming: deque[list[Check]] = deque()
        #: The members of each check that is generated and not yet judged.
        self._members: dict[str, list[Member]] = {}
        #: Packs that have not run, each with its compile if that has started.
        self._waiting: list[tuple[list[Member], Future[Json] | None]] = []
        #: The case being judged, and which call of which member it is.
        self._current: tuple[Case, Member, int] | None = None
        self._packs = 0

    def close(self) -> None:
        self._compilers.close()
        super().close()

    def foresee(self, checks: Sequence[Check]) -> None:
        self._coming.extend(batches([check for check in checks if check.generator_for]))

    def has_answers(self, check_id: str) -> bool:
        return any(member.replies for member in self._members.get(check_id, ()))

    def notes(self) -> list[str]:
        types = ", ".join(self._limits["elements"] or ["all types"])
        return [f"packed into {self._packs:,} programs, for a device of {types}"]

    def _cases(self, check: Check, generator: Generator) -> Iterator[tuple[Case, list[int]]]:
        if check.id not in self._members:
            place = next((n for n, batch in enumerate(self._coming) if check in batch), None)
            if place is None:
                self._coming.appendleft([check])
            self._coming.rotate(-(place or 0))
            self._start_next()
        try:
            for member in self._members[check.id]:
                while not member.replies:
                    self._run_pack_of(member)
                for call in range(len(member.replies)):
                    self._current = member.case(call).pruned(), member, call
                    yield self._current[0], []
        finally:
            del self._members[check.id]

    def _start_next(self) -> None:
        pack = []
        for check in self._coming.popleft():
            made = members_of(check, self._generator(check), self.settings.seed, self._limits)
            self._members[check.id] = list(made)
            pack += self._members[check.id]
        self._waiting.append((pack, self._compilers.submit(pack)))

    def _run_pack_of(self, member: Member) -> None:
        self.backend.check_deadline()
        while self._coming and len(self._waiting) <= self._compilers.count:
            self._start_next()
            self.backend.check_deadline()
        pack, compiling = self._waiting.pop(
            next(n for n, (pack, _) in enumerate(self._waiting) if member in pack)
        )
        self._waiting = [x for x in self._waiting if any(m.check in self._members for m in x[0])]
        self._packs += compiling is not None
        self._settle(
            pack if compiling else [x for x in pack if x.check in self._members], compiling
        )

    def _settle(self, pack: list[Member], compiling: Future[Json] | None = None) -> bool:
        """Run it. If it fails as a whole, find a member to blame, and say so."""
        failure = self._try(pack, compiling)
        if failure is None:
            return False
        pack = [member for member in pack if not member.replies]
        if len(pack) > 1:
            first, second = pack[: len(pack) // 2], pack[len(pack) // 2 :]
            with suppress(StoppedError):
                if self._settle(first):
                    self._waiting.append((second, None))
                    return True
                if self._settle(second):
                    return True
            if not Outcome(failure["outcome"]).fails and all(each.replies for each in pack):
                return False
        # With more than one, it happens only in this company, or only sometimes.
        blamed = next((member for member in pack if not member.replies), pack[0])
        blamed.replies, blamed.company = [failure], pack
        self._waiting.append(([member for member in pack if not member.replies], None))
        return True

    def _try(self, pack: list[Member], compiling: Future[Json] | None = None) -> Json | None:
        """Give each member its replies; or give the one reply of a pack that did not run."""
        compiled = (compiling or self._compilers.submit(pack)).result()
        if compiled["outcome"] != Outcome.NATIVE:
            return compiled
        for member, fit in zip(pack, compiled["fits"]):
            member.kept = fit["kept"]
            member.replies = [] if member.kept else [fit]
        fitting = [pair for pair in zip(pack, compiled["fits"]) if pair[0].kept]
        company, path = [member for member, _ in fitting], compiled.get("path")
        if not company:
            return None
        members = [
            ({"kept": member.kept} if path else member.encoded())
            | {"inputs": list(map(encode_arrays, member.calls))}
            for member in company
        ]
        timeout = self._patience + (0 if path else self.settings.compile_timeout)
        ran = self.backend.ask("launch", timeout, members=members, path=path)
        if path:
            Path(path).unlink()
        if ran["outcome"] != Outcome.NATIVE:
            return ran
        for (member, fit), calls in zip(fitting, ran["calls"]):
            member.replies = [fit | {"calls": each, "computed": ran["computed"]} for each in calls]
            member.company = company
        return None

    def try_case(self, case: Case, rules: Rules, op: str = "") -> Verdict:
        if self._current and self._current[0] is case:
            _, member, call = self._current
            if "calls" not in member.replies[call]:  # There is nothing for the oracle to do.
                return verdict_of(member.replies[call])
        return super().try_case(case, rules, op)

    def _reply_to(self, case: Case, op: str) -> Json:
        if self._current and self._current[0] is case:
            return self._current[1].replies[self._current[2]]
        every = list(range(len(case.function.results)))
        alone = Member("", op, case.function, [case.arguments], every)
        return self._try([alone]) or alone.replies[0]

    def investigate(
        self,
        case: Case,
        verdict: Verdict,
        rules: Rules,
        generator: Generator | None = None,
        made: Sequence[int] = (),
    ) -> Finding:
        """A reproducer must fail by itself, so try the case alone, and then in its company."""
        current, self._current = self._current, None
        if current is None or current[0] is not case:
            return super().investigate(case, verdict, rules)
        _, member, call = current
        calls = [call] if verdict.mismatch else range(len(member.calls))
        candidates = [member.case(each).pruned() for each in calls]
        if len(member.company) > 1:
            parts = [each.case(call) for each in member.company]
            arguments = tuple(array for part in parts for array in part.arguments)
            candidates.append(Case(side_by_side(part.function for part in parts), arguments))
        elif len(candidates) == 1:
            return super().investigate(case, verdict, rules)
        remark = "the run stopped before it could be tried again"
        with suppress(StoppedError):
            for candidate in candidates:
                if (again := self.try_case(candidate, rules)).outcome.fails:
                    return super().investigate(candidate, again, rules)
            remark = "it did not happen when tried again"
        verdict = evolve(verdict, message=f"{verdict.message}\n({remark})")
        return self._record(case if verdict.mismatch else candidates[-1], verdict, rules)
