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

    def __attrs_post_init__(self) -> None:
        _check_choice("the schema", self.schema, SCHEMAS)
        _check_choice("bits", self.bits, (8, 16))
        _check_choice("the method", self.method, METHODS)
        if not 50 < self.percentile <= 100:
            raise XlapyError(f"the percentile must be over 50 and up to 100, not {self.percentile}")

    @property
    def storage(self) -> ElementType:
        return integer_type(self.bits, signed=True)
