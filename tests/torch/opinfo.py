"""Checks PyTorch's OpInfo entries against eager, with no fallback.

    python -m tests.torch.opinfo [--grad] [--samples N] [--log FOLDER] [PATTERN ...]

An entry's verdict is the last of these that any of its samples earns:

    agrees       within PyTorch's tolerances: see opinfo_compare.py
    undefined    the contents are undefined, and the shape and type agree
    random       the shape, type and distribution agree, and a seed repeats the draw
    accurate     outside the tolerance, but no further than eager from eager's result in f64
    no eager     eager runs none of the samples on the CPU
    untraceable  PyTorch cannot make a graph of it, for any backend
    refused      we raise an error
    wrong        we give another value

The first four pass. Each result is cloned inside the graph, or PyTorch would make the views itself.
"""

import argparse
import collections
import contextlib
import fnmatch
import functools
import json
import operator
import os
import sys
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing._internal import common_methods_invocations as invocations
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tests.torch import opinfo_compare as compare
from xlapy.errors import XlapyError

PASSES = ("agrees", "undefined", "random", "accurate")
VERDICTS = (*PASSES, "no eager", "untraceable", "refused", "wrong")
#: Samples in one graph, which is cheaper than a graph for each.
BATCH = 24
WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
WIDER |= {torch.float16: torch.float64, torch.bfloat16: torch.float64}


def entries(dtype=torch.float32):
    return {x.full_name: x for x in invocations.op_db if dtype in x.supported_dtypes("cpu")}


def has_gradient(entry, dtype=torch.float32):
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return (
        is_inexact and entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    )


def is_tensor(x):
    return isinstance(x, torch.Tensor)


def copy_of(x, grad):
    """With its strides, and the rest of its storage."""
    if x.layout != torch.strided or x.is_conj() or x.is_neg():
        copy = x.detach().clone()
    else:
        storage = x.untyped_storage().clone()
        copy = x.new_empty(0).detach().set_(storage, x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(grad and x.requires_grad)


class Case:
    """One sample, as a function of its tensors."""

    def __init__(self, entry, number, sample, is_wide=False):
        self.entry, self.number, self.sample = entry, number, sample
        arguments = (sample.input, *sample.args), sample.kwargs
        leaves, self.spec = pytree.tree_flatten(arguments, lambda x: isinstance(x, torch.Size))
        self.leaves = list(map(widened, leaves)) if is_wide else leaves
        self.tensors = list(filter(is_tensor, self.leaves))

    def call(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if is_tensor(x) else x for x in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return self.entry.op(*args, **kwargs)

    def __str__(self):
        def brief(x):
            return f"{str(x.dtype)[6:]}{list(x.shape)}" if is_tensor(x) else x

        args, kwargs = pytree.tree_unflatten(list(map(brief, self.leaves)), self.spec)
        return f"sample {self.number} {args} {kwargs or ''}".replace("'", "")[:300]


def widened(x):
    if is_tensor(x):
        return x.to(WIDER.get(x.dtype, x.dtype))
    return WIDER.get(x, x) if isinstance(x, torch.dtype) else x


def eager(cases):
    return lambda inputs: [case.call(tensors) for case, tensors in zip(cases, inputs)]


def compiled(cases, backend, grad, dynamo):
    """Like `eager(cases)`, in one graph."""
    inputs = [[copy_of(x, grad) for x in case.tensors] for case in cases]
    flat, input_spec = pytree.tree_flatten(inputs)
    examples, result_spec = pytree.tree_flatten([case.results for case in cases])

    def function(*tensors):
        results = eager(cases)(pytree.tree_unflatten(tensors, input_spec))
        return tuple(x.clone() if is_tensor(x) else x for x in pytree.tree_leaves(results))

    # Dynamo keeps sparse tensors from AOTAutograd, which would abort the process on some.
    if dynamo or any(is_tensor(x) and x.layout != torch.strided for x in (*flat, *examples)):
        torch._dynamo.reset()
        run = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
    else:
        graph = torch.fx.Graph()
        call = graph.call_function(function, (), name="call")
        with graph.inserting_before(call):
            call.args = tuple(graph.placeholder(f"x{i}") for i in range(len(flat)))
        items = [graph.call_function(operator.getitem, (call, i)) for i in range(len(examples))]
        graph.output(tuple(items))
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        fakes = [mode.from_tensor(x, static_shapes=True) for x in flat]
        with torch._guards.tracing(torch._guards.TracingContext(mode)):
            run = backend(torch.fx.GraphModule({}, graph), fakes)
    return lambda inputs: pytree.tree_unflatten(run(*pytree.tree_leaves(inputs)), result_spec)


def observe(cases, run, grad):
    """For each case, the tensors to compare: its results and inputs, and then its gradients."""
    inputs = [[copy_of(x, grad) for x in case.tensors] for case in cases]
    values, outputs, cotangents = [], [], []
    for case, tensors, results in zip(cases, inputs, run(inputs)):
        name, case.results = case.entry.name, results
        results = compare.ORDERED.get(name, lambda x, _: x)(results, case.sample)
        shown = compare.INVARIANTS[name](*results) if name in compare.INVARIANTS else results
        leaves = [x for x in pytree.tree_leaves(shown) if x is not None]
        values.append([dense(torch.as_tensor(x)) for x in (*leaves, *tensors)])
        generator = torch.Generator().manual_seed(case.number)
        for x in pytree.tree_leaves(case.sample.output_process_fn_grad(results)) if grad else ():
            if is_tensor(x) and (x.is_floating_point() or x.is_complex()):
                kind = torch.complex64 if x.is_complex() else torch.float32
                cotangent = torch.randn(x.shape, dtype=kind, generator=generator)
                if x.requires_grad:
                    outputs.append(x if x.layout == torch.strided else x.to_dense())
                    cotangents.append(cotangent.to(x.dtype))
    wanted = [[x for x in tensors if x.requires_grad] for tensors in inputs]
    flat, spec = pytree.tree_flatten(wanted)
    found = [None] * len(flat)
    if outputs and flat:
        found = torch.autograd.grad(outputs, flat, cotangents, allow_unused=True)
    gradients = [dense(torch.zeros_like(x) if g is None else g) for x, g in zip(flat, found)]
    return list(zip(values, pytree.tree_unflatten(gradients, spec)))


def dense(x):
    return x.detach().to_dense().resolve_conj()


def seeded(cases, run, grad, count=1):
    torch.manual_seed(0)
    return [observe(cases, run, grad) for _ in range(count)]


class OpCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **(kwargs or {}))


class Check:
    """The verdicts on one entry. `findings` has (verdict, detail) pairs for each part."""

    def __init__(self, entry, dtype, backend, dynamo, is_verbose):
        self.is_verbose = is_verbose
        self.entry, self.dtype, self.backend, self.dynamo = entry, dtype, backend, dynamo
        self.findings = {"forward": [], "grad": []}
        self.has_ops = False

    def run(self, cases, grad):
        groups = collections.defaultdict(list)
        for case in cases:
            # Eager has no gradient for some samples, and does not run others.
            for with_grad in (True, False) if grad else (False,):
                with contextlib.suppress(Exception):
                    groups[with_grad, self.expect(case, with_grad)].append(case)
                    break
        for (with_grad, is_random), group in groups.items():
            size = 1 if self.dynamo else BATCH
            for start in range(0, len(group), size):
                self.run_batch(group[start : start + size], with_grad, is_random)

    def expect(self, case, grad):
        """Runs eager, and tells whether it drew random numbers."""
        unused = torch.manual_seed(0).get_state()
        (case.expected,) = observe([case], eager([case]), grad)
        is_random = not torch.equal(unused, torch.get_rng_state())
        if not self.has_ops:
            inputs = [copy_of(x, False) for x in case.tensors]
            with OpCounter() as counter:
                case.call(inputs)
            self.has_ops = counter.count > 0
        return is_random

    def run_batch(self, cases, grad, is_random):
        try:
            run = compiled(cases, self.backend, grad, self.dynamo)
            draws = seeded(cases, run, grad, compare.DRAWS if is_random else 1)
        except Exception as error:
            if len(cases) > 1:
                for case in cases:
                    self.run_batch([case], grad, is_random)
                return
            finding = self.blame(cases[0], grad, error)
            self.findings["grad" if grad else "forward"].append(finding)
            if grad:
                self.expect(cases[0], False)
                self.run_batch(cases, False, is_random)
            return
        again = seeded(cases, run, grad)[0] if is_random else None
        theirs = seeded(cases, eager(cases), grad, compare.DRAWS) if is_random else None
        for index, case in enumerate(cases):
            for part, name in enumerate(("forward", "grad") if grad else ("forward",)):
                actual = draws[0][index][part]
                if problem := mismatch_of_types(actual, case.expected[part]):
                    verdict = "wrong"
                elif is_random:
                    sides = ([draw[index][part] for draw in side] for side in (draws, theirs))
                    verdict, problem = judge_random(*sides, again[index][part])
                else:
                    verdict, problem = self.judge(case, part, actual)
                self.findings[name].append((verdict, problem and f"{case}: {problem}"))

    def blame(self, case, grad, error):
        if self.is_verbose:
            traceback.print_exception(error)
        error = getattr(error, "inner_exception", error)
        verdict = "refused"
        if not isinstance(error, XlapyError):
            try:
                run = compiled([case], backend_of("aot_eager"), grad, self.dynamo)
                seeded([case], run, grad)
            except Exception:
                verdict = "untraceable"
        return verdict, f"{case}: {type(error).__name__}: {' '.join(str(error).split())[:400]}"

    def judge(self, case, part, results):
        if self.entry.has_nondeterministic_output:
            return "undefined", None
        verdict = "agrees", None
        for index, (actual, expected) in enumerate(zip(results, case.expected[part])):
            limits = compare.tolerance(self.entry, self.dtype, expected)
            if problem := compare.difference(actual, expected, *limits):
                verdict = "accurate", f"tensor {index}: {problem}"
                try:
                    wide = [Case(self.entry, case.number, case.sample, is_wide=True)]
                    exact = observe(wide, eager(wide), bool(part))[0][part][index]
                except Exception:
                    return "wrong", verdict[1]
                if not compare.is_as_accurate(actual, expected, exact, *limits):
                    return "wrong", verdict[1]
        return verdict


def mismatch_of_types(actual, expected):
    ours, theirs = ([(x.dtype, *x.shape) for x in side] for side in (actual, expected))
    return None if ours == theirs else f"the types are {ours}, not {theirs}"


def judge_random(ours, theirs, again):
    if compare.difference(ours[0], again, 0, 0):
        return "wrong", "the same seed gives another draw"
    for index, (actual, expected) in enumerate(zip(zip(*ours), zip(*theirs))):
        if problem := compare.distribution_difference(torch.stack(actual), torch.stack(expected)):
            return "wrong", f"tensor {index}: {problem}"
    return "random", None


def backend_of(name):
    if name == "aot_eager":
        return torch._dynamo.lookup_backend(name)
    from xlapy_torch.compiler import compile_graph

    return functools.partial(compile_graph, options={"backend": name, "fallback": False})


def check(
    entry,
    *,
    dtype=torch.float32,
    grad=False,
    pick=list,
    backend="cpu:threads=1",
    dynamo=False,
    is_verbose=False,
):
    """The entry's record. `pick` chooses from the list of samples."""
    started, grad = time.process_time(), grad and has_gradient(entry, dtype)
    checker = Check(entry, dtype, backend_of(backend), dynamo, is_verbose)

    def cases_of(with_grad):
        samples = entry.sample_inputs("cpu", dtype, requires_grad=with_grad)
        return [Case(entry, number, sample) for number, sample in enumerate(samples)]

    # The wrapper sets a seed inside the op, which cannot be traced.
    unseeded = mock.patch.object(invocations, "wrapper_set_seed", call_unseeded)
    with unseeded, warnings.catch_warnings(action="ignore"):
        cases = cases_of(grad)
        checker.run(chosen := pick(cases), grad)
        # A few entries leave out samples when gradients are wanted.
        if grad and list(map(str, plain := cases_of(False))) != list(map(str, cases)):
            checker.run(pick(plain), False)
    record = {"entry": entry.full_name, "samples": len(chosen), "of": len(cases)}
    for part in ("forward", "grad") if grad else ("forward",):
        findings = checker.findings[part] or [("no eager", None)]
        record[part], detail = max(findings, key=lambda finding: VERDICTS.index(finding[0]))
        if detail:
            count = sum(verdict == record[part] for verdict, _ in findings)
            record[f"{part} detail"] = f"{count} of {len(findings)}, as {detail}"
    return record | {"has ops": checker.has_ops, "seconds": round(time.process_time() - started, 2)}


def call_unseeded(op, *args, **kwargs):
    return op(*args, **kwargs)


def read_log(path):
    """For each part and entry, the latest record, where a run of all samples outranks others."""
    latest = {"forward": {}, "grad": {}}
    records = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    for record in sorted(records, key=is_whole):
        for part in latest.keys() & record.keys():
            latest[part][record["entry"]] = record
    return latest


def is_whole(record):
    return record["samples"] == record["of"]


def has_passed(latest, part, name):
    record = latest[part].get(name)
    return record is not None and is_whole(record) and record[part] in PASSES


def print_summary(latest, chosen, dtype):
    for part, records in latest.items():
        names = [x for x in chosen if part == "forward" or has_gradient(chosen[x], dtype)]
        groups = collections.defaultdict(list)
        for name in names:
            verdict = records[name][part] if name in records else "not run"
            is_partial = verdict in PASSES and not is_whole(records[name])
            groups["passes some samples" if is_partial else verdict].append(name)
        passed = sum(len(groups[verdict]) for verdict in PASSES)
        print(f"{part}: {passed} of {len(names)} pass ({passed / max(len(names), 1):.1%})")
        idle = [name for name in groups["agrees"] if not records[name]["has ops"]]
        for label, group in (*groups.items(), ("agrees, but calls no op", idle)):
            if group:
                print(f"  {label}: {len(group)}", *(() if label == "agrees" else group))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help="of entries' names, such as 'fft.*' or 'div*'")
    add("--grad", action="store_true", help="check gradients as well as results")
    add("--samples", type=int, help="at most this many of each entry, evenly spread")
    add("--sample", type=int, help="only this one, with a traceback for an error")
    add("--dtype", default="float32", type=lambda name: getattr(torch, name))
    add("--backend", default="cpu:threads=1", help="xlapy's, or aot_eager to check PyTorch itself")
    add("--dynamo", action="store_true", help="go through torch.compile(fullgraph=True)")
    add("--log", type=Path, help="a folder, in which a line is appended for each entry")
    add("--failed", action="store_true", help="skip entries that the log shows to pass")
    add("--summary", action="store_true", help="print the log's totals and misses, and run nothing")
    options = parser.parse_args()
    if (options.failed or options.summary) and not options.log:
        parser.error("--failed and --summary need --log")
    os.environ["XLAPY_CACHE"] = "off"
    dtype, known = options.dtype, entries(options.dtype)
    chosen = {}
    for pattern in options.patterns:
        if not (names := fnmatch.filter(known, pattern)):
            print(f"no entry matches {pattern}")
        chosen |= {name: known[name] for name in names}
    log = options.log and options.log / f"{str(dtype).removeprefix('torch.')}.jsonl"
    latest = read_log(log) if log else None
    if options.summary:
        return print_summary(latest, chosen, dtype)

    def pick(cases):
        if options.sample is not None:
            return cases[options.sample : options.sample + 1]
        count = min(options.samples or len(cases), len(cases))
        return [cases[(2 * i + 1) * len(cases) // (2 * count)] for i in range(count)]

    misses = []
    for name, entry in chosen.items():
        parts = ("forward", "grad") if options.grad and has_gradient(entry, dtype) else ("forward",)
        if options.failed and all(has_passed(latest, part, name) for part in parts):
            continue
        settings = {key: getattr(options, key) for key in ("dtype", "grad", "backend", "dynamo")}
        record = check(entry, pick=pick, is_verbose=options.sample is not None, **settings)
        verdicts = ", ".join(f"{part} {record[part]}" for part in parts)
        print(f"{name}: {verdicts} ({record['samples']} samples, {record['seconds']} s)")
        for detail in dict.fromkeys(record.get(f"{part} detail") for part in parts):
            if detail:
                print("   ", detail)
        sys.stdout.flush()
        if any(record[part] not in PASSES for part in parts):
            misses.append(name)
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("a") as file:
                file.write(json.dumps(record) + "\n")
    print(f"{len(misses)} missed:", *misses)
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
