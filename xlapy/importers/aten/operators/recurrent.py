"""Recurrent layers as loops. The input's share of every gate is one product, before the loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xlapy.importers.aten.operators.products import linear
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.loops import row, scan
from xlapy.importers.tracing.products import matmul
from xlapy.importers.tracing.tensor import Tensor, concatenate, stack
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


def _advance(kind: str, given: Tensor, held: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """The next state, from the input's and the hidden state's shares of the gates."""
    if kind == "lstm":
        return _lstm_cell(_lstm_gates(given + held), state[1])
    if kind == "gru":
        (reset, keep, _), new = _gates(given + held, 3), [_gates(x, 3)[2] for x in (given, held)]
        candidate = (new[0] + reset.sigmoid() * new[1]).tanh()
        return [candidate + keep.sigmoid() * (state[0] - candidate)]
    return [(given + held).tanh() if kind == "rnn_tanh" else (given + held).maximum(0)]


def _layer(
    kind: str, x: Tensor, start: Sequence[Tensor], weights: Sequence[Tensor], reverse: bool
) -> list[Tensor]:
    """Each step's hidden state, then the last state. Biases and a projection may end `weights`."""
    weight, recurrence, *others = map(Tensor.widened, weights)
    projection = others.pop() if len(others) % 2 else None
    given = linear(_in_order(x, reverse), weight, *others[:1])

    def step(index: Tensor, state: Sequence[Tensor]) -> _Step:
        held = linear(state[0], recurrence, *others[1:])
        hidden, *cell = _advance(kind, row(given, index), held, state)
        hidden = hidden if projection is None else linear(hidden, projection)
        return [hidden, *cell], [hidden]

    last, (hiddens,) = scan(x.build, x.shape[0], [each.widened() for each in start], step)
    return [_in_order(hiddens, reverse), *last]


@aten("xlapy.recurrent")
def recurrent(
    kind: str, x: Tensor, start: Sequence[Tensor], weights: Sequence[Tensor], directions: int
) -> list[Tensor]:
    """Layers one after another. The state has a row for each direction of each."""
    count = start[0].shape[0]
    each, lasts = len(weights) // count, []
    for first in range(0, count, directions):
        layers = [
            _layer(kind, x, [s.at(0, at) for s in start], weights[at * each :][:each], at > first)
            for at in range(first, first + directions)
        ]
        x = concatenate([layer[0] for layer in layers], 2)
        lasts += [layer[1:] for layer in layers]
    return [x, *[stack(rows, 0) for rows in zip(*lasts)]]


def _in_order(x: Tensor, reverse: bool) -> Tensor:
    return x.widened().reverse(0) if reverse else x.widened()


def _state(given: Tensor | None, x: Tensor, recurrence: Tensor) -> Tensor:
    shape = x.shape[1], recurrence.shape[1]
    return x.like(0).broadcast_to(shape) if given is None else given.widened().reshape(shape)


@aten("mkldnn_rnn_layer")
def lstm_layer(x: Tensor, weight: Tensor, recurrence: Tensor, *rest: Any, node: Call) -> list[Any]:
    biases, start, reverse, has_biases = rest[:2], rest[2:4], rest[4], rest[9]
    weights = [weight, recurrence, *(biases if has_biases else ())]
    hiddens, *last = _layer("lstm", x, [_state(s, x, recurrence) for s in start], weights, reverse)
    last = [each.reshape(type_.shape) for each, type_ in zip(last, node.results[1:])]
    return [hiddens, *last, x.like(0).broadcast_to(node.results[3].shape)]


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
    biases = biases if has_biases else (None, None)
    gates = _lstm_gates(linear(x, weight, biases[0]) + linear(earlier, recurrence, biases[1]))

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
