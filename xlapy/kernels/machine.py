"""What the schedules need to know of a processor."""

from __future__ import annotations

from attrs import frozen


@frozen
class Machine:
    """A processor with SIMD registers and caches. The defaults are cautious."""

    vector_bytes: int = 16
    vector_registers: int = 16
    l1_bytes: int = 32 * 1024
    l2_bytes: int = 256 * 1024
    threads: int = 1
    #: Whether its code generator renders int8 dot products, as `PortableArithmetic` does.
    multiplies_bytes: bool = False
    #: Whether scalar indices should be 32 bits wide where they fit.
    narrow_indices: bool = False

    def lanes(self, itemsize: int) -> int:
        return max(self.vector_bytes // itemsize, 1)

    def task_count(self, work: int) -> int:
        """How many tasks to cut about `work` scalar operations into.

        A task must outweigh the cost of handing it over, and the whole must outweigh moving its
        data between cores. Each thread gets several, so that one which starts late holds nobody up.
        """
        tasks = work // (3000 * self.lanes(4))
        return 1 if self.threads == 1 or tasks < 8 else min(tasks, 8 * self.threads)


@frozen
class GridMachine:
    """A GPU-like processor: it runs many blocks of threads, each block with a shared memory."""

    block_threads: int = 256
    #: The widest access that one thread can make.
    access_bytes: int = 16
    shared_bytes: int = 48 * 1024
    #: How many blocks it takes to occupy every multiprocessor once.
    resident_blocks: int = 128

    @property
    def busy_threads(self) -> int:
        """How many threads it takes to hide the latency of memory."""
        return 4 * self.resident_blocks * self.block_threads
