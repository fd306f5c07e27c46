"""What every driver table must pass."""

from pathlib import Path

import numpy as np
import pytest

import xlapy
from tests.support.bundles import BundleError, Held
from tests.support.cli import shell
from tests.support.programs import counted_loop
from xlapy.ir import F32, I32, Builder, ops

SUPPORT = Path(__file__).parent
#: A cache of two heads moves on the device when the capacity changes.
STEPPER_BUCKETS = {"past": [2, 6]}
_WEIGHTS = np.arange(16, dtype=np.float32).reshape(4, 4) % 3 - 1


def stepper():
    """A cache, weights, a check, a loop, a branch and noise."""
    build = Builder()
    past, new = build.input([2, "past", 4], F32, "past"), build.input([2, 1, 4], F32, "new")
    trips, choice = build.input([], I32, "trips"), build.input([], I32, "choice")
    build.apply_all(ops.Check("too few trips"), build.compare("GE", trips, 0))
    product = build.matmul(new, build.constant(_WEIGHTS))
    condition = Builder.trace(
        [trips.type, new.type], lambda b, left, _: b.compare("GT", left, 0), "condition"
    )
    body = Builder.trace(
        [trips.type, new.type], lambda b, left, x: (b.subtract(left, 1), b.add(x, x)), "body"
    )
    _, doubled = build.apply_all(ops.While(condition, body), trips, product)
    steps = (lambda b, x: x, lambda b, x: b.negate(x), lambda b, x: b.add(x, 1))
    branches = [Builder.trace([new.type], each) for each in steps]
    present = build.concatenate([past, *build.apply_all(ops.Case(branches), choice, doubled)], 1)
    return build.module(build.reduce_sum(present, 1), present, build.apply(ops.FreshSeed()))


def check_stepper(bundle):
    assert bundle.manifest["states"] == [{"input": 0, "output": 1}]
    reference, rng = xlapy.compile(stepper(), "reference"), np.random.default_rng(0)
    held, cache, noise = Held((2, 0, 4)), np.zeros((2, 0, 4), np.float32), set()
    with bundle.open() as run:
        for step in np.int32([(0, 0), (1, 1), (3, 2), (2, 3), (0, -1), (5, 256), (1, 0)]):
            new = rng.integers(-4, 5, (2, 1, 4)).astype(np.float32)
            with pytest.raises(BundleError, match=r"^1: .*too few trips"):
                run(held, new, np.int32(-1), step[1], keep=[1])
            is_last = cache.shape[1] == 6
            total, present, drawn = run(held, new, *step, keep=[] if is_last else [1])
            expected, cache, _ = map(np.asarray, reference(cache, new, *step))
            np.testing.assert_array_equal(total, expected, strict=True)
            held = Held(present.shape)
            noise.add(drawn.tobytes())
        np.testing.assert_array_equal(present, cache, strict=True)
        assert len(noise) == 7
        with pytest.raises(BundleError, match=r"^CAPACITY:"):
            run(held, new, *step)
    weights = bundle.files["net.weights.bin"]
    with pytest.raises(BundleError, match=r"^WEIGHTS:"), bundle.open(weights[::-1]):
        pass


def looper():
    """For `failures`: one input and one output, with weights and a loop."""
    build = Builder()
    x = build.input([4, 4], F32)

    def step(b, _, y):
        return [b.matmul(b.add(y, 1), b.constant(_WEIGHTS))]

    return build.module(*counted_loop(build, 1, step, x))


def failures(bundle, *flags):
    """The error and the message for each call of the driver that can fail, as it fails in turn."""
    bundle.build(SUPPORT / "failing_calls.c", "failing", "-Wl,--wrap=calloc,--wrap=malloc", *flags)
    names = {str(code): name for name, code in bundle.manifest["errors"].items()}
    lines = shell("./failing", cwd=bundle.folder).out.split("\0")[:-1]
    return {f"{names[code]} {text}" for code, text in (each.split(" ", 1) for each in lines)}
