"""A program whose sizes may still be open, whatever format it came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
from attrs import evolve, field, frozen

from xlapy.errors import XlapyError
from xlapy.importers.size_record import unmarked
from xlapy.ir import Array, Builder, Module, TensorType, Type, ops
from xlapy.ir.numerics import convert
from xlapy.text.limits import check_size
from xlapy.text.syntax import DeclaredType, admits


@frozen
class Input:
    """One argument. If it `is_static`, its value decides a shape, so `specialize` needs it."""

    name: str
    type: DeclaredType
    is_static: bool = False
    #: The model's name for each axis, if it gives any.
    dimension_names: tuple[str, ...] = field(default=(), eq=False)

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
        return any(each.is_static or not isinstance(each.type, Type) for each in self.inputs)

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
        inputs = tuple(
            Input(value.op.label if isinstance(value.op, ops.Placeholder) else "", value.any_type)
            for value in module.main.parameters
        )
        signature = Signature(inputs, module.main.result_types, module.output_names)
        return Model(module.name, signature, lambda *_: module)

    def specialize(
        self,
        types: Sequence[Type] | None = None,
        static_values: Mapping[int, npt.ArrayLike] | None = None,
    ) -> Module:
        """The module for arguments of these types, which default to the signature's.

        `static_values` gives the value of each static input, by position. Such an input is still
        a parameter of the module, which is right only for calls that pass that value.
        """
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
            if expected.is_static:
                values[index] = self._static_value(index, type_, static_values or {})
        module, names = unmarked(self._build(chosen, values)), self.signature.output_names
        return module if module.output_names == names else evolve(module, output_names=names)

    def standalone(
        self,
        types: Sequence[Type] | None = None,
        static_values: Mapping[int, npt.ArrayLike] | None = None,
    ) -> Module:
        """Like `specialize`, but right for every call: each static input becomes a constant."""
        module = self.specialize(types, static_values)
        if not any(each.is_static for each in self.signature.inputs):
            return module
        build, arguments = Builder(module.main.name), []
        for index, (each, old) in enumerate(zip(self.signature.inputs, module.main.parameters)):
            if each.is_static:
                value = self._static_value(index, old.any_type, static_values or {})
                arguments.append(build.constant(value))
            else:
                arguments.append(build.parameter(old.any_type, each.name))
        return evolve(module, main=build.finish(*build.inline(module.main, *arguments)))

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

    def _static_value(self, index: int, type_: Type, given: Mapping[int, npt.ArrayLike]) -> Array:
        which = self.signature.describe_input(index)
        if index not in given:
            raise XlapyError(f"{which} decides a shape, so its value is needed to compile")
        value = np.array(given[index])
        if not isinstance(type_, TensorType) or value.shape != type_.shape:
            raise XlapyError(f"the value of {which} must be {type_}, not {TensorType.of(value)}")
        return convert(value, type_.element)
