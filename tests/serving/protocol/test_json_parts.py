"""A document gives the same in parts as it does whole, and a large one takes little memory."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.support.serving import identity, publish, serve, serve_command
from tests.support.texts import FULL
from xlapy.serving import SignatureDef, TensorSpec
from xlapy.serving.protocol import json_examples, json_parts, json_tensors, json_text
from xlapy.serving.protocol.json_parts import expand, parse_object
from xlapy.serving.status import ServingError

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
TEXTS = st.text('[]{},:"\\é ', max_size=12)
VALUES = st.recursive(
    st.none() | st.integers(-9, 999) | st.sampled_from([0.5, float("inf")]) | TEXTS,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=15,
)
PAIR = SignatureDef({"a": TensorSpec(np.int32), "b%": TensorSpec(np.float32)}, {})


@pytest.fixture(scope="class")
def _tiny_parts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_parts, "WHOLE_BYTES", 0)
        patch.setattr(json_parts, "WINDOWS", (5, 40))
        for module in (json_text, json_tensors):
            patch.setattr(module, "PIECE_VALUES", 6)
        yield


@pytest.mark.usefixtures("_tiny_parts")
class TestInParts:
    @seeded
    @given(VALUES, st.sampled_from([None, 3]))
    def test_any_document(self, value, indent):
        text = json.dumps({"k": value}, indent=indent, ensure_ascii=False).encode()
        assert expand(parse_object(text)) == {"k": value}

    def test_each_change_of_one_character_is_judged_as_by_the_standard_parser(self):
        text = '{"a": [[1, 2], {"b": "],"}, [3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14], 0], "c": []}'
        for at in range(len(text)):
            for new in ("", *',]}[" :'):
                changed = text[:at] + new + text[at + 1 :]
                try:
                    expected = json.loads(changed)
                except ValueError:
                    with pytest.raises(ServingError, match="JSON Parse error"):
                        parse_object(changed.encode())
                else:
                    assert expand(parse_object(changed.encode())) == expected

    @seeded
    @given(arrays.array_shapes(max_dims=4, max_side=5), st.booleans())
    def test_tensors_survive_a_reply_and_a_request(self, shape, as_rows):
        tensors = {"a": np.arange(np.prod(shape), dtype="i4").reshape(shape)}
        tensors["b%"] = np.resize(np.float32([0.1, np.nan]), shape[0])
        text = b"".join(json_tensors.write_outputs(tensors, as_rows))
        text = text.replace(b"predictions", b"instances").replace(b"outputs", b"inputs")
        for name, array in json_tensors.read_inputs(parse_object(text), PAIR).items():
            np.testing.assert_array_equal(array, tensors[name], strict=True)

    @pytest.mark.parametrize(
        ("rows", "cause"),
        [
            ([{"a": [1] * 20, "b%": 0}, {"a": [1], "b%": 0}], "ragged"),
            ([{"a": [[1] * 500] + [1] * 500, "b%": 0}], "ragged"),
            ([{"a": 1, "b%": 0}] * 9 + [{}], "element: 9 of"),
            ([{"a": [1] * 50 + [0.5], "b%": 0}], "not of expected type: int32"),
        ],
    )
    def test_a_fault_in_a_later_part(self, rows, cause):
        document = parse_object(json.dumps({"instances": rows}).encode())
        with pytest.raises(ServingError, match=cause):
            json_tensors.read_inputs(document, PAIR)

    def test_examples(self):
        request = {"examples": [{"a": [n] * 20} for n in range(9)], "context": {"b%": [0.5, 2]}}
        document = parse_object(json.dumps(request).encode())
        inputs, count = json_examples.read_examples(document, PAIR, 9 * 88)
        assert inputs["a"].tolist() == [[n] * 20 for n in range(9)]
        text = b"".join(json_examples.write_classifications({"scores": inputs["b%"]}, count))
        assert json.loads(text) == {"results": [[["", 0.5], ["", 2]]] * 9}
        with pytest.raises(ServingError, match="over the request limit"):
            json_examples.read_examples(document, PAIR, 9 * 88 - 1)

    def test_keys_are_limited(self, monkeypatch):
        monkeypatch.setattr(json_parts, "MAX_KEYS", 2)
        with pytest.raises(ServingError, match="more than 2 keys"):
            parse_object(b'{"a": {"b": 1, "c": 2}}')


def test_other_requests_are_answered_while_a_large_one_is_read(tmp_path, monkeypatch):
    reading, answered, read = threading.Event(), threading.Event(), json_tensors.read_inputs

    def hold_the_first(*arguments):
        if not reading.is_set():
            reading.set()
            answered.wait()
        return read(*arguments)

    monkeypatch.setattr(json_tensors, "read_inputs", hold_the_first)
    publish(tmp_path, 1, identity(x="?xi32"))
    rows = list(range(200_000))
    with serve(model_base_path=tmp_path) as client, ThreadPoolExecutor() as pool:
        first = pool.submit(client.predict, "default", rows)
        reading.wait()
        try:
            with client.another() as other:
                assert other.serving() == {1} and other.predict("default", rows) == rows
        finally:
            answered.set()
        assert first.result() == rows


#: The model's inputs, the key of the request, and one item of its list.
BODIES = {
    "float rows": ({"x": "?x4xf32"}, "instances", b"[0.25,1.5,-2.125,3.0]"),
    "integer column": ({"x": "?xi64"}, "inputs", b"12345"),
    "digits": ({"x": "?xi32"}, "instances", b"1"),
    "named rows": ({"output0": "?x2xi32", "output1": "?xf32"}, "instances", None),
}


def peak_bytes(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


if sys.platform == "linux":

    @pytest.mark.integration
    @pytest.mark.parametrize("form", BODIES)
    def test_a_large_body_and_its_reply_take_under_six_times_its_size(tmp_path, form):
        inputs, key, item = BODIES[form]
        item = item or b'{"output0":[1234,567],"output1":0.5}'
        items = b",".join([item] * (((60 if FULL else 12) << 20) // (len(item) + 1)))
        publish(tmp_path, 1, identity(**inputs))
        with serve_command(model_base_path=tmp_path, file_system_poll_wait_seconds=0.1) as client:
            before, body = peak_bytes(client.process.pid), b'{"%b":[%b]}' % (key.encode(), items)
            status, reply = client.raw("POST", "/v1/models/default:predict", body)
            assert status == 200 and reply.partition(b":")[2] == b"[%b]}" % items
            assert peak_bytes(client.process.pid) - before < 6 * len(body)
