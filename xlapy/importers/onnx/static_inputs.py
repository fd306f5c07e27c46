"""Finds the inputs whose values decide a shape, before any shape is known."""

from __future__ import annotations

from collections.abc import Iterable

from xlapy.importers.onnx.graph import Functions, Graph, Operation

#: The inputs whose values each operator needs while it is built.
_STATIC_POSITIONS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Compress", "CumProd", "CumSum"), (1,)),
    **dict.fromkeys(("Expand", "OneHot", "Reshape", "Split", "Squeeze", "Tile", "TopK"), (1,)),
    **dict.fromkeys(("SequenceAt", "SequenceErase", "SplitToSequence"), (1,)),
    **dict.fromkeys(("Unpack", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys(("Col2Im", "DFT"), (1, 2)),
    **dict.fromkeys(("MaxUnpool", "SequenceInsert"), (2,)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    "MelWeightMatrix": (0, 1),
    "NonZero": (0,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
#: For these, how many of the inputs have a say in the values of the outputs.
_VALUE_INPUTS = {"Shape": 0, "Size": 0, "EyeLike": 0, "OptionalHasElement": 0, "CastLike": 1}
#: A loop that holds one of these may be growing its state.
_GROWING = ("Concat", "SequenceInsert")


class StaticValues:
    """With `conditions`, what picks an If's branch counts too, as branches may differ in shape."""

    def __init__(self, functions: Functions, conditions: bool) -> None:
        self.functions = functions
        self.conditions = conditions
        self._found: dict[tuple[Graph, bool], set[str]] = {}

    def read_by(self, graph: Graph, outputs_too: bool = False) -> set[str]:
        """The names, its own and outer ones, whose values are needed to build `graph`."""
        if (graph, outputs_too) not in self._found:
            needed = set(graph.outputs if outputs_too else ())
            for operation in reversed(graph.operations):
                needed.update(self._needs(operation, not needed.isdisjoint(operation.outputs)))
                needed.discard("")
            self._found[graph, outputs_too] = needed
        return self._found[graph, outputs_too]

    def _needs(self, operation: Operation, wanted: bool) -> Iterable[str]:
        kind, inputs = operation.kind, operation.inputs
        if function := self.functions.get(operation.function_key):
            inside = self.read_by(function, wanted)
            return [name for name, formal in zip(inputs, function.inputs) if formal in inside]
        positions = (1,) if kind.startswith("Reduce") else _STATIC_POSITIONS.get(kind, ())
        needed = [name for at, name in enumerate(inputs) if at in positions]
        if wanted or (kind == "If" and self.conditions):
            needed += inputs[: _VALUE_INPUTS.get(kind)]
        for graph in operation.subgraphs:
            inside = self.read_by(graph, wanted)
            carried = [name for name, formal in zip(inputs, graph.inputs) if formal in inside]
            needed += inside - set(graph.inputs)
            if kind == "Loop" and (carried or _has_open_ended_results(operation, graph)):
                needed += [*inputs[:2], *carried]
        return needed


def _has_open_ended_results(loop: Operation, body: Graph) -> bool:
    stacks_rows = len(body.outputs) >= len(loop.inputs)
    return stacks_rows or any(operation.kind in _GROWING for operation in body.walk())
