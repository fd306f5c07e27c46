"""Files that are damaged, hostile or of another kind are refused, and nothing in them runs."""

import ast
import builtins
import json
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import sympy
import torch
from torch import nn
from torch.export import Dim, export
from torch.export.pt2_archive._package import package_pt2

import xlapy
from tests.support.cli import refusal
from xlapy.errors import XlapyError

pytestmark = pytest.mark.integration

GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
EXPORT_LINE = "torch.export.save(torch.export.export("
X = np.float32([[1, 2, 3], [4, 5, 6]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([1.0, 2, 3]))

    def forward(self, x):
        return torch.div(x * self.scale, 2, rounding_mode="floor")


@pytest.fixture(scope="module")
def program():
    return export(Model(), (torch.tensor(X),), dynamic_shapes=({0: Dim("batch")},))


@pytest.fixture(scope="module")
def original(program, tmp_path_factory):
    torch.export.save(program, path := tmp_path_factory.mktemp("original") / "model.pt2")
    return path


@pytest.fixture
def members(original):
    """JSON is parsed, to be edited."""
    with zipfile.ZipFile(original) as archive:
        held = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return {name: json.loads(x) if name.endswith(".json") else x for name, x in held.items()}


@pytest.fixture
def written(members, tmp_path):
    def written():
        with zipfile.ZipFile(path := tmp_path / "edited.pt2", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, each in members.items():
                archive.writestr(f"other/{name}", each if type(each) is bytes else json.dumps(each))
        return path

    return written


def assert_works(path, signature=None):
    (y,) = xlapy.compile(xlapy.load(path, signature), "reference")(X)
    np.testing.assert_array_equal(np.asarray(y), X * [1, 2, 3] // 2)


def edit(members, place, value):
    *above, last = place
    for key in above:
        members = members[key]
    members[last] = value


NODE = (GRAPH, "graph_module", "graph", "nodes", 1)
SIZE = (GRAPH, "graph_module", "graph", "tensor_values", "x", "sizes", 0, "as_expr", "expr_str")
SCALE = (WEIGHTS, "config", "scale")
CODE = "__import__('pathlib').Path('ran').touch()"
NUMBERS = [{"name": "a", "arg": {"as_int": 9}}, {"name": "b", "arg": {"as_int": 9**15}}]
POWER = {"target": "_operator.pow", "inputs": NUMBERS, "outputs": [{"as_tensor": {"name": "div"}}]}


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ((*SCALE, "use_pickle"), True, "'scale' needs pickle"),
        (("data/constants/model.pt",), b"", "its constants need pickle"),
        ((GRAPH, "schema_version", "major"), 9, r"schema 9\.\d+, which is newer"),
        ((GRAPH, "schema_version", "minor"), 999, r"schema 8\.999, which is newer"),
        ((GRAPH, "schema_version", "major"), 7, "which is older"),
        (("archive_version",), b"1", "version 1, which is newer"),
        (("byteorder",), b"big", "big-endian"),
        ((GRAPH,), b'{"graph_module": ', "model.json is not JSON"),
        pytest.param((GRAPH,), b"[" * 100_000, "nests too deeply", id="deep"),
        ((GRAPH, "graph_module"), {}, "damaged: 'graph' is missing"),
        (("data/weights/weight_0",), bytes(8), r"'scale', f32\[3\], lies beyond its 8 bytes"),
        (("data/weights/weight_0",), b"", "has no data"),
        ((*SCALE, "path_name"), "../../outside", "it has no data/weights/../../outside"),
        ((*SCALE, "tensor_meta", "strides", 0), {"as_int": -1}, "damaged|negative"),
        ((*SCALE, "tensor_meta", "storage_offset"), {"as_int": 1}, "lies beyond"),
        ((*SCALE, "tensor_meta", "dtype"), 99, "element type 99 is not known"),
        ((*SCALE, "tensor_meta", "sizes", 0), {"as_int": 2}, "in aten.mul.Tensor, at .*files.py"),
        (SIZE, CODE, "is not arithmetic that xlapy reads"),
        (SIZE, "Pow(Integer(9), Pow(Integer(9), Integer(9)))", "beyond 64 bits"),
        ((GRAPH, "guards_code"), [CODE], "is not one that xlapy reads"),
        ((GRAPH, "guards_code"), ["9 ** 9 ** 9 ** 9 > 0"], "beyond 64 bits"),
        (NODE, POWER, "beyond 64 bits"),
        ((*NODE, "inputs", 2, "name"), f"x={CODE}, y", "has no argument"),
        ((*NODE, "inputs", 0, "arg"), {"as_tensor": {"name": CODE}}, "nothing defines"),
        ((*NODE, "inputs", 0, "arg"), {"as_operator": "torch.load"}, "kind 'as_operator'"),
        *[
            ((*NODE, "target"), each, f"not supported:\n  {each.removeprefix('torch.ops.')}")
            for each in (
                "torch.os.system",
                "torch.load",
                "_operator.attrgetter",
                "torch.ops.aten.from_file.default",
                "torch.ops.aten.save.default",
                "torch.ops.aten._print.default",
                "torch.ops.higher_order.print",
                "torch.ops.aten.not_yet_invented.default",
            )
        ],
    ],
)
def test_an_edited_file_is_refused(members, written, monkeypatch, tmp_path, place, value, message):
    monkeypatch.chdir(tmp_path)
    edit(members, place, value)
    with pytest.raises(XlapyError, match=f"(?s)edited.pt2: .*({message})"):
        xlapy.load(written())
    assert not (tmp_path / "ran").exists()


def test_nothing_is_unpickled_and_no_name_becomes_code(members, written, monkeypatch):
    """The names are hostile, and the members that PyTorch would unpickle are garbage."""
    text = json.dumps(members[GRAPH]).replace('"mul"', json.dumps(f"mul = {CODE}"))
    members[GRAPH] = json.loads(text.replace('"x"', json.dumps(f"x={CODE}")))
    trace = f'File "a\\"\n{CODE}\n", line 1, in forward\n{CODE}'
    edit(members, (*NODE, "metadata"), {"stack_trace": trace, "nn_module_stack": f"a,\n{CODE},c"})
    members["data/sample_inputs/model.pt"] = b"garbage"
    real_compile, sources = builtins.compile, []

    def watched_compile(source, name, mode, flags=0, *rest, **options):
        sources.append("" if flags & ast.PyCF_ONLY_AST else str(source))
        return real_compile(source, name, mode, flags, *rest, **options)

    monkeypatch.setattr(builtins, "compile", watched_compile)
    for owner, name in (
        (pickle, "loads"),
        (torch, "load"),
        (sympy.parsing.sympy_parser, "eval_expr"),
    ):
        monkeypatch.setattr(owner, name, pytest.fail)
    assert_works(written())
    assert any("def forward" in each for each in sources)
    assert not any("touch()" in each for each in sources)


def test_any_value_in_the_json_may_be_wrong(members, written):
    def places(value, above):
        yield above, value
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                yield from places(value[key], (*above, key))

    choose = random.Random(0)
    every = [each for name in (GRAPH, WEIGHTS) for each in places(members[name], (name,))]
    for place, value in every if os.environ.get("XLAPY_FULL") == "1" else choose.sample(every, 25):
        edit(members, place, choose.choice([None, -1, 2**70, 1.5, "", "x", [], [0], {}, True]))
        try:
            xlapy.compile(xlapy.load(written()), "reference")(X)
        except XlapyError as error:
            assert str(error)
        edit(members, place, value)


def test_a_truncated_or_corrupt_file_is_refused(original, tmp_path):
    data, path = original.read_bytes(), tmp_path / "model.pt2"
    for length in (0, 3, 100, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        assert "truncated" in refusal("inspect", path)
    path.write_bytes(data.replace(np.float32([1, 2, 3]).tobytes(), np.float32([1, 2, 4]).tobytes()))
    assert "it is damaged: Bad CRC-32" in refusal("inspect", path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal("inspect", path)


def test_a_file_is_known_by_its_contents(original, tmp_path):
    for name in ("MODEL.PT2", "model.pt", "model"):
        (tmp_path / name).write_bytes(original.read_bytes())
        assert_works(tmp_path / name)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["model.pt", "MODEL.PTH", "model.pt2", "pytorch_model.bin"])
def test_checkpoints_are_refused_with_the_line_that_exports_them(name, tmp_path):
    path, module = tmp_path / name, nn.Linear(2, 2)
    for is_zip in (True, False):
        torch.save(module.state_dict(), path, _use_new_zipfile_serialization=is_zip)
        message = refusal("run", path)
        assert "is a PyTorch checkpoint" in message and EXPORT_LINE in message
    torch.jit.trace(module, torch.ones(2)).save(path)
    message = refusal("run", path)
    assert "is a TorchScript file" in message and EXPORT_LINE in message


def test_an_aotinductor_package_is_refused(members, written):
    del members[GRAPH]
    members["data/aotinductor/model/model.so"] = b"\x7fELF"
    assert "AOTInductor package" in refusal("inspect", written())


def test_a_signature_picks_one_of_several_programs(program, tmp_path):
    other, path = export(nn.ReLU(), (torch.ones(2),)), tmp_path / "two.pt2"
    package_pt2(path, exported_programs={"encoder": other, "decoder": program})
    assert_works(path, "decoder")
    assert "its programs are decoder, encoder" in refusal("inspect", path)
