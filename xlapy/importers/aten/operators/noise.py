"""Random ops. They follow `torch.manual_seed`, but their numbers are not eager's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
from torch.fx import Graph, GraphModule
from torch.utils import _pytree as pytree

from xlapy.errors import UnsupportedError
from xlapy.importers import distributions
from xlapy.importers.aten.operators.sorting import search
from xlapy.importers.aten.promotion import promoted
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.noise import draw_bits, draw_normal, draw_rough_unit, draw_unit
from xlapy.importers.tracing.reductions import running
from xlapy.importers.tracing.sorting import sorted_by, top_k
from xlapy.importers.tracing.tensor import Tensor, require, where
from xlapy.ir import BOOL, F32, F64, I64, U8, ElementType, ops
from xlapy.ir.ops.hidden import SEED_TYPE

#: In a node's `meta`: the seed with which it repeats an earlier draw.
_GIVEN_SEED = "xlapy_seed"


def seed_of(node: Call, generator: Any = None) -> Tensor:
    """An op takes one seed, and forks it for more, so that the one is enough to repeat it."""
    if generator is not None:
        raise UnsupportedError("its argument generator is not supported")
    if isinstance(given := node.fx.meta.get(_GIVEN_SEED), Tensor):
        return given
    return Tensor(node.build, node.build.apply(ops.FreshSeed()))


def _run_with(seed: Tensor, op: Any, given: Any, fake: Any, node: Call) -> Any:
    """Builds `op` on the `given` arguments and keywords, as a graph of one node."""
    graph = Graph()
    leaves, structure = pytree.tree_flatten(given)
    arguments, keywords = structure.unflatten(
        [graph.placeholder(f"x{i}") for i in range(len(leaves))]
    )
    call = graph.call_function(op, arguments, keywords)
    call.meta = {**node.fx.meta, "val": fake, _GIVEN_SEED: seed}
    # The result's sizes are known outside, so each enters as one more argument.
    sizes = [size for each in pytree.tree_leaves(fake) for size in each.shape]
    with graph.inserting_before(call):
        for index, size in enumerate(sizes):
            graph.placeholder(f"size{index}").meta["val"] = size
    graph.output(call)
    return node.run(GraphModule({}, graph), [*leaves, *map(node.size, sizes)])[0]


@aten("higher_order.run_and_save_rng_state")
def run_and_save(op: Any, *arguments: Any, node: Call, **keywords: Any) -> tuple[Tensor, Any]:
    """A checkpointed op draws again in the backward graph. Our seed travels as PyTorch's state."""
    seed, (state, fake) = seed_of(node), node.fakes
    held = seed.op(ops.BitcastResize(U8)).flatten()
    result = _run_with(seed, op, (arguments, keywords), fake, node)
    return held.pad(0, 0, state.numel() - held.size), result


@aten("higher_order.run_with_rng_state")
def run_again(state: Tensor, op: Any, *arguments: Any, node: Call, **keywords: Any) -> Any:
    words = state.slice(0, 0, SEED_TYPE.nbytes).reshape(
        (SEED_TYPE.size, SEED_TYPE.element.itemsize)
    )
    seed = words.op(ops.BitcastResize(SEED_TYPE.element))
    return _run_with(seed, op, (arguments, keywords), node.fx.meta["val"], node)


@aten("native_dropout")
def dropout(x: Tensor, chance: Any, is_training: bool | None, *, node: Call) -> list[Tensor]:
    if is_training is False:
        return [x, node.constant(True, BOOL).broadcast_to(x.shape)]
    x, chance = promoted(node, x, chance)
    is_kept = draw_rough_unit(seed_of(node), x.shape) >= chance.to(F32)
    scale = where(chance < 1, 1 / (1 - chance), 0)
    return [x * where(is_kept, scale, 0), is_kept]


@aten("native_dropout_backward")
def dropout_backward(grad: Tensor, is_kept: Tensor, scale: Tensor | float, *, node: Call) -> Tensor:
    grad, scale = promoted(node, grad, scale)
    return grad * (is_kept.to(grad.element) * scale)


@aten("bernoulli")
def bernoulli(x: Tensor, chance: Tensor | float | None = None, *, node: Call) -> Tensor:
    chance = x.like(x if chance is None else chance, F32).widened()
    ((chance >= 0) & (chance <= 1)).check("a probability must be from 0 to 1", chance)
    return draw_unit(seed_of(node), x.shape, chance.element) < chance


@aten("uniform")
def uniform(_: Any, low: Any, high: Any, *, node: Call) -> Tensor:
    seed, part = seed_of(node), node.element.real
    ends = [node.constant(each, part) for each in (low, high)]
    (ends[0] <= ends[1]).check("the range's start must not be above its end", ends[0])
    spread = [end.broadcast_to(node.shape).value for end in ends]
    real, imag = (
        seed.wrap(distributions.uniform(node.build, bits, *spread))
        for bits in draw_bits(seed, node.shape, part)
    )
    return real.apply(ops.Complex(), imag) if node.element.is_complex else real


@aten("rand", "rand_like")
def rand(like: Any, *, node: Call) -> Tensor:
    return uniform(like, 0, 1, node=node)


@aten("randn", "randn_like")
def standard_normal(*_: Any, node: Call) -> Tensor:
    if not node.element.is_complex:
        return draw_normal(seed_of(node), node.shape, node.element)
    parts = draw_normal(seed_of(node), (2, *node.shape), node.element.real) * math.sqrt(0.5)
    return parts.at(0, 0).apply(ops.Complex(), parts.at(0, 1))


@aten("normal")
def normal(mean: Tensor | float, deviation: Tensor | float, *_: Any, node: Call) -> Tensor:
    # As in eager, a number is the mean of both parts.
    centre = mean * (1 + 1j) if node.element.is_complex and isinstance(mean, int | float) else mean
    mean, deviation = promoted(node, centre, deviation)
    (deviation.real() >= 0).check("a standard deviation must not be negative", deviation.real())
    return mean + deviation * standard_normal(node=node)


@aten("normal_functional")
def normal_like(_: Tensor, mean: Any, deviation: Any, *, node: Call) -> Tensor:
    return normal(mean, deviation, node=node)


@aten("log_normal")
def log_normal(_: Tensor, mean: Any, deviation: Any, *, node: Call) -> Tensor:
    return normal(mean, deviation, node=node).exp()


def draw_exponential(seed: Tensor, shape: Sequence[int], element: ElementType) -> Tensor:
    """With rate 1. It is never 0, so it has a logarithm and may divide."""
    unit = draw_unit(seed, shape, element)
    return -(-unit.maximum(2.0 ** -(25 if unit.element == F32 else 54))).log1p()


@aten("exponential")
def exponential(x: Tensor, rate: Tensor | float, *, node: Call) -> Tensor:
    (rate,) = promoted(node, rate)
    (rate > 0).check("the rate must be positive", rate)
    return draw_exponential(seed_of(node), x.shape, x.element) / rate


@aten("geometric")
def geometric(x: Tensor, chance: Tensor | float, *, node: Call) -> Tensor:
    wait = draw_exponential(seed_of(node), x.shape, x.element)
    chance = node.constant(chance, wait.element)
    ((chance > 0) & (chance < 1)).check("the probability must be between 0 and 1", chance)
    return (wait / -(-chance).log1p()).floor() + 1


@aten("cauchy")
def cauchy(x: Tensor, median: Tensor | float, scale: Tensor | float, *, node: Call) -> Tensor:
    median, scale = promoted(node, median, scale)
    (scale > 0).check("the scale must be positive", scale)
    angle = (draw_unit(seed_of(node), x.shape, x.element) - 0.5) * math.pi
    return median + scale * angle.apply(ops.Tan())


def _integers(low: Any, high: Any, node: Call) -> Tensor:
    """Below `high`, or with None up to the last of the type's consecutive whole numbers."""
    seed, element = seed_of(node), node.element
    if high is None:
        is_whole = not element.is_float
        last = (
            element.integer_range[1]
            if is_whole
            else 2 ** (ml_dtypes.finfo(element.dtype).nmant + 1)
        )
    else:
        last = (high.to(I64) if isinstance(high, Tensor) else high) - 1
    first, end = node.constant(low, I64), node.constant(last, I64)
    (first <= end).check("the range's start must be below its end", first)
    # With 64 bits the remainder has no bias that matters. It divides by 0 for the whole range.
    bits = seed.wrap(draw_bits(seed, node.shape, F64)[0])
    return bits.apply(ops.Remainder(), (end - first + 1).to(bits.element)).to(I64) + first


@aten("randint")
def randint(*arguments: Any, node: Call) -> Tensor:
    low, high, _ = (0, *arguments)[-3:]
    return _integers(low, high, node)


@aten("random", "randint_like")
def randint_like(_: Tensor, *ends: Any, node: Call) -> Tensor:
    low, high = (0, *(ends or [None]))[-2:]
    return _integers(low, high, node)


@aten("randperm")
def permutation(count: int, *, node: Call) -> Tensor:
    """Sorted by two keys in turn, since with 32 bits a long one would have ties."""
    seed = seed_of(node)
    first, second = map(seed.wrap, draw_bits(seed, (count,), F32))
    return sorted_by(*sorted_by(first, second, seed.iota(count)))[0]


@aten("multinomial")
def multinomial(weights: Tensor, count: int, replaces: bool, *, node: Call) -> Tensor:
    seed, weights = seed_of(node), weights.widened()
    is_valid = (weights >= 0) & (weights < math.inf)
    is_valid.check("a probability must be finite and not negative", weights)
    (weights.max([-1]) > 0).check("the probabilities must not all be zero")
    if not replaces:
        require(count <= weights.shape[-1], f"{count} draws without replacement need more classes")
        # Each class arrives after a random wait, at its own rate. The first to arrive are taken.
        speeds = (
            weights / weights.max([-1]) / draw_exponential(seed, weights.shape, weights.element)
        )
        return top_k(speeds, count, weights.rank - 1, True)[1]
    # Rounding in the totals must never pick a class that has no chance.
    totals = running(weights, ops.Add(), 0, -1)
    totals = running(where(weights > 0, totals, 0), ops.Maximum(), -math.inf, -1)
    targets = (1 - draw_unit(seed, node.shape, weights.element)) * totals.max([-1])
    return search(totals, targets, False)


@aten("rrelu_with_noise_functional")
def random_relu(
    x: Tensor, noise: Tensor, low: Any, high: Any, is_training: bool, generator: Any, *, node: Call
) -> tuple[Tensor, Tensor]:
    x, low, high = promoted(node, x, low, high)
    if not is_training:
        return where(x > 0, x, x * ((low + high) / 2)), noise
    slopes = low + (high - low) * draw_unit(seed_of(node, generator), x.shape, x.element)
    slopes = where(x <= 0, slopes, 1)
    return x * slopes, slopes
