"""`xlapy aot`"""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from xlapy.backend import AotCompilationOptions
from xlapy.cli import options
from xlapy.cli.bundle_folder import write_bundle
from xlapy.cli.destinations import files_of
from xlapy.cli.output import json_option, print_json, progress
from xlapy.codegen.bundles.c_text import check_bundle_name
from xlapy.errors import XlapyError
from xlapy.passes import PassOptions
from xlapy.runtime import compile_ahead_of_time


@click.command(epilog=options.INPUTS_HELP)
@options.model_arguments
@click.option(
    "--output",
    "-o",
    "folder",
    metavar="DIR",
    required=True,
    type=click.Path(path_type=Path),
    help="The folder to write. It is made if need be.",
)
@click.option("--name", "entry_point", default="net", help="The C function's name (net).")
@click.option("--target", "triple", default="", metavar="TRIPLE", help="By default this machine.")
@click.option("--cpu", default="", help="By default the baseline of the triple.")
@click.option("--features", default="", help="LLVM's names, as in +v,+zba.")
@click.option("--float-abi", default="", help="hard, softfp or soft.")
@click.option("--relocation-model", default="", help="pic, or static (the default on bare metal).")
@click.option("--embed-weights", is_flag=True, help="Put the weights in the object, for flash.")
@click.option("--listings", is_flag=True, help="Also write the LLVM IR and the assembly.")
@click.option(
    "--compiler",
    "compiler_command",
    default="",
    metavar="COMMAND",
    help="Compile with your own LLVM: llc, clang, or any command with {input} and {output}.",
)
@click.option(
    "--donate",
    metavar="INPUT",
    multiple=True,
    help="An input, by name or position, whose memory an output takes over. May repeat.",
)
@options.disable_option
@options.backend_option
@json_option
def aot(
    model_path: Path,
    sources: Sequence[str],
    shapes: Sequence[str],
    folder: Path,
    donate: Sequence[str],
    disabled: Sequence[str],
    backend: str,
    as_json: bool,
    **given: Any,
) -> None:
    """Compile a model to a bundle: an object with one C function, its header and its weights.

    Inputs or --shape are needed only to fix open dimensions.

    \b
    Example:
      xlapy aot model.mlir --target thumbv7em-none-eabihf --name net -o bundle
    """
    chosen = AotCompilationOptions(**given, passes=PassOptions(disabled))
    check_bundle_name(chosen.entry_point)
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not existing.is_dir():
        raise XlapyError(f"cannot write {folder}: {existing} is not a folder")
    model, inputs = options.open_model(model_path, sources, shapes)
    with (
        progress(f"compiling for {chosen.triple or backend}"),
        warnings.catch_warnings(record=True) as caught,
    ):
        files = compile_ahead_of_time(
            model,
            chosen,
            backend,
            types=inputs.types(),
            static_values=inputs.static_values(),
            donate=[int(each) if each.isdecimal() else each for each in donate],
        )
    for each in caught:
        click.echo(f"warning: {each.message}", err=True)
    read = [*files_of(model, model_path), *inputs.files]
    written = write_bundle(folder, chosen.entry_point, files, read)
    options.warn_of_static_inputs(model, inputs.types(), inputs.static_values())
    manifest = json.loads(files.get(f"{chosen.entry_point}.manifest.json", b"{}"))
    if as_json:
        print_json({"files": written, "manifest": manifest})
        return
    click.echo(f"wrote {', '.join(written)}")
    for key in ("constant_bytes", "mutable_bytes", "activation_bytes", "stack_bytes"):
        if manifest.get(key) is not None:
            click.echo(f"{manifest[key]:>13,} {key.replace('_', ' ')}")
    if manifest.get("undefined_symbols"):
        click.echo(f"from the compiler's library: {', '.join(manifest['undefined_symbols'])}")
