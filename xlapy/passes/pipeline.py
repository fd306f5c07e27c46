"""The passes that suit every backend. `order.py` says when each runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from xlapy.ir import Function, Node, ops
from xlapy.passes import folding, hoisting
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.inlining import inline_calls
from xlapy.passes.matching import RuleTable, dispatch
from xlapy.passes.options import Pass, PassOptions
from xlapy.passes.primitives import is_free
from xlapy.passes.proving import drop_proven_checks
from xlapy.passes.recognition import recognize_composites
from xlapy.passes.rewrite import rewrite
from xlapy.passes.scales import fold_scales
from xlapy.passes.simplification import arithmetic, broadcasts, control_flow, shapes
from xlapy.passes.subexpressions import eliminate_common_subexpressions
from xlapy.passes.transposes import fold_transposes
from xlapy.passes.tuples import flatten_tuples

_Supports = Callable[[Node], bool]


def optimize(function: Function, options: PassOptions | None = None) -> Function:
    """Everything that suits every backend. Tuple parameters and results become their leaves."""
    options = options or PassOptions()
    return options.run_stage("optimize", function, **optimizations(options))


def clean_up(
    function: Function,
    options: PassOptions | None = None,
    supports: Callable[[Node], bool] | None = None,
) -> Function:
    """What is safe after lowering: each new node is free, or one that `supports` accepts."""
    options = options or PassOptions()
    return options.run_stage("lower", function, **clean_ups(options, supports))


def optimizations(options: PassOptions) -> dict[str, Pass]:
    return _tidying(options, None) | {
        "inline": inline_calls,
        "flatten_tuples": flatten_tuples,
        "prove_checks": drop_proven_checks,
        "recognize": recognize_composites,
        "fold_transposes": fold_transposes,
        "fold_scales": fold_scales,
    }


def clean_ups(options: PassOptions, supports: _Supports | None) -> dict[str, Pass]:
    return _tidying(options, lambda node: is_free(node) or bool(supports and supports(node)))


def _tidying(options: PassOptions, allows: _Supports | None) -> dict[str, Pass]:
    own_rules: dict[str, list[RuleTable]] = {
        "fold_constants": [folding.RULES],
        "simplify": [arithmetic.RULES, shapes.RULES, broadcasts.RULES],
        "simplify_control_flow": [control_flow.RULES],
        "hoist": [hoisting.RULES],
    }

    def apply(name: str, tables: list[RuleTable], function: Function) -> Function:
        loops = (node for node in function.walk() if isinstance(node.op, ops.While | ops.Case))
        if name in ("simplify_control_flow", "hoist") and not any(loops):
            return function
        return rewrite(function, [dispatch(tables, allows)])

    passes: dict[str, Pass] = {"cse": eliminate_common_subexpressions, "dce": eliminate_dead_code}
    # Each pass keeps the rules of those before it, since one rewrite often opens up another.
    tables: list[RuleTable] = []
    for name, own in own_rules.items():
        if name not in options.disabled:
            tables = tables + own
            passes[name] = partial(apply, name, tables)
    return passes
