"""The `.xlapy` file: a model's signature, buckets and compiled specialisations."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, cast

import numpy as np
from attrs import evolve, field, frozen

from xlapy.archive import container
from xlapy.archive.encoding import Encoder
from xlapy.backend import ArchiveError, Backend, get_backend
from xlapy.compiler.program import PROGRAM_CLASSES, CompiledProgram
from xlapy.compiler.settings import Settings
from xlapy.compiler.target import Target
from xlapy.errors import UnsupportedError, XlapyError
from xlapy.files import write_atomically
from xlapy.importers.model import Input, Model, Signature
from xlapy.importers.trace import Place
from xlapy.ir import TensorType, Type, formulas, ops
from xlapy.passes.padding.extents import Extents
from xlapy.runtime.arguments import InputError
from xlapy.runtime.batchable import Verdict
from xlapy.runtime.buckets import FROM_DATA, Buckets, Dimension, pad_by_promise
from xlapy.runtime.capacities import axes_of
from xlapy.runtime.graph_file import GRAPH_SUFFIX, GraphFile, GraphVariant
from xlapy.runtime.stored_extents import check_extents, check_program

SUFFIX = ".xlapy"
_NO_VERDICT = "its file was saved before xlapy proved rows independent: compile it again"
#: The input types, and then whatever tells apart the programs that have the same.
Key = tuple[object, ...]


def refuse_shape(
    subject: str, signature: Signature, types: Sequence[Type], programs: Sequence[CompiledProgram]
) -> NoReturn:
    given = ", ".join(map(str, types)) or "these inputs"
    problem = f"{subject} would need a compile for {given}"
    capacities = list(map(_capacities, programs))
    for place, size in axes_of(types):
        if size > (largest := max((each.get(place, 0) for each in capacities), default=size)):
            name = signature.name_of(place)
            problem += f": {name} is {size}, and its largest capacity is {largest}"
            break
    else:
        found = (_disagreement(signature, types, x.extents) for x in programs if x.extents)
        if sizes := next(filter(None, found), ""):
            problem += f": the sizes disagree: {sizes}"
    compiled = (each.extents.types if each.extents else each.parameter_types for each in programs)
    ready = "; ".join(dict.fromkeys(map(str, compiled))) or "nothing"
    causes = dict.fromkeys(cause for each in programs for cause in each.report.specialized)
    raise InputError("\n  ".join([f"{problem}. It is compiled for: {ready}", *causes]))


def _disagreement(signature: Signature, types: Sequence[Type], extents: Extents) -> str:
    """The sizes in a relation that a program needs, if these types break one."""
    given, first = dict(axes_of(types)), dict[int, Place]()

    def spell(places: Sequence[Place]) -> str:
        *others, last = (
            f"{signature.name_of(x)} of {signature.describe_input(x[0])} is {given[x]}"
            for x in places
        )
        return f"{', '.join(others)}, but {last}"

    if not given.keys() >= extents.places.keys():
        return ""
    for place, symbol in extents.places.items():
        if given[first.setdefault(symbol, place)] != given[place]:
            return spell([first[symbol], place])
    sizes = {symbol: given[place] for symbol, place in first.items()}
    extents.admits(sizes)
    sources = {symbol: {place} for symbol, place in first.items()}

    def places_of(formula: formulas.Formula) -> set[Place]:
        return {place for atom in formulas.atoms_of(formula) for place in sources.get(atom, ())}

    for number, (_, left, right) in extents.steps:
        sources[number] = places_of(left + right)
    for formula, relation in extents.guards:
        is_settled = sizes.keys() >= set(formulas.atoms_of(formula))
        is_broken = relation == "==" and is_settled and formulas.evaluate(formula, sizes)
        if is_broken and len(places := sorted(places_of(formula))) > 1:
            return spell(places)
    return ""


def explain_outgrown(error: XlapyError, program: CompiledProgram) -> XlapyError:
    """For a size from data that no program serves, and for which none may be compiled."""
    name = next(reversed(getattr(error, "measured", {})), None)
    if not (name and program.extents):
        return error
    size, limit = error.measured[name], _limit(program.extents, program.extents.measures[name])  # type: ignore[attr-defined]
    if size <= limit:
        return error
    advice = f"compile the model with a bucket of more for {FROM_DATA!r}"
    return InputError(f"{name} is {size}, and its capacity is {limit}: {advice}")


def _limit(extents: Extents, symbol: int) -> float:
    rests = (formulas.add(x, formulas.atom(symbol)) for x, y in extents.guards if y == ">=")
    return min((x for x in map(formulas.as_number, rests) if x is not None), default=math.inf)


def _capacities(program: CompiledProgram) -> dict[tuple[int, int], int]:
    """An input that is appended to has more room than a call may fill."""
    extents = program.extents or Extents(types=program.parameter_types)
    sizes = dict(axes_of(extents.types))
    for place, symbol in extents.places.items():
        sizes[place] = int(min(sizes[place], _limit(extents, symbol)))
    return sizes


@frozen(eq=False)
class ModelFile:
    name: str
    signature: Signature
    buckets: Buckets | None
    programs: Mapping[Key, CompiledProgram]
    #: Rows are proven independent in requests of up to this many. If it is 0, the next says why.
    batchable_rows: int = field(default=0, kw_only=True)
    why_not_batchable: str = field(default=_NO_VERDICT, kw_only=True)

    #: If not, its programs have exact shapes, and `buckets` pads a call by the user's promise.
    has_masks: bool = field(default=False, kw_only=True)
    #: With masks, a request may share a batch only if one of these says so.
    verdicts: tuple[Verdict, ...] = field(default=(), kw_only=True)
    #: By the position of a verdict, the model that takes a length for each row.
    ragged: Mapping[int, ModelFile] = field(factory=dict, kw_only=True)

    def write(self, path: str | os.PathLike[str]) -> None:
        tree = (encoder := Encoder()).encode(self._serialized())
        write_atomically(path, container.pieces(tree, encoder.blobs))

    def _serialized(self) -> ModelFile:
        programs = {key: each.serialized() for key, each in self.programs.items()}
        ragged = {at: each._serialized() for at, each in self.ragged.items()}
        return evolve(self, programs=programs, ragged=ragged)


def _with_extents(file: ModelFile, key: Key, program: CompiledProgram) -> CompiledProgram:
    """A file with no masks was padded by the user's promise, and still is."""
    if file.has_masks:
        return program
    if values := cast("Sequence[tuple[int, bytes]]", key[1:]):
        types = cast("tuple[TensorType, ...]", program.parameter_types)
        arrays = {index: np.frombuffer(data, types[index].dtype) for index, data in values}
        program = evolve(program, extents=Extents(types=types, values=arrays))
    buckets = file.buckets or Buckets((), {})
    return pad_by_promise(program, list(filter(buckets.can_pad, buckets.dimensions)))


def _checked(file: ModelFile) -> ModelFile:
    try:
        programs = {key: _with_extents(file, key, each) for key, each in file.programs.items()}
        for program in programs.values():
            check_program(program, len(file.signature.inputs))
        for verdict in file.verdicts:
            check_extents(verdict.extents, len(file.signature.inputs))
        ragged = {at: _checked(each) for at, each in file.ragged.items()}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ArchiveError(f"its record of sizes is damaged: {error}") from None
    return evolve(file, programs=programs, ragged=ragged)


_CLASSES = (
    *(ModelFile, GraphFile, GraphVariant, Signature, Input, Buckets, Dimension, Verdict),
    *PROGRAM_CLASSES,
)


def is_model_file(path: Path) -> bool:
    try:
        if path.is_file():
            with path.open("rb") as file:
                return (
                    path.suffix.lower() in (SUFFIX, GRAPH_SUFFIX)
                    or file.read(len(container.MAGIC)) == container.MAGIC
                )
    except OSError:
        pass
    return False


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ArchiveError as error:
        raise ArchiveError(f"cannot use {path}: {error}") from error.__cause__
    except OSError as error:
        raise XlapyError(f"cannot read {path}: {error.strerror or error}") from error


@frozen(eq=False, slots=False)
class Precompiled(Model):
    """A model that has code for some shapes, and no graph."""

    path: Path
    file: ModelFile = field(repr=False)

    @classmethod
    def read(cls, path: Path) -> Model:
        """A graph file has the same container, and gives a plain `Model`."""
        with _reading(path), path.open("rb") as stream:
            file = container.read(stream, _CLASSES)
            if isinstance(file, GraphFile):
                return file.as_model(path)
            if not isinstance(file, ModelFile) or not file.programs:
                raise ArchiveError("it holds no model")
            file = _checked(file)

        def refuse(*_: object) -> NoReturn:
            raise UnsupportedError(f"{path} holds compiled code and no graph: use its source model")

        return cls(file.name, file.signature, refuse, path, file)

    @property
    def buckets(self) -> Buckets | None:
        return self.file.buckets

    @property
    def backend(self) -> Backend:
        """The one that it was compiled for."""
        spec = next(iter(self.file.programs.values())).producer.spec
        try:
            return get_backend(spec)
        except XlapyError as error:
            raise ArchiveError(f"cannot use {self.path}: it needs {spec!r}: {error}") from None

    def check(self, target: Target) -> None:
        with _reading(self.path):
            for producer in {each.producer for each in self.file.programs.values()}:
                producer.check(target)

    def restore(
        self, saved: CompiledProgram, target: Target, settings: Settings
    ) -> CompiledProgram:
        for op in (node.op for node in saved.plan.walk()):
            if isinstance(op, ops.CustomCall) and op.target not in settings.custom_calls:
                raise XlapyError(f"{self.path} needs custom_calls={{{op.target!r}: ...}}")
        other = saved.fallback
        if other and saved.needs_fallback and not settings.fallback:
            raise XlapyError(f"part of it runs on {other.spec!r}, but fallback is off")
        fallback = Target.of(settings.fallback_backend(other.spec)) if other else None
        with _reading(self.path):
            return saved.loaded(target, fallback, str(self.path))
