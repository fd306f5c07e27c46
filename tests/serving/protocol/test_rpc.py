import json
import shutil
import subprocess

import grpc
import ml_dtypes
import numpy as np
import pytest
from grpc import StatusCode

from tests.support.cross import needs
from tests.support.serving import PATIENCE, adder, identity, publish, serve
from xlapy.serving.protocol.messages import TYPES
from xlapy.serving.protocol.tensor_proto import fill_proto, from_proto
from xlapy.serving.servables.interface import STRING

FLOAT, INT8 = 1, 6
SPEC = {"name": "default"}
HEALTH = "grpc.health.v1.Health/Check"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    base = tmp_path_factory.mktemp("model")
    publish(base, 3, adder(3))
    with serve(model_base_path=base, max_request_bytes=10_000) as client:
        yield client


def tensor(*shape, dtype=FLOAT, **values):
    return {"dtype": dtype, "tensor_shape": {"dim": [{"size": size} for size in shape]}, **values}


def predict(client, spec=SPEC, **fields):
    inputs = fields.get("inputs", {"x": tensor(1, 3)})
    # Protobuf 5 takes no dict for a message in a map.
    fields["inputs"] = {name: TYPES["TensorProto"](**each) for name, each in inputs.items()}
    request = TYPES["PredictRequest"](model_spec=spec, **fields)
    return client.rpc("Predict", request, "PredictResponse")


@pytest.mark.parametrize("as_content", [False, True])
@pytest.mark.parametrize("dtype", [*"?bBhHiIlLefdFD", ml_dtypes.bfloat16, STRING])
def test_every_type_survives_the_wire(dtype, as_content):
    array = (
        np.array([[b"a", b""]], STRING) if dtype is STRING else np.array([[-2, 0]]).astype(dtype)
    )
    message = TYPES["TensorProto"]()
    fill_proto(message, "x", array, as_content)
    received = TYPES["TensorProto"].FromString(message.SerializeToString())
    np.testing.assert_array_equal(from_proto("x", received, 1000), array, strict=True)


def test_a_short_list_repeats_its_last_value(client):
    reply = predict(client, inputs={"x": tensor(2, 3, float_val=[1, 2])})
    assert reply.outputs["output0"].float_val == [4, 5, 5, 5, 5, 5]
    assert (reply.model_spec.version.value, reply.model_spec.signature_name) == (
        3,
        "serving_default",
    )


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"spec": {}}, "INVALID_ARGUMENT", "Missing ModelSpec"),
        ({"spec": {"name": "é" * 4000}}, "NOT_FOUND", "Latest(é"),
        ({"spec": {**SPEC, "version": {"value": 0}}}, "NOT_FOUND", "Specific(default, 0)"),
        ({"spec": {**SPEC, "version_label": "x"}}, "INVALID_ARGUMENT", "label: x"),
        ({"spec": {**SPEC, "signature_name": "x"}}, "FAILED_PRECONDITION", '"x" not found'),
        ({"inputs": {"y": tensor(1, 3)}}, "INVALID_ARGUMENT", "Missing but required: {x}"),
        ({"inputs": {"x": tensor(1, 3, dtype=INT8)}}, "INVALID_ARGUMENT", "not int8[1,3]"),
        ({"inputs": {"x": tensor(1, dtype=INT8, int_val=[300])}}, "INVALID_ARGUMENT", "not int8"),
        ({"inputs": {"x": tensor(1, 3, dtype=99)}}, "INVALID_ARGUMENT", "dtype 99"),
        ({"inputs": {"x": tensor(-1, 3)}}, "INVALID_ARGUMENT", "not fully known"),
        ({"inputs": {"x": tensor(*[1] * 99)}}, "INVALID_ARGUMENT", "dimensions"),
        ({"inputs": {"x": tensor(1, 3, tensor_content=b"1")}}, "INVALID_ARGUMENT", "needs 12"),
        ({"inputs": {"x": tensor(1, 3, float_val=[0] * 4)}}, "INVALID_ARGUMENT", "has 4 values"),
        ({"inputs": {"x": tensor(1 << 60, 3)}}, "RESOURCE_EXHAUSTED", "over the limit"),
        ({"inputs": {"x": tensor(tensor_content=bytes(20_000))}}, "RESOURCE_EXHAUSTED", "larger"),
        ({"output_filter": ["y"]}, "INVALID_ARGUMENT", "alias not found"),
        ({"output_filter": ["output0"] * 2}, "INVALID_ARGUMENT", "duplicate"),
    ],
)
def test_refusals(client, fields, code, cause):
    with pytest.raises(grpc.RpcError) as caught:
        predict(client, **fields)
    assert caught.value.code() == StatusCode[code]
    assert cause in caught.value.details()


def test_bytes_that_are_no_message_are_invalid(client):
    with pytest.raises(grpc.RpcError) as caught:
        client.rpc("Predict", b"\xff\xff", "PredictResponse")
    assert caught.value.code() == StatusCode.INVALID_ARGUMENT


def test_health(client):
    for service in ("", "ModelService", "PredictionService", "tensorflow.serving.ModelService"):
        request = TYPES["HealthCheckRequest"](service=service)
        assert client.rpc(HEALTH, request, "HealthCheckResponse").status == 1
    watch = client.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
    assert next(watch) == b"\x08\x01"
    watch.cancel()
    with pytest.raises(grpc.RpcError) as caught:
        client.rpc(HEALTH, TYPES["HealthCheckRequest"](service="other"), "HealthCheckResponse")
    assert caught.value.code() == StatusCode.NOT_FOUND


def check_health(channel):
    with channel:
        return channel.unary_unary(f"/{HEALTH}")(b"", timeout=PATIENCE)


@needs("openssl")
def test_tls_with_client_certificates_and_a_unix_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert "
        "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([shutil.which("openssl"), *command.split()], check=True, capture_output=True)
    key, cert = (tmp_path / "key").read_text(), (tmp_path / "cert").read_text()
    fields = {"server_key": key, "server_cert": cert, "custom_ca": cert, "client_verify": True}
    (tmp_path / "ssl").write_text("".join(f"{k}: {json.dumps(v)}\n" for k, v in fields.items()))
    publish(tmp_path, 1, identity(x="f32"))
    direct = [("grpc.enable_http_proxy", 0)]

    with serve(model_base_path=".", ssl_config_file="ssl") as client:

        def secure(*pems):
            credentials = grpc.ssl_channel_credentials(*[each.encode() for each in pems])
            return grpc.secure_channel(f"127.0.0.1:{client.port}", credentials, direct)

        assert check_health(secure(cert, key, cert)) == b"\x08\x01"
        for channel in (secure(cert), client.channel):
            with pytest.raises(grpc.RpcError):
                check_health(channel)

    with serve(model_base_path=".", port=0, grpc_socket_path="socket"):
        assert check_health(grpc.insecure_channel("unix:socket", direct)) == b"\x08\x01"
