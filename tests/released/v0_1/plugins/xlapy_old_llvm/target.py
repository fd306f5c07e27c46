"""The processor, as LLVM and xlapy's schedules need to know it."""

from xlapy.codegen import Target, host_target
from xlapy.kernels import Machine


def describe_target() -> Target:
    # Until you put your own triple, processor and features here, they are this machine's.
    host = host_target()
    return Target(
        triple=host.triple,
        cpu=host.cpu,
        features=host.features,
        # These decide the vector types, the register tiles and the cache blocks.
        machine=Machine(
            vector_bytes=16,
            vector_registers=16,
            l1_bytes=32 * 1024,
            l2_bytes=256 * 1024,
        ),
    )
