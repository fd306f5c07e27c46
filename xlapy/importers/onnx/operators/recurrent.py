"""RNN, GRU and LSTM. The input's share of every gate is one product, taken before the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from attrs import frozen

from xlapy.importers.onnx.operators import activations as functions
from xlapy.importers.onnx.operators.registry import choose, operator
from xlapy.importers.tracing.arranging import split_by_sizes
from xlapy.importers.tracing.indexing import check_range
from xlapy.importers.tracing.loops import row, scan
from xlapy.importers.tracing.tensor import Tensor, require, stack, where
from xlapy.ir import I32, ops

_Activation: TypeAlias = Callable[[Tensor], Tensor]


def _affine(x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


def _scaled_tanh(x: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return (x * beta).tanh() * alpha


#: Each function, and how many of alpha and beta it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "relu": (functions.relu, 0),
    "tanh": (Tensor.tanh, 0),
    "sigmoid": (Tensor.sigmoid, 0),
    "softsign": (functions.softsign, 0),
    "softplus": (functions.softplus, 0),
    "leakyrelu": (functions.leaky_relu, 1),
    "thresholdedrelu": (functions.thresholded_relu, 1),
    "elu": (functions.elu, 1),
    "hardsigmoid": (functions.hard_sigmoid, 2),
    "affine": (_affine, 2),
    "scaledtanh": (_scaled_tanh, 2),
}


@frozen
class _Direction:
    """The weights and functions of one direction."""

    index: int
    recurrence: Tensor
    recurrence_bias: Tensor
    activations: Sequence[_Activation]
    clip: float | None

    def recur(self, hidden: Tensor, start: int, limit: int) -> Tensor:
        """The hidden state's share of the gates from `start` up to `limit`."""
        rows = (start * hidden.shape[1], limit * hidden.shape[1])
        return _project(hidden, self.recurrence.slice(0, *rows)) + self.recurrence_bias.slice(
            0, *rows
        )

    def activate(self, which: int, x: Tensor) -> Tensor:
        return self.activations[which](x if self.clip is None else x.clip(-self.clip, self.clip))


#: From a direction, the input's share of the gates, and the state, to the next state.
_Cell: TypeAlias = Callable[[_Direction, Tensor, Sequence[Tensor]], list[Tensor]]


def _project(x: Tensor, weights: Tensor) -> Tensor:
    return x.op(ops.DotGeneral((), (), (x.rank - 1,), (1,), x.element), weights)


def _gates(joined: Tensor, count: int) -> list[Tensor]:
    return split_by_sizes(joined, -1, [joined.shape[-1] // count] * count)


def _activation(name: str, parameters: Sequence[Iterator[float]]) -> _Activation:
    function, count = choose("an activation", name.lower(), _ACTIVATIONS)
    taken = [value for source in parameters[:count] if (value := next(source, None)) is not None]
    return lambda x: function(x, *taken)


def _run(
    cell: _Cell,
    usual: Sequence[str],
    inputs: Sequence[Any],
    starts: Sequence[Tensor | None],
    *,
    direction: str,
    layout: int = 0,
    hidden_size: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> tuple[Tensor, ...]:
    # In a narrow float the sums of a gate can overflow, and the state drifts from step to step.
    element, inputs = inputs[0].element, [x if x is None else x.widened() for x in inputs]
    x, weights, recurrence, bias, lengths = inputs
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    backward, width = choose("direction", direction, ways), recurrence.shape[2]
    require(
        hidden_size in (0, width), f"hidden_size is {hidden_size}, but the weights have {width}"
    )
    parameters = iter(activation_alpha), iter(activation_beta)
    chosen = [_activation(name, parameters) for name in activations or [*usual] * 2]
    x = x.move_axis(0, layout)
    if lengths is not None:
        check_range(lengths, "a length", 0, x.shape[0])
    zeros = x.like(0).broadcast_to((len(backward), x.shape[1], width))
    first = [zeros if start is None else start.widened().move_axis(0, layout) for start in starts]
    bias = x.like(0).broadcast_to((len(backward), 2 * weights.shape[1])) if bias is None else bias
    runs = []
    for at, reverse in enumerate(backward):
        input_bias, recurrence_bias = _gates(bias.at(0, at), 2)
        way = _Direction(at, recurrence.at(0, at), recurrence_bias, chosen[at * len(usual) :], clip)
        shares = _project(x, weights.at(0, at)) + input_bias
        runs.append(_sweep(cell, way, shares, [each.at(0, at) for each in first], lengths, reverse))
    outputs, *finals = zip(*runs)
    y = stack(outputs, 1).move_axis(2, 0) if layout else stack(outputs, 1)
    return y.to(element), *(stack(final, layout).to(element) for final in finals)


def _sweep(
    cell: _Cell,
    way: _Direction,
    shares: Tensor,
    state: list[Tensor],
    lengths: Tensor | None,
    reverse: bool,
) -> list[Tensor]:
    count = shares.shape[0]

    def step(index: Tensor, held: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        time = count - 1 - index if reverse else index
        new = cell(way, row(shares, time), held)
        if lengths is None:
            return new, new[:1]
        active = time < lengths.to(I32).unsqueeze(1)
        return [where(active, a, b) for a, b in zip(new, held)], [where(active, new[0], 0)]

    final, (outputs,) = scan(shares.build, count, state, step)
    return [outputs.reverse(0) if reverse else outputs, *final]


def _padded(inputs: Sequence[Tensor | None], count: int) -> list[Tensor | None]:
    return [*inputs, *[None] * (count - len(inputs))]


@operator("RNN")
def rnn(*inputs: Tensor | None, **attributes: Any) -> tuple[Tensor, ...]:
    def cell(way: _Direction, share: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        return [way.activate(0, share + way.recur(state[0], 0, 1))]

    *shared, hidden = _padded(inputs, 6)
    return _run(cell, ["Tanh"], shared, [hidden], **attributes)


@operator("GRU")
def gru(*inputs: Tensor | None, linear_before_reset: int, **attributes: Any) -> tuple[Tensor, ...]:
    def cell(way: _Direction, share: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (hidden,), (*shares, candidate) = state, _gates(share, 3)
        sums = map(Tensor.__add__, shares, _gates(way.recur(hidden, 0, 2), 2))
        update, reset = (way.activate(0, each) for each in sums)
        if linear_before_reset:
            candidate = candidate + reset * way.recur(hidden, 2, 3)
        else:
            candidate = candidate + way.recur(reset * hidden, 2, 3)
        return [(1 - update) * way.activate(1, candidate) + update * hidden]

    *shared, hidden = _padded(inputs, 6)
    return _run(cell, ["Sigmoid", "Tanh"], shared, [hidden], **attributes)


@operator("LSTM")
def lstm(*inputs: Tensor | None, input_forget: int, **attributes: Any) -> tuple[Tensor, ...]:
    *shared, first_hidden, first_memory, peepholes = _padded(inputs, 8)

    def cell(way: _Direction, share: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        hidden, memory = state
        sums = _gates(share + way.recur(hidden, 0, 4), 4)

        def gate(which: int, seen: Tensor) -> Tensor:
            if peepholes is None:
                return way.activate(0, sums[which])
            return way.activate(
                0, sums[which] + _gates(peepholes.widened().at(0, way.index), 3)[which] * seen
            )

        admit = gate(0, memory)
        keep = 1 - admit if input_forget else gate(2, memory)
        memory = keep * memory + admit * way.activate(1, sums[3])
        return [gate(1, memory) * way.activations[2](memory), memory]

    usual = ["Sigmoid", "Tanh", "Tanh"]
    return _run(cell, usual, shared, [first_hidden, first_memory], **attributes)
