"""The pretty syntax of each op, read into the parts that the generic syntax spells out."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from attrs import define, field

from xlapy.ir import TensorType, TupleType
from xlapy.text.syntax import (
    Block,
    DeclaredType,
    Dense,
    Foreign,
    FunctionType,
    OpenTensorType,
    OpenTupleType,
    Operation,
    Resource,
    SourceError,
    Variable,
)

if TYPE_CHECKING:
    from xlapy.text.parser import Parser

#: For ops written `name %operands, keyword = value`: the attribute that each keyword stands for.
KEYWORDS: dict[str, dict[str, str]] = {
    "stablehlo.broadcast": {"sizes": "broadcast_sizes"},
    "stablehlo.broadcast_in_dim": {"dims": "broadcast_dimensions"},
    "stablehlo.concatenate": {"dim": "dimension"},
    "stablehlo.dynamic_broadcast_in_dim": {"dims": "broadcast_dimensions"},
    "stablehlo.dynamic_iota": {"dim": "iota_dimension"},
    "stablehlo.dynamic_slice": {"sizes": "slice_sizes"},
    "stablehlo.einsum": {"config": "einsum_config"},
    "stablehlo.fft": {"type": "fft_type", "length": "fft_length"},
    "stablehlo.get_dimension_size": {"dim": "dimension"},
    "stablehlo.iota": {"dim": "iota_dimension"},
    "stablehlo.pad": {
        "low": "edge_padding_low",
        "high": "edge_padding_high",
        "interior": "interior_padding",
    },
    "stablehlo.reverse": {"dims": "dimensions"},
    "stablehlo.rng": {"distribution": "rng_distribution"},
    "stablehlo.rng_bit_generator": {"algorithm": "rng_algorithm"},
    "stablehlo.set_dimension_size": {"dim": "dimension"},
    "stablehlo.transpose": {"dims": "permutation"},
    "stablehlo.unary_einsum": {"config": "einsum_config"},
}
_WINDOW_KEYWORDS = {
    "stride": "window_strides",
    "pad": "padding",
    "lhs_dilate": "lhs_dilation",
    "rhs_dilate": "rhs_dilation",
    "reverse": "window_reversal",
}
_FORMAT = re.compile(r"e([0-9]{1,9})m([0-9]{1,9})")


@define
class Parts:
    """An operation as it is being read."""

    name: str
    operands: list[Variable] = field(factory=list)
    attributes: dict[str, Any] = field(factory=dict)
    regions: list[Block] = field(factory=list)
    #: None where the syntax does not repeat them.
    operand_types: tuple[DeclaredType, ...] | None = None
    result_types: tuple[DeclaredType, ...] = ()

    def set_types(self, type_: FunctionType) -> None:
        self.operand_types, self.result_types = type_.inputs, type_.results


def read_pretty(parser: Parser, op: Parts) -> None:
    """Read all that follows the op's name."""
    if op.name in _SPECIAL:
        return _SPECIAL[op.name](parser, op)
    try:
        return _common(parser, op)
    except SourceError as error:  # The op may be one that xlapy has never heard of, so name it.
        raise type(error)(error.location, f"{error.problem}, in {op.name[:80]}") from None


def _common(parser: Parser, op: Parts) -> None:
    """Operands and `keyword = value` pairs, then attributes and types."""
    if parser.sees("("):
        parser.enclosed("(", lambda: _item(parser, op))
    elif not parser.sees((":", "{")):
        parser.separated(lambda: _item(parser, op))
    if "value" in op.attributes:  # The type that ends a constant ends the op too.
        op.attributes.update(parser.optional_dictionary())
    else:
        _attributes_and_types(parser, op)


def _item(parser: Parser, op: Parts) -> None:
    if parser.sees("%"):
        op.operands.append(parser.use())
    elif parser.sees("dense"):
        op.attributes["value"] = parser.attribute()
    else:
        keyword = parser.word("an operand or an attribute")
        parser.expect("=")
        op.attributes[KEYWORDS.get(op.name, {}).get(keyword, keyword)] = parser.plain_value()


def _attributes_and_types(parser: Parser, op: Parts) -> None:
    op.attributes.update(parser.optional_dictionary())
    parser.expect(":")
    if parser.sees("("):
        op.set_types(parser.function_type())
        return
    types = tuple(parser.separated(parser.type))
    if parser.accept("->"):
        op.set_types(FunctionType(types, tuple(parser.result_types())))
    else:
        op.set_types(_expand_types(op, types))


def _expand_types(op: Parts, types: tuple[DeclaredType, ...]) -> FunctionType:
    """What a bare list of types abbreviates."""
    count, last = len(op.operands), types[-1]
    if op.name == "stablehlo.optimization_barrier":
        return FunctionType(types, types)
    if op.name == "stablehlo.select" and len(types) == 2:
        return FunctionType((*types, last), (last,))
    if op.name == "stablehlo.tuple" and isinstance(last, TupleType | OpenTupleType):
        return FunctionType(last.members, types)
    if op.name == "stablehlo.complex" and isinstance(last, TensorType):
        return FunctionType((last.with_element(last.element.real),) * 2, types)
    if op.name == "stablehlo.complex" and isinstance(last, OpenTensorType):
        return FunctionType((OpenTensorType(last.shape, last.element.real),) * 2, types)
    return FunctionType(types * count if len(types) == 1 else types, (last,))


def _return(parser: Parser, op: Parts) -> None:
    op.attributes.update(parser.optional_dictionary())
    if parser.sees("%"):
        op.operands = parser.separated(parser.use)
        op.attributes.update(parser.optional_dictionary())
        parser.expect(":")
        op.operand_types = tuple(parser.separated(parser.type))


def _constant(parser: Parser, op: Parts) -> None:
    op.attributes.update(parser.optional_dictionary())
    if parser.sees("("):
        parser.expect("(", ")")
        if parser.accept("<"):
            op.attributes.update(parser.dictionary())
            parser.expect(">")
        _attributes_and_types(parser, op)
        return
    if not parser.sees("dense"):
        raise parser.unexpected("dense<...> or dense_resource<...>")
    value = op.attributes["value"] = parser.attribute()
    known = isinstance(value, Dense | Resource)
    op.result_types = (value.type if known else Foreign(value.text.partition(" : ")[2]),)


def _calling(attribute: str) -> Callable[[Parser, Parts], None]:
    def read(parser: Parser, op: Parts) -> None:
        symbol = parser.symbol()
        op.attributes[attribute] = symbol if attribute == "callee" else symbol.name
        op.operands = parser.enclosed("(", parser.use)
        _attributes_and_types(parser, op)

    return read


def _composite(parser: Parser, op: Parts) -> None:
    op.attributes["name"] = parser.string()
    op.operands = parser.separated(parser.use) if parser.sees("%") else []
    _attributes_and_types(parser, op)


def _compare(parser: Parser, op: Parts) -> None:
    op.attributes["comparison_direction"] = parser.word("a direction such as LT")
    for _ in range(2):
        parser.expect(",")
        op.operands.append(parser.use())
    if parser.accept(","):
        op.attributes["compare_type"] = parser.word()
    _attributes_and_types(parser, op)


def _slice(parser: Parser, op: Parts) -> None:
    def axis() -> tuple[int, int, int]:
        start = parser.integer()
        parser.expect(":")
        return start, parser.integer(), parser.integer() if parser.accept(":") else 1

    op.operands = [parser.use()]
    axes = parser.enclosed("[", axis)
    for index, name in enumerate(("start_indices", "limit_indices", "strides")):
        op.attributes[name] = tuple(bounds[index] for bounds in axes)
    _attributes_and_types(parser, op)


def _get_tuple_element(parser: Parser, op: Parts) -> None:
    op.operands = [parser.use()]
    parser.expect("[")
    op.attributes["index"] = parser.integer()
    parser.expect("]")
    _attributes_and_types(parser, op)


def _optimization_barrier(parser: Parser, op: Parts) -> None:
    op.attributes.update(parser.optional_dictionary())
    if parser.accept("("):
        parser.expect(")")
    else:
        _common(parser, op)


def _reduce_precision(parser: Parser, op: Parts) -> None:
    op.operands = [parser.use()]
    parser.expect(",", "format", "=")
    widths = parser.read(_FORMAT, "a format such as e5m10")
    op.attributes.update(exponent_bits=int(widths[1]), mantissa_bits=int(widths[2]))
    _attributes_and_types(parser, op)


def _dot_general(parser: Parser, op: Parts) -> None:
    numbers = op.attributes["dot_dimension_numbers"] = {}

    def item() -> None:
        for kind in ("batching", "contracting"):
            if parser.accept_word(f"{kind}_dims"):
                for side, before in (("lhs", "="), ("rhs", "x")):
                    parser.expect(before)
                    numbers[f"{side}_{kind}_dimensions"] = parser.plain_value()
                return
        _item(parser, op)

    parser.separated(item)
    _attributes_and_types(parser, op)


def _convolution(parser: Parser, op: Parts) -> None:
    def window_entry() -> None:
        start, keyword = parser.position, parser.word()
        if keyword not in _WINDOW_KEYWORDS:
            raise parser.error(f"a window has only {', '.join(_WINDOW_KEYWORDS)}", start)
        parser.expect("=")
        op.attributes[_WINDOW_KEYWORDS[keyword]] = parser.plain_value()

    op.operands = parser.enclosed("(", parser.use)
    parser.expect("dim_numbers", "=")
    op.attributes["dimension_numbers"] = parser.convolution_axes()
    parser.expect(",", "window", "=")
    parser.enclosed("{", window_entry)
    _attributes_and_types(parser, op)


def _reduce(parser: Parser, op: Parts) -> None:
    def input_and_init() -> tuple[Variable, Variable]:
        parser.expect("(")
        operand = parser.use()
        parser.expect("init", ":")
        init = parser.use()
        parser.expect(")")
        return operand, init

    inputs, inits = zip(*parser.separated(input_and_init))
    op.operands = [*inputs, *inits]
    location = parser.location()
    combiner = parser.word("the name of an op") if parser.accept_word("applies") else None
    parser.expect("across", "dimensions", "=")
    op.attributes["dimensions"] = parser.plain_value()
    _attributes_and_types(parser, op)
    if combiner is None:
        parser.expect("reducer")
        pairs = [parser.enclosed("(", parser.argument) for _ in inputs]
        if any(len(pair) != 2 for pair in pairs):
            raise parser.error("a reducer takes two arguments for each input")
        op.regions = [parser.region([pair[side] for side in (0, 1) for pair in pairs])]
    else:
        lhs, rhs, result = (Variable(inits[0].type) for _ in range(3))
        combine = Operation(combiner, (lhs, rhs), (result,), {}, (), location)
        finish = Operation("stablehlo.return", (result,), (), {}, (), location)
        op.regions = [Block((lhs, rhs), (combine, finish))]


def _while(parser: Parser, op: Parts) -> None:
    def state() -> str:
        name = parser.new_name()
        parser.expect("=")
        op.operands.append(parser.use())
        return name

    names = parser.enclosed("(", state)
    types = tuple(parser.separated(parser.type) if parser.accept(":") else ())
    op.set_types(FunctionType(types, types))
    if parser.accept_word("attributes"):
        op.attributes.update(parser.dictionary())
    for keyword in ("cond", "do"):
        parser.expect(keyword)
        arguments = [(name, Variable(each.type)) for name, each in zip(names, op.operands)]
        op.regions.append(parser.region(arguments))


def _scan(parser: Parser, op: Parts) -> None:
    inputs = parser.enclosed("(", parser.use)
    parser.expect("inits")
    inits = parser.enclosed("(", parser.use)
    op.operands = inputs + inits
    parser.expect("dimension", "=")
    op.attributes.update(dimension=parser.integer(), operandSegmentSizes=(len(inputs), len(inits)))
    if parser.accept_word("attributes"):
        op.attributes.update(parser.dictionary())
    op.regions = [parser.region()]
    _attributes_and_types(parser, op)


def _mesh(parser: Parser, op: Parts) -> None:
    op.attributes["sym_name"] = parser.symbol().name
    parser.expect("=")
    op.attributes["mesh"] = parser.plain_value()
    parser.optional_dictionary()


def _manual_computation(parser: Parser, op: Parts) -> None:
    op.operands = parser.enclosed("(", parser.use)
    for name in ("in_shardings", "out_shardings"):
        parser.expect(name, "=")
        op.attributes[name] = parser.plain_value()
    parser.expect("manual_axes", "=")
    op.attributes["manual_axes"] = Foreign(parser.skip_brackets())
    op.regions = [parser.region(parser.enclosed("(", parser.argument))]
    _attributes_and_types(parser, op)


def _sharding(parser: Parser, op: Parts) -> None:
    op.operands = [parser.use()]
    parser.plain_value()
    _attributes_and_types(parser, op)


def _sharding_group(parser: Parser, op: Parts) -> None:
    op.operands = [parser.use()]
    parser.expect("group_id", "=")
    op.attributes["group_id"] = parser.plain_value()
    op.attributes.update(parser.optional_dictionary())
    parser.expect(":")
    op.set_types(FunctionType((parser.type(),), ()))


_SPECIAL: dict[str, Callable[[Parser, Parts], None]] = {
    "chlo.constant": _constant,
    "chlo.scan": _scan,
    "func.call": _calling("callee"),
    "func.return": _return,
    "sdy.manual_computation": _manual_computation,
    "sdy.mesh": _mesh,
    "sdy.reshard": _sharding,
    "sdy.return": _return,
    "sdy.sharding_constraint": _sharding,
    "sdy.sharding_group": _sharding_group,
    "stablehlo.compare": _compare,
    "stablehlo.composite": _composite,
    "stablehlo.constant": _constant,
    "stablehlo.convolution": _convolution,
    "stablehlo.custom_call": _calling("call_target_name"),
    "stablehlo.dot_general": _dot_general,
    "stablehlo.get_tuple_element": _get_tuple_element,
    "stablehlo.optimization_barrier": _optimization_barrier,
    "stablehlo.reduce": _reduce,
    "stablehlo.reduce_precision": _reduce_precision,
    "stablehlo.return": _return,
    "stablehlo.slice": _slice,
    "stablehlo.while": _while,
}
