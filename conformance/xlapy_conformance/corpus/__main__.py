"""`python -m xlapy_conformance.corpus`: run some of the vectors without pytest."""

from __future__ import annotations

from collections import Counter

import click

from xlapy import XlapyError
from xlapy.backend import get_backend
from xlapy_conformance.corpus.cases import find_cases
from xlapy_conformance.corpus.running import Status, run_case


@click.command(epilog="Example: python -m xlapy_conformance.corpus --backend cpu 'sort_*'")
@click.argument("patterns", nargs=-1)
@click.option("--corpus", envvar="XLAPY_CORPUS", required=True, help="Folder with testdata/.")
@click.option("--backend", default="reference", show_default=True)
@click.option("--fallback", is_flag=True, help="Let declined ops run on the CPU.")
def main(patterns: tuple[str, ...], corpus: str, backend: str, fallback: bool) -> None:
    """Run the cases whose names match PATTERNS, and list those that do not pass."""
    try:
        chosen = get_backend(backend)
        cases = dict.fromkeys(case for each in patterns or "*" for case in find_cases(corpus, each))
    except XlapyError as error:
        raise click.UsageError(str(error)) from None
    if not cases:
        raise click.UsageError(f"no case matches {' '.join(patterns)}")
    counts: Counter[Status] = Counter()
    for case in cases:
        outcome = run_case(case, chosen, fallback=fallback)
        counts[outcome.status] += 1
        if outcome.status is not Status.PASSED:
            click.echo(outcome)
    click.echo(", ".join(f"{counts[status]} {status}" for status in Status))
    raise SystemExit(1 if counts[Status.FAILED] or counts[Status.UNSUPPORTED] else 0)


if __name__ == "__main__":
    main()
