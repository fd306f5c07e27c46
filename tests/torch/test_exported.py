"""Exported programs, from memory and from a file, against eager."""

import collections
import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim, export
from torch.utils import _pytree as pytree

import xlapy
from xlapy.errors import CheckError, UnsupportedError, XlapyError
from xlapy.importers.aten.exported.replay import default_dtype
from xlapy.ir import ops
from xlapy.ir.mapping import is_frozen, owner_of

pytestmark = pytest.mark.integration

#: What is tested here happens before any backend, and this one has nothing to compile.
BACKEND = "reference"


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture(params=["memory", "file"])
def load(request, saved):
    return xlapy.load if request.param == "memory" else saved


@pytest.fixture
def saved(tmp_path):
    def saved(program):
        torch.export.save(program, tmp_path / "model.pt2")
        return xlapy.load(tmp_path / "model.pt2")

    return saved


def assert_same(results, expected):
    leaves = [torch.as_tensor(x).detach() for x in pytree.tree_leaves(expected) if x is not None]
    assert len(results) == len(leaves)
    for result, leaf in zip(map(np.asarray, results), leaves):
        assert str(leaf.dtype) == f"torch.{result.dtype}"
        torch.testing.assert_close(torch.tensor(result.astype(float)).to(leaf.dtype), leaf)


def test_nested_inputs_and_outputs_are_flat_and_named(load):
    def function(x, parts, count, is_negated, *, bias):
        y = (-x if is_negated else x) * count + parts["a"] - parts["b"][0].clamp(max=float("inf"))
        return {"y": y + bias, "rest": (y.max(0)[1], None, 3, x.new_ones(count).cumsum(0))}

    x, a, b, bias = torch.randn(4, 2, 3)
    sizes = {"x": None, "parts": {"a": None, "b": [None]}, "count": Dim.DYNAMIC}
    program = export(
        Function(function),
        (x, {"a": a, "b": [b]}, 3, True),
        {"bias": bias},
        dynamic_shapes={**sizes, "is_negated": None, "bias": None},
    )
    compiled = xlapy.compile(load(program), BACKEND)
    inputs = compiled.signature.inputs
    assert [each.name for each in inputs] == ["x", "parts_a", "parts_b_0", "count", "bias"]
    assert compiled.signature.output_names == ("y", "rest.0", "rest.2", "rest.3")
    for count in (3, 2, 7, 9):
        results = compiled(x, a, b, bias=bias, count=count)
        assert_same(results, function(x, {"a": a, "b": [b]}, count, True, bias=bias))


def test_outputs_are_named_by_their_fields_or_else_by_their_nodes(load):
    pair = collections.namedtuple("Pair", "low high")
    pytree._register_namedtuple(pair, serialized_type_name=f"tests.Pair{id(pair)}")
    program = export(Function(lambda x: (y := x.neg(), y, pair(x - 1, x + 1))), (torch.ones(2),))
    assert load(program).signature.output_names == ("neg", "neg_1", "2.low", "2.high")


def test_one_program_serves_many_sizes_and_sizes_0_and_1_are_right(load):
    def function(x, y):
        rows = x.transpose(0, 1).reshape(-1, 3)
        return rows * 2, x.squeeze(0).sum(0), x + y[:, None], x.shape[1] * 2

    sizes = {"x": {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, "y": {0: Dim.DYNAMIC}}
    program = export(
        Function(function), (torch.ones(4, 5, 3), torch.ones(4, 3)), None, dynamic_shapes=sizes
    )
    program._guards_code = []
    compiled = xlapy.compile(load(program), BACKEND)
    for index, shape in enumerate([(4, 5), (7, 6), (6, 7), (5, 5), (1, 5), (3, 1), (0, 2), (2, 3)]):
        inputs = torch.randn(*shape, 3), torch.randn(shape[0], 3)
        assert_same(compiled(*inputs), function(*inputs))
        assert index != 3 or compiled.compilations < 4


def test_sizes_outside_the_exported_ones_are_refused(load):
    half = Dim("half", min=3, max=10)
    program = export(
        Function(lambda x, y: x.reshape(-1, 2).sum(1) + y[1:]),
        (torch.ones(8), torch.ones(5)),
        dynamic_shapes=({0: 2 * half}, {0: half + 1}),
    )
    compiled = xlapy.compile(load(program), BACKEND)
    for size in (3, 7, 10):
        assert_same(compiled(torch.ones(2 * size), torch.ones(size + 1)), torch.full([size], 3.0))
    for sizes, message in {
        (22, 12): r"axis 0 of 'x' is 22, but it was exported for \w+ from 3 to 10",
        (4, 3): r"axis 0 of 'x' is 4, but it was exported for \w+ from 3 to 10",
        (9, 5): r"axis 0 of 'x' is 9, but it was exported as 2\*\w+",
        (8, 6): r"axis 0 of 'y' is 6, but it was exported as \w+ \+ 1, and \w+ is 4",
    }.items():
        with pytest.raises(XlapyError, match=message):
            compiled(*map(torch.ones, sizes))


def test_a_program_in_memory_keeps_the_names_of_its_dims():
    batch = Dim("batch")
    inputs, sizes = (torch.ones(4, 2), torch.ones(8)), ({0: batch}, {0: 2 * batch})
    program = export(Function(lambda x, y: x.flatten() + y), inputs, dynamic_shapes=sizes)
    signature = xlapy.compile(program, BACKEND).signature
    assert [each.dimension_names for each in signature.inputs] == [("batch", ""), ("2*batch",)]


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_branch_that_python_took_on_a_size_is_refused_at_other_sizes(saved, is_strict):
    class Model(nn.Module):
        def forward(self, inputs):
            return inputs["x"] + 1 if inputs["x"].shape[0] % 3 == 0 else inputs["x"] - 1

    sizes = ({"x": {0: Dim.AUTO}},)
    program = export(Model(), ({"x": torch.ones(6)},), dynamic_shapes=sizes, strict=is_strict)
    compiled = xlapy.compile(saved(program), BACKEND)
    for size in (6, 9, 12):
        assert_same(compiled(torch.ones(size)), torch.full([size], 2.0))
    with pytest.raises(XlapyError, match=r"exported only for sizes where .* % 3"):
        compiled(torch.ones(10))


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(300, 64), nn.Linear(64, 300)
        self.head.weight = self.table.weight
        self.strided = nn.Parameter(torch.randn(64, 9)[:, 1::4].t())
        self.narrow = nn.Parameter(torch.randn(64).bfloat16())
        self.register_buffer("passing", torch.rand(64) > 0.5, persistent=False)
        self.register_buffer("empty", torch.ones(0, 64))
        self.constant = torch.tensor(2.5).expand(64)

    def forward(self, ids):
        x = self.table(ids) * self.passing * self.constant + torch.tensor(0.5)
        return self.head(x), torch.cat([x, self.strided, self.empty]), self.narrow * 2


def test_weights_of_every_kind_are_constants_that_are_held_once(load):
    module, ids = Weights(), torch.tensor([1, 299])
    expected, model = module(ids), load(export(module, (ids,)))
    module.table.weight.data.zero_()
    compiled = xlapy.compile(model, BACKEND)
    torch.testing.assert_close(
        torch.tensor(np.asarray(compiled(ids)[0])), expected[0], atol=1e-4, rtol=1e-5
    )
    assert_same(compiled(ids)[1:], expected[1:])
    nodes = [node for _ in range(2) for node in model.specialize().main.nodes]
    arrays = [x.op.value for x in nodes if isinstance(x.op, ops.Constant)]
    tables = [each for each in arrays if each.size == 300 * 64]
    assert len({id(owner_of(each)) for each in tables}) == 1 and is_frozen(tables[0])
    with pytest.raises(CheckError, match="300"):
        compiled(torch.tensor([1, 300]))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("cache", torch.zeros(2, 3))

    def forward(self, x, total):
        self.cache[1] += x[0]
        total.mul_(2)
        return self.norm(x) + self.cache.sum(0)


@pytest.mark.parametrize("is_functional", [False, True])
def test_what_a_program_writes_to_is_an_input_and_an_output(load, is_functional):
    module, x, total = Stateful(), torch.randn(4, 3), torch.ones(2)
    program = export(module, (x, total))
    compiled = xlapy.compile(
        load(program.run_decompositions() if is_functional else program), BACKEND
    )
    state = {name: each.clone() for name, each in module.named_buffers()} | {"total": total.clone()}
    assert {each.name for each in compiled.signature.inputs} == {"x", *state}
    for _ in range(2):
        y, *updates = compiled(x=x, **state)
        names = (each.removesuffix(".next") for each in compiled.signature.output_names[1:])
        state = dict(zip(names, updates))
        assert_same([y], module(x, total))
        expected = dict(module.named_buffers(), total=total)
        assert_same([state[name] for name in expected], expected)


def test_writing_to_memory_that_another_buffer_shares_is_refused(saved):
    module = Stateful()
    module.norm.running_mean = module.cache[1]
    with pytest.raises(UnsupportedError, match="whose memory another weight shares"):
        saved(export(module, (torch.ones(4, 3), torch.ones(2))))


def test_regions_and_control_flow(load):
    def function(x, steps):
        with torch.no_grad():
            doubled = x * 2
        with torch.autocast("cpu", torch.bfloat16), torch.autocast("cuda", enabled=False):
            product = x @ x
        chosen = torch.cond(x.sum() > 0, lambda a: a + doubled, lambda a: a * 3, (x,))
        start = (steps.new_zeros(()), x.clone())
        looped = while_loop(lambda i, a: i < steps, lambda i, a: (i + 1, a + doubled), start)
        sums = scan(lambda a, b: (a + b, a * b), x.new_zeros(2), x)
        return product, chosen, looped, sums, torch.vmap(torch.sum)(x)

    x = torch.tensor([[1.0, 2], [3, 4]])
    program = export(Function(function), (x, torch.tensor(2)))
    compiled, eager = xlapy.compile(load(program), BACKEND), program.module()
    with torch.autocast("cpu", torch.float16), torch.inference_mode():
        assert load(program).signature == compiled.signature
    for inputs in ((x, torch.tensor(3)), (-x, torch.tensor(0))):
        assert_same(compiled(*inputs), eager(*inputs))


@pytest.mark.parametrize("dtypes", [(torch.float64, torch.float32), (torch.float32, torch.float16)])
def test_the_default_type_is_the_exporters(load, dtypes):
    module, x = Function(lambda x: x / 3 + torch.full((2,), 0.1)), torch.tensor([1, 2])
    with default_dtype(dtypes[0]):
        program, expected = export(module, (x,)), module(x)
    with default_dtype(dtypes[1]):
        (result,) = xlapy.compile(load(program), BACKEND)(x)
    torch.testing.assert_close(torch.tensor(np.asarray(result)), expected, rtol=0, atol=0)


def test_sizes_from_data_and_their_assertions(saved):
    def function(x, limit):
        count = limit.item()
        torch._check(count >= 0)
        torch._check(count <= 4)
        return x[x > 0] * 2, x[:count]

    x = torch.tensor([1.0, -2, 3, -4, 5])
    compiled = xlapy.compile(saved(export(Function(function), (x, torch.tensor(2)))), BACKEND)
    for inputs in ((x, torch.tensor(2)), (-x, torch.tensor(4)), (-x.abs(), torch.tensor(0))):
        assert_same(compiled(*inputs), function(*inputs))
    with pytest.raises(XlapyError, match="<= 4"):
        compiled(x, torch.tensor(5))


def test_an_input_may_have_another_layout_than_the_example(saved):
    module = Function(lambda x: x.permute(0, 2, 3, 1).view(-1) + 1)
    x = torch.randn(2, 3, 4, 5)
    last = x.contiguous(memory_format=torch.channels_last)
    assert_same(xlapy.compile(saved(export(module, (last,))), BACKEND)(x), module(last))


def test_nodes_name_their_module_and_line(load):
    class Block(nn.Module):
        def forward(self, x):
            return x.tanh()

    line = inspect.getsourcelines(Block.forward)[1] + 1
    model = load(export(nn.Sequential(nn.Identity(), nn.Sequential(Block())), (torch.ones(2),)))
    (place,) = {node.location for node in model.specialize().main.nodes}
    assert (place.file, place.line, place.name) == (__file__, line, "1.0")


def test_unsupported_ops_are_listed_in_one_message(load):
    with torch.library._scoped_library("acme", "FRAGMENT") as library:
        for name in ("first", "second"):
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, torch.clone, "CompositeExplicitAutograd")

        def forward(x):
            return torch.ops.acme.second(torch.ops.acme.first(x)) + torch.ops.aten._foobar(x)

        with pytest.raises(UnsupportedError) as caught:
            load(export(Function(forward), (torch.ones(2),)))
    for op in ("acme.first", "acme.second", "aten._foobar"):
        assert f"{op}.default: {__file__}:" in str(caught.value)


def test_a_module_is_refused_with_what_to_do():
    with pytest.raises(XlapyError, match=r"pass torch\.export\.export\(model"):
        xlapy.compile(nn.ReLU())


def test_xlapy_imports_no_torch_and_says_when_it_needs_it(tmp_path):
    torch.export.save(export(nn.ReLU(), (torch.ones(2),)), path := tmp_path / "model.pt2")
    code = "import sys, xlapy; assert 'torch' not in sys.modules; sys.modules['torch'] = None\n"
    code += "try: xlapy.load(sys.argv[1])\nexcept xlapy.XlapyError as error: print(error)"
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert "pip install 'xlapy[torch]'" in done.stdout, done.stderr
