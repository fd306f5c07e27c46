"""The `.xgraph` file: a model's weights, and its graph with the sizes still open."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from xlapy.archive import container
from xlapy.archive.container import ArchiveError
from xlapy.archive.encoding import Decoder, Encoder
from xlapy.errors import XlapyError
from xlapy.files import write_atomically
from xlapy.importers.model import Model, Signature
from xlapy.importers.open_graphs import SIZE_OPERATIONS
from xlapy.importers.trace import Trace, current_trace
from xlapy.ir import Array, Module, TensorType, Type, formulas, ops
from xlapy.ir.formulas import OPERATIONS, RELATIONS, Formula, Guard
from xlapy.ir.ops.sizes import SizeValue, open_sizes_in
from xlapy.ir.sizes import Size, settled
from xlapy.passes.padding.extents import Extents
from xlapy.runtime.batchable import assumptions
from xlapy.runtime.stored_extents import check_extents
from xlapy.runtime.variants import Variants

GRAPH_SUFFIX = ".xgraph"
_VERSION = 1


@frozen(eq=False)
class GraphVariant:
    #: The inputs that it is right for.
    extents: Extents
    #: Each of their guards, in the model's names for its sizes.
    rules: tuple[str, ...]
    #: The encoded function, as JSON. Its nodes can be made only once the sizes are given.
    graph: bytes


@frozen(eq=False)
class GraphFile:
    version: int
    name: str
    signature: Signature
    #: The first that serves a call is used.
    variants: tuple[GraphVariant, ...]
    #: The bytes of the graphs' arrays, by their digests.
    blobs: Mapping[str, Array]

    def as_model(self, path: Path) -> Model:
        if self.version != _VERSION:
            raise ArchiveError(
                f"its graph format is version {self.version}: it needs a newer xlapy"
            )
        try:
            for each in (self.variants[0], *self.variants[1:]):
                check_extents(each.extents, len(self.signature.inputs))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ArchiveError(f"its record of sizes is damaged: {error}") from None
        return Model(self.name, self.signature, partial(self._module, path))

    def _module(self, path: Path, types: tuple[Type, ...], _: Mapping[int, Array]) -> Module:
        for variant in self.variants:
            if (sizes := _Sizes(variant, types)).broken_rule() is None:
                try:
                    main = _GraphDecoder(self.blobs, sizes).decode(json.loads(variant.graph))
                except (LookupError, TypeError, ValueError, AttributeError) as why:
                    raise ArchiveError(f"cannot use {path}: its graph is damaged ({why})") from None
                return Module(main, name=self.name, output_names=self.signature.output_names)
        # The most general variant explains best, and its sizes are the last to be compared.
        rule = _Sizes(self.variants[0], types).broken_rule()
        raise XlapyError(f"{path} has no graph for these sizes: it needs {rule}")


def write_graph_file(
    model: Model, path: str | os.PathLike[str], types: Sequence[Type] | None = None
) -> tuple[Signature, list[str]]:
    """Gives the file's signature, and a line for any sizes of the model's that it does not take."""
    variants, graphs, blobs = Variants(model, types), [], dict[str, Array]()
    for trace in variants:
        graphs.append(_stored(trace, encoder := _GraphEncoder()))
        blobs |= encoder.blobs
    signature = variants.model.signature
    inputs = tuple(evolve(each, is_static=False) for each in signature.inputs)
    file = GraphFile(_VERSION, model.name, evolve(signature, inputs=inputs), tuple(graphs), blobs)
    tree = (outer := Encoder()).encode(file)
    write_atomically(path, container.pieces(tree, outer.blobs))
    return file.signature, variants.gaps


def _stored(trace: Trace, encoder: Encoder) -> GraphVariant:
    graph = json.dumps(encoder.encode(trace.module.main), separators=(",", ":"))
    extents, spell = assumptions(trace), trace.symbols.spell
    rules = (f" {relation} ".join(map(spell, _sides(x))) for x, relation in extents.guards)
    return GraphVariant(extents, tuple(rules), graph.encode())


def _sides(formula: Formula) -> tuple[Formula, Formula]:
    """The two sums that it is the difference of."""
    positive = tuple(each for each in formula if each[1] > 0)
    return positive, formulas.add(positive, formula, -1)


class _Sizes(dict[int, int]):
    """The value of each stored atom, for inputs whose own sizes may be open."""

    def __init__(self, variant: GraphVariant, types: Sequence[Type]) -> None:
        self._variant, self._types, self._steps = variant, types, dict(variant.extents.steps)

    def __missing__(self, number: int) -> int:
        operation, *sides = self._steps[number]
        left, right = map(self.of, sides)
        operations = SIZE_OPERATIONS if open_sizes_in((left, right)) else OPERATIONS
        return self.setdefault(number, operations[operation](left, right))

    def of(self, formula: Formula) -> int:
        return settled(formulas.evaluate(formula, self))

    def broken_rule(self) -> str | None:
        """Comparing open sizes carries the stored guards over into the present trace."""
        extents = self._variant.extents
        for index, (given, stored) in enumerate(zip(self._types, extents.types)):
            if isinstance(stored, TensorType) and stored.rank != getattr(given, "rank", None):
                return f"{stored.rank} axes in input {index}"
        for (index, axis), symbol in extents.places.items():
            size = self._types[index].shape[axis]  # type: ignore[union-attr]
            if self.setdefault(symbol, size) != size:
                return f"axis {axis} of input {index} to match the others of its name"
        broken = (x for guard, x in zip(extents.guards, self._variant.rules) if self._breaks(guard))
        return next(broken, None)

    def _breaks(self, guard: Guard) -> bool:
        current_trace().symbols.move_to("")
        return not RELATIONS[guard[1]](*map(self.of, _sides(guard[0])))


class _GraphEncoder(Encoder):
    def encode(self, value: Any) -> Any:
        if type(value) is Size and type(value := settled(value)) is Size:
            return {"size": value.formula}
        return super().encode(value)


class _GraphDecoder(Decoder):
    def __init__(self, blobs: Mapping[str, Array], sizes: _Sizes) -> None:
        super().__init__(blobs.__getitem__, [SizeValue])
        self._sizes = sizes

    def decode(self, tree: Any) -> Any:
        if isinstance(tree, dict) and "size" in tree:
            return self._sizes.of(tree["size"])
        value = super().decode(tree)
        is_known = isinstance(value, SizeValue) and not open_sizes_in(value)
        return ops.Constant(value.evaluate()) if is_known else value
