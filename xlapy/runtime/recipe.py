"""From a model and the inputs of one call to a program that serves it, and others like it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from attrs import define, evolve

from xlapy.compiler.cache import compile_through_cache
from xlapy.compiler.program import CompiledProgram
from xlapy.compiler.settings import Settings
from xlapy.compiler.stages import Stages
from xlapy.compiler.target import Target
from xlapy.errors import UnsupportedError, XlapyError
from xlapy.garbage import collecting_less
from xlapy.importers.model import Model
from xlapy.importers.trace import Request, Trace
from xlapy.ir import Node
from xlapy.passes.hidden import is_for_checks
from xlapy.passes.padding.driver import pad_to_capacities
from xlapy.passes.padding.extents import Extents


class MasksDeclinedError(UnsupportedError):
    """The backend runs the model but not its masks, and so is better off with exact shapes."""


@define
class Recipe:
    """Enough to make a program again, without its graph."""

    model: Model
    target: Target
    settings: Settings
    request: Request
    choose_limits: Callable[[Trace], Mapping[int, int]]
    #: The capacity of each symbol, once that is chosen.
    limits: Mapping[int, int] | None = None
    #: Why it serves fewer inputs than it was asked to.
    reasons: tuple[str, ...] = ()
    #: What a guess at a size from data led to. The program then only measures those sizes.
    error: XlapyError | None = None

    def stages(self) -> tuple[Stages, Extents | None]:
        trace, settings = self.model.trace(self.request), self.settings
        graph, extents, self.error = trace.module.main, None, trace.error
        if trace.places or trace.symbols.from_data:
            self.limits = self.choose_limits(trace) if self.limits is None else self.limits
            graph, extents = pad_to_capacities(
                graph,
                trace.symbols,
                trace.places,
                self.limits,
                is_live=self.target.compiler.live_extents,
                measures_all=bool(trace.error),
            )
            donate = {} if trace.error else settings.donate
            settings = evolve(settings, donate={**donate, **extents.appends})
            if (
                trace.symbols.pinned.keys() >= set(trace.places.values())
                and not trace.symbols.from_data
            ):
                extents = None
        if trace.compiled_in:
            extents = evolve(extents or Extents(types=self.request.types), values=trace.compiled_in)
        self.reasons = tuple(dict.fromkeys((*self.reasons, *self._reasons(trace))))
        return Stages(graph, self.target, settings), extents

    def _reasons(self, trace: Trace) -> list[str]:
        atoms, describe = trace.symbols.atoms, self.model.signature.describe_input
        pinned = trace.symbols.pinned.items()
        return [
            *[f"{place or 'the model'} needs {atoms[x].name} as a number" for x, place in pinned],
            *[f"the value of {describe(index)} decides a shape" for index in trace.compiled_in],
        ]

    @collecting_less()
    def program(self, *, use_cache: bool = True) -> CompiledProgram:
        stages, extents = self.stages()
        if extents and extents.places:
            self._refuse_new_fallback(stages)
        program = compile_through_cache(stages) if use_cache else stages.program
        if not extents and not self.reasons:
            return program
        inputs = tuple(map(str, extents.types)) if extents else program.report.inputs
        report = evolve(program.report, inputs=inputs, specialized=self.reasons)
        is_live = self.target.compiler.live_extents
        return evolve(program, extents=extents, is_live=is_live, report=report)

    def exact(self, reason: str) -> Recipe:
        request = evolve(self.request, open_axes=frozenset())
        return evolve(self, request=request, limits=None, reasons=(reason,))

    def without_room(self, reason: str) -> Recipe:
        """Exact, and each size from data has its own value for a capacity."""

        def limits(trace: Trace) -> dict[int, int]:
            return {x: abs(trace.symbols.atoms[x].example) for x in self.choose_limits(trace)}

        return evolve(self.exact(reason), choose_limits=limits)

    def _refuse_new_fallback(self, stages: Stages) -> None:
        declined = [] if self.target.compiler.live_extents else _declined(stages)
        if declined and len(declined) > len(exact := _declined(self.exact("").stages()[0])):
            known = {type(node.op) for node in exact}
            node = next((each for each in declined if type(each.op) not in known), declined[0])
            raise MasksDeclinedError(f"{self.target.name} declines {node}, which padding needs")


def _declined(stages: Stages) -> list[Node]:
    return [x for x in stages.target.declined_nodes(stages.lowered) if not is_for_checks(x)]
