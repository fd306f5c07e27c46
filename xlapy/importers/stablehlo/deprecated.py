"""Converters for the ops that StableHLO is retiring, in terms of those that stay."""

from __future__ import annotations

import re

from xlapy.importers.distributions import normal, uniform
from xlapy.importers.stablehlo.site import Converter, Site
from xlapy.ir import I32, U32, U64, TensorType, Value, ops

_EINSUM = re.compile(r"([a-zA-Z]*(?:,[a-zA-Z]*)?)->([a-zA-Z]*)")


def _broadcast(site: Site, operand: Value) -> Value:
    return site.build.broadcast_to(operand, site.ints("broadcast_sizes") + operand.shape)


def _create_token(site: Site) -> Value:
    return site.build.apply(ops.AfterAll())


def _dot(site: Site, lhs: Value, rhs: Value) -> Value:
    site.require({lhs.type.rank, rhs.type.rank} <= {1, 2}, "operands must be vectors or matrices")
    op = ops.DotGeneral((), (), (lhs.type.rank - 1,), (0,), site.result_element)
    return site.build.apply(op, lhs, rhs)


def _einsum(site: Site, first: Value, *others: Value) -> Value:
    build, operands = site.build, [first, *others]
    formula = _EINSUM.fullmatch(site.get("einsum_config", str).replace(" ", ""))
    site.require(formula is not None, "the formula must look like 'ab,bc->ac'")
    assert formula is not None
    terms, output = formula[1].split(","), formula[2]
    fits = [len(term) for term in terms] == [operand.type.rank for operand in operands]
    site.require(fits, "the formula must give one letter for each axis of each operand")
    distinct = all(len(set(term)) == len(term) for term in (*terms, output))
    site.require(distinct, "a letter may appear only once in each term")
    site.require(set(output) <= set(formula[1]), "the output has a letter that no operand has")
    labels, result = terms[0], first
    if others:
        left, right = terms
        batch = [letter for letter in left if letter in right and letter in output]
        summed = [letter for letter in left if letter in right and letter not in output]
        axes = [[term.index(each) for each in group] for group in (batch, summed) for term in terms]
        op = ops.DotGeneral(axes[0], axes[1], axes[2], axes[3], site.result_element)
        result = build.apply(op, *operands)
        labels = "".join(batch + [each for each in left + right if each not in batch + summed])
    if dropped := [axis for axis, letter in enumerate(labels) if letter not in output]:
        result = build.reduce_sum(result, dropped)
    kept = [letter for letter in labels if letter in output]
    return build.transpose(result, map(kept.index, output))


def _torch_index_select(site: Site, operand: Value, index: Value) -> Value:
    rank, index_rank = operand.type.rank, index.type.rank
    axis, batch = site.get("dim", int), site.get("batch_dims", int)
    axis, batch = axis + rank * (axis < 0), batch + index_rank * (batch < 0)
    valid = 0 <= batch <= axis < rank and batch <= index_rank
    site.require(valid, "it needs 0 <= batch_dims <= dim < the operand's rank")
    picked = index_rank - batch
    offsets = [*range(batch, axis), *range(axis + picked, rank - 1 + picked)]
    sizes = [min(n, 1) if i < batch or i == axis else n for i, n in enumerate(operand.shape)]
    op = ops.Gather(offsets, (axis,), range(batch), range(batch), (axis,), index_rank, sizes)
    return site.build.apply(op, operand, index)


def _rng(site: Site, a: Value, b: Value, shape: Value) -> Value:
    build, type_ = site.build, site.type_with_shape(shape)
    element, distribution = type_.element, site.get("rng_distribution", str)
    site.require(a.type == b.type == type_.with_shape(()), "a and b must be result elements (C1)")
    allowed = ("UNIFORM", "NORMAL") if element.is_float else ("UNIFORM",)
    valid = distribution in allowed and not element.is_complex
    site.require(valid, f"it cannot draw {element} from the distribution {distribution} (C2)")
    word = U64 if element.bits == 64 else U32
    generator = ops.RngBitGenerator("THREE_FRY", TensorType(type_.shape, word))
    seed = build.reshape(build.apply(ops.FreshSeed()), (2, 2))
    state, bits = build.apply_all(generator, build.apply(ops.BitcastResize(U64), seed))
    a, b = build.broadcast_to(a, type_.shape), build.broadcast_to(b, type_.shape)
    if not element.is_float:
        low, high = (
            build.convert(build.convert(x, I32) if element.is_bool else x, word) for x in (a, b)
        )
        span = build.maximum(build.subtract(high, low), 1)
        return build.convert(build.add(low, build.remainder(bits, span)), element)
    if distribution == "UNIFORM":
        return uniform(build, bits, a, b)
    return normal(build, bits, build.apply_all(generator, state)[1], a, b)


CONVERTERS: dict[str, Converter] = {
    "stablehlo.broadcast": _broadcast,
    "stablehlo.create_token": _create_token,
    "stablehlo.dot": _dot,
    "stablehlo.einsum": _einsum,
    "stablehlo.rng": _rng,
    "stablehlo.torch_index_select": _torch_index_select,
    "stablehlo.unary_einsum": _einsum,
}
