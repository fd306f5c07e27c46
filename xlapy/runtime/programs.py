"""The programs of one model: which of them serves a call, and what to compile if none does."""

from __future__ import annotations

import itertools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from attrs import define, evolve, field

from xlapy.compiler.program import CompiledProgram
from xlapy.compiler.settings import Settings
from xlapy.compiler.target import Target
from xlapy.errors import StoppedError, XlapyError
from xlapy.importers.model import Model
from xlapy.importers.trace import NeedsValueError, Place, Request
from xlapy.ir import Type
from xlapy.runtime.capacities import PATIENCE, Capacities, axes_of
from xlapy.runtime.device import Device
from xlapy.runtime.driver_load import DriverLoad, launches_to_load
from xlapy.runtime.model_file import Key, Precompiled, refuse_shape
from xlapy.runtime.padded_call import PaddedRunner
from xlapy.runtime.recipe import MasksDeclinedError, Recipe
from xlapy.runtime.runner import Runner
from xlapy.threads import fork_safe

#: So many compiles that could not be for capacities bring a warning.
_REPEATED_COMPILES = 3


@define
class Call:
    types: tuple[Type, ...]
    #: Each input by its position, or at least those that may decide a shape.
    inputs: Mapping[int, Any]
    #: The sizes from data that its attempts have found, and the programs that those ruled out.
    measured: dict[str, int] = field(factory=dict)
    failed: list[Specialization] = field(factory=list)
    unrolls: bool = False
    #: Why no program with room to spare will do, if that is known.
    exact_reason: str = ""


@define(eq=False)
class Specialization:
    #: From a file, its code is only bytes until it is first used.
    program: CompiledProgram
    recipe: Recipe | None = None
    runner: Runner | PaddedRunner | None = None
    last_used: int = 0
    #: The input types of its latest calls.
    calls: list[Sequence[Type]] = field(factory=list)
    #: The keys under which the model holds a shortcut to it.
    shortcuts: list[object] = field(factory=list)
    #: Set once the driver has built its code.
    driver_load: DriverLoad | None = None

    @property
    def types(self) -> tuple[Type, ...]:
        extents = self.program.extents
        return extents.types if extents else self.program.parameter_types

    def sizes_for(self, call: Call) -> dict[int, int] | None:
        """The value of each of its symbols, or None if it does not serve the call."""
        if not (extents := self.program.extents):
            return {} if self.types == call.types else None
        sizes = extents.bind(call.types, call.inputs.get)
        if sizes is None or not call.measured:
            return sizes
        known = {at: call.measured[x] for x, at in extents.measures.items() if x in call.measured}
        return sizes if extents.admits(sizes | known) else None


class Programs:
    """A call waits for another's compile only if that may serve it too."""

    def __init__(
        self,
        model: Model,
        target: Target,
        settings: Settings,
        buckets: Mapping[Place, Sequence[int]],
    ) -> None:
        self._model, self._target, self._settings = model, target, settings
        self._capacities = Capacities(buckets, is_live=target.compiler.live_extents)
        self._lock = fork_safe(threading.Lock())
        self._turns: WeakValueDictionary[object, threading.RLock] = WeakValueDictionary()
        saved = model.file.programs if isinstance(model, Precompiled) else {}
        self._held = {key: Specialization(program) for key, program in saved.items()}
        #: What it has let go, with no code. `all` compiles these again.
        self._dropped: dict[Key, Recipe] = {}
        #: For calls with plain arrays of shapes seen before, which need no more checking.
        self.shortcuts: dict[object, tuple[Specialization, Callable[..., tuple[Any, ...]]]] = {}
        self.clock = itertools.count(1)
        self.latest: Specialization | None = None
        self.compilations = 0
        self.may_compile = settings.compile_on_call and not isinstance(model, Precompiled)
        #: The first value of each input that was compiled in, and those that have had another.
        self._first_values: dict[int, bytes] = {}
        self._varying: set[int] = set()
        self._exact_reason = ""
        self._specialized_count = 0

    def __len__(self) -> int:
        return len(self._held)

    def held(self) -> list[Specialization]:
        with self._lock:
            return list(self._held.values())

    def all(self) -> dict[Key, CompiledProgram]:
        with self._lock:
            held, dropped = dict(self._held), dict(self._dropped)
        again = {key: recipe.program() for key, recipe in dropped.items() if key not in held}
        return again | {key: each.program for key, each in held.items()}

    def find(self, call: Call) -> tuple[Specialization, dict[int, int]] | None:
        """Of those that serve it, the one with the least padding, and then the latest used."""
        if (exact := self._held.get((call.types,))) and not exact.program.extents:
            return exact, {}
        with self._lock:
            padded = [(x.program.extents, x) for x in self._held.values() if x.program.extents]
        for _, each in sorted(padded, key=lambda pair: (pair[0].volume, -pair[1].last_used)):
            if each not in call.failed and (sizes := each.sizes_for(call)) is not None:
                return each, sizes
        return None

    def serving(self, call: Call) -> tuple[Specialization, dict[int, int]]:
        """`find`, but it compiles if it must and may."""
        if not (found := self.find(call)):
            if not self.may_compile:
                self._refuse(call)
            request = self._request(call)
            with self._turn(request):
                if not (found := self.find(call)):
                    recipe = self.recipe(request)
                    if call.exact_reason:
                        recipe = recipe.without_room(call.exact_reason)
                    made = self._compile(recipe)
                    found = made, made.sizes_for(call) or {}
        specialization = self._use(found[0])
        if self.may_compile and (extents := specialization.program.extents) and extents.places:
            specialization.calls.append(call.types)
            if len(specialization.calls) >= PATIENCE:
                self._compile_closer(specialization, call)
        return found

    def prepare(self, call: Call, *, is_exact: bool) -> Specialization:
        """Compile now, unless a program has just these types."""
        if isinstance(self._model, Precompiled):
            return self._use((self.find(call) or self._refuse(call))[0])
        request = self._request(call, is_exact=is_exact)
        with self._turn(request):
            if (found := self.find(call)) and found[0].types == call.types:
                return self._use(found[0])
            made = self._compile(self.recipe(request), is_asked_for=is_exact)
            if made.recipe and (error := made.recipe.error):
                # Only a call can tell whether the guess was at fault.
                raise NeedsValueError(f"{error}\n  that is for a guess at a size from data, which")
            return made

    def restore_all(self) -> None:
        """Make executables of the bytes in a file."""
        for each in self.held():
            self._use(each)

    def load(self, held: Specialization, open_device: Callable[[], Device]) -> None:
        """The load step, once. No device is opened for code that has none."""
        if held.driver_load or not launches_to_load(held.program):
            return
        with self._turn(Request(held.types)):
            if not held.driver_load:
                load, recipe = DriverLoad(open_device(), self._settings), held.recipe
                stages = None if recipe is None else lambda: recipe.stages()[0]
                held.program, held.driver_load = load.run(held.program, stages), load

    def add(self, recipe: Recipe) -> Specialization:
        """Compile it now, whatever else serves the same calls."""
        with self._turn(recipe.request):
            return self._compile(recipe, is_asked_for=True)

    def recipe(self, request: Request) -> Recipe:
        return Recipe(self._model, self._target, self._settings, request, self._capacities.limits)

    def add_shortcut(self, key: object, owner: Specialization, entry: Callable[..., Any]) -> None:
        with self._lock:
            if owner in self._held.values():
                self.shortcuts[key] = owner, entry
                owner.shortcuts.append(key)

    def add_probes(self, specialization: Specialization) -> None:
        """Code from the compile cache has no probes and no names for its kernels."""
        if specialization.recipe and specialization.program.report.loaded_from:
            with self._turn(specialization.recipe.request):
                fresh = specialization.recipe.program(use_cache=False)
            with self._lock:
                specialization.program, specialization.runner = fresh, None
                specialization.driver_load = None
                self._remove_shortcuts(specialization)

    def _refuse(self, call: Call) -> NoReturn:
        subject = str(self._model.path) if isinstance(self._model, Precompiled) else "the call"
        refuse_shape(subject, self._model.signature, call.types, [x.program for x in self.held()])

    def _use(self, specialization: Specialization) -> Specialization:
        if isinstance(self._model, Precompiled) and not specialization.last_used:
            with self._turn(Request(specialization.types)):
                if not specialization.last_used:
                    parts = specialization.program, self._target, self._settings
                    specialization.program = self._model.restore(*parts)
                    specialization.last_used = next(self.clock)
        self.latest, specialization.last_used = specialization, next(self.clock)
        return specialization

    def _compile_closer(self, loose: Specialization, call: Call) -> None:
        extents, recipe, calls, loose.calls = loose.program.extents, loose.recipe, loose.calls, []
        if (
            extents
            and recipe
            and calls
            and (types := self._capacities.closer_types(extents, calls))
        ):
            closer = Call(tuple(types), extents.values, dict(recipe.request.measured))
            with self._turn(request := self._request(closer)):
                if (found := self.find(closer)) and found[0] is loose:
                    # The call at hand has a program already, and must not fail for want of this.
                    with suppress(XlapyError):
                        self._compile(self.recipe(request))

    def _turn(self, request: Request) -> threading.RLock:
        """The lock of all requests that differ only in the sizes of their open axes."""
        sizes = [(x, None if x in request.open_axes else n) for x, n in axes_of(request.types)]
        with self._lock:
            return self._turns.setdefault(tuple(sizes), fork_safe(threading.RLock()))

    def _compile(self, recipe: Recipe, *, is_asked_for: bool = False) -> Specialization:
        program, reason = None, self._exact_reason
        if recipe.request.open_axes and not reason:
            try:
                program = recipe.program()
            except (NeedsValueError, StoppedError):
                raise
            except MasksDeclinedError as error:
                reason = self._exact_reason = str(error)
            except Exception as error:
                # If the fault is the call's, the exact compile names it, and with numbers.
                reason = f"it fails with its sizes open: {error}".splitlines()[0]
        if program is None:
            recipe = recipe.exact(reason) if recipe.request.open_axes else recipe
            program = recipe.program()
        made = Specialization(program, recipe, last_used=next(self.clock))
        self._keep(made, recipe)
        is_notable = bool(recipe.reasons) and not (is_asked_for or self._settings.exact_shapes)
        self._specialized_count += is_notable
        if is_notable and self._specialized_count == _REPEATED_COMPILES:
            causes = "; ".join(recipe.reasons)
            warnings.warn(
                f"{self._model.name or 'a model'} keeps compiling: {causes}", stacklevel=5
            )
        return made

    def _request(self, call: Call, *, is_exact: bool = False) -> Request:
        request = self._model.request(call.types, call.inputs)
        is_exact = is_exact or self._settings.exact_shapes
        with self._lock:
            open_axes = self._capacities.open_axes(call.types)
            for index, first in self._first_values.items():
                if index in request.values and request.values[index].tobytes() != first:
                    self._varying.add(index)
        return evolve(
            request,
            open_axes=frozenset() if is_exact else open_axes,
            varying=frozenset(() if is_exact else self._varying),
            measured=dict(call.measured),
            unrolls=call.unrolls,
        )

    def _keep(self, made: Specialization, recipe: Recipe) -> None:
        extents, settings = made.program.extents, self._settings
        with self._lock:
            self.compilations += 1
            if recipe.error:
                return
            for index, value in extents.values.items() if extents else ():
                self._first_values.setdefault(index, value.tobytes())
            self._held[(made.types, self.compilations) if extents else (made.types,)] = made
            self.latest = made
            # What may not be compiled again must not be forgotten.
            while len(self._held) > settings.cache_size and settings.compile_on_call:
                key = min(self._held, key=lambda key: self._held[key].last_used)
                self._remove_shortcuts(oldest := self._held.pop(key))
                if oldest.recipe:
                    self._dropped[key] = oldest.recipe

    def _remove_shortcuts(self, owner: Specialization) -> None:
        while owner.shortcuts:
            self.shortcuts.pop(owner.shortcuts.pop(), None)
