"""Recipes for the operators that ONNX Runtime's optimizer and its model builder write."""

import math

import numpy as np

from tests.support.onnx_drafts import i64
from tests.support.onnx_recipes import microsoft, scale_and_zero

I32 = np.int32


def in_any_float(d):
    d.dtype = np.dtype(d.pick("f4", "f4", "f2"))


@microsoft("Gelu BiasGelu FastGelu QuickGelu")
def gelus(d):
    in_any_float(d)
    x = d.data(d.shape(), spread=3)
    has_bias = "Bias" in d.name or ("Fast" in d.name and d.flag())
    alpha = d.maybe(1.0) if "Quick" in d.name else None
    d.set(x, d.data(x.shape[-1:]) if has_bias else None, alpha=alpha)


@microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def skip_norm(d):
    in_any_float(d)
    shape = [*d.shape(1, 2), d.randint(3, 9)]
    skip = d.data(d.pick(shape, shape[-2:], [1, *shape[1:]] if len(shape) == 3 else shape))
    optional = [d.maybe(d.data(shape[-1:])) for _ in range(1 if "Simplified" in d.name else 2)]
    d.set(d.data(shape), skip, d.data(shape[-1:]), *optional, epsilon=d.maybe(0.1))


@microsoft("EmbedLayerNormalization QEmbedLayerNormalization")
def embeddings(d):
    shape, width, has_segments = d.sizes(2), d.randint(3, 9), d.flag()
    ids = d.integers(shape, 0, 7, I32), d.integers(shape, 0, 2, I32) if has_segments else None
    shapes = [7, width], [6, width], [2, width] if has_segments else None, [width], [width]
    mask, epsilon = d.maybe(d.integers(shape, 0, 2, I32)), d.maybe(0.1)
    if "QEmbed" in d.name:
        pairs = [scale_and_zero(d, "u1") if x else (None, None) for x in shapes]
        tables = [x and d.stored(x, "u1") for x in shapes]
        d.set(*ids, *tables, mask, *[x[at] for at in (0, 1) for x in pairs], outputs=2)
        d.attributes |= {"epsilon": 0.1} if epsilon else {}
    else:
        positions = d.maybe(d.integers([d.pick(1, shape[0]), shape[1]], 0, 6, I32))
        d.set(*ids, *[x and d.data(x) for x in shapes], mask, positions, outputs=3, epsilon=epsilon)


@microsoft("FusedMatMul")
def fused_matmul(d):
    in_any_float(d)
    (m, k, n), batch = d.sizes(3), d.shape(0, 2)

    def factor(rows, columns, name):
        flip, inside = d.flag(), d.flag() * bool(batch)
        first, last = (columns, rows) if flip else (rows, columns)
        d.attributes |= {f"trans{name}": flip, f"transBatch{name}": inside}
        return d.data([first, *batch, last] if inside else [*batch, first, last])

    d.set(factor(m, k, "A"), factor(k, n, "B"), alpha=d.maybe(0.5))


@microsoft("FusedGemm")
def fused_gemm(d):
    (m, k, n), flip_a, flip_b = d.sizes(3), d.flag(), d.flag()
    plain = [(name, {}) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")]
    activation, parameters = d.pick(
        d.choice(plain),
        (d.pick("Elu", "LeakyRelu", "ThresholdedRelu"), {"activation_alpha": 0.3}),
        ("HardSigmoid", {"activation_alpha": 0.3, "activation_beta": 0.4}),
        ("Selu", {"activation_alpha": 1.5, "activation_gamma": 1.1}),
    )
    a, b = d.data((k, m) if flip_a else (m, k)), d.data((n, k) if flip_b else (k, n))
    named = {"alpha": d.maybe(0.5), "beta": d.maybe(2.0), "transA": flip_a, "transB": flip_b}
    d.set(a, b, d.maybe(d.data([n])), activation=activation, **parameters, **named)


@microsoft("FusedConv")
def fused_conv(d):
    group, lengths = d.randint(1, 2), d.sizes(2, 3, 6)
    activation, parameters = d.pick(
        (d.pick("Relu", "Sigmoid", "Tanh"), None),
        ("LeakyRelu", [0.3]),
        (d.pick("Clip", "HardSigmoid"), [0.25, 0.5]),
    )
    x, w = d.data([2, 2 * group, *lengths]), d.data([4, 2, 3, 3])
    optional = d.maybe(d.data([4])), d.maybe(d.data([2, 4, *lengths]))
    named = {"activation": activation, "activation_params": parameters}
    d.set(x, w, *optional, group=group, pads=[1] * 4, **named)


def small_weights(d, shape):
    """With their scales and zero points. ONNX Runtime's sums of larger ones can saturate."""
    storage, columns = d.pick("i1", "u1"), d.pick([], shape[-1:])
    low, high = (-64, 64) if storage == "i1" else (0, 256)
    zeros = d.maybe(d.integers(columns, low, high, storage))
    return d.integers(shape, low, high, storage), d.uniform(columns, 0.001, 0.002), zeros


@microsoft("MatMulIntegerToFloat DynamicQuantizeMatMul")
def scaled_integer_matmul(d):
    shape, n = d.shape(2, 3), d.randint(1, 9)
    (b, scale, zero), bias = small_weights(d, [shape[-1], n]), d.maybe(d.data([n]))
    if "Dynamic" in d.name:
        d.set(d.data(shape), b, scale, zero, bias)
    else:
        a_scale, a_zero = scale_and_zero(d, "u1")
        d.set(d.stored(shape, "u1"), b, a_scale, scale, d.maybe(a_zero), zero, bias)


@microsoft("MatMulBnb4")
def codebook_matmul(d):
    k, n, block = d.randint(1, 40), d.randint(1, 9), d.pick(16, 32)
    packed, scales = d.stored([math.ceil(k * n / 2)], "u1"), d.data([math.ceil(k * n / block)])
    a = d.data([*d.shape(1, 2), k])
    d.set(a, packed, scales, K=k, N=n, block_size=block, quant_type=d.flag(), transB=1)


def key_mask(d, batch, queries, keys, has_starts=True):
    """No row is masked whole: its scores would lose their digits to the filter value."""
    ones = d.integers([batch, *d.pick([], [queries]), keys], 0, 2, I32)
    ones[..., 0] = 1
    ends = d.integers([batch], 1, keys + 1, I32)
    return d.pick(None, ones, ends, np.concatenate([ends, 0 * ends]) if has_starts else ends)


def scoring(d):
    return {"scale": d.maybe(0.3), "unidirectional": d.flag(), "mask_filter_value": d.maybe(-2.0)}


@microsoft("Attention QAttention")
def self_attention(d):
    batch, count, heads, depth, width = d.sizes(5, 1, 4)
    held = d.pick(0, d.randint(1, 4))
    past = d.data([2, batch, heads, held, depth]) if held else None
    mask, hidden = key_mask(d, batch, count, held + count), heads * depth
    named = {"num_heads": heads, "outputs": 1 + bool(held), **scoring(d)}
    if "QAttention" in d.name:
        w, w_scale, w_zero = small_weights(d, [width, 3 * hidden])
        x, x_scale, x_zero = d.stored([batch, count, width], "u1"), *scale_and_zero(d, "u1")
        bias = d.data([3 * hidden])
        d.set(x, w, bias, x_scale, w_scale, mask, d.maybe(x_zero), w_zero, past, **named)
        return
    sizes = None if held else d.maybe([hidden, hidden, heads * d.randint(1, 4)])
    columns = sum(sizes or [hidden] * 3)
    bias = None if held else d.maybe(d.data([d.pick(1, batch), d.pick(1, heads), count, count]))
    inputs = d.data([batch, count, width]), d.data([width, columns]), d.data([columns])
    d.set(*inputs, mask, past, bias, qkv_hidden_sizes=sizes, rotary_embedding_dim=0, **named)


@microsoft("MultiHeadAttention")
def multi_head_attention(d):
    in_any_float(d)
    batch, count, heads, depth, width = d.sizes(5, 1, 4)
    form, named = d.pick("past", "cross", "by head"), scoring(d)
    held, new = (d.randint(1, 4), count) if form == "past" else (0, d.randint(1, 5))
    named["unidirectional"] *= count in (1, new)
    widths = depth, depth if form != "cross" else width
    if form == "by head":
        factors = [d.data([batch, heads, new, each]) for each in widths]
    else:
        factors = [d.data([batch, new, heads * each]) for each in widths]
    past = [d.data([batch, heads, held, depth]) for _ in range(2 * bool(held))]
    bias = d.maybe(d.data([heads * (depth + sum(widths))]))
    mask = key_mask(d, batch, count, held + new, has_starts=False)
    table = d.maybe(d.data([d.pick(1, batch), d.pick(1, heads), count, held + new]))
    inputs = d.data([batch, count, heads * depth]), *factors, bias, mask, table, *past
    d.set(*inputs, outputs=1 + len(past), num_heads=heads, **named)


@microsoft("RotaryEmbedding")
def rotary_embedding(d):
    in_any_float(d)
    batch, count, heads, pairs = d.sizes(4, 1, 4)
    kept = d.pick(0, 2)
    depth = 2 * pairs + kept
    x = d.data(d.pick([batch, count, heads * depth], [batch, heads, count, depth]))
    positions = d.pick(i64([d.randint(0, 4)]), d.integers([batch, count], 0, 9))
    named = {"num_heads": heads, "rotary_embedding_dim": 2 * pairs} if kept or d.flag() else {}
    caches = d.data([9, pairs]), d.data([9, pairs])
    d.set(x, positions, *caches, interleaved=d.flag(), is_packed_batching=0, scale=1.0, **named)


@microsoft("GroupQueryAttention")
def group_query_attention(d):
    in_any_float(d)
    (shared, each), depth = d.sizes(2, 1, 3), d.pick(16, 32)
    heads, step = shared * each, d.pick("prompt", "token", "chunk")
    batch = 1 if step == "chunk" else d.randint(1, 3)
    count = 1 if step == "token" else d.randint(2, 5)
    total = count + (0 if step == "prompt" else d.randint(1, 5))
    # The cache is as long as its entries, or has room for more.
    held = d.pick(total - count, total + d.randint(0, 3))
    lengths = d.integers([batch], 1 if step == "prompt" else count, total + 1, I32)
    lengths[0] = total
    factors = [d.data([batch, count, n * depth]) for n in (heads, shared, shared)]
    factors = d.pick(factors, [np.concatenate(factors, 2), None, None])
    past = [d.data([batch, shared, held, depth]) if held else None for _ in range(2)]
    turns, causal, pairs = d.flag(), d.pick(1, 1, 1, 0), d.pick(8, depth // 2)
    caches = [d.data([12, pairs]) if turns else None for _ in range(2)]
    positions = d.maybe(d.integers([batch, count], 0, 6)) if turns else None
    bias = d.maybe(d.data([d.pick(1, batch), d.pick(1, heads), count, total]))
    d.set(
        *factors,
        *past,
        lengths - 1,
        np.array(total, I32),
        *caches,
        positions,
        bias,
        outputs=3,
        num_heads=heads,
        kv_num_heads=shared,
        scale=d.maybe(0.2),
        # With a cap and a window, ONNX Runtime gives queries in the padding other results.
        softcap=d.maybe(2.0) if min(lengths) >= count else None,
        causal=causal,
        local_window_size=d.maybe(d.randint(1, 4)) if causal else None,
        do_rotary=turns,
        rotary_interleaved=d.flag(),
    )
