"""Records one op, by the plan for its signature."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from xlapy.errors import UnsupportedError
from xlapy_torch.device import internals
from xlapy_torch.device.arithmetic import formula_of
from xlapy_torch.device.internals import Op, Schema, map_leaves, schema_of
from xlapy_torch.device.layouts import Layout, layout_of
from xlapy_torch.device.op_form import new_among, written_by
from xlapy_torch.device.operands import resolved, seed_slots
from xlapy_torch.device.plans import Plan, on_cpu, plan_for, users_line
from xlapy_torch.device.recording import allocate, memory_of, recorder
from xlapy_torch.device.steps import CACHE_SIZE
from xlapy_torch.device.tensors import compute_now, resize
from xlapy_torch.fallback import warn_of_fallback

_plans: dict[Hashable, Plan | str] = {}


class _LazyFlagError(Exception):
    """PyTorch resolves lazy conjugation and negation before most ops, but not before products."""


def _describe(value: Any, operands: list[Any], takes_numbers: bool) -> Hashable:
    kind = type(value)
    if isinstance(value, torch.Tensor):
        if value.is_conj() or value.is_neg():
            raise _LazyFlagError
        operands.append(value)
        return value.dtype, value.shape, value.stride(), value.is_cpu
    if takes_numbers and kind in (int, float):
        operands.append(value)
        return kind.__name__
    if kind is list or kind is tuple:
        return tuple([_describe(each, operands, False) for each in value])
    if kind is int or value is None:
        return value  # type: ignore[no-any-return]
    return "generator" if isinstance(value, torch.Generator) else repr(value)


def call(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """The kernel of every op that computes."""
    schema, takes_numbers = schema_of(op), formula_of(op) is not None
    arguments, operands = dict(zip(schema.arguments, args), **kwargs), list[Any]()
    try:
        described = [_describe(each, operands, takes_numbers) for each in arguments.values()]
    except _LazyFlagError:
        copies = map_leaves(resolved, arguments)
        return _copy_back(schema, arguments, copies, call(op, **copies))
    key = op, torch.get_default_dtype(), *kwargs, *described
    with recorder.lock:
        if (plan := _plans.get(key)) is None:
            if len(_plans) >= CACHE_SIZE:
                del _plans[next(iter(_plans))]
            plan = _plans[key] = plan_for(op, arguments)
        if isinstance(plan, str):
            return _run_on_host(op, arguments, plan)
        try:
            new = _record(plan, operands, arguments.get("generator"))
        except UnsupportedError as error:
            if not plan.step.form.is_measured:
                raise
            return _run_on_host(op, arguments, str(error))
    return _returned(schema, arguments, iter(new))


def _returned(schema: Schema, arguments: Mapping[str, Any], new: Iterator[Any]) -> Any:
    results = [arguments[alias] if alias else next(new) for alias in schema.results]
    return results[0] if len(results) == 1 else tuple(results) or None


def _record(plan: Plan, operands: Sequence[Any], generator: Any) -> list[Any]:
    step = plan.step
    recorder.cut_before(step)
    if is_measured := step.form.is_measured:
        recorder.synchronize()
    slots = [read(operand) for read, operand in zip(plan.readers, operands)]
    first = recorder.add(step, slots + seed_slots(step, generator))
    if is_measured:
        return _measure(plan, operands, first)
    results = itertools.count(first)
    for index, layout in plan.written:
        tensor = operands[index]
        if layout:
            resize(tensor, layout)
        recorder.write(memory_of(tensor), layout_of(tensor), next(results))

    def make(layout: Any) -> Any:
        if type(layout) is not Layout:
            return layout and list(map(make, layout))
        tensor, memory = allocate(layout)
        recorder.assign(memory, next(results), layout)
        return tensor

    return list(map(make, plan.results))


def _measure(plan: Plan, operands: Sequence[Any], first: int) -> list[Any]:
    """Run an op at once, as only that gives its results' sizes."""
    tensors = iter(compute_now(first, plan.step.result_count))
    for index, _ in plan.written:
        result = next(tensors)
        operands[index].resize_(result.shape).copy_(result)
    is_layout = lambda x: type(x) is Layout  # noqa: E731
    return map_leaves(lambda x: x and next(tensors), plan.results, is_leaf=is_layout)  # type: ignore[no-any-return]


def _run_on_host(op: Op, arguments: Mapping[str, Any], reason: str) -> Any:
    copies, place = map_leaves(on_cpu, dict(arguments)), "{}:{}".format(*users_line())
    results = op(**copies)  # If the call is wrong, this says so in PyTorch's own words.
    if not recorder.programs.options.allows_fallback:
        raise UnsupportedError(f"{op} at {place} is not supported: {reason}")
    warn_of_fallback(str(op), place, reason)
    return _copy_back(schema_of(op), arguments, copies, results)


def _copy_back(
    schema: Schema, arguments: Mapping[str, Any], copies: Mapping[str, Any], results: Any
) -> Any:
    """Finish a call that ran on copies of its arguments."""

    def placed(result: Any) -> Any:
        return result.to(internals.NAME) if isinstance(result, torch.Tensor) else result

    for tensor, copy in zip(written_by(schema, arguments), written_by(schema, copies)):
        if tensor is not copy:
            tensor.resize_(copy.shape).copy_(copy)
    return _returned(schema, arguments, iter(map_leaves(placed, new_among(schema, results))))
