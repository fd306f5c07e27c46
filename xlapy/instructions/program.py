"""The instruction IR: typed buffers, and instructions that read and write them."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from functools import cached_property
from typing import TypeAlias

from attrs import field, frozen

from xlapy.instructions.layout import Layout
from xlapy.ir import Array, Location, Op, TensorType


class Role(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"
    CONSTANT = "constant"
    SCRATCH = "scratch"
    #: In a device's local memory, for the length of one kernel.
    LOCAL = "local"


@frozen(eq=False)
class Buffer:
    """A piece of device memory. Only a constant has a `value`."""

    name: str
    type: TensorType
    role: Role
    value: Array | None = field(default=None, repr=False)
    #: None is row-major with no padding. Only `assign_layouts` gives any other.
    layout: Layout | None = None


@frozen
class View:
    """A dense tensor that starts `offset` bytes into a buffer."""

    buffer: Buffer
    type: TensorType
    offset: int = 0


@frozen(eq=False)
class Compute:
    """Run `op`, with one input per operand and one output per result.

    A view that is both an input and an output is `@inout`. Each of the op's `updated_operands` is
    always so, and the op then writes only what changes.
    """

    op: Op
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    location: Location | None = None


@frozen(eq=False)
class Copy:
    """Copy bytes between views of equal size that do not overlap."""

    target: View
    source: View


@frozen(eq=False)
class Alloc:
    """A scratch buffer's life begins. A mark only: its place in the arena is fixed."""

    buffer: Buffer


@frozen(eq=False)
class Dealloc:
    buffer: Buffer


@frozen(eq=False)
class Loop:
    """Run `condition`; stop unless the boolean scalar `predicate` is true; run `body`; repeat."""

    condition: Block
    predicate: View
    body: Block


@frozen(eq=False)
class Branch:
    """Run the block that the i32 scalar `index` picks, or the last if it is out of range."""

    index: View
    blocks: tuple[Block, ...]


Instruction: TypeAlias = Compute | Copy | Alloc | Dealloc | Loop | Branch
Block: TypeAlias = tuple[Instruction, ...]


@frozen(eq=False)
class Arena:
    """Where each scratch buffer lies in one allocation of `size` bytes."""

    offsets: Mapping[Buffer, int]
    size: int


@frozen(eq=False)
class Program:
    """What a backend compiles. Inputs and constants are never written."""

    name: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    constants: tuple[Buffer, ...]
    body: Block
    arena: Arena
    #: For each output that takes over a donated input's memory, that input, both by position.
    #: The output starts with the input's value, and no instruction names the input.
    aliases: Mapping[int, int] = field(factory=dict)
    #: Only for a compiler that `reads_stop_flag`, and a program with loops: its last input, an i32
    #: that the host sets during the run. No instruction names it. Once it is not 0, end the run.
    stop_flag: View | None = field(default=None, kw_only=True)

    @property
    def constant_values(self) -> tuple[Array, ...]:
        return tuple(each.value for each in self.constants if each.value is not None)

    def slot(self, view: View) -> tuple[int, int]:
        """Which of an executable's buffers holds a view, and at what byte offset."""
        if view.buffer in self._numbers:
            return self._numbers[view.buffer], view.offset
        return len(self._numbers), self.arena.offsets[view.buffer] + view.offset

    @cached_property
    def _numbers(self) -> dict[Buffer, int]:
        passed = (*self.inputs, *self.outputs, *self.constants)
        return {buffer: number for number, buffer in enumerate(passed)}
