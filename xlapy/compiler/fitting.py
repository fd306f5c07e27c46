"""Applies a backend's declared limits, and the user's choice of precision, to a graph."""

from __future__ import annotations

from functools import partial

from xlapy import passes
from xlapy.backend import Capabilities
from xlapy.backend.errors import suggest
from xlapy.errors import XlapyError
from xlapy.ir import BOOL, F32, I64, ElementType, Function, Node, Op, ops
from xlapy.passes import Lowerings, PassOptions, Rule, Supports
from xlapy.passes.fitting.booleans import store_booleans
from xlapy.passes.fitting.host_ops import fold_rearranged_constant, settle_host_ops
from xlapy.passes.fitting.narrow_formulas import NARROW_FORMULAS
from xlapy.passes.fitting.precision import PRECISIONS, Narrowing, names_of
from xlapy.passes.fitting.ranks import merge_axes
from xlapy.passes.fitting.sizes import split_long_axis
from xlapy.passes.fitting.windows import split_long_window
from xlapy.passes.layout import is_convolution


def holds(limits: Capabilities, element: ElementType) -> bool:
    return limits.elements is None or element in limits.elements


def check_precision(precision: str | None, exempt: frozenset[str]) -> None:
    if precision is None and exempt:
        raise XlapyError("keep_precision exempts nodes from precision=, which is not given")
    if precision is not None and precision not in PRECISIONS:
        raise XlapyError(f"unknown precision {precision!r}: {suggest(str(precision), PRECISIONS)}")


def plan_narrowing(
    graph: Function,
    function: Function,
    limits: Capabilities,
    precision: str,
    exempt: frozenset[str],
) -> Narrowing:
    """`function` is what the optimiser made of `graph`. An exemption may name a node of either."""
    names = {name for each in (graph, function) for node in each.walk() for name in names_of(node)}
    kinds = {getattr(each, "name", "") for each in vars(ops).values() if isinstance(each, type)}
    for unknown in sorted(exempt - names - kinds):
        present = {node.op.name for node in function.walk()}
        raise XlapyError(f"no op or node is named {unknown!r}: {suggest(unknown, present)}")
    indices = None if holds(limits, I64) else limits.index_type
    return Narrowing.of(function, PRECISIONS[precision], indices, exempt)


def apply_layout(function: Function, limits: Capabilities, options: PassOptions) -> Function:
    """Give every convolution the declared layout, with its weights rearranged once and for all."""
    layout = limits.convolution_layout
    if layout is None or not any(map(is_convolution, function.walk())):
        return function
    if layout.image == "NHWC":
        function = options.run("layout", passes.channels_last, function)
    function = passes.rewrite(function, [layout.relayout])
    function = passes.clean_up(function, options, lambda node: True)
    return passes.eliminate_dead_code(passes.rewrite(function, [fold_rearranged_constant]))


def lower_within(
    function: Function,
    limits: Capabilities,
    supports: Supports,
    extra: Lowerings,
    is_narrowed: bool = False,
) -> Function:
    """`passes.lower`, which may also merge axes, split ops and store booleans as numbers."""

    def supports_with_host(node: Node) -> bool:
        if isinstance(node.op, ops.HostOp):
            return True
        # The host can step into a loop or a branch, but not into the body of any other op.
        regions = () if isinstance(node.op, ops.While | ops.Case) else node.op.regions
        inside = (inner.op for region in regions for inner in region.walk())
        return not any(isinstance(op, ops.HostOp) for op in inside) and supports(node)

    rules = _fitting_rules(limits)
    if is_narrowed and not holds(limits, F32):
        rules += NARROW_FORMULAS
    if not rules and limits.elements is None:
        return passes.lower(function, supports, extra)
    table = {**extra, Op: [*extra.get(Op, ()), *rules]} if rules else extra
    return settle_host_ops(passes.lower(function, supports_with_host, table), supports)


def _fitting_rules(limits: Capabilities) -> list[Rule]:
    rules: list[Rule] = []
    if limits.boolean_type and not holds(limits, BOOL):
        rules.append(partial(store_booleans, element=limits.boolean_type))
    if limits.max_rank is not None:
        rules.append(partial(merge_axes, max_rank=limits.max_rank))
    if limits.max_dimension:
        rules.append(partial(split_long_axis, limit=limits.max_dimension))
        rules.append(partial(split_long_window, limit=limits.max_dimension))
    if limits.convolution_layout:
        rules.append(limits.convolution_layout.relayout)
    return rules
