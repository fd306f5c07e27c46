"""Walks a program over host memory, so that a kernel library has only its kernels to write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from xlapy.errors import XlapyError
from xlapy.instructions.program import Block, Branch, Compute, Copy, Loop, Program, View
from xlapy.ir import Array, Op
from xlapy.stopping import raise_if_stopped

#: Called as `kernel(op, inputs, outputs)`, it fills the outputs. An output may share an input's
#: memory: always for the op's `updated_operands`, and sometimes for an elementwise op.
Kernel: TypeAlias = Callable[[Op, Sequence[Array], Sequence[Array]], object]


def interpret(program: Program, buffers: Sequence[Array], kernel: Kernel) -> None:
    """Run `program`, doing its copies, loops and branches here and each `Compute` with `kernel`.

    `buffers` are dense arrays of any dtype: the inputs, outputs and constants, then the arena.
    """
    declared = (*program.inputs, *program.outputs, *program.constants)
    sizes = [*(buffer.type.nbytes for buffer in declared), program.arena.size]
    if len(buffers) != len(sizes):
        raise XlapyError(
            f"{program.name} needs {len(sizes)} buffers (its inputs, outputs and constants, "
            f"then the arena), but got {len(buffers)}"
        )
    for position, (array, size) in enumerate(zip(buffers, sizes)):
        if array.nbytes < size or not array.flags.c_contiguous:
            raise XlapyError(f"buffer {position} of {program.name} must be {size} dense bytes")
    *given, arena = [array.reshape(-1).view(np.uint8) for array in buffers]
    memory = dict(zip(declared, given))
    memory.update({buffer: arena[offset:] for buffer, offset in program.arena.offsets.items()})

    def bytes_of(view: View) -> Array:
        return memory[view.buffer][view.offset : view.offset + view.type.nbytes]

    def array_of(view: View) -> Array:
        return bytes_of(view).view(view.type.dtype).reshape(view.type.shape)

    def run(block: Block) -> None:
        for step in block:
            if isinstance(step, Compute):
                kernel(step.op, [*map(array_of, step.inputs)], [*map(array_of, step.outputs)])
            elif isinstance(step, Copy):
                bytes_of(step.target)[:] = bytes_of(step.source)
            elif isinstance(step, Loop):
                run(step.condition)
                while array_of(step.predicate):
                    raise_if_stopped()
                    run(step.body)
                    run(step.condition)
            elif isinstance(step, Branch):
                index = int(array_of(step.index))
                run(step.blocks[index if 0 <= index < len(step.blocks) else -1])

    run(program.body)
