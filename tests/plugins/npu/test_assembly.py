import random

import pytest

from tests.support.cli import DEMO_MODEL
from tests.support.npu import executable_of
from tests.support.programs import tangled_function
from xlapy import load
from xlapy_npu.machine import assemble
from xlapy_npu.machine.assembly import disassemble
from xlapy_npu.machine.encoding import decode, encode
from xlapy_npu.machine.faults import BadCodeError


def test_the_encoding_worked_out_by_hand():
    binary = assemble("top:\n add r5, r200, -3 ; a comment\n jump top")
    assert binary.hex(" ") == "02 01 05 01 c8 01 00 05 09 00 00"


@pytest.mark.parametrize("make", [lambda: load(DEMO_MODEL), lambda: tangled_function(3)])
def test_a_listing_assembles_to_the_same_bytes(make):
    executable = executable_of(make())
    assert assemble(executable.listings()["assembly"]) == executable.binary


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("fly r1", "there is no instruction 'fly'"),
        ("add r1, 2", "add takes 3 operand"),
        ("set 1, 2", "operand 1 of set is no valid register"),
        ("set r4096, 2", "operand 1 of set is no valid register"),
        ("set r1, 99999999999999999999", "operand 2 of set is no valid number"),
        ("jump nowhere", "there is no label 'nowhere'"),
        ("jump 7", "operand 1 of jump is no valid label"),
        ("drain (2, f32@0[1]", "a bracket is never closed"),
        ("drain (2), f16@0[1]", "operand 2 of drain is no valid scratchpad region"),
        ("drain (2), f32@w0+0[1]", "operand 2 of drain is no valid scratchpad region"),
    ],
)
def test_the_assembler_names_the_line(line, problem):
    with pytest.raises(BadCodeError, match=f"line 3: {problem}"):
        assemble(f"halt\n\n{line}")


def test_damaged_code_is_refused_or_is_another_valid_program():
    binary, rng, refused = executable_of(tangled_function(1)).binary[:600], random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(binary[: rng.randrange(1, len(binary))])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            code = decode(bytes(damaged))
        except BadCodeError:
            refused += 1
        else:
            assert assemble(disassemble(bytes(damaged))) == encode(code)
    assert 0 < refused < 300
