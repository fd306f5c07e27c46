"""The elementwise ops that a code generator has no instruction for, as formulas in those it has."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

from xlapy.ir import F32, F64, ElementType, Function, Node, Op, TensorType, ops
from xlapy.ir.types import HALF_FLOATS
from xlapy.kernels.scalar import mark_fusible_products
from xlapy.passes import expand


class Recipes:
    """This is where exp, tanh and the rest come from, and every op on f16 and bf16."""

    def __init__(self, is_instruction: Callable[[Node], bool]) -> None:
        self._is_instruction = is_instruction
        self.find = lru_cache(maxsize=1024)(self._find)

    def can_calculate(self, node: Node) -> bool:
        """Whether an elementwise node is an instruction, or has a recipe made of instructions."""
        elements = tuple(operand.type.element for operand in node.operands)
        return self._is_instruction(node) or self.find(node.op, elements) is not None

    def _find(self, op: Op, elements: tuple[ElementType, ...]) -> Function | None:
        computes_halves = not HALF_FLOATS.isdisjoint(elements) and not isinstance(op, ops.Convert)
        types = [TensorType((), element) for element in elements]
        is_step = self._is_step_on_halves if computes_halves else self._is_instruction
        recipe = expand(op, types, is_step)
        return None if recipe is None else mark_fusible_products(recipe, {F32, F64})

    def _is_step_on_halves(self, node: Node) -> bool:
        """Whether it may stand in the recipe for an op on f16 or bf16."""
        if not HALF_FLOATS.isdisjoint(node.elements):
            return isinstance(node.op, ops.Convert) and node.elements - HALF_FLOATS == {F32}
        return isinstance(node.op, ops.Elementwise) and self.can_calculate(node)
