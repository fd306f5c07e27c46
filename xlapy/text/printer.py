"""Prints a graph, at any stage, as StableHLO that MLIR verifies and that reads back equal."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

from xlapy.ir import Builder, Function, Module, Node, Op, QuantizedType, Type, Value, ops
from xlapy.text.op_forms import generic_attributes, plain_fields, pretty_operands
from xlapy.text.spelling import FORMAT_VERSION, composite_class, full_name, native_ops
from xlapy.text.values import (
    attribute_text,
    dictionary_text,
    is_dictionary,
    name_text,
    string_text,
    type_text,
)

_INDENT = "  "
#: MLIR's `applies` form of a reduce takes only these.
_SHORT_COMBINERS = (ops.Add, ops.Multiply, ops.Maximum, ops.Minimum, ops.And, ops.Or, ops.Xor)
_FRESH_SEED = """\
  func.func private @seed() -> tensor<4xui32> {
    %0 = stablehlo.constant dense<0> : tensor<ui32>
    %1 = stablehlo.constant dense<4294967295> : tensor<ui32>
    %2 = stablehlo.constant dense<4> : tensor<1xi64>
    %3 = stablehlo.rng %0, %1, %2, distribution = UNIFORM
        : (tensor<ui32>, tensor<ui32>, tensor<1xi64>) -> tensor<4xui32>
    return %3 : tensor<4xui32>
  }"""


def print_module(module: Module | Function, *, max_constant_size: int | None = None) -> str:
    """Constants over `max_constant_size` elements are elided, for text that is only read."""
    if isinstance(module, Function):
        module = Module(module)
    return _Printer(max_constant_size).module(module)


def _types(types: Iterable[Type]) -> str:
    return ", ".join(map(type_text, types))


def _result_types(types: Sequence[Type]) -> str:
    return _types(types) if len(types) == 1 else f"({_types(types)})"


def _function_type(inputs: Sequence[Type], results: Sequence[Type]) -> str:
    return f"({_types(inputs)}) -> {_result_types(results)}"


class _Printer:
    def __init__(self, max_constant_size: int | None) -> None:
        self.max_constant_size = max_constant_size
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.numbers, self.argument_numbers = count(), count()
        self.symbols: dict[Function, str] = {}
        self.seed_symbol = ""
        self.name_counts = {"main": 1}
        self.unprinted: deque[Function] = deque()
        self.decompositions: dict[tuple[Op, tuple[Type, ...]], Function] = {}

    def module(self, module: Module) -> str:
        name = f"@{name_text(module.name)} " if module.name else ""
        version = dictionary_text({"xlapy.format_version": attribute_text(FORMAT_VERSION)})
        self.lines.append(f"module {name}attributes {version} {{")
        self._function(module.main, "public @main", module.output_names)
        while self.unprinted:
            function = self.unprinted.popleft()
            self._function(function, f"private {self.symbols[function]}")
        if self.seed_symbol:
            self.lines.append(_FRESH_SEED.replace("@seed", self.seed_symbol))
        self.lines.append("}\n")
        return "\n".join(self.lines)

    def _symbol(self, function: Function, hint: str = "") -> str:
        """The name of a function that will be printed later. Equal functions share one."""
        if function not in self.symbols:
            self.symbols[function] = self._new_symbol(hint or function.name or "function")
            self.unprinted.append(function)
        return self.symbols[function]

    def _new_symbol(self, base: str) -> str:
        name = base
        while name in self.name_counts:
            name = f"{base}_{self.name_counts[base]}"
            self.name_counts[base] += 1
        self.name_counts[name] = 1
        return f"@{name_text(name)}"

    def _function(self, function: Function, title: str, names: Sequence[str] = ()) -> None:
        self.numbers, self.argument_numbers = count(), count()
        arguments = self._arguments(function)
        for index, parameter in enumerate(function.parameters):
            if isinstance(parameter.op, ops.Placeholder) and parameter.op.label:
                label = dictionary_text({"xlapy.name": string_text(parameter.op.label)})
                arguments[index] += f" {label}"
        results = f" -> {_result_types(function.result_types)}" if function.results else ""
        if names and len(names) == len(function.results):
            labels = [dictionary_text({"xlapy.name": string_text(name)}) for name in names]
            named = [f"{type_text(t)} {label}" for t, label in zip(function.result_types, labels)]
            results = f" -> ({', '.join(named)})"
        self.lines.append(f"{_INDENT}func.func {title}({', '.join(arguments)}){results} {{")
        self._body(function, 2 * _INDENT, "return")
        self.lines.append(f"{_INDENT}}}")

    def _arguments(self, function: Function) -> list[str]:
        self.names.update(
            {each: f"%arg{next(self.argument_numbers)}" for each in function.parameters}
        )
        return [f"{self.names[each]}: {type_text(each.any_type)}" for each in function.parameters]

    def _body(self, function: Function, indent: str, terminator: str = "stablehlo.return") -> None:
        for node in function.nodes:
            self._node(node, indent)
        returned = [self.names[result] for result in function.results]
        self.lines.append(indent + _return(terminator, returned, function.result_types))

    def _define(self, result_count: int) -> tuple[str, list[str]]:
        """What starts the line of an op, and the name of each of its results."""
        name = f"%{next(self.numbers)}"
        if result_count <= 1:
            return f"{name} = " * result_count, [name] * result_count
        return f"{name}:{result_count} = ", [f"{name}#{index}" for index in range(result_count)]

    def _node(self, node: Node, indent: str) -> None:
        op, operands = node.op, [self.names[operand] for operand in node.operands]
        if isinstance(op, ops.UniformQuantize | ops.UniformDequantize):
            self._conversion(node, op.quantized, indent)
            return
        start, results = self._define(len(node.results))
        # A region may reuse the very values of the function around it, and so rename them.
        outer = {
            value: self.names[value]
            for region in op.regions
            for value in (*region.parameters, *(x for each in region.nodes for x in each.results))
            if value in self.names
        }
        is_native = type(op).__module__.startswith(ops.__name__) and full_name(op) in native_ops()
        text = self._native(node, operands) if is_native else self._extension(node, operands)
        if text is None:
            self._generic(node, operands, indent, start)
        else:
            self.lines.append(f"{indent}{start}{text}")
        self.names.update(outer)
        self.names.update(zip(node.results, results))

    def _conversion(self, node: Node, quantized: QuantizedType, indent: str) -> None:
        """The graph holds the stored integers, and a bitcast lies between them and their type."""
        (operand,), steps = node.operands, [full_name(node.op), "stablehlo.bitcast_convert"]
        middle = f"tensor<{''.join(f'{size}x' for size in operand.shape)}{quantized.text}>"
        name, types = self.names[operand], [type_text(operand.type), middle, type_text(node.type)]
        if isinstance(node.op, ops.UniformDequantize):
            steps.reverse()
        for step, source, target in zip(steps, types, types[1:]):
            start, (result,) = self._define(1)
            self.lines.append(f"{indent}{start}{step} {name} : ({source}) -> {target}")
            name = result
        self.names[node.result] = name

    def _native(self, node: Node, operands: Sequence[str]) -> str | None:
        """The pretty syntax, where the op has one."""
        op, joined = node.op, ", ".join(operands)
        if isinstance(op, ops.Constant):
            if self.max_constant_size is not None and node.type.size > self.max_constant_size:
                return f"stablehlo.constant dense_resource<__elided__> : {type_text(node.type)}"
            return f"stablehlo.constant {attribute_text(op)}"
        types = _function_type(node.operand_types, node.result_types)
        if isinstance(op, ops.Call):
            return f"func.call {self._symbol(op.callee)}({joined}) : {types}"
        if isinstance(op, ops.CustomCall):
            return _custom_call(op.target, op.config, node, operands)
        if isinstance(op, ops.Reduce) and isinstance(op.combiner, _SHORT_COMBINERS):
            if op.body.nodes[0].operands != op.body.parameters:
                return None
            how = f"applies {full_name(op.combiner)} across dimensions = {list(op.axes)}"
            return f"stablehlo.reduce({operands[0]} init: {operands[1]}) {how} : {types}"
        form = None if op.regions else pretty_operands(op, operands)
        if form is None:
            return None
        one_type = len({*node.operand_types, *node.result_types}) == 1
        if one_type and isinstance(op, ops.Elementwise | ops.Iota) and not _needs_both_types(op):
            types = type_text(node.type)
        return f"{full_name(op)} {form} : {types}"

    def _extension(self, node: Node, operands: Sequence[str]) -> str:
        """An op of ours or a vendor's: a composite if it can decompose, else a custom call."""
        op: Any = node.op
        name, fields, more = full_name(op), plain_fields(op), {}
        if isinstance(op, ops.Check | ops.FreshSeed):
            return self._hidden(node, operands)
        if isinstance(op, ops.RaiseFailure):  # Only in what is shown of the later stages.
            fields = {}
        if not hasattr(op, "decompose"):
            return _custom_call(name, tuple(sorted(fields.items())), node, operands)
        if isinstance(op, ops.NamedComposite):
            name, fields = op.label, dict(op.attributes or ())  # type: ignore[call-overload]
            if name.startswith("chlo.") or composite_class(name):
                more["xlapy.opaque"] = ""
        if op.region_fields == ("body",):
            body = op.body
        else:
            key = op, node.operand_types
            if key not in self.decompositions:
                self.decompositions[key] = Builder.trace(node.operand_types, op.decompose)
            body = self.decompositions[key]
            if op.regions:
                more["called_computations"] = f"[{', '.join(map(self._symbol, op.regions))}]"
        entries = {"composite_attributes": attribute_text(fields)} if fields else {}
        entries |= {"decomposition": self._symbol(body, name), **more}
        return _composite(name, entries, node, operands)

    def _hidden(self, node: Node, operands: Sequence[str]) -> str:
        """A composite whose body is the nearest that plain StableHLO comes, for other readers."""
        name = full_name(node.op)
        fields = {key: value for key, value in plain_fields(node.op).items() if value is not None}
        if isinstance(node.op, ops.Check):
            symbol = self._symbol(Builder.trace(node.operand_types, lambda *_: ()), name)
        else:
            symbol = self.seed_symbol = self.seed_symbol or self._new_symbol(name)
        entries = {"composite_attributes": attribute_text(fields)} if fields else {}
        return _composite(name, entries | {"decomposition": symbol}, node, operands)

    def _generic(self, node: Node, operands: Sequence[str], indent: str, start: str) -> None:
        op, inner = node.op, indent + _INDENT
        given = operands[:1] if isinstance(op, ops.Case) else operands
        line = f'{indent}{start}"{full_name(op)}"({", ".join(given)})'
        if attributes := generic_attributes(node):
            line += f" <{dictionary_text(attributes)}>"
        for index, region in enumerate(op.regions):
            self.lines.append(f"{indent}}}, {{" if index else f"{line} ({{")
            if isinstance(op, ops.Case):
                self._branch(region, operands[1:], inner)
            else:
                self.lines.append(f"{indent}^bb0({', '.join(self._arguments(region))}):")
                self._body(region, inner)
        types = _function_type(node.operand_types[: len(given)], node.result_types)
        self.lines.append(f"{indent}}}) : {types}" if op.regions else f"{line} : {types}")

    def _branch(self, branch: Function, captures: Sequence[str], indent: str) -> None:
        """A branch has no arguments in StableHLO, so it calls a function that has."""
        start, results = self._define(len(branch.results))
        types = _function_type(branch.parameter_types, branch.result_types)
        call = f"func.call {self._symbol(branch, 'branch')}({', '.join(captures)})"
        self.lines.append(f"{indent}{start}{call} : {types}")
        self.lines.append(indent + _return("stablehlo.return", results, branch.result_types))


def _needs_both_types(op: Op) -> bool:
    return isinstance(op, ops.Compare | ops.Select | ops.Bitcast)


def _return(terminator: str, names: Sequence[str], types: Sequence[Type]) -> str:
    return f"{terminator} {', '.join(names)} : {_types(types)}" if names else terminator


def _composite(name: str, entries: dict[str, str], node: Node, operands: Sequence[str]) -> str:
    words = [string_text(name), ", ".join(operands), dictionary_text(entries)]
    types = _function_type(node.operand_types, node.result_types)
    return f"stablehlo.composite {' '.join(filter(None, words))} : {types}"


def _custom_call(target: str, config: Any, node: Node, operands: Sequence[str]) -> str:
    entries = {"has_side_effect": "true"} if node.op.has_effects else {}
    if is_dictionary(config):
        entries |= {"api_version": "4 : i32", "backend_config": attribute_text(config)}
    elif config != "":
        key = "backend_config" if isinstance(config, str) else "mhlo.backend_config"
        entries[key] = attribute_text(config)
    entries["xlapy.opaque"] = ""
    call = f"@{name_text(target)}({', '.join(operands)}) {dictionary_text(entries)}"
    return f"stablehlo.custom_call {call} : {_function_type(node.operand_types, node.result_types)}"
