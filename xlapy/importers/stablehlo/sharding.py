"""Reads Shardy's meshes and shardings, and converts the body of a `shard_map` or `pmap`."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from xlapy.errors import LimitError, UnsupportedError, XlapyError
from xlapy.importers.stablehlo.site import Converted, Converter, Site
from xlapy.ir import TensorType, Tiling, Value, ops
from xlapy.text.syntax import Foreign, Source

_NAME = r'"(?:[^"\\]|\\.)*+"'
#: Each in Shardy's spelling, or in StableHLO's.
_MESH_AXIS = re.compile(rf"({_NAME})\s*(?:,\s*size\s*)?=\s*([0-9]{{1,9}})")
_DEVICE_IDS = re.compile(r"device_ids\s*=\s*(?:dense<)?\[([0-9,\s]*+)\]")
_AXIS_REFERENCE = re.compile(
    rf"(?:#stablehlo\.axis_ref)?<\s*name\s*=\s*({_NAME})"
    r"(?:\s*,\s*sub_axis_info\s*=\s*\(([0-9]{1,9})\)([0-9]{1,9}))?\s*>"
)
_MESH_GROUPS = re.compile(
    r"#stablehlo\.replica_group_mesh_axes<\s*mesh\s*=\s*"
    rf"(?:@(?P<name>[\w$.]+)|(?P<mesh>#(?:{_NAME}|[^\"])*?>))\s*,\s*"
    rf"axes\s*=\s*\[(?P<axes>(?:{_AXIS_REFERENCE.pattern}|[\s,])*+)\]\s*>"
)
_DIMENSION = re.compile(rf"\{{(?:{_NAME}|[\s,?])*+\}}")
_SHARDING = re.compile(
    rf"(?:#sdy\.sharding)?<\s*(?:@(?P<name>[\w$.]+)|mesh(?P<mesh><[^<>]*+>))\s*,\s*"
    rf"\[(?P<dimensions>(?:{_DIMENSION.pattern}|[\s,]|p[0-9]+)*+)\]"
    rf"(?:\s*,\s*replicated\s*=\s*{_DIMENSION.pattern})?\s*>"
)
_MAX_DEVICES, _MAX_MESH_AXES = 4096, 32


def read_tiling(source: Source, sharding: Any, only: Collection[str] | None = None) -> Tiling:
    """The tiling for an `#sdy.sharding`. It is whole along mesh axes that are not in `only`."""
    found = _SHARDING.fullmatch(sharding.text) if isinstance(sharding, Foreign) else None
    if found is None:
        raise UnsupportedError(f"the sharding {sharding} is not a plain split over mesh axes")
    names, devices = _read_mesh(source, found)
    dimensions = [re.findall(_NAME, each) for each in _DIMENSION.findall(found["dimensions"])]
    named = [name for dimension in dimensions for name in dimension]
    if len(set(named)) != len(named) or not set(named) <= set(names):
        raise XlapyError(f"the sharding {sharding} must name distinct axes of its mesh")
    splits = [[names.index(x) for x in each if only is None or x in only] for each in dimensions]
    counts = [math.prod(devices.shape[axis] for axis in axes) for axes in splits]
    used = [axis for axes in splits for axis in axes]
    order = [axis for axis in range(len(names)) if axis not in used] + used
    return Tiling(counts, sorted(devices.transpose(order).reshape(-1, math.prod(counts)).tolist()))


def read_mesh_groups(source: Source, groups: Foreign) -> list[list[int]]:
    """The processes that differ only along some axes of a mesh, the first axis varying slowest."""
    if (found := _MESH_GROUPS.fullmatch(groups.text)) is None:
        raise XlapyError(f"the replica groups {groups} are neither ids nor axes of a mesh")
    names, devices = _read_mesh(source, found)
    points = np.arange(devices.size)
    firsts, offsets = points, np.zeros(1, int)
    invalid = XlapyError(f"the replica groups {groups} must name distinct axes of their mesh")
    for name, before, size in _AXIS_REFERENCE.findall(found["axes"]):
        if name not in names:
            raise invalid
        # The sub-axis (m)k is the middle one when an axis is reshaped to (m, k, the rest).
        whole, *inner = devices.shape[names.index(name) :]
        before, size = int(before or 1), int(size or whole)
        if not before * size or whole % (before * size) or offsets.size * size > devices.size:
            raise invalid
        stride = whole // (before * size) * math.prod(inner)
        firsts = firsts[firsts // stride % size == 0]
        offsets = np.add.outer(offsets, stride * np.arange(size)).ravel()
    members = np.add.outer(firsts, offsets)
    if not np.array_equal(np.sort(members, None), points):
        raise invalid
    return list(devices.ravel()[members].tolist())


def _read_mesh(source: Source, found: re.Match[str]) -> tuple[list[str], np.ndarray[Any, Any]]:
    """The names of its axes, still quoted, and the process at each of its points."""
    if found["name"] and found["name"] not in source.meshes:
        raise XlapyError(f"the mesh @{found['name']} is not defined")
    text = found["mesh"] or source.meshes[found["name"]]
    axes = _MESH_AXIS.findall(text)
    shape = [int(size) for _, size in axes]
    count = math.prod(shape)
    if not 0 < count <= _MAX_DEVICES or len(shape) > _MAX_MESH_AXES:
        limits = f"1 to {_MAX_DEVICES} devices on at most {_MAX_MESH_AXES} axes"
        raise LimitError(f"a mesh must have {limits}")
    listed = _DEVICE_IDS.search(text) if axes else None
    ids = list(map(int, re.findall(r"[0-9]{1,9}", listed[1]))) if listed else list(range(count))
    if sorted(ids) != list(range(count)):
        raise XlapyError("the device_ids of a mesh must name each of its devices once")
    return [name for name, _ in axes], np.reshape(ids, shape)


def _manual_computation(site: Site, *operands: Value) -> Converted:
    """Outside the body, every process holds each tensor whole."""
    (body,), source = site.blocks(1), site.scope.translator.source
    manual = set(re.findall(_NAME, site.get("manual_axes", Foreign).text))

    def reshard(
        op_class: type[ops.Resharding], name: str, values: Collection[Value]
    ) -> list[Value]:
        shardings = site.get(name, tuple)
        site.require(len(shardings) == len(values), f"{name} must have one entry for each value")
        return [
            site.build.apply(op_class(read_tiling(source, sharding, manual)), value)
            if isinstance(value.any_type, TensorType)
            else value
            for value, sharding in zip(values, shardings)
        ]

    results = site.scope.inline(body, reshard(ops.Shard, "in_shardings", operands))
    return reshard(ops.Unshard, "out_shardings", results)


CONVERTERS: dict[str, Converter] = {"sdy.manual_computation": _manual_computation}
