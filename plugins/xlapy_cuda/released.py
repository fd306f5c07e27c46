"""Reads the executables that xlapy 0.1 saved, which held this plugin's own steps."""

from __future__ import annotations

from typing import Any

from attrs import frozen

from xlapy.backend import (
    DeviceCode,
    KernelLaunch,
    LaunchBranch,
    LaunchExecutable,
    LaunchList,
    LaunchLoop,
    unpack,
)


# Each had the fields of its base class, in the same order.
@frozen
class LaunchStep(KernelLaunch): ...


@frozen
class LoopStep(LaunchLoop): ...


@frozen
class BranchStep(LaunchBranch): ...


def load_released(data: bytes) -> LaunchExecutable:
    steps, kernels, image, scratch_size, constants = unpack(
        data, (LaunchStep, LoopStep, BranchStep)
    )
    launches = LaunchList(_migrate(steps), DeviceCode(image, kernels), scratch_size)
    return LaunchExecutable(launches, constants)


def _migrate(step: Any) -> Any:
    if isinstance(step, tuple):
        return tuple(map(_migrate, step))
    if isinstance(step, LoopStep):
        return LaunchLoop(_migrate(step.condition), step.predicate, _migrate(step.body))
    if isinstance(step, BranchStep):
        return LaunchBranch(step.index, _migrate(step.branches))
    return KernelLaunch(step.kernel, step.label, step.tasks, step.threads, step.slots)
