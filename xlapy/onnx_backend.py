"""The standard `onnx.backend` interface. Pass this module wherever ONNX asks for a backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

import xlapy
from xlapy.backend import BackendError, get_backend
from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.onnx import from_onnx

_BACKENDS = {"CPU": "cpu", "CUDA": "cuda"}


class PreparedModel(BackendRep):
    def __init__(self, compiled: xlapy.CompiledModel, output_names: Sequence[str]) -> None:
        self.compiled = compiled
        self._outputs = namedtupledict("Outputs", output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list, a dict by name or one array. Outputs are found by position or by name."""
        if isinstance(inputs, Mapping):
            results = self.compiled(**inputs)
        else:
            results = self.compiled(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        return self._outputs(*map(np.asarray, results))


def supports_device(device: str) -> bool:
    name = _BACKENDS.get(device.removesuffix(":0"))
    try:
        return name is not None and not get_backend(name).unavailable_reason()
    except BackendError:
        return False


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    try:
        from_onnx(model)
    except XlapyError:
        return False
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
    """`backend=` names any xlapy backend in place of `device`. `fallback=` is as in `compile`."""
    backend = kwargs.get("backend") or _BACKENDS.get(device.removesuffix(":0"))
    if backend is None:
        raise UnsupportedError(f"the device {device!r} is not CPU or CUDA: pass backend= instead")
    compiled = xlapy.compile(from_onnx(model), backend, kwargs.get("fallback", True))
    return PreparedModel(compiled, [output.name for output in model.graph.output])


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Run one node, in the opset `opset_version=` or else the newest."""
    helper = onnx.helper
    named = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
    arrays = {name: np.asarray(value) for name, value in named.items()}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
    model = helper.make_model(
        helper.make_graph([node], "node", declared, outputs), opset_imports=[opset]
    )
    return run_model(model, arrays, device, **kwargs)
