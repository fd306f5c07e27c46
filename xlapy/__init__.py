"""An ML compiler backend SDK: run StableHLO models on new hardware from one small package."""

from xlapy.backend import Backend, Compiler, Executable, StreamExecutor, TransferManager, hookimpl
from xlapy.backend import list_backends as backends
from xlapy.errors import CheckError, StoppedError, XlapyError
from xlapy.importers.formats import parse
from xlapy.importers.model import Model
from xlapy.ir import Builder
from xlapy.runtime import CompiledModel, DeviceArray, compile, device_put, load
from xlapy.stopping import StopFlag

__all__ = [
    "Backend",
    "Builder",
    "CheckError",
    "CompiledModel",
    "Compiler",
    "DeviceArray",
    "Executable",
    "Model",
    "StopFlag",
    "StoppedError",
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
