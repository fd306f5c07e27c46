"""An ML compiler backend SDK: run StableHLO models on new hardware from one small package."""

from xlapy.backend import Backend, Compiler, Executable, StreamExecutor, TransferManager, hookimpl
from xlapy.backend import list_backends as backends
from xlapy.errors import XlapyError
from xlapy.importers.formats import parse
from xlapy.importers.model import Model
from xlapy.ir import Builder
from xlapy.runtime import CompiledModel, DeviceArray, compile, device_put, load

__all__ = [
    "Backend",
    "Builder",
    "CompiledModel",
    "Compiler",
    "DeviceArray",
    "Executable",
    "Model",
    "StreamExecutor",
    "TransferManager",
    "XlapyError",
    "backends",
    "compile",
    "device_put",
    "hookimpl",
    "load",
    "parse",
]
