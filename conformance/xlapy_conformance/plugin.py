"""The pytest plugin. Without `--xlapy-backend` it adds its options and does nothing else.

It imports nothing of xlapy, NumPy or Hypothesis until then. PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from xlapy_conformance.case import Case

_RUN = "xlapy-conformance-run"
# Each becomes --xlapy-NAME, and fills the field of `Settings` that `dest` names.
_OPTIONS: dict[str, dict[str, Any]] = {
    "backend": {"metavar": "SPEC", "help": "add the conformance kit's checks of this backend"},
    "profile": {"dest": "profile_name", "help": "quick (the default), full or soak"},
    "seed": {"type": int, "help": "the seed of every generated case (default 0)"},
    "op": {"dest": "ops", "action": "append", "help": "check only this op"},
    "dtype": {"dest": "elements", "action": "append", "help": "check only this element type"},
    "only": {"dest": "groups", "action": "append", "help": "run only this group of checks"},
    "spec-only": {"action": "store_true", "help": "leave out XLA's conventions"},
    "bundle": {"action": "store_true", "help": "run each case as a bundle, from C"},
    "bundle-threads": {"type": int, "help": "compile each bundle for a pool of so many threads"},
    "timeout": {"type": float, "help": "seconds after which a case has hung (default 60)"},
    "time-limit": {"type": float, "help": "run a seeded sample for this many seconds"},
    "budget": {"type": float, "help": "seconds for the whole run, shrinking included"},
    "pack": {"help": "put many cases in each program: auto (the default), yes or no"},
    "compile-timeout": {"type": float, "help": "seconds for compiling one pack (default 600)"},
    "lease": {"type": Path, "help": "the file whose lock guards a shared board"},
    "out": {"type": Path, "help": "the folder for reproducers (default xlapy-findings)"},
    "corpus": {"type": Path, "help": "also run StableHLO's test vectors in this folder"},
    "replay": {"type": Path, "action": "append", "help": "run only this reproducer"},
    "known-failures": {"type": Path, "help": "the file of expected failures"},
    "update-known-failures": {"action": "store_true", "help": "write this run's findings to it"},
    "json": {"type": Path, "help": "write the report as JSON"},
    "html": {"type": Path, "help": "write the report as one web page"},
}


def _field(option: str) -> str:
    return str(_OPTIONS[option].get("dest", option.replace("-", "_")))


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("xlapy", "xlapy conformance kit")
    for name, details in _OPTIONS.items():
        shown = {} if details.get("action") == "store_true" else {"metavar": name.upper()}
        group.addoption(f"--xlapy-{name}", **shown | details | {"dest": f"xlapy_{_field(name)}"})


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("xlapy_backend") is None or config.getoption("help"):
        return
    cache = os.environ.get("XLAPY_CACHE", "")
    os.environ["XLAPY_CACHE"] = "off"  # A cached program says nothing about the compiler.
    from xlapy.errors import XlapyError
    from xlapy_conformance.session import ConformanceRun
    from xlapy_conformance.settings import Settings

    given = {_field(name): config.getoption(f"xlapy_{_field(name)}") for name in _OPTIONS}
    given = {name: tuple(x) if isinstance(x, list) else x for name, x in given.items()}
    given["cache"] = cache
    try:
        settings = Settings(**{name: value for name, value in given.items() if value is not None})
        config.pluginmanager.register(ConformanceRun(config, settings), _RUN)
    except XlapyError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.fixture
def xlapy_check(request: pytest.FixtureRequest) -> Callable[[Case], None]:
    """Runs a `Case` of your own as the kit runs its cases: isolated, judged, and shrunk."""
    run = request.config.pluginmanager.get_plugin(_RUN)
    if run is None:
        pytest.skip("give --xlapy-backend to run this")
    return lambda case: run.check_own_case(request.node, case)
