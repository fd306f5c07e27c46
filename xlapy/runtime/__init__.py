"""Running a compiled program: devices, arrays, pools and collectives."""

from xlapy.compiler.fallback import UnsupportedNodesError
from xlapy.runtime.ahead_of_time import compile_ahead_of_time
from xlapy.runtime.api import compile, compile_parallel, device_put
from xlapy.runtime.arguments import InputError
from xlapy.runtime.compiled import CompiledModel
from xlapy.runtime.device import DeletedArrayError, Device, DeviceArray
from xlapy.runtime.loading import load

__all__ = [
    "CompiledModel",
    "DeletedArrayError",
    "Device",
    "DeviceArray",
    "InputError",
    "UnsupportedNodesError",
    "compile",
    "compile_ahead_of_time",
    "compile_parallel",
    "device_put",
    "load",
]
