"""The simulated chip. It knows binary code and bytes of memory, and imports nothing of xlapy."""

from xlapy_npu.machine.assembly import assemble
from xlapy_npu.machine.config import Config
from xlapy_npu.machine.faults import FaultError
from xlapy_npu.machine.simulator import simulate

__all__ = ["Config", "FaultError", "assemble", "simulate"]
