"""Everything that a run found, in the form that each report starts from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import attrs
from attrs import frozen

from xlapy.ir import ELEMENT_TYPES
from xlapy_conformance.encoding import Json
from xlapy_conformance.outcomes import Finding, Outcome, Result, worst
from xlapy_conformance.settings import Settings

REPORT_VERSION = 1


def ran_nothing(results: Sequence[Result]) -> bool:
    """Whether no check passed, or programs were tried and none ran on the backend itself."""
    if programs := [x for x in results if x.group not in ("interface", "known", "replay")]:
        return not any(each.computed for each in programs if each.outcome is not Outcome.FALLBACK)
    return not any(each.outcome.passes or each.findings for each in results)


@frozen
class Summary:
    settings: Settings
    description: Json
    results: tuple[Result, ...]
    #: Checks that the time limit left no room for.
    untested: tuple[str, ...]
    seconds: float
    notes: tuple[str, ...] = ()
    #: Whether pytest itself saw a failure, an error or an interruption.
    ended_badly: bool = False
    #: Why the run stopped, or why a report could not be written.
    problem: str = ""

    @cached_property
    def findings(self) -> list[Finding]:
        """The smallest for each key, new ones first."""
        every = [finding for result in self.results for finding in result.findings]
        every.sort(key=lambda each: (each.operations, len(each.reproducer)), reverse=True)
        smallest = {finding.key: finding for finding in every}
        return sorted(smallest.values(), key=lambda each: (each.known, each.standard, each.key))

    @property
    def not_run(self) -> int:
        return len(self.untested)

    @property
    def untested_by_group(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for check in self.untested:
            group, _, name = check.removesuffix("]").partition("[")
            groups.setdefault(group, []).append(name)
        return groups

    @property
    def unexpected_passes(self) -> list[str]:
        return [result.name for result in self.results if result.unexpected_pass]

    @property
    def ran_nothing(self) -> bool:
        return ran_nothing(self.results)

    @property
    def passed(self) -> bool:
        new = any(not finding.known for finding in self.findings)
        return not (new or self.unexpected_passes or self.ran_nothing or self.ended_badly)

    @cached_property
    def cell_findings(self) -> dict[tuple[str, str], Finding]:
        """A cell shows what its own check found, or what another shrank to its op alone."""
        checked = {(result.op, result.element): result for result in self.results if result.op}
        cells = {(x.subjects[0], x.element): x for x in self.findings if len(x.subjects) == 1}
        by_key = {finding.key: finding for finding in self.findings}
        cells |= {
            at: by_key[each.findings[-1].key] for at, each in checked.items() if each.findings
        }
        return {at: finding for at, finding in cells.items() if at in checked}

    @cached_property
    def matrix(self) -> dict[str, dict[str, Outcome]]:
        """The outcome of each op on each element type that was checked."""
        rows: dict[str, dict[str, Outcome]] = {}
        for result in self.results:
            if result.op:
                finding = self.cell_findings.get((result.op, result.element))
                outcome = worst([result.outcome, finding.outcome]) if finding else result.outcome
                rows.setdefault(result.op, {})[result.element] = outcome
        return dict(sorted(rows.items()))

    @property
    def elements(self) -> list[str]:
        return [name for name in ELEMENT_TYPES if any(name in row for row in self.matrix.values())]

    @property
    def counts(self) -> dict[str, dict[str, int]]:
        """For each group of checks, how many had each outcome."""
        seen = Counter((result.group, result.outcome) for result in self.results)
        groups = dict.fromkeys(result.group for result in self.results)
        return {group: {str(each): seen[group, each] for each in Outcome} for group in groups}

    @property
    def deviations(self) -> list[str]:
        lines = []
        for each in self.description["deviations"]:
            amount = f" of {each['ulps']:g} ULP" if each["kind"] == "accuracy" else ""
            ops, elements = (", ".join(each[key] or ["all"]) for key in ("ops", "elements"))
            reason = f": {each['reason']}" if each["reason"] else ""
            lines.append(f"{each['kind']}{amount} (ops: {ops}; types: {elements}){reason}")
        if names := self.description.get("shared_scales"):
            lines.append(f"one scale is shared across each quantized {', '.join(names)}")
        if rule := self.description.get("rescale"):
            bits = rule["multiplier_bits"]
            lines.append(f"rescale rounds as {rule['rounding']!r}, with multipliers of {bits} bits")
        return lines

    @property
    def verdict(self) -> str:
        if self.passed:
            return "PASSED"
        new = sum(not each.known for each in self.findings)
        causes = {
            f"{new} new finding(s)": new,
            f"{len(self.unexpected_passes)} unexpected pass(es)": self.unexpected_passes,
            "the backend ran nothing itself": self.ran_nothing and not self.findings,
        }
        stated = [cause for cause, applies in causes.items() if applies]
        return f"FAILED: {', '.join(stated or ['the run did not end cleanly'])}"

    @property
    def extent(self) -> str:
        cases = sum(result.cases for result in self.results)
        left = f"; {self.not_run:,} more checks did not fit the time limit" if self.not_run else ""
        rules = ", the spec only" if self.settings.spec_only else ""
        rules += ", through bundles" if self.settings.bundle else ""
        return (
            f"profile {self.settings.profile_name}, seed {self.settings.seed}{rules}: "
            f"{len(self.results):,} checks, {cases:,} cases, {self.seconds:.0f} s{left}"
        )

    def to_json(self) -> Json:
        checks = [
            result.to_json() | {"findings": [finding.key for finding in result.findings]}
            for result in self.results
        ]
        return {
            "version": REPORT_VERSION,
            "passed": self.passed,
            "backend": self.description,
            "profile": self.settings.profile_name,
            "seed": self.settings.seed,
            "spec_only": self.settings.spec_only,
            "bundle": self.settings.bundle,
            "seconds": round(self.seconds, 1),
            "not_run": self.not_run,
            "untested": self.untested,
            "notes": self.notes,
            "counts": self.counts,
            "matrix": self.matrix,
            "findings": [{"key": each.key, **attrs.asdict(each)} for each in self.findings],
            "unexpected_passes": self.unexpected_passes,
            "checks": checks,
        }
