"""What a bundle's functions return, and how its random state advances."""

from __future__ import annotations

from xlapy.passes.hidden import Hidden

#: The message of each error. Their codes count down from -1, so add only at the end.
ERRORS = {
    "ARGUMENT": "a pointer is null or the bundle is not initialised",
    "WEIGHTS": "the weights are not the ones that this bundle was made with",
    "MEMORY": "the memory is too small or it or the weights are not aligned",
    "SHAPE": "no program of the bundle takes inputs of these shapes",
    "CAPACITY": "a length is past the capacity of the bundle",
    "SIZE": "a buffer is too small for the shape of its tensor",
    "STATE": "the bundle holds no state of that shape",
    "DEVICE": "the device or its driver failed",
    "BUILD": "the driver cannot build the kernels",
    "OUT_OF_MEMORY": "the device or the host is out of memory",
    "DRIVER": "the table of driver functions is missing or incomplete or of another version",
}
ERROR_CODES = {name: -number for number, name in enumerate(ERRORS, 1)}


def random_state_step(hidden: Hidden) -> tuple[int, ...]:
    """Added after each call: odd, and unrelated to the step between two draws."""
    return 0x510E527F, 0x1B05688D, 0x1F83D9AB, 1 if hidden.counts_calls else 0x5BE0CD19
