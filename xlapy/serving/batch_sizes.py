"""How large batches may be, and how long they wait."""

from __future__ import annotations

import os
from itertools import pairwise

from attrs import field, frozen

from xlapy.serving.status import invalid

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@frozen
class BatchingParameters:
    """The fields and defaults of TensorFlow Serving's message of this name."""

    max_batch_size: int = 1000
    batch_timeout_micros: int = 0
    max_enqueued_batches: int = 10
    num_batch_threads: int = CORES
    enable_large_batch_splitting: bool = False
    max_execution_batch_size: int | None = None
    allowed_batch_sizes: tuple[int, ...] = field(default=(), converter=tuple[int, ...])

    def __attrs_post_init__(self) -> None:
        for name in ("max_batch_size", "max_enqueued_batches", "num_batch_threads"):
            if getattr(self, name) < 1:
                raise invalid(f"{name} must be positive, not {getattr(self, name)}")
        if self.batch_timeout_micros < 0:
            raise invalid(f"batch_timeout_micros is negative: {self.batch_timeout_micros}")
        if not 1 <= self.largest_batch <= self.max_batch_size:
            raise invalid("max_execution_batch_size must be from 1 to max_batch_size")
        sizes = self.allowed_batch_sizes or (self.largest_batch,)
        ends = sorted({self.largest_batch, self.max_batch_size})
        if sizes[-1] not in ends or any(a >= b for a, b in pairwise((0, *sizes))):
            rule = f"be positive, increase, and end at {' or '.join(map(str, ends))}"
            raise invalid(f"allowed_batch_sizes must {rule}; they are {list(sizes)}")
        if sizes[-1] > self.largest_batch:
            # TensorFlow Serving makes the list end at max_batch_size, though no such batch runs.
            smaller = [size for size in sizes if size < self.largest_batch]
            object.__setattr__(self, "allowed_batch_sizes", (*smaller, self.largest_batch))

    @property
    def largest_batch(self) -> int:
        if self.enable_large_batch_splitting and self.max_execution_batch_size is not None:
            return self.max_execution_batch_size
        return self.max_batch_size

    @property
    def largest_request(self) -> int:
        if self.enable_large_batch_splitting and self.max_execution_batch_size is None:
            return self.queue_rows
        return self.max_batch_size

    @property
    def queue_rows(self) -> int:
        return self.max_enqueued_batches * self.largest_batch

    def check_request(self, rows: int) -> None:
        if rows > (limit := self.largest_request):
            raise invalid(f"Task size {rows} is larger than maximum input batch size {limit}")

    def padded_size(self, rows: int) -> int:
        """The next allowed size, or with none listed the next power of two."""
        sizes = self.allowed_batch_sizes or (1 << (rows - 1).bit_length(),)
        return min([size for size in sizes if size >= rows] + [self.largest_batch])
