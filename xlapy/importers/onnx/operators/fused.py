"""The layers other than attention that ONNX Runtime's optimizer fuses, in com.microsoft."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xlapy.errors import UnsupportedError
from xlapy.importers.onnx.operators import activations, convolution, products, transformer
from xlapy.importers.onnx.operators.quantization import (
    dequantize,
    integer_matmul,
    quantize_by_range,
)
from xlapy.importers.onnx.operators.registry import Context, choose, operator
from xlapy.importers.tracing.indexing import check_range
from xlapy.importers.tracing.tensor import Tensor, require
from xlapy.ir import F32, I32, ops

operator("SimplifiedLayerNormalization")(transformer.rms_norm)

#: Each takes the parameters that the optimizer copies from the node that it absorbs.
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "": lambda x: x,
    "Clip": Tensor.clip,
    "Elu": activations.elu,
    "HardSigmoid": activations.hard_sigmoid,
    "HardSwish": lambda x, *_: x * activations.hard_sigmoid(x, 1 / 6),
    "LeakyRelu": activations.leaky_relu,
    "Relu": activations.relu,
    "Selu": lambda x, alpha, gamma: activations.selu(x, alpha=alpha, gamma=gamma),
    "Sigmoid": Tensor.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Tanh": lambda x: x.apply(ops.Tanh()),
    "ThresholdedRelu": activations.thresholded_relu,
}


def refuse(**given: Tensor | float | None) -> None:
    """Name the first of these inputs that is there, or of these attributes that is not 0."""
    for name, value in given.items():
        if isinstance(value, Tensor):
            raise UnsupportedError(f"the input {name} is not supported")
        if value:
            raise UnsupportedError(f"the attribute {name} = {value!r} is not supported")


def _per_feature(vector: Tensor, name: str, x: Tensor) -> Tensor:
    problem = f"{name} must have shape {list(x.shape[-1:])}, not {list(vector.shape)}"
    require(vector.shape == x.shape[-1:], problem)
    return vector.widened()


def biased(x: Tensor, bias: Tensor | None, name: str = "bias") -> Tensor:
    """In f32 at least, with one number added to each feature."""
    return x.widened() if bias is None else x.widened() + _per_feature(bias, name, x)


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return biased(x, bias).op(ops.Gelu(False)).to(x.element)


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return biased(x, bias).op(ops.Gelu(True)).to(x.element)


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    wide = x.widened()
    return (wide * (wide * alpha).sigmoid()).to(x.element)


def _normalised(x: Tensor, norm: ops.Composite, gamma: Tensor, beta: Tensor | None) -> Tensor:
    return biased(x.op(norm) * _per_feature(gamma, "gamma", x), beta, "beta")


def _skip_norm(
    norm: ops.LayerNorm | ops.RmsNorm,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    bias: Tensor | None,
    node: Context,
) -> tuple[Tensor | None, ...]:
    if node.wants(1) or node.wants(2):
        raise UnsupportedError("the outputs mean and inv_std_var, for training, are not supported")
    require(x.rank in (2, 3), "the input must have 2 or 3 axes")
    require(skip.shape[-2:] == x.shape[-2:], "skip must end in the same two axes as the input")
    total = biased(x.widened() + skip.widened().broadcast_to(x.shape), bias)
    return _normalised(total, norm, gamma, beta).to(x.element), None, None, total.to(x.element)


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    node: Context,
) -> tuple[Tensor | None, ...]:
    return _skip_norm(ops.LayerNorm(epsilon), x, skip, gamma, beta, bias, node)


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    node: Context,
) -> tuple[Tensor | None, ...]:
    return _skip_norm(ops.RmsNorm(epsilon), x, skip, gamma, None, bias, node)


def _embeddings(
    ids: Tensor,
    segment_ids: Tensor | None,
    position_ids: Tensor | None,
    tables: Sequence[Tensor | None],
) -> list[Tensor]:
    """The rows of the tables of words, positions and, if there is one, segments."""
    require(ids.rank == 2, "input_ids must have 2 axes")
    is_paired = (segment_ids is None) == (tables[2] is None)
    require(is_paired, "it needs both segment_ids and segment_embedding, or neither")
    if position_ids is None:
        position_ids = ids.wrap(ids.build.iota(ids.shape[1:], I32))
    rows = []
    names = "an input id", "a position", "a segment id"
    for name, table, indices in zip(names, tables, (ids, position_ids, segment_ids)):
        if table is not None and indices is not None:
            require(table.rank == 2, "each table of embeddings must have 2 axes")
            check_range(indices, name, 0, table.shape[0] - 1)
            rows.append(table.take(0, indices).broadcast_to((*ids.shape, table.shape[1])))
    return rows


def _mask_index(ids: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return ids.like(0, I32).broadcast_to(ids.shape[:1])
    require(mask.shape == ids.shape, "the mask must have the shape of input_ids")
    return mask.equals(1).to(I32).sum([1], keep=False)


@operator("com.microsoft.EmbedLayerNormalization", ignored=("mask_index_type",))
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    first, *rest = _embeddings(ids, segment_ids, position_ids, (words, positions, segments))
    total = sum(map(Tensor.widened, rest), first.widened())
    y = _normalised(total, ops.LayerNorm(epsilon), gamma, beta)
    return y.to(words.element), _mask_index(ids, mask), total.to(words.element)


@operator("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    ids: Tensor, segment_ids: Tensor | None, *inputs: Any, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """Three tables, gamma and beta; then the mask, the scales of those five and their zeros."""
    require(len(inputs) == 16, "it takes 18 inputs")
    mask, scales, zeros = inputs[5], inputs[6:11], inputs[11:]
    rows = _embeddings(ids, segment_ids, None, inputs[:3])
    first, *rest = map(dequantize, rows, scales, zeros)
    gamma, beta = map(dequantize, inputs[3:5], scales[3:], zeros[3:])
    y = _normalised(sum(rest, first), ops.LayerNorm(epsilon), gamma, beta)
    return y, _mask_index(ids, mask)


@operator("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, transposes: int, batch_is_inside: int) -> Tensor:
        x = x.move_axis(0, -2) if batch_is_inside else x
        return x.move_axis(-1, -2) if transposes and x.rank > 1 else x

    if transBatchA or transBatchB:
        require(a.rank == b.rank > 2, "transBatchA and transBatchB need equal ranks above 2")
    left, right = arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)
    if alpha == 1:
        return products.matrix_product(left, right)
    return (products.matrix_product(left.widened(), right.widened()) * alpha).to(a.element)


def _activated(x: Tensor, activation: str, parameters: Sequence[float]) -> Tensor:
    return choose("activation", activation, _ACTIVATIONS)(x, *parameters)


@operator("com.microsoft.FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = products.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = activation_alpha, activation_beta, activation_gamma
    return _activated(y, activation, [each for each in given if each is not None])


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    **attributes: Any,
) -> Tensor:
    y = convolution.conv(x, w, bias, group=group, **attributes)
    require(addend is None or addend.shape == y.shape, "Z must have the shape of the result")
    return _activated(y if addend is None else y + addend, activation, activation_params)


@operator("com.microsoft.MatMulIntegerToFloat")
def scaled_integer_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = integer_matmul(a, b, a_zero, b_zero).to(F32)
    left, right = (x.reshape(()) if x.size == 1 else x for x in (a_scale, b_scale))
    return biased(sums * (left.to(F32) * right.to(F32)), bias).to(a_scale.element)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    stored, scale, zero = quantize_by_range(a)
    return scaled_integer_matmul(stored, b, scale, b_scale, zero, b_zero, bias)
