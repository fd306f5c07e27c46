"""The functions that `import xlapy` gives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

from xlapy.backend import Backend, get_backend
from xlapy.compiler.donation import Donate, resolve_donations
from xlapy.compiler.fitting import check_precision
from xlapy.compiler.settings import DEFAULT_BACKEND, Settings
from xlapy.errors import XlapyError
from xlapy.importers.formats import is_tensorflow_object, load
from xlapy.importers.images import DECODE_IMAGE, decode_image
from xlapy.importers.model import Model
from xlapy.importers.torch_files import is_exported_program, refuse_torch_module
from xlapy.importers.trace import NeedsValueError
from xlapy.ir import Function, Module, ProcessGrid
from xlapy.passes import PassOptions
from xlapy.runtime.arguments import InputError, as_array, borrowed
from xlapy.runtime.buckets import make_buckets
from xlapy.runtime.compiled import CompiledModel
from xlapy.runtime.coverage import MAX_EXTRA_PROGRAMS
from xlapy.runtime.device import Device, DeviceArray, shared_device
from xlapy.runtime.model_file import Precompiled
from xlapy.runtime.parallel import ParallelModel


def as_model(model: Model | Module | Function) -> Model:
    refuse_torch_module(model)
    if is_tensorflow_object(model) or is_exported_program(model):
        return load(model)
    if isinstance(model, Function):
        model = Module(model)
    if isinstance(model, Module):
        model = Model.from_module(model)
    if not isinstance(model, Model):
        advice = "read a file with xlapy.load, or text with xlapy.parse"
        raise XlapyError(f"expected a model, not a {type(model).__name__}: {advice}")
    return model


def compile(
    model: Model | Module | Function,
    backend: str | Backend | None = None,
    fallback: bool | str | Backend = True,
    *,
    donate: Donate = (),
    precision: str | None = None,
    keep_precision: Iterable[str] = (),
    buckets: Mapping[str, Iterable[int]] | None = None,
    padding: Any = None,
    exact_shapes: bool = False,
    compile_on_call: bool = True,
    optimize: bool = True,
    passes: PassOptions | None = None,
    custom_calls: Mapping[str, Callable[..., Any]] | None = None,
    device: Device | None = None,
    lazy: bool = False,
    cache_size: int = 32,
    feed_timeout: float | None = 60.0,
    poison: bool | int = False,
    seed: int | Callable[[], int] | None = None,
) -> CompiledModel:
    """Compile a model. This needs no device: one is opened at the first call.

    Args:
        backend: A name with options, such as `cpu:threads=1`. By default `cpu`, or for a model
            from a `.xlapy` file the one that it was compiled for.
        fallback: Where to run what the backend cannot. True is `cpu`; False makes it an error.
        donate: Inputs, by position or name, that a call uses up. An output of the same type is
            made in the memory of each: the first free one, or the one that a mapping gives.
        precision: "f16" or "bf16", to compute every float in that type. The signature stays.
        keep_precision: The ops or nodes, by name, that `precision` leaves as they are.
        buckets: The capacities to compile for, by the name of an open dimension or as INPUT:AXIS.
            The name `from_data` stands for every size that comes from data and has no bound.
        padding: What `buckets.pad` fills an input with, as does a call where a dimension can have
            no masks: one number for all, or a mapping by input.
        exact_shapes: Compile for each shape as it comes, and not for capacities.
        compile_on_call: If false, a call refuses any shape that is not compiled already.
        optimize: If false, run only the passes that the backend needs.
        passes: Which passes to skip, and a function to see the graph after each.
        custom_calls: A Python function for each custom-call target that the host provides.
        device: Run on this device, and so on its backend, rather than on the shared first one.
        lazy: Wait for the first call, as a model with open dimensions always does.
        cache_size: How many specialisations to keep.
        feed_timeout: Seconds to wait for infeed or outfeed data, or None for no limit.
        poison: Fill outputs and scratch before each launch, with this byte if it is a number.
        seed: Makes the model's noise repeatable: the nth call draws the same in every compile.
            A function is asked for the seed of each call that draws.
    """
    if not (seed is None or callable(seed) or (isinstance(seed, Integral) and seed >= 0)):
        raise XlapyError(f"seed must be a whole number that is not negative, not {seed!r}")
    if cache_size < 1:
        raise XlapyError(f"cache_size must be at least 1, not {cache_size}")
    for target, callback in (custom_calls or {}).items():
        if not callable(callback):
            raise XlapyError(f"the custom call {target!r} needs a function, not {callback!r}")
    model = as_model(model)
    exempt = frozenset([keep_precision] if isinstance(keep_precision, str) else keep_precision)
    check_precision(precision, exempt)
    if padding is not None and not buckets:
        raise XlapyError("padding is for buckets, and there are none")
    if exact_shapes and buckets:
        raise XlapyError("buckets are capacities, and exact_shapes=True compiles for none")
    if isinstance(model, Precompiled):
        if (
            exact_shapes
            or precision
            or buckets
            or donate
            or (passes and passes.disabled)
            or not optimize
        ):
            raise XlapyError(f"{model.path} is compiled already, so only how it runs can be chosen")
        sized, backend = model.buckets, backend or (device or model).backend
    else:
        sized = make_buckets(model, buckets, padding) if buckets else None
    settings = Settings(
        precision=precision,
        keep_precision=exempt,
        compile_on_call=compile_on_call,
        exact_shapes=exact_shapes,
        donate=resolve_donations(donate, model.signature),
        fallback=fallback,
        optimize=optimize,
        passes=passes or PassOptions(),
        custom_calls={DECODE_IMAGE: decode_image, **(custom_calls or {})},
        cache_size=cache_size + (sized.count + MAX_EXTRA_PROGRAMS if sized else 0),
        feed_timeout=feed_timeout,
        poison=poison,
        seed=seed,
    )
    chosen = (
        device.backend if device else get_backend(DEFAULT_BACKEND if backend is None else backend)
    )
    compiled = CompiledModel(model, chosen, settings, device, sized)
    signature = model.signature
    is_settled = not signature.has_open_types or (sized and not sized.left_open(signature))
    if is_settled and not lazy:
        with suppress(NeedsValueError):
            compiled.prepare(load=False)
    elif sized and not (lazy or compile_on_call):
        # The dimensions with no buckets may follow from the others. If not, `prepare` takes types.
        with suppress(XlapyError):
            compiled.prepare(load=False)
    return compiled


def compile_parallel(
    model: Model | Module | Function | Sequence[Model | Module | Function],
    backend: str | Backend = DEFAULT_BACKEND,
    *,
    replicas: int = 1,
    partitions: int = 1,
    devices: Sequence[int] | None = None,
    **options: Any,
) -> ParallelModel:
    """Compile a model of fixed shapes to run as `replicas * partitions` processes.

    Args:
        model: What every process runs, or a list with a model for each.
        devices: The ordinal of each process's device. By default process `n` has device `n`.
        options: As for `compile`.
    """
    grid, chosen = ProcessGrid(replicas, partitions), get_backend(backend)
    if min(replicas, partitions) < 1:
        raise XlapyError(f"a run cannot have {grid}")
    ordinals = range(grid.size) if devices is None else devices
    models = model if isinstance(model, Sequence) and not isinstance(model, str) else [model]
    if len(ordinals) != grid.size or len(models) not in (1, grid.size):
        raise XlapyError(f"{grid} need {grid.size} devices, and one model or one for each")
    opened = [shared_device(chosen, ordinal) for ordinal in ordinals]
    compiled = [compile(each, chosen, lazy=True, **options) for each in models]
    return ParallelModel(compiled, grid, opened)


def device_put(array: Any, backend: str | Backend | Device = DEFAULT_BACKEND) -> DeviceArray:
    """A copy of `array` on a device. Models compiled for that backend read it where it lies."""
    device = backend if isinstance(backend, Device) else shared_device(get_backend(backend))
    if (in_place := borrowed(array, lambda: device)) is not None:
        return in_place if in_place.owns_memory else in_place.copy()
    try:
        return device.put(as_array(array))
    except InputError as error:
        raise InputError(f"device_put takes an array, {error}") from None
