"""What every compiler on xlapy's kernels shares, whatever renders them. It needs no LLVM."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attrs import evolve

from xlapy.backend import Compiler, Deviation
from xlapy.codegen.arithmetic import NATIVE_ELEMENTS, can_calculate
from xlapy.codegen.products import deviations_of, unit_for
from xlapy.ir import F32, Builder, ElementType, Function, Node, ops
from xlapy.ir.types import HALF_FLOATS
from xlapy.kernels import MatrixUnit, has_kernel
from xlapy.kernels.attention import has_attention_kernel
from xlapy.passes import PassOptions, Rule, fuse, is_byte_product, split_reductions
from xlapy.passes.layout import layout_for_vectors
from xlapy.passes.lowering.overlap_add import is_mostly_zeros
from xlapy.passes.maxima import recast_maxima
from xlapy.passes.narrow_weights import absorb_widening
from xlapy.passes.scans import is_recurrence, split_scans


class KernelCompiler(Compiler):
    """Accepts and fuses all that the shared emitter can render. A subclass adds `run_backend`."""

    @property
    def narrow_storage(self) -> bool:
        """What its machine says. With it, f16 and bf16 are native and weights stay packed."""
        return False

    @property
    def matrix_units(self) -> Sequence[MatrixUnit]:
        """What its machine lists. It accepts their products, and declares their deviations."""
        return ()

    @property
    def excess_precision(self) -> bool:
        return self.narrow_storage

    @property
    def _held(self) -> frozenset[ElementType]:
        return NATIVE_ELEMENTS | HALF_FLOATS if self.narrow_storage else NATIVE_ELEMENTS

    def deviations(self) -> Sequence[Deviation]:
        return deviations_of([x for x in self.matrix_units if {x.lhs, x.rhs} <= self._held])

    def supports(self, node: Node) -> bool:
        op, elements, held = node.op, node.elements, self._held
        if isinstance(op, ops.While | ops.Case):
            return True
        if isinstance(op, ops.Elementwise):
            return can_calculate(node, held)
        if not elements <= held:
            return False
        if unit_for(node, self.matrix_units) and not is_mostly_zeros(node):
            return True
        if isinstance(op, ops.Mask | ops.Live):
            return self.live_extents
        if isinstance(op, ops.PackedDot):
            return self.narrow_storage
        is_mixed = len(elements) > 1 and elements <= HALF_FLOATS | {F32}
        if isinstance(op, ops.DotGeneral | ops.Convolution) and is_mixed:
            # A kernel widens each factor as it reads it.
            wide = tuple(Builder().input(each.shape, F32) for each in node.operands)
            return has_kernel(Node(evolve(op, element=F32), wide))
        return has_kernel(node)

    def patterns(self) -> Sequence[Rule]:
        return (absorb_widening,) if self.narrow_storage else ()

    def run_passes(self, function: Function, options: PassOptions) -> Function:
        return options.run("fuse", fuse, function)


def vector_support(node: Node, held: frozenset[ElementType], fuses_attention: bool) -> bool | None:
    """Whether it is taken, for a node that only the vector schedules can take. Otherwise None."""
    if fuses_attention and has_attention_kernel(node):
        return node.elements <= held
    if is_recurrence(node):
        return node.elements <= held - HALF_FLOATS
    return True if is_byte_product(node) and not is_mostly_zeros(node) else None


def run_vector_passes(
    function: Function, options: PassOptions, packing: Callable[[Function], Function]
) -> Function:
    """All that comes before fusion on a SIMD processor with threads."""

    # The pieces do not depend on the number of threads, so neither do the results.
    # Down columns, a thread gets whole rows: parts of rows would fill only part of its cache.
    def split(function: Function) -> Function:
        return split_reductions(
            split_scans(function),
            results=1024,
            column_results=16384,
            packed=True,
            min_elements=1 << 18,
        )

    return options.run_stage(
        "backend",
        function,
        layout=layout_for_vectors,
        split=split,
        recast_maxima=recast_maxima,
        pack=packing,
    )
