"""`xlapy aot`"""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from xlapy.backend import AotCompilationOptions
from xlapy.backend.errors import suggest
from xlapy.cli import options
from xlapy.cli.bundle_folder import write_bundle
from xlapy.cli.destinations import files_of
from xlapy.cli.output import json_option, print_json, progress
from xlapy.codegen.bundles.c_text import check_bundle_name
from xlapy.errors import XlapyError
from xlapy.importers.model import Signature
from xlapy.passes import PassOptions
from xlapy.runtime import compile_ahead_of_time

_SIZES = "constant_bytes", "mutable_bytes", "activation_bytes", "stack_bytes", "device_bytes"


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
@click.option("--name", "entry_point", default="net", help="What its C names start with (net).")
@options.bucket_option
@click.option("--threads", default=1, help="How many threads of the caller's pool a CPU uses (1).")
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
    metavar="INPUT[=OUTPUT]",
    multiple=True,
    help="An input that is state, and the output that continues it: by default the first of its "
    "type. Each is a name or a position. May repeat.",
)
@options.disable_option
@options.backend_option
@json_option
def aot(
    model_path: Path,
    sources: Sequence[str],
    shapes: Sequence[str],
    folder: Path,
    buckets: Sequence[str],
    donate: Sequence[str],
    disabled: Sequence[str],
    backend: str,
    as_json: bool,
    **given: Any,
) -> None:
    """Compile a model to a bundle: code, a C header and weights, which run with no Python.

    Inputs, --shape or --bucket fix the open dimensions.

    \b
    Example:
      xlapy aot model.mlir --target thumbv7em-none-eabihf --name net -o bundle
      xlapy aot model.onnx --bucket batch=1 --bucket sequence=32,128 --threads 4 -o bundle
    """
    chosen = AotCompilationOptions(**given, passes=PassOptions(disabled))
    check_bundle_name(chosen.entry_point)
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not existing.is_dir():
        raise XlapyError(f"cannot write {folder}: {existing} is not a folder")
    capacities, has_dimensions = options.read_buckets(buckets, shapes)
    model, inputs = options.open_model(model_path, sources, shapes)
    with (
        progress(f"compiling for {chosen.triple or backend}"),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", UserWarning)
        files = compile_ahead_of_time(
            model,
            chosen,
            backend,
            types=() if has_dimensions else inputs.types(),
            static_values=inputs.static_values(),
            buckets=capacities,
            donate=dict(_donation(each, model.signature) for each in donate),
        )
    for message in dict.fromkeys(str(each.message) for each in caught):
        click.echo(f"warning: {message}", err=True)
    read = [*files_of(model, model_path), *inputs.files]
    written = write_bundle(folder, chosen.entry_point, files, read)
    if not has_dimensions:
        options.warn_of_static_inputs(model, inputs.types(), inputs.static_values())
    manifest = json.loads(files.get(f"{chosen.entry_point}.manifest.json", b"{}"))
    if as_json:
        print_json({"files": written, "manifest": manifest})
        return
    click.echo(f"wrote {', '.join(written)}")
    for key in _SIZES:
        if manifest.get(key) is not None:
            click.echo(f"{manifest[key]:>13,} {key.replace('_', ' ')}")
    for state in manifest.get("states", ()):
        source, target = (manifest[f"{x}s"][state[x]]["name"] for x in ("input", "output"))
        click.echo(f"state: {source or state['input']} becomes output {target or state['output']}")
    if manifest.get("undefined_symbols"):
        click.echo(f"from the compiler's library: {', '.join(manifest['undefined_symbols'])}")


def _donation(text: str, signature: Signature) -> tuple[int | str, int | None]:
    is_whole = "=" not in text or any(each.name == text for each in signature.inputs)
    source, _, target = (text, "", "") if is_whole else text.rpartition("=")
    donor, names = int(source) if source.isdecimal() else source, signature.output_names
    if is_whole or target.isdecimal():
        return donor, None if is_whole else int(target)
    if target not in names:
        raise XlapyError(f"cannot donate to {target!r}: no output has it: {suggest(target, names)}")
    return donor, names.index(target)
