"""Decides, from a trace with open sizes, which requests to a model may share a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from attrs import evolve, field, frozen

from xlapy.errors import XlapyError
from xlapy.importers.model import Model, Signature
from xlapy.importers.trace import NeedsValueError, Place, Request, Trace
from xlapy.ir import Array, Module, TensorType, Type, formulas
from xlapy.ir.sizes import formula_of, is_same, settled
from xlapy.passes.flat_indices import undo_flat_indices
from xlapy.passes.padding.extents import Extents
from xlapy.passes.ragged import with_row_lengths
from xlapy.passes.rows import NotProvenError, flattened, prove_rows
from xlapy.text.limits import allowing_larger

#: The number of rows that a proof's trace has for an example.
_EXAMPLE_ROWS = 3
_LONGEST_AXIS = (1 << 31) - 1


@frozen(eq=False)
class Verdict:
    """Plain data. It is about the requests that `extents` serves, whatever their rows."""

    extents: Extents
    #: Why each must run alone, or nothing if they may share batches.
    problem: str = field(default="", kw_only=True)
    #: Why only those of one shape may. If nothing, zeros fill the shorter ones, `extents.shapes`
    #: trims each answer, and each of `extents.lengths` is a further input with a number per row.
    why_one_shape: str = field(default="", kw_only=True)

    def sizes(self, types: Sequence[TensorType]) -> dict[int, int] | None:
        """As `Extents.bind`."""
        return self.extents.bind(with_rows(types, 1), lambda _: None)


def has_open_rows(signature: Signature) -> bool:
    """Whether requests could be joined: each input and output may have an open first axis."""
    types = [*(each.type for each in signature.inputs), *signature.outputs]
    shapes = [getattr(each, "shape", None) for each in types]
    return bool(signature.inputs) and all(x is None or x[:1] == (None,) for x in shapes)


def common_rows(tensors: Sequence[Array] | Sequence[Type]) -> int:
    """0 if they do not agree on a number of rows."""
    rows = {(*getattr(each, "shape", ()), 0)[0] for each in tensors}
    return rows.pop() if len(rows) == 1 else 0


def with_rows(types: Sequence[TensorType], rows: int) -> tuple[TensorType, ...]:
    return tuple(each.with_shape((rows, *each.shape[1:])) for each in types)


def assumptions(trace: Trace, shapes: Mapping[int, Sequence[int]] = {}) -> Extents:
    """The inputs that a trace is right for, with no capacities, and the shapes of some results."""
    symbols = trace.symbols
    outputs = {at: tuple(formula_of(settled(x), symbols) for x in y) for at, y in shapes.items()}
    guards = list(symbols.guards)
    for symbol in set(trace.places.values()):
        least = formulas.constant(int(symbols.atoms[symbol].low))
        guards.append((formulas.add(formulas.atom(symbol), least, -1), ">="))
    return Extents(
        types=trace.request.types,
        places=dict(trace.places),
        steps=tuple((at, x.definition) for at, x in enumerate(symbols.atoms) if x.definition),
        guards=tuple(guards),
        measures={symbols.atoms[each].name: each for each in sorted(symbols.from_data)},
        shapes=outputs,
    )


def judge(model: Model, types: Sequence[TensorType], most_rows: int) -> tuple[Verdict, Model]:
    """The verdict on requests like this one, and the model that runs a batch of them.

    Raises the model's own error if it does not take these types.
    """
    types, signature = with_rows(types, _EXAMPLE_ROWS), model.signature
    groups: dict[object, set[Place]] = {}
    for index, axis in signature.open_axes(types):
        if axis and (size := types[index].shape[axis]):
            groups.setdefault((signature.name_of((index, axis)), size), set()).add((index, axis))
    rows = {frozenset((x, 0) for x in range(len(types))): (1, max(most_rows, _EXAMPLE_ROWS))}
    refusal = None
    # Sizes that are fixed may settle what open ones leave in doubt.
    for ranges in (rows | {frozenset(x): (1, _LONGEST_AXIS) for x in groups.values()}, rows):
        request = Request(types, open_axes=frozenset().union(*ranges), ranges=ranges)
        try:
            with allowing_larger(_EXAMPLE_ROWS):
                trace = model.trace(request)
        except XlapyError as error:
            exact, problem = Extents(types=with_rows(types, 1)), str(error)
            if not isinstance(error, NeedsValueError):
                model.trace(model.request(exact.types))
                problem = f"it fails with its rows open: {error}"
            return refusal or Verdict(exact, problem=problem), model
        # A refusal is safe for any number of rows, so it keeps only what was assumed of the rest.
        assumed, symbol = assumptions(trace), trace.places[0, 0]
        guards = tuple(x for x in assumed.guards if symbol not in trace.symbols.symbols_of(x[0]))
        assumed = evolve(assumed, guards=guards)
        try:
            return _judge_trace(model, trace)
        except NotProvenError as error:
            refusal = refusal or Verdict(assumed, problem=str(error))
        if not groups:
            break
    assert refusal
    return refusal, model


def _judge_trace(model: Model, trace: Trace) -> tuple[Verdict, Model]:
    symbols, symbol = trace.symbols, trace.places[0, 0]
    if trace.error or symbols.from_data:
        raise NotProvenError("it", "has a size that comes from data")
    function = undo_flat_indices(flattened(trace.module.main), symbols)
    states = prove_rows(function, symbols, symbol)
    for index, result in enumerate(function.results):
        if states[result].axis != 0 or not is_same(
            result.shape[0], function.parameters[0].shape[0]
        ):
            raise NotProvenError(f"output {index}", "does not have the rows on its first axis")
    shapes = {at: each.shape for at, each in enumerate(function.results)}
    extents = assumptions(trace, shapes)
    if all(axis == 0 for _, axis in trace.places):
        return Verdict(extents, why_one_shape="no other size is open"), model
    try:
        masked, lengths = with_row_lengths(function, symbols, symbol)
    except XlapyError as error:
        return Verdict(extents, why_one_shape=str(error)), model
    if lengths:
        model = evolve(Model.from_module(Module(masked, model.name)), name=model.name)
    return Verdict(evolve(assumptions(trace, shapes), lengths=tuple(lengths))), model
