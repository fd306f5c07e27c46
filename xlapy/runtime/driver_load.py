"""The load step: a device's driver builds a program's code, before the program's first run."""

from __future__ import annotations

import time
from collections.abc import Callable

from attrs import evolve

from xlapy.backend import (
    BackendError,
    BackendUnavailableError,
    DeviceError,
    Executable,
    RejectedError,
)
from xlapy.backend.errors import blame, blaming, describe_exception
from xlapy.backend.partition import Partition
from xlapy.compiler.program import CompiledProgram, Launch
from xlapy.compiler.reproducers import save_listings, save_partition
from xlapy.compiler.settings import Settings
from xlapy.compiler.stages import Stages, compile_loading
from xlapy.errors import StoppedError
from xlapy.runtime.device import Device, shared_device

_DOING = "building its code for the device"


def _has_load_step(code: object) -> bool:
    return isinstance(code, Executable) and type(code).load_on is not Executable.load_on


def launches_to_load(program: CompiledProgram) -> list[Launch]:
    steps = (node.op for node in program.plan.walk())
    return [each for each in steps if isinstance(each, Launch) and _has_load_step(each.code)]


class DriverLoad:
    """Of one program. Keep it with the program, since it holds open the devices with the code."""

    def __init__(self, device: Device, settings: Settings) -> None:
        self._device, self._settings = device, settings
        self._fallback: Device | None = None
        self._reproducer = ""

    def run(self, program: CompiledProgram, stages: Callable[[], Stages] | None) -> CompiledProgram:
        """`program`, with the time in its report. `stages` gives its graph, if it has one."""
        start = time.perf_counter()
        for launch in launches_to_load(program):
            assert isinstance(launch.code, Executable)
            fallback = program.fallback.spec if launch.on_fallback and program.fallback else None
            device = self._device_of(fallback)
            if error := _failure(launch.code, device):
                if stages is None:
                    report, inputs = program.report, ", ".join(program.report.inputs)
                    origin = f"it is the program of {report.loaded_from} for {inputs}"
                    message = _lines(describe_exception(error), save_listings(launch.code), origin)
                    raise blame(device.name, _DOING, BackendError(message), BackendError) from error
                program = self._compile_again(program, stages())
                break
        seconds = program.report.compile_seconds + time.perf_counter() - start
        return evolve(program, report=evolve(program.report, compile_seconds=seconds))

    def _device_of(self, fallback: str | None) -> Device:
        if fallback is None:
            return self._device
        self._fallback = shared_device(self._settings.fallback_backend(fallback))
        return self._fallback

    def _compile_again(self, failed: CompiledProgram, stages: Stages) -> CompiledProgram:
        """A program has no graph. So only a second compile can save or split the partition."""

        def load(partition: Partition) -> None:
            is_own = partition.compiler is stages.target.compiler
            device = self._device_of(None if is_own else partition.backend)
            if error := _failure(partition.executable, device):
                # The search through a rejected partition fails many times, for the one cause.
                self._reproducer = self._reproducer or _lines(
                    save_listings(partition.executable),
                    save_partition(partition.graph, device.name),
                )
                message = _lines(describe_exception(error), self._reproducer)
                with blaming(device.name, _DOING):
                    if isinstance(error, RejectedError):
                        raise RejectedError(message, error.node) from error
                    raise BackendError(message) from error

        made, first = compile_loading(stages, load), failed.report
        report = evolve(
            made.report,
            inputs=first.inputs,
            specialized=first.specialized,
            compile_seconds=first.compile_seconds,
        )
        return evolve(failed, plan=made.plan, fallback=made.fallback, report=report)


def _failure(code: Executable, device: Device) -> Exception | None:
    """Load it. What is no fault of the code is raised."""
    try:
        code.load_on(device.executor)
    except (BackendUnavailableError, StoppedError):
        raise
    except DeviceError as error:
        raise blame(device.name, _DOING, error, BackendError) from error
    except Exception as error:
        return error
    return None


def _lines(*parts: str) -> str:
    return "\n".join(part.rstrip() for part in parts if part)
