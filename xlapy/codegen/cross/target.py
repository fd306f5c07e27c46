"""The description of a cross target, most of which LLVM is asked for rather than told."""

from __future__ import annotations

import re
from functools import lru_cache

import llvmlite.binding as llvm
from attrs import evolve, field, frozen

from xlapy.backend import AotCompilationOptions
from xlapy.codegen.cross import probes
from xlapy.codegen.cross.external import compile_externally
from xlapy.codegen.cross.isolated import CodegenError, Compiled, compile_isolated, known_names
from xlapy.codegen.cross.triples import (
    Choice,
    TargetError,
    Triple,
    check_name,
    near_matches,
    parse_features,
    parse_triple,
    unknown_triple,
    with_defaults,
)
from xlapy.codegen.target import Target, host_target
from xlapy.kernels import Machine

#: `Machine.vector_bytes` of a processor with no SIMD.
SCALAR_BYTES = 4
_MICROCONTROLLER_BYTES = 16 * 1024


@frozen
class CrossTarget(Target):
    """A target that is compiled for outside this process. `describe_target` makes one."""

    abi: str = ""
    relocation: str = "pic"
    pointer_bytes: int = 8
    #: The operations that LLVM would call a library for, such as "sqrt.f32" or "udiv.i64".
    missing: frozenset[str] = probes.REPLACEABLE
    #: The most local memory that a kernel should use, in bytes, or None for no limit.
    workspace_limit: int | None = None
    #: If not empty, the command that compiles IR text in place of our LLVM.
    compiler_command: str = ""
    #: What our LLVM has against a target that is left to that command.
    objection: str = ""
    #: Instruction sets that the CPU's name brings, and that `features` therefore need not list.
    implied: frozenset[str] = field(default=frozenset(), kw_only=True)

    def has(self, feature: str) -> bool:
        return feature in self.implied or super().has(feature)

    @property
    def parts(self) -> Triple:
        return parse_triple(self.triple, strict=False)

    @property
    def has_f64(self) -> bool:
        return "fdiv.f64" not in self.missing

    def compile(self, ir: str, *, assembly: bool = False) -> Compiled:
        """An object, or with `assembly` the listing that our own LLVM gives."""
        shared = {"cpu": self.cpu, "features": self.features}
        if self.compiler_command and not assembly:
            more = {"triple": self.triple, "abi": self.abi, "relocation": self.relocation}
            try:
                return compile_externally(ir, self.compiler_command, shared | more)
            except CodegenError as error:
                if self.objection:
                    error.add_note(f"xlapy's own LLVM says: {self.objection}")
                raise
        # RISC-V's small model cannot reach 0x80000000, where memory usually starts.
        model = "medium" if self.triple.startswith("riscv64") else "default"
        more = {"abiname": self.abi, "reloc": self.relocation, "codemodel": model}
        return compile_isolated(ir, self.triple, shared | more, assembly=assembly)


def describe_target(options: AotCompilationOptions) -> CrossTarget:
    """Check the options, and find what the processor can do. With no triple it is this machine."""
    return _describe(
        evolve(options, entry_point="", embed_weights=False, listings=False, threads=1)
    )


@lru_cache(maxsize=64)
def _describe(options: AotCompilationOptions) -> CrossTarget:
    host, external = host_target(), options.compiler_command
    triple = parse_triple(options.triple or host.triple, strict=not external)
    cpu, asked = check_name("CPU", options.cpu), parse_features(options.features)
    choice = with_defaults(triple, cpu, asked, options.float_abi, _extensions(triple, cpu, asked))
    # Another LLVM may know neither this processor's name nor those of its features.
    is_host = cpu == "native" or not (options.triple or cpu or external)
    if is_host:
        if triple.arch != parse_triple(host.triple, strict=False).arch:
            raise TargetError(f"the CPU 'native' is this machine's, which is not {triple.arch}")
        choice = evolve(choice, cpu=host.cpu, features=(*parse_features(host.features), *asked))
    relocation = options.relocation_model or ("static" if triple.is_bare_metal else "pic")
    if relocation not in ("pic", "static"):
        choices = near_matches(relocation, ("pic", "static"))
        raise TargetError(f"unknown relocation model {relocation!r}: {choices}")
    bare = CrossTarget(
        choice.triple.text,
        choice.cpu,
        ",".join(choice.features),
        abi=choice.abi,
        relocation=relocation,
        compiler_command=external,
    )
    try:
        target = _probe(bare, choice, asked)
    except (TargetError, CodegenError) as error:
        if not external or _is_big_endian(triple):
            raise
        # Only the vendor's LLVM knows it, and that will say if it does not.
        pointer_bytes = 8 if "64" in triple.text.partition("-")[0] else 4
        unknown = evolve(bare, pointer_bytes=pointer_bytes, objection=str(error))
        target = _sized(unknown, triple, SCALAR_BYTES)
    return evolve(target, machine=host.machine) if is_host and not asked else target


def _extensions(triple: Triple, cpu: str, asked: list[str]) -> list[str]:
    """What a RISC-V has by its CPU's name or by implication, since its ABI depends on that."""
    if not triple.is_riscv or not (cpu or asked) or cpu == "help" or "+help" in asked:
        return []
    machine = {"cpu": cpu, "features": ",".join(asked)}
    try:
        compiled = compile_isolated("; empty", triple.text, machine, assembly=True)
    except CodegenError:
        # The probe that follows says what is wrong.
        return []
    return probes.riscv_extensions(compiled.code.decode())


def _layout(triple: Triple) -> str:
    llvm.initialize_all_targets()
    try:
        llvm.Target.from_triple(triple.text)
    except RuntimeError:
        raise unknown_triple(triple.text) from None
    return compile_isolated("", triple.text, {}).layout


def _is_big_endian(triple: Triple) -> bool:
    try:
        return _layout(triple).startswith("E")
    except TargetError:
        return False


def _probe(target: CrossTarget, choice: Choice, asked: list[str]) -> CrossTarget:
    triple, layout = choice.triple, _layout(choice.triple)
    if layout.startswith("E"):
        raise TargetError(f"{triple.text} is big-endian; xlapy supports little-endian targets")
    try:
        probed = target.compile(probes.MODULE, assembly=True)
    except CodegenError:
        _check_names(choice, asked)
        raise
    if "not a recognized" in probed.messages or choice.cpu == "help" or "+help" in asked:
        _check_names(choice, asked)
    if complaint := re.search(r".*(ABI can't be used|not a recognized ABI).*", probed.messages):
        raise TargetError(f"the float ABI does not suit {triple.text}: {complaint[0]}")
    listing = probed.code.decode()
    pointer = re.search(r"-p0?:(\d+)", layout)
    pointer_bytes = int(pointer[1]) // 8 if pointer else 8
    missing = probes.library_calls(listing)
    # An older LLVM calls libm to round where ours does not.
    missing |= probes.ROUNDINGS if target.compiler_command else frozenset()
    target = evolve(target, pointer_bytes=pointer_bytes, missing=missing)
    if module := probes.DOT_MODULES.get(triple.arch):
        # The emitter looks for these by name, and a CPU's name only implies them.
        products = target.compile(module, assembly=True).code.decode()
        features = dict.fromkeys((*choice.features, *probes.dot_product_features(products)))
        implied = probes.matrix_features(products)
        target = evolve(target, features=",".join(features), implied=implied)
    return _sized(target, triple, probes.vector_bytes(listing) or SCALAR_BYTES)


def _check_names(choice: Choice, asked: list[str]) -> None:
    triple = choice.triple.text
    cpus, features = known_names(triple)
    if choice.cpu and choice.cpu not in cpus:
        advice = near_matches(choice.cpu, cpus)
        raise TargetError(f"unknown CPU {choice.cpu!r} for {triple}: {advice}") from None
    for name in (feature[1:] for feature in asked):
        if name not in features:
            advice = near_matches(name, features)
            raise TargetError(f"unknown feature {name!r} for {triple}: {advice}") from None


def _sized(target: CrossTarget, triple: Triple, vector_bytes: int) -> CrossTarget:
    if triple.arch == "i386" or (triple.is_cortex_m and vector_bytes > SCALAR_BYTES):
        registers = 8
    elif vector_bytes == 64 or triple.arch.startswith(("aarch64", "riscv", "powerpc", "loong")):
        registers = 32
    else:
        registers = 16
    machine = Machine(vector_bytes, registers, narrow_indices=target.pointer_bytes < 8)
    machine = evolve(machine, multiplies_bytes=vector_bytes > SCALAR_BYTES)
    if not (triple.is_cortex_m or (triple.is_bare_metal and target.pointer_bytes < 8)):
        return evolve(target, machine=machine)
    small = _MICROCONTROLLER_BYTES
    machine = evolve(machine, l1_bytes=small // 4, l2_bytes=small)
    return evolve(target, machine=machine, workspace_limit=small)
