"""What a compiler does for the products that its machine's matrix units take."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from xlapy.backend import Deviation
from xlapy.codegen.processor_units import instructions
from xlapy.codegen.target import Target, with_byte_units
from xlapy.ir import I8, U8, ElementType, Function, Node, ops
from xlapy.ir.algebra import total_type
from xlapy.kernels import Machine, MatrixUnit, panel_width
from xlapy.kernels.vector.gemm_sizes import MIN_COLUMNS
from xlapy.kernels.vector.unit_sizes import unit_panel_width
from xlapy.passes import pack_weights, pad_images
from xlapy.passes.narrow_weights import interleave_weights, widen_left_factors
from xlapy.passes.packing import UnitPanels, largest_magnitude
from xlapy.passes.unit_products import fit_products

_OTHER_BYTE = {I8: U8, U8: I8}


def unit_for(node: Node, units: Sequence[MatrixUnit]) -> MatrixUnit | None:
    """The first that takes any dot or convolution with these types."""
    if not isinstance(node.op, ops.DotGeneral | ops.Convolution):
        return None
    lhs, rhs = (operand.element for operand in node.operands)
    return next((x for x in units if x.takes(lhs, rhs, total_type(node.type.element))), None)


def _takes_weights(unit: MatrixUnit, node: Node, lhs: ElementType) -> bool:
    weights, total = node.operands[1], total_type(node.type.element)
    if not unit.takes(lhs, weights.element, total, largest_rhs=0):
        return False
    return unit.rhs_limit is None or largest_magnitude(weights) <= unit.rhs_limit


def deviations_of(units: Sequence[MatrixUnit]) -> list[Deviation]:
    products = ops.DotGeneral.name, ops.Convolution.name
    return [
        Deviation("flushes_subnormals", f"it uses {x.name}", products, frozenset({x.lhs, x.rhs}))
        for x in units
        if x.flushes_subnormals
    ]


def lay_out_factors(target: Target | Machine, function: Function) -> Function:
    """Pad images, and store weights as the vector schedule will read them."""
    if isinstance(target, Machine):
        machine, own = target, list(target.matrix_units)
    else:
        machine = target.machine
        own = list(instructions(target.triple, machine.lanes(4), target.has))
    units = list(with_byte_units(machine).matrix_units)
    if not machine.matrix_units:
        # `multiplies_bytes` offers both kinds of byte, and the processor may have only one.
        units.sort(key=lambda unit: unit not in own)

    def wanted(node: Node) -> tuple[ElementType, int] | None:
        lhs = node.operands[0].element
        ways = ((unit, element) for unit in units for element in (lhs, _OTHER_BYTE.get(lhs, lhs)))
        return next(((x, unit.depth) for unit, x in ways if _takes_weights(unit, node, x)), None)

    def panels(node: Node, columns: int) -> UnitPanels | None:
        unit = next((x for x in units if _takes_weights(x, node, node.operands[0].element)), None)
        if unit is None or columns < MIN_COLUMNS:
            return None
        return UnitPanels(unit_panel_width(unit, columns, machine), unit.depth, unit.rhs_limit)

    def stays_narrow(node: Node) -> bool:
        op, last = node.op, node.type.rank - 1
        if isinstance(op, ops.Convolution) and (
            op.feature_group_count > 1 or op.input_axes[1] != last
        ):
            return False
        return unit_for(node, units) is not None

    if machine.narrow_storage:
        function = widen_left_factors(interleave_weights(function, machine.lanes(4)), stays_narrow)
    function = fit_products(pad_images(function), wanted)
    return pack_weights(function, partial(panel_width, machine=machine), unit_panels=panels)
