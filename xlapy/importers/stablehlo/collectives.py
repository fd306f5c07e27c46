"""Converters for the ops by which processes communicate."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from xlapy.errors import UnsupportedError
from xlapy.importers.stablehlo.core import promote
from xlapy.importers.stablehlo.sharding import read_mesh_groups
from xlapy.importers.stablehlo.site import Converted, Converter, Site
from xlapy.ir import I32, Value, ops
from xlapy.text.syntax import Foreign

_HANDLE = re.compile(r"handle\s*=\s*(-?[0-9]{1,18})")
_MAX_IDS = 4096
#: Fills out the rows of groups of different sizes.
_PADDING = -1


def _channel(site: Site) -> int:
    handle = site.op.attributes.get("channel_handle")
    if handle is None:
        return 0
    found = _HANDLE.search(handle.text) if isinstance(handle, Foreign) else None
    site.require(found is not None, "channel_handle must be a #stablehlo.channel_handle")
    return int(found[1]) if found else 0


def _id_rows(site: Site, name: str) -> list[list[int]]:
    if isinstance(groups := site.op.attributes.get(name), Foreign) and name == "replica_groups":
        return read_mesh_groups(site.scope.translator.source, groups)
    dense = site.dense(name)
    valid = dense.type.rank == 2 and dense.type.element.is_integer
    small = max(dense.type.size, *dense.type.shape, 0) <= _MAX_IDS
    site.require(valid and small, f"{name} must be a matrix of at most {_MAX_IDS} ids")
    rows = np.broadcast_to(dense.array, dense.type.shape).tolist()
    return [[each for each in row if each != _PADDING] for row in rows]


def _grouping(site: Site, *, may_be_global: bool = False) -> dict[str, Any]:
    fields = {"replica_groups": _id_rows(site, "replica_groups"), "channel_id": _channel(site)}
    if may_be_global:
        fields["use_global_device_ids"] = "use_global_device_ids" in site.op.attributes
    return fields


def _group_size(site: Site, operand: Value, axis: int) -> int:
    """Only the types say how many partitions a group spans."""
    shapes = (operand.shape, site.result_type.shape)
    site.require(all(0 <= axis < len(shape) for shape in shapes), f"there is no axis {axis} (C1)")
    smaller, larger = sorted(shape[axis] for shape in shapes)
    return larger // smaller if smaller else len([*_id_rows(site, "replica_groups"), [0]][0])


def _reducing(op_class: type[ops.AllReduce]) -> Converter:
    def convert(site: Site, *operands: Value) -> Converted:
        body = site.body()
        op = op_class(body, **_grouping(site, may_be_global=True))
        return site.build.apply_all(op, *[promote(site, [each], body)[0] for each in operands])

    return convert


def _reduce_scatter(site: Site, operand: Value) -> Converted:
    body, axis = site.body(), site.get("scatter_dimension", int)
    count = _group_size(site, operand, axis)
    op = ops.ReduceScatter(body, axis, count, **_grouping(site, may_be_global=True))
    return site.build.apply_all(op, *promote(site, [operand], body))


def _all_gather(site: Site, first: Value, *others: Value) -> Converted:
    axis, operands = site.get("all_gather_dim", int), (first, *others)
    count = _group_size(site, operands[-1], axis)
    op = ops.AllGather(axis, count, **_grouping(site, may_be_global=True))
    return site.build.apply_all(op, *operands)


def _all_to_all(site: Site, *operands: Value) -> Converted:
    names = ("split_dimension", "concat_dimension", "split_count")
    op = ops.AllToAll(*[site.get(name, int) for name in names], **_grouping(site))
    return site.build.apply_all(op, *operands)


def _permute(site: Site, operand: Value) -> Converted:
    op = ops.CollectivePermute(_id_rows(site, "source_target_pairs"), channel_id=_channel(site))
    return site.build.apply_all(op, operand)


def _broadcast(site: Site, first: Value, *others: Value) -> Converted:
    build, op = site.build, ops.CollectiveBroadcast(**_grouping(site))
    if "has_dynamic_root" not in site.op.attributes:
        return build.apply_all(op, first, *others)
    # Each member broadcasts in turn, and the last operand says whose data each result keeps.
    *data, roots = first, *others
    site.require(roots.type.shape == (len(data),), "it needs one root for each operand")
    site.require(bool(op.replica_groups), "a dynamic root needs replica_groups")
    results = build.apply_all(op, *data)
    for root in range(1, max(map(len, op.replica_groups))):
        rotated = [group[root:] + group[:root] for group in op.replica_groups]
        turn = ops.CollectiveBroadcast(replica_groups=rotated, channel_id=op.channel_id)
        is_root = build.compare("EQ", build.convert(roots, I32), root)
        flags = [
            build.reshape(build.slice_axis(is_root, 0, k, k + 1), ()) for k in range(len(data))
        ]
        results = tuple(
            build.select(build.broadcast_to(flag, sent.shape), sent, held)
            for flag, sent, held in zip(flags, build.apply_all(turn, *data), results)
        )
    return results


def _message_channel(site: Site) -> int:
    if "source_target_pairs" in site.op.attributes:
        problem = "source_target_pairs is not supported: use collective_permute"
        raise UnsupportedError(f"{site.op.name}: {problem}")
    return _channel(site)


def _send(site: Site, *operands: Value) -> Converted:
    return site.build.apply_all(ops.Send(_message_channel(site)), *operands)


def _recv(site: Site, token: Value) -> Converted:
    return site.build.apply_all(ops.Recv(_message_channel(site), site.result_types()[:-1]), token)


CONVERTERS: dict[str, Converter] = {
    "stablehlo.all_gather": _all_gather,
    "stablehlo.all_reduce": _reducing(ops.AllReduce),
    "stablehlo.all_to_all": _all_to_all,
    "stablehlo.collective_broadcast": _broadcast,
    "stablehlo.collective_permute": _permute,
    "stablehlo.collective_reduce": _reducing(ops.CollectiveReduce),
    "stablehlo.recv": _recv,
    "stablehlo.reduce_scatter": _reduce_scatter,
    "stablehlo.send": _send,
}
