"""Functions from choices to whole cases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from xlapy.ir import BOOL, F32, F64, I8, I32, I64, U8, U32, ElementType, Value
from xlapy_conformance.case import Case
from xlapy_conformance.strategies import (
    algebra,
    attention,
    composition,
    elementwise,
    folds,
    movement,
    packed,
    quantized,
)
from xlapy_conformance.strategies.choices import Choices
from xlapy_conformance.strategies.composition import ProgramDraft
from xlapy_conformance.strategies.draft import Binding, Draft, Extent, Recipe, Style
from xlapy_conformance.strategies.idioms import Formula
from xlapy_conformance.strategies.networks import MODELS
from xlapy_conformance.strategies.patterns import Pattern
from xlapy_conformance.strategies.values import Fill

Generator: TypeAlias = Callable[[Choices], Case]

#: Every op that the kit can generate, by its name in StableHLO text.
RECIPES: dict[str, Recipe] = {
    recipe.name: recipe
    for family in (elementwise, movement, folds, algebra, attention, quantized, packed, composition)
    for recipe in family.RECIPES
}
#: The element types of generated programs, unless others are asked for.
USUAL_ELEMENTS = (F32, F32, F32, I32, I32, BOOL, I8, U8, U32, I64, F64)


def op_case(
    recipe: Recipe,
    element: ElementType,
    others: Sequence[ElementType],
    largest: Extent,
    choose: Choices,
) -> Case:
    draft = Draft(choose, Style.choose(choose, largest), others)
    if recipe.first:
        first = recipe.first(draft, element)
    else:
        first = draft.operand(draft.shape(recipe.ranks), element)
    return draft.finish(recipe.results(draft, first)).pruned()


def probe_case(
    probe: Callable[[Draft, ElementType], Value], element: ElementType, choose: Choices
) -> Case:
    draft = Draft(choose, Style(Extent.LONG, Fill.SMOOTH), ())
    return draft.finish([probe(draft, element)])


def program_case(
    recipes: Sequence[Recipe],
    elements: Sequence[ElementType],
    max_steps: int,
    largest: Extent,
    choose: Choices,
) -> Case:
    draft = ProgramDraft(choose, Style.choose(choose, largest), elements, recipes)
    draft.operand(draft.shape(), choose.one_of(elements))
    for _ in range(choose.integer(1, max_steps, range(max_steps // 2, max_steps + 1))):
        draft.step()
    return draft.finish(draft.chosen_results()).pruned()


def pairs_case(
    producer: Recipe,
    consumers: Sequence[Recipe],
    element: ElementType,
    others: Sequence[ElementType],
    choose: Choices,
) -> Case:
    """One op feeding each of many. The pairs share nothing, so that each is free to fuse."""
    draft, results = ProgramDraft(choose, Style(Extent.SMALL, Fill.SMOOTH), others), []
    for consumer in consumers:
        draft.pool = []
        first = draft.bind(draft.tensor((3, 4, 5), element))
        middle = choose.one_of(producer.results(draft, first))
        if draft.fits(consumer, middle):
            draft.pool = []
            results.append(choose.one_of(consumer.results(draft, middle)))
    return draft.finish(results or [middle]).pruned()


def idiom_case(formulas: Sequence[Formula], element: ElementType, choose: Choices) -> Case:
    binding = choose.one_of((Binding.ARGUMENTS, Binding.CONSTANTS))
    draft = Draft(choose, Style(Extent.LONG, Fill.EDGES, binding), ())
    size = choose.integer(1, 4099, (4099,))
    pair = [draft.tensor((size,), element) for _ in range(2)]
    results = [formula(draft.build, *map(draft.bind, pair)) for formula in formulas]
    return draft.finish(results).pruned()


def pattern_case(
    pattern: Pattern, element: ElementType, others: Sequence[ElementType], choose: Choices
) -> Case:
    draft = Draft(choose, Style(Extent.SMALL, Fill.WHOLE), others)
    return draft.finish(list(pattern(draft, element))).pruned()


def model_case(name: str, choose: Choices) -> Case:
    draft = Draft(choose, Style(Extent.SMALL, Fill.SMOOTH), ())
    return draft.finish(MODELS[name](draft))
