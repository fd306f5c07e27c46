"""Finds the devices that the options ask for."""

import os

import pyopencl as cl

from xlapy.backend import BackendUnavailableError
from xlapy_opencl.options import OpenClOptions

#: Only a built kernel tells the size of its subgroups, so count on few. The driver checks it.
SUBGROUP_THREADS = 8
_KINDS = {name: getattr(cl.device_type, name.upper()) for name in ("gpu", "accelerator", "cpu")}
_ADVICE = "install your GPU's OpenCL driver, or PoCL for a CPU (apt install pocl-opencl-icd)"
_FIRST_PROCESS = os.getpid()


def refuse_after_fork() -> None:
    """A driver starts its threads when it is first asked for devices, and a child has none."""
    if os.getpid() != _FIRST_PROCESS:
        raise BackendUnavailableError("OpenCL does not survive a fork: use the 'spawn' method")


def version(device: cl.Device) -> tuple[int, ...]:
    return tuple(map(int, device.version.split()[1].split(".")))  # "OpenCL 3.0 ..."


def _is_usable(device: cl.Device) -> bool:
    has_i64 = device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions
    rounds = device.single_fp_config & cl.device_fp_config.ROUND_TO_NEAREST
    is_ready = device.available and device.compiler_available and version(device) >= (1, 2)
    return bool(is_ready and has_i64 and rounds and device.endian_little)


def _kind(device: cl.Device) -> str:
    return next((name for name, bit in _KINDS.items() if device.type & bit), "cpu")


def find_devices(options: OpenClOptions) -> list[cl.Device]:
    """The first that matches, and all that are like it: they share one compiler."""
    refuse_after_fork()
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise BackendUnavailableError(f"no OpenCL driver ({error}); {_ADVICE}") from None
    usable = [x for platform in platforms for x in platform.get_devices() if _is_usable(x)]
    usable.sort(key=lambda device: list(_KINDS).index(_kind(device)))
    if not usable:
        raise BackendUnavailableError(f"no device with OpenCL 1.2 and a compiler; {_ADVICE}")
    wanted = options.device.lower()
    found = [x for x in usable if options.platform.lower() in x.platform.name.lower()]
    if wanted.isdecimal():
        found = [x for x in found if usable.index(x) == int(wanted)]
    else:
        found = [x for x in found if wanted in (_kind(x) if wanted in _KINDS else x.name.lower())]
    if not found:
        listed = (f"{n}: {x.name} ({_kind(x)}, {x.platform.name})" for n, x in enumerate(usable))
        raise BackendUnavailableError(f"no such OpenCL device; there are {'; '.join(listed)}")
    return [x for x in found if (x.name, x.platform) == (found[0].name, found[0].platform)]
