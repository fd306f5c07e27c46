"""What may follow `cuda:`."""

from __future__ import annotations

from typing import Literal

from attrs import field, frozen, validators

Arch = Literal["sm_75", "sm_80", "sm_86", "sm_89", "sm_90"]


@frozen
class CudaOptions:
    #: "emulate" runs the same kernels on the host, under a model of the driver.
    mode: Literal["gpu", "emulate"] = "gpu"
    #: The oldest GPU that the PTX runs on. The driver compiles it for the one at hand.
    arch: Arch = "sm_80"
    #: Wait after every launch, so that a fault names exactly the kernel that caused it.
    blocking: bool = False
    #: Replay straight runs of launches as CUDA graphs.
    graphs: bool = field(default=True, kw_only=True)
    #: Let time follow the lengths of open axes, and so compile for fewer and larger capacities.
    live_extents: bool = field(default=False, kw_only=True)
    emulated_devices: int = field(default=1, validator=validators.ge(1))
    emulated_memory: int = field(default=4 << 30, validator=validators.ge(1))
