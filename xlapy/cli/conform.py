"""`xlapy conform`"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from xlapy.codegen import usable_cores
from xlapy.errors import XlapyError
from xlapy.files import check_destinations

#: From pytest's exit status to ours. Any other is a failed check.
_STATUSES = {0: 0, 4: 2, 5: 2}
_MAX_DEFAULT_WORKERS = 8


@click.command()
@click.argument("backend")
@click.option("--profile", help="quick (the default), full or soak.")
@click.option("--seed", type=int, help="The seed of every generated case. The default is 0.")
@click.option("--op", multiple=True, help="Check only this op, such as dot_general. Repeatable.")
@click.option("--dtype", multiple=True, help="Check only this element type, such as bf16.")
@click.option(
    "--only",
    multiple=True,
    help="A group: interface, op, idiom, pair, program, model, corpus, known.",
)
@click.option("-k", "keywords", help="Run only the checks whose names match, as in pytest.")
@click.option("--spec-only", is_flag=True, help="Leave out XLA's conventions.")
@click.option("--bundle", is_flag=True, help="Run each case as a bundle, built with $CC or cc.")
@click.option("--bundle-threads", type=int, metavar="N", help="As --threads is for aot (1).")
@click.option("--time-limit", type=float, metavar="SECONDS", help="Run a seeded sample this long.")
@click.option("--timeout", type=float, metavar="SECONDS", help="When a case has hung (60).")
@click.option("--budget", type=float, metavar="SECONDS", help="End the whole run within this time.")
@click.option("--pack", metavar="auto|yes|no", help="Put many cases in each program.")
@click.option("--compile-timeout", type=float, metavar="SECONDS", help="For one pack (600).")
@click.option("--lease", metavar="FILE", help="The file whose lock guards a shared board.")
@click.option("--corpus", metavar="DIR", help="Also run StableHLO's test vectors in this folder.")
@click.option("--replay", multiple=True, metavar="FILE", help="Run only this reproducer.")
@click.option("--known-failures", metavar="FILE", help="Expect, and replay, the failures in it.")
@click.option("--update-known-failures", is_flag=True, help="Write this run's findings to it.")
@click.option("--out", metavar="DIR", help="Where reproducers go (xlapy-findings).")
@click.option("--json", metavar="FILE", help="Write the report as JSON.")
@click.option("--html", metavar="FILE", help="Write the report as one web page.")
@click.option("--junit", metavar="FILE", help="Write the report as JUnit XML.")
@click.option("-n", "--workers", type=click.IntRange(1, 256), help="The default is one per core.")
@click.option("-x", "--exit-first", is_flag=True, help="Stop at the first new finding.")
def conform(
    backend: str,
    keywords: str | None,
    junit: str | None,
    workers: int | None,
    exit_first: bool,
    **options: Any,
) -> None:
    """Check BACKEND with the conformance kit, and shrink each failure to a small file.

    \b
    Example:
      xlapy conform cpu --html report.html
      xlapy conform cpu:threads=1 --op dot_general --dtype f32 --seed 7
      xlapy conform cpu --bundle --time-limit 300
    """
    if not all(map(importlib.util.find_spec, ("pytest", "hypothesis", "xdist"))):
        raise XlapyError("the conformance kit needs an extra: pip install 'xlapy[conformance]'")
    reports = filter(None, (options["json"], options["html"], junit))
    read = filter(None, (options["known_failures"], options["lease"], *options["replay"]))
    vectors = Path(options["corpus"]).rglob("*.mlir") if options["corpus"] else ()
    check_destinations(map(Path, reports), [*map(Path, read), *vectors])
    arguments = _kit_arguments(backend=backend, **options)
    arguments += ["-k", f" {keywords}"] if keywords else []
    arguments += [f"--junitxml={junit}"] if junit else []
    arguments += ["--exitfirst"] if exit_first else []
    narrow = keywords or options["replay"] or len(options["op"]) == 1
    workers = workers or (1 if narrow else min(usable_cores(), _MAX_DEFAULT_WORKERS))
    if workers > 1:
        arguments += ["-p", "xdist.plugin", f"--numprocesses={workers}", "--dist=worksteal"]
    raise SystemExit(_STATUSES.get(_run_pytest(arguments), 1))


def _kit_arguments(**options: Any) -> list[str]:
    arguments = []
    for name, given in options.items():
        flag = f"--xlapy-{name.replace('_', '-')}"
        for value in given if isinstance(given, tuple) else (given,):
            if value is not None and value is not False:
                arguments.append(flag if value is True else f"{flag}={value}")
    return arguments


def _run_pytest(arguments: list[str]) -> int:
    """In an empty project of its own, so that the user's tests and settings play no part."""
    with tempfile.TemporaryDirectory(prefix="xlapy-conform-") as folder:
        Path(folder, "pytest.ini").touch()
        command = [
            sys.executable,
            "-P",
            "-m",
            "pytest",
            folder,
            f"--config-file={folder}/pytest.ini",
        ]
        command += ["-p", "xlapy_conformance.plugin", "-p", "no:cacheprovider", "--assert=plain"]
        command += ["--quiet", "--tb=no", "-rN", "--disable-warnings", *arguments]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        environment |= {
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "HYPOTHESIS_STORAGE_DIRECTORY": folder,
        }
        with subprocess.Popen(command, env=environment) as process:
            try:
                return process.wait()
            except KeyboardInterrupt:
                process.wait()  # It was interrupted too, and is writing its reports.
                raise
            finally:
                process.terminate()
