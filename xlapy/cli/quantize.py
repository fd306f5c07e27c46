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
from xlapy.cli.destinations import files_of
from xlapy.cli.inputs import ModelInputs
from xlapy.cli.output import json_option, print_json, progress
from xlapy.files import check_destinations, write_atomically
from xlapy.importers.model import Signature
from xlapy.ir import Array, TensorType, Type
from xlapy.ir.ops.quantized import ROUNDINGS
from xlapy.quantize.options import METHODS, SCHEMAS, QuantizeOptions
from xlapy.quantize.samples import Samples
from xlapy.text import print_module

_DEFAULTS = QuantizeOptions()
_PATH = click.Path(path_type=Path)


@click.command(context_settings={"show_default": True})
@click.argument("model_path", metavar="MODEL", type=_PATH)
@click.option("--calibration", type=_PATH, help="An .npz file with rows for each input, by name.")
@click.option("--output", "-o", "destination", type=_PATH, help="The StableHLO file to write.")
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
    help="Fix an input's open sizes in the file. By default they are one row of the data's.",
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
    """Make a float model compute in 8-bit or 16-bit integers, guided by sample inputs.

    The inputs and outputs keep their types. Without -o there is only the report.

    \b
    Example:
      xlapy quantize model.onnx --calibration images.npz -o model_int8.mlir
    """
    if calibration is None and profile_path is None:
        raise click.UsageError("give --calibration DATA.npz, or a --profile")
    # What was not asked for is left to the backend's declarations.
    source_of, unasked = click.get_current_context().get_parameter_source, ParameterSource.DEFAULT
    if source_of("schema") is unasked:
        del choices["schema"]
    if source_of("rounding") is not unasked or source_of("multiplier_bits") is not unasked:
        choices["rescale"] = quantizer.RescaleRule(rounding, multiplier_bits)
    with progress(f"reading {model_path}"):
        model = options.load_model(model_path)
        read = [*files_of(model, model_path), calibration, profile_path]
        check_destinations([destination, save_profile], read)
        data = None if calibration is None else read_arrays(calibration)
        profile = None if profile_path is None else quantizer.Profile.load(profile_path)
    row = () if data is None else next(Samples.of(model.signature, data).batches(1))
    types = _types(model.signature, shapes, row)
    with progress("calibrating and quantizing"):
        result = quantizer.quantize(model, data, profile=profile, types=types, **choices)
        if save_profile is not None:
            result.profile.save(save_profile)
        if destination is not None:
            module = result.model.standalone(types, dict(enumerate(row)))
            write_atomically(destination, print_module(module))
    if destination is not None:
        options.warn_of_static_inputs(model, types, dict(enumerate(row)))
    if as_json:
        print_json(result.report.to_json())
        return
    click.echo(str(result.report))
    if destination is not None:
        inputs = ", ".join(map(str, module.main.parameter_types))
        click.echo(f"wrote {destination}, for inputs {inputs}")


def _types(signature: Signature, shapes: Sequence[str], row: Sequence[Array]) -> tuple[Type, ...]:
    inputs = ModelInputs(signature, (), shapes)
    inputs.default_to(list(map(TensorType.of, row)))
    return inputs.types()
