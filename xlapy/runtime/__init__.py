"""The compile pipeline, partitioning, plans, device arrays and the `reference` backend."""

from xlapy.compiler.missing import MissingOp
from xlapy.compiler.partition import Partition
from xlapy.compiler.plan import HostStep, LaunchStep, Plan
from xlapy.compiler.planner import UnsupportedNodesError
from xlapy.compiler.report import NodeNote, Placement, Report
from xlapy.compiler.stages import Stages
from xlapy.runtime.ahead_of_time import compile_ahead_of_time
from xlapy.runtime.api import compile, compile_parallel, device_put
from xlapy.runtime.arguments import InputError
from xlapy.runtime.buckets import Buckets
from xlapy.runtime.compiled import CompiledModel
from xlapy.runtime.device import DeletedArrayError, Device, DeviceArray
from xlapy.runtime.loading import ShippedModel, load
from xlapy.runtime.parallel import ParallelModel

__all__ = [
    "Buckets",
    "CompiledModel",
    "DeletedArrayError",
    "Device",
    "DeviceArray",
    "HostStep",
    "InputError",
    "LaunchStep",
    "MissingOp",
    "NodeNote",
    "ParallelModel",
    "Partition",
    "Placement",
    "Plan",
    "Report",
    "ShippedModel",
    "Stages",
    "UnsupportedNodesError",
    "compile",
    "compile_ahead_of_time",
    "compile_parallel",
    "device_put",
    "load",
]
