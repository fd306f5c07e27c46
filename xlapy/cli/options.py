"""Arguments and options that several commands share, and what they do with them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import click

from xlapy import runtime
from xlapy.cli.inputs import ModelInputs
from xlapy.cli.output import progress
from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.model import Model, static_inputs
from xlapy.ir import Array, Type
from xlapy.passes import PassOptions
from xlapy.runtime import CompiledModel
from xlapy.runtime.buckets import FROM_DATA
from xlapy.runtime.loading import ShippedModel

Command = TypeVar("Command", bound=Callable[..., None])

_SIGNATURE = "xlapy.signature"

INPUTS_HELP = """\b
Each INPUT is one of:
  FILE.npy        the next input that is not named
  FILE.npz        inputs by name, or in order if saved without names
  FILE.npz:ARRAY  one array of an archive
  NAME=FILE.npy   the input of that name or position
"""

backend_option = click.option(
    "--backend",
    "-b",
    default="cpu",
    show_default=True,
    help="A backend with its options, such as cpu:threads=1.",
)
fallback_option = click.option(
    "--fallback/--no-fallback",
    default=True,
    help="Whether cpu may run what the backend cannot. By default it may, with a warning.",
)
seed_option = click.option(
    "--seed", type=click.IntRange(min=0), default=0, help="For inputs that are filled at random."
)
disable_option = click.option(
    "--disable-pass", "disabled", metavar="NAME", multiple=True, help="Skip a pass. May repeat."
)
bucket_option = click.option(
    "--bucket",
    "buckets",
    metavar="DIMENSION=SIZES",
    multiple=True,
    help="The capacities of an open dimension, as in sequence=32,64 or ids:1+mask:1=32,64, or "
    "of the sizes that come from data, as in from_data=4096. May repeat.",
)


def read_buckets(texts: Sequence[str], shapes: Sequence[str]) -> tuple[dict[str, list[int]], bool]:
    """The capacities by name, and whether any are for a dimension of an input."""
    capacities = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        if not name or not all(size.strip().isdecimal() for size in sizes.split(",")):
            raise XlapyError(f"--bucket {text} is not valid: write it as in sequence=32,64,128")
        capacities[name] = [int(size) for size in sizes.split(",")]
    has_dimensions = bool(capacities.keys() - {FROM_DATA})
    if has_dimensions and shapes:
        raise XlapyError("give --shape or --bucket, not both: a bucket may have just one size")
    return capacities, has_dimensions


def _remember_signature(context: click.Context, _: click.Parameter, name: str | None) -> None:
    context.meta[_SIGNATURE] = name


#: `load_model` reads it, so that no command need pass it on.
signature_option = click.option(
    "--signature",
    metavar="NAME",
    expose_value=False,
    callback=_remember_signature,
    help="Which signature of a SavedModel, or program of a .pt2 file, if not the default.",
)


def load_model(path: Path) -> Model:
    return runtime.load(path, click.get_current_context().meta.get(_SIGNATURE))


def model_arguments(command: Command) -> Command:
    """MODEL, its inputs and their shapes, as `model_path`, `sources` and `shapes`."""
    decorators = (
        signature_option,
        click.option(
            "--shape",
            "shapes",
            metavar="NAME=SIZES",
            multiple=True,
            help="Fix an input's open dimensions, as in images=8x28x28. May repeat.",
        ),
        click.argument("sources", metavar="[INPUT]...", nargs=-1),
        click.argument("model_path", metavar="MODEL", type=click.Path(path_type=Path)),
    )
    for decorator in decorators:
        command = decorator(command)
    return command


def open_model(
    path: Path, sources: Sequence[str], shapes: Sequence[str]
) -> tuple[Model, ModelInputs]:
    with progress(f"reading {path}"):
        model = load_model(path)
        return model, ModelInputs(model.signature, sources, shapes)


def warn_of_static_inputs(model: Model, types: Sequence[Type], values: Mapping[int, Array]) -> None:
    """For a command that has written `model.standalone`."""
    for index in static_inputs(model, types, values):
        which = model.signature.describe_input(index)
        fate = "its value is compiled in, and it is no longer an input"
        click.echo(f"warning: {which} decides a shape, so {fate}", err=True)


def _backend_was_given() -> bool:
    source = click.get_current_context().get_parameter_source("backend")
    return source is not click.core.ParameterSource.DEFAULT


def compile_to_run(
    model: Model,
    inputs: ModelInputs,
    backend: str,
    fallback: bool,
    disabled: Sequence[str],
) -> CompiledModel:
    passes = PassOptions(disabled=disabled)
    if isinstance(model, ShippedModel) and not _backend_was_given():
        backend = model.backend.spec
    with progress(f"compiling for {backend}"):
        compiled = runtime.compile(model, backend, fallback, passes=passes, lazy=True)
        types, values = inputs.types(), inputs.static_values()
        try:
            compiled.prepare(*types, static_values=values)
        except XlapyError:
            # A guess at a size from data may be the cause, and the run will measure that size.
            if (
                isinstance(model, ShippedModel)
                or not model.trace(model.request(types, values)).error
            ):
                raise
    report = compiled.report
    for step in report.host_steps:
        if step.op in ("infeed", "outfeed"):
            advice = "call the model from Python, which has run.infeed and run.outfeed"
            raise UnsupportedError(f"{step.location}: a command cannot serve {step.op}; {advice}")
    if report.fallbacks:
        moved = f"{len(report.fallbacks)} node(s) fell back to {report.fallbacks[0].backend}"
        click.echo(f"warning: {moved}; `xlapy inspect` says which and why", err=True)
    return compiled
