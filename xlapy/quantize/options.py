"""What the caller chooses about a quantization."""

from __future__ import annotations

from collections.abc import Iterable

from attrs import field, frozen

from xlapy.backend.record import as_strings, sharing_ops
from xlapy.backend.rescaling import RescaleRule as RescaleRule
from xlapy.errors import XlapyError
from xlapy.ir import ElementType, integer_type

SCHEMAS = ("asymmetric", "symmetric", "power-of-two")
METHODS = ("min-max", "percentile", "kl")
#: The bits of each choice of `weights`.
WEIGHTS = {"int8": 8, "int4": 4}
#: The options that mean something with `dynamic` or `weights`.
GROUP_OPTIONS = ("dynamic", "weights", "group_size", "keep_float")
_MAX_GROUP_SIZE = 4096


def _check_choice(what: str, value: object, choices: Iterable[object]) -> None:
    if value not in choices:
        raise XlapyError(f"{what} must be one of {', '.join(map(str, choices))}, not {value!r}")


@frozen(kw_only=True)
class QuantizeOptions:
    #: How activations use their integers. Weights never have a zero point.
    schema: str = "asymmetric"
    bits: int = 8
    #: One scale for each output channel of a weight, rather than one in all.
    per_channel: bool = True
    #: How a range is taken from a histogram.
    method: str = "min-max"
    #: For that method: how much of the values must lie below the top, and above the bottom.
    percentile: float = 99.99
    #: Op names and node names, which may hold `*` and `?`.
    keep_float: tuple[str, ...] = field(default=(), converter=as_strings)
    rescale: RescaleRule = field(factory=RescaleRule)
    #: The ops whose operands and result get one scale and zero point.
    shared_scales: frozenset[str] = field(default=frozenset(), converter=sharing_ops)
    #: Whether activations are rounded to 8 bits at run time, for integer products.
    dynamic: bool = False
    #: The type of weights that are quantized by groups. With `dynamic` it is int8 by default.
    weights: str | None = None
    #: How many of those share a scale. By default 32 in int4, and up to 128 in int8.
    group_size: int | None = None

    def __attrs_post_init__(self) -> None:
        _check_choice("the schema", self.schema, SCHEMAS)
        _check_choice("bits", self.bits, (8, 16))
        _check_choice("the method", self.method, METHODS)
        if not 50 < self.percentile <= 100:
            raise XlapyError(f"the percentile must be over 50 and up to 100, not {self.percentile}")
        _check_choice("dynamic", self.dynamic, (False, True))
        if self.weights is not None:
            _check_choice("the weights", self.weights, tuple(WEIGHTS))
        if (size := self.group_size) is None:
            return
        if not self.is_by_groups:
            raise XlapyError("a group size needs dynamic, or a type for the weights")
        if type(size) is not int or size not in range(4, _MAX_GROUP_SIZE + 1, 4):
            rule = f"a multiple of 4, from 4 to {_MAX_GROUP_SIZE}"
            raise XlapyError(f"the group size must be {rule}, not {size!r}")

    @property
    def is_by_groups(self) -> bool:
        return self.dynamic or self.weights is not None

    @property
    def weight_bits(self) -> int:
        return WEIGHTS[self.weights or "int8"]

    @property
    def storage(self) -> ElementType:
        return integer_type(self.bits, signed=True)
