"""A program as the host sees it: launches, and the loops and branches around them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from attrs import field, frozen

#: The number of one of an executable's buffers, and a byte offset into it.
Slot: TypeAlias = tuple[int, int]


@frozen(cache_hash=True)
class DeviceCode:
    """All that a driver is given to load."""

    #: Source text, or a binary.
    image: bytes = field(repr=False)
    #: The names of the kernels in it.
    kernels: tuple[str, ...] = field(converter=tuple[str, ...])
    #: For the driver's compiler, if it has one.
    options: str = ""


@frozen
class KernelLaunch:
    """Run a kernel as `tasks` independent tasks, each on `threads` threads.

    With live extents a kernel reads its lengths from its slots, and a task that has no work
    returns at once. So the counts are those of the capacity, and the host never waits for a length.
    """

    kernel: str
    #: What errors call it. It may quote the user's model.
    label: str
    tasks: int
    threads: int
    #: One for each of the routine's `used_operands`.
    slots: tuple[Slot, ...]


@frozen
class LaunchLoop:
    """Run `condition`. While the byte at `predicate` is not 0, run `body` and then `condition`."""

    condition: Steps
    predicate: Slot
    body: Steps


@frozen
class LaunchBranch:
    """Run the branch that the i32 at `index` picks, or the last if that is out of range."""

    index: Slot
    branches: tuple[Steps, ...]


Step: TypeAlias = KernelLaunch | LaunchLoop | LaunchBranch
Steps: TypeAlias = tuple[Step, ...]


@frozen
class LaunchList:
    """Slots number the buffers as `Executable` orders them: inputs, outputs, constants, scratch."""

    steps: Steps
    code: DeviceCode
    scratch_size: int

    def walk(self) -> Iterator[Step]:
        """Every step, those inside loops and branches too."""
        return _walk(self.steps)


def _walk(steps: Steps) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, LaunchLoop):
            yield from _walk(step.condition + step.body)
        elif isinstance(step, LaunchBranch):
            for branch in step.branches:
                yield from _walk(branch)
