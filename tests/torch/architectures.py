"""Checks the architectures of `transformers` against eager, by `torch.compile` and by a file.

    python -m tests.torch.architectures [--log FILE] [--routes eager,compile,file] [PATTERN...]

Each runs in a fork of one warm process, with limits of time and memory. With a log, only what
has not yet agreed is run again.
"""

import argparse
import fnmatch
import gc
import json
import logging
import os
import resource
import signal
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import xlapy
from tests.torch.small_models import NotBuiltError, build, tensors_of

NAMES = tuple(MODEL_MAPPING_NAMES)
BACKEND = "cpu:threads=1"
#: Of the largest element of each output.
TOLERANCE = 1e-4
MAX_SECONDS, MAX_BYTES = 180, 12 << 30
#: The outcomes that say nothing of xlapy.
OUT_OF_SCOPE = ("not built", "not traced", "not exported")


class OutOfScopeError(Exception):
    pass


class _Tensors(torch.nn.Module):
    """A file can hold only the output classes that are registered for it."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return tensors_of(self.model(**inputs))


def by_compile(model, inputs):
    torch.compiler.reset()
    options = {"backend": BACKEND, "fallback": False}
    compiled = torch.compile(model, fullgraph=True, backend="xlapy", options=options)
    try:
        return [each.numpy() for each in tensors_of(compiled(**inputs))]
    except Exception as error:
        # It is out of scope only if Dynamo fails with no xlapy behind it.
        torch.compiler.reset()
        if isinstance(error, xlapy.XlapyError | torch._dynamo.exc.BackendCompilerFailed):
            raise
        if not isinstance(error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError):
            try:
                torch.compile(model, fullgraph=True, backend="eager")(**inputs)
            except Exception:
                raise OutOfScopeError("not traced") from error
            raise
        raise OutOfScopeError("not traced") from error


def by_file(model, inputs):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt2")
        try:
            torch.export.save(torch.export.export(_Tensors(model), (), inputs), path)
        except Exception as error:
            raise OutOfScopeError("not exported") from error
        compiled = xlapy.compile(xlapy.load(path), BACKEND, fallback=False)
    results = compiled(*[each.numpy() for each in tensors_of(inputs)])
    return list(map(np.asarray, results))


ROUTES = {
    "eager": lambda model, inputs: [each.numpy() for each in tensors_of(model(**inputs))],
    "compile": by_compile,
    "file": by_file,
}


@torch.no_grad()
def check(name, routes):
    """Yields each route with its outcome, and the reason unless that is "agrees"."""
    try:
        model, inputs = build(name)
    except NotBuiltError as error:
        yield from ((route, "not built", str(error)) for route in routes)
        return
    state = torch.get_rng_state()
    expected = ROUTES["eager"](model, inputs)
    has_drawn = not torch.equal(state, torch.get_rng_state())
    # Slight noise shows only in some draws.
    reruns = (ROUTES["eager"](model, inputs) for _ in range(20))
    is_noisy = has_drawn and any(_difference(each, expected) for each in reruns)
    for route in routes:
        try:
            problem = _difference(ROUTES[route](model, inputs), expected)
        except OutOfScopeError as error:
            yield route, str(error), _summary(error.__cause__)
        except Exception as error:
            yield route, "fails", _summary(error)
        else:
            yield route, ("noise" if is_noisy else "wrong") if problem else "agrees", problem


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"


def _difference(results, expected):
    if len(results) < len(expected):
        return f"{len(results)} outputs for {len(expected)}"
    for index, (got, wanted) in enumerate(zip(results, expected)):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"output {index} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
        # A mask's huge values must not set the scale for the rest.
        scale = np.abs(wanted[np.abs(wanted) < 1e30]).max(initial=0) if got.dtype.kind == "f" else 0
        if not np.allclose(got, wanted, rtol=1e-6 if scale else 0, atol=TOLERANCE * scale):
            error = np.abs(got.astype(float) - wanted).max()
            return f"output {index} is off by {error:.3g}, where the largest is {scale:.3g}"
    return ""


def _check_in_fork(name, routes, log):
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            gc.disable()
            start = time.process_time()
            for route, outcome, reason in check(name, routes):
                seconds, start = time.process_time() - start, time.process_time()
                _record(log, name, route, outcome, reason, seconds)
        finally:
            os._exit(0)
    status = os.waitpid(child, 0)[1]
    return signal.Signals(os.WTERMSIG(status)).name if os.WIFSIGNALED(status) else "an error"


def _record(log, name, route, outcome, reason, seconds=0):
    entry = {"name": name, "route": route, "outcome": outcome, "reason": reason}
    with log.open("a") as file:
        print(json.dumps({**entry, "seconds": round(seconds, 1)}), file=file)
    print(f"{name} by {route}: {outcome} {reason}", flush=True)


def _entries(log, name=None):
    entries = map(json.loads, log.read_text().splitlines() if log.exists() else ())
    return [each for each in entries if name in (None, each["name"])]


def outcomes_in(log):
    """The last outcome and reason for each name and route."""
    return {(x["name"], x["route"]): (x["outcome"], x["reason"]) for x in _entries(log)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--log", type=Path, default=Path(tempfile.mkdtemp(), "log.jsonl"))
    parser.add_argument("--routes", type=lambda text: text.split(","), default=["compile", "file"])
    parser.add_argument(
        "--skip",
        type=lambda text: text.split(","),
        default=["agrees", *OUT_OF_SCOPE],
        help="the outcomes in the log that are not run again",
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    # What every architecture imports and caches is paid for once.
    list(check("llama", options.routes))
    torch.compiler.reset()
    gc.collect()
    gc.freeze()
    for name in dict.fromkeys(x for each in options.patterns for x in fnmatch.filter(NAMES, each)):
        # Another process may be filling the same log from the other end.
        earlier = _entries(options.log, name)
        known = {each["route"]: each["outcome"] for each in earlier}
        if routes := [each for each in options.routes if known.get(each) not in options.skip]:
            cause = _check_in_fork(name, routes, options.log)
            for route in routes[len(_entries(options.log, name)) - len(earlier) :]:
                _record(options.log, name, route, "fails", f"its process ended with {cause}")
    for route in options.routes:
        outcomes = outcomes_in(options.log).items()
        print(route, dict(Counter(outcome for key, (outcome, _) in outcomes if key[1] == route)))


if __name__ == "__main__":
    main()
