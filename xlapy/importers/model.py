"""A program whose sizes may still be open, whatever format it came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import numpy.typing as npt
from attrs import evolve, field, frozen

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.open_graphs import with_sizes
from xlapy.importers.trace import NeedsValueError, Place, Request, SizeMismatchError, Trace
from xlapy.importers.tracing.frame import MAX_STATIC_SIZE
from xlapy.ir import Array, Builder, Function, Module, TensorType, Type, formulas, ops
from xlapy.ir.numerics import convert
from xlapy.ir.ops.sizes import open_sizes_in
from xlapy.ir.sizes import Size, formula_of, size_of
from xlapy.passes.padding.driver import HUGE, pad_to_capacities, unbounded_symbols
from xlapy.text.limits import check_size
from xlapy.text.syntax import DeclaredType, OpenTensorType, admits

#: The size of each open axis when a model is traced to see which inputs it reads.
_NOMINAL_SIZE = 8


@frozen
class Input:
    """One argument. If it `is_static`, its value decides a shape, so `specialize` needs it."""

    name: str
    type: DeclaredType
    #: Or what finds that out when it is first asked, since it takes a trace of the model.
    _is_static: bool | Callable[[], bool] = field(default=False, eq=False, repr=False)
    #: The model's name for each axis, if it gives any.
    dimension_names: tuple[str, ...] = field(default=(), eq=False)

    @property
    def is_static(self) -> bool:
        return self._is_static() if callable(self._is_static) else self._is_static

    def admits(self, type_: Type) -> bool:
        return admits(self.type, type_)


@frozen
class Signature:
    inputs: tuple[Input, ...]
    outputs: tuple[DeclaredType, ...]
    #: One for each output, or none at all.
    output_names: tuple[str, ...] = ()

    @property
    def is_open(self) -> bool:
        """Whether different arguments can need different modules."""
        return self.has_open_types or any(each.is_static for each in self.inputs)

    @property
    def has_open_types(self) -> bool:
        return not all(isinstance(each.type, Type) for each in self.inputs)

    def name_of(self, place: Place) -> str:
        """The model's own name for an axis of an input, or else INPUT:AXIS."""
        each, axis = self.inputs[place[0]], place[1]
        return dict(enumerate(each.dimension_names)).get(axis) or f"{each.name or place[0]}:{axis}"

    def open_axes(self, types: Sequence[Type]) -> frozenset[Place]:
        return frozenset(
            (index, axis)
            for index, (each, type_) in enumerate(zip(self.inputs, types))
            if isinstance(each.type, OpenTensorType) and isinstance(type_, TensorType)
            for axis in range(type_.rank)
            if each.type.shape is None or each.type.shape[axis] is None
        )

    def describe_input(self, index: int) -> str:
        name = self.inputs[index].name
        return f"input {index} ({name})" if name else f"input {index}"

    def __str__(self) -> str:
        inputs = (f"{x.name}: {x.type}" if x.name else str(x.type) for x in self.inputs)
        return f"({', '.join(inputs)}) -> ({', '.join(map(str, self.outputs))})"


@frozen(eq=False)
class Model:
    """A signature, and a way to build the static module for arguments that fit it."""

    name: str
    signature: Signature
    #: Takes types that fit the signature, and the value of each static input by position.
    _build: Callable[[tuple[Type, ...], Mapping[int, Array]], Module] = field(repr=False)
    #: The files that it was read from besides its own, such as ONNX's external data.
    external_files: frozenset[Path] = field(default=frozenset(), kw_only=True, repr=False)

    @staticmethod
    def from_module(module: Module) -> Model:
        main = module.main
        labels = [x.op.label if isinstance(x.op, ops.Placeholder) else "" for x in main.parameters]
        inputs = tuple(
            Input(label, _declared(type_), dimension_names=_dimension_names(type_))
            for label, type_ in zip(labels, main.parameter_types)
        )
        signature = Signature(inputs, tuple(map(_declared, main.result_types)), module.output_names)
        if not signature.has_open_types:
            return Model(module.name, signature, lambda *_: module)
        return Model(module.name, signature, lambda x, _: evolve(module, main=with_sizes(main, x)))

    def rewritten(self, change: Callable[[Function], Function]) -> Model:
        """With `change` applied to the graph of each trace, in which sizes may be open."""

        def build(types: tuple[Type, ...], values: Mapping[int, Array]) -> Module:
            module = self._build(types, values)
            return evolve(module, main=change(module.main))

        return Model(self.name, self.signature, build, external_files=self.external_files)

    def with_static_inputs_found(self) -> Model:
        """With `is_static` set by what a trace reads. If that fails, any small input may be."""
        declared = [each.type for each in self.signature.inputs]
        small = {index for index, type_ in enumerate(declared) if _may_be_small(type_)}

        @cache
        def read() -> set[int]:
            types = tuple(map(_nominal, declared))
            ones = {x: np.ones(types[x].shape, types[x].dtype) for x in small}  # type: ignore[union-attr]
            try:
                return set(self._attempt(Request(types, values=ones)).compiled_in)
            except XlapyError:
                return small

        inputs = tuple(
            evolve(each, is_static=partial(lambda x: x in read(), index))
            if index in small
            else each
            for index, each in enumerate(self.signature.inputs)
        )
        return evolve(self, signature=evolve(self.signature, inputs=inputs))

    def request(
        self,
        types: Sequence[Type] | None = None,
        static_values: Mapping[int, npt.ArrayLike] | None = None,
    ) -> Request:
        """For exactly these types, which default to the signature's, once they are checked."""
        chosen = self._declared_types() if types is None else tuple(types)
        inputs, describe = self.signature.inputs, self.signature.describe_input
        if len(chosen) != len(inputs):
            problem = f"takes {len(inputs)} input(s), but was given {len(chosen)}"
            raise XlapyError(f"the model {problem}: its signature is {self.signature}")
        values = {}
        for index, (expected, type_) in enumerate(zip(inputs, chosen)):
            if not expected.admits(type_):
                raise XlapyError(f"{describe(index)} must be {expected.type}, not {type_}")
            check_size(type_)
            is_wanted = _may_be_small(type_) or expected._is_static is True
            if is_wanted and static_values and index in static_values:
                values[index] = self._static_value(index, type_, static_values[index])
        return Request(chosen, values=values)

    def trace(self, request: Request, *, into: Trace | None = None) -> Trace:
        """The module with the request's axes open, and all that it then assumes.

        If it fails, `into` holds what it had assumed by then.
        """
        try:
            return self._attempt(request, into)
        except NeedsValueError:
            raise
        except XlapyError as error:
            everywhere = evolve(request, open_axes=self.signature.open_axes(request.types))
            if everywhere.open_axes and (mismatch := self._mismatch(everywhere, error)):
                raise mismatch from error.__cause__
            raise

    def _attempt(self, request: Request, trace: Trace | None = None) -> Trace:
        trace, signature = trace or Trace(request, self.signature.describe_input), self.signature
        types, shared = list(request.types), dict[object, int]()
        for index, axis in sorted(request.open_axes):
            type_ = types[index]
            assert isinstance(type_, TensorType)
            # Exporters give one name to axes that need not agree, so a name is only a hint.
            label = signature.name_of((index, axis)), type_.shape[axis]
            group = next((each for each in request.ranges if (index, axis) in each), None)
            if (key := group or label) not in shared:
                shared[key] = trace.symbols.new(*label, *request.ranges[group] if group else ())
            trace.places[index, axis] = shared[key]
            size = size_of(formulas.atom(shared[key]), trace.symbols)
            types[index] = type_.with_shape((*type_.shape[:axis], size, *type_.shape[axis + 1 :]))
        declared = [index for index, x in enumerate(signature.inputs) if x._is_static is True]
        values = {index: trace.compile_in(index) for index in declared}
        try:
            with trace.active():
                module = self._build(tuple(types), values)
        except XlapyError as error:
            _add_sizes_from_data(error, trace)
            if isinstance(error, NeedsValueError) or not (trace.guessed and trace.top):
                raise
            module, trace.error = trace.top.module(), error
        trace.module = module
        return trace

    def _mismatch(self, request: Request, error: XlapyError) -> SizeMismatchError | None:
        """If a trace fails just where two open sizes differ, the error that names them."""
        trace = Trace(request, self.signature.describe_input)
        try:
            self._attempt(request, trace)
            return None
        except (XlapyError, TypeError, ValueError):
            symbols, pair = trace.symbols, trace.symbols.mismatch
        used = sorted(symbols.symbols_of(pair[0] + pair[1])) if pair else []
        if not pair or not used or symbols.from_data.intersection(used):
            return None
        owners = {symbol: place for place, symbol in reversed(trace.places.items())}
        names = Counter(symbols.atoms[symbol].name for symbol in used)
        for symbol in (each for each in used if names[symbols.atoms[each].name] > 1):
            symbols.atoms[symbol].name += f" of {self.signature.describe_input(owners[symbol][0])}"
        sides = [
            f"{symbols.spell(each)} is {symbols.example(each)}"
            if formulas.as_number(each) is None
            else f"the model has {symbols.example(each)}"
            for each in pair
        ]
        symbol, value = symbols.solve(symbols.normal(formulas.add(*pair, -1))) or (-1, ())
        mended = {x: symbols.example(value) for x, held in trace.places.items() if held == symbol}
        return SizeMismatchError(
            f"{error}\n  the sizes disagree: {sides[0]}, but {sides[1]}", mended
        )

    def specialize(
        self,
        types: Sequence[Type] | None = None,
        static_values: Mapping[int, npt.ArrayLike] | None = None,
    ) -> Module:
        """The module for arguments of these types, which default to the signature's.

        `static_values` gives the value of each static input, by position. Such an input is still
        a parameter of the module, which is right only for calls that pass that value.
        """
        return self._static(self.request(types, static_values))[1]

    def standalone(
        self,
        types: Sequence[Type] | None = None,
        static_values: Mapping[int, npt.ArrayLike] | None = None,
    ) -> Module:
        """Like `specialize`, but right for every call: each static input becomes a constant."""
        trace, module = self._static(self.request(types, static_values))
        if not trace.compiled_in:
            return module
        build, arguments = Builder(module.main.name), []
        for index, (each, old) in enumerate(zip(self.signature.inputs, module.main.parameters)):
            if index in trace.compiled_in:
                arguments.append(build.constant(trace.compiled_in[index]))
            else:
                arguments.append(build.parameter(old.any_type, each.name))
        return evolve(module, main=build.finish(*build.inline(module.main, *arguments)))

    def _static(self, request: Request) -> tuple[Trace, Module]:
        trace = self.trace(request)
        try:
            return trace, self._static_module(trace)
        except UnsupportedError:
            # A loop's sizes may follow from constants after all, which only unrolling shows.
            with suppress(XlapyError):
                trace = self.trace(evolve(request, unrolls=True))
                return trace, self._static_module(trace)
            raise

    def _static_module(self, trace: Trace) -> Module:
        """Sizes from data stay inside it. Where it must assume one, it has a run-time check."""
        module, symbols, names = trace.module, trace.symbols, self.signature.output_names
        if trace.error:
            raise trace.error
        if symbols.from_data:
            outputs = open_sizes_in(module.main.result_types)
            unbounded = unbounded_symbols(module.main, symbols)
            shown = {
                x for size in outputs for x in symbols.symbols_of(formula_of(size + 0, symbols))
            }
            counts = {each for each in shown if symbols.atoms[each].bound is not None}
            for symbol in counts | (trace.guessed & (unbounded | symbols.pinned.keys())):
                problem = (
                    f"{symbols.atoms[symbol].name} comes from data, so no static module has it"
                )
                raise UnsupportedError(f"{problem}: run the model with xlapy.compile")
            for size in outputs:
                int(size)
            limits = {each: abs(symbols.atoms[each].example) for each in unbounded}
            padded, count = (
                pad_to_capacities(module.main, symbols, {}, limits)[0],
                len(module.main.results),
            )
            module = evolve(module, main=evolve(padded, results=padded.results[:count]))
        return module if module.output_names == names else evolve(module, output_names=names)

    def _declared_types(self) -> tuple[Type, ...]:
        types = []
        for index, each in enumerate(self.signature.inputs):
            if not isinstance(each.type, Type):
                which = self.signature.describe_input(index)
                raise XlapyError(
                    f"{which} is {each.type}: give the inputs' shapes to fix its sizes"
                )
            types.append(each.type)
        return tuple(types)

    def _static_value(self, index: int, type_: Type, given: npt.ArrayLike) -> Array:
        value, which = np.array(given), self.signature.describe_input(index)
        if not isinstance(type_, TensorType) or value.shape != type_.shape:
            raise XlapyError(f"the value of {which} must be {type_}, not {TensorType.of(value)}")
        return convert(value, type_.element)


def static_inputs(
    model: Model, types: Sequence[Type] | None, values: Mapping[int, npt.ArrayLike] | None
) -> list[int]:
    """The inputs that are compiled in for these arguments. `Input.is_static` is only a guess."""
    request = model.request(types, values)
    return sorted(model.trace(request).compiled_in) if request.values else []


def _add_sizes_from_data(error: XlapyError, trace: Trace) -> None:
    """A message spells such a size by its name, but its value is what went wrong."""
    atoms = [trace.symbols.atoms[each] for each in sorted(trace.symbols.from_data - trace.guessed)]
    values = [
        f"{each.name} is {each.example}" + (" or beyond" if abs(each.example) == HUGE else "")
        for each in atoms
        if each.name in str(error)
    ]
    if values and len(error.args) == 1:
        error.args = (f"{error}\n  where {', and '.join(values)}",)


def _declared(type_: Type) -> DeclaredType:
    if not isinstance(type_, TensorType) or not open_sizes_in(type_):
        return type_
    return OpenTensorType(tuple(None if type(x) is Size else x for x in type_.shape), type_.element)


def _dimension_names(type_: Type) -> tuple[str, ...]:
    sizes = type_.shape if isinstance(type_, TensorType) and open_sizes_in(type_) else ()
    return tuple(x.symbols.spell(x.formula) if type(x) is Size else "" for x in sizes)


def _nominal(type_: DeclaredType) -> Type:
    if not isinstance(type_, OpenTensorType):
        return type_  # type: ignore[return-value]
    shape = (None,) if type_.shape is None else type_.shape
    return TensorType([_NOMINAL_SIZE if size is None else size for size in shape], type_.element)


def _may_be_small(type_: DeclaredType) -> bool:
    nominal = _nominal(type_)
    is_list = isinstance(type_, TensorType) or getattr(nominal, "rank", 2) <= 1
    return isinstance(nominal, TensorType) and is_list and nominal.size <= MAX_STATIC_SIZE
