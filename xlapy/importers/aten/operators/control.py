"""Branches, loops and assertions. A number that crosses into or out of one is a rank-0 tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.aten.sizes import element_of_number
from xlapy.importers.tracing.branches import one_of
from xlapy.importers.tracing.loops import blank_table, repeat_while, row, scan, with_row
from xlapy.importers.tracing.tensor import Tensor, concatenate
from xlapy.ir import BOOL, I32
from xlapy.ir.sizes import example

#: A loop that keeps every state has room at first for this many steps, or this many bytes.
_FIRST_STEPS, _FIRST_BYTES = 256, 16 << 20


def _tensors(values: Sequence[Any], node: Call) -> list[Tensor]:
    """Of all but the Nones, which stand for gradients that do not exist."""
    return [
        x if isinstance(x, Tensor) else node.constant(x, element_of_number(x))
        for x in values
        if x is not None
    ]


def _with_nones(tensors: Sequence[Tensor], node: Call) -> list[Tensor | None]:
    given = iter(tensors)
    return [None if fake is None else next(given) for fake in node.fakes]


@aten("_assert_async")
def assert_async(holds: Tensor, message: str = "an assertion failed") -> None:
    holds.differs(0).check(message)


@aten("higher_order.invoke_subgraph")
def invoke_subgraph(graph: GraphModule, _: str | None, *operands: Any, node: Call) -> list[Any]:
    return node.run(graph, operands)


@aten("higher_order.cond")
def cond(
    test: Any, if_true: GraphModule, if_false: GraphModule, operands: Sequence[Any], *, node: Call
) -> list[Any]:
    def run(holds: bool) -> list[Tensor]:
        return _tensors(node.run(if_true if holds else if_false, operands), node)

    return _with_nones(one_of(node.constant(test, BOOL), run), node)


def _holds(test: GraphModule, arguments: Sequence[Any], node: Call) -> Tensor:
    return node.constant(node.run(test, arguments)[0], BOOL)


@aten("higher_order.while_loop")
def while_loop(
    test: GraphModule, body: GraphModule, start: Sequence[Any], fixed: Sequence[Any], *, node: Call
) -> Sequence[Tensor]:
    return repeat_while(
        lambda _, state: _holds(test, [*state, *fixed], node),
        _tensors(start, node),
        lambda _, state: _tensors(node.run(body, [*state, *fixed]), node),
    )


@aten("higher_order.while_loop_stack_output")
def while_loop_history(
    test: GraphModule, body: GraphModule, start: Sequence[Any], fixed: Sequence[Any], *, node: Call
) -> list[Tensor]:
    """The state after each step, for the gradient. With no step, it is the first state alone."""
    first, frame = _tensors(start, node), node.build.frame
    held, step_bytes = len(first), sum(example(x.value.type.nbytes) for x in first)
    room, confirm = frame.reserve(min(_FIRST_BYTES // max(step_bytes, 1) + 1, _FIRST_STEPS))

    def step(index: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        new = _tensors(node.run(body, [*state[:held], *fixed]), node)
        return [*new, *[with_row(x, index, y) for x, y in zip(state[held:], new)], index + 1]

    zero = node.constant(0, I32)
    tables = [with_row(blank_table(x, room), zero, x) for x in first]
    *final, steps = repeat_while(
        lambda _, state: _holds(test, [*state[:held], *fixed], node), [*first, *tables, zero], step
    )
    confirm(steps.value)
    length = frame.count(steps.clip(1, room).value, room)
    return [table.slice(0, 0, length) for table in final[held:]]


@aten("higher_order.scan")
def scan_rows(
    body: GraphModule,
    start: Sequence[Tensor],
    tables: Sequence[Tensor],
    fixed: Sequence[Any],
    *,
    node: Call,
) -> list[Tensor | None]:
    def step(index: Tensor, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = _tensors(node.run(body, [*state, *[row(x, index) for x in tables], *fixed]), node)
        return results[: len(start)], results[len(start) :]

    final, outputs = scan(node.build, tables[0].shape[0], start, step)
    return _with_nones([*final, *outputs], node)


@aten("higher_order.map_impl")
def map_rows(
    body: GraphModule, tables: Sequence[Tensor], fixed: Sequence[Any], *, node: Call
) -> list[Tensor | None]:
    return scan_rows(body, (), tables, fixed, node=node)


@aten("higher_order.associative_scan")
def associative_scan(
    combine: GraphModule, tables: Sequence[Tensor], fixed: Sequence[Any], *, node: Call
) -> list[Tensor]:
    """Row by row, which takes the least arithmetic."""

    def step(index: Tensor, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        totals = node.run(combine, [*state, *[row(x, index + 1) for x in tables], *fixed])
        return totals, totals

    _, rest = scan(node.build, tables[0].shape[0] - 1, [x.at(0, 0) for x in tables], step)
    return [concatenate([x.slice(0, 0, 1), y], 0) for x, y in zip(tables, rest)]
