"""Small models, servers on free loopback ports, and clients for them."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import grpc
import numpy as np

from xlapy.serving import ServerOptions
from xlapy.serving.ports import reserved_ports
from xlapy.serving.protocol.messages import TYPES
from xlapy.serving.protocol.tensor_proto import fill_proto, from_proto
from xlapy.serving.server import ModelServer

PATIENCE = 400


def adder(amount, shape="?x3"):
    """StableHLO for `x + amount`, where the leading size and maybe others are open."""
    rank, type_ = shape.count("x") + 1, f"tensor<{shape}xf32>"
    sizes = "".join(
        f"%d{axis} = stablehlo.get_dimension_size %x, dim = {axis} : ({type_}) -> tensor<i32>\n"
        f"%r{axis} = stablehlo.reshape %d{axis} : (tensor<i32>) -> tensor<1xi32>\n"
        for axis in range(rank)
    )
    parts = ", ".join(f"%r{axis}" for axis in range(rank))
    part_types = ", ".join(["tensor<1xi32>"] * rank)
    return f"""
    func.func @main(%x: {type_} {{xlapy.name = "x"}}) -> {type_} {{
      {sizes}
      %s = stablehlo.concatenate {parts}, dim = 0 : ({part_types}) -> tensor<{rank}xi32>
      %c = stablehlo.constant dense<{amount:.1f}> : tensor<f32>
      %b = stablehlo.dynamic_broadcast_in_dim %c, %s, dims = []
        : (tensor<f32>, tensor<{rank}xi32>) -> {type_}
      %y = stablehlo.add %x, %b : {type_}
      return %y : {type_}
    }}"""


def identity(**types):
    """StableHLO that returns its named inputs."""
    arguments = ", ".join(f'%{k}: tensor<{v}> {{xlapy.name = "{k}"}}' for k, v in types.items())
    results = ", ".join(f"tensor<{each}>" for each in types.values())
    values = ", ".join(f"%{name}" for name in types)
    return f"func.func @main({arguments}) -> ({results}) {{ return {values} : {results} }}"


def publish(base, version, content, name="model.mlir"):
    """Make a version appear whole, as a careful operator would."""
    staging = base / f"staging{version}"
    staging.mkdir(parents=True)
    (staging / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return staging.rename(base / str(version))


def rewrite(file, text):
    """In one step, so that no poll sees it empty."""
    (staging := file.parents[1] / "staging").write_text(text)
    staging.replace(file)


def withdraw(base, version):
    shutil.rmtree((base / str(version)).rename(base / "withdrawn"))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


class Client:
    """One connection of each protocol."""

    def __init__(self, port, rest_port):
        self.port, self.rest_port = port, rest_port
        self.http = http.client.HTTPConnection("127.0.0.1", rest_port, timeout=PATIENCE)
        self.channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])

    def another(self):
        return contextlib.closing(Client(self.port, self.rest_port))

    def close(self):
        self.http.close()
        self.channel.close()

    def raw(self, verb, path, body=None, headers=None):
        self.http.request(verb, path, body, headers or {})
        reply = self.http.getresponse()
        return reply.status, reply.read()

    def rest(self, path, body=None):
        """The status and the JSON of the reply to `/v1/models/PATH`."""
        text = json.dumps(body) if isinstance(body, dict) else body
        status, data = self.raw("GET" if body is None else "POST", f"/v1/models/{path}", text)
        return status, json.loads(data)

    def predict(self, model, rows):
        status, reply = self.rest(f"{model}:predict", {"instances": np.asarray(rows).tolist()})
        assert status == 200, reply
        return reply["predictions"]

    def states(self, model="default"):
        entries = self.rest(model)[1].get("model_version_status", [])
        return {int(each["version"]): each["state"] for each in entries}

    def serving(self, model="default"):
        return {version for version, state in self.states(model).items() if state == "AVAILABLE"}

    def metric(self, prefix):
        """The sum of the samples whose lines start so."""
        lines = self.raw("GET", "/metrics")[1].decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(prefix))

    def rpc(self, method, request, reply_type):
        service = "" if "/" in method else "tensorflow.serving.PredictionService/"
        call = self.channel.unary_unary(f"/{service}{method}")
        data = request if isinstance(request, bytes) else request.SerializeToString()
        return TYPES[reply_type].FromString(call(data, timeout=PATIENCE))

    def predict_rpc(self, spec, **inputs):
        """The version that answered, and its outputs."""
        request = TYPES["PredictRequest"](model_spec=spec)
        for name, array in inputs.items():
            fill_proto(request.inputs[name], name, array, as_content=True)
        reply = self.rpc("Predict", request, "PredictResponse")
        outputs = {name: from_proto(name, each, 1 << 30) for name, each in reply.outputs.items()}
        return reply.model_spec.version.value, outputs

    def reload(self, *models):
        request = TYPES["ReloadConfigRequest"](config={"model_config_list": {"config": models}})
        method = "tensorflow.serving.ModelService/HandleReloadConfigRequest"
        return self.rpc(method, request, "ReloadConfigResponse")


def monitoring(folder):
    (folder / "monitoring.txt").write_text('prometheus_config { enable: true, path: "/metrics" }')
    return {"monitoring_config_file": folder / "monitoring.txt"}


def batching(folder, text):
    (folder / "batching.txt").write_text(text)
    return {"enable_batching": True, "batching_parameters_file": folder / "batching.txt"}


@contextlib.contextmanager
def _new_client():
    """A client for a server that is yet to start, and that server's usual flags."""
    with reserved_ports(2) as (port, rest_port), contextlib.closing(Client(port, rest_port)) as new:
        # A loaded machine can take longer than the default deadline to compile a shape.
        yield new, {"port": port, "rest_api_port": rest_port, "rest_api_timeout_in_ms": 0}


@contextlib.contextmanager
def serve(model=None, plugins=None, **flags):
    """A client, whose `server` runs in this process."""
    flags = {k: str(v) if isinstance(v, os.PathLike) else v for k, v in flags.items()}
    with _new_client() as (client, usual):
        # With retries, a model that fails to load would hold the start up for minutes.
        quick = {"file_system_poll_wait_seconds": 0.02, "max_num_load_retries": 0}
        options = ServerOptions(**usual | quick | flags)
        with ModelServer(options, model, plugins) as client.server, contextlib.closing(client):
            yield client


@contextlib.contextmanager
def serve_command(*arguments, **flags):
    """A client, whose `process` is `xlapy serve` and whose `log()` gives what that has printed."""
    command = [sys.executable, "-m", "xlapy", "serve", *map(str, arguments)]
    with (
        _new_client() as (client, usual),
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            command + [f"--{name}={value}" for name, value in (usual | flags).items()],
            stderr=output,
        ) as process,
    ):
        client.process = process
        client.log = lambda: os.pread(output.fileno(), 1 << 24, 0).decode()
        try:
            eventually(lambda: "INFO ready" in client.log() or process.poll() is not None)
            assert process.poll() is None, client.log()
            yield client
        except BaseException:
            print(client.log(), file=sys.stderr)
            raise
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()
