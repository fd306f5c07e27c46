"""Value numbering, so that a size which a model works out twice from data is one symbol."""

from __future__ import annotations

from collections.abc import Hashable

from xlapy.ir import Node, Value, ops
from xlapy.ir.formulas import Formula
from xlapy.ir.ops.sizes import map_sizes
from xlapy.ir.sizes import Size

#: In a key, the numbers from here on stand for open sizes. No real attribute is so large.
_FIRST_STAND_IN = 1 << 70


class Numbering:
    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}
        self._by_key: dict[Hashable, int] = {}
        self._stand_ins: dict[Formula, int] = {}

    def of(self, value: Value) -> tuple[int, int]:
        """The same for two values that the same ops make from the same sources."""
        pending = [value.node]
        while pending:
            node = pending[-1]
            if node in self._numbers:
                pending.pop()
            elif missing := [x.node for x in node.operands if x.node not in self._numbers]:
                pending += missing
            else:
                self._numbers[node] = self._by_key.setdefault(self._key(node), len(self._by_key))
        return self._numbers[value.node], value.index

    def _key(self, node: Node) -> Hashable:
        op = node.op
        # To compare other regions would compare the open sizes in them, which records guards.
        is_comparable = not op.regions or isinstance(op, ops.Reduce)
        if isinstance(op, ops.Placeholder) or op.has_effects or not is_comparable:
            return node
        operands = [(self._numbers[each.node], each.index) for each in node.operands]
        return map_sizes(op, self._stand_in), *operands

    def _stand_in(self, size: Size) -> int:
        return self._stand_ins.setdefault(size.formula, _FIRST_STAND_IN + len(self._stand_ins))
