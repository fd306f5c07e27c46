"""The `.xlapy` file: a model's signature, buckets and compiled specialisations."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, Self, cast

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
from xlapy.ir import Array, TensorType, Type, ops
from xlapy.passes.rows import NotProvenError
from xlapy.runtime.arguments import InputError
from xlapy.runtime.buckets import Buckets, Dimension
from xlapy.runtime.open_sizes import common_rows, has_open_rows, prove_batchable

SUFFIX = ".xlapy"
#: A server may split a request of more rows than any saved shape has. This is its default limit.
_MANY_ROWS = 10_000
_NO_VERDICT = "its file was saved before xlapy proved rows independent: compile it again"
#: The input types, and then the position and bytes of each input that decides a shape.
Key = tuple[object, ...]


def specialization_key(types: tuple[Type, ...], values: Mapping[int, Array]) -> Key:
    return (types, *[(index, values[index].tobytes()) for index in sorted(values)])


def refuse_shape(
    subject: str, types: Iterable[Type], keys: Iterable[Key], buckets: Buckets | None
) -> NoReturn:
    ready = buckets or "; ".join(dict.fromkeys(str(key[0]) for key in keys)) or "nothing"
    given = ", ".join(map(str, types)) or "these inputs"
    raise InputError(f"{subject} would need a compile for {given}. It is compiled for: {ready}")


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
        parts = model.name, model.signature, buckets, programs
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
        self, types: tuple[Type, ...], key: Key, target: Target, settings: Settings
    ) -> CompiledProgram:
        if (saved := self.file.programs.get(key)) is None:
            refuse_shape(str(self.path), types, self.file.programs, self.buckets)
        for op in (node.op for node in saved.plan.walk()):
            if isinstance(op, ops.CustomCall) and op.target not in settings.custom_calls:
                raise XlapyError(f"{self.path} needs custom_calls={{{op.target!r}: ...}}")
        other = saved.fallback
        if other and saved.needs_fallback and not settings.fallback:
            raise XlapyError(f"part of it runs on {other.spec!r}, but fallback is off")
        fallback = Target.of(settings.fallback_backend(other.spec)) if other else None
        with _reading(self.path):
            return saved.loaded(target, fallback, str(self.path))
