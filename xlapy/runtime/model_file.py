"""The `.xlapy` file: a model's signature, buckets and compiled specialisations."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NoReturn, Self, cast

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
from xlapy.ir import TensorType, Type, formulas, ops
from xlapy.passes.padding.extents import Extents
from xlapy.passes.rows import NotProvenError
from xlapy.runtime.arguments import InputError
from xlapy.runtime.buckets import Buckets, Dimension
from xlapy.runtime.capacities import axes_of
from xlapy.runtime.open_sizes import common_rows, has_open_rows, prove_batchable

SUFFIX = ".xlapy"
#: A server may split a request of more rows than any saved shape has. This is its default limit.
_MANY_ROWS = 10_000
_NO_VERDICT = "its file was saved before xlapy proved rows independent: compile it again"
#: The input types, and then whatever tells apart the programs that have the same.
Key = tuple[object, ...]


def refuse_shape(
    subject: str, signature: Signature, types: Sequence[Type], compiled: Sequence[Sequence[Type]]
) -> NoReturn:
    """`compiled` holds the input types of each program, at their capacities."""
    given = ", ".join(map(str, types)) or "these inputs"
    problem = f"{subject} would need a compile for {given}"
    capacities = [dict(axes_of(each)) for each in compiled]
    for place, size in axes_of(types):
        if size > (largest := max((each.get(place, 0) for each in capacities), default=size)):
            name = signature.name_of(place)
            problem += f": {name} is {size}, and its largest capacity is {largest}"
            break
    ready = "; ".join(dict.fromkeys(str(tuple(each)) for each in compiled)) or "nothing"
    raise InputError(f"{problem}. It is compiled for: {ready}")


@frozen(eq=False)
class ModelFile:
    name: str
    signature: Signature
    buckets: Buckets | None
    programs: Mapping[Key, CompiledProgram]
    #: Rows are proven independent in requests of up to this many. If it is 0, the next says why.
    batchable_rows: int = field(default=0, kw_only=True)
    why_not_batchable: str = field(default=_NO_VERDICT, kw_only=True)

    @classmethod
    def of(
        cls, model: Model, buckets: Buckets | None, programs: Mapping[Key, CompiledProgram]
    ) -> Self:
        """A file has no graph, so whether it may be batched is settled now."""
        rows, problem = _batchable_rows(model, [cast("tuple[Type, ...]", x[0]) for x in programs])
        inputs = tuple(evolve(each, is_static=each.is_static) for each in model.signature.inputs)
        parts = model.name, evolve(model.signature, inputs=inputs), buckets, programs
        return cls(*parts, batchable_rows=rows, why_not_batchable=problem)

    def write(self, path: str | os.PathLike[str]) -> None:
        programs = {key: each.serialized() for key, each in self.programs.items()}
        tree = (encoder := Encoder()).encode(evolve(self, programs=programs))
        write_atomically(path, container.pieces(tree, encoder.blobs))


def _batchable_rows(model: Model, shapes: Iterable[tuple[Type, ...]]) -> tuple[int, str]:
    if not has_open_rows(model.signature):
        return 0, "its inputs and outputs do not all have an open first axis"
    # One proof serves the shapes that differ only in their rows.
    families, most = {}, 1
    for types in cast("Iterable[Sequence[TensorType]]", shapes):
        if rows := common_rows(types):
            families[tuple(each.shape[1:] for each in types)], most = types, max(most, rows)
    for rows in dict.fromkeys((max(most, _MANY_ROWS), most)):
        try:
            for types in families.values():
                prove_batchable(model, types, rows)
        except NotProvenError as error:
            problem = str(error)
        else:
            return rows, ""
    return 0, problem


def _with_extents(
    file: ModelFile, entry: tuple[Key, CompiledProgram]
) -> tuple[Key, CompiledProgram]:
    """Version 1 has no masks. Its buckets were padded by the user's promise, and still are."""
    key, program = entry
    types = cast("tuple[TensorType, ...]", program.parameter_types)
    padded = [x for x in file.buckets.dimensions if file.buckets.can_pad(x)] if file.buckets else []
    padded = [x for x in padded if types[x.inputs[0][0]].shape[x.inputs[0][1]] in x.sizes]
    if program.extents or not (padded or key[1:]):
        return entry
    shapes, guards = {}, []
    for symbol, dimension in enumerate(padded):
        size, (index, axis) = formulas.atom(symbol), dimension.inputs[0]
        guards.append((formulas.add(formulas.constant(types[index].shape[axis]), size, -1), ">="))
        for index, axis in dimension.outputs:
            whole = cast("TensorType", program.result_types[index]).shape
            shapes.setdefault(index, list(map(formulas.constant, whole)))[axis] = size
    values = cast("Iterable[tuple[int, bytes]]", key[1:])
    extents = Extents(
        types=types,
        places={place: symbol for symbol, each in enumerate(padded) for place in each.inputs},
        values={index: np.frombuffer(data, types[index].dtype) for index, data in values},
        guards=tuple(guards),
        shapes={index: tuple(shape) for index, shape in shapes.items()},
    )
    return key, evolve(program, extents=extents)


_CLASSES = (ModelFile, Signature, Input, Buckets, Dimension, *PROGRAM_CLASSES)


def is_model_file(path: Path) -> bool:
    try:
        if path.is_file():
            with path.open("rb") as file:
                return (
                    path.suffix.lower() == SUFFIX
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
    def read(cls, path: Path) -> Self:
        with _reading(path), path.open("rb") as stream:
            file = container.read(stream, _CLASSES)
            if not isinstance(file, ModelFile) or not file.programs:
                raise ArchiveError("it holds no model")

        file = evolve(file, programs=dict(map(partial(_with_extents, file), file.programs.items())))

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
