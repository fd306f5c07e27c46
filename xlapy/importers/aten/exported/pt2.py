"""From a `.pt2` file to a `Model`, with zipfile and json alone.

`torch.export.load` unpickles parts of the file and executes others. Here nothing is.
"""

from __future__ import annotations

import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sympy
import torch
from torch._export.serde.schema import SCHEMA_VERSION

from xlapy.errors import LimitError, UnsupportedError, XlapyError
from xlapy.importers.aten.elements import element_of
from xlapy.importers.aten.exported.guards import parse_size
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
from xlapy.importers.aten.exported.pt2_graph import (
    choice,
    dtype_of,
    integer,
    layout_of,
    literal,
    name_in,
    read_graph,
)
from xlapy.importers.model import Model
from xlapy.importers.tracing.entry import placed
from xlapy.importers.tracing.tensor import require
from xlapy.ir import Array, TensorType
from xlapy.ir.mapping import PIECE_BYTES, store
from xlapy.ir.weights import hold
from xlapy.text.limits import check_size, host_memory

#: The version of the schema that this reader follows. Its minor versions only add to it.
MAJOR_VERSION = 8
MAX_JSON_BYTES = 1 << 29

_NUMBER_TYPES = {"int": torch.int64, "float": torch.float64, "bool": torch.bool}
# What zipfile raises for damage, and what Python raises for JSON of another structure.
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OverflowError)
_BAD_JSON = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def load_pt2(path: Path, signature: str | None = None) -> Model:
    """`signature` picks one of several programs in the file."""
    with ExitStack() as stack:
        with placed(str(path)), _reporting_damage():
            archive = _Archive(stack.enter_context(zipfile.ZipFile(path)))
            program = _program(archive, str(path), signature)
        return model_of(program, archive.array)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise LimitError("its JSON nests too deeply") from None
    except (*_BAD_ZIP, *_BAD_JSON) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise XlapyError(f"it is damaged: {cause[:300] or 'it ends too soon'}") from None


class _Archive:
    """Its members, by their names below the one folder that holds them."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        named = {each.filename.replace("\\", "/"): each for each in file.infolist()}
        marker = next((x for x in named if x.rpartition("/")[2] == "archive_format"), None)
        require(marker, "it is a zip archive that torch.export.save did not write")
        root = str(marker).removesuffix("archive_format")
        self._file = file
        self.members = {name.removeprefix(root): each for name, each in named.items()}
        self._storages: dict[str, Array] = {}

    def read(self, name: str) -> bytes:
        if self._member(name).file_size > MAX_JSON_BYTES:
            raise LimitError(f"its {name} has more than {MAX_JSON_BYTES:,} bytes")
        return self._file.read(self.members[name])

    def json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except ValueError as error:
            raise XlapyError(f"it is damaged: its {name} is not JSON: {error}") from None

    def _member(self, name: str) -> zipfile.ZipInfo:
        require(name in self.members, f"it is damaged: it has no {name}")
        return self.members[name]

    def _storage(self, name: str) -> Array:
        """Reading it through zipfile checks its CRC."""
        if name not in self._storages:
            if (size := self._member(name).file_size) > host_memory():
                raise LimitError(f"its {name} has {size:,} bytes, more than this machine's memory")
            with _reporting_damage(), self._file.open(self.members[name]) as stream:
                self._storages[name] = store(size, iter(partial(stream.read, PIECE_BYTES), b""))
                require(stream.tell() == size, f"it is damaged: its {name} is cut short")
        return self._storages[name]

    def array(self, weight: Weight) -> Array:
        """On the memory of its member if it is contiguous, so that tied weights are held once."""
        check_size(type_ := TensorType(weight.shape, element_of(weight.dtype)))
        dtype, subject = type_.element.dtype, f"the weight {weight.name!r}"
        if not type_.size:
            return np.empty(type_.shape, dtype)
        data, start = self._storage(str(weight.storage)), weight.offset * dtype.itemsize
        require(data.size, f"{subject} has no data: export it from a real device")
        steps = [dtype.itemsize * x * (size > 1) for size, x in zip(weight.shape, weight.strides)]
        last = start + sum((size - 1) * step for size, step in zip(weight.shape, steps))
        is_inside = min((start, *steps)) >= 0 and last + dtype.itemsize <= data.size
        require(is_inside, f"it is damaged: {subject}, {type_}, lies beyond its {data.size} bytes")
        array = np.ndarray(type_.shape, dtype, data, start, steps)
        # Generated code relies on each boolean being 0 or 1.
        return hold(np.asarray(array.view(np.uint8) != 0) if type_.element.is_bool else array)


def _program(archive: _Archive, filename: str, signature: str | None) -> Program:
    name = _chosen_program(archive, signature)
    saved = archive.json(f"models/{name}.json")
    _check_versions(archive, saved)
    module = saved["graph_module"]
    graph, specs, weights = module["graph"], module["signature"], _weights(archive, name)
    arguments = [_argument(each, graph, weights) for each in specs["input_specs"]]
    results = [_result(each, graph) for each in specs["output_specs"]]
    counts = len(graph["inputs"]), len(graph["outputs"])
    require(counts == (len(arguments), len(results)), "it is damaged: its signature is another's")
    calls = module["module_call_graph"][0]["signature"]
    split = partial(_split, module.get("treespec_namedtuple_fields", {}))
    inputs, outputs = (leaf_paths(json.loads(calls[x])[1], split) for x in ("in_spec", "out_spec"))
    tensors = graph["tensor_values"]
    return Program(
        filename,
        read_graph(graph, filename),
        arguments,
        results,
        {
            symbol: (_end(each["min_val"], -math.inf), _end(each["max_val"], math.inf))
            for symbol, each in saved["range_constraints"].items()
        },
        list(map(str, saved.get("guards_code", ()))),
        argument_paths(inputs, list(map(str, calls.get("forward_arg_names") or ()))),
        list(outputs),
        {tensors[x]["device"]["type"] for x in map(name_in, graph["inputs"]) if x in tensors},
    )


def _chosen_program(archive: _Archive, signature: str | None) -> str:
    found = (re.fullmatch(r"models/([^/]+)\.json", each) for each in archive.members)
    names = sorted(each[1] for each in found if each)
    if not names and any(each.startswith("data/aotinductor/") for each in archive.members):
        advice = "save the ExportedProgram that it was compiled from, by torch.export.save"
        raise UnsupportedError(f"it is an AOTInductor package, with code and no graph: {advice}")
    require(names, "it is damaged: it has no models/model.json")
    chosen = signature or (names[0] if len(names) == 1 else "model")
    require(chosen in names, f"its programs are {', '.join(names)}: give one as the signature")
    return chosen


def _check_versions(archive: _Archive, saved: Mapping[str, Any]) -> None:
    major, minor = (integer(saved["schema_version"][each]) for each in ("major", "minor"))
    found = f"PyTorch {saved.get('torch_version')!s:.20} wrote it with schema {major}.{minor}"
    if major != MAJOR_VERSION:
        age, advice = (
            ("newer", "upgrade xlapy") if major > MAJOR_VERSION else ("older", "export it again")
        )
        raise UnsupportedError(f"{found}, which is {age} than xlapy's {MAJOR_VERSION}: {advice}")
    if (major, minor) > SCHEMA_VERSION:
        installed = ".".join(map(str, SCHEMA_VERSION))
        raise UnsupportedError(f"{found}, which is newer than torch's {installed} here: upgrade it")
    if (version := archive.read("archive_version").strip()) != b"0":
        problem = f"its archive has version {version.decode(errors='replace'):.20}"
        raise UnsupportedError(f"{problem}, which is newer than 0: upgrade xlapy")
    if "byteorder" in archive.members and archive.read("byteorder").strip() != b"little":
        raise UnsupportedError("its weights are big-endian, which is not supported")


def _weights(archive: _Archive, program: str) -> dict[str, Weight]:
    weights = {}
    for kind in ("weights", "constants"):
        if f"data/{kind}/{program}.pt" in archive.members:
            advice = "save it again with a newer PyTorch"
            raise UnsupportedError(f"its {kind} need pickle, which could run any code: {advice}")
        listed = archive.json(f"data/{kind}/{program}_{kind}_config.json")["config"]
        for name, each in listed.items():
            if each["use_pickle"]:
                problem = f"{name!r} needs pickle, which could run any code"
                raise UnsupportedError(f"{problem}: export the model with plain tensors alone")
            meta, member = each["tensor_meta"], f"data/{kind}/{each['path_name']}"
            weights[name] = Weight(name, *_layout(meta), member, _example(meta["storage_offset"]))
    return weights


def _layout(meta: Mapping[str, Any]) -> tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]:
    layout_of(meta["layout"])
    shape, strides = (tuple(map(_example, meta[each])) for each in ("sizes", "strides"))
    if len(shape) != len(strides) or min(shape, default=0) < 0:
        raise ValueError(f"a tensor has the sizes {list(shape)} and the strides {list(strides)}")
    return dtype_of(meta["dtype"]), shape, strides


def _argument(spec: Mapping[str, Any], graph: Mapping[str, Any], weights: dict[str, Weight]) -> Any:
    kind, given = choice(spec)
    if kind in ("parameter", "buffer", "tensor_constant"):
        return weights[given[f"{kind}_name"]]
    if kind == "constant_input":
        return literal(given["value"])
    if kind != "user_input":
        raise UnsupportedError(f"it takes a {kind:.40}, which is not supported")
    if (name := name_in(given["arg"])) is None:
        return literal(given["arg"])
    if choice(given["arg"])[0] == "as_sym_int":
        size = graph["sym_int_values"][name]
        return IntInput(name, _size(size), _example(size))
    dtype, shape, strides = _layout(meta := graph["tensor_values"][name])
    return TensorInput(name, dtype, tuple(map(_size, meta["sizes"])), shape, strides)


def _result(spec: Mapping[str, Any], graph: Mapping[str, Any]) -> Port | Write | None:
    kind, given = choice(spec)
    target = next((str(value) for key, value in given.items() if key.endswith("_name")), "")
    if kind.endswith("_mutation"):
        return Write(target, kind != "user_input_mutation")
    argument = given["arg"] if kind == "user_output" else {"as_tensor": given["arg"]}
    name, holds = name_in(argument) or "", choice(argument)[0].rpartition("_")[2]
    if holds != "tensor":
        return Port(name, _NUMBER_TYPES[holds]) if holds in _NUMBER_TYPES else None
    meta, unknown = graph["tensor_values"][name], sympy.Symbol("unknown")
    shape = tuple(_size(each) if "as_int" in each else unknown for each in meta["sizes"])
    return Port(f"{target}.grad" if target else name, dtype_of(meta["dtype"]), shape)


def _size(size: Mapping[str, Any]) -> sympy.Expr:
    kind, value = choice(size)
    return sympy.Integer(integer(value)) if kind == "as_int" else parse_size(value["expr_str"])


def _example(size: Mapping[str, Any]) -> int:
    """An axis that was marked as unbacked has none, and any size serves."""
    kind, value = choice(size)
    return integer(value if kind == "as_int" else (value["hint"] or {"as_int": 2})["as_int"])


def _end(bound: int | None, absent: float) -> float:
    return absent if bound is None else integer(bound)


def _split(fields: Mapping[str, Any], tree: Mapping[str, Any]) -> tuple[Any, list[Any]] | None:
    if tree["type"] is None:
        return None
    keys = tree["context"]
    if isinstance(keys, str):
        is_list = keys.startswith("[")
        keys = json.loads(keys) if is_list else fields.get(keys, {}).get("field_names")
    return keys, tree["children_spec"]
