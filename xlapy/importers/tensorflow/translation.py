"""One run of TensorFlow's XLA bridge, which takes fixed shapes only."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from attrs import frozen
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.stablehlo.entry import model_from_source
from xlapy.ir import Array, Function, TensorType
from xlapy.passes import inline_calls
from xlapy.text.parser import parse_source

_NEEDS_CONSTANT = "must be a compile-time constant"


class ComputedShapeError(UnsupportedError):
    """XLA would take an upper bound for such a size, and many of its kernels then go wrong."""

    def __init__(self, origin: str, detail: str = "") -> None:
        super().__init__(f"{origin}: a shape depends on computed data. {detail}".rstrip(". "))


@frozen
class Translation:
    #: Takes the inputs, and then the tensors in `captured`.
    function: Function
    captured: Sequence[Any]
    #: The parameters that it assigns to. Their new values follow the outputs.
    assigned: Sequence[int]


@contextlib.contextmanager
def explained(origin: str) -> Iterator[None]:
    """TensorFlow raises every kind of exception, often with a Python stack in the text."""
    try:
        yield
    except (XlapyError, MemoryError):
        raise
    except Exception as error:
        text = str(getattr(error, "message", error))
        lines = [line for line in text.splitlines() if not line.lstrip().startswith("File ")]
        summary = " ".join(" ".join(lines).split())[:600]
        if _NEEDS_CONSTANT in text:
            raise ComputedShapeError(origin, summary) from error
        raise XlapyError(f"{origin}: {summary}") from error


def translate(
    origin: str,
    body: Callable[..., Sequence[Any]],
    types: Sequence[TensorType],
    known: Mapping[int, Array],
) -> Translation:
    """`known` has the values of some inputs, which the function then ignores."""

    def call(*given: Any) -> Sequence[Any]:
        return body(*[tf.constant(known[i]) if i in known else x for i, x in enumerate(given)])

    with explained(origin):
        specs = [tf.TensorSpec(each.shape, tf.as_dtype(each.dtype)) for each in types]
        compiled = tf.function(call, jit_compile=True, autograph=False)
        concrete = compiled.get_concrete_function(*specs)
        try:
            text = compiled.experimental_get_compiler_ir(*specs)(stage="stablehlo")
        except Exception as error:
            if "unsupported operations" in str(error) and (listed := _uncompilable(concrete)):
                raise UnsupportedError(
                    f"{origin}: XLA cannot compile {', '.join(listed)}"
                ) from error
            raise
    if "#stablehlo.bounds" in text:
        raise ComputedShapeError(origin)
    source = parse_source(text, f"<StableHLO of {origin}>")
    aliases = source.attributes.get("mhlo.input_output_alias", ())
    return Translation(
        inline_calls(model_from_source(source).specialize().main),
        concrete.captured_inputs,
        [each["alias"]["parameter_number"] for each in aliases],
    )


def _uncompilable(concrete: Any) -> list[str]:
    """Each kind of op that XLA has no kernel for, with a node. XLA itself stops at the first."""
    graph = concrete.graph.as_graph_def()
    inner = [node for function in graph.library.function for node in function.node_def]
    first = {node.op: node.name for node in reversed([*graph.node, *inner])}
    calls = {"Placeholder", *(function.signature.name for function in graph.library.function)}
    return [
        f"{op} (node {name!r})"
        for op, name in sorted(first.items())
        if op not in calls
        if all(x.device_type != "XLA_CPU_JIT" for x in get_registered_kernels_for_op(op).kernel)
    ]
