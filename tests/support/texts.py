"""What the tests of the readers and of the printer have in common."""

import os
from pathlib import Path

import numpy as np
import pytest

from xlapy.importers.formats import parse
from xlapy.ir import TensorType, evaluate

FULL = os.environ.get("XLAPY_FULL") == "1"


def sample(name):
    return (Path(__file__).with_name("samples") / f"{name}.mlir").read_text(encoding="utf-8")


def main_of(text):
    return parse(text).specialize().main


def specialize_for(model, *arguments):
    types = [TensorType.of(np.asarray(each)) for each in arguments]
    return model.specialize(types, dict(enumerate(arguments))).main


def run_text(text, *arguments):
    return evaluate(specialize_for(parse(text), *arguments), [np.asarray(x) for x in arguments])


def one_op(op, inputs, results):
    """A module whose main is `op` on `%a`, `%b` and so on. Types are given as in `4x2xf32`."""
    inputs, results = ([f"tensor<{each}>" for each in x.split()] for x in (inputs, results))
    parameters = ", ".join(f"%{name}: {type_}" for name, type_ in zip("abcdef", inputs))
    returned, types = ", ".join(f"%r#{i}" for i in range(len(results))), ", ".join(results)
    given = types if len(results) == 1 else f"({types})"
    return (
        f"func.func @main({parameters}) -> ({types}) {{\n"
        f"  %r:{len(results)} = {op} : ({', '.join(inputs)}) -> {given}\n"
        f"  return {returned} : {types}\n}}\n"
    )


def corpus_root():
    """The folder of StableHLO's public test vectors. CI must have it."""
    if "XLAPY_CORPUS" not in os.environ and os.environ.get("CI") != "true":
        pytest.skip("set XLAPY_CORPUS to a folder with StableHLO's testdata/ and interpret/")
    return Path(os.environ["XLAPY_CORPUS"])
