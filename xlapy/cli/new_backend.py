"""`xlapy new-backend`"""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from xlapy.cli.destinations import write_new_folder
from xlapy.cli.scaffold import KINDS, installed_source, render_package


@click.command("new-backend")
@click.argument("name")
@click.option(
    "--kind",
    type=click.Choice(list(KINDS)),
    default="python",
    show_default=True,
    help="python: a kernel for each primitive. graph: whole partitions for a compiler of your own. "
    "device: generated C kernels over your driver. llvm: xlapy's code generator for your target.",
)
@click.option(
    "--directory",
    type=click.Path(path_type=Path),
    default=".",
    help="Where to put the folder, if not here.",
)
@click.option(
    "--xlapy-source",
    metavar="WHEEL_OR_URL",
    help="Where the CI workflow installs xlapy from. By default, the URL that this one came from.",
)
def new_backend(name: str, kind: str, directory: Path, xlapy_source: str | None) -> None:
    """Write a working backend package in the folder xlapy-NAME.

    \b
    Example:
      xlapy new-backend acme
      pip install --editable ./xlapy-acme
      xlapy conform acme
    """
    source = installed_source() if xlapy_source is None else xlapy_source
    files = render_package(name, KINDS[kind], source)
    folder = directory / f"xlapy-{name}"
    write_new_folder(folder, files)
    place = str(folder) if folder.is_absolute() else f"./{folder.as_posix()}"
    click.echo(f"wrote {place}")
    click.echo("".join(f"  {path}\n" for path in sorted(files)))
    click.echo(f"next:\n  pip install --editable {shlex.quote(place)}\n  xlapy conform {name}")
