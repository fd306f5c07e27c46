"""Builds functions one node at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from xlapy.errors import XlapyError
from xlapy.ir import formulas, ops
from xlapy.ir.graph import Function, Location, Module, Node, Value
from xlapy.ir.interpreter import is_scalar_function
from xlapy.ir.numerics import convert
from xlapy.ir.op import Op
from xlapy.ir.ops.sizes import SizeValue
from xlapy.ir.sizes import Size, are_same, size_of
from xlapy.ir.symbols import Symbols
from xlapy.ir.types import I64, ElementType, TensorType, Type, element_type, int_tuple
from xlapy.ir.weights import hold

#: A value, or a Python number that takes the type of the values beside it.
Operand: TypeAlias = Value | bool | int | float | complex
ElementLike: TypeAlias = ElementType | npt.DTypeLike

#: What an open size is taken to be when it is compared with a number: a prime beyond most sizes.
_LARGE_SIZE = 1_000_003


def _unary(op: Op) -> Callable[[Builder, Value], Value]:
    return lambda build, operand: build.apply(op, operand)


def _binary(op: Op) -> Callable[[Builder, Operand, Operand], Value]:
    return lambda build, lhs, rhs: build.apply(op, *build.alike(lhs, rhs))


class Builder:
    """Collects nodes in order. Every step is type-checked as it is made.

    Broadcasts are explicit, except that a Python number stretches to the value beside it.
    """

    _symbols: Symbols | None = None

    def __init__(self, name: str = "main", location: Location | None = None) -> None:
        self.name = name
        #: Given to each new node.
        self.location = location
        self.parameters: list[Value] = []
        self.nodes: list[Node] = []

    def parameter(self, type_: Type, label: str = "") -> Value:
        value = Node(ops.Placeholder(type_, label), (), self.location).result
        self.parameters.append(value)
        return value

    def input(
        self, shape: Iterable[int | str | None], element: ElementLike, label: str = ""
    ) -> Value:
        """A name or None leaves that size open. The value's `shape` then holds a `Size`."""
        owner = label or len(self.parameters)
        sizes = [
            self._open_size(size or f"{owner}:{axis}") if isinstance(size, str | None) else size
            for axis, size in enumerate(shape)
        ]
        return self.parameter(TensorType(sizes, element), label)

    def _open_size(self, name: str) -> int:
        symbols = self._symbols = self._symbols or Symbols(has_examples=False)
        names = [atom.name for atom in symbols.atoms]
        number = names.index(name) if name in names else symbols.new(name, _LARGE_SIZE)
        return size_of(formulas.atom(number), symbols)

    def apply_all(self, op: Op, *operands: Value) -> tuple[Value, ...]:
        """Add a node and give all its results."""
        node = Node(op, operands, self.location)
        self.nodes.append(node)
        return node.results

    def apply(self, op: Op, *operands: Value) -> Value:
        """Add a node that has one result."""
        (result,) = self.apply_all(op, *operands)
        return result

    def finish(self, *results: Value) -> Function:
        return Function(self.name, tuple(self.parameters), tuple(self.nodes), results)

    def module(self, *results: Value) -> Module:
        return Module(self.finish(*results))

    @staticmethod
    def trace(
        types: Iterable[Type], body: Callable[..., Value | Sequence[Value]], name: str = "region"
    ) -> Function:
        """The function that `body(builder, *parameters)` builds."""
        build = Builder(name)
        results = body(build, *[build.parameter(type_) for type_ in types])
        return build.finish(results) if isinstance(results, Value) else build.finish(*results)

    def inline(self, function: Function, *arguments: Value) -> tuple[Value, ...]:
        """Copy in the nodes of `function`. Those with no location take the builder's."""
        values = dict(zip(function.parameters, arguments, strict=True))
        for node in function.nodes:
            operands = tuple([values[operand] for operand in node.operands])
            self.nodes.append(Node(node.op, operands, node.location or self.location))
            values.update(zip(node.results, self.nodes[-1].results))
        return tuple(values[result] for result in function.results)

    def inline_at_each(self, function: Function, *arguments: Value) -> tuple[Value, ...]:
        """Apply a function of rank-0 tensors at every position of equal-shaped arguments."""
        shape = arguments[0].shape
        if not shape:
            return self.inline(function, *arguments)
        if not is_scalar_function(function):
            return tuple(
                self.apply(ops.Map(_keep_result(function, result)), *arguments)
                for result in function.results
            )
        values = dict(zip(function.parameters, arguments, strict=True))
        for node in function.nodes:
            result = self.apply(node.op, *[values[operand] for operand in node.operands])
            values[node.result] = self.broadcast_to(result, shape)
        return tuple(values[result] for result in function.results)

    def constant(self, value: Any, element: ElementLike | None = None) -> Value:
        """A constant. A writable array is copied, so that later changes cannot reach the graph."""
        array = np.asarray(value)
        if array.dtype == object and any(type(each) is Size for each in array.flat):
            type_ = TensorType(array.shape, I64 if element is None else element)
            return self.apply(SizeValue(int_tuple(array.flat), type_))
        if array.dtype == object and all(
            type(x) is int and x.bit_length() < 64 for x in array.flat
        ):
            array = array.astype(np.int64)  # As `np.arange` of an open size gives.
        if element is not None:
            array = convert(array, element_type(element))
        return self.apply(ops.Constant(hold(array) if array.flags.writeable else array))

    def full(self, type_: TensorType, value: Any) -> Value:
        return self.broadcast_to(self.constant(value, type_.element), type_.shape)

    def alike(self, *operands: Operand) -> tuple[Value, ...]:
        """The operands as values, each Python number stretched to the first value's type."""
        model = next((operand for operand in operands if isinstance(operand, Value)), None)
        if model is None:
            raise XlapyError("at least one operand must be a graph value, to give the type")
        return tuple(x if isinstance(x, Value) else self.full(model.type, x) for x in operands)

    add = _binary(ops.Add())
    subtract = _binary(ops.Subtract())
    multiply = _binary(ops.Multiply())
    divide = _binary(ops.Divide())
    remainder = _binary(ops.Remainder())
    power = _binary(ops.Power())
    maximum = _binary(ops.Maximum())
    minimum = _binary(ops.Minimum())
    and_ = _binary(ops.And())
    or_ = _binary(ops.Or())
    xor = _binary(ops.Xor())
    shift_left = _binary(ops.ShiftLeft())
    shift_right_logical = _binary(ops.ShiftRightLogical())
    shift_right_arithmetic = _binary(ops.ShiftRightArithmetic())
    complex = _binary(ops.Complex())
    not_ = _unary(ops.Not())
    negate = _unary(ops.Negate())
    abs = _unary(ops.Abs())
    floor = _unary(ops.Floor())
    sqrt = _unary(ops.Sqrt())
    rsqrt = _unary(ops.Rsqrt())
    exp = _unary(ops.Exp())
    log = _unary(ops.Log())
    tanh = _unary(ops.Tanh())
    real = _unary(ops.Real())
    imag = _unary(ops.Imag())

    def compare(self, direction: str, lhs: Operand, rhs: Operand) -> Value:
        return self.apply(ops.Compare(direction), *self.alike(lhs, rhs))

    def select(self, predicate: Value, on_true: Operand, on_false: Operand) -> Value:
        return self.apply(ops.Select(), predicate, *self.alike(on_true, on_false))

    def convert(self, operand: Value, element: ElementLike) -> Value:
        target = element_type(element)
        return operand if operand.element == target else self.apply(ops.Convert(target), operand)

    def bitcast(self, operand: Value, element: ElementLike) -> Value:
        target = element_type(element)
        return operand if operand.element == target else self.apply(ops.Bitcast(target), operand)

    def iota(self, shape: Iterable[int], element: ElementLike, axis: int = 0) -> Value:
        return self.apply(ops.Iota(TensorType(shape, element), axis))

    def broadcast_in_dim(self, operand: Value, shape: Iterable[int], axes: Iterable[int]) -> Value:
        op = ops.BroadcastInDim(shape, axes)
        if are_same(op.shape, operand.shape) and op.axes == tuple(range(len(op.shape))):
            return operand
        return self.apply(op, operand)

    def broadcast_to(self, operand: Value, shape: Sequence[int]) -> Value:
        """Broadcast as NumPy does, matching the last axes."""
        axes = range(len(shape) - operand.type.rank, len(shape))
        return self.broadcast_in_dim(operand, shape, axes)

    def reshape(self, operand: Value, shape: Iterable[int]) -> Value:
        op = ops.Reshape(shape)
        return operand if are_same(op.shape, operand.shape) else self.apply(op, operand)

    def transpose(self, operand: Value, permutation: Iterable[int]) -> Value:
        op = ops.Transpose(permutation)
        unchanged = op.permutation == tuple(range(operand.type.rank))
        return operand if unchanged else self.apply(op, operand)

    def slice(
        self,
        operand: Value,
        start: Iterable[int],
        limit: Iterable[int],
        strides: Iterable[int] | None = None,
    ) -> Value:
        strides = (1,) * operand.type.rank if strides is None else strides
        return self.apply(ops.Slice(start, limit, strides), operand)

    def slice_axis(self, operand: Value, axis: int, start: int, limit: int, step: int = 1) -> Value:
        bounds = [(0, size, 1) for size in operand.shape]
        if are_same(bounds[axis], (start, limit, step)):
            return operand
        bounds[axis] = (start, limit, step)
        return self.apply(ops.Slice(*zip(*bounds)), operand)

    def concatenate(self, operands: Sequence[Value], axis: int) -> Value:
        return operands[0] if len(operands) == 1 else self.apply(ops.Concatenate(axis), *operands)

    def pad(
        self,
        operand: Value,
        fill: Operand,
        low: Iterable[int],
        high: Iterable[int],
        interior: Iterable[int] | None = None,
    ) -> Value:
        scalar = fill if isinstance(fill, Value) else self.constant(fill, operand.element)
        interior = (0,) * operand.type.rank if interior is None else interior
        return self.apply(ops.Pad(low, high, interior), operand, scalar)

    def matmul(self, lhs: Value, rhs: Value) -> Value:
        """`lhs @ rhs`, where `rhs` is a vector, a matrix, or has the same batch axes as `lhs`."""
        batch = tuple(range(max(rhs.type.rank - 2, 0)))
        op = ops.DotGeneral(batch, batch, (lhs.type.rank - 1,), (len(batch),), lhs.element)
        return self.apply(op, lhs, rhs)

    def reduce(
        self,
        combine: Op,
        operand: Value,
        initial: Any,
        axis: int | Iterable[int],
        keep_dims: bool = False,
    ) -> Value:
        """Fold `operand` along the given axes with one binary op. Axes may be negative."""
        given = (axis,) if isinstance(axis, int) else axis
        axes = sorted(each + operand.type.rank if each < 0 else each for each in given)
        scalar = operand.type.with_shape(())
        body = Builder.trace((scalar, scalar), lambda build, a, b: build.apply(combine, a, b))
        start = self.constant(initial, operand.element)
        result = self.apply(ops.Reduce(tuple(axes), body), operand, start)
        kept = (1 if each in axes else size for each, size in enumerate(operand.shape))
        return self.reshape(result, kept) if keep_dims else result

    def reduce_sum(
        self, operand: Value, axis: int | Iterable[int], keep_dims: bool = False
    ) -> Value:
        return self.reduce(ops.Add(), operand, 0, axis, keep_dims)

    def reduce_max(
        self, operand: Value, axis: int | Iterable[int], keep_dims: bool = False
    ) -> Value:
        return self.reduce(ops.Maximum(), operand, extremes(operand.element)[0], axis, keep_dims)

    def reduce_min(
        self, operand: Value, axis: int | Iterable[int], keep_dims: bool = False
    ) -> Value:
        return self.reduce(ops.Minimum(), operand, extremes(operand.element)[1], axis, keep_dims)


def extremes(element: ElementType) -> tuple[float, float]:
    """The least and the greatest value of a real type: its infinities, if it has them."""
    if not element.is_float:
        return element.integer_range
    if np.isinf(convert(np.asarray(np.inf), element).astype(np.float64)):
        return -np.inf, np.inf
    info = ml_dtypes.finfo(element.dtype)
    return float(info.min), float(info.max)


def _keep_result(function: Function, result: Value) -> Function:
    return Function(function.name, function.parameters, function.nodes, (result,))
