"""Reads the attributes of a composite, ours or a vendor's, that are ops or quantized types."""

from __future__ import annotations

import attrs

from xlapy.importers.stablehlo.site import Site
from xlapy.ir import Builder, ElementType, Op, QuantizedType, TensorType, ops
from xlapy.ir.ops.quantized_group import Pool
from xlapy.text.spelling import KIND, QUANTIZED_TYPE


def read_nested(site: Site, attribute: object) -> Op | QuantizedType | None:
    """None if the attribute is neither."""
    if not isinstance(attribute, dict) or KIND not in attribute:
        return None
    inner = site.with_attributes(attribute)
    return _type(inner) if attribute[KIND] == QUANTIZED_TYPE else _op(inner)


def read_quantized_op(site: Site, op_class: type[Op]) -> Op:
    if op_class is ops.QuantizeLinear:
        return ops.QuantizeLinear(_type(_member(site, "quantized")))
    output, entries = _type(_member(site, "output")), site.get("inputs", tuple)
    inputs = [_type(_member(site.with_attributes({"inputs": x}), "inputs")) for x in entries]
    has_rescale = site.op.attributes.get("rescale") is not None
    rescale = _member(site, "rescale").make(ops.Rescale) if has_rescale else None
    op = _op(_member(site, "op"))
    return ops.Quantized(op, inputs, output, site.get("divisor", float, 1.0), rescale)


def _member(site: Site, name: str) -> Site:
    return site.with_attributes(site.get(name, dict))


def _type(site: Site) -> QuantizedType:
    scales, limits = site.get("scales", tuple), site.ints("limits")
    site.require(all(type(each) is float for each in scales), "each scale must be a float")
    site.require(len(limits) == 2, "the limits must be two integers")
    elements = site.get("storage", ElementType), site.get("expressed", ElementType)
    axis = site.get("axis", int) if "axis" in site.op.attributes else None
    return QuantizedType(*elements, scales, site.ints("zero_points"), axis, limits)


def _own_name(op_class: type[Op], field: str) -> str:
    return field


def _is_plain(kind: type[Op]) -> bool:
    """Whether `Site.make` can check each of its fields."""
    plain = {"int", "float", "bool", "str", "ElementType", "TensorType", "tuple[int, ...]"}
    fields = (each for each in attrs.fields(kind) if each.init)
    return hasattr(kind, "result_type") and all(each.type in plain for each in fields)


def _op(site: Site) -> Op:
    name = site.get(KIND, str)
    kinds = [each for each in vars(ops).values() if isinstance(each, type) and issubclass(each, Op)]
    found = [x for x in kinds if vars(x).get("name") == name]
    site.require(bool(found), f"there is no op {name!r}")
    if not issubclass(found[0], Pool):
        # Attention checks its other fields itself.
        is_checked = found[0] is ops.Attention or _is_plain(found[0])
        site.require(is_checked, f"the op {name!r} cannot be an attribute")
        return site.make(found[0], _own_name)
    combiner, scalar = _op(_member(site, "body")), TensorType((), site.get("element", ElementType))
    body = Builder.trace((scalar, scalar), lambda build, *pair: build.apply(combiner, *pair))
    return site.make(found[0], _own_name, body=body)
