"""`xlapy quantize`"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from xlapy import quantize as quantizer
from xlapy.cli import options
from xlapy.cli.array_files import read_arrays
from xlapy.cli.destinations import files_of, write_graph
from xlapy.cli.inputs import ModelInputs
from xlapy.cli.output import json_option, print_json, progress
from xlapy.files import check_destinations, write_atomically
from xlapy.ir import TensorType
from xlapy.ir.ops.quantized import ROUNDINGS
from xlapy.quantize.options import GROUP_OPTIONS, METHODS, SCHEMAS, WEIGHTS, QuantizeOptions
from xlapy.quantize.samples import Samples
from xlapy.runtime.graph_file import GRAPH_SUFFIX
from xlapy.runtime.variants import with_fixed_axes
from xlapy.text import print_module

_DEFAULTS = QuantizeOptions()
_PATH = click.Path(path_type=Path)
_RANGE_OPTIONS = ("profile_path", "save_profile", "rounding", "multiplier_bits")
_LISTED_INPUTS = 8


@click.command(context_settings={"show_default": True})
@click.argument("model_path", metavar="MODEL", type=_PATH)
@click.option("--calibration", type=_PATH, help="An .npz file with rows for each input, by name.")
@click.option("--dynamic", is_flag=True, help="Round activations to int8 at run time.")
@click.option("--weights", type=click.Choice(list(WEIGHTS)), help="Quantize weights by groups.")
@click.option("--group-size", type=int, help="Weights to a scale: by default 32, or 128 in int8.")
@click.option(
    "--output", "-o", "destination", type=_PATH, help="The .xgraph or .mlir file to write."
)
@click.option("--profile", "profile_path", type=_PATH, help="Use ranges that were saved earlier.")
@click.option("--save-profile", type=_PATH, help="Save the ranges, for any batch size and schema.")
@click.option("--schema", type=click.Choice(SCHEMAS), default=_DEFAULTS.schema)
@click.option("--bits", type=click.Choice([8, 16]), default=_DEFAULTS.bits)
@click.option("--per-channel/--per-tensor", default=True, help="How many scales a weight has.")
@click.option(
    "--method",
    type=click.Choice(METHODS),
    default=_DEFAULTS.method,
    help="How a range is taken from a histogram.",
)
@click.option("--percentile", default=_DEFAULTS.percentile, help="For --method percentile.")
@click.option(
    "--keep-float",
    metavar="NAME",
    multiple=True,
    help="An op, or a node's name, which may hold * and ?. May repeat.",
)
@click.option("--rounding", type=click.Choice(ROUNDINGS), default=_DEFAULTS.rescale.rounding)
@click.option("--multiplier-bits", default=_DEFAULTS.rescale.multiplier_bits, help="In a rescale.")
@click.option("--backend", "-b", help="Quantize only what this backend accepts in integers.")
@click.option(
    "--shape",
    "shapes",
    metavar="NAME=SIZES",
    multiple=True,
    help="Fix an input's open sizes in the file. Calibration fixes them at one row of the data's.",
)
@options.signature_option
@json_option
def quantize(
    model_path: Path,
    calibration: Path | None,
    destination: Path | None,
    profile_path: Path | None,
    save_profile: Path | None,
    rounding: str,
    multiplier_bits: int,
    shapes: Sequence[str],
    as_json: bool,
    **choices: Any,
) -> None:
    """Make a float model compute in integers, or store its weights as integers.

    --dynamic and --weights suit transformers. They need no samples, and the file keeps the model's
    open sizes. Otherwise the samples of --calibration give each value its range. The inputs and
    outputs keep their types. Without -o there is only the report.

    \b
    Examples:
      xlapy quantize model.onnx --calibration images.npz -o model_int8.mlir
      xlapy quantize t5.onnx --dynamic -o t5_int8.xgraph
    """
    is_by_groups = choices["dynamic"] or choices["weights"] is not None
    context = click.get_current_context()
    asked = {
        x for x in context.params if context.get_parameter_source(x) != ParameterSource.DEFAULT
    }
    for each in context.command.params if is_by_groups else ():
        is_for_ranges = each.name in {*choices, *_RANGE_OPTIONS} - {*GROUP_OPTIONS, "backend"}
        if is_for_ranges and each.name in asked:
            flag = "/".join(each.opts + each.secondary_opts)
            raise click.UsageError(f"{flag} is for calibrated ranges, not --dynamic or --weights")
    if calibration is None and profile_path is None and not is_by_groups:
        raise click.UsageError("give --calibration DATA.npz, a --profile, --dynamic or --weights")
    # What was not asked for is left to the backend's declarations.
    choices = {name: value for name, value in choices.items() if name in asked}
    if asked & {"rounding", "multiplier_bits"}:
        choices["rescale"] = quantizer.RescaleRule(rounding, multiplier_bits)
    with progress(f"reading {model_path}"):
        model = options.load_model(model_path)
        read = [*files_of(model, model_path), calibration, profile_path]
        check_destinations([destination, save_profile], read)
        data = None if calibration is None else read_arrays(calibration)
        profile = None if profile_path is None else quantizer.Profile.load(profile_path)
    row = () if data is None else next(Samples.of(model.signature, data).batches(1))
    inputs = ModelInputs(model.signature, (), shapes)
    fixed = inputs.fixed_axes()
    is_open = is_by_groups and not inputs.are_fixed
    inputs.default_to(list(map(TensorType.of, row)))
    types = inputs.types() if inputs.are_fixed or not is_by_groups else None
    with progress("quantizing"):
        source = model if types else with_fixed_axes(model, fixed)
        result = quantizer.quantize(source, data, profile=profile, types=types, **choices)
        if save_profile and result.profile:
            result.profile.save(save_profile)
    written: Sequence[object] = ()
    if destination and (is_open or destination.suffix.lower() == GRAPH_SUFFIX):
        written = write_graph(with_fixed_axes(result.model, fixed), destination, types)
    elif destination:
        with progress(f"writing {destination}"):
            module = result.model.standalone(types, dict(enumerate(row)))
            write_atomically(destination, print_module(module))
        options.warn_of_static_inputs(model, inputs.types(), dict(enumerate(row)))
        written = module.main.parameter_types
    if as_json:
        print_json(result.report.to_json())
        return
    click.echo(str(result.report))
    if destination is not None:
        listed = [*map(str, written[:_LISTED_INPUTS]), *["..."] * (len(written) > _LISTED_INPUTS)]
        click.echo(f"wrote {destination}, for inputs {', '.join(listed)}")
