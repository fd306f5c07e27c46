"""What may follow `opencl:`."""

from typing import Literal

from attrs import field, frozen, validators


@frozen
class OpenClOptions:
    #: Part of a platform's name.
    platform: str = ""
    #: "gpu", "cpu", part of a device's name, or its number. By default a GPU, if there is one.
    device: str = ""
    #: By default the vector schedules on a CPU, and the grid schedules on anything else.
    schedules: Literal["auto", "vector", "grid"] = "auto"
    #: The most threads in a work-group, if the device allows so many.
    work_group: int = field(default=256, validator=validators.ge(1))
    #: Whether to use each of these where the device has it.
    fp16: bool = True
    fp64: bool = True
    subgroups: bool = True
    #: Wait after every launch, so that a fault names exactly the kernel that caused it.
    blocking: bool = False
