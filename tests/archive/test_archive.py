from pathlib import Path

import attrs
import numpy as np
import pytest
from attrs import field, frozen

from tests.support.programs import tangled_function
from xlapy import backend, codegen, instructions, ir, kernels, passes
from xlapy.archive import container, version_1
from xlapy.archive.encoding import Decoder, _ir_classes, _tag
from xlapy.backend import ArchiveError, UnsupportedError, pack, unpack
from xlapy.ir import BF16, TensorType, ops
from xlapy.kernels import tile_work
from xlapy.runtime import model_file


@frozen
class Step:
    size: int


def test_values_and_graphs_come_back_equal():
    plain = (None, True, 2**70, "é", b"\0", {(1, 2): frozenset({3})}, TensorType((2,), BF16))
    value = (*plain, float("-inf"), Step(3), *map(tangled_function, range(5)))
    assert unpack(pack(value), [Step]) == value


def test_equal_arrays_are_stored_once_and_come_back_aligned_and_read_only():
    weights = np.arange(10_000, dtype=np.float32)
    data = pack([weights, weights.copy(), weights.astype(">f4"), weights[:0]])
    assert len(data) < 1.05 * weights.nbytes
    *copies, empty = unpack(data)
    assert empty.shape == (0,)
    for each in copies:
        np.testing.assert_array_equal(each, weights, strict=True)
        assert not each.flags.writeable and each.ctypes.data % 64 == 0


def test_every_truncation_and_every_changed_byte_is_refused():
    data = pack(("name", np.arange(5), b"code"))
    for at in range(len(data)):
        with pytest.raises(ArchiveError, match="truncated"):
            unpack(data[:at])
        with pytest.raises(ArchiveError):
            unpack(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


def test_only_known_classes_are_made():
    with pytest.raises(ArchiveError, match="Step"):
        unpack(pack(Step(1)))
    with pytest.raises(UnsupportedError, match="cannot be serialised"):
        pack(print)


def vendor_class(module, name="Step", /, **fields):
    kind = attrs.make_class(name, fields, frozen=True)
    kind.__module__ = module
    return kind


def test_a_class_may_move_and_its_fields_may_be_reordered_or_added():
    old = vendor_class("acme.steps", size=field(), name=field())
    new = vendor_class("acme_v2.plan", name=field(), bank=field(default=7), size=field(default=0))
    assert unpack(pack([old(3, "a")]), [new]) == (new(name="a", bank=7, size=3),)
    with pytest.raises(ArchiveError, match="unknown field 'bank'"):
        unpack(pack(new("a")), [old])


def test_a_renamed_class_keeps_its_stored_name():
    @frozen
    class Stage:
        stored_as = "Step"
        size: int

    assert unpack(pack(Step(3)), [Stage]) == Stage(3)


def test_classes_of_one_name_stay_apart():
    kinds = [vendor_class(module, "Reshape", shape=field()) for module in ("acme.a", "acme.b")]
    value = (kinds[1](1), ops.Reshape((2,)), kinds[0](3))
    assert unpack(pack(value), kinds) == value


def test_nested_classes_of_one_name_stay_apart():
    kinds = [vendor_class("acme", "Config", size=field()) for _ in range(2)]
    kinds[0].__qualname__, kinds[1].__qualname__ = "Conv.Config", "Pool.Config"
    value = (kinds[0](1), kinds[1](2))
    assert unpack(pack(value), kinds) == value
    assert from_version_1([{"acme.Conv.Config": [1]}, {"acme.Pool.Config": [2]}], *kinds) == value


def from_version_1(tree, *classes):
    decoder = Decoder(None, classes)
    return decoder.decode(version_1.migrate(tree, decoder.fields_of))


def test_no_two_classes_that_a_plugin_may_pack_have_one_tag():
    modules = backend, codegen, instructions, ir, kernels, passes
    members = [getattr(module, name) for module in modules for name in module.__all__]
    members += [*vars(tile_work).values(), *_ir_classes().values()]
    classes = {each for each in members if isinstance(each, type) and attrs.has(each)}
    assert len(set(map(_tag, classes))) == len(classes)


def test_the_toolkits_classes_in_a_plugins_old_file():
    element = {"element": "bf16"}
    tree = [
        {
            "xlapy.instructions.layout.Layout": [
                {"xlapy.ir.types.TensorType": [[4, 4], element]},
                2,
                4,
            ]
        },
        {"xlapy.kernels.routine.Variable": [element, 8]},
        {"xlapy.kernels.tile_work.Load": [[2], None, None]},
    ]
    layout, variable, load = from_version_1(
        tree, instructions.Layout, kernels.routine.Variable, kernels.routine.Load, tile_work.Load
    )
    assert layout == instructions.Layout(TensorType((4, 4), BF16), 2, 4)
    assert (variable.lanes, load) == (8, tile_work.Load((2,), None, None))


def test_a_newer_format_says_which_xlapy_it_needs(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(container, "FORMAT_VERSION", 3)
        later.setattr(container, "_FIRST_READER", b"0.7.0")
        data = pack(1)
    with pytest.raises(ArchiveError, match=r"format version is 3.*needs xlapy 0\.7\.0 or later"):
        unpack(data)


def test_every_class_that_was_ever_stored_still_reads_its_fields():
    """A rename needs `stored_as`, and a new field needs a default."""
    decoder = Decoder(None, model_file._CLASSES)
    for line in Path(__file__).with_name("stored_fields.txt").read_text().splitlines():
        tag, *stored = line.split()
        today = decoder.fields_of(tag) or []
        assert set(stored) <= set(today), tag
        added = set(today) - set(stored)
        fields = attrs.fields(decoder._class(tag)) if added else ()
        assert all(x.default is not attrs.NOTHING for x in fields if x.alias in added), tag
