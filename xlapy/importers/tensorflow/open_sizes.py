"""Finds where an open size becomes a value in a TensorFlow graph.

The bridge takes fixed shapes, and folds every size into constants. So the graph is built once more
with the size unknown, and the elements that hold it are followed from each `Shape` and `Size`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from attrs import define, field, frozen

from xlapy.importers.tensorflow.graphs import Body, Step
from xlapy.importers.tensorflow.replay import Replay
from xlapy.ir import Array

#: The inputs of each op that only give a shape.
_SHAPE_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2", "Empty", "Fill"), (0,)),
    **dict.fromkeys(("BroadcastTo", "Range", "Reshape", "Tile"), (1,)),
    **dict.fromkeys(("TensorListFromTensor", "TensorListStack"), (1,)),
    **dict.fromkeys(("ScatterNd", "Slice", "TensorListGetItem"), (2,)),
    "EmptyTensorList": (0,),
    "TensorListReserve": (0, 1),
}
#: Of sizes, these give sums and products. One that is no multiple of the rows shows in a shape.
_ARITHMETIC = ("Add", "AddV2", "BroadcastArgs", "Mul", "Prod", "Sub")
#: These rearrange their first input.
_MOVES = ("Cast", "ExpandDims", "Reshape", "Squeeze")
#: These take part of their first input.
_PICKS = ("Gather", "GatherV2", "Slice", "Split", "StridedSlice", "Unpack")
_JOINS = ("ConcatV2", "Pack")
_CONTROL = ("Case", "If", "StatelessCase", "StatelessIf", "StatelessWhile", "While")


@define
class SizeUses:
    """Tensors are keyed by `ref()`."""

    #: Which elements hold the size. A scalar mask stands for all of them.
    sizes: dict[Any, Array] = field(factory=dict)
    #: For each tensor whose values depend on the size: the node where that began.
    dependents: dict[Any, str] = field(factory=dict)
    #: The same for a shape that a slice may have limited, so that it is no multiple of the size.
    limited: dict[Any, str] = field(factory=dict)
    #: The nodes at which the size is the end of a slice.
    slice_ends: list[str] = field(factory=list)
    #: The means along an axis that may have the size.
    means: list[str] = field(factory=list)
    #: All that functions have returned so far.
    returned: list[Any] = field(factory=list)

    def origin(self, tensor: Any, name: str) -> str | None:
        """Where `tensor` came to depend on the size, if the node `name` takes it as data."""
        key = tensor.ref() if tf.is_tensor(tensor) else None
        return self.dependents.get(key) or (name if key in self.sizes else None)

    def see(self, step: Step, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        keys = [each.ref() if tf.is_tensor(each) else None for each in inputs]
        made = [x for x in results if tf.is_tensor(x) and x.ref() not in keys]
        causes = [self.dependents[key] for key in keys if key in self.dependents]
        limits = [self.limited[key] for key in keys if key in self.limited]
        held = {at for at, key in enumerate(keys) if key in self.sizes}
        if step.op in ("Shape", "ShapeN", "Size"):
            causes = limits
            for tensor, result in zip(inputs, results):
                shape = tensor.shape
                mask = np.array([n is None for n in shape] if shape.rank is not None else True)
                self._hold(result, mask.any() if step.op == "Size" else mask)
        elif held and _is_size_arithmetic(step, inputs, held):
            masks = [self.sizes.get(key, np.asarray(False)) for key in keys]
            for index, result in enumerate(results):
                self._hold(result, _mask_of(step, inputs, masks, index, result))
        elif step.op == "StridedSlice" and held == {2}:
            self.slice_ends.append(step.name)
        elif held - set(_SHAPE_INPUTS.get(step.op, ())) or _drops_open_axes(step, inputs):
            causes.append(step.name)
        elif step.op == "Mean" and _has_open_axes(*inputs):
            self.means.append(step.name)
        elif step.op == "StridedSlice" and _cuts_open_rows(step, inputs[0]):
            limits.append(step.name)
        for table, names in ((self.dependents, causes), (self.limited, limits)):
            table.update((each.ref(), names[0]) for each in made if names)

    def _hold(self, tensor: Any, mask: Any) -> None:
        if np.any(mask):
            self.sizes[tensor.ref()] = np.asarray(mask)


@frozen
class SizeReplay(Replay):
    uses: SizeUses = field(factory=SizeUses, kw_only=True)

    def call(self, body: Body, *arguments: Any) -> list[Any]:
        results = super().call(body, *arguments)
        # What passes through unchanged is still the same tensor to the caller.
        self.uses.returned += (x for x in results if not any(x is each for each in arguments))
        return results

    def _apply(self, step: Step, inputs: list[Any]) -> list[Any]:
        uses, start = self.uses, len(self.uses.returned)
        results = super()._apply(step, inputs)
        if step.op in _CONTROL:
            # The operands of a branch are seen inside it. A loop's changing state is a new tensor.
            is_loop = step.op.endswith("While")
            taken = [x for x, y in zip(inputs, results) if x is not y] if is_loop else inputs[:1]
            causes = [uses.origin(each, step.name) for each in (*taken, *uses.returned[start:])]
            if cause := next(filter(None, causes), None):
                uses.dependents.update((x.ref(), cause) for x in results if tf.is_tensor(x))
        elif step.definition is not None and not step.functions():
            uses.see(step, inputs, results)
        return results


def _is_size_arithmetic(step: Step, inputs: Sequence[Any], held: set[int]) -> bool:
    if step.op == "Cast":
        return step.attributes["DstT"].type in (tf.int32, tf.int64)
    data = {int(step.op == "Split")} if step.op in (*_MOVES, *_PICKS) else set(range(len(inputs)))
    others = [each for at, each in enumerate(inputs) if at not in held]
    is_known = all(tf.is_tensor(x) and x.shape.rank in (0, 1) for x in others)
    return step.op in (*_ARITHMETIC, *_MOVES, *_PICKS, *_JOINS) and held <= data and is_known


def _mask_of(
    step: Step, inputs: Sequence[Any], masks: Sequence[Array], index: int, result: Any
) -> Any:
    """Which elements of a result hold the size. Where that is not clear, all of them."""
    if not all(each.shape.is_fully_defined() for each in (*inputs, result)):
        return True
    masks = [np.broadcast_to(mask, each.shape) for mask, each in zip(masks, inputs)]
    if step.op in _MOVES:
        return masks[0].reshape(result.shape)
    if step.op in _JOINS and result.shape.rank == 1:
        return np.hstack(masks if step.op == "Pack" else masks[:-1])
    known = [tf.get_static_value(each) for each in inputs[1:]]
    if masks[0].ndim != 1 or any(each is None for each in known):
        return True
    if step.op == "Unpack":
        return masks[0][index]
    if step.op in ("Gather", "GatherV2"):
        return masks[0].take(known[0], mode="clip")
    if step.op == "Slice":
        return masks[0][known[0][0] :][: result.shape[0]]
    if step.op == "StridedSlice" and not _is_set(step, "ellipsis_mask", "new_axis_mask"):
        begin, end, stride = (int(each[0]) for each in known)
        if _is_set(step, "shrink_axis_mask"):
            return masks[0][begin]
        first = None if _is_set(step, "begin_mask") else begin
        return masks[0][first : None if _is_set(step, "end_mask") else end : stride]
    return True


def _is_set(step: Step, *names: str) -> bool:
    return any(step.attributes[name].i for name in names)


def _drops_open_axes(step: Step, inputs: Sequence[Any]) -> bool:
    """A squeeze with no axes drops the open one too, when its size is 1."""
    if step.op != "Squeeze" or step.attributes["squeeze_dims"].list.i:
        return False
    return tf.is_tensor(inputs[0]) and not inputs[0].shape.is_fully_defined()


def _has_open_axes(tensor: Any, axes: Any) -> bool:
    shape, axes = tensor.shape, tf.get_static_value(axes)
    return axes is None or shape.rank is None or any(shape[x] is None for x in np.ravel(axes))


def _cuts_open_rows(step: Step, tensor: Any) -> bool:
    if not tf.is_tensor(tensor) or (tensor.shape.rank and tensor.shape[0] is not None):
        return False
    first = {name: value.i & 1 for name, value in step.attributes.items() if "_mask" in name}
    is_whole = (first["begin_mask"] and first["end_mask"]) or first["ellipsis_mask"]
    return not (is_whole or first["shrink_axis_mask"])
