"""Which values of a narrowed model stay in f32, because rounding them would save nothing."""

from __future__ import annotations

from attrs import field, frozen

from xlapy.ir import Function, Node, Value, ops

_NORMS = (ops.LayerNorm, ops.RmsNorm)
#: A kernel computes these in f32, whatever type their operands are stored in.
_ARITHMETIC = (ops.Elementwise, ops.Reduce, ops.Softmax, ops.Gelu, *_NORMS)
_VIEWS = (ops.BroadcastInDim, ops.Reshape, ops.Transpose, ops.Slice)


@frozen
class ExcessPrecision:
    #: Those that compute in f32.
    nodes: set[Node] = field(factory=set)
    #: Those that are left unrounded.
    values: set[Value] = field(factory=set)
    #: Those with several readers, and the nodes that are on the way to a norm.
    _shared: set[Value] = field(factory=set)
    _before_norm: set[Node] = field(factory=set)

    @staticmethod
    def plan(function: Function, returns_wide: bool) -> ExcessPrecision:
        """A value with one reader that computes in f32 is likely to stay in a register.

        One with several readers goes to memory, so it is rounded, unless it is on its way to a
        norm: that is a transformer's residual stream, where the errors of all layers would add up.
        """
        excess, users, returned = ExcessPrecision(), function.users(), set(function.results)
        for value, readers in users.items():
            # A loop's next step reads what this one returns.
            if len(set(readers)) + (value in returned and not returns_wide) > 1:
                excess._shared.add(value)
        before_norm = excess._before_norm
        for node in reversed(function.nodes):
            is_residual = any(not before_norm.isdisjoint(users[each]) for each in node.results)
            for result in node.results:
                has_wide_reader = not excess.nodes.isdisjoint(users[result])
                stays_in_register = has_wide_reader and result not in excess._shared
                if (returns_wide and result in returned) or stays_in_register or is_residual:
                    excess.values.add(result)
            if isinstance(node.op, ops.Compare):
                continue  # It gets both sides rounded, since either may have been.
            is_wide_view = isinstance(node.op, _VIEWS) and node.results[0] in excess.values
            if is_wide_view or isinstance(node.op, _ARITHMETIC):
                excess.nodes.add(node)
                if is_residual or isinstance(node.op, _NORMS):
                    before_norm.add(node)
        return excess

    def reads_rounded(self, node: Node, operand: Value) -> bool:
        """Even if it is at hand in f32, as an input is. Or `x - max(x)` could be far above 0."""
        return operand in self._shared and node not in self._before_norm

    def keeps_total(self, node: Node) -> bool:
        """Whether it is a product of narrow factors that hands on its f32 sum."""
        is_product = isinstance(node.op, ops.DotGeneral | ops.Convolution)
        return is_product and node.results[0] in self.values
