"""Lists the checks of a run, and the cases that each one tries."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import hypothesis
from attrs import frozen
from hypothesis import strategies as st

from xlapy.ir import BOOL, ELEMENT_TYPES, F32, F64, I8, I32, U32, ElementType
from xlapy_conformance.bundles.properties import BUNDLE_PROPERTIES
from xlapy_conformance.case import Case
from xlapy_conformance.interface import PROPERTIES
from xlapy_conformance.interface.properties import seeded
from xlapy_conformance.settings import CORE_ELEMENTS, GROUPS, MAIN_ELEMENTS, Settings
from xlapy_conformance.strategies import generators
from xlapy_conformance.strategies.choices import HypothesisChoices, SeededChoices
from xlapy_conformance.strategies.composition import COMMON, CONTROL
from xlapy_conformance.strategies.draft import Binding, Extent, Recipe
from xlapy_conformance.strategies.generators import RECIPES, USUAL_ELEMENTS, Generator
from xlapy_conformance.strategies.idioms import idioms_for
from xlapy_conformance.strategies.networks import MODELS
from xlapy_conformance.strategies.patterns import PATTERNS, Pattern
from xlapy_conformance.strategies.values import Fill
from xlapy_conformance.strategies.variants import refilled, with_other_endings, with_other_starts

#: Makes a check's generator, given the element types that the backend can run.
GeneratorFor: TypeAlias = Callable[[Sequence[ElementType]], Generator]
Prefix: TypeAlias = tuple[int, ...]

# The styles that an op's first cases take, most telling first. Hypothesis draws the rest.
_ELEMENTWISE_PLAN = (
    (Extent.LONG, Fill.EDGES, Binding.ARGUMENTS),
    (Extent.TILED, Fill.EDGES, Binding.MIXED),
    (Extent.SMALL, Fill.EDGES, Binding.CONSTANTS),
    (Extent.SCALAR, Fill.EDGES, Binding.ARGUMENTS),
    (Extent.EMPTY, Fill.WHOLE, Binding.ARGUMENTS),
    (Extent.HUGE, Fill.SPRINKLED, Binding.ARGUMENTS),
)
_STRUCTURAL_PLAN = (
    (Extent.LONG, Fill.WHOLE, Binding.ARGUMENTS),
    (Extent.SMALL, Fill.EDGES, Binding.ARGUMENTS),
    (Extent.TILED, Fill.SMOOTH, Binding.ARGUMENTS),
    (Extent.LONG, Fill.SPRINKLED, Binding.ARGUMENTS),
    (Extent.EMPTY, Fill.WHOLE, Binding.ARGUMENTS),
    (Extent.SMALL, Fill.WHOLE, Binding.ARGUMENTS),
    (Extent.TILED, Fill.WHOLE, Binding.MIXED),
    (Extent.SMALL, Fill.SPRINKLED, Binding.MIXED),
    (Extent.HUGE, Fill.WHOLE, Binding.ARGUMENTS),
    (Extent.SCALAR, Fill.SMOOTH, Binding.ARGUMENTS),
    (Extent.SMALL, Fill.SMOOTH, Binding.CONSTANTS),
    (Extent.TILED, Fill.WHOLE, Binding.ARGUMENTS),
)
#: Ops with so many attributes, or so many code paths, that they get more cases.
_WEIGHTS = dict.fromkeys(("dot_general", "convolution", "reduce"), 3)
_WEIGHTS |= dict.fromkeys(
    ("gather", "scatter", "pad", "dynamic_slice", "reduce_window", "while", "attention"), 2
)

#: What patterns convert between: wider, narrower, unsigned and boolean.
_PATTERN_ELEMENTS = (F32, F64, I32, I8, U32, BOOL)


@frozen
class Check:
    group: str
    name: str
    generator_for: GeneratorFor | None = None
    #: The first choices of each planned case; the seed gives the others.
    plan: tuple[Prefix, ...] = ()
    #: How many more cases Hypothesis draws.
    drawn: int = 0
    op: str = ""
    element: ElementType | None = None
    #: Gives other inputs for the first case.
    variants: Callable[[Case], Iterator[Case]] | None = None
    #: Each makes one more case, whatever the profile.
    probes: tuple[Generator, ...] = ()

    @property
    def id(self) -> str:
        return f"{self.group}[{self.name}]"

    def cases(self, generator: Generator, seed: int) -> Iterator[tuple[Case, list[int]]]:
        """Each case, with the choices that make it again, if any do."""
        for number, prefix in enumerate(self.plan):
            choices = SeededChoices(f"{seed} {self.id} {number}", prefix)
            yield (case := generator(choices)), choices.made
            if self.variants and not number:
                yield from ((other, []) for other in self.variants(case))
        for number, probe in enumerate(self.probes):
            yield probe(SeededChoices(f"{seed} {self.id} probe {number}")), []
        if self.drawn:
            yield from _draw(generator, self.drawn, f"{seed} {self.id}")


def _draw(generator: Generator, count: int, seed: str) -> list[tuple[Case, list[int]]]:
    recordings = []

    @st.composite
    def recording(draw: st.DrawFn) -> tuple[Case, list[int]]:
        choices = HypothesisChoices(draw)
        return generator(choices), choices.made

    @seeded(seed, count + 1)
    @hypothesis.given(recording())
    def record(drawn: tuple[Case, list[int]]) -> None:
        recordings.append(drawn)

    record()
    return recordings[1:]  # The first is always the simplest possible.


def list_checks(settings: Settings) -> list[Check]:
    """The same list in every process, since it depends only on the settings."""
    narrowed = settings.ops or settings.elements
    groups = settings.groups or (("op", "pair") if narrowed else GROUPS)
    makers = dict(zip(GROUPS, (_interface, _ops, _idioms, _pairs, _programs, _models)))
    return [check for group, make in makers.items() if group in groups for check in make(settings)]


def _recipes(settings: Settings) -> list[Recipe]:
    return [RECIPES[name] for name in sorted(set(settings.ops or RECIPES))]


def _elements(settings: Settings, usual: Sequence[ElementType]) -> Sequence[ElementType]:
    return [ELEMENT_TYPES[name] for name in dict.fromkeys(settings.elements)] or usual


def _interface(settings: Settings) -> Iterator[Check]:
    names = BUNDLE_PROPERTIES if settings.bundle else PROPERTIES
    return (Check("interface", name) for name in names)


def _ops(settings: Settings) -> Iterator[Check]:
    profile = settings.profile
    for recipe in _recipes(settings):
        taken = [element for element in ELEMENT_TYPES.values() if recipe.takes(element)]
        usual = _with_rare(taken, settings, recipe.name)
        plan = _ELEMENTWISE_PLAN if recipe.elementwise else _STRUCTURAL_PLAN
        counts = profile.elementwise_cases if recipe.elementwise else profile.structural_cases
        takes_any_values = not recipe.first and recipe.name not in CONTROL
        weight = _WEIGHTS.get(recipe.name, 1)
        for element in filter(recipe.takes, _elements(settings, usual)):
            is_main = element in MAIN_ELEMENTS or element == usual[0] or bool(settings.elements)
            count = counts[not is_main]
            probes = recipe.probes if element == F32 else ()
            yield Check(
                "op",
                f"{recipe.name}-{_plain_name(element)}",
                partial(_op_generator, recipe, element, settings),
                plan[:count] * weight,
                max(count - len(plan), 0) * weight,
                recipe.name,
                element,
                with_other_endings if is_main and takes_any_values else None,
                tuple(partial(generators.probe_case, probe, element) for probe in probes),
            )


def _plain_name(element: ElementType) -> str:
    """Without the angle brackets, which `pytest -k` cannot take."""
    return f"c{element.bits}" if element.is_complex else element.name


def _with_rare(elements: Sequence[ElementType], settings: Settings, salt: str) -> list[ElementType]:
    """The core types among `elements`, and as many others as the profile allows."""
    rare = [element for element in elements if element not in CORE_ELEMENTS]
    random.Random(f"{settings.seed} {salt}").shuffle(rare)
    core = [element for element in CORE_ELEMENTS if element in elements]
    return core + rare[: settings.profile.rare_elements]


def _op_generator(
    recipe: Recipe, element: ElementType, settings: Settings, usable: Sequence[ElementType]
) -> Generator:
    others = _with_rare(usable, settings, f"{recipe.name} {element}") or [element]
    return partial(generators.op_case, recipe, element, others, Extent.HUGE)


def _idioms(settings: Settings) -> Iterator[Check]:
    for element in _elements(settings, CORE_ELEMENTS):
        main = element in MAIN_ELEMENTS
        for name, formulas in idioms_for(element).items():
            if main or settings.elements or settings.profile_name != "quick" or element.bits == 8:
                generator = partial(generators.idiom_case, formulas, element)
                name, plan = f"{name}-{element}", ((0,), (1,))[: 1 + main]
                yield Check("idiom", name, _regardless(generator), plan, element=element)
    yield from _patterns(settings)


def _pattern_generator(
    pattern: Pattern, element: ElementType, usable: Sequence[ElementType]
) -> Generator:
    others = [each for each in _PATTERN_ELEMENTS if each in usable]
    return partial(generators.pattern_case, pattern, element, others or _PATTERN_ELEMENTS)


def _patterns(settings: Settings) -> Iterator[Check]:
    plan = ((),) * settings.profile.pair_cases
    for element in _elements(settings, settings.profile.pair_elements):
        for name, pattern in PATTERNS.items() if element.is_float or element.is_integer else ():
            generator, name = partial(_pattern_generator, pattern, element), f"{name}-{element}"
            yield Check("idiom", name, generator, plan, element=element, variants=with_other_starts)


def _regardless(generator: Generator) -> GeneratorFor:
    return lambda usable: generator


def _usual_among(usable: Sequence[ElementType]) -> list[ElementType]:
    return [element for element in USUAL_ELEMENTS if element in usable] or list(usable or [F32])


def _pair_generator(
    producer: Recipe, element: ElementType, usable: Sequence[ElementType]
) -> Generator:
    names: tuple[str, ...] = COMMON
    if not producer.elementwise:  # Rewrites merge a movement into these, and with its own kind.
        names += ("gather", "dynamic_slice", "reduce_window", "convolution", *[producer.name] * 3)
    consumers = [RECIPES[name] for name in names]
    return partial(generators.pairs_case, producer, consumers, element, _usual_among(usable))


def _pairs(settings: Settings) -> Iterator[Check]:
    plan = ((),) * settings.profile.pair_cases
    for producer in _recipes(settings) if settings.ops else [RECIPES[name] for name in COMMON]:
        for element in _elements(settings, settings.profile.pair_elements):
            if producer.takes(element) and not producer.first:
                name = f"{producer.name}-{_plain_name(element)}"
                generator = partial(_pair_generator, producer, element)
                yield Check("pair", name, generator, plan, element=element, variants=refilled)


def _programs(settings: Settings) -> Iterator[Check]:
    def generator(usable: Sequence[ElementType]) -> Generator:
        elements = _elements(settings, _usual_among(usable))
        return partial(generators.program_case, _recipes(settings), elements, 14, Extent.LONG)

    for number in range(settings.profile.program_checks):
        yield Check("program", str(number), generator, ((),) * 3, drawn=2, variants=refilled)


def _models(settings: Settings) -> Iterator[Check]:
    for name in MODELS:
        generator = _regardless(partial(generators.model_case, name))
        yield Check("model", name, generator, ((),) * settings.profile.model_cases)
