"""The backend contract: the four interfaces, ready-made parts for them, and discovery."""

from xlapy.archive.container import ArchiveError, pack, unpack
from xlapy.backend.collectives import Collectives, Participant
from xlapy.backend.compiler import AotCompilationOptions, AotProgram, Compiler
from xlapy.backend.discovery import BackendStatus, get_backend, hookimpl, list_backends
from xlapy.backend.errors import (
    BackendError,
    BackendUnavailableError,
    DeviceError,
    OutOfMemoryError,
    RejectedError,
)
from xlapy.backend.executable import Executable, ProfileEvent
from xlapy.backend.executor import DeviceDescription, StreamExecutor
from xlapy.backend.host import HostBuffer, HostMemoryExecutor, as_host
from xlapy.backend.interpreter import interpret
from xlapy.backend.launching.driver import Driver
from xlapy.backend.launching.executable import LaunchExecutable
from xlapy.backend.launching.executor import DriverExecutor
from xlapy.backend.launching.launch_list import (
    DeviceCode,
    KernelLaunch,
    LaunchBranch,
    LaunchList,
    LaunchLoop,
)
from xlapy.backend.layouts import ConvolutionLayout
from xlapy.backend.memory import DeviceBuffer, MemoryLedger, MemoryStatistics
from xlapy.backend.options import format_options
from xlapy.backend.pipe_options import PipeOptions
from xlapy.backend.record import API_VERSION, Backend, Capabilities, Deviation
from xlapy.backend.rescaling import RescaleRule
from xlapy.backend.stream import Event, Stream, WorkerEvent, WorkerStream
from xlapy.backend.transfer import DenseTransferManager, Feed, TransferManager
from xlapy.errors import UnsupportedError
from xlapy.stopping import raise_if_stopped

__all__ = [
    "API_VERSION",
    "AotCompilationOptions",
    "AotProgram",
    "ArchiveError",
    "Backend",
    "BackendError",
    "BackendStatus",
    "BackendUnavailableError",
    "Capabilities",
    "Collectives",
    "Compiler",
    "ConvolutionLayout",
    "DenseTransferManager",
    "Deviation",
    "DeviceBuffer",
    "DeviceCode",
    "DeviceDescription",
    "DeviceError",
    "Driver",
    "DriverExecutor",
    "Event",
    "Executable",
    "Feed",
    "HostBuffer",
    "HostMemoryExecutor",
    "KernelLaunch",
    "LaunchBranch",
    "LaunchExecutable",
    "LaunchList",
    "LaunchLoop",
    "MemoryLedger",
    "MemoryStatistics",
    "OutOfMemoryError",
    "Participant",
    "PipeOptions",
    "ProfileEvent",
    "RejectedError",
    "RescaleRule",
    "Stream",
    "StreamExecutor",
    "TransferManager",
    "UnsupportedError",
    "WorkerEvent",
    "WorkerStream",
    "as_host",
    "format_options",
    "get_backend",
    "hookimpl",
    "interpret",
    "list_backends",
    "pack",
    "raise_if_stopped",
    "unpack",
]
