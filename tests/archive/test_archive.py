import numpy as np
import pytest
from attrs import frozen

from tests.support.programs import tangled_function
from xlapy.backend import ArchiveError, UnsupportedError, pack, unpack
from xlapy.ir import BF16, TensorType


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
