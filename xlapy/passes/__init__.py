"""Graph to graph: optimisation, lowering toward what a backend supports, and fusion."""

from xlapy.passes.collectives import lower_collectives
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.fusion import fuse
from xlapy.passes.inlining import inline_calls
from xlapy.passes.layout import channels_last
from xlapy.passes.lifting import lift_constants
from xlapy.passes.lowering.driver import Lowerings, Supports, expand, lower
from xlapy.passes.lowering.packed import multiply_packed_bytes
from xlapy.passes.options import PassOptions
from xlapy.passes.order import PASS_NAMES
from xlapy.passes.packing import pack_weights, pad_images
from xlapy.passes.pipeline import clean_up, optimize
from xlapy.passes.primitives import (
    PRIMITIVE_ELEMENTS,
    SCALAR_PRIMITIVES,
    STRUCTURAL_PRIMITIVES,
    is_free,
    is_primitive,
)
from xlapy.passes.rewrite import Replacement, Rule, rewrite
from xlapy.passes.splitting import split_reductions
from xlapy.passes.subexpressions import eliminate_common_subexpressions
from xlapy.passes.tuples import flatten_tuples, leaf_types
from xlapy.passes.unit_products import fit_byte_products, is_byte_product

__all__ = [
    "PASS_NAMES",
    "PRIMITIVE_ELEMENTS",
    "SCALAR_PRIMITIVES",
    "STRUCTURAL_PRIMITIVES",
    "Lowerings",
    "PassOptions",
    "Replacement",
    "Rule",
    "Supports",
    "channels_last",
    "clean_up",
    "eliminate_common_subexpressions",
    "eliminate_dead_code",
    "expand",
    "fit_byte_products",
    "flatten_tuples",
    "fuse",
    "inline_calls",
    "is_byte_product",
    "is_free",
    "is_primitive",
    "leaf_types",
    "lift_constants",
    "lower",
    "lower_collectives",
    "multiply_packed_bytes",
    "optimize",
    "pack_weights",
    "pad_images",
    "rewrite",
    "split_reductions",
]
