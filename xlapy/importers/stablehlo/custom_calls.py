"""Converts the custom calls whose meaning is known. Any other stays a `CustomCall`."""

from __future__ import annotations

import re

from attrs import evolve

from xlapy.errors import XlapyError
from xlapy.importers.stablehlo import chlo, core, dynamic, factorizations
from xlapy.importers.stablehlo.frozen_attributes import freeze
from xlapy.importers.stablehlo.scope import run_converter
from xlapy.importers.stablehlo.site import Converted, Converter, Site
from xlapy.ir import I32, TensorType, Value, ops
from xlapy.text.syntax import Variable

#: Hints for sharding, layout and placement, none of which changes a value.
_IDENTITIES = (
    "AssumeGatherIndicesInBound",
    "LayoutConstraint",
    "MoveToDevice",
    "MoveToHost",
    "Sharding",
    "annotate_device_placement",
    "xla.sdy.FuncResultSharding",
)
_MESSAGE_FIELD = re.compile(r"\{([0-9]{1,3})\}")


def _custom_call(site: Site, *operands: Value) -> Converted:
    target, attributes = site.get("call_target_name", str), site.op.attributes
    site, operands = _apply_shape_operands(site, operands)
    config = attributes.get("backend_config", "")
    config = attributes.get("mhlo.backend_config", config) if config == "" else config
    converter = None if "xlapy.opaque" in attributes else _known_target(target)
    if converter is None:
        effects = site.get("has_side_effect", bool, False)
        op = ops.CustomCall(target, site.result_types(), effects, freeze(config))
        return site.build.apply_all(op, *operands)
    merged = dict(attributes)
    for options in (config, attributes.get("mhlo.attributes")):
        merged.update(options if isinstance(options, dict) else {})
    inner = Site(site.scope, evolve(site.op, name=target, attributes=merged))
    return run_converter(converter, inner, operands)


def _known_target(target: str) -> Converter | None:
    if target.startswith("mhlo.") and target not in _TARGETS:
        return chlo.WRAPPED.get(f"chlo.{target.removeprefix('mhlo.')}")
    return _TARGETS.get(target)


def _apply_shape_operands(
    site: Site, operands: tuple[Value, ...]
) -> tuple[Site, tuple[Value, ...]]:
    """With open sizes, JAX passes the shape of each result as an extra operand."""
    indices = site.ints("indices_of_shape_operands", ())
    if not indices:
        return site, operands
    valid = len(indices) == len(site.op.results) and all(0 <= i < len(operands) for i in indices)
    site.require(valid, "indices_of_shape_operands must name one operand for each result")
    sites = [Site(site.scope, evolve(site.op, results=(each,))) for each in site.op.results]
    results = tuple(Variable(x.type_with_shape(operands[at])) for x, at in zip(sites, indices))
    kept = tuple(operand for index, operand in enumerate(operands) if index not in indices)
    return Site(site.scope, evolve(site.op, results=results)), kept


def _shape_assertion(site: Site, holds: Value, *details: Value) -> Converted:
    site.require(holds.element.is_bool, "the condition must be boolean")
    site.require(holds.type.size == 1, "the condition must be one boolean")
    if site.known_ints(site.build.convert(holds, I32), "the condition")[0]:
        return ()
    values = dict(enumerate(x for each in details for x in site.known_ints(each, "a size")))
    message = site.get("error_message", str, "a shape assertion failed")
    raise XlapyError(_MESSAGE_FIELD.sub(lambda m: str(values.get(int(m[1]), m[0])), message))


def _top_k(site: Site, operand: Value) -> Converted:
    site.require(site.get("largest", bool, True), "only the largest elements can be taken")
    return site.build.apply_all(site.make(ops.TopK), operand)


def _approximate_top_k(site: Site, keys: Value, indices: Value, *rest: Value) -> Converted:
    """The exact answer, which meets any recall target."""
    axis, result = site.get("reduction_dim", int), site.result_type
    site.require(0 <= axis < result.rank, "reduction_dim is out of range")
    comparator = site.scope.scalar_function(site.callee("called_computations"))
    ordered = site.build.apply_all(ops.Sort(axis, comparator), keys, indices)
    return [site.build.slice_axis(each, axis, 0, result.shape[axis]) for each in ordered]


def _allocate(site: Site) -> Value:
    return site.build.full(site.result_type, 0)


def _lapack_flag(site: Site, name: str) -> str:
    return chr(site.get(name, int) % 128)


def _lapack_cholesky(site: Site, matrix: Value) -> Converted:
    """Gives (factor, status). JAX tests the status only against zero."""
    build = site.build
    factor = build.apply(ops.Cholesky(_lapack_flag(site, "uplo") == "L"), matrix)
    failures = build.convert(build.compare("NE", factor, factor), I32)
    return factor, build.reduce_max(failures, (-2, -1)) if factor.type.size else build.full(
        TensorType(matrix.shape[:-2], I32), 0
    )


def _lapack_triangular_solve(site: Site, a: Value, b: Value) -> Value:
    side, triangle, diagonal, transpose = (
        _lapack_flag(site, name) for name in ("side", "uplo", "diag", "trans_x")
    )
    form = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}.get(transpose, transpose)
    op = ops.TriangularSolve(side == "L", triangle == "L", diagonal == "U", form)
    return site.build.apply(op, a, b)


_TARGETS: dict[str, Converter] = {
    **dict.fromkeys(_IDENTITIES, core.identity),
    **{f"lapack_{kind}potrf_ffi": _lapack_cholesky for kind in "sdcz"},
    **{f"lapack_{kind}trsm_ffi": _lapack_triangular_solve for kind in "sdcz"},
    **{f"{kind}_lgamma_ffi": core.plain(ops.Lgamma) for kind in ("cpu", "cu", "hip")},
    **{f"{kind}_digamma_ffi": core.plain(ops.Digamma) for kind in ("cpu", "cu", "hip")},
    **factorizations.TARGETS,
    "AllocateBuffer": _allocate,
    "ApproxTopK": _approximate_top_k,
    "mhlo.topk": _top_k,
    "shape_assertion": _shape_assertion,
    "stablehlo.dynamic_approx_top_k": _approximate_top_k,
    "stablehlo.dynamic_reduce_window": dynamic.reduce_window,
    "stablehlo.dynamic_rng_bit_generator": dynamic.rng_bit_generator,
    "stablehlo.dynamic_top_k": dynamic.top_k,
}
CONVERTERS: dict[str, Converter] = {"stablehlo.custom_call": _custom_call}
