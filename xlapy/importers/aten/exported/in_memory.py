"""From an `ExportedProgram` to a `Model`."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.export.graph_signature import InputKind, OutputKind

from xlapy.errors import UnsupportedError
from xlapy.importers.aten.elements import DTYPES, array_of
from xlapy.importers.aten.exported.model import model_of
from xlapy.importers.aten.exported.program import (
    IntInput,
    Port,
    Program,
    TensorInput,
    Weight,
    Write,
    argument_paths,
    leaf_paths,
)
from xlapy.importers.aten.sizes import element_of_number
from xlapy.importers.aten.translation import placeholders, results_of
from xlapy.importers.model import Model
from xlapy.importers.tracing.entry import placed
from xlapy.ir.weights import hold

_NAME = "<exported program>"
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def from_exported_program(exported: torch.export.ExportedProgram) -> Model:
    """Its weights are copied, so later changes to them do not reach the model."""
    signature, calls = exported.graph_signature, exported.module_call_graph[0].signature
    fakes = [node.meta.get("val") for node in placeholders(exported.graph_module)]
    held = {**exported.state_dict, **exported.constants}
    with placed(_NAME):
        program = Program(
            _NAME,
            exported.graph,
            [_argument(*pair, held) for pair in zip(signature.input_specs, fakes)],
            list(map(_result, signature.output_specs, results_of(exported.graph_module))),
            {str(x): (_end(y.lower), _end(y.upper)) for x, y in exported.range_constraints.items()},
            getattr(exported, "_guards_code", ()),
            argument_paths(leaf_paths(calls.in_spec, _split), calls.forward_arg_names or ()),
            list(leaf_paths(calls.out_spec, _split)),
            {each.device.type for each in fakes if isinstance(each, torch.Tensor)},
            _dimension_names(fakes),
        )
    return model_of(program, lambda weight: hold(array_of(held[weight.name])))


def _argument(spec: Any, fake: Any, held: dict[str, Any]) -> Any:
    if spec.kind in (InputKind.CUSTOM_OBJ, InputKind.TOKEN):
        what = spec.kind.name.lower().replace("_obj", " object")
        raise UnsupportedError(f"its input {spec.arg.name!r} is a {what}, which is not supported")
    if spec.kind != InputKind.USER_INPUT:
        return _weight(spec.target, held[spec.target])
    if isinstance(fake, torch.SymInt):
        return IntInput(spec.arg.name, fake.node.expr, _example(fake))
    if not isinstance(fake, torch.Tensor):
        return spec.arg.value
    _require_dense(spec.arg.name, fake)
    sizes, strides = (tuple(map(_example, each)) for each in (fake.shape, fake.stride()))
    return TensorInput(spec.arg.name, fake.dtype, _shape(fake), sizes, strides)


def _weight(name: str, tensor: torch.Tensor) -> Weight:
    if tensor.is_meta or is_fake(tensor):
        raise UnsupportedError(f"the weight {name!r} has no data: export it from a real device")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        kind = type(tensor).__name__
        raise UnsupportedError(f"the weight {name!r} is a {kind}, and not a plain tensor")
    _require_dense(name, tensor)
    storage = tensor.untyped_storage()._cdata
    return Weight(
        name, tensor.dtype, tuple(tensor.shape), tensor.stride(), storage, tensor.storage_offset()
    )


def _require_dense(name: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError(f"{name!r} is sparse or nested, which is not supported")


def _result(spec: Any, result: Any) -> Port | Write | None:
    if spec.kind.name.endswith("_MUTATION"):
        return Write(spec.target, spec.kind != OutputKind.USER_INPUT_MUTATION)
    fake = result.meta.get("val") if isinstance(result, torch.fx.Node) else result
    is_gradient = spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT)
    name = f"{spec.target}.grad" if is_gradient else spec.arg.name
    if isinstance(fake, torch.Tensor):
        return Port(name, fake.dtype, _shape(fake))
    return Port(name, DTYPES[element_of_number(fake)]) if isinstance(fake, _NUMBERS) else None


def _shape(fake: torch.Tensor) -> tuple[sympy.Expr, ...]:
    return tuple(sympy.Integer(x) if isinstance(x, int) else x.node.expr for x in fake.shape)


def _example(size: Any) -> int:
    """An axis that was marked as unbacked has none, and any size serves."""
    hint = size if isinstance(size, int) else size.node.hint
    return 2 if hint is None else int(hint)


def _end(bound: sympy.Expr) -> float:
    return int(bound) if isinstance(bound, sympy.Integer) else float(bound)


def _split(tree: Any) -> tuple[Any, list[Any]] | None:
    keys = getattr(tree.context, "_fields", tree.context)
    return None if tree.is_leaf() else (keys, tree.children())


def _dimension_names(fakes: list[Any]) -> dict[str, str]:
    """Of each `Dim`. Only the environment that exporting left behind still has them."""
    mode = torch._guards.detect_fake_mode(fakes)
    environment = mode and mode.shape_env
    given = getattr(environment, "source_name_to_debug_name", {})
    return {
        str(symbol): given[source.name]
        for symbol, sources in (environment.var_to_sources.items() if given else ())
        for source in sources
        if given.get(source.name, "").isidentifier()
    }
