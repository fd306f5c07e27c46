"""Lays out the operands of products for a register-tiled kernel, at compile time where it can."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from attrs import evolve, frozen

from xlapy.ir import (
    Array,
    Builder,
    ElementType,
    Function,
    Node,
    Op,
    Value,
    aligned_empty,
    derive_weights,
    ops,
)
from xlapy.ir.mapping import CHUNK_BYTES, evict, populate
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.rebuild import Rebuilder, bottom_up
from xlapy.passes.rewrite import rewrite
from xlapy.threads import map_copies

T = TypeVar("T")

#: Smaller weights stay in cache whatever their layout.
_MIN_PACKED_ELEMENTS = 1024
#: A convolution reads its weights where they lie, so even a few must be in the right order.
_MIN_PACKED_TAPS = 32

#: Given an element type and a number of columns, how many columns make a panel.
PanelWidth = Callable[[ElementType, int], int]


@frozen
class KnownSmall(ops.Convert):
    """Converts integers to their own type, to tell a schedule that none is beyond ±`limit`."""

    name = "convert"

    limit: int


class UnitPanels(NamedTuple):
    """How a matrix unit reads weights."""

    width: int
    #: The steps of depth that lie together.
    together: int
    #: The bound on their magnitude that it relies on, if any.
    limit: int | None


def pack_weights(
    function: Function,
    panel_width: PanelWidth,
    *,
    unit_panels: Callable[[Node, int], UnitPanels | None] | None = None,
) -> Function:
    """Store each constant right factor as panels of columns, each contiguous down the depth.

    The graph keeps its meaning: views turn the panels back into the factor, and then fuse with
    the product into an index map that the schedule recognises. `unit_panels` is given each product
    and its number of columns, and answers for those that a matrix unit takes.
    """
    done: set[Value] = set()

    def pack(node: Node, build: Builder) -> Value | None:
        if not isinstance(node.op, ops.DotGeneral | ops.Convolution) or node.operands[1] in done:
            return None
        op, (lhs, rhs) = node.op, node.operands
        weights = known_array(rhs)
        least = _MIN_PACKED_ELEMENTS if isinstance(op, ops.DotGeneral) else _MIN_PACKED_TAPS
        if weights is None or weights.size < least:
            return None
        if isinstance(op, ops.DotGeneral):
            free = op.rhs_free(weights.ndim)
            if op.rhs_batch or len(free) != 1 or not op.rhs_contracting:
                return None
            rhs = build.transpose(rhs, (*op.rhs_contracting, *free))
            op = evolve(op, rhs_contracting=range(weights.ndim - 1))
        elif op.kernel_axes[0] != weights.ndim - 1:
            return None
        columns = rhs.shape[-1]
        grouped = (
            isinstance(op, ops.Convolution) and op.feature_group_count * op.batch_group_count > 1
        )
        width = columns if grouped else panel_width(rhs.element, columns)
        widening = 1 if op.element.is_float else op.element.itemsize // rhs.element.itemsize
        together = widening if widening > 1 and rhs.shape[-2] % widening == 0 and not grouped else 1
        limit = None
        for_unit = unit_panels(node, columns) if unit_panels and not grouped else None
        if for_unit and rhs.shape[-2] % for_unit.together == 0:
            width, together, limit = for_unit
        view = as_panels(build, rhs, width, together)
        if limit is not None:
            view = build.apply(KnownSmall(view.element, limit), view)
        done.add(view)
        return build.apply(op, lhs, view)

    return eliminate_dead_code(bottom_up(function, partial(_replace_products, pack)))


def map_products(work: Callable[[Node], T], function: Function) -> dict[Node, T]:
    """`work` for each dot and convolution, on several threads if their weights are large."""
    products = [x for x in function.nodes if isinstance(x.op, ops.DotGeneral | ops.Convolution)]
    arrays = (_constant_behind(operand)[0] for node in products for operand in node.operands)
    nbytes = sum(each.nbytes for each in arrays if each is not None)
    return dict(zip(products, map_copies(work, products, nbytes)))


def _replace_products(
    rule: Callable[[Node, Builder], Value | None], function: Function
) -> Function:
    def draft(node: Node) -> tuple[Value | None, list[Node]]:
        own = Builder(location=node.location)
        return rule(node, own), own.nodes

    build, drafts = Rebuilder(function), map_products(draft, function)
    for node in function.nodes:
        value, made = drafts.get(node, (None, []))
        for each in made if value else [node]:
            build.keep(each)
        if value:
            build.bind(node.results, build.current([value]))
    return build.done()


def _constant_behind(value: Value) -> tuple[Array | None, tuple[Op, ...]]:
    """A constant's array, and the rearrangements that make `value` of it."""
    views: tuple[Op, ...] = ()
    while isinstance(value.op, ops.Reshape | ops.Transpose | ops.Reverse):
        views, value = (value.op, *views), value.operands[0]
    return value.op.value if isinstance(value.op, ops.Constant) else None, views


def _viewed(array: Array, views: Sequence[Op]) -> Array:
    for view in views:
        array = view.evaluate(array)
    return array


def known_array(value: Value) -> Array | None:
    """The array behind a constant, or behind a few rearrangements of one."""
    array, views = _constant_behind(value)
    return None if array is None else _viewed(array, views)


def derive_from(
    weights: Value, how: Hashable, make: Callable[[Array], Array], resident: bool = False
) -> Array:
    """`make(known_array(weights))`, computed once for all the shapes of a model."""
    source, views = _constant_behind(weights)
    assert source is not None
    return derive_weights(
        source, (views, how), lambda: make(_viewed(source, views)), resident=resident
    )


def largest_magnitude(weights: Value) -> float:
    """Of known integers. For anything else it is infinite."""
    array, _ = _constant_behind(weights)
    if array is None or not (weights.element.is_integer and array.size):
        return math.inf

    def measure() -> Array:
        ends = np.array([array.min(), array.max()], np.float64)
        evict(array)
        return ends

    return float(np.abs(derive_weights(array, "range", measure)).max())


def _panels(weights: Array, width: int, together: int) -> Array:
    """[panel, *depth, column, step], with `together` steps of depth side by side."""
    *depth, columns = weights.shape
    grouped = weights.reshape(*depth[:-1], -1, together, columns).swapaxes(-1, -2)
    count, rows = math.ceil(columns / width), len(grouped)
    panels = aligned_empty((count, *grouped.shape[:-2], width, together), weights.dtype)
    populate(panels)
    # In blocks that lie together in the source, so that little of it is in memory at once.
    block_rows, block_panels = rows, count
    blocks = math.ceil(weights.nbytes / CHUNK_BYTES)
    if weights.strides[-1] == max(weights.strides):
        block_panels = math.ceil(count / blocks)
    else:
        block_rows = math.ceil(rows / blocks)
    for row, first in itertools.product(range(0, rows, block_rows), range(0, count, block_panels)):
        last, band = first + block_panels, slice(row, row + block_rows)
        _fill_panels(panels[first:last, band], grouped[band, ..., first * width : last * width, :])
        evict(weights)
    return panels


def _fill_panels(panels: Array, block: Array) -> None:
    """From [*depth, column, step]. Zeros fill what is left of the last panel."""
    *depth, width, together = panels.shape[1:]
    whole, rest = divmod(block.shape[-2], width)
    split = block[..., : whole * width, :].reshape(*depth, whole, width, together)
    panels[:whole] = np.moveaxis(split, -3, 0)
    if rest:
        panels[whole, ..., :rest, :], panels[whole, ..., rest:, :] = block[..., -rest:, :], 0


def as_panels(build: Builder, weights: Value, width: int, together: int) -> Value:
    """The constant `weights`, as a view of its panels."""
    *depth, columns = weights.shape
    arrange = partial(_panels, width=width, together=together)
    panels = derive_from(weights, ("panels", width, together), arrange, resident=True)
    last = len(depth)
    beside = build.transpose(build.constant(panels), (*range(1, last + 1), last + 2, 0, last + 1))
    return build.slice_axis(build.reshape(beside, (*depth, len(panels) * width)), last, 0, columns)


def pad_images(function: Function) -> Function:
    """Write a convolution's padding out once, so that its kernel reads windows where they lie."""

    def pad(node: Node, build: Builder) -> Value | None:
        op = node.op
        if not isinstance(op, ops.Convolution) or not any(op.padding_low + op.padding_high):
            return None
        image, weights = node.operands
        low, high = [0] * image.type.rank, [0] * image.type.rank
        for axis, before, after in zip(op.input_axes[2:], op.padding_low, op.padding_high):
            low[axis], high[axis] = before, after
        modest = all(
            min(ends) >= 0 and sum(ends) <= 2 * n for n, *ends in zip(image.shape, low, high)
        )
        # With few features to a group, the copy would cost as much as the products. But where
        # vectors run along the rows, each would need a mask.
        features = weights.shape[op.kernel_axes[0]] // op.feature_group_count
        repays = features >= 8 or op.input_axes[1] != image.type.rank - 1
        if not modest or not repays or any(step != 1 for step in op.lhs_dilation):
            return None
        none = [0] * len(op.padding_low)
        unpadded = evolve(op, padding_low=none, padding_high=none)
        return build.apply(unpadded, build.pad(image, 0, low, high), weights)

    return rewrite(function, [pad])
