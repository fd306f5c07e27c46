"""Every use of the private API of JAX and jaxlib.

Each function imports what it needs: JAX loads this module at start-up, and the bytecode decoder
needs only jaxlib.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

#: The first and the last series of releases that the bridge is tested with.
KNOWN_VERSIONS = ("0.10", "0.12")

#: JAX has no form of these that our importer takes, only calls to LAPACK and its like.
_ON_HOST = (
    "eig",
    "eigh",
    "geqp3",
    "hessenberg",
    "schur",
    "svd",
    "tridiagonal",
)

#: Gives the custom-call target for a Python function. It is told the primitive that the function
#: stands for, if any, and whether only one device of several must call it.
Namer = Callable[[Callable[..., Any], str | None, bool], str]

_platforms: set[str] = set()


def unknown_version() -> str:
    import jax

    first, last, this = ([*map(int, x.split(".")[:2])] for x in (*KNOWN_VERSIONS, jax.__version__))
    if first <= this <= last:
        return ""
    return f"tested with JAX {' to '.join(KNOWN_VERSIONS)}, and this is {jax.__version__}"


@contextlib.contextmanager
def _private_api() -> Iterator[None]:
    """On another version, a name that has moved or changed gives an error that says so."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, KeyError) as error:
        if problem := unknown_version():
            raise RuntimeError(f"xlapy is {problem}, which differs: {error}") from error
        raise


@_private_api()
def register_platform(platform: str, make_client: Callable[[str], Any]) -> None:
    from jax._src import xla_bridge

    factory = partial(make_client, platform)
    xla_bridge.register_backend_factory(platform, factory, priority=-1, fail_quietly=True)


def open_platforms_on_demand(prefix: str, make_client: Callable[[str], Any]) -> None:
    """Make `jax.devices("xlapy_cpu")` work. Registering it would have JAX open it at start-up."""
    from jax._src import xla_bridge

    canonicalize = xla_bridge.canonicalize_platform

    def open_then_canonicalize(platform: str, *more: Any, **named: Any) -> Any:
        if str(platform).startswith(prefix) and platform not in xla_bridge.backends():
            register_platform(platform, make_client)
            with _private_api(), xla_bridge._backend_lock:
                open_platform(platform)
        return canonicalize(platform, *more, **named)

    xla_bridge.canonicalize_platform = open_then_canonicalize


@_private_api()
def open_platform(platform: str) -> None:
    """The caller holds JAX's lock on its backends."""
    from jax._src import xla_bridge

    if platform not in xla_bridge._backends:
        try:
            xla_bridge._backends[platform] = xla_bridge._init_backend(platform)
        except Exception as error:
            raise RuntimeError(f"Unable to initialize backend '{platform}': {error}") from error


@_private_api()
def open_client(platform: str, api_capsule: Callable[[], Any], options: dict[str, int]) -> Any:
    from jaxlib import xla_client

    if not xla_client.pjrt_plugin_loaded(platform):
        xla_client.load_pjrt_plugin_with_c_api(platform, api_capsule())
        xla_client.initialize_pjrt_plugin(platform)
    return xla_client.make_c_api_client(platform, options, None)


@_private_api()
def device_assignment(compile_options: bytes) -> Any:
    from jaxlib import xla_client

    return xla_client.CompileOptions.ParseFromString(compile_options).device_assignment


@_private_api()
def register_dialects(registry: Any) -> None:
    """MLIR's own that JAX emits, such as `func`."""
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext

    _jax_mlir_ext.register_dialects(registry)


@_private_api()
def register_lowerings(platform: str, name: Namer) -> None:
    """Callbacks, linear algebra on the host, and the hooks of sharding."""
    from jax._src import checkify, debugging
    from jax._src.custom_partitioning import custom_partitioning_p
    from jax._src.interpreters import mlir
    from jax._src.lax import linalg, parallel

    if platform in _platforms:
        return
    _intercept_callbacks(name)
    mlir._platforms_with_donation.append(platform)
    rules = mlir._platform_specific_lowerings
    for primitive, owner in (
        (debugging.debug_callback_p, "cpu"),
        (debugging.debug_print_p, "cpu"),
        (checkify.check_p, "cpu"),
        (parallel.pbroadcast_p, "cuda"),
    ):
        rules[platform][primitive] = rules[owner][primitive]
    mlir.register_lowering(custom_partitioning_p, _lower_unpartitioned, platform)
    mlir.register_lowering(debugging.inspect_sharding_p, _report_as_whole, platform)
    for each in _ON_HOST:
        primitive = getattr(linalg, f"{each}_p")
        mlir.register_lowering(primitive, partial(_lower_to_host, primitive, name), platform)
    _platforms.add(platform)


@cache
def _intercept_callbacks(name: Namer) -> None:
    """JAX refuses to emit a callback for a platform that it does not know."""
    import numpy as np
    from jax._src import callback, dtypes, sharding_impls

    original = callback.emit_python_callback

    def emit(
        ctx: Any, function: Any, token: Any, operands: Any, *avals: Any, **options: Any
    ) -> Any:
        if not _platforms.issuperset(ctx.module_context.platforms):
            return original(ctx, function, token, operands, *avals, **options)
        effects = options["has_side_effect"]
        is_global = isinstance(ctx.module_context.axis_context, sharding_impls.ShardingContext)

        def call(*arrays: Any) -> list[Any]:
            return [dtypes.canonicalize_value(np.asarray(each)) for each in function(*arrays)]

        target = name(call, None, effects and is_global)
        results = _emit_call(ctx, target, call, operands, avals[1], effects, token)
        return (results[1:], results[0], call) if token else (results, None, call)

    callback.emit_python_callback = emit


@_private_api()
def _emit_call(
    ctx: Any,
    target: str,
    function: Callable[..., Any],
    operands: Sequence[Any],
    result_avals: Sequence[Any],
    has_side_effect: bool = False,
    token: Any = None,
) -> list[Any]:
    from jax._src.interpreters import mlir
    from jaxlib.mlir import ir

    ctx.module_context.add_keepalive(function)
    types = [
        ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))
        for aval in result_avals
    ]
    if token:
        types, operands = [token.type, *types], [token, *operands]
    call = mlir.custom_call(
        target, result_types=types, operands=operands, has_side_effect=has_side_effect
    )
    return list(call.results)


def _lower_unpartitioned(ctx: Any, *operands: Any, call: Any, **rules: Any) -> Any:
    """Outside `shard_map` each device holds whole tensors, so there is nothing to partition."""
    from jax._src import core
    from jax._src.interpreters import mlir

    return mlir.lower_fun(core.jaxpr_as_fun(call), multiple_results=True)(ctx, *operands)


def _report_as_whole(ctx: Any, operand: Any, *, callback: Callable[[Any], None]) -> list[Any]:
    import jax
    from jax._src import sharding_impls

    context = ctx.module_context.axis_context
    if isinstance(context, sharding_impls.SPMDAxisContext):
        callback(jax.NamedSharding(context.mesh, jax.P()))
    else:
        callback(sharding_impls.GSPMDSharding.get_replicated(context.device_assignment))
    return []


def _lower_to_host(
    primitive: Any, name: Namer, ctx: Any, /, *operands: Any, **parameters: Any
) -> list[Any]:
    import jax
    import numpy as np
    from jax._src import core, sharding_impls

    run = jax.jit(partial(primitive.bind, **parameters))

    def call(*arrays: Any) -> list[Any]:
        cpu = jax.local_devices(backend="cpu")[0]
        # The caller may be inside a trace or a mesh, and its thread may not be in 64-bit mode.
        with core.eval_context(), sharding_impls.set_mesh(None), jax.enable_x64(True):
            return list(map(np.asarray, jax.tree.leaves(run(*jax.device_put(arrays, cpu)))))

    return _emit_call(ctx, name(call, primitive.name, False), call, operands, ctx.avals_out)
