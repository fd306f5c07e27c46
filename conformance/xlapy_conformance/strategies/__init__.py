"""Hypothesis strategies for tensors, single ops and whole programs. Every case is valid as built.

@given(programs())
def test_my_pass_keeps_values(case):
    assert_conforms(case, evaluate(my_pass(case.function), case.arguments))
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

from hypothesis import strategies as st

from xlapy.errors import XlapyError
from xlapy.ir import ELEMENT_TYPES, Array, ElementType
from xlapy_conformance.case import Case
from xlapy_conformance.oracle import assert_conforms
from xlapy_conformance.strategies.choices import HypothesisChoices
from xlapy_conformance.strategies.composition import CONTROL
from xlapy_conformance.strategies.draft import Draft, Extent, Style
from xlapy_conformance.strategies.generators import (
    RECIPES,
    USUAL_ELEMENTS,
    Generator,
    model_case,
    op_case,
    program_case,
)
from xlapy_conformance.strategies.networks import MODELS

__all__ = ["OP_NAMES", "Case", "assert_conforms", "models", "op_cases", "programs", "tensors"]

OP_NAMES = tuple(sorted(RECIPES))
_ALL_ELEMENTS = tuple(ELEMENT_TYPES.values())


@st.composite
def cases_from(draw: st.DrawFn, generator: Generator) -> Case:
    return generator(HypothesisChoices(draw))


@st.composite
def tensors(
    draw: st.DrawFn,
    element: ElementType | None = None,
    shape: Sequence[int] | None = None,
    largest: Extent = Extent.LONG,
) -> Array:
    """Arrays of ordinary and special values, of any type and shape unless one is given."""
    choose = HypothesisChoices(draw)
    draft = Draft(choose, Style.choose(choose, largest), ())
    element = element or choose.one_of(_ALL_ELEMENTS)
    return draft.tensor(draft.shape() if shape is None else shape, element)


def op_cases(
    name: str, elements: Sequence[ElementType] = _ALL_ELEMENTS, largest: Extent = Extent.LONG
) -> st.SearchStrategy[Case]:
    """Uses of the op with this StableHLO name, on those of `elements` that it takes."""
    if name not in RECIPES:
        raise XlapyError(f"no op is called {name!r}: see OP_NAMES")
    recipe = RECIPES[name]
    if not any(map(recipe.takes, elements)):
        raise XlapyError(f"{name} takes none of the element types {list(elements)}")
    return st.one_of(
        [
            cases_from(partial(op_case, recipe, element, elements, largest))
            for element in elements
            if recipe.takes(element)
        ]
    )


def programs(
    elements: Sequence[ElementType] = USUAL_ELEMENTS,
    names: Collection[str] = OP_NAMES,
    *,
    max_steps: int = 10,
    control_flow: bool = True,
    largest: Extent = Extent.TILED,
) -> st.SearchStrategy[Case]:
    """Programs of the named ops, and of the slices and broadcasts that fit them together."""
    recipes = [
        recipe
        for name, recipe in RECIPES.items()
        if name in names and (control_flow or name not in CONTROL)
    ]
    return cases_from(partial(program_case, recipes, elements, max_steps, largest))


def models() -> st.SearchStrategy[Case]:
    return st.one_of([cases_from(partial(model_case, name)) for name in MODELS])
