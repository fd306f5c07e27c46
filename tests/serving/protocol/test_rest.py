import gzip
import json
import math
import socket

import pytest

from tests.support.serving import adder, identity, monitoring, publish, serve

LIMIT = 100_000
ROW = [1, 2, 3]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    publish(root / "add", 1, adder(1))
    publish(root / "add", 2, adder(2))
    publish(root / "pair", 7, identity(a="?x2xi8", b="?xi1"))
    publish(root / "one", 1, identity(v="?xf32"))
    publish(root / "scalar", 1, identity(v="f64"))
    publish(root / "table", 1, "cat,chat\ncafé,þ\n", "words.csv")
    others = "".join(
        f"config {{ name: '{name}' base_path: '{root / name}' }}"
        for name in ("pair", "one", "scalar", "table")
    )
    (root / "models.txt").write_text(f"""model_config_list {{
      config {{
        name: "add" base_path: "{root}/add" model_platform: "tensorflow"
        model_version_policy {{ all {{}} }}
        version_labels {{ key: "stable one" value: 1 }}
      }}
      {others}
    }}""")
    flags = {"max_request_bytes": LIMIT, "rest_api_enable_cors_support": True, **monitoring(root)}
    with serve(model_config_file=root / "models.txt", **flags) as client:
        yield client


def test_status(client):
    fine = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    both = [{"version": "2", **fine}, {"version": "1", **fine}]
    assert client.rest("add") == (200, {"model_version_status": both})
    for path in ("add/versions/1", "add/labels/stable%20one"):
        assert client.rest(path) == (200, {"model_version_status": both[1:]})


def test_metadata(client):
    _, reply = client.rest("add/metadata")
    assert reply["model_spec"] == {"name": "add", "signature_name": "", "version": "2"}
    signature = reply["metadata"]["signature_def"]["signature_def"]["serving_default"]
    dims = [{"size": "-1", "name": ""}, {"size": "3", "name": ""}]
    shape = {"dim": dims, "unknown_rank": False}
    assert signature["inputs"] == {"x": {"dtype": "DT_FLOAT", "tensor_shape": shape, "name": "x:0"}}
    assert signature["method_name"] == "tensorflow/serving/predict"


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("add:predict", {"instances": [ROW]}, {"predictions": [[3, 4, 5]]}),
        ("add/versions/1:PREDICT", {"instances": [{"x": ROW}]}, {"predictions": [[2, 3, 4]]}),
        ("add/labels/stable%20one:predict", {"inputs": [ROW]}, {"outputs": [[2, 3, 4]]}),
        (
            "add:predict?unused=1",
            {"signature_name": "serving_default", "inputs": {"x": [ROW]}},
            {"outputs": [[3, 4, 5]]},
        ),
        (
            "pair:predict",
            {"instances": [{"a": [1, -128], "b": True}, {"b": False, "a": [3, 127]}]},
            {
                "predictions": [
                    {"output0": [1, -128], "output1": True},
                    {"output0": [3, 127], "output1": False},
                ]
            },
        ),
        (
            "pair:predict",
            {"inputs": {"a": [[1, 2]], "b": [True, False]}},
            {"outputs": {"output0": [[1, 2]], "output1": [True, False]}},
        ),
        ("add:predict", {"inputs": {"x": [ROW], "id": None}}, {"outputs": [[3, 4, 5]]}),
        ("one:predict", {"inputs": []}, {"outputs": []}),
        ("one:predict", {"instances": [0.1, 1e-45]}, {"predictions": [0.1, 1e-45]}),
        ("scalar:predict", {"inputs": 0.1}, {"outputs": 0.1}),
        (
            "table:predict",
            {"inputs": ["cat", {"b64": "Y2Fmw6k="}, "dog"]},
            {"outputs": {"values": ["chat", "þ", ""], "found": [True, True, False]}},
        ),
        (
            "add:classify",
            {"examples": [{"x": [0, 1, 2], "unused": "text"}, {}], "context": {"x": ROW}},
            {"results": [[["", 2], ["", 3], ["", 4]], [["", 3], ["", 4], ["", 5]]]},
        ),
        ("one:regress", {"examples": [{"v": 1.5}, {"v": [2]}]}, {"results": [1.5, 2]}),
    ],
)
def test_replies(client, path, body, expected):
    assert client.rest(path, body) == (200, expected)


def test_nan_and_infinity_are_bare_both_ways(client):
    body = '{"instances": [NaN, Infinity, -Infinity, -0.0, 1e39]}'
    status, text = client.raw("POST", "/v1/models/one:predict", body)
    assert (status, text) == (200, b'{"predictions":[NaN,Infinity,-Infinity,-0.0,Infinity]}')
    assert math.isnan(client.rest("scalar:predict", '{"inputs": NaN}')[1]["outputs"])


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("nope", None, 404, "Could not find any versions of model nope"),
        ("add/versions/3", None, 404, "Could not find version 3 of model add"),
        ("nope/metadata", None, 404, "Servable not found for request: Latest(nope)"),
        ("add/versions/3:predict", {"inputs": [ROW]}, 404, "Specific(add, 3)"),
        ("add/labels/new:predict", {"inputs": [ROW]}, 400, "Unrecognized servable version label"),
        ("add/versions/" + "9" * 5000, None, 400, "Failed to convert version"),
        ("add:predict", None, 400, "Malformed request: GET"),
        ("add:guess", {}, 400, "Malformed request: POST"),
        ("add:predict", "", 400, "The document is empty"),
        ("add:predict", '{"instances": [1,', 400, "JSON Parse error"),
        ("add:predict", b'{"instances": "\xff"}', 400, "JSON Parse error"),
        ("add:predict", "[1]", 400, "Is not object"),
        ("add:predict", {}, 400, "Missing 'inputs' or 'instances' key"),
        ("add:predict", {"inputs": [], "instances": []}, 400, "only one of"),
        ("add:predict", {"instances": []}, 400, "No values in 'instances'"),
        ("add:predict", {"instances": 3}, 400, "to be a list"),
        ("add:predict", {"instances": [ROW, [1]]}, 400, "ragged"),
        ("add:predict", {"instances": [ROW, 1]}, 400, "ragged"),
        ("add:predict", {"instances": [[1, 2, [3]]]}, 400, "Type: Array"),
        ("add:predict", {"instances": [[1, 2]]}, 400, "must be float32[?,3], not float32[1,2]"),
        ("add:predict", {"instances": [[1, 2, "3"]]}, 400, "is not of expected type: float"),
        ("add:predict", {"instances": [[1, 2, None]]}, 400, "Type: Null"),
        ("add:predict", {"instances": [[1, 2, True]]}, 400, "Type: Boolean"),
        ("add:predict", {"instances": [{"y": ROW}]}, 400, "must be equal to: x"),
        ("add:predict", {"instances": [{"x": ROW}, ROW]}, 400, "Expecting object"),
        ("add:predict", {"inputs": {"y": [ROW]}}, 400, "Missing named input: x"),
        ("add:predict", {"instances": [{"x": ROW, "y": 1}]}, 400, "must be equal to: x"),
        ("add:predict", {"inputs": [ROW], "signature_name": "\ud800"}, 400, "\\ud800"),
        ("add:predict", {"inputs": [ROW], "signature_name": "s"}, 400, '"s" not found'),
        ("add:predict", {"inputs": [ROW], "signature_name": 1}, 400, "must be a string"),
        ("add:predict", {"inputs": [[1, 2, 10**400]]}, 400, "out of range"),
        ("pair:predict", {"instances": [[1, 2]]}, 400, "named inputs {a,b}"),
        ("pair:predict", {"inputs": {"a": [[1, 128]], "b": []}}, 400, "128 is out of range"),
        ("pair:predict", {"inputs": {"a": [[1, 1.5]], "b": []}}, 400, "expected type: int8"),
        ("table:predict", {"inputs": [{"b64": "!"}]}, 400, "unable to decode"),
        ("table:predict", {"inputs": [1]}, 400, "expected type: string"),
        ("add:classify", {"instances": []}, 400, "'examples' is expected"),
        ("add:classify", {"examples": []}, 400, "no examples"),
        ("add:classify", {"examples": [{}]}, 400, "lacks the feature 'x'"),
        ("add:classify", {"examples": [{"x": [1]}]}, 400, "do not make a row"),
        ("add:regress", {"examples": [{"x": ROW}]}, 400, "regress needs an output of shape"),
        ("one:classify", {"examples": [{"v": 1}]}, 400, "classify needs scores"),
        ("add:predict", '{"inputs":' + "[" * 5000, 400, "nested deeper than 32"),
        ("add:predict", " " * (LIMIT + 1), 413, "--max_request_bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(client, path, body, status, cause):
    found, reply = client.rest(path, body)
    assert (found, list(reply)) == (status, ["error"])
    assert cause in reply["error"]
    assert client.predict("add", [ROW]) == [[3, 4, 5]]


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (b"Content-Length: 9999999999\r\n\r\n", b"413"),
        (b"Transfer-Encoding: chunked\r\n\r\nfffffff\r\n" + b" " * (LIMIT + 1), b"413"),
        (b"Content-Length: 9999\r\n\r\n" + b"[" * 33, b"400"),
    ],
    ids=["declared", "chunked", "nested"],
)
def test_limits_are_enforced_before_the_body_is_whole(client, rest, status):
    with socket.create_connection(("127.0.0.1", client.rest_port), timeout=60) as connection:
        connection.sendall(b"POST /v1/models/add:predict HTTP/1.1\r\nHost: x\r\n" + rest)
        assert connection.recv(100).split()[1] == status


def test_endless_headers_are_cut_off(client):
    with socket.create_connection(("127.0.0.1", client.rest_port), timeout=60) as connection:
        connection.sendall(b"GET /v1/models/add HTTP/1.1\r\nLong: ")
        with pytest.raises(ConnectionError):
            for _ in range(100):
                connection.sendall(b"x" * (1 << 20))


@pytest.mark.parametrize("connection", ["Upgrade, HTTP2-Settings", "Upgrade, close"])
def test_an_offer_of_http_2_is_declined_and_the_request_answered(client, connection):
    offer = {"Connection": connection, "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    text = json.dumps({"inputs": [ROW]}).encode()
    with client.another() as own:
        for body in (text, iter([text[:5], text[5:]]), text):
            reply = own.raw("POST", "/v1/models/add:predict", body, offer)
            assert reply == (200, b'{"outputs":[[3.0,4.0,5.0]]}')
            if "close" in connection:
                own.http.close()  # As it said that it would. The next request connects again.
        assert own.raw("GET", "/v1/models/add", None, offer)[0] == 200


def test_a_gzip_body_is_limited_by_its_full_size(client):
    def send(data):
        return client.raw("POST", "/v1/models/add:predict", data, {"Content-Encoding": "gzip"})[0]

    text = json.dumps({"inputs": [ROW]}).encode()
    assert send(gzip.compress(text)) == 200
    assert send(gzip.compress(text + b" " * LIMIT)) == 413
    assert send(text) == 400


def test_cors(client):
    client.http.request("OPTIONS", "/v1/models/add:predict")
    reply = client.http.getresponse()
    assert (reply.status, reply.read()) == (200, b"")
    assert reply.headers["Access-Control-Allow-Origin"] == "*"


def test_metrics_count_requests_but_not_unknown_names(client):
    good = 'xlapy_requests_total{method="predict",model="add",protocol="rest",status="OK"}'
    before = client.metric(good)
    client.predict("add", [ROW])
    client.rest("stranger")
    assert client.metric(good) == before + 1
    assert client.metric('xlapy_version_state{model="add",state="AVAILABLE"') == 2
    page = client.raw("GET", "/metrics")[1].decode()
    assert "stranger" not in page
    for name in ("request_seconds_bucket", "queue_depth", "device_memory_bytes"):
        assert f"\nxlapy_{name}{{" in page
