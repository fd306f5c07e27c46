import pytest

from xlapy.ir import I32, Builder, TensorType, ops
from xlapy.ir.graph import copy_node
from xlapy.ir.op import OpTypeError
from xlapy.passes import rewrite


def test_a_change_to_a_node_with_no_results_is_kept():
    def rename(node, build):
        is_old = isinstance(node.op, ops.CustomCall) and node.op.target == "old"
        return build.apply_all(ops.CustomCall("new", (), True)) if is_old else None

    branch = Builder.trace([], lambda build: build.apply_all(ops.CustomCall("old", (), True)))
    function = Builder.trace([TensorType((), I32)], lambda b, x: b.apply_all(ops.Case([branch]), x))
    (case,) = rewrite(function, [rename]).nodes
    assert case.op.branches[0].nodes[0].op.target == "new"


def test_a_copy_is_typed_again_if_an_operand_has_another_type():
    build = Builder()
    x, same, longer = (build.input((size,), I32) for size in (2, 2, 3))
    node = build.add(x, x).node
    copy = copy_node(node, (same, x), None)
    assert copy.operands == (same, x) and copy.result.node is copy and copy.type == x.type
    assert copy_node(node, (longer, longer), None).type == longer.type
    with pytest.raises(OpTypeError):
        copy_node(node, (x, longer), None)
