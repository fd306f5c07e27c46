import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from xlapy.serving.protocol.json_tensors import to_array, write_outputs
from xlapy.serving.protocol.json_text import MAX_NESTING, NestingGuard
from xlapy.serving.servables.interface import STRING
from xlapy.serving.status import ServingError

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.integers(MAX_NESTING - 1, MAX_NESTING + 1), st.text('[]{}"\\a'), st.integers(1, 70))
def test_nesting_ignores_strings_however_the_text_is_cut(depth, noise, step):
    document = noise
    for level in range(depth):
        document = [noise, document] if level % 2 else {noise: document}
    text, guard = json.dumps(document).encode(), NestingGuard()

    def feed():
        for start in range(0, len(text), step):
            guard.feed(text[start : start + step], is_last=start + step >= len(text))

    if depth > MAX_NESTING:
        with pytest.raises(ServingError, match="nested deeper"):
            feed()
    else:
        feed()


DTYPES = st.sampled_from(["?", "i1", "i8", "u2", "u8", "f2", "f4", "f8"]).map(np.dtype)


@seeded
@given(arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0)))
def test_an_array_survives_json_exactly(array):
    text = b"".join(write_outputs({"y": array}, as_rows=False))
    np.testing.assert_array_equal(
        to_array("y", json.loads(text)["outputs"], array.dtype), array, strict=True
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.float8_e5m2])
def test_narrow_types_are_plain_numbers(dtype):
    array = to_array("x", [1, -2], np.dtype(dtype))
    assert json.loads(b"".join(write_outputs({"y": array}, True))) == {"predictions": [1, -2]}


def test_a_name_that_ends_in_bytes_is_sent_as_base64():
    outputs = {
        "text": np.array([b"hi", b"\xfe"], STRING),
        "raw_bytes": np.array([b"hi"] * 2, STRING),
    }
    texts = "hi", {"b64": "/g=="}
    expected = {"predictions": [{"text": x, "raw_bytes": {"b64": "aGk="}} for x in texts]}
    assert json.loads(b"".join(write_outputs(outputs, as_rows=True))) == expected


@pytest.mark.parametrize("other", [np.zeros(()), np.zeros(3)])
def test_rows_need_one_leading_size(other):
    with pytest.raises(ServingError, match="Tensor name: b"):
        list(write_outputs({"a": np.zeros(2), "b": other}, as_rows=True))
