"""Groups nodes into fusions, each of which a code generator runs as one kernel.

A node joins its consumer's fusion when that adds no real work. What decides it is how the fusion
reaches the node's elements: its `_Access`.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping

from attrs import define, evolve, field, frozen

from xlapy.ir import Builder, Function, Node, Value, ops
from xlapy.ir.graph import copy_node
from xlapy.ir.ops.interleaved import INTERLEAVED_DOTS
from xlapy.passes.demand import Bounds, Demand, find_demand
from xlapy.passes.extents import Prefix, reshaped
from xlapy.passes.packing import KnownSmall
from xlapy.passes.scans import is_recurrence
from xlapy.passes.unit_products import is_byte_product

#: Bounds the size of one kernel's code, and the cost of copying cheap nodes into many fusions.
MAX_FUSED_NODES = 192
#: The longest row that a kernel may read several times over, counting on it to stay in cache.
MAX_FUSED_ROW = 32768
_MAX_SWEEPS = 3
_LONG_ROW = 8
_WIDE_FACTOR = 128
#: Each reshape between two other moves can multiply the size of an index expression by the rank.
_MAX_RESHAPES = 4

_VIEWS = (ops.BroadcastInDim, ops.Reshape, ops.Transpose, ops.Slice, ops.Reverse, ops.Pad, ops.Iota)
_LOOKUPS = (ops.DynamicSlice, ops.Gather, ops.Take)
_CONTRACTIONS = (ops.DotGeneral, ops.Convolution, ops.PackedDot, *INTERLEAVED_DOTS)
_FOLDS = (ops.Reduce, ops.ReduceWindow)
_ROOTS_ONLY = (ops.Concatenate, ops.DynamicUpdateSlice, ops.Scatter, ops.Put)


class _Kind(enum.Enum):
    #: At the position of the result being computed.
    ALIGNED = enum.auto()
    #: Along each row in turn, by a reduction of the last axis.
    SWEEP = enum.auto()
    #: One element for each row, which stays put while the kernel moves along the row.
    ROW = enum.auto()
    #: Each element at most once, in some other order.
    ONCE = enum.auto()
    REPEATED = enum.auto()
    #: Repeated by a convolution or a product of bytes, which is fast only on contiguous runs.
    WINDOWED = enum.auto()


@frozen(cache_hash=True)
class _Access:
    kind: _Kind
    #: Tells apart the routes to one value, each of which computes it again.
    route: tuple[Node, int, _Access] | None = None
    row_length: int = 0
    #: How many reshapes the route has passed since its first move.
    reshapes: int = 0


@define(eq=False)
class _Group:
    root: Node
    members: list[Node] = field(factory=list)
    kind: str = "loop"
    #: What its members read and do not compute, but for splats, which always join it.
    inputs: set[Value] = field(factory=set)

    def inputs_with(self, node: Node) -> set[Value]:
        read = (x for x in node.operands if not _is_splat(x.node))
        return self.inputs.difference(node.results).union(read)


def fuse(function: Function, *, max_inputs: int | None = None) -> Function:
    """Replace every run of fusible nodes, in loop and branch bodies too, by a `Fusion`.

    `Mask` and `Live` ops move into the fusions whose loops they shorten. For a device that limits a
    kernel's arguments, no fusion grows to read more than `max_inputs` tensors, lengths aside.
    """
    demand = find_demand(function)
    function = demand.function
    groups, kept = _plan(demand, max_inputs)
    build = Builder(function.name)
    build.parameters.extend(function.parameters)
    current = {parameter: parameter for parameter in function.parameters}
    for node in function.nodes:
        if node not in kept:
            continue
        op, operands = node.op, node.operands
        if node in groups and (len(groups[node].members) > 1 or _is_bounded(node, demand)):
            op, operands = _outline(groups[node], demand)
        elif isinstance(op, ops.While | ops.Case):
            op = op.with_regions([fuse(region, max_inputs=max_inputs) for region in op.regions])
        build.location = node.location
        current.update(zip(node.results, build.apply_all(op, *[current[x] for x in operands])))
    return build.finish(*[current[result] for result in function.results])


def _plan(demand: Demand, max_inputs: int | None) -> tuple[dict[Node, _Group], set[Node]]:
    """The group that each root heads, and the nodes whose results go to memory."""
    function = demand.function
    stored = {*function.results, *demand.scalars}
    wanted: dict[Value, dict[_Group, set[_Access]]] = defaultdict(lambda: defaultdict(set))
    groups: dict[Node, _Group] = {}
    kept: set[Node] = set()
    users = function.users()

    def has_room(group: _Group, node: Node) -> bool:
        # A root may start with more, as a concatenation does, whose pieces are separate kernels.
        return not max_inputs or len(group.inputs_with(node)) <= max(max_inputs, len(group.inputs))

    def join(group: _Group, node: Node, accesses: set[_Access]) -> None:
        group.members.append(node)
        if max_inputs:
            group.inputs = group.inputs_with(node)
        if isinstance(node.op, (*_CONTRACTIONS, *_FOLDS)):
            group.kind = "contraction" if isinstance(node.op, _CONTRACTIONS) else "reduction"
        updated = node.op.updated_operands(len(node.operands))
        for slot, operand in enumerate(node.operands):
            if slot in updated:
                stored.add(operand)
            else:
                wanted[operand][group].update(_through(node, slot, each) for each in accesses)

    for node in reversed(function.nodes):
        must_store = node.op.has_effects or not stored.isdisjoint(node.results)
        for result in node.results:
            consumers = wanted.pop(result, {})
            shareable = (
                _is_cheap(node)
                or _takes_long_rows(node)
                or _centres(node, users)
                or (len(consumers) == 1 and not must_store)
            )
            for group, accesses in consumers.items():
                if (
                    shareable
                    and _may_join(group, node, accesses)
                    and not _outruns(group, node, demand)
                    and has_room(group, node)
                ):
                    join(group, node, accesses)
                else:
                    must_store = True
        if not must_store:
            continue
        kept.add(node)
        if _may_be_root(node):
            groups[node] = _Group(node)
            join(
                groups[node],
                node,
                {_Access(_Kind.ALIGNED, row_length=_row_length(node.type.shape))},
            )
        else:
            stored.update(node.operands)
    return groups, kept


def _row_length(shape: tuple[int, ...]) -> int:
    return shape[-1] if shape else 1


def _is_cheap(node: Node) -> bool:
    """Whether computing it again in each consumer costs no more than reading it."""
    if isinstance(node.op, KnownSmall):
        return True
    if isinstance(node.op, ops.Elementwise):
        return node.type.size == 1 and not any(each.is_float for each in node.elements)
    return isinstance(node.op, _VIEWS) or _is_splat(node)


def _is_splat(node: Node) -> bool:
    node = node.operands[0].node if isinstance(node.op, ops.BroadcastInDim) else node
    return isinstance(node.op, ops.Constant) and node.type.size == 1


def _takes_long_rows(node: Node) -> bool:
    """Looking each row up again in each consumer costs less than copying it once."""
    return isinstance(node.op, ops.Take) and node.type.shape[-1] >= _LONG_ROW


def _centres(node: Node, users: Mapping[Value, list[Node]]) -> bool:
    """Subtracting a mean again costs less than storing the result, if the operand is stored."""
    if not isinstance(node.op, ops.Subtract):
        return False
    tensor, mean = node.operands
    while isinstance(mean.op, ops.Transpose):
        mean = mean.operands[0]
    is_stored = isinstance(tensor.op, ops.Placeholder) or len(users[tensor]) > 1
    return is_stored and isinstance(mean.op, ops.BroadcastInDim)


def _may_be_root(node: Node) -> bool:
    fusible = (ops.Elementwise, *_VIEWS, *_LOOKUPS, *_CONTRACTIONS, *_FOLDS, *_ROOTS_ONLY)
    # A reshape of stored data is a view, and needs no kernel.
    return isinstance(node.op, (*fusible, ops.Attention)) and not isinstance(node.op, ops.Reshape)


def _may_join(group: _Group, node: Node, accesses: set[_Access]) -> bool:
    op, kinds = node.op, {access.kind for access in accesses}
    if len(node.results) != 1 or is_recurrence(node) or _reads_what_is_updated(node, group.root):
        return False
    # A scalar constant adds no operand to the fusion, so it needs no room.
    if isinstance(op, ops.Constant):
        return node.type.size == 1
    if len(group.members) >= MAX_FUSED_NODES or len(accesses) > 2 * MAX_FUSED_NODES:
        return False
    if _Kind.WINDOWED in kinds and _breaks_windows(node):
        return False
    if isinstance(op, ops.Reshape) and any(each.reshapes >= _MAX_RESHAPES for each in accesses):
        return False
    if isinstance(op, ops.Transpose) and any(map(_is_merged_factor, accesses)):
        return False
    if _is_cheap(node):
        return True
    if isinstance(op, (*_CONTRACTIONS, *_FOLDS)):
        if kinds == {_Kind.ALIGNED}:
            return group.kind == "loop"
        lengths = {access.row_length for access in accesses}
        in_row = kinds == {_Kind.ROW} and lengths == {_swept_length(node)}
        return in_row and group.kind != "contraction" and max(lengths) <= MAX_FUSED_ROW
    if not isinstance(op, (ops.Elementwise, *_LOOKUPS)) or kinds & {_Kind.REPEATED, _Kind.WINDOWED}:
        return False
    return len(accesses) == 1 or (
        kinds <= {_Kind.ALIGNED, _Kind.SWEEP} and len(accesses) <= _MAX_SWEEPS
    )


def _outruns(group: _Group, node: Node, demand: Demand) -> bool:
    """Whether the group's kernel would compute a product in the padding, only to mask it."""
    if not isinstance(node.op, _CONTRACTIONS) or not (own := demand.needed.get(node.result)):
        return False
    return bool(own.keys() - _prefix_over(node, group.root, demand).keys())


def _prefix_over(space: Node, root: Node, demand: Demand) -> Prefix:
    """What is needed of a group's results, in the shape of a member that is aligned with them."""
    if isinstance(root.op, _ROOTS_ONLY):
        return {}
    return reshaped(demand.needed.get(root.results[0], {}), root.type.shape, space.type.shape)


def _is_merged_factor(access: _Access) -> bool:
    """Whether a large product of two variables reads it through a reshape, as in training.

    Each of the many blocks would take the merged axes apart again.
    """
    if not (access.route and access.reshapes):
        return False
    product = access.route[0]
    if not isinstance(product.op, ops.DotGeneral) or product.op.lhs_batch:
        return False
    source = rhs = product.operands[1]
    while isinstance(source.op, (*_VIEWS, ops.Convert)) and source.operands:
        source = source.operands[0]
    return min(rhs.shape, default=0) >= _WIDE_FACTOR and not isinstance(source.op, ops.Constant)


def _breaks_windows(node: Node) -> bool:
    if isinstance(node.op, ops.Transpose):
        # A view of a constant is how packed weights say where their elements lie.
        packed = isinstance(node.operands[0].op, ops.Constant)
        return not packed and node.op.permutation[-1:] != (node.type.rank - 1,)
    return isinstance(node.op, ops.Pad)


def _reads_what_is_updated(node: Node, root: Node) -> bool:
    """Such a node must run before the update, or the whole tensor would be copied for it."""

    def memory(value: Value) -> Value:
        return value.operands[0] if isinstance(value.op, ops.Reshape) else value

    updated = [memory(root.operands[at]) for at in root.op.updated_operands(len(root.operands))]
    reads = () if isinstance(node.op, ops.Reshape) else node.operands
    return bool(updated) and any(memory(operand) in updated for operand in reads)


def _swept_length(node: Node) -> int:
    """The length of the rows that a node reduces, or 0 if it does something else."""
    if not isinstance(node.op, ops.Reduce):
        return 0
    shape = node.operands[0].shape
    return shape[-1] if node.op.axes == (len(shape) - 1,) else 0


def _through(node: Node, slot: int, access: _Access) -> _Access:
    """How a fusion reaches one of a node's operands, given how it reaches the node."""
    op, operand, route = node.op, node.operands[slot], (node, slot, access)
    if isinstance(op, ops.Reshape) and access.route and access.kind is not _Kind.SWEEP:
        return evolve(access, reshapes=access.reshapes + 1)
    if isinstance(op, ops.Elementwise | ops.Reshape):
        return access
    if isinstance(op, ops.BroadcastInDim) and op.axes == tuple(sorted(op.axes)):
        if operand.type.size == node.type.size:
            return access
        length = _row_length(op.shape)
        along_rows = operand.type.size * length == node.type.size and (
            op.axes[-1:] != (len(op.shape) - 1,) or operand.shape[-1] == 1
        )
        moves_along_rows = access.kind in (_Kind.ALIGNED, _Kind.SWEEP)
        if along_rows and moves_along_rows and access.row_length == length:
            return _Access(_Kind.ROW, row_length=length)
    in_runs = isinstance(op, ops.Convolution) or (slot == 0 and is_byte_product(node))
    if access.kind is _Kind.WINDOWED or in_runs:
        return _Access(_Kind.WINDOWED, route, reshapes=access.reshapes)
    if access.kind is _Kind.REPEATED or _rereads(node, slot):
        return _Access(_Kind.REPEATED, route, reshapes=access.reshapes)
    if _swept_length(node) and access.kind in (_Kind.ALIGNED, _Kind.ROW):
        return _Access(_Kind.SWEEP, (node, 0, access), _swept_length(node))
    return _Access(_Kind.ONCE, route, reshapes=access.reshapes)


def _rereads(node: Node, slot: int) -> bool:
    op, size = node.op, node.operands[slot].type.size
    if isinstance(op, ops.BroadcastInDim):
        return size < node.type.size
    if isinstance(op, ops.Reduce) or is_recurrence(node):
        return slot >= len(node.results)
    if isinstance(op, ops.Scatter | ops.Put):
        return slot == len(node.results)
    if isinstance(op, ops.DynamicUpdateSlice):
        return slot > 1
    if isinstance(op, ops.Pad | ops.DynamicSlice):
        return slot > 0
    return isinstance(op, (ops.Gather, ops.Take, ops.ReduceWindow, ops.Attention, *_CONTRACTIONS))


def _is_bounded(node: Node, demand: Demand) -> bool:
    if isinstance(node.op, _ROOTS_ONLY):
        return bool(demand.copied.get(node))
    return node in demand.stops or bool(demand.needed.get(node.results[0]))


def _outline(group: _Group, demand: Demand) -> tuple[ops.Fusion, tuple[Value, ...]]:
    build = Builder("fused")
    inner: dict[Value, Value] = {}
    operands: list[Value] = []

    def arguments(node: Node) -> Iterator[Value]:
        updated = node.op.updated_operands(len(node.operands))
        for slot, operand in enumerate(node.operands):
            # An operand that is updated in place gets a parameter that nothing else reads.
            if slot in updated or operand not in inner:
                operands.append(operand)
                parameter = build.parameter(operand.type)
                yield parameter if slot in updated else inner.setdefault(operand, parameter)
            else:
                yield inner[operand]

    def read(length: Value) -> Value:
        if length not in inner:
            operands.append(length)
            inner[length] = build.parameter(length.type)
        return inner[length]

    # The kernel runs over the shape of its product, if it has one.
    root, bounds = group.root, Bounds(build, read)
    space = next((x for x in group.members if isinstance(x.op, _CONTRACTIONS)), root)
    prefix = _prefix_over(space, root, demand)
    for node in _in_order_of_use(group):
        build.location = node.location
        given = bounds.masked(list(arguments(node)), demand.stops.get(node, ()))
        for slot, copied in demand.copied.get(node, {}).items():
            given[slot] = bounds.live(given[slot], copied)
        build.nodes.append(copy_node(node, tuple(given), node.location))
        results = build.nodes[-1].results
        inner.update(
            zip(node.results, [bounds.live(x, prefix) if node is space else x for x in results])
        )
    body = build.finish(*[inner[result] for result in group.root.results])
    return ops.Fusion(group.kind, body), tuple(operands)


def _in_order_of_use(group: _Group) -> Iterator[Node]:
    """Depth first from the root, so that repeated layers give equal fusions, and share a kernel.

    In the graph's order, what the layers share comes earlier in the others than in the first.
    """
    unseen, pending = set(group.members), [(group.root, False)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            yield node
        elif node in unseen:
            unseen.remove(node)
            pending.append((node, True))
            pending.extend((operand.node, False) for operand in reversed(node.operands))
