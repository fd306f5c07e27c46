"""Reads a program as JAX sends it, and gives the function that each device runs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from attrs import evolve, frozen

from xlapy.errors import UnsupportedError
from xlapy.importers.bytecode_worker import decode
from xlapy.importers.stablehlo.entry import model_from_source
from xlapy.importers.stablehlo.sharding import read_tiling
from xlapy.ir import (
    BOOL,
    Builder,
    Function,
    Location,
    Node,
    TensorType,
    Tiling,
    TokenType,
    Value,
    ops,
)
from xlapy.passes import inline_calls
from xlapy.passes.rebuild import Rebuilder
from xlapy.pjrt.semantics import as_xla_runs_it
from xlapy.text.parser import parse_source
from xlapy.text.scanner import STRING, unescape
from xlapy.text.syntax import Source

#: How JAX holds a token between calls.
_TOKEN = TensorType((0,), BOOL)
_NO_FILE = "<jax>"
_ALIAS = re.compile(r"^(#loc[0-9]*) = loc\((.*)\)$", re.MULTILINE)
_FILE_PLACE = re.compile(rf"{STRING.pattern}:([0-9]+):([0-9]+)")
#: The aliases that a location is made of, innermost first. A name may hold anything.
_PARTS = re.compile(rf"{STRING.pattern}|(?P<alias>#loc[0-9]*)")
_LIBRARY = re.compile(r"[/\\](?:site|dist)-packages[/\\]")


@frozen
class JaxProgram:
    name: str
    #: It takes and gives one device's shards.
    function: Function
    #: For each donated input, the output that JAX chose for it, if any.
    donate: dict[int, int | None]
    #: None for a tensor that every device holds whole.
    input_tilings: Sequence[Tiling | None]
    output_tilings: Sequence[Tiling | None]


def read_program(bytecode: bytes, processes: int) -> JaxProgram:
    # Unlike a user's file, these bytes come from this process's own jaxlib.
    text = decode(bytecode).decode(errors="replace")
    source = parse_source(text, _NO_FILE, _python_lines(text))
    whole = inline_calls(_with_callers_lines(model_from_source(source).specialize().main, None))
    attributes = source.functions["main"].attributes
    arguments = attributes["arg_attrs"]
    donate = {
        position: each.get("tf.aliasing_output")
        for position, each in enumerate(arguments)
        if "tf.aliasing_output" in each or each.get("jax.buffer_donor")
    }
    inputs = [_tiling(source, each, processes) for each in arguments]
    outputs = [
        _tiling(source, each, processes, result)
        for each, result in zip(attributes["res_attrs"], whole.results, strict=True)
    ]
    function = _on_shards(as_xla_runs_it(whole, processes), inputs, outputs)
    for position, target in donate.items():
        given = function.parameter_types[position]
        if target is not None and given != function.result_types[target]:
            donate[position] = None
    return JaxProgram(source.name, function, donate, inputs, outputs)


def _python_lines(text: str) -> dict[str, Location]:
    """For each location alias, the innermost line of the user's code. MLIR defines before use."""
    places: dict[str, Location] = {}
    for alias, body in _ALIAS.findall(text):
        if place := _FILE_PLACE.match(body):
            places[alias] = Location(unescape(place[1]), int(place[2]), int(place[3]))
        elif parts := [places[x["alias"]] for x in _PARTS.finditer(body) if x["alias"] in places]:
            places[alias] = max(parts, key=_nearness_to_user)
    return places


def _nearness_to_user(place: Location) -> int:
    return 0 if place.file == _NO_FILE else 1 if _LIBRARY.search(place.file) else 2


def _with_callers_lines(function: Function, caller: Location | None) -> Function:
    """An op in a function of JAX's or a library's takes the line of the call."""
    build = Rebuilder(function)
    for node in function.nodes:
        place, op = node.location, node.op
        if caller and place and _nearness_to_user(caller) > _nearness_to_user(place):
            place = evolve(caller, name=place.name)
        if place and place.name and place.name.endswith(":"):  # How JAX marks a primitive's name.
            place = evolve(place, name=place.name[:-1])
        if isinstance(op, ops.Call | ops.While | ops.Case):
            op = op.with_regions([_with_callers_lines(region, place) for region in op.regions])
        build.keep(node, Node(op, build.current(node.operands), place))
    return build.done()


def _tiling(
    source: Source, attributes: dict[str, Any], processes: int, result: Value | None = None
) -> Tiling | None:
    if processes == 1:
        return None
    if "mhlo.sharding" in attributes:
        raise UnsupportedError("several devices need jax_use_shardy_partitioner, which is off")
    tiling = None
    if "sdy.sharding" in attributes:
        tiling = read_tiling(source, attributes["sdy.sharding"])
    elif result is not None and isinstance(result.op, ops.Unshard):
        tiling = result.op.tiling  # JAX leaves the choice to us, and this one moves nothing.
    return tiling if tiling and max(tiling.counts, default=1) > 1 else None


def _on_shards(
    whole: Function, inputs: Sequence[Tiling | None], outputs: Sequence[Tiling | None]
) -> Function:
    """Each device computes all that lies outside a `shard_map`: right, but no faster."""
    build = Builder(whole.name)
    arguments = []
    for parameter, tiling in zip(whole.parameters, inputs, strict=True):
        if isinstance(parameter.any_type, TokenType):
            build.parameter(_TOKEN)
            arguments.append(build.apply(ops.AfterAll()))
        elif tiling is None:
            arguments.append(build.parameter(parameter.type))
        else:
            tile = build.parameter(ops.Shard(tiling).result_type(parameter.type))
            arguments.append(build.apply(ops.Unshard(tiling), tile))
    results = []
    for result, tiling in zip(build.inline(whole, *arguments), outputs):
        if isinstance(result.any_type, TokenType):
            result = build.full(_TOKEN, False)
        results.append(result if tiling is None else build.apply(ops.Shard(tiling), result))
    return build.finish(*results)
