"""What it means for a compiled result to agree with eager's. Every tolerance is PyTorch's own."""

import math

import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride

#: (rtol, atol) for f32 in PyTorch's test/inductor/test_torchinductor_opinfo.py, on the CPU.
INDUCTOR = (1.3e-5, 1.5e-5)
INDUCTOR_BY_NAME = {
    "polygamma": (1e-4, 1e-3),
    "special.polygamma": (1e-4, 1e-3),
    "nn.functional.interpolate.bicubic": (0, 5e-3),
}
#: PyTorch's tests that compare a compiled or decomposed op with eager.
COMPILER_TESTS = (None, "TestInductorOpInfo", "TestDecomp", "TestEagerFusionOpInfo")
#: How many times a random op runs on each side.
DRAWS = 100


def overrides(entry, dtype):
    """The (rtol, atol) pairs that the entry declares for all tests, or for a compiler's."""
    for each in entry.decorators:
        if hasattr(each, "decorators"):
            is_ours = each.cls_name in COMPILER_TESTS
            if not (is_ours and each.is_active(each.cls_name, each.test_name, "cpu", dtype, {})):
                continue
        for decorator in getattr(each, "decorators", [each]):
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                yield decorator.d[dtype].rtol, decorator.d[dtype].atol
            elif isinstance(decorator, precisionOverride) and dtype in decorator.d:
                yield 0, decorator.d[dtype]


def tolerance(entry, dtype, result):
    """As in PyTorch's `assertEqual`, an override never tightens the default."""
    pairs = [default_tolerances(result)]
    if result.is_floating_point() or result.is_complex():
        pairs += overrides(entry, dtype)
        if dtype == torch.float32 and result.dtype in (torch.float32, torch.complex64):
            named = INDUCTOR_BY_NAME.get(entry.full_name) or INDUCTOR_BY_NAME.get(entry.name)
            pairs.append(named or INDUCTOR)
    return tuple(map(max, zip(*pairs)))


def difference(actual, expected, rtol, atol):
    """A description of it, or None."""
    try:
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return " ".join(str(error).split())
    return None


def is_as_accurate(actual, expected, exact, rtol, atol):
    """Whether `actual` is no further than `expected` from eager's result in double precision."""
    if not exact.shape == actual.shape == expected.shape or actual.dtype != expected.dtype:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return False

    def worst(result):
        is_same = (result == exact) | (result.isnan() & exact.isnan())
        error = (result - exact).abs() / (atol + rtol * exact.abs())
        return torch.where(is_same, 0, error.nan_to_num(math.inf, math.inf))

    # Where eager overflows and we do too, nothing is learnt, and the rest must still be judged.
    is_judged = worst(expected).isfinite()
    is_shared = (actual == expected) | (actual.isnan() & expected.isnan())
    bound = torch.where(is_judged, worst(expected), 0).max().clamp(min=1)
    return bool(((worst(actual) <= bound) | is_shared).all())


def distribution_difference(actual, expected):
    """Kolmogorov and Smirnov's test on some statistics of each draw. Draws are along axis 0."""
    if not expected.numel():
        return None
    statistics = {
        "first element": lambda x: x[:, 0],
        "mean": lambda x: x.mean(1),
        "deviation": lambda x: x.std(1, correction=0),
    }
    # Equal distributions fail once in a million.
    limit = math.sqrt(math.log(2e6) / DRAWS)
    actual, expected = (
        (torch.view_as_real(x) if x.is_complex() else x).double().reshape(DRAWS, -1).nan_to_num()
        for x in (actual, expected)
    )
    for name, statistic in statistics.items():
        ours, theirs = statistic(actual), statistic(expected)
        for a, b in ((ours, theirs), (theirs, ours)):
            # Values that differ only by rounding are a tie.
            ties = 1e-4 * (1 + a.abs())
            gap = (a <= a[:, None]).sum(1) - (b <= (a + ties)[:, None]).sum(1)
            if gap.max() / DRAWS > limit:
                medians = f"{ours.median():.4g}, and eager's is {theirs.median():.4g}"
                return f"the {name} has another distribution: its median is {medians}"
    return None


def _by_eigenvalue(results, sample):
    values = results if isinstance(results, torch.Tensor) else results[0]
    # The members of a conjugate pair have the same real part, but for rounding.
    order = (values.real + values.imag / 64).argsort(-1)
    if values is results:
        return values.gather(-1, order)
    return values.gather(-1, order), results[1].take_along_dim(order.unsqueeze(-2), -1)


def _by_value(results, sample):
    if sample.kwargs.get("sorted", sample.args[3] if len(sample.args) > 3 else True):
        return results
    axis = sample.kwargs.get("dim", sample.args[1] if len(sample.args) > 1 else -1)
    values, order = results[0].sort(axis)
    return values, results[1].gather(axis, order)


def _singular(u, s, vh):
    count = s.shape[-1]
    product = (u[..., :count] * s.unsqueeze(-2)) @ vh[..., :count, :]
    return s, product, u.mH @ u, vh @ vh.mH


def _eigen(values, vectors):
    return values, vectors.abs(), (vectors * values.unsqueeze(-2)) @ vectors.mH


#: For results whose order is not defined: the same results in one order.
ORDERED = {"linalg.eig": _by_eigenvalue, "linalg.eigvals": _by_eigenvalue, "topk": _by_value}
#: For vectors whose sign or basis is not defined: quantities that do not depend on it.
INVARIANTS = {
    "linalg.svd": _singular,
    "svd": lambda u, s, v: _singular(u, s, v.mH),
    "svd_lowrank": lambda u, s, v: _singular(u, s, v.mH),
    "pca_lowrank": lambda u, s, v: _singular(u, s, v.mH),
    "linalg.eigh": _eigen,
    "linalg.eig": lambda values, vectors: (values, vectors.abs()),
}
