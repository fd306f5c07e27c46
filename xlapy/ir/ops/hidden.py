"""Ops that reach past a model's signature: run-time checks, and random state.

No backend sees them. `passes/hidden.py` turns them into ordinary ops, with inputs and results
that the runtime supplies and reads.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import field, frozen

from xlapy.errors import CheckError
from xlapy.ir.op import MultiResultOp, Op
from xlapy.ir.types import U32, Array, TensorType, Type

SEED_TYPE = TensorType((4,), U32)


@frozen
class Check(MultiResultOp):
    """Fails the call unless every element of a condition holds. It has no results.

    The operands are `(holds,)` or `(holds, value)`: booleans of any shape, and real numbers of
    that same shape. The error gives the node's location, then `message`, then one element of
    `value` at which `holds` is false:

        build.apply_all(ops.Check("an index must be below 3"), build.compare("LT", x, 3), x)
        # CheckError: model.onnx (lookup): an index must be below 3, but got 7

    Leave the condition unreduced, so that each row's verdict is its own. The ops after a failure
    still run until their loops end, so they must be safe on any value, as every op of ours is.
    A check may stand in loops, branches and calls, but not in the region of a reduce or the like.
    """

    dialect = "xlapy"
    takes_any_type = True  # Keeps it from being folded or hoisted.

    message: str

    @property
    def has_effects(self) -> bool:
        return True

    def result_type(self, *operands: Type) -> tuple[()]:
        tensors = [each for each in operands if isinstance(each, TensorType)]
        fits = len(operands) == len(tensors) in (1, 2) and tensors[0].element.is_bool
        self.require(fits, operands, "inputs", "it takes booleans, and perhaps a value")
        for value in tensors[1:]:
            real = value.element.is_integer or value.element.is_float
            problem = "the value must be real numbers, in the shape of the condition"
            self.require(real and value.shape == tensors[0].shape, operands, "inputs", problem)
        return ()

    def evaluate(self, holds: Array, value: Array | None = None) -> tuple[()]:
        if not np.all(holds):
            offender = None if value is None else np.asarray(value)[~np.asarray(holds)].max()
            raise CheckError(self.message, offender)
        return ()


@frozen
class CheckNote:
    """What is left of a `Check` once it is ordinary ops."""

    message: str
    place: str
    #: Which of the hidden results holds the offending value, if the check has one.
    value_result: int | None = None


@frozen
class RaiseFailure(MultiResultOp):
    """Takes the hidden results so far, and raises the error of the check that they name.

    The compiler puts one before each effect, so that nothing outside sees what a failure left.
    """

    dialect = "xlapy"
    takes_any_type = True

    checks: tuple[CheckNote, ...]

    @property
    def has_effects(self) -> bool:
        return True

    def result_type(self, *status: Type) -> tuple[()]:
        return ()

    def evaluate(self, *status: Any) -> tuple[()]:
        raise_failure(self.checks, status)
        return ()


def raise_failure(checks: Sequence[CheckNote], status: Sequence[Any]) -> None:
    """`status[0]` is 0, or the number of the check that failed, from 1."""
    if code := int(np.asarray(status[0])):
        note = checks[code - 1]
        value = None if note.value_result is None else np.asarray(status[note.value_result])[()]
        raise CheckError(note.message, value, note.place)


@frozen
class FreshSeed(Op):
    """Four ui32 words that differ each time it runs: in each call, and in each step of a loop.

    Use them as the key and counter of a stateless generator, one seed for each draw. Any two of
    the words will do for a shorter key. As the state of `RngBitGenerator`:

        words = build.reshape(build.apply(ops.FreshSeed()), (2, 2))
        state = build.apply(ops.BitcastResize(U64), words)

    It may stand wherever a `Check` may.

    With a `seed`, the words are the same in each newly compiled model, and all four are needed to
    tell draws apart. They are the seed, the number of earlier draws of this `stream` in the call,
    zero, and the number of earlier calls.
    """

    dialect = "xlapy"
    arity = 0
    takes_any_type = True  # Keeps it from being folded or hoisted.

    seed: int | None = field(default=None, kw_only=True)
    stream: str | None = field(default=None, kw_only=True)

    @property
    def has_effects(self) -> bool:
        return True

    def result_type(self) -> TensorType:
        self.require(0 <= (self.seed or 0) < 2**32, (), "seed", "the seed must fit in ui32")
        return SEED_TYPE

    def evaluate(self) -> Array:
        # The system's source has no state that a fork or a thread could share.
        return np.frombuffer(os.urandom(SEED_TYPE.nbytes), np.uint32)
