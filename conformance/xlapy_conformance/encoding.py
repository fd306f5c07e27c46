"""Cases and arrays as JSON, for the worker process and for files. Nothing is pickled."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from xlapy.errors import XlapyError
from xlapy.importers.formats import parse
from xlapy.ir import ELEMENT_TYPES, Array, TensorType
from xlapy.text import print_module
from xlapy_conformance.case import Case

Json: TypeAlias = dict[str, Any]


def encode_arrays(arrays: Iterable[Array]) -> list[Json]:
    return [
        {
            "element": TensorType.of(array).element.name,
            "shape": list(array.shape),
            "base64": base64.b64encode(array.tobytes()).decode(),
        }
        for array in arrays
    ]


def decode_arrays(encoded: Iterable[Json]) -> tuple[Array, ...]:
    def decode(entry: Json) -> Array:
        data = base64.b64decode(entry["base64"], validate=True)
        return np.frombuffer(data, ELEMENT_TYPES[entry["element"]].dtype).reshape(entry["shape"])

    try:
        return tuple(map(decode, encoded))
    except (KeyError, TypeError, ValueError) as error:
        raise XlapyError(f"a stored array is damaged ({type(error).__name__}: {error})") from None


def encode_case(case: Case) -> Json:
    return {"program": print_module(case.module), "inputs": encode_arrays(case.arguments)}


def decode_case(encoded: Json, filename: str = "case.mlir") -> Case:
    if not isinstance(encoded.get("program"), str) or "inputs" not in encoded:
        raise XlapyError("a stored case needs a program and inputs")
    arguments = decode_arrays(encoded["inputs"])
    model = parse(encoded["program"], filename=filename)
    return Case(model.specialize(tuple(map(TensorType.of, arguments))).main, arguments)
