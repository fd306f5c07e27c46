"""Random uses of attention, and its meaning written out one query at a time in f64."""

import numpy as np

from xlapy.ir import Builder, TensorType, ops


def by_definition(
    op, query, key, value, mask=None, bias=None, lengths=None, offsets=None, pages=None
):
    if pages is not None:
        pages = pages.clip(0, len(key) - 1)
        key, value = (np.stack([np.concatenate(x[row], 1) for row in pages]) for x in (key, value))
    shape = (*query.shape[:3], key.shape[2])
    group, result = shape[1] // key.shape[1], np.zeros((*shape[:3], value.shape[3]))
    for b, h, i in np.ndindex(shape[:3]):
        position, j = (
            i + op.offset + (0 if offsets is None else int(offsets[b])),
            np.arange(shape[3]),
        )
        seen = j < (shape[3] if lengths is None else lengths[b])
        seen &= (j <= position) | (not op.causal)
        seen &= op.left_window is None or j >= position - op.left_window
        seen &= op.right_window is None or j <= position + op.right_window
        scores = key[b, h // group, seen].astype(float) @ query[b, h, i].astype(float) * op.scale
        if op.soft_cap:
            scores = op.soft_cap * np.tanh(scores / op.soft_cap)
        if mask is not None:
            scores = np.where(np.broadcast_to(mask, shape)[b, h, i, seen], scores, op.mask_fill)
        if bias is not None:
            scores = scores + np.broadcast_to(bias, shape)[b, h, i, seen]
        if (scores == -np.inf).all():
            result[b, h, i] = (
                0 if op.zero_masked_rows or (lengths is not None and lengths[b] <= 0) else np.nan
            )
        else:
            weights = np.exp(scores - scores.max())
            result[b, h, i] = weights / weights.sum() @ value[b, h // group, seen].astype(float)
    return result


def random_attention(
    seed, queries=(1, 1, 2, 5, 17, 40), keys=(1, 7, 30, 100, 210), dtype=np.float32
):
    """Gives a function, its arguments and its result. Operands come through random transposes."""
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    def normal(*shape):
        return random.standard_normal(shape, np.float32).astype(dtype)

    def stretched():
        return [pick(1, size, size) for size in (batch, heads, count, length)]

    batch, key_heads, count, length = pick(1, 2), pick(1, 2), pick(*queries), pick(*keys)
    heads, depth, width = key_heads * pick(1, 1, 3), pick(1, 5, 16, 20), pick(1, 6, 16, 75)
    given = {"query": normal(batch, heads, count, depth)}
    pool = (batch, key_heads, length)
    if pick(0, 0, 0, 1):
        pool = (5, key_heads, pick(1, 4, 16))
        given["pages"] = random.integers(-1, 6, (batch, -(-length // pool[2])), np.int32)
        length = given["pages"].shape[1] * pool[2]
    given |= {"key": normal(*pool, depth), "value": normal(*pool, width)}
    if pick(0, 1):
        given["lengths"] = random.integers(-1, length + 3, batch, np.int32)
        for row, live in enumerate(given["lengths"] if "pages" not in given else ()):
            given["key"][row, :, max(live, 0) :] = given["value"][row, :, max(live, 0) :] = np.nan
    if pick(0, 0, 1):
        given["mask"] = random.random(stretched()) < pick(0.1, 0.8)
    if pick(0, 0, 1):
        given["bias"] = normal(*stretched()) * np.asarray(4, dtype)
        given["bias"][given["bias"] < -4] = -np.inf
    if pick(0, 0, 1):
        given["offsets"] = random.integers(-2, length, batch, np.int32)
    op = ops.Attention(
        pick(1, 0.3, -0.5),
        causal=pick(0, 1),
        offset=pick(0, length - count, -1),
        left_window=pick(None, None, 0, 3, 110),
        right_window=pick(None, None, 0, 9),
        soft_cap=pick(0, 0, 0, 2),
        mask_fill=pick(-np.inf, -np.inf, -2e38, -3),
        zero_masked_rows=pick(0, 1),
    )
    build, arguments, operands = Builder(), [], {}
    for name, array in given.items():
        order = random.permutation(array.ndim) if pick(0, 0, 1) else np.arange(array.ndim)
        arguments.append(np.ascontiguousarray(array.transpose(order)))
        stored = build.parameter(TensorType.of(arguments[-1]))
        operands[name] = build.transpose(stored, np.argsort(order).tolist())
    return build.finish(op.on(build, **operands)), arguments, by_definition(op, **given)
