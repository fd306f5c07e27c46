"""What a quantization saved and what it lost."""

from __future__ import annotations

import math
from typing import Any

from attrs import asdict, field, frozen

#: How many layers the text lists under each heading.
_LISTED = 5
#: Scores that agree less often than this get a warning.
_LOW_AGREEMENT = 0.9


@frozen
class LayerReport:
    name: str
    op: str
    #: Why it stays in float, or nothing if it is quantized.
    kept_in_float: str = ""
    #: The error that its own rounding of inputs and weights causes, over its result's size.
    #: For weights that are quantized by groups, that of the weights themselves.
    relative_error: float | None = None
    #: The bits of such weights.
    bits: int | None = field(default=None, kw_only=True)


@frozen
class OutputError:
    """How one output differs from the float model's."""

    name: str
    cosine: float
    max_error: float
    #: The root of the summed squares of the differences, over that of the float values.
    relative_error: float
    #: If it can be read as scores: the share of its rows in which both models pick the same.
    top1_agreement: float | None = field(default=None, kw_only=True)
    top1_rows: int = field(default=0, kw_only=True)

    def __str__(self) -> str:
        share = self.top1_agreement
        top1 = "" if share is None else f" top-1 agreement {share:.1%} of {self.top1_rows:,} rows,"
        return (
            f"output {self.name}: cosine {self.cosine:.5f},{top1} relative error"
            f" {self.relative_error:.2%}, largest error {self.max_error:.3g}"
        )


@frozen
class QuantizeReport:
    float_bytes: int
    quantized_bytes: int
    layers: tuple[LayerReport, ...]
    #: Empty if there was no data to measure them on.
    outputs: tuple[OutputError, ...]

    @property
    def worst_layers(self) -> list[LayerReport]:
        measured = [each for each in self.layers if each.relative_error is not None]
        return sorted(measured, key=lambda each: -(each.relative_error or 0))

    @property
    def warnings(self) -> list[str]:
        is_by_groups = any(each.bits for each in self.layers)
        advice = "int8 weights or smaller groups" if is_by_groups else "--dynamic"
        return [
            f"if output {each.name} holds scores, only {each.top1_agreement:.1%} of its top choices"
            f" are the float model's: try {advice}, or --keep-float"
            for each in self.outputs
            if each.top1_agreement is not None and each.top1_agreement < _LOW_AGREEMENT
        ]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"warnings": self.warnings}

    def __str__(self) -> str:
        kept = [each for each in self.layers if each.kept_in_float]
        share = f" ({self.quantized_bytes / self.float_bytes:.1%})" if self.float_bytes else ""
        lines = [
            f"layers in integers: {len(self.layers) - len(kept)} of {len(self.layers)}",
            f"weights: {self.float_bytes:,} bytes -> {self.quantized_bytes:,}{share}",
        ]
        # A language model has dozens of outputs besides its scores.
        others = [each for each in self.outputs if each.top1_agreement is None]
        unlisted = sorted(others, key=lambda each: -each.relative_error)[_LISTED:]
        lines += [str(each) for each in self.outputs if each not in unlisted]
        lines += [f"and {len(unlisted)} more outputs, with smaller errors"] * bool(unlisted)
        is_by_groups = any(each.bits for each in self.layers)
        if not self.outputs:
            known = "the sizes and the weights' own errors" if is_by_groups else "the sizes"
            lines.append(f"outputs: not measured, since there are no samples; only {known} were")
        worst = [f"{x.relative_error:7.2%}  {x.name} ({x.op})" for x in self.worst_layers]
        heading = "weights that lose the most:" if is_by_groups else "layers that lose the most:"
        lines += [heading] * bool(worst) + worst[:_LISTED]
        lines += ["kept in float:"] * bool(kept)
        lines += [f"  {each.name}: {each.kept_in_float}" for each in kept[:_LISTED]]
        lines += [f"  and {len(kept) - _LISTED} more"] * (len(kept) > _LISTED)
        return "\n".join(lines + [f"warning: {each}" for each in self.warnings])


def relative(squared_error: float, squared_size: float) -> float:
    if not squared_size:
        return math.inf if squared_error else 0.0
    return math.sqrt(squared_error / squared_size)
