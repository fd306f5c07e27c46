"""Compiler: what a backend accepts, and how it turns that into an Executable."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from attrs import field, frozen

from xlapy import instructions
from xlapy.backend.errors import BackendError
from xlapy.backend.executable import Executable
from xlapy.errors import UnsupportedError
from xlapy.instructions.program import Program
from xlapy.ir import Function, Node, Op
from xlapy.ir.ops.attention import BLOCK_SCORES
from xlapy.passes import PassOptions
from xlapy.passes.hidden import Hidden
from xlapy.passes.padding.extents import Extents
from xlapy.passes.rewrite import Rule

if TYPE_CHECKING:
    from xlapy.backend.record import Deviation


@frozen
class AotCompilationOptions:
    """The machine to compile for, where that is not this one. Empty fields mean this one's."""

    triple: str = ""
    cpu: str = ""
    #: As in "+v,+zba".
    features: str = ""
    #: The name of the entry function, and the stem of every file.
    entry_point: str = "net"
    #: "hard", "softfp" or "soft". By default what the triple implies.
    float_abi: str = ""
    #: "pic" or "static". By default "pic" under an operating system, and "static" with none.
    relocation_model: str = ""
    #: Whether the weights go in the object as read-only data, for flash.
    embed_weights: bool = False
    #: A command that turns LLVM IR text into an object, to use in place of xlapy's own LLVM.
    compiler_command: str = ""
    #: Whether to give the code as text too, such as assembly.
    listings: bool = False
    #: The model's name for each result, or none at all.
    output_names: tuple[str, ...] = field(default=(), kw_only=True)
    #: For `run_passes` and for the instructions.
    passes: PassOptions = field(factory=PassOptions, kw_only=True, eq=False)
    #: How many of the caller's threads a CPU's code is made to keep busy.
    threads: int = field(default=1, kw_only=True)
    #: For each output that continues a donated input, that input's position.
    aliases: Mapping[int, int] = field(factory=dict, kw_only=True, eq=False)
    #: What the function has after the model's own parameters and results.
    hidden: Hidden = field(factory=Hidden, kw_only=True, eq=False)

    @property
    def names_a_machine(self) -> bool:
        """Whether any field asks for other code than the compiler would make anyway."""
        abi = self.float_abi or self.relocation_model
        return bool(self.triple or self.cpu or self.features or abi or self.compiler_command)


@frozen(eq=False)
class AotProgram:
    """One program of a bundle: a lowered function on which `run_passes` has not run.

    It takes the model's inputs, `extents.lengths` and the random state. It gives the model's
    outputs, `extents.measures` and the status of its checks.
    """

    function: Function
    #: For each result that is made in the memory of a parameter, that parameter's position.
    aliases: Mapping[int, int] = field(factory=dict, kw_only=True)
    hidden: Hidden = field(factory=Hidden, kw_only=True)
    #: Which calls it serves, unless that is just those with its own shapes.
    extents: Extents | None = field(default=None, kw_only=True)


class Compiler(ABC):
    """Write `supports`, and either `run_backend` or `compile`. Thread-safe; needs no device.

    The runtime calls, in order: `patterns`; `custom_call_targets` and `lowerings` for the nodes
    that `supports` declines; then, for each partition, `run_passes` and `compile`.
    """

    #: Every buffer in a program's arena starts at a multiple of this many bytes.
    arena_alignment: int = 64
    #: With a limit in seconds, `compile` runs in a child process, so that a crash or a hang is
    #: reported with a reproducer. The executable comes back through `load_executable`.
    compile_timeout: float | None = None
    #: Whether the loops of its code test `Program.stop_flag`, as `render_program`'s do. The
    #: executor's `copy_to_device` must then work while a launch runs.
    reads_stop_flag: bool = False
    #: Whether its time follows an axis's length and not its capacity. It is then given `ops.Mask`
    #: and `ops.Live` in place of plain selects, and is compiled for fewer and larger capacities.
    live_extents: bool = False
    #: About how many scores the lowering of a declined `ops.Attention` holds at once.
    attention_block_scores: int = BLOCK_SCORES

    @abstractmethod
    def supports(self, node: Node) -> bool:
        """Whether it runs this node as it is. Look only at the op and the types.

        `Constant` and `Reinterpret` are always taken to be supported. To accept `While` or `Case`
        is to accept the loop or branch itself: each node inside is asked about separately.
        """

    def run_backend(self, program: Program) -> Executable:
        """Compile scheduled instructions whose memory is planned."""
        raise BackendError(f"{type(self).__name__} has neither run_backend nor compile")

    def compile(self, function: Function) -> Executable:
        """Compile one partition. Override this to give the graph to a compiler of your own."""
        return self.run_backend(instructions.build_program(function, None, self.arena_alignment))

    def compile_in_place(self, function: Function, aliases: Mapping[int, int]) -> Executable:
        """Override this as well as `compile`, to update state such as a cache where it lies.

        It is called instead for a partition with `aliases`: each of those results, by position,
        is the same buffer as that parameter. Read what you need of one before you overwrite it.
        """
        raise BackendError(f"{type(self).__name__} has no compile_in_place")

    def run_passes(self, function: Function, options: PassOptions) -> Function:
        """The backend's own passes on one partition, such as fusion. The signature must stay."""
        return function

    def patterns(self) -> Sequence[Rule]:
        """Rewrites tried before lowering, to claim several nodes as one op of the backend's own."""
        return ()

    def lowerings(self) -> Mapping[type[Op], Sequence[Rule]]:
        """Ways to expand a declined op, tried before xlapy's."""
        return {}

    def custom_call_targets(self) -> Mapping[str, Rule]:
        """For each target that it provides, a rule that replaces the call with other ops.

        A call that should reach the backend whole needs no entry: accept it in `supports`.
        """
        return {}

    def deviations(self) -> Sequence[Deviation]:
        """Those that depend on the options or the processor, beyond `Capabilities.deviations`."""
        return ()

    def estimate_cost(self, node: Node) -> float | None:
        """Seconds to run a supported node, or None to have xlapy guess from its size."""
        return None

    def estimate_transfer_cost(self, nbytes: int) -> float:
        """Seconds to move one tensor to or from the device, with the wait that this causes."""
        return 1e-5 + nbytes / 1e10

    @property
    def excess_precision(self) -> bool:
        """Whether it computes bf16 in f32, and converts for free inside a kernel.

        `precision="bf16"` then rounds the factors of products and most stored values, not each op.
        """
        return False

    @property
    def bundles_hidden_values(self) -> bool:
        """Whether `compile_ahead_of_time` heeds `options.hidden`. If not, it gets no checks."""
        return makes_bundles(type(self))

    def compile_bundle(
        self, programs: Sequence[AotProgram], options: AotCompilationOptions
    ) -> Mapping[str, bytes]:
        """Files by name, for one model's programs at several capacities, the smallest first."""
        raise UnsupportedError(f"{type(self).__name__} makes no bundles")

    def compile_ahead_of_time(
        self, function: Function, options: AotCompilationOptions
    ) -> Mapping[str, bytes]:
        """Files by name, from a lowered function on which `run_passes` has not run.

        By default a bundle of that one program. For a compiler with no `compile_bundle` it is the
        serialised executable, which suits only this machine.
        """
        from xlapy.backend.partition import Partition  # It needs this class.

        if type(self).compile_bundle is not Compiler.compile_bundle:
            program = AotProgram(function, aliases=options.aliases, hidden=options.hidden)
            return self.compile_bundle([program], options)
        if options.names_a_machine:
            raise UnsupportedError(f"{type(self).__name__} cannot compile for another machine")
        partition = Partition(self, function, options.passes, options.aliases)
        return {f"{options.entry_point}.bin": partition.executable.serialize()}

    def load_executable(self, data: bytes) -> Executable:
        """The inverse of `Executable.serialize`."""
        raise UnsupportedError(f"{type(self).__name__} cannot load a serialised executable")

    def describe_chip(self) -> str:
        """What its code is made for: the chip's revision, and the version of any outside tool."""
        return ""

    def chip_objection(self, chip: str) -> str | None:
        """Why code that was saved with this `describe_chip` cannot run here, or None if it can."""
        ours = self.describe_chip()
        return None if chip == ours else f"it was compiled for the chip {chip!r}, not {ours!r}"


def makes_bundles(compiler: type[Compiler]) -> bool:
    """Whether its files come from `compile_bundle`, and not from a method that takes one graph."""
    has_own_form = compiler.compile_ahead_of_time is not Compiler.compile_ahead_of_time
    return compiler.compile_bundle is not Compiler.compile_bundle and not has_own_form


def takes_whole_graphs(compiler: type[Compiler]) -> bool:
    return compiler.compile is not Compiler.compile


def takes_aliases(compiler: type[Compiler]) -> bool:
    is_told = compiler.compile_in_place is not Compiler.compile_in_place
    return is_told or not takes_whole_graphs(compiler)


def compile_whole(compiler: Compiler, function: Function, aliases: Mapping[int, int]) -> Executable:
    return compiler.compile_in_place(function, aliases) if aliases else compiler.compile(function)
