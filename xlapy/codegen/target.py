"""The description of an LLVM target, and of the machine that this process runs on."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import TypeVar

from attrs import evolve, field, frozen

from xlapy.codegen.processor_units import instructions
from xlapy.kernels import Machine
from xlapy.kernels.matrix_unit import byte_dot_units

T = TypeVar("T", bound="Target")


@frozen
class Target:
    """What LLVM compiles for (`features` as in "+avx2,-avx512f"), and what schedules tile for."""

    triple: str
    cpu: str = ""
    features: str = ""
    machine: Machine = field(factory=Machine)

    def has(self, feature: str) -> bool:
        """Whether the processor is known to have an instruction set, such as "avx2"."""
        signs = [each[0] for each in self.features.split(",") if each[1:] == feature]
        # A CPU's name only implies these, but the machine's vectors could not be so wide without.
        needed_for = {"sse2": 16, "avx2": 32, "avx512bw": 64}
        implied = needed_for.get(feature) == self.machine.vector_bytes
        return signs[-1] == "+" if signs else implied


def with_own_units(target: T) -> T:
    """Lists the processor's matrix instructions, for a renderer that takes their statements."""
    units = tuple(instructions(target.triple, target.machine.lanes(4), target.has))
    return evolve(target, machine=evolve(target.machine, matrix_units=units))


def with_byte_units(machine: Machine) -> Machine:
    """Lists the units that `multiplies_bytes` stands for. Only our own renderer may rely on it."""
    listed = machine.matrix_units
    if not machine.multiplies_bytes or any(unit.total.is_integer for unit in listed):
        return machine
    return evolve(machine, matrix_units=listed + byte_dot_units(machine.lanes(4)))


@frozen
class Habits:
    """A target's quirks: how to spell loops and accesses so that LLVM does its best for it."""

    #: Accesses take a base and a scaled index.
    scaled_addressing: bool = False
    #: Loops state how often they run, or registers would go to whichever is nested deepest.
    weighted_loops: bool = False
    #: These are slow enough to repay a test of whether the mask is full.
    slow_masked_loads: bool = False
    slow_masked_stores: bool = False
    #: Before AVX-512, LLVM must not learn what is in a mask. If it finds part of one to be false it
    #: may load that part anyway, and if it finds part to be true it may abort.
    hidden_masks: bool = False

    @staticmethod
    def of(target: Target) -> Habits:
        x86, width = target.triple.startswith("x86_64"), target.machine.vector_bytes
        arm = target.triple.startswith(("aarch64", "arm"))
        return Habits(
            scaled_addressing=x86,
            weighted_loops=True,
            slow_masked_loads=arm or (x86 and width < 32),
            slow_masked_stores=arm or (x86 and width < 64),
            hidden_masks=(x86 or target.triple.startswith(("i386", "i686")))
            and "+avx512f" not in target.features.split(","),
        )


@cache
def host_target(threads: int = 1, vector_bits: int | None = None) -> Target:
    """This machine. `vector_bits` gives up the instruction sets with wider vectors than that."""
    import llvmlite.binding as llvm  # Here, so that a compiler with no LLVM can use this module.

    triple = llvm.get_process_triple()
    features = dict(llvm.get_host_cpu_features())
    for prefixes, bits in (
        (("avx512", "avx10", "evex512", "avxvnni"), 512),
        (("avx", "fma", "f16c", "vaes", "vpclmul"), 256),
    ):
        if vector_bits is not None and vector_bits < bits:
            features.update({name: False for name in features if name.startswith(prefixes)})
    vector_bytes = 64 if features.get("avx512bw") else 32 if features.get("avx2") else 16
    registers = 32 if vector_bytes == 64 or triple.startswith(("aarch64", "arm64")) else 16
    caches = _cache_sizes()
    cautious = Machine()
    l1, l2 = (
        caches.get(1, cautious.l1_bytes),
        caches.get(2, (1 << 20) if vector_bytes == 64 else cautious.l2_bytes),
    )
    flags = ",".join(("+" if on else "-") + name for name, on in sorted(features.items()))
    machine = Machine(vector_bytes, registers, l1, l2, threads, multiplies_bytes=True)
    return Target(triple, llvm.get_host_cpu_name(), flags, machine)


def _cache_sizes() -> dict[int, int]:
    """Bytes of data cache by level, where Linux tells."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            kind, level, size = (
                (folder / n).read_text().strip() for n in ("type", "level", "size")
            )
            if kind != "Instruction" and (kibibytes := int(size.removesuffix("K"))):
                sizes[int(level)] = kibibytes * 1024
        except (OSError, ValueError):
            continue
    return sizes
