"""How one language of the C family spells things. The defaults are plain C99.

A spelling is a template, in which `{0}`, `{1}` and so on are operands and `{word}` is a field.
Any other brace is the language's own.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import TypeAlias

from attrs import field, frozen

from xlapy.codegen.recipes import Recipes
from xlapy.ir import BOOL, F32, F64, I8, I32, U16, ElementType, Node, Op, integer_type, ops
from xlapy.ir.types import HALF_FLOATS
from xlapy.kernels import MatrixUnit
from xlapy.kernels.machine import require
from xlapy.kernels.scalar import FusibleProduct

#: By an op or its class, and the element type of its last operand.
Functions: TypeAlias = Mapping[tuple[Op | type[Op], ElementType], str]

FIELD = re.compile(r"\{(\w+)\}")

_C_TYPES = {F32: "float", F64: "double"} | {
    integer_type(bits, signed=signed): f"{'' if signed else 'u'}int{bits}_t"
    for bits in (8, 16, 32, 64)
    for signed in (True, False)
}
_C_FUNCTIONS: Functions = {
    (op, element): f"{name}{suffix}({{0}})"
    for op, name in ((ops.Sqrt, "sqrt"), (ops.Floor, "floor"))
    for element, suffix in ((F32, "f"), (F64, ""))
}
_C_PRELUDE = """\
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "these kernels need IEEE arithmetic: compile them without -ffast-math"
#endif
/* GCC ignores the standard pragma, and would fuse products into sums across statements. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off")
#else
#pragma STDC FP_CONTRACT OFF
#endif
"""
_C_KERNEL = """\
void {name}(void *const *operands, int64_t task) {
  (void)operands, (void)task;
{body}
}"""
# A buffer holds one type after another, and only memcpy may read them all.
_C_LOAD = "memcpy(&{result}, {memory} + {index}, sizeof {result})"
_C_STORE = "memcpy({memory} + {index}, &{0}, sizeof {0})"

#: What the renderer spells with C's operators, in any dialect.
_OPERATORS = frozenset(
    {
        *(ops.Add, ops.Subtract, ops.Multiply, FusibleProduct, ops.Divide),
        *(ops.And, ops.Or, ops.Xor, ops.Maximum, ops.Minimum),
        *(ops.ShiftLeft, ops.ShiftRightLogical, ops.ShiftRightArithmetic),
        *(ops.Select, ops.Convert, ops.Bitcast),
    }
)
_ACCESS = "memory index space alignment type count"


def find_function(functions: Functions, op: Op, element: ElementType) -> str | None:
    return functions.get((op, element)) or functions.get((type(op), element))


def _require_fields(record: object, **known: str) -> None:
    """Each named template, or table of templates, uses only the fields that it is given."""
    for name, fields in known.items():
        value = getattr(record, name)
        for template in value.values() if isinstance(value, Mapping) else [value or ""]:
            is_sound = isinstance(template, str) and {*FIELD.findall(template)} <= {*fields.split()}
            listed = ", ".join(f"{{{each}}}" for each in fields.split()) or "none"
            require(record, name, is_sound, f"text whose fields are among these: {listed}")


def _require_keys(record: Dialect | Vectors) -> None:
    are_pairs = all(isinstance(key, tuple) and len(key) == 2 for key in record.functions)
    require(record, "functions", are_pairs, "keyed by an op or its class, and an element type")


@frozen(eq=False, kw_only=True)
class Vectors:
    """Vector types that C's operators work on. The defaults are the extensions of GCC and clang.

    A comparison must give -1 or 0 in each lane, as signed integers of the operands' width.
    """

    #: The most lanes in one. Every power of two from 2 up to it must exist, for every type.
    lanes: int = 4
    type: str = "{element}x{count}"
    #: Written once for each type that is used.
    declare: str | None = "typedef {scalar} {type} __attribute__((vector_size({bytes})))"
    build: str = "({type}){{lanes}}"
    splat: str | None = None
    lane: str = "{0}[{lane}]"
    convert: str = "__builtin_convertvector({0}, {type})"
    bitcast: str = "({type}){0}"
    #: Without these two, it builds a vector from lanes, and selects with bit operations.
    shuffle: str | None = "__builtin_shufflevector({0}, {1}, {picks})"
    select: str | None = None
    load: str = _C_LOAD
    store: str = _C_STORE
    #: What the dialect has only for scalars is done lane by lane.
    functions: Functions = field(factory=dict)
    multiply_add: Mapping[ElementType, str] = field(factory=dict)

    def __attrs_post_init__(self) -> None:
        is_power = isinstance(self.lanes, int) and self.lanes > 1 and self.lanes.bit_count() == 1
        require(self, "lanes", is_power, "a power of two from 2 up")
        _require_keys(self)
        _require_fields(
            self,
            type="scalar element count",
            declare="scalar type count bytes",
            build="type count lanes",
            splat="0 type count",
            lane="0 lane hex",
            convert="0 type count",
            bitcast="0 type count source",
            shuffle="0 1 type count picks unsigned",
            select="0 1 2 type count",
            load=f"result {_ACCESS}",
            store=f"0 {_ACCESS}",
            functions="0 1 2 result type count",
            multiply_add="0 1 2 result type count",
        )


@frozen(eq=False, kw_only=True)
class Dialect:
    """A kernel language, for `render_c`."""

    #: The top of the file. It must forbid the compiler to fuse a product into a sum by itself.
    prelude: str = _C_PRELUDE
    #: xlapy emulates or declines what is left out. Bool, f16 and bf16 are held as integers.
    types: Mapping[ElementType, str] = _C_TYPES
    kernel: str = _C_KERNEL
    #: What `{parameters}` holds for each operand that a kernel uses, and that operand's address.
    parameter: str | None = None
    operand: str = "operands[{number}]"
    task: str = "task"
    #: Without these two, it renders only routines of one thread.
    thread: str | None = None
    barrier: str | None = None
    #: The scalar `{0}` of the thread `{distance}` away by xor, for a machine with subgroups.
    exchange: str | None = None
    #: The qualifiers of an operand's elements, and of local memory's.
    global_space: str = ""
    local_space: str = ""
    local: str = "{space} {type} {name}[{size}]"
    load: str = _C_LOAD
    store: str = _C_STORE
    prefetch: str | None = None
    #: A loop's test `{0}`, which holds with this `{probability}`. Told nothing, a compiler gives
    #: its registers to whichever loop is nested deepest.
    loop_test: str = "{0}"
    bitcast: str = "((union { {source} from; {type} to; }){ {0} }).to"
    #: Each replaces the renderer's own spelling or formula, so it must be as accurate.
    functions: Functions = _C_FUNCTIONS
    #: `{0} * {1} + {2}` with one rounding. Only a product that xlapy allows to is fused.
    multiply_add: Mapping[ElementType, str] = field(factory=dict)
    #: The three fragments and the result are arrays.
    matrix_units: Mapping[MatrixUnit, str] = field(factory=dict)
    vectors: Vectors | None = None

    def __attrs_post_init__(self) -> None:
        is_known = self.types.keys() <= _C_TYPES.keys()
        require(self, "types", is_known, "names for integers of 8 to 64 bits, f32 and f64")
        widths = {element.bits for element in (I8, I32, *self.types)}
        words = {integer_type(bits, signed=signed) for bits in widths for signed in (True, False)}
        rule = "names for both integers of 8 bits, of 32, and of each other width that it has"
        require(self, "types", words <= self.types.keys(), rule)
        require(self, "vectors", isinstance(self.vectors, Vectors | None), "a Vectors or None")
        _require_keys(self)
        require(self, "kernel", "{body}" in self.kernel, "text with a place for the {body}")
        _require_fields(
            self,
            kernel="name parameters body tasks threads",
            parameter="number type space",
            operand="number alignment",
            local="space type name size alignment offset",
            load=f"result {_ACCESS}",
            store=f"0 {_ACCESS}",
            exchange="0 distance type",
            prefetch="memory index",
            loop_test="0 probability",
            bitcast="0 type count source",
            functions="0 1 2 result type count",
            multiply_add="0 1 2 result type count",
            matrix_units="0 1 2 result",
        )

    @property
    def elements(self) -> frozenset[ElementType]:
        """The element types that its kernels compute in."""
        return frozenset({BOOL, *self.types})

    @cached_property
    def halves(self) -> frozenset[ElementType]:
        return frozenset(HALF_FLOATS if {U16, F32} <= self.elements else ())

    def can_calculate(self, node: Node) -> bool:
        """Whether `render_c` can spell an elementwise node, by itself or through a formula."""
        return node.elements <= self.elements | self.halves and self.recipes.can_calculate(node)

    @cached_property
    def recipes(self) -> Recipes:
        return Recipes(self._is_instruction)

    def _is_instruction(self, node: Node) -> bool:
        op = node.op
        if not isinstance(op, ops.Elementwise) or not node.elements <= self.elements:
            return False
        element = node.operands[-1].element
        if isinstance(op, ops.Compare) and not op.total_order:
            return True
        if isinstance(op, ops.Remainder) and element.is_integer:
            return True
        return type(op) in _OPERATORS or find_function(self.functions, op, element) is not None


C99 = Dialect()
