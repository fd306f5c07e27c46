"""What the schedules need to know of a processor."""

from __future__ import annotations

from numbers import Real

from attrs import field, frozen

from xlapy.errors import XlapyError
from xlapy.kernels.matrix_unit import MatrixUnit
from xlapy.kernels.space import power_of_two_below

#: Less work than this many tasks' worth stays on one thread.
MIN_TASKS = 8


def require(machine: object, name: str, holds: bool, rule: str) -> None:
    if not holds:
        value = getattr(machine, name)
        raise XlapyError(f"{type(machine).__name__}.{name} must be {rule}, not {value!r}")


def require_whole(machine: object, **least: int) -> None:
    """Each named field is a whole number from its least value up. `1.5 * 1024` becomes an int."""
    for name, bound in least.items():
        value = getattr(machine, name)
        is_whole = isinstance(value, Real) and float(value) % 1 == 0 and float(value) >= bound
        require(machine, name, is_whole, f"a whole number of at least {bound}")
        object.__setattr__(machine, name, int(value))


@frozen
class Machine:
    """A processor with SIMD registers and caches. The defaults are cautious."""

    #: The schedules use the greatest power of two within it.
    vector_bytes: int = 16
    vector_registers: int = 16
    l1_bytes: int = 32 * 1024
    l2_bytes: int = 256 * 1024
    threads: int = 1
    #: Lets `render_program` and `CrossCompiler`, which do their own rendering, multiply four bytes
    #: in each lane where `matrix_units` has none for integers. The schedules do not read it.
    multiplies_bytes: bool = False
    #: Whether its code generator takes routines on f16 and bf16, and products that decode packed
    #: weights. `Arithmetic` does.
    narrow_storage: bool = field(default=False, kw_only=True)
    #: Whether scalar indices should be 32 bits wide where they fit.
    narrow_indices: bool = False
    #: Best first. To list one says that its code generator renders `MultiplyAccumulate`.
    matrix_units: tuple[MatrixUnit, ...] = field(
        default=(), converter=tuple[MatrixUnit, ...], kw_only=True
    )

    def __attrs_post_init__(self) -> None:
        require_whole(self, vector_bytes=0, vector_registers=0, l1_bytes=0, l2_bytes=0, threads=1)
        alone = all(isinstance(x, MatrixUnit) and x.threads == 1 for x in self.matrix_units)
        require(self, "matrix_units", alone, "MatrixUnits that one thread runs")

    def lanes(self, itemsize: int) -> int:
        return power_of_two_below(self.vector_bytes // itemsize)

    @property
    def task_work(self) -> int:
        """The scalar operations that repay handing a task over."""
        return 3000 * self.lanes(4)

    def task_count(self, work: int) -> int:
        """How many tasks to cut about `work` scalar operations into.

        A task must outweigh the cost of handing it over, and the whole must outweigh moving its
        data between cores. Each thread gets several, so that one which starts late holds nobody up.
        """
        tasks = work // self.task_work
        return 1 if self.threads == 1 or tasks < MIN_TASKS else min(tasks, 8 * self.threads)


@frozen
class GridMachine:
    """A GPU-like processor: it runs many blocks of threads, each block with a shared memory."""

    #: The most threads in a block.
    block_threads: int = 256
    #: The widest access that one thread can make. A single element is never cut, and from 16
    #: bytes up nor is a vector of four: four 8-byte elements are then the renderer's to halve.
    access_bytes: int = 16
    #: The most shared memory in a block.
    shared_bytes: int = 48 * 1024
    #: As for a `Machine`.
    narrow_storage: bool = field(default=False, kw_only=True)
    #: How many blocks it takes to occupy every multiprocessor once.
    resident_blocks: int = 128
    #: How many neighbouring threads can read each other's registers, as a warp's can. More than 1
    #: says that its code generator renders `Exchange`.
    subgroup_threads: int = field(default=1, kw_only=True)
    #: Best first. To list one says that its code generator renders `MultiplyAccumulate` and
    #: `LoadFragment`.
    matrix_units: tuple[MatrixUnit, ...] = field(
        default=(), converter=tuple[MatrixUnit, ...], kw_only=True
    )

    def __attrs_post_init__(self) -> None:
        require_whole(self, block_threads=1, access_bytes=1, shared_bytes=0, resident_blocks=0)
        require_whole(self, subgroup_threads=1)
        for name in ("access_bytes", "subgroup_threads"):
            require(self, name, getattr(self, name).bit_count() == 1, "a power of two")
        are_units = all(isinstance(each, MatrixUnit) for each in self.matrix_units)
        require(self, "matrix_units", are_units, "MatrixUnits")

    @property
    def busy_threads(self) -> int:
        """How many threads it takes to hide the latency of memory."""
        return 4 * self.resident_blocks * self.block_threads
