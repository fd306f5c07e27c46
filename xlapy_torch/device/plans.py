"""What an op does with one signature. PyTorch's fake tensors give its results' layouts."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from attrs import frozen

from xlapy.errors import UnsupportedError
from xlapy.importers.aten.elements import element_of
from xlapy.importers.aten.translation import missing_ops
from xlapy_torch.device import internals
from xlapy_torch.device.arithmetic import Formula, formula_of
from xlapy_torch.device.internals import Op, Schema, map_leaves, schema_of
from xlapy_torch.device.layouts import Layout, contiguous, dense, layout_of
from xlapy_torch.device.op_form import Call, Constant, Operand, Size, new_among, tensors_in
from xlapy_torch.device.operands import (
    blank_reader,
    filler_reader,
    number_reader,
    read,
    read_anywhere,
)
from xlapy_torch.device.steps import CACHE_SIZE, Step, trace

#: These replace all of `self`, so they need not read it.
_OVERWRITING = {
    "copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_",
}  # fmt: skip
#: These take tensors of one type.
_UNPROMOTED = {"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution"}
#: These factor a contiguous matrix's transpose, and their gradients count on that.
_READING_STRIDES = {"_linalg_det", "_linalg_slogdet"}
#: Arguments that may be on the CPU, as on other devices. So may any tensor of rank 0.
_FROM_CPU = {"indices", "input_lengths", "target_lengths", "targets"}
#: A larger integer is no length, but the likes of a bound for random numbers.
_MAX_SIZE = 1 << 24
_LIBRARIES = tuple(os.path.dirname(x) + os.sep for x in (torch.__file__, __file__))


@frozen
class Plan:
    """All that is the same for the calls with one signature."""

    step: Step
    #: For each operand, the function that gives its slot.
    readers: list[Callable[[Any], int]]
    #: The operands that it writes, each with its new layout if it is resized.
    written: list[tuple[int, Layout | None]]
    #: Its new results, with a layout or None in the place of each tensor.
    results: list[Any]


def plan_for(op: Op, arguments: Mapping[str, Any]) -> Plan | str:
    """Or else the reason why it must run on the host, where PyTorch raises if the call is wrong."""
    _check_arguments(op, arguments)
    schema = schema_of(op)
    if not schema.gives_tensors:
        return "not all its results are tensors"
    with internals.plain_dispatch():
        try:
            try:
                return _plan_with(internals.Fakes(), op, arguments, is_measured=False)
            except Exception as error:
                if not internals.is_about_data(error):
                    raise
            return _plan_with(internals.Fakes(has_symbols=True), op, arguments, is_measured=True)
        except UnsupportedError as error:
            return str(error)
        except Exception as error:
            return f"PyTorch cannot trace it ({type(error).__name__})"


def _check_arguments(op: Op, arguments: Mapping[str, Any]) -> None:
    schema = schema_of(op)
    for name, value in arguments.items():
        for tensor in tensors_in(value):
            element_of(tensor.dtype)
            may_be_on_cpu = name not in schema.written and (not tensor.ndim or name in _FROM_CPU)
            if tensor.device.type != internals.NAME and not (tensor.is_cpu and may_be_on_cpu):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {op} got "
                    f"{name} on {tensor.device} and another on {internals.NAME}:0"
                )
            if (
                name in schema.written
                and layout_of(tensor).repeats
                and schema.name not in ("fill_", "zero_")
            ):
                raise RuntimeError(f"{op} cannot write to an expanded tensor: clone it first")


def _plan_with(
    fakes: internals.Fakes, op: Op, arguments: Mapping[str, Any], is_measured: bool
) -> Plan:
    schema, formula = schema_of(op), formula_of(op)

    def fake(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return fakes.tensor(value.dtype, value.shape, value.stride())
        return on_cpu(None if isinstance(value, torch.Generator) else value)

    faked, dtypes = map_leaves(fake, dict(arguments)), None
    with fakes.running():
        results = op(**faked)
        _check_as_eager(schema, arguments, faked)
        if formula and any(type(x) in (int, float) or _is_on_cpu(x) for x in arguments.values()):
            dtypes = _arithmetic_dtype(formula, schema, faked, results), results.dtype

    readers, written, sizes, types = [], [], [], list[tuple[torch.dtype, tuple[int, ...]]]()

    # It refers to itself, so a real tensor that it named would live until the next collection.
    def template(name: str, value: Any, after: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(template(name, *pair) for pair in zip(value, after))
        if dtypes and name != "mask" and (type(value) in (int, float) or _is_on_cpu(value)):
            fills = formula and formula.fills
            readers.append(filler_reader(faked["self"]) if fills else number_reader(dtypes[0]))
            types.append((dtypes[0], ()))
        elif isinstance(value, torch.Tensor):
            layout = layout_of(value if is_measured else after)
            if name in schema.written:
                written.append(
                    (len(readers), dense(layout) if layout.shape != value.shape else None)
                )
            is_unread = name in schema.outs or (name == "self" and schema.name in _OVERWRITING)
            readers.append(
                blank_reader(layout) if is_unread else read_anywhere if value.is_cpu else read
            )
            types.append((layout.dtype, layout.shape))
        elif type(value) is int and name in schema.sizes and 0 <= value < _MAX_SIZE:
            sizes.append(value)
            return Size(len(sizes) - 1)
        else:
            return Constant(after)
        return Operand(len(readers) - 1)

    held = tuple((name, template(name, value, faked[name])) for name, value in arguments.items())
    is_strided = schema.name in _READING_STRIDES and not arguments["A"].is_contiguous()
    form = Call(op, held, torch.get_default_dtype(), dtypes, is_measured, is_strided)
    _require_translation(form, tuple(sizes), tuple(types))
    new = new_among(schema, results)
    count = len(written) + len(tensors_in(new))
    step = Step(form, tuple(sizes), count, schema.is_random, users_line())

    def layout_for(result: Any) -> Layout | None:
        if result is None:
            return None
        return contiguous(result.dtype, ()) if is_measured else dense(layout_of(result))

    return Plan(step, readers, written, map_leaves(layout_for, new))


def _check_as_eager(schema: Schema, arguments: Mapping[str, Any], faked: Mapping[str, Any]) -> None:
    """What PyTorch's kernels for fake tensors let pass."""
    if schema.name.rstrip("_") in _UNPROMOTED and len({x.dtype for x in tensors_in(faked)}) > 1:
        raise RuntimeError("its tensors differ in type")
    if "self" in schema.written and isinstance(x := arguments["self"], torch.Tensor):
        others = [each.shape for each in tensors_in(faked)] if schema.is_pointwise else []
        if torch.broadcast_shapes(faked["self"].shape, *others) != x.shape:
            raise RuntimeError("it would change the shape of its first argument")


def _arithmetic_dtype(
    formula: Formula, schema: Schema, faked: Mapping[str, Any], result: Any
) -> torch.dtype:
    given = {name: x for name, x in faked.items() if name not in schema.outs}
    if formula.fills or not schema.written:
        return formula.dtype(given, result.dtype)
    promoted = getattr(torch.ops.aten, schema.name.rstrip("_"))(**given).dtype
    if not torch.can_cast(promoted, result.dtype):
        raise RuntimeError(f"{promoted} cannot be cast to {result.dtype}")
    return formula.dtype(given, promoted)


_translated: set[Call] = set()


def _require_translation(form: Call, sizes: Any, types: Any) -> None:
    if form not in _translated:
        if any(missing_ops(trace(form, sizes, types, ())[0])):
            raise UnsupportedError("xlapy has no translation of it")
        if len(_translated) >= CACHE_SIZE:
            _translated.clear()
        _translated.add(form)


def _is_on_cpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu


def on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.cpu()
    return torch.device("cpu") if isinstance(value, torch.device) else value


def users_line() -> tuple[str, int]:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
