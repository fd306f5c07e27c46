"""Attention and rotary embedding in narrow floats: through f32, or else step by step."""

from __future__ import annotations

from xlapy.ir import F32, Builder, Node, Op, Value, ops
from xlapy.passes.rewrite import Replacement, Rule

_LAYERS = (ops.Attention, ops.AttentionGrad, ops.RotaryEmbedding)


def _widened(node: Node, build: Builder) -> list[Value]:
    return [
        build.convert(each, F32) if each.element.is_float and each.element.bits < 32 else each
        for each in node.operands
    ]


def in_f32(node: Node) -> Node:
    """The same op on f32 operands, to ask a backend about."""
    return Node(node.op, tuple(_widened(node, Builder())))


def whole_in_f32(node: Node, build: Builder) -> Replacement:
    results = build.apply_all(node.op, *_widened(node, build))
    return [build.convert(each, node.type.element) for each in results]


def in_blocks(scores: int, node: Node, build: Builder) -> Replacement:
    assert isinstance(node.op, ops.Attention | ops.AttentionGrad)
    return node.op.decompose(build, *node.operands, block_scores=scores)


def through_f32(node: Node, build: Builder) -> Replacement:
    assert isinstance(node.op, _LAYERS)
    return node.op.decompose(build, *node.operands) if node.type.element.bits < 32 else None


def step_by_step(node: Node, build: Builder) -> Replacement:
    """For a device with no f32. Each step rounds, as in the formula that a framework writes."""
    assert isinstance(node.op, _LAYERS)
    if node.type.element.bits >= 32:
        return None
    return node.op.decompose(build, *node.operands, widens=False)


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = dict.fromkeys(_LAYERS, (through_f32, step_by_step))
