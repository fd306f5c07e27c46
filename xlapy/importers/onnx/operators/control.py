"""If, Loop and Scan. They stay control flow, unless shapes differ between branches or steps."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from xlapy.errors import LimitError, XlapyError
from xlapy.importers.onnx.graph import Graph
from xlapy.importers.onnx.operators.batched_scan import batched_scan
from xlapy.importers.onnx.operators.registry import Context, operator
from xlapy.importers.trace import NotKnownError
from xlapy.importers.tracing.loops import ChangingStateError, row, scan
from xlapy.importers.tracing.tensor import Tensor, integer, read_sizes, require, stack
from xlapy.ir import BOOL, I64, Value
from xlapy.ir.sizes import maximum

#: The most steps of a loop whose shapes change, and which must therefore be unrolled.
MAX_UNROLLED_STEPS = 1024


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise ChangingStateError
    return list(values)


@operator("If")
def branch(condition: Tensor, *, then_branch: Graph, else_branch: Graph, node: Context) -> Any:
    if not (condition.is_constant(True) or condition.is_constant(False)):
        try:
            branches = [
                node.build.region((), lambda g=graph: [x.value for x in _tensors(node.run(g, ()))])
                for graph in (else_branch, then_branch)
            ]
            return tuple(
                map(condition.wrap, node.build.branch(condition.reshape(()).value, branches))
            )
        except LimitError:
            raise
        except XlapyError as error:
            # The branches differ in shape, or the one not taken does not fit these inputs.
            try:
                condition.known()
            except NotKnownError as unknown:
                unknown.add_note(f"the condition must be known, since: {error}")
                raise unknown from None
    return tuple(node.run(then_branch if condition.known().item() else else_branch, ()))


@operator("Loop")
def loop(
    count: Tensor | None = None,
    condition: Tensor | None = None,
    *state: Any,
    body: Graph,
    node: Context,
) -> tuple[Any, ...]:
    require(count is not None or condition is not None, "it has no trip count and no condition")
    try:
        if len(body.outputs) == 1 + len(state):
            return _while(count, condition, _tensors(state), body, node)
        if count is not None:
            return _counted(*read_sizes(count), condition, _tensors(state), body, node)
    except (NotKnownError, ChangingStateError):
        pass
    return _unrolled(count, condition, state, body, node)


def _step(body: Graph, node: Context, index: Tensor, state: Sequence[Any]) -> list[Any]:
    # The body runs only while the condition holds.
    return node.run(body, [index.to(I64), node.constant(True), *state])


def _while(
    count: Tensor | None, condition: Tensor | None, state: list[Tensor], body: Graph, node: Context
) -> tuple[Tensor, ...]:
    build, zero = node.build, node.constant(0, I64)

    def more(index: Value, going: Value, *_: Value) -> list[Value]:
        return [
            going
            if count is None
            else (zero.wrap(going) & (count.reshape(()) > zero.wrap(index))).value
        ]

    def advance(index: Value, going: Value, *held: Value) -> list[Value]:
        again, *new = _tensors(_step(body, node, zero.wrap(index), [*map(zero.wrap, held)]))
        going = going if condition is None else again.reshape(()).value
        return [build.add(index, 1), going, *[tensor.value for tensor in new]]

    going = node.constant(True, BOOL) if condition is None else condition.reshape(())
    values = [tensor.value for tensor in (zero, going, *state)]
    types = [value.type for value in values]
    once = build.region(types, advance)
    if once.result_types != once.parameter_types:
        raise ChangingStateError
    return tuple(map(zero.wrap, build.loop(build.region(types, more), once, values)[2:]))


def _counted(
    count: int, condition: Tensor | None, state: list[Tensor], body: Graph, node: Context
) -> tuple[Tensor, ...]:
    def step(index: Tensor, held: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        again, *results = _tensors(_step(body, node, index, held))
        if condition is not None and not again.known().item():
            raise ChangingStateError
        return results[: len(state)], results[len(state) :]

    runs = condition is None or condition.known().item()
    return tuple(itertools.chain(*scan(node.build, maximum(count, 0) * runs, state, step)))


def _unrolled(
    count: Tensor | None, condition: Tensor | None, state: Sequence[Any], body: Graph, node: Context
) -> tuple[Any, ...]:
    rows = []
    for index in itertools.count() if count is None else range(integer(count)):
        if condition is not None and not condition.known().item():
            break
        if index == MAX_UNROLLED_STEPS:
            raise LimitError(f"a loop whose shapes change may take at most {index} steps")
        again, *results = _step(body, node, node.constant(index, I64), state)
        condition = None if condition is None else again
        state = results[: len(state)]
        rows.append(results[len(state) :])
    if not rows and len(body.outputs) > 1 + len(state):
        return _counted(0, None, _tensors(state), body, node)
    return *state, *(stack(column, 0) for column in zip(*rows))


@operator("Scan")
def scan_over(
    *inputs: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
    node: Context,
) -> tuple[Tensor, ...]:
    require(0 < num_scan_inputs <= len(inputs), "num_scan_inputs is out of range")
    if node.opset < 9:
        return batched_scan(inputs[0], inputs[1:], body, num_scan_inputs, directions, node)
    held, zeros = len(inputs) - num_scan_inputs, itertools.repeat(0)
    tables = [
        x.move_axis(axis, 0).reverse(0) if backward else x.move_axis(axis, 0)
        for x, axis, backward in zip(
            inputs[held:], scan_input_axes or zeros, scan_input_directions or zeros
        )
    ]
    count = tables[0].shape[0]
    require(all(table.shape[0] == count for table in tables), "the scanned inputs differ in length")

    def step(index: Tensor, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = _tensors(node.run(body, [*state, *[row(table, index) for table in tables]]))
        return results[:held], results[held:]

    final, outputs = scan(node.build, count, inputs[:held], step)
    placed = zip(outputs, scan_output_axes or zeros, scan_output_directions or zeros)
    return *final, *(
        (y.reverse(0) if backward else y).move_axis(0, axis) for y, axis, backward in placed
    )
