"""Damaged text gives a model or an XlapyError, and nothing else."""

import random
import re

import numpy as np
import pytest

from tests.support.mlir import through_mlir
from tests.support.texts import FULL, sample, specialize_for
from xlapy import XlapyError
from xlapy.importers.formats import parse

TOKEN = re.compile(r'"[^"\n]*"|[%@#^]?[A-Za-z_][\w.]*(?<!\dx)|%\d+|-?\d+|\S')
ODD_TOKENS = [
    *("0", "1", "2", "-1", "-7", "1.5", "1e999", "9" * 18, "9" * 20, "9" * 5000, "0x", "?"),
    *(
        "[]",
        "[0, 0]",
        "[[1]]",
        "{}",
        "()",
        '""',
        '"\\FF"',
        "unit",
        "true",
        "@main",
        "\0",
        "é",
        "\ud800",
    ),
    *("tuple<>", "!stablehlo.token", "tensor<*xf32>", "tensor<0xi1>", "dense<1> : tensor<i1>"),
]
TYPE = re.compile(r"tensor<[^<>]*>")
OP_NAME = re.compile(r"(?:stablehlo|chlo)\.\w+")


def kind(token):
    return "number" if token[-1].isdigit() and token[0] not in "%@#" else token[0]


def mutate(text, rng):
    tokens = list(TOKEN.finditer(text))
    token, other = rng.choice(tokens), rng.choice(tokens)
    before, after = text[: token.start()], text[token.end() :]
    match rng.randrange(9):
        case 0:
            return before + after
        case 1:
            return before + rng.choice(ODD_TOKENS) + after
        case 2:
            return before + other[0] + after
        case 3:
            return (
                before + rng.choice([t[0] for t in tokens if kind(t[0]) == kind(token[0])]) + after
            )
        case 4:
            number = rng.choice(list(re.finditer(r"(?<=[\[ =<])-?\d+", text)))
            return text[: number.start()] + rng.choice(ODD_TOKENS[:9]) + text[number.end() :]
        case 5:  # Every use of a type changes, so that the damage gets past the parser.
            types = TYPE.findall(text)
            return text.replace(rng.choice(types), rng.choice([*types, *ODD_TOKENS[-5:-1]]))
        case 6:
            names = list(OP_NAME.finditer(text))
            name = rng.choice(names)
            return text[: name.start()] + rng.choice(names)[0] + text[name.end() :]
        case 7:
            value = rng.choice(list(re.finditer(r"(?<== )(\[[^\]]*\]|\w+<[^>]*>|\w+ : \w+)", text)))
            return text[: value.start()] + rng.choice(ODD_TOKENS) + text[value.end() :]
    return before + text[min(token.end() + rng.randrange(60), len(text)) :]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("generic", [False, True])
@pytest.mark.parametrize("name", ["static", "derived"])
def test_mutated_text_gives_a_model_or_an_xlapy_error(name, generic):
    text = through_mlir(sample(name), generic=True) if generic else sample(name)
    accepted, count = 0, 4000 if FULL else 250
    for seed in range(count):
        try:
            model = parse(mutate(text, random.Random(seed)), "m.mlir")
            if model.signature.is_open:
                specialize_for(model, np.int32(2), np.zeros((3, 4), np.float32))
            accepted += 1
        except XlapyError as error:
            assert re.match(r"m\.mlir:\d+:\d+: |input \d|the model takes", str(error)), seed
    assert 0 < accepted < count / 2


def test_truncated_text_is_refused():
    text = sample("static")
    for end in range(0, text.index("#name = loc") - 2, 37):
        with pytest.raises(XlapyError):
            parse(text[:end])
