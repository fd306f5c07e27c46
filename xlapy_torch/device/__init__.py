"""The PyTorch device "xlapy": eager code whose data stays on a backend.

`kernels` and `calls` record each op as `steps`. When a value is needed, `recording` hands them
to `programs`, which compiles them or finds that it has.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from xlapy.runtime.device import shared_device
from xlapy_torch.device import internals, module
from xlapy_torch.device.kernels import register_kernels
from xlapy_torch.device.layers import register_layers
from xlapy_torch.device.programs import Programs
from xlapy_torch.device.recording import recorder
from xlapy_torch.options import Options


def start(options: Options) -> None:
    """Register the device, or move it to another backend. Tensors follow as they are used."""
    programs = Programs(options, shared_device(options.backend))
    with recorder.lock:
        if hasattr(recorder, "programs"):
            recorder.flush()
        else:
            _register()
        recorder.programs = programs


@internals.private_api()
def _register() -> None:
    if problem := internals.unknown_version():
        warnings.warn(problem, stacklevel=5)
    internals.register_device(module)
    register_kernels()
    register_layers()
    torch.empty(1, device=internals.NAME)  # On another version, this is the likeliest to fail.
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(*_: Any) -> None:
    """An error in the gradients is raised before any weight changes."""
    if not torch.compiler.is_compiling():
        module.synchronize()
        recorder.numbers_vary = True


def _after_step(*_: Any) -> None:
    """The update is a program of its own: with no checks, it can reuse the weights' memory."""
    if not torch.compiler.is_compiling():
        try:
            module.synchronize()
        finally:
            recorder.numbers_vary = False
