"""The programs of a bundle whose sizes vary: those that a `.xlapy` file would hold, uncompiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate

import numpy.typing as npt
from attrs import define, evolve

from xlapy.backend import AotProgram
from xlapy.compiler.donation import aliases_of, pair_types
from xlapy.compiler.program import CompiledProgram
from xlapy.compiler.report import Report
from xlapy.compiler.settings import Settings
from xlapy.compiler.stages import Stages
from xlapy.compiler.target import Target
from xlapy.errors import XlapyError
from xlapy.importers.model import Model
from xlapy.importers.trace import Request
from xlapy.ir import Array, Builder, Function, TensorType, Type, ops
from xlapy.passes import eliminate_dead_code, leaf_types
from xlapy.passes.padding.extents import Extents
from xlapy.runtime.buckets import Buckets
from xlapy.runtime.programs import Programs
from xlapy.runtime.recipe import Recipe
from xlapy.runtime.shipping import Shipment


@define
class Draft:
    """A program as far as its plan."""

    stages: Stages
    extents: Extents

    @property
    def output_types(self) -> tuple[Type, ...]:
        types = self.stages.graph.result_types
        return types[: len(types) - len(self.extents.measures)]


@define
class _DraftRecipe(Recipe):
    draft: Draft | None = None

    def program(self, *, use_cache: bool = True) -> CompiledProgram:
        """It has no code, since choosing the programs takes only what each one serves."""
        stages, extents = self.stages()
        if extents and extents.places:
            self._refuse_new_fallback(stages)
        graph, report = stages.graph, Report(self.target.name, specialized=self.reasons)
        _ = stages.plan  # Raises for an op that the backend lacks.
        self.draft = Draft(stages, extents or Extents(types=graph.parameter_types))
        types, producer = (graph.parameter_types, graph.result_types), self.target.producer
        return CompiledProgram(*types, graph, frozenset(), report, producer, None, extents=extents)


class _Drafts(Programs):
    def recipe(self, request: Request) -> Recipe:
        usual = super().recipe(request)
        return _DraftRecipe(usual.model, usual.target, usual.settings, request, usual.choose_limits)


def draft_programs(
    model: Model,
    target: Target,
    settings: Settings,
    buckets: Buckets,
    static_values: Mapping[int, npt.ArrayLike] | None,
) -> list[Draft]:
    """Enough to serve every size up to the capacities, the smallest first."""
    new_programs = partial(_Drafts, target=target, settings=settings, buckets=buckets.sizes)
    programs = new_programs(model)
    Shipment(model, programs, buckets, new_programs).prepare_buckets(static_values)
    recipes = (each.recipe for each in programs.held())
    drafts = [x.draft for x in recipes if isinstance(x, _DraftRecipe) and x.draft]
    return sorted(drafts, key=lambda each: each.extents.volume)


def as_aot_programs(
    drafts: Sequence[Draft], donate: Mapping[int, int | None]
) -> tuple[list[AotProgram], dict[int, int]]:
    """With tuples flattened and no static input; and the input that each output continues."""
    values = {at: value for each in drafts for at, value in each.extents.values.items()}
    largest, kept = drafts[-1], [x for x in range(len(drafts[0].extents.types)) if x not in values]
    pairs = {kept.index(x): y for x, y in _with_appends(drafts, donate).items() if x in kept}
    # State that grows has other capacities as an input than as an output.
    types = [largest.extents.types[at] for at in kept]
    for source, target in pairs.items():
        if target is not None and all(_may_continue(x, kept[source], target) for x in drafts):
            types[source] = largest.output_types[target]
    states = aliases_of(pair_types(types, largest.output_types, pairs))
    return [_flattened(each, values, states) for each in drafts], states


def _with_appends(
    drafts: Sequence[Draft], donate: Mapping[int, int | None]
) -> dict[int, int | None]:
    """An input that an output only adds to is state, whether or not it is donated."""
    pairs = dict(donate)
    for each in reversed(drafts):
        for source, target in each.extents.appends.items():
            if pairs.get(source) is None and target not in pairs.values():
                pairs[source] = target
    return pairs


def _may_continue(draft: Draft, source: int, target: int) -> bool:
    return _are_alike(draft.extents.types[source], draft.output_types[target])


def _are_alike(given: Type, made: Type) -> bool:
    if isinstance(given, TensorType) and isinstance(made, TensorType):
        return (given.element, given.rank) == (made.element, made.rank)
    return given == made


def _first_leaves(types: Sequence[Type]) -> list[int]:
    return [0, *accumulate(len(leaf_types([each])) for each in types)]


def _flattened(draft: Draft, values: Mapping[int, Array], states: Mapping[int, int]) -> AotProgram:
    extents, function = draft.extents, draft.stages.lowered
    if values:
        starts = _first_leaves(extents.types)
        function = _with_constants(function, {starts[at]: x for at, x in values.items()})
    kept = {at: each for at, each in enumerate(extents.types) if at not in values}
    inputs = dict(zip(kept, _first_leaves(list(kept.values()))))
    outputs = _first_leaves(draft.output_types)
    extents = evolve(
        extents,
        types=leaf_types(kept.values()),
        values={},
        places={(inputs[at], axis): x for (at, axis), x in extents.places.items()},
        shapes={outputs[at]: shape for at, shape in extents.shapes.items()},
        appends={inputs[at]: outputs[target] for at, target in extents.appends.items()},
    )
    aliases = {}
    for target, source in states.items():
        given, made = extents.types[source], function.result_types[target]
        if not _are_alike(given, made):
            problem = f"input {source} is {given} where output {target} is {made}"
            raise XlapyError(f"cannot donate one to the other: {problem}")
        # A program that checks its sizes may have to give way to another, on the same inputs.
        if given == made and (extents.appends.get(source) == target or not extents.checked):
            aliases[target] = source
    return AotProgram(function, aliases=aliases, hidden=draft.stages.hidden, extents=extents)


def _with_constants(function: Function, values: Mapping[int, Array]) -> Function:
    build, arguments = Builder(function.name), []
    for at, each in enumerate(function.parameters):
        label = each.op.label if isinstance(each.op, ops.Placeholder) else ""
        is_given = at in values
        arguments.append(
            build.constant(values[at]) if is_given else build.parameter(each.any_type, label)
        )
    return eliminate_dead_code(build.finish(*build.inline(function, *arguments)))
