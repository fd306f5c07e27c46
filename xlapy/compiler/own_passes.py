"""Checks the names of passes that only a backend can know."""

from __future__ import annotations

from collections.abc import Sequence

from attrs import field, frozen

from xlapy.backend.partition import Partition
from xlapy.ir import Function
from xlapy.passes.options import Pass, PassOptions, unknown_pass
from xlapy.passes.order import PASS_NAMES


@frozen
class _Recorder(PassOptions):
    names: set[str] = field(factory=set)

    def run(self, name: str, change: Pass, function: Function) -> Function:
        self.names.add(name)
        return super().run(name, change, function)


def check_disabled(options: PassOptions, partitions: Sequence[Partition]) -> None:
    """A backend names its passes only by running them, so this runs them until all are seen."""
    unseen, recorder = options.disabled - PASS_NAMES.keys(), _Recorder(options.disabled)
    for partition in partitions:
        if not unseen:
            return
        try:
            partition.compiler.run_passes(partition.graph, recorder)
        except Exception:
            return  # Compiling meets the same error, and reports it or falls back.
        unseen -= recorder.names
    if unseen and partitions:
        raise unknown_pass(min(unseen), [*PASS_NAMES, *sorted(recorder.names - PASS_NAMES.keys())])
