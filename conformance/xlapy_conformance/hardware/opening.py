"""Decides how a run reaches its backend: case by case or packed, with a lease or without."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import ExitStack

from xlapy_conformance.encoding import Json
from xlapy_conformance.hardware.board import SharedBoard, default_lease
from xlapy_conformance.hardware.cases import within_elements
from xlapy_conformance.hardware.judging import PackedJudge
from xlapy_conformance.isolation import IsolatedBackend
from xlapy_conformance.judging import Judge, describe_backend
from xlapy_conformance.settings import Settings


def open_judge(
    settings: Settings,
    deadline: float = float("inf"),
    description: Json | None = None,
    known: Collection[str] = (),
    processes: int = 1,
) -> Judge:
    """Its `settings` say which checks to run. A `description` is from a run that is not packed."""
    spec, lease = settings.backend, settings.lease
    with ExitStack() as unless_opened:
        backend = SharedBoard(spec, lease, deadline) if lease else IsolatedBackend(spec, deadline)
        unless_opened.callback(backend.close)
        limits = None
        if settings.bundle:
            backend.module = "xlapy_conformance.bundles.worker"
            backend.opening = {"threads": settings.bundle_threads}
        elif description is None and settings.pack != "no":
            limits = describe_backend(backend, settings.timeout, "limits")
        if limits and (settings.pack == "yes" or limits["wants_packing"]):
            backend.close()
            lease = lease or default_lease(limits["name"])
            board = SharedBoard(spec, lease, deadline, settings.cache)
            unless_opened.callback(board.close)
            settings = within_elements(settings, limits)
            judge: Judge = PackedJudge(settings, limits, board, known, processes)
        else:
            judge = Judge(settings, description, known, backend)
        unless_opened.pop_all()
    return judge
