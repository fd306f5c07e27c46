"""What `diff` found, as text and as data."""

from __future__ import annotations

from typing import Any, Literal

from attrs import frozen

from xlapy.ir import Array, Function, Module, Node
from xlapy.text import print_module

DIFF_VERSION = 1

Verdict = Literal["agrees", "rounding", "bad kernel", "bad pass"]


@frozen(eq=False)
class Reproducer:
    """A small program on which the backend departs. `actual` is empty if it failed to run."""

    function: Function
    inputs: tuple[Array, ...]
    expected: tuple[Array, ...]
    actual: tuple[Array, ...]

    @property
    def text(self) -> str:
        return print_module(Module(self.function))


@frozen(eq=False)
class Difference:
    backend: str
    verdict: Verdict
    explanation: str
    #: The first node of the model at which the backend departs.
    node: Node | None = None
    #: The pass, or the op of the kernel, that is at fault.
    culprit: str = ""
    #: Where and by how much, or the error that the backend raised.
    symptom: str = ""
    reproducer: Reproducer | None = None

    @property
    def is_fault(self) -> bool:
        return self.verdict in ("bad kernel", "bad pass")

    def to_json(self) -> dict[str, Any]:
        return {
            "version": DIFF_VERSION,
            "backend": self.backend,
            "verdict": self.verdict,
            "explanation": self.explanation,
            "node": self.node and str(self.node),
            "location": str(self.node.location) if self.node and self.node.location else None,
            "culprit": self.culprit or None,
            "symptom": self.symptom or None,
        }

    def __str__(self) -> str:
        lines = [f"{self.backend}: {self.verdict}: {self.explanation}"]
        if self.node is not None:
            place = f" at {self.node.location}" if self.node.location else ""
            lines.append(f"first departs in {self.node}{place}")
        return "\n".join([*lines, self.symptom]).rstrip()
