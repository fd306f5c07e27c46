"""`xlapy serve`"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from attrs import fields

from xlapy.cli import options
from xlapy.serving.options import IGNORED_FLAGS, ServerOptions
from xlapy.serving.process import tune_process
from xlapy.serving.status import log

#: Where a single MODEL has its REST port, as in TensorFlow Serving's Docker image.
_USUAL_REST_PORT = 8501
_SHARED_FLAGS = ("backend", "fallback")


class _ServeCommand(click.Command):
    """A switch is `--enable_batching`, `--enable_batching=false` or `--enable_batching false`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        switches = {
            each.opts[0]
            for each in self.params
            if isinstance(each, click.Option) and each.type is click.BOOL and not each.is_flag
        }
        completed = [
            f"{word}=true" if word in switches and after.lower() not in ("true", "false") else word
            for word, after in zip(args, [*args[1:], ""])
        ]
        return super().parse_args(ctx, completed)


def _server_flags(command: options.Command) -> options.Command:
    for name, is_switch in IGNORED_FLAGS.items():
        command = click.option(f"--{name}", type=bool if is_switch else str, hidden=True)(command)
    for each in reversed(fields(ServerOptions)):
        if each.name not in _SHARED_FLAGS:
            repeats = isinstance(each.default, tuple)
            command = click.option(
                f"--{each.name}",
                type=str if repeats else type(each.default),
                multiple=repeats,
                default=each.default,
                show_default=each.default not in ("", ()),
                help=each.metadata["help"],
            )(command)
    return command


@click.command(cls=_ServeCommand)
@click.argument("model", required=False, type=click.Path(path_type=Path))
@options.backend_option
@options.fallback_option
@_server_flags
@click.option("--use_alts_credentials", type=bool, hidden=True)
@click.option("--ray", is_flag=True, help="Run replicas on a new local Ray cluster.")
@click.option("--ray_address", metavar="ADDRESS", help="Run them on this cluster, or on `auto`.")
@click.option("--replicas", type=click.IntRange(min=1), help="On Ray; by default one a device.")
@click.version_option(package_name="xlapy")
def serve(
    model: Path | None,
    ray: bool,
    ray_address: str | None,
    replicas: int | None,
    use_alts_credentials: bool | None,
    **flags: Any,
) -> None:
    """Serve models with the flags, config files and protocol of tensorflow_model_server.

    MODEL is one file or SavedModel folder. It is served as version 1, with REST on port 8501.

    \b
    Example:
      xlapy serve model.onnx
      xlapy serve --model_name=digits --model_base_path=models/digits --rest_api_port=8501
    """
    if use_alts_credentials:
        raise click.UsageError("--use_alts_credentials is not supported: use --ssl_config_file")
    on_ray = ray or bool(ray_address)
    if replicas and not on_ray:
        raise click.UsageError("--replicas needs --ray or --ray_address")
    source = click.get_current_context().get_parameter_source("rest_api_port")
    # Whoever asks for TLS gets no port without it, unless they ask for that too.
    wants_rest = on_ray or (model and not flags["ssl_config_file"])
    if wants_rest and source is click.core.ParameterSource.DEFAULT:
        flags["rest_api_port"] = _USUAL_REST_PORT if flags["port"] != _USUAL_REST_PORT else 0
    with _logging_to_stderr():
        for name in IGNORED_FLAGS:
            if flags.pop(name) is not None:
                log.warning("--%s has no meaning here, and is ignored", name)
        settings = ServerOptions(**flags)
        if on_ray:
            from xlapy.serving.cluster import RayServer

            _serve_until_signal(lambda: RayServer(settings, model, ray_address, replicas).stop)
        else:
            from xlapy.serving.server import ModelServer

            tune_process()
            _serve_until_signal(lambda: ModelServer(settings, model).stop)


def _serve_until_signal(start: Callable[[], Callable[[], bool]]) -> None:
    """`start` returns what stops the server. It may wait for a model without end."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        stop = start()
    except KeyboardInterrupt:
        os._exit(0)  # A plain exit would wait for the load that is under way.
    finally:
        signal.signal(signal.SIGTERM, before)
    # Not an Event: a handler that interrupts the holder of its lock would deadlock.
    asked: list[bool] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: asked.append(True))
    log.info("ready")
    while not asked:
        time.sleep(0.1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    log.info("draining")
    if not stop():
        log.warning("a load or a request is still running, and is abandoned")
        os._exit(0)


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = True
