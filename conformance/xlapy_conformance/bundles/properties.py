"""Promises of a bundle's C interface, apart from the values of single ops."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import xlapy
from xlapy.errors import UnsupportedError
from xlapy.ir import Array, Builder, ops
from xlapy_conformance.bundles.program import BundleProgram, InitError
from xlapy_conformance.interface.properties import Subject, require

_WIDTH = 8


def _small(subject: Subject, *shape: int) -> Array:
    """Of -1, 0 and 1, so that short sums are exact in any type."""
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(subject.element.dtype)


def _numbers(array: Array) -> Array:
    return array.astype(np.float64)


def bundle_weights(subject: Subject) -> None:
    """Init refuses any weights but the bundle's own."""
    build, weights = Builder(), _small(subject, 40, _WIDTH)
    x = build.input(weights.shape, subject.element)
    program = BundleProgram(build.finish(build.add(x, build.constant(weights))), subject.backend)
    own, middle = program.weights, len(program.weights) // 2
    changed = own[:middle] + bytes([own[middle] ^ 1]) + own[middle + 1 :]
    for fault, given in {"one bit changed": changed, "their end cut off": own[:middle]}.items():
        code = 0
        try:
            program.run([], weights=given)
        except InitError as error:
            code = error.code
        wanted = program.manifest["errors"]["WEIGHTS"]
        require(code == wanted, f"on weights with {fault}, init returned {code}, not {wanted}")


def bundle_checks(subject: Subject) -> None:
    """A run returns the code of the first check to fail, and the next run is not affected."""
    build = Builder()
    x = build.input((300,), subject.element)
    for limit in (50, 20):
        build.apply_all(ops.Check(f"below {limit}"), build.compare("LT", x, limit), x)
    program = BundleProgram(build.finish(build.add(x, x)), subject.backend)
    if not program.manifest["checks"]:
        raise UnsupportedError("its bundles make no run-time checks")
    calls = [np.where(np.arange(300) == 299, n, 1).astype(x.type.dtype) for n in (30, 60, 19)]
    *failed, last = program.run([[each] for each in calls])
    for run, limit in zip(failed, (20, 50)):
        is_right = run.code > 0 and f"below {limit}" in run.message
        require(is_right, f"for the check 'below {limit}' it returned {run.code}: {run.message}")
    is_right = np.array_equal(last.results()[0], calls[-1] + calls[-1])
    require(is_right, "a run was wrong after a failed check")


def bundle_state(subject: Subject) -> None:
    """A donated input starts as zeros, goes on from run to run, and can be set."""
    build, step = Builder(), _small(subject, 5, _WIDTH)
    state, added = (build.input(step.shape, subject.element) for _ in range(2))
    function = build.finish(build.add(state, added), build.subtract(state, added))
    program = BundleProgram(function, subject.backend, donate={0: 0})
    kept = step.shape
    runs = program.run([[kept, step], [kept, step], [-step, step], [kept, step]])
    for number, (run, before) in enumerate(zip(runs, (0, 1, -1, 0)), 1):
        wanted = [(before + 1) * _numbers(step), (before - 1) * _numbers(step)]
        is_right = all(map(np.array_equal, map(_numbers, run.results()), wanted))
        require(is_right, f"a program with state was wrong on run {number} of {len(runs)}")


def bundle_capacities(subject: Subject) -> None:
    """Each length runs on one weights file, whatever the run before left in the padding."""
    weights, name = _small(subject, _WIDTH, _WIDTH), subject.element.name
    rows, square = f"tensor<?x{_WIDTH}x{name}>", f"tensor<{_WIDTH}x{_WIDTH}x{name}>"
    scalar, row = f"tensor<{name}>", f"tensor<{_WIDTH}x{name}>"
    number = float if subject.element.is_float else int
    model = xlapy.parse(f"""
        func.func @main(%x: {rows}) -> ({rows}, {row}) {{
          %w = stablehlo.constant dense<{weights.astype(number).tolist()}> : {square}
          %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
            : ({rows}, {square}) -> {rows}
          %zero = stablehlo.constant dense<{number(0)}> : {scalar}
          %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0]
            : ({rows}, {scalar}) -> {row}
          return %y, %sum : {rows}, {row}
        }}""")
    program = BundleProgram(model, subject.backend, buckets={"0:0": [4, 40]})
    calls = [_small(subject, length, _WIDTH) for length in (40, 5, 41, 4, 1, 33)]
    for x, run in zip(calls, program.run([[each] for each in calls])):
        if len(x) > 40:
            code = program.manifest["errors"]["CAPACITY"]
            require(run.code == code, f"past its capacity a run returned {run.code}, not {code}")
        else:
            wanted = [_numbers(x) @ _numbers(weights), _numbers(x).sum(0)]
            is_right = all(map(np.array_equal, map(_numbers, run.results()), wanted))
            require(is_right, f"with capacities of 4 and 40, it was wrong at the length {len(x)}")


def bundle_threads(subject: Subject) -> None:
    """Code for several threads is right on the caller's pool, and with none."""
    build, x = Builder(), _small(subject, 1031, _WIDTH)
    rows = build.input(x.shape, subject.element)
    function = build.finish(build.matmul(rows, build.transpose(rows, (1, 0))))
    program = BundleProgram(function, subject.backend, threads=3)
    if program.manifest["threads"] == 1:
        raise UnsupportedError("its bundles take no thread pool")
    for (product,) in program.call_twice([x]):
        is_right = np.array_equal(_numbers(product), _numbers(x) @ _numbers(x).T)
        require(is_right, "a product that was compiled for three threads was wrong")


BUNDLE_PROPERTIES: dict[str, Callable[[Subject], None]] = {
    check.__name__: check
    for check in (bundle_weights, bundle_checks, bundle_state, bundle_capacities, bundle_threads)
}
