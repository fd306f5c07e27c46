"""Runs checks on an isolated backend, and turns each failure into a shrunk finding."""

from __future__ import annotations

import contextlib
import hashlib
import re
import shlex
from collections.abc import Collection, Iterator, Sequence

from attrs import evolve, frozen

from xlapy.backend import Deviation
from xlapy.errors import LimitError, XlapyError
from xlapy.files import write_atomically
from xlapy.ir import ELEMENT_TYPES, Array, ElementType, TensorType, ops
from xlapy_conformance.case import Case
from xlapy_conformance.checks import Check
from xlapy_conformance.corpus.cases import CorpusCase
from xlapy_conformance.encoding import Json, decode_arrays, encode_case
from xlapy_conformance.hardware.rescaling import following
from xlapy_conformance.isolation import IsolatedBackend, StoppedError
from xlapy_conformance.oracle import Mismatch, Rules, expect, find_mismatch
from xlapy_conformance.outcomes import Finding, Outcome, Result, Standard, worst
from xlapy_conformance.reproducers import reproducer_text
from xlapy_conformance.settings import Settings
from xlapy_conformance.shrinking import Shrinker
from xlapy_conformance.strategies.generators import Generator

#: How many tries at shrinking a crash or a hang uses up.
_COST_OF_DEATH = {Outcome.CRASHED: 20, Outcome.HUNG: 80}
#: After this many findings a backend is clearly broken all over, and gets a tenth of the effort.
_FINDINGS_WORTH_SHRINKING = 15
#: Replaying a generator gives its whole case again, which is too slow for a large one.
_REGENERATED_OPERATIONS = 16


@frozen
class Verdict:
    outcome: Outcome
    message: str = ""
    standard: Standard = Standard.SPEC
    computed: bool = False
    mismatch: Mismatch | None = None
    actual: tuple[Array, ...] = ()
    #: Whether the worker died of it.
    fatal: bool = False


def describe_backend(backend: IsolatedBackend, timeout: float, request: str = "describe") -> Json:
    """What the backend says of itself. Raises if it cannot even be opened."""
    reply = backend.ask(request, max(timeout, 60))
    if reply["outcome"] != Outcome.NATIVE:
        raise XlapyError(f"cannot open the backend {backend.spec!r}: {reply['message']}")
    return {key: value for key, value in reply.items() if key not in ("outcome", "message")}


class Judge:
    #: Tries at shrinking one failure.
    attempts = 250

    def __init__(
        self,
        settings: Settings,
        description: Json | None = None,
        known: Collection[str] = (),
        backend: IsolatedBackend | None = None,
    ) -> None:
        self.settings = settings
        self.backend = backend or IsolatedBackend(settings.backend)
        self.description = description or describe_backend(self.backend, settings.timeout)
        self._known = known
        self._usable = [ELEMENT_TYPES[name] for name in self.description["usable"]]
        deviations = tuple(map(_deviation, self.description["deviations"]))
        self._rules = Rules(not settings.spec_only, deviations)
        self._findings = 0
        self._compile_allowance = 0.0
        self._shrinking_hang = False

    @property
    def _patience(self) -> float:
        """Shrinking a hang waits many times, so it does not wait as long."""
        timeout = self.settings.timeout
        return min(timeout, max(timeout / 6, 10)) if self._shrinking_hang else timeout

    def close(self) -> None:
        self.backend.close()

    def foresee(self, checks: Sequence[Check]) -> None:
        """Hear which checks will be run, in order. Only a judge that works ahead needs to."""

    def has_answers(self, check_id: str) -> bool:
        """Whether the backend has already run this check's cases."""
        return False

    def notes(self) -> list[str]:
        """For the reports."""
        return []

    def _generator(self, check: Check) -> Generator:
        assert check.generator_for
        return following(self.description, check.generator_for(self._usable))

    def _cases(self, check: Check, generator: Generator) -> Iterator[tuple[Case, list[int]]]:
        return check.cases(generator, self.settings.seed)

    def _reply_to(self, case: Case, op: str) -> Json:
        return self.backend.ask("run", self._patience, op=op, **encode_case(case))

    def run(self, check: Check) -> Result:
        if check.generator_for is None:
            examples, seed = self.settings.profile.property_examples, str(self.settings.seed)
            command = self._command("--only", "interface", "-k", check.name, "--seed", seed)
            command += f" --profile {self.settings.profile_name}"
            return self._whole(check.group, check.name, command, seed=seed, examples=examples)
        generator = self._generator(check)
        rules, verdicts, findings = self._rules, [], []
        try:
            for case, made in self._cases(check, generator):
                verdicts.append(verdict := self.try_case(case, rules, check.op))
                if verdict.outcome.fails:
                    findings.append(self.investigate(case, verdict, rules, generator, made))
                    if verdict.standard is Standard.XLA:  # Look on, for what the spec forbids.
                        rules = evolve(rules, conventions=False)
                    elif not findings[-1].known or verdict.outcome is Outcome.HUNG:
                        break
        except StoppedError:
            if not findings:
                raise
        element = check.element.name if check.element else ""
        return _summarise(check.group, check.name, verdicts, findings, check.op, element)

    def run_corpus_case(self, case: CorpusCase) -> Result:
        command = self._command("--corpus", str(self.settings.corpus), "--only", "corpus")
        command += f" -k {shlex.quote(f'corpus[{case.name}]')}"
        return self._whole("corpus", case.name, command, path=str(case.path), chunk=case.chunk)

    def run_case(self, group: str, name: str, case: Case, shrink: bool) -> Result:
        verdict = self.try_case(case, self._rules)
        report = self.investigate if shrink else self._record
        findings = [report(case, verdict, self._rules)] if verdict.outcome.fails else []
        return _summarise(group, name, [verdict], findings)

    def _whole(self, group: str, name: str, command: str, **fields: object) -> Result:
        """A check that runs entirely in the worker, and may compile many programs."""
        timeout = 3 * self.settings.timeout + self._compile_allowance
        verdict = verdict_of(self.backend.ask(group, timeout, name=name, **fields))
        findings = []
        if verdict.outcome.fails:
            standard = Standard.INTERFACE if group == "interface" else Standard.SPEC
            finding = Finding(verdict.outcome, standard, (name,), "", verdict.message, command)
            findings.append(evolve(finding, known=finding.key in self._known))
        computed = group == "corpus" and verdict.outcome.passes
        return _summarise(group, name, [evolve(verdict, computed=computed)], findings)

    def try_case(self, case: Case, rules: Rules, op: str = "") -> Verdict:
        expected = expect(case, rules)
        reply = self._reply_to(case, op)
        for actual in map(decode_arrays, reply.get("calls", ())):
            if mismatch := find_mismatch(expected, actual):
                standard = Standard.XLA
                if by_spec := find_mismatch(expect(case, evolve(rules, conventions=False)), actual):
                    standard, mismatch = Standard.SPEC, by_spec
                return Verdict(Outcome.WRONG, mismatch.message, standard, False, mismatch, actual)
        return verdict_of(reply)

    def investigate(
        self,
        case: Case,
        verdict: Verdict,
        rules: Rules,
        generator: Generator | None = None,
        made: Sequence[int] = (),
    ) -> Finding:
        def still_fails(candidate: Case) -> bool:
            nonlocal verdict
            with contextlib.suppress(LimitError):  # Changed inputs may make a loop endless.
                found = self.try_case(candidate, rules)
                if found.fatal:
                    shrinker.attempts -= _COST_OF_DEATH[found.outcome]
                if (found.outcome, found.standard) == (verdict.outcome, verdict.standard):
                    verdict = found
                    return True
            return False

        def wrong_place() -> tuple[int, tuple[int, ...]] | None:
            mismatch = verdict.mismatch
            if mismatch is None or mismatch.position is None:
                return None
            return mismatch.result, mismatch.position

        self._findings += 1
        effort = 1 if self._findings <= _FINDINGS_WORTH_SHRINKING else 10
        shrinker = Shrinker(case, still_fails, self.attempts // effort)
        small = len(case.operations) <= _REGENERATED_OPERATIONS
        with contextlib.suppress(StoppedError):
            if generator and small and effort == 1 and not verdict.fatal:
                shrinker.shrink_choices(generator, list(made), self.attempts // 4)
            self._shrinking_hang = verdict.outcome is Outcome.HUNG
            shrinker.shrink(wrong_place)
        self._shrinking_hang = False
        return self._record(shrinker.case, verdict, rules)

    def _record(self, case: Case, verdict: Verdict, rules: Rules) -> Finding:
        names = tuple(dict.fromkeys(node.op.name for node in case.operations)) or ("copy",)
        finding = Finding(
            verdict.outcome, verdict.standard, names, _data_element(case).name, verdict.message
        )
        digest = hashlib.sha256(repr(encode_case(case)).encode()).hexdigest()[:8]
        stem = re.sub(r"[^\w+-]+", "_", finding.key)[:80]
        path = self.settings.out / f"{stem}-{digest}.mlir"
        finding = evolve(
            finding,
            replay=self._command("--replay", str(path)),
            path=str(path),
            operations=len(case.operations),
            known=finding.key in self._known,
        )
        expected = [estimate.value for estimate in expect(case, rules)]
        text = reproducer_text(case, str(finding), expected, verdict.actual)
        self.settings.out.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)
        return evolve(finding, reproducer=text)

    def _command(self, *arguments: str) -> str:
        spec_only = ["--spec-only"] if self.settings.spec_only else []
        lease = ["--lease", str(self.settings.lease)] if self.settings.lease else []
        bundle = ["--bundle"] if self.settings.bundle else []
        if (threads := self.settings.bundle_threads) > 1:
            bundle += ["--bundle-threads", str(threads)]
        options = [*bundle, *spec_only, *lease, *arguments]
        return shlex.join(["xlapy", "conform", self.settings.backend, *options])


def verdict_of(reply: Json) -> Verdict:
    message = "\n".join([reply["message"].rstrip(), reply.get("frames", "")]).rstrip()
    computed, fatal = reply.get("computed", False), reply.get("fatal", False)
    return Verdict(Outcome(reply["outcome"]), message, computed=computed, fatal=fatal)


def _deviation(described: Json) -> Deviation:
    names = described["elements"]
    elements = None if names is None else [ELEMENT_TYPES[name] for name in names]
    return Deviation(described["kind"], "", described["ops"], elements, described["ulps"])


def _data_element(case: Case) -> ElementType:
    """The type that the first op works on, passing over a predicate or a branch index."""
    for node in case.operations:
        values = (*node.operands[isinstance(node.op, ops.Select | ops.Case) :], *node.results)
        for value in values:
            if isinstance(value.any_type, TensorType):
                return value.element
    return case.function.results[0].element


def _summarise(
    group: str,
    name: str,
    verdicts: list[Verdict],
    findings: list[Finding],
    op: str = "",
    element: str = "",
) -> Result:
    outcome = worst(verdict.outcome for verdict in verdicts)
    note = "" if outcome.fails else next(v.message for v in verdicts if v.outcome is outcome)
    computed = sum(verdict.computed for verdict in verdicts)
    return Result(group, name, outcome, op, element, len(verdicts), computed, note, tuple(findings))
