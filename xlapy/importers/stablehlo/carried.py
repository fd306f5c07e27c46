"""Values that enter or leave a loop or a branch with sizes that only a run gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from attrs import field, frozen

from xlapy.importers.stablehlo.bounded import at_bound
from xlapy.importers.tracing.frame import Frame
from xlapy.ir import I32, Builder, Value


@frozen
class Carried:
    """They cross at their bounds, and are followed by their sizes."""

    #: By the position of a value and one of its axes.
    bounds: Mapping[tuple[int, int], int] = field(factory=dict)
    #: What each size is taken to be until a run says.
    guesses: Sequence[int] = ()

    def pack(self, build: Builder, values: Sequence[Value]) -> list[Value]:
        whole = list(values)
        for (at, axis), bound in self.bounds.items():
            whole[at] = at_bound(build, whole[at], axis, bound)
        return [*whole, *[build.constant(values[at].shape[axis], I32) for at, axis in self.bounds]]

    def unpack(self, frame: Frame, packed: Sequence[Value]) -> list[Value]:
        values = list(packed[: len(packed) - len(self.bounds)])
        for ((at, axis), bound), size, guess in zip(
            self.bounds.items(), packed[len(values) :], self.guesses
        ):
            values[at] = frame.build.slice_axis(
                values[at], axis, 0, frame.count(size, bound, guess)
            )
        return values
