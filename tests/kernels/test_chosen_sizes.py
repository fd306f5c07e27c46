"""An emitter is right for sizes other than those that its schedule would choose."""

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.kernel_cases import CASES, inputs_for
from xlapy.ir import evaluate
from xlapy.kernels.grid import schedule as grid
from xlapy.kernels.vector import schedule as vector


def other_nest(**changes):
    return lambda sizes: evolve(sizes, nest=evolve(sizes.nest, **changes))


def other(**changes):
    return lambda sizes: evolve(sizes, **changes)


GPU = "cuda:mode=emulate"
CHANGES = [
    ("dense67x129x131", "cpu", vector, "choose_blocking", other(tile_rows=5, tiles_per_task=3)),
    ("dense67x129x131", "cpu", vector, "choose_blocking", other(slab_depth=32, packs_lhs=True)),
    ("chain(515, 259)", "cpu", vector, "choose_loops", other_nest(lanes=4, pieces=2)),
    ("sum(70, 131)1", "cpu", vector, "choose_loops", other(fold_lanes=(2,))),
    ("dense67x129x131", GPU, grid, "choose_gemm", other(quads=2, unrolled_steps=2)),
    ("chain(7, 65)", GPU, grid, "choose_loops", other(threads=32, repeats=3)),
    ("sum(70, 131)1", GPU, grid, "choose_loops", other(size=4, radix=2, max_unrolled_steps=1)),
]


@pytest.mark.parametrize(("name", "backend", "family", "chooser", "change"), CHANGES)
def test_other_sizes_give_the_reference_values(name, backend, family, chooser, change, monkeypatch):
    choose, changed = getattr(family, chooser), []

    def choose_otherwise(*arguments):
        sizes = choose(*arguments)
        changed.append(change(sizes) != sizes)
        return change(sizes)

    monkeypatch.setattr(family, chooser, choose_otherwise)
    function = CASES[name]()
    inputs = inputs_for(function)
    (actual,) = xlapy.compile(function, backend, fallback=False, poison=True)(*inputs)
    assert any(changed)
    np.testing.assert_array_equal(np.asarray(actual), evaluate(function, inputs)[0])
