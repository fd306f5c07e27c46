"""The ways in which an op's argument becomes a slot of the recording."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from xlapy.importers.aten.elements import array_of
from xlapy_torch.device import noise
from xlapy_torch.device.layouts import Layout, layout_of
from xlapy_torch.device.recording import memory_of, recorder
from xlapy_torch.device.steps import SEED_WORD, Blank, Number, Step, simple_step


def read(tensor: torch.Tensor) -> int:
    return recorder.read(memory_of(tensor), layout_of(tensor))


def read_anywhere(tensor: torch.Tensor) -> int:
    """The slot of a tensor that may be on the CPU."""
    if not tensor.is_cpu:
        return read(tensor)
    if tensor.ndim == 0:
        return number_reader(tensor.dtype)(tensor)
    return recorder.given(recorder.upload(array_of(tensor)), tensor.dtype)


@cache
def number_reader(dtype: torch.dtype) -> Callable[[Any], int]:
    step = simple_step(Number(dtype))
    kind = complex if dtype.is_complex else float if dtype.is_floating_point else int
    kind = bool if dtype == torch.bool else kind
    return lambda value: recorder.number(step, kind(value))


def filler_reader(filled: torch.Tensor) -> Callable[[Any], int]:
    """PyTorch refuses a number that the type cannot hold, but not always for a single element."""
    count, dtype = 1 if filled.numel() == 1 else 2, filled.dtype
    read_number = number_reader(dtype)
    return lambda value: read_number(torch.empty(count, dtype=dtype, device="cpu").fill_(value)[0])


def blank_reader(layout: Layout) -> Callable[[Any], int]:
    step = simple_step(Blank(layout.dtype), layout.shape)
    return lambda _: recorder.add(step)


def seed_slots(step: Step, generator: Any = None) -> list[int]:
    words = noise.draw_seed(generator) if step.is_random else ()
    return [recorder.number(SEED_WORD, word) for word in words]


def resolved(value: Any) -> Any:
    """With no lazy conjugation or negation, which a slot cannot have."""
    return value.resolve_conj().resolve_neg() if isinstance(value, torch.Tensor) else value
