"""How the axes of an op's operands and results relate."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from attrs import field, frozen

if TYPE_CHECKING:
    from xlapy.ir.op import Op


@frozen
class AxisLoop:
    """One index that an op runs over. Step `i` reads only position `i` of the axes named here.

    It reads the operands that are not named whole. An axis that is in no loop is one whose
    positions the op may mix in any way.
    """

    #: Its axis in each operand that has it, by the operand's position.
    operands: Mapping[int, int]
    #: The axis of every result that step `i` writes position `i` of. None if the steps are folded.
    result: int | None
    #: What folds the steps, if one binary op does.
    combine: Op | None = None
    #: Whether a step uses its own number, as an iota does.
    reads_index: bool = field(default=False, kw_only=True)


def shared_loops(axes: Iterable[int], operand_count: int = 1) -> list[AxisLoop]:
    """For axes that the first operands and the results all have in the same place."""
    return [AxisLoop(dict.fromkeys(range(operand_count), axis), axis) for axis in axes]
