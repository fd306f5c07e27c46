"""`quantize`: from a float model to one that computes in integers, or has integer weights."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from attrs import evolve, field, fields_dict, frozen

from xlapy import passes
from xlapy.backend import Backend, get_backend
from xlapy.backend.errors import suggest
from xlapy.compiler.fitting import lower_within
from xlapy.compiler.subgraphs import extract
from xlapy.compiler.target import Target
from xlapy.errors import XlapyError
from xlapy.importers.model import Model, static_inputs
from xlapy.importers.trace import current_trace
from xlapy.ir import Array, Builder, Module, Node, Op, TensorType, Type, ops
from xlapy.ir.ops.sizes import map_sizes
from xlapy.passes.layout import in_order
from xlapy.quantize.conversion import convert, node_names, requested_nodes
from xlapy.quantize.measuring import compare_outputs, measure, weight_bytes
from xlapy.quantize.options import GROUP_OPTIONS, QuantizeOptions
from xlapy.quantize.packed_layers import WeightPacker
from xlapy.quantize.profile import Profile
from xlapy.quantize.recording import affordable_batch, record_profile
from xlapy.quantize.report import QuantizeReport
from xlapy.quantize.samples import Data, Samples, is_served, specialize_for, static_for
from xlapy.runtime.api import as_model
from xlapy.runtime.graph_file import write_graph_file
from xlapy.runtime.variants import example_trace

#: The report's errors are measured on no more batches than this.
_MEASURED_BATCHES = 8
#: With weights by groups: how many batches, and their rows if the model leaves that open.
_GROUP_BATCHES, _GROUP_ROWS = 32, 8


@frozen(eq=False)
class Quantized:
    #: It has the float model's signature, open sizes included.
    model: Model
    #: None with `dynamic` or `weights`, which record no ranges.
    profile: Profile | None
    report: QuantizeReport
    #: Input types that the model takes, if any were given.
    _types: Sequence[Type] | None = field(default=None, repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a graph file, which `xlapy.load` reads."""
        for gap in write_graph_file(self.model, path, self._types)[1]:
            warnings.warn(gap, stacklevel=2)


def quantize(
    model: Any,
    calibration: Data | None = None,
    *,
    profile: Profile | None = None,
    backend: str | Backend | None = None,
    types: Sequence[Type] | None = None,
    **options: Any,
) -> Quantized:
    """Quantize anything that `xlapy.compile` takes.

    Args:
        calibration: Sample inputs, to record the ranges and to measure the errors. With
            `dynamic` or `weights` there are no ranges, and it may be left out.
        profile: Ranges recorded earlier. Calibration data then only measures the errors.
        backend: Keep in float whatever this backend could not run in integers, and follow the
            schema, rescale rule and shared scales that it declares.
        types: Input types for the report, if sizes are open and there is no data to give them.
        options: The fields of `QuantizeOptions`.
    """
    source, device = as_model(model), None if backend is None else get_backend(backend)
    for name in sorted(options.keys() - (known := fields_dict(QuantizeOptions)).keys()):
        raise XlapyError(f"quantize has no option {name!r}: {suggest(name, known)}")
    if (plain := QuantizeOptions(**options)).is_by_groups:
        given = [*options, *["profile"] * (profile is not None)]
        if others := ", ".join(name for name in given if name not in GROUP_OPTIONS):
            raise XlapyError(f"dynamic and weights use no calibrated ranges: leave out {others}")
        return _by_groups(source, calibration, plain, device, types)
    chosen = plain if device is None else _options_for(device, options)
    target = None if device is None else Target.of(device)
    accepts, takes_group = (_acceptance(target), _group_test(target)) if target else (None, None)
    batches = []
    if calibration is not None:
        samples = Samples.of(source.signature, calibration)
        batches = list(
            islice(samples.batches(affordable_batch(source, samples)), _MEASURED_BATCHES)
        )
        batches = list(
            filter(partial(is_served, batches[0], static_for(source, batches[0])), batches)
        )
        profile = profile or record_profile(source, calibration)
    if profile is None:
        needed = "calibration data, or a profile that was recorded on it"
        raise XlapyError(f"quantizing needs {needed}, unless dynamic or weights is given")
    to_integers = partial(
        convert, profile=profile, options=chosen, accepts=accepts, takes_group=takes_group
    )

    def build(types: tuple[Type, ...], values: Mapping[int, Array]) -> Module:
        # The passes that quantize need numbers, so each shape has its own graph.
        trace = current_trace()
        trace.symbols.move_to("the quantizer")
        types, values = map_sizes(types, int), {**trace.request.values, **values}
        module = source.specialize(types, values)
        for index in static_inputs(source, types, values):
            trace.compile_in(index)
        return evolve(module, main=to_integers(passes.optimize(module.main)).function)

    first = specialize_for(source, batches[0]) if batches else source.specialize(types)
    report = measure(source, to_integers, to_integers(passes.optimize(first.main)), batches)
    types = types or (list(map(TensorType.of, batches[0])) if batches else None)
    return Quantized(Model(source.name, source.signature, build), profile, report, types)


def _by_groups(
    source: Model,
    data: Data | None,
    options: QuantizeOptions,
    backend: Backend | None,
    types: Sequence[Type] | None,
) -> Quantized:
    batches = []
    if data is not None:
        samples = Samples.of(source.signature, data)
        batches = list(islice(samples.batches(_GROUP_ROWS), _GROUP_BATCHES))
        sampled = list(map(TensorType.of, batches[0]))
        trace = source.trace(source.request(sampled, dict(enumerate(batches[0]))))
        types = types or sampled
    else:
        trace = example_trace(source, types)
    if trace.error:
        raise trace.error
    packer = WeightPacker(options, None if backend is None else _acceptance(Target.of(backend)))
    first = packer.convert(trace.module.main)
    requested_nodes(node_names(first.original), options.keep_float)
    if all(each.kept_in_float for each in first.layers):
        reasons = (f"{each.name} stays in float: {each.kept_in_float}" for each in first.layers)
        why = next(reasons, "no float product or embedding has constant weights")
        raise XlapyError(f"there is nothing to quantize: {why}")
    model = source.rewritten(lambda function: packer.convert(function).function)
    sizes = weight_bytes(first.original), weight_bytes(first.function)
    report = QuantizeReport(*sizes, first.layers, compare_outputs(source, model, batches))
    return Quantized(model, None, report, types)


def _options_for(backend: Backend, given: Mapping[str, Any]) -> QuantizeOptions:
    """What the backend declares is the default, and a schema that it lacks is refused."""
    rule, schemas = backend.capabilities.rescale, backend.capabilities.schemas
    declared: dict[str, Any] = {"rescale": rule, "schema": next(iter(schemas), None)}
    chosen = QuantizeOptions(**{name: x for name, x in declared.items() if x} | dict(given))
    chosen = evolve(chosen, shared_scales=chosen.shared_scales | backend.capabilities.shared_scales)
    if schemas and chosen.schema not in schemas:
        raise XlapyError(f"{backend.name} takes only the schema {' or '.join(schemas)}")
    return chosen


def _group_test(target: Target) -> Callable[[Node], bool]:
    """Whether it takes a `Quantized` node whole, once that is in the declared layout."""
    layout = target.backend.capabilities.convolution_layout

    def takes_group(node: Node) -> bool:
        build, rank = Builder(), node.operands[0].type.rank
        if layout and layout.relayout(node, build) is None and layout.image == "NHWC" and rank > 2:
            # Between convolutions, an op such as a pool is made channels-last too.
            order = (0, *range(2, rank), 1)
            if transposed := in_order(node.op, order):
                build.apply(transposed, *[build.transpose(each, order) for each in node.operands])
        forms = (each for each in (node, *build.nodes) if isinstance(each.op, ops.Quantized))
        return any(map(target.supports, forms))

    return takes_group


def _acceptance(target: Target) -> Callable[[Node], bool]:
    """Whether a node can stay on the device, as it is or lowered."""
    answers: dict[tuple[Op, tuple[Type, ...]], bool] = {}
    limits = target.backend.capabilities

    def accepts(node: Node) -> bool:
        if passes.is_free(node) or isinstance(node.op, ops.Quantized):
            return True
        if (key := (node.op, node.operand_types)) not in answers:
            alone = extract([node], node.results)[1]
            lowered = lower_within(alone, limits, target.supports, target.lowerings())
            answers[key] = not target.declined_nodes(lowered)
        return answers[key]

    return accepts
