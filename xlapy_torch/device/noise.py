"""The device's random state: a seed, and the number of ops that have drawn from it.

An op gets its own seed when it is recorded, so its noise does not depend on when it runs.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence

import torch

from xlapy.errors import XlapyError

_STATE, _WORDS = struct.Struct("<2Q"), struct.Struct("<4I")
_state = [torch.initial_seed(), 0]


def manual_seed(seed: int) -> None:
    _state[:] = seed % 2**64, 0


def get_state() -> torch.Tensor:
    return torch.tensor(list(_STATE.pack(*_state)), dtype=torch.uint8, device="cpu")


def set_state(state: torch.Tensor) -> None:
    if state.dtype != torch.uint8 or state.shape != (_STATE.size,):
        raise XlapyError(f"the device's random state is {_STATE.size} bytes, from get_rng_state")
    _state[:] = _STATE.unpack(bytes(state.tolist()))


def draw_seed(generator: torch.Generator | None = None) -> Sequence[int]:
    """Four words. A generator of the CPU's may give them."""
    if generator is not None:
        return torch.randint(2**32, (4,), generator=generator, device="cpu").tolist()  # type: ignore[no-any-return]
    _state[1] += 1
    return _WORDS.unpack(hashlib.blake2b(_STATE.pack(*_state), digest_size=_WORDS.size).digest())
