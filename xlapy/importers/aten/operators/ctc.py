"""Connectionist temporal classification: a sum over the paths through each target's states.

The states are the target's labels, with a blank before, between and after them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from xlapy.importers.aten.registry import aten
from xlapy.importers.tracing.indexing import check_range, put_along, take_along
from xlapy.importers.tracing.loops import row, scan
from xlapy.importers.tracing.tensor import Tensor, stack, where
from xlapy.ir import I32, ops


def _fake_results(x: Any, targets: Any, steps: Any, lengths: Any, *_: Any) -> tuple[Any, Any]:
    """PyTorch lacks this, and so could not put the op in a graph."""
    states = 2 * max(lengths, default=0) + 1
    return x.new_empty(x.shape[1]), x.new_empty((x.shape[1], x.shape[0], states))


torch.library.register_fake("aten::_ctc_loss", _fake_results, allow_override=True)


def _log_sum(terms: Tensor, axis: int) -> Tensor:
    peak = terms.max([axis])
    peak = where(peak.equals(-math.inf), 0, peak)
    return ((terms - peak).exp().sum([axis]).log() + peak).squeeze(axis)


class _Lattice:
    def __init__(
        self, x: Tensor, targets: Tensor, steps: Sequence[int], lengths: Sequence[int], blank: int
    ) -> None:
        self.steps, counts = (x.like(each, I32).unsqueeze(1) for each in (steps, lengths))
        self.state, self.last = x.iota(2 * max(lengths, default=0) + 1), 2 * counts
        check_range(self.steps, "an input's length", 0, x.shape[0])
        if targets.rank == 2:
            check_range(counts, "a target's length", 0, targets.shape[1])
            starts = counts.positions(0, I32) * targets.shape[1]
        else:
            starts = counts.like([0, *itertools.accumulate(lengths)][:-1]).unsqueeze(1)
            check_range(starts + counts, "the targets' total length", 0, targets.size)
        is_label = (self.state & 1).equals(1) & (self.state < self.last)
        labels = targets.flatten().pad(0, 0, 1).take(0, starts + self.state / 2)
        self.labels = where(is_label, labels, blank)
        check_range(self.labels, "a label", 0, x.shape[2] - 1)
        self.places = self.labels.broadcast_to((x.shape[0], *self.labels.shape))
        #: The logarithm of each state's chance at each step.
        self.chances = where(self.state <= self.last, take_along(x, 2, self.places), -math.inf)

    def paths(self, backwards: bool = False) -> Tensor:
        """[step, batch, state] of the logarithmic sum over the paths from one end up to there."""
        count = self.chances.shape[0]

        def shifted(x: Tensor, by: int, fill: float) -> Tensor:
            start = by if backwards else 0
            return x.pad(1, by - start, start, fill).slice(1, start, start + x.shape[1])

        may_skip = shifted(self.labels, 2, -1).differs(self.labels)
        is_end = self.state >= self.last - 1 if backwards else self.state <= 1

        def advance(index: Tensor, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            (before,), step = state, count - 1 - index if backwards else index
            skipping = where(may_skip, shifted(before, 2, -math.inf), -math.inf)
            moving = shifted(before, 1, -math.inf)
            arriving = _log_sum(stack([before, moving, skipping], 0), 0)
            is_first = (self.steps - 1 if backwards else self.steps.like(0)).equals(step)
            arriving = where(is_first, where(is_end, before.like(0), -math.inf), arriving)
            now = where(self.steps > step, arriving + row(self.chances, step), -math.inf)
            return [now], [now]

        nothing = self.chances.like(-math.inf).broadcast_to(self.labels.shape)
        _, (table,) = scan(nothing.build, count, [nothing], advance)
        return table.reverse(0) if backwards else table


@aten("_ctc_loss.default")
def ctc_loss(
    x: Tensor,
    targets: Tensor,
    steps: Sequence[int],
    lengths: Sequence[int],
    blank: int,
    zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    lattice = _Lattice(x.widened(), targets, steps, lengths, blank)
    table = lattice.paths()
    at_end = table.positions(0, I32).equals(lattice.steps - 1) & (lattice.state >= lattice.last - 1)
    total = _log_sum(where(at_end, table, -math.inf).max([0], keep=False), 1)
    is_empty = (lattice.steps + lattice.last).equals(0).squeeze(1)
    return where(is_empty, 0, -total), table.transpose(1, 0, 2)


@aten("_ctc_loss_backward.default")
def ctc_loss_backward(
    gradient: Tensor,
    x: Tensor,
    targets: Tensor,
    steps: Sequence[int],
    lengths: Sequence[int],
    loss: Tensor,
    table: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    """As in PyTorch, it assumes that `x` comes from a log-softmax."""
    x, loss = x.widened(), loss.widened().unsqueeze(1)
    lattice = _Lattice(x, targets, steps, lengths, blank)
    through = table.widened().transpose(1, 0, 2) + lattice.paths(backwards=True)
    shares = where(lattice.state <= lattice.last, (through + loss - lattice.chances).exp(), 0)
    slopes = put_along(x.exp(), 2, lattice.places, -shares, ops.Add())
    counts, is_impossible = x.positions(0, I32) < lattice.steps, loss.equals(math.inf)
    slopes = slopes * gradient.widened().unsqueeze(1)
    return where(counts, where(is_impossible, 0 if zero_infinity else math.nan, slopes), 0)
