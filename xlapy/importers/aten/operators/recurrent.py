"""Recurrent layers as loops. The input's share of every gate is one product, before the loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xlapy.importers.aten.operators.products import linear
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.loops import row, scan
from xlapy.importers.tracing.products import matmul
from xlapy.importers.tracing.tensor import Tensor, concatenate
from xlapy.ir import ops

_Step = tuple[list[Tensor], list[Tensor]]


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [x.slice(-1, at * width, (at + 1) * width) for at in range(count)]


def _lstm_gates(sums: Tensor) -> list[Tensor]:
    entry, forget, candidate, output = _gates(sums, 4)
    return [entry.sigmoid(), forget.sigmoid(), candidate.tanh(), output.sigmoid()]


def _lstm_cell(gates: Sequence[Tensor], cell: Tensor) -> list[Tensor]:
    entry, forget, candidate, output = gates
    cell = forget * cell + entry * candidate
    return [output * cell.tanh(), cell]


def _lstm_cell_backward(
    of_hidden: Tensor, of_cell: Tensor, gates: Sequence[Tensor], before: Tensor, after: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the gates' sums, and of the cell `before` the step."""
    (entry, forget, candidate, output), squashed = gates, after.tanh()
    of_cell += of_hidden * output * (1 - squashed * squashed)
    of_sums = [
        of_cell * candidate * entry * (1 - entry),
        of_cell * before * forget * (1 - forget),
        of_cell * entry * (1 - candidate * candidate),
        of_hidden * squashed * output * (1 - output),
    ]
    return concatenate(of_sums, -1), of_cell * forget


def _in_order(x: Tensor, reverse: bool) -> Tensor:
    return x.widened().reverse(0) if reverse else x.widened()


def _from_input(x: Tensor, weight: Tensor, biases: Sequence[Tensor], has_biases: bool) -> Tensor:
    bias = biases[0].widened() + biases[1].widened() if has_biases else None
    return linear(x, weight.widened(), bias)


def _state(given: Tensor | None, x: Tensor, recurrence: Tensor) -> Tensor:
    shape = x.shape[1], recurrence.shape[1]
    return x.like(0).broadcast_to(shape) if given is None else given.widened().reshape(shape)


@aten("mkldnn_rnn_layer")
def lstm_layer(x: Tensor, weight: Tensor, recurrence: Tensor, *rest: Any, node: Call) -> list[Any]:
    biases, start, reverse, has_biases = rest[:2], rest[2:4], rest[4], rest[9]
    x, recurrence = _in_order(x, reverse), recurrence.widened()
    sums = _from_input(x, weight, biases, has_biases)

    def step(index: Tensor, state: Sequence[Tensor]) -> _Step:
        new = _lstm_cell(_lstm_gates(row(sums, index) + linear(state[0], recurrence)), state[1])
        return new, new[:1]

    last, (hiddens,) = scan(x.build, x.shape[0], [_state(s, x, recurrence) for s in start], step)
    last = [each.reshape(type_.shape) for each, type_ in zip(last, node.results[1:])]
    return [_in_order(hiddens, reverse), *last, x.like(0).broadcast_to(node.results[3].shape)]


@aten("mkldnn_rnn_layer_backward")
def lstm_layer_backward(
    x: Tensor, weight: Tensor, recurrence: Tensor, *rest: Any, node: Call
) -> list[Tensor]:
    """With every hidden state known, the gates of all the steps are two products."""
    biases, start, hiddens, _, _, of_hiddens = rest[:2], rest[2:4], *rest[4:8]
    of_last, reverse, has_biases = rest[8:10], rest[10], rest[14]
    x, hiddens, count = _in_order(x, reverse), _in_order(hiddens, reverse), x.shape[0]
    weight, recurrence = weight.widened(), recurrence.widened()
    first_hidden, first_cell = (_state(each, x, recurrence) for each in start)
    earlier = concatenate([first_hidden.unsqueeze(0), hiddens], 0).slice(0, 0, count)
    gates = _lstm_gates(_from_input(x, weight, biases, has_biases) + linear(earlier, recurrence))

    def forward(index: Tensor, state: Sequence[Tensor]) -> _Step:
        _, cell = _lstm_cell([row(each, index) for each in gates], *state)
        return [cell], [*state, cell]

    def backward(index: Tensor, state: Sequence[Tensor]) -> _Step:
        at, (of_hidden, of_cell) = count - 1 - index, state
        if of_hiddens is not None:
            of_hidden += row(of_hiddens, index if reverse else at).widened()
        now, (before, after) = ([row(each, at) for each in table] for table in (gates, cells))
        of_sums, of_cell = _lstm_cell_backward(of_hidden, of_cell, now, before, after)
        return [matmul(of_sums, recurrence), of_cell], [of_sums]

    _, cells = scan(x.build, count, [first_cell], forward)
    of_start, (of_sums,) = scan(
        x.build, count, [_state(s, x, recurrence) for s in of_last], backward
    )
    of_sums, over_steps = of_sums.reverse(0), ops.DotGeneral((), (), (0, 1), (0, 1), x.element)
    of_bias = of_sums.sum([0, 1], keep=False) if has_biases else x.like(0)
    return [
        _in_order(matmul(of_sums, weight), reverse),
        *[of_sums.op(over_steps, each) for each in (x, earlier)],
        *[of_bias.broadcast_to(each.shape) for each in node.results[3:5]],
        *[each.reshape(type_.shape) for each, type_ in zip(of_start, node.results[5:])],
    ]
