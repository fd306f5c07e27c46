"""What ran where and why, with the memory and the compile time that it took."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from attrs import asdict, field, frozen

from xlapy.compiler.fallback import Fallback
from xlapy.compiler.grouping import total_bytes
from xlapy.compiler.plan import HostStep, LaunchStep, Plan
from xlapy.instructions import peak_live_bytes
from xlapy.ir import Function, Node, Op, Value, ops
from xlapy.passes import is_free

REPORT_VERSION = 1
_HOST_REASONS: dict[type[Op], str] = {
    ops.While: "the host drives the loop, and its state stays on the device",
    ops.Case: "the host picks the branch, and its operands stay on the device",
    ops.CustomCall: "a Python callback",
    ops.Exchange: "copies between devices",
    ops.HostCast: "the device lacks this element type or shape",
    ops.HostSlice: "cut into pieces that fit the device",
    ops.HostJoin: "joined from pieces that fit the device",
    ops.Infeed: "data from the host",
    ops.Outfeed: "data to the host",
    ops.RaiseFailure: "a failed check ends the call before the next effect",
}


def op_label(op: Op) -> str:
    if isinstance(op, ops.CustomCall):
        return f"{op.name} {op.target!r}"
    return f"composite {op.label!r}" if isinstance(op, ops.NamedComposite) else op.name


@frozen
class Placement:
    """One partition, which is one launch."""

    backend: str
    #: How many nodes of each op it has, after lowering and before the backend's own passes.
    ops: Mapping[str, int]
    input_bytes: int
    output_bytes: int
    constant_bytes: int
    scratch_bytes: int
    #: The least scratch that its schedule could need, or None for a graph compiler.
    peak_live_bytes: int | None

    @property
    def nodes(self) -> int:
        return sum(self.ops.values())


@frozen
class NodeNote:
    """A node that runs somewhere other than the chosen backend."""

    op: str
    signature: str
    location: str
    backend: str
    reason: str

    def __str__(self) -> str:
        return f"{self.location}{': ' if self.location else ''}{self.signature}: {self.reason}"


@frozen
class Report:
    """Describes one specialisation. Before there is one, it has only the backend's name."""

    backend: str
    inputs: tuple[str, ...] = ()
    placements: tuple[Placement, ...] = ()
    fallbacks: tuple[NodeNote, ...] = ()
    host_steps: tuple[NodeNote, ...] = ()
    #: Tensors that one backend makes and another reads. One inside a loop counts once.
    transfers: int = 0
    transfer_bytes: int = 0
    compile_seconds: float = 0.0
    #: From the device, once it is open, and so covering every model on it.
    peak_device_bytes: int | None = None
    counters: Mapping[str, float] = field(factory=dict)
    #: One line for each partition that the backend's compiler turned down.
    rejections: tuple[str, ...] = ()
    #: The file or cache that the code came from, in which case `compile_seconds` is for loading.
    loaded_from: str = ""
    #: Why it serves only one size of some axis, or one value of some input.
    specialized: tuple[str, ...] = field(default=(), kw_only=True)

    def to_json(self) -> dict[str, Any]:
        return {"version": REPORT_VERSION, **asdict(self)}

    def __str__(self) -> str:
        if not self.placements and not self.host_steps and not self.compile_seconds:
            return f"backend {self.backend}: nothing is compiled until the first call"
        inputs = ", ".join(self.inputs) or "no inputs"
        how = f"loaded from {self.loaded_from}" if self.loaded_from else "compiled"
        lines = [f"backend {self.backend}, for {inputs}: {how} in {self.compile_seconds:.2f} s"]
        lines += self.rejections
        lines += (f"specialised, since {reason}" for reason in self.specialized)
        for number, each in enumerate(self.placements):
            common = ", ".join(f"{count} {op}" for op, count in Counter(each.ops).most_common(4))
            more = ", ..." if len(each.ops) > 4 else ""
            lines.append(
                f"partition {number} on {each.backend}: {each.nodes} node(s) ({common}{more}); "
                f"{each.constant_bytes:,} bytes of constants, {each.scratch_bytes:,} of scratch"
            )
        if self.fallbacks:
            lines.append(
                f"{len(self.fallbacks)} node(s) fell back to {self.fallbacks[0].backend}, with "
                f"{self.transfers} transfer(s) of {self.transfer_bytes:,} bytes in all:"
            )
            lines += (f"  {note}" for note in self.fallbacks)
        if self.host_steps:
            lines += ["on the host:", *(f"  {note}" for note in self.host_steps)]
        if self.peak_device_bytes is not None:
            lines.append(f"peak device memory: {self.peak_device_bytes:,} bytes")
        lines += (f"{name}: {value:,}" for name, value in self.counters.items())
        return "\n".join(lines)


def build_report(backend: str, graph: Function, plan: Plan, fallback: Fallback) -> Report:
    launches = [step for step in plan.walk() if isinstance(step, LaunchStep)]
    on_host = [
        _note(step.node, "host", _HOST_REASONS[type(step.node.op)])
        for step in plan.walk()
        if isinstance(step, HostStep) and type(step.node.op) in _HOST_REASONS
    ]
    producers = {value: step.partition.backend for step in launches for value in step.outputs}
    moved: set[Value] = {
        value
        for step in launches
        for value in step.inputs
        if producers.get(value, step.partition.backend) != step.partition.backend
    }
    return Report(
        backend,
        tuple(map(str, graph.parameter_types)),
        tuple(map(_placement, launches)),
        tuple(_note(each.node, fallback.target.name, each.reason) for each in fallback.nodes),
        tuple(on_host),
        len(moved),
        total_bytes(moved),
    )


def _note(node: Node, place: str, reason: str) -> NodeNote:
    return NodeNote(op_label(node.op), str(node), str(node.location or ""), place, reason)


def _placement(step: LaunchStep) -> Placement:
    partition = step.partition
    return Placement(
        partition.backend,
        dict(Counter(op_label(node.op) for node in partition.graph.nodes if not is_free(node))),
        total_bytes(step.inputs),
        total_bytes(step.outputs),
        sum(each.nbytes for each in partition.code.constants),
        partition.code.scratch_size,
        None if partition.program is None else peak_live_bytes(partition.program),
    )
