"""Where a tensor's elements lie in its storage."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """From the start of the storage to the end of its last element."""
        if not self.size:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        return (self.offset + last + 1) * self.dtype.itemsize  # type: ignore[no-any-return]

    @property
    def order(self) -> tuple[int, ...]:
        """Its axes from the outermost in. Those of size 1 lead, whatever strides they have."""
        spacing = [math.inf if n == 1 else stride for n, stride in zip(self.shape, self.strides)]
        return tuple(sorted(range(len(spacing)), key=lambda axis: -spacing[axis]))

    @property
    def is_dense(self) -> bool:
        """Whether it has each of the storage's first elements once, in any order."""
        expected = 1
        for axis in reversed(self.order):
            if self.shape[axis] != 1 and self.strides[axis] != expected:
                return False
            expected *= self.shape[axis]
        return self.offset == 0

    @property
    def repeats(self) -> bool:
        """As an expanded tensor does."""
        return any(size > 1 and not stride for size, stride in zip(self.shape, self.strides))


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())


def contiguous(dtype: torch.dtype, shape: Sequence[int]) -> Layout:
    strides, stride = [1] * len(shape), 1
    for axis in reversed(range(len(shape))):
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return Layout(dtype, tuple(shape), tuple(strides))


def dense(layout: Layout) -> Layout:
    """It, or else a contiguous one of its shape."""
    return layout if layout.is_dense else contiguous(layout.dtype, layout.shape)


def flat(dtype: torch.dtype, nbytes: int) -> Layout:
    return contiguous(dtype, [-(-nbytes // dtype.itemsize)])
