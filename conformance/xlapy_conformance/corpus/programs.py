"""Turns a self-checking program into one that takes inputs and returns what is to be checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from attrs import evolve, frozen

from xlapy import XlapyError
from xlapy.importers.stablehlo.entry import model_from_source
from xlapy.ir import Array, Builder, Function, Node, ProcessGrid, TensorType, evaluate, ops
from xlapy.text.syntax import Operation, Source, SourceFunction, Symbol, Variable
from xlapy_conformance.case import with_results
from xlapy_conformance.corpus.checks import Check
from xlapy_conformance.corpus.processes import ParallelCall

_CUSTOM_CALL_TOLERANCE = 0.001
_OP_TOLERANCE = 0.0001


class LeftOut(XlapyError):
    """The case needs something that the runner does not provide."""


@frozen
class CheckedProgram:
    """`function` takes nothing, and returns (actual, expected) for each check in turn."""

    function: Function
    checks: tuple[Check, ...]
    #: What the program reads from its infeed, in order.
    infeed: tuple[tuple[Array, ...], ...]
    #: By the target of the custom call that stands for each.
    parallel_calls: Mapping[str, ParallelCall]


def checked_program(source: Source) -> CheckedProgram:
    functions = {name: _without_prints(each) for name, each in source.functions.items()}
    source = evolve(source, functions=functions)
    entry = functions.get("main") or next(iter(functions.values()))
    if entry.body.arguments:
        raise LeftOut("its inputs come from the interpreter's command line")
    extractor = _Extractor()
    for op in entry.body.operations[:-1]:
        extractor.add(op)
    if not extractor.checks:
        # Upstream reads what such a case prints. Here its results must be the reference's.
        for result in entry.body.operations[-1].operands:
            if isinstance(result.type, TensorType):
                extractor.checks.append(Check(entry.location))
                extractor.compared += [result, result]
    finish = evolve(entry.body.operations[-1], operands=tuple(extractor.compared))
    body = evolve(entry.body, operations=(*extractor.kept, finish))
    types = tuple(variable.type for variable in extractor.compared)
    main = SourceFunction(entry.name, body, types, {}, entry.location)
    rewritten = evolve(source, functions={**functions, entry.name: main})
    infeed = tuple(evaluate(_import(source, name), ()) for name in extractor.infeed)
    calls = {
        target: ParallelCall(
            ProcessGrid(len(rows), len(rows[0])),
            tuple(_import(source, symbol.name) for row in rows for symbol in row),
        )
        for target, rows in extractor.parallel.items()
    }
    return CheckedProgram(_import(rewritten, entry.name), tuple(extractor.checks), infeed, calls)


def _without_prints(function: SourceFunction) -> SourceFunction:
    kept = tuple(op for op in function.body.operations if op.name != "interpreter.print")
    return evolve(function, body=evolve(function.body, operations=kept))


def _import(source: Source, entry: str) -> Function:
    return model_from_source(source, entry).specialize().main


class _Extractor:
    """Takes the ops of the `check` and `interpreter` dialects out of a function."""

    def __init__(self) -> None:
        self.kept: list[Operation] = []
        self.checks: list[Check] = []
        self.compared: list[Variable] = []
        self.infeed: list[str] = []
        self.parallel: dict[str, Sequence[Sequence[Symbol]]] = {}
        self.probes: dict[str, Variable] = {}

    def add(self, op: Operation) -> None:
        name = op.attributes.get("call_target_name", op.name)
        if name.startswith("check."):
            self._add_check(name.removeprefix("check."), op)
        elif name == "interpreter.run_parallel":
            processes = [process for row in op.attributes["programs"] for process in row]
            if len(processes) > 1:
                target = f"run_parallel.{len(self.parallel)}"
                self.parallel[target] = op.attributes["programs"]
                attributes = {"call_target_name": target, "has_side_effect": True}
                self.kept.append(evolve(op, name="stablehlo.custom_call", attributes=attributes))
                return
            self.infeed += [symbol.name for symbol in op.attributes.get("infeed", ())]
            callee = Symbol(processes[0].name)
            self.kept.append(evolve(op, name="func.call", attributes={"callee": callee}))
        elif name == "interpreter.probe":
            self.probes[op.attributes["probe_id"]] = op.operands[0]
            self.kept.append(evolve(op, name="stablehlo.optimization_barrier"))
        elif any(x.name == "interpreter.probe" for block in op.regions for x in block.operations):
            raise LeftOut("it reads the interpreter's trace of a loop")
        else:
            self.kept.append(op)

    def _add_check(self, kind: str, op: Operation) -> None:
        attributes, operands = op.attributes, list(op.operands)
        if kind == "expect_serialized_eq":
            operands.append(self.probes[attributes["probe_id"]])
        elif "value" in attributes:
            operands.append(Variable(attributes["value"].type))
            constant = evolve(op, name="stablehlo.constant", operands=(), results=(operands[1],))
            self.kept.append(constant)
        is_custom_call = op.name == "stablehlo.custom_call"
        if kind == "expect_close":
            ulps = attributes.get("max_ulp_difference", 3 if is_custom_call else 1)
            check = Check(op.location, ulps=ulps)
        elif kind.startswith("expect_almost_eq"):
            default = _CUSTOM_CALL_TOLERANCE if is_custom_call else _OP_TOLERANCE
            check = Check(op.location, absolute=attributes.get("tolerance", default))
        elif kind == "eq":
            # It takes the expected value first. Its flag is dropped, as results are not read.
            operands.reverse()
            check = Check(op.location, absolute=_OP_TOLERANCE)
        else:
            check = Check(op.location)
        self.checks.append(check)
        self.compared += operands


def lift_inputs(function: Function) -> tuple[Function, list[Array]]:
    """The program with its data as arguments, so that folding cannot pass it, and that data.

    The data is what `@inputs` returns. Without such a function it is every constant.
    """
    data = [node for node in function.nodes if _calls_inputs(node)]
    data = data or [node for node in function.nodes if _is_literal(node)]
    lifted = [value for node in data for value in node.results]
    used = {operand for node in function.nodes if node not in data for operand in node.operands}
    lifted = [value for value in lifted if value in used or value in function.results]
    build = Builder(function.name)
    rest = tuple(node for node in function.nodes if node not in data)
    parameters = [build.parameter(value.type) for value in lifted]
    results = build.inline(evolve(function, parameters=tuple(lifted), nodes=rest), *parameters)
    arrays = evaluate(with_results(evolve(function, nodes=tuple(data)), lifted), ())
    return build.finish(*results), list(arrays)


def _calls_inputs(node: Node) -> bool:
    return isinstance(node.op, ops.Call) and node.op.callee.name == "inputs" and not node.operands


def _is_literal(node: Node) -> bool:
    """A constant, or the broadcast of one, which is how a splat is imported."""
    source = node.operands[0].node if isinstance(node.op, ops.BroadcastInDim) else None
    if source is not None:
        return isinstance(source.op, ops.Constant) and source.location == node.location
    return isinstance(node.op, ops.Constant)
