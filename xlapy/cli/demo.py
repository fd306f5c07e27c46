"""`xlapy demo`"""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources

import click
import numpy as np
from attrs import asdict, evolve, frozen

from xlapy.backend import get_backend, list_backends
from xlapy.cli import options
from xlapy.cli.output import format_seconds, json_option, print_json, print_table, progress
from xlapy.cli.timing import time_calls
from xlapy.errors import XlapyError
from xlapy.importers.formats import parse
from xlapy.importers.model import Model
from xlapy.ir import Array, Module, evaluate, ops
from xlapy.runtime import compile

#: The most that any probability may differ from the reference's. f32 rounding gives about 1e-6.
TOLERANCE = 1e-4
_CREDIT = "UCI Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak"


@frozen
class Task:
    model: Model
    images: Array
    labels: Array
    #: The reference's probabilities, from the graph as it was written.
    expected: Array
    #: For the int8 model: the reference's last integers, which the model gives as a second output.
    integers: Array | None = None


@frozen
class Outcome:
    backend: str
    #: "ok", "wrong", "failed", or for a backend that was not run "unavailable" or "broken".
    status: str
    problem: str = ""
    accuracy: float | None = None
    max_error: float | None = None
    compile_seconds: float | None = None
    run_seconds: float | None = None
    fallback_nodes: int = 0


@click.command()
@click.option("--backend", "-b", "backends", multiple=True, help="Run only this. May repeat.")
@options.fallback_option
@json_option
def demo(backends: Sequence[str], fallback: bool, as_json: bool) -> None:
    """Classify handwritten digits with a small convolutional model, on every backend.

    The model runs in f32, and quantized to int8, where every integer must be the reference's.
    The exit status is 1 if a backend fails or departs from the reference.

    \b
    Example:
      xlapy demo --backend cpu
    """
    for backend in backends:
        get_backend(backend)
    installed = () if backends else list_backends()
    task, int8_task = load_task(), load_int8_task()
    outcomes, int8_outcomes = [], []
    for backend in backends or [each.name for each in installed if each.available]:
        with progress(f"running on {backend}"):
            outcomes.append(_try_backend(task, backend, fallback))
            int8_outcomes.append(_try_backend(int8_task, backend, fallback))
    for each in installed:
        if not each.available:
            outcomes.append(Outcome(each.name, each.status.partition(":")[0], each.problem))

    if as_json:
        results, int8_results = (list(map(asdict, each)) for each in (outcomes, int8_outcomes))
        print_json({"images": len(task.images), "results": results, "int8_results": int8_results})
    else:
        click.echo(f"Classifying {len(task.images)} held-out images ({_CREDIT})\n")
        _print_outcomes(outcomes, int8_outcomes)
    if any(outcome.status in ("wrong", "failed") for outcome in (*outcomes, *int8_outcomes)):
        raise SystemExit(1)


def load_task(name: str = "digits.mlir") -> Task:
    folder = resources.files("xlapy.cli") / "demo_data"
    model = parse((folder / name).read_text("utf-8"), name)
    with (folder / "digits.npz").open("rb") as file, np.load(file, allow_pickle=False) as data:
        images, labels = data["images"], data["labels"]
    return Task(model, images, labels, evaluate(model.specialize().main, [images])[0])


def load_int8_task() -> Task:
    task = load_task("digits_int8.mlir")
    main = task.model.specialize().main
    last = next(node for node in main.nodes if isinstance(node.op, ops.UniformDequantize))
    main = evolve(main, results=(*main.results, *last.operands))
    integers = evaluate(main, [task.images])[1]
    return evolve(task, model=Model.from_module(Module(main)), integers=integers)


def _try_backend(task: Task, backend: str, fallback: bool) -> Outcome:
    try:
        run = compile(task.model, backend, fallback)
        scores, *integers = map(np.array, run(task.images))
        timing = time_calls(lambda: np.asarray(run(task.images)[0]), seconds=0.2, least=1)
    except XlapyError as error:
        return Outcome(backend, "failed", str(error))
    worst = float(np.abs(scores - task.expected).max())
    problem = "" if worst <= TOLERANCE else f"the error is over {TOLERANCE:g}"
    if task.integers is not None and not np.array_equal(integers[0], task.integers):
        problem = "its integers are not the reference's"
    return Outcome(
        backend,
        "wrong" if problem else "ok",
        problem and f"{problem}; try `xlapy conform {backend}`",
        accuracy=float(np.mean(scores.argmax(axis=1) == task.labels)),
        max_error=worst,
        compile_seconds=run.report.compile_seconds,
        run_seconds=timing.median,
        fallback_nodes=len(run.report.fallbacks),
    )


def _print_outcomes(outcomes: Sequence[Outcome], int8_outcomes: Sequence[Outcome]) -> None:
    typed = [(each, "int8") for each in int8_outcomes]
    typed = [(each, "f32") for each in outcomes[: len(typed)]] + typed
    typed += [(each, "-") for each in outcomes[len(int8_outcomes) :]]
    rows = []
    for each, type_ in typed:
        figures = ["-"] * 5
        if each.compile_seconds is not None and each.run_seconds is not None:
            times = map(format_seconds, (each.compile_seconds, each.run_seconds))
            fallback = f"{each.fallback_nodes} node(s)" if each.fallback_nodes else "none"
            figures = [f"{each.accuracy:.1%}", f"{each.max_error:.1e}", *times, fallback]
        rows.append((each.backend, each.status, type_, *figures))
    titles = (">accuracy", ">max error", ">compile", ">run", ">fallback")
    print_table(("backend", "status", "type", *titles), rows)
    for each, type_ in typed:
        if each.problem:
            click.echo(f"\n{each.backend}{' in int8' * (type_ == 'int8')}: {each.problem}")
