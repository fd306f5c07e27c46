"""Rewrites for where JAX counts on what XLA does rather than on what StableHLO says."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.ir import I32, Builder, Function, Node, TensorType, Value, ops
from xlapy.passes.rebuild import Rebuilder, bottom_up

#: Ends the target of a callback that runs once for all devices, not once on each.
ONCE = ".once"


def as_xla_runs_it(function: Function, processes: int) -> Function:
    """Not a `rewrite`, which would offer each wrapped node to its rule again."""

    def wrap_nodes(body: Function) -> Function:
        build = Rebuilder(body)
        for node in body.nodes:
            build.location, op = node.location, node.op
            operands = list(build.current(node.operands))
            if isinstance(op, ops.CustomCall) and op.target.endswith(ONCE) and processes > 1:
                build.bind(node.results, _call_on_first_device(build, node, operands))
            else:
                build.keep(node)
        return build.done()

    return bottom_up(function, wrap_nodes)


def _call_on_first_device(
    build: Builder, node: Node, operands: Sequence[Value]
) -> tuple[Value, ...]:
    def call(inner: Builder, *given: Value) -> Sequence[Value]:
        inner.location = node.location
        return inner.apply_all(node.op, *given)

    def skip(inner: Builder, *given: Value) -> Sequence[Value]:
        return [
            inner.full(each, 0) if isinstance(each, TensorType) else inner.apply(ops.AfterAll())
            for each in node.result_types
        ]

    branches = [Builder.trace(node.operand_types, branch) for branch in (call, skip)]
    process = build.convert(build.apply(ops.PartitionId()), I32)
    share = ops.CollectiveBroadcast(channel_id=1)
    return tuple(
        build.apply(share, each) if isinstance(each.any_type, TensorType) else each
        for each in build.apply_all(ops.Case(branches), process, *operands)
    )
