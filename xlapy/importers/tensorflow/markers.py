"""Carries run-time checks and fresh seeds across the bridge, as custom calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_custom_call_v2

from xlapy.ir import BOOL, I32, Builder, Function, Location, Node, TensorType, Value, ops
from xlapy.passes import rewrite
from xlapy.passes.rewrite import Replacement

_CHECK, _SEED = "tensorflow.check", "tensorflow.seed"


class Markers:
    """Those of one translation. Each has its own number, so TensorFlow merges no two."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._notes: list[tuple[str, str]] = []

    def check(self, node: str, message: str, holds: Any, value: Any = None) -> None:
        operands = [holds] if value is None else [holds, value]
        # The bridge drops an Assert, but only after TensorFlow has kept what it reads.
        kept = self._mark(_CHECK, node, message, operands, tf.TensorSpec([], tf.bool))
        tf.raw_ops.Assert(condition=kept, data=[kept])

    def seed(self, node: str) -> Any:
        """A seed for a stateless op, which differs each time that it runs."""
        return self._mark(_SEED, node, "", [], tf.TensorSpec([2], tf.int32))

    def _mark(
        self, target: str, node: str, message: str, operands: Sequence[Any], spec: Any
    ) -> Any:
        self._notes.append((node, message))
        number = str(len(self._notes) - 1)
        return xla_custom_call_v2(operands, target, number, True, [spec.dtype], [spec.shape])[0]

    def resolve(self, function: Function) -> Function:
        """`function` with the op that each marker stands for."""
        return rewrite(function, [self._resolve]) if self._notes else function

    def has(self, target: str) -> bool:
        return target in (_CHECK, _SEED)

    def build(self, build: Builder, target: str, number: str, operands: Sequence[Value]) -> Value:
        """Add the op that a marker stands for."""
        name, message = self._notes[int(number)]
        build.location = Location(self._origin, name=name)
        if target == _CHECK:
            build.apply_all(ops.Check(message), *operands)
            return build.full(TensorType((), BOOL), True)
        words = build.slice_axis(build.apply(ops.FreshSeed()), 0, 0, 2)
        return build.apply(ops.Bitcast(I32), words)

    def _resolve(self, node: Node, build: Builder) -> Replacement:
        if not isinstance(node.op, ops.CustomCall) or not self.has(node.op.target):
            return None
        result = self.build(build, node.op.target, str(node.op.config), node.operands)
        is_tuple = not isinstance(node.result_types[0], TensorType)
        return build.apply(ops.Tuple(), result) if is_tuple else result
