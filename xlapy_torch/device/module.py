"""`torch.xlapy`: what PyTorch asks of a device's module."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from xlapy_torch.device import internals, noise
from xlapy_torch.device.recording import recorder
from xlapy_torch.device.tensors import check_device


def synchronize(device: Any = None) -> None:
    """Run the ops that are recorded, and raise the error of any that has failed."""
    check_device(device)
    internals.untraced(recorder.synchronize)()


def memory_allocated(device: Any = None) -> int:
    """The bytes that tensors and programs hold on the device."""
    opened = recorder.programs.device
    return opened.executor.memory_statistics().bytes_in_use - opened.pool.idle_bytes


def max_memory_allocated(device: Any = None) -> int:
    """The most bytes that the device has held, with those kept for reuse."""
    return recorder.programs.device.executor.memory_statistics().peak_bytes_in_use


def empty_cache() -> None:
    recorder.programs.device.pool.shrink(0)


def manual_seed(seed: int) -> None:
    noise.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: Any = None) -> torch.Tensor:
    return noise.get_state()


def set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    noise.set_state(state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def is_available() -> bool:
    return True


is_initialized = is_available
#: Without this, a checkpoint does not save the random state.
_initialized = True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


set_device = check_device


def device(device: Any) -> contextlib.AbstractContextManager[None]:
    check_device(device)
    return contextlib.nullcontext()
