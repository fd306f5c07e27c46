import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.cli import refusal, shell
from tests.support.serving import adder, batching, eventually, monitoring, serve_command
from xlapy.errors import XlapyError
from xlapy.serving.ports import reserved_ports


def on_ray(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.integration)


@pytest.mark.integration
def test_one_file_is_served_and_sigterm_drains(tmp_path):
    (model := tmp_path / "add.mlir").write_text(adder(1))
    flags = batching(tmp_path, "batch_timeout_micros { value: 3000000 }") | monitoring(tmp_path)
    del flags["enable_batching"]
    ignored = "--tensorflow_intra_op_parallelism=2", "--flush_filesystem_caches=false"
    with (
        serve_command(
            "--enable_batching", model, *ignored, use_alts_credentials=False, **flags
        ) as client,
        client.another() as other,
        ThreadPoolExecutor() as pool,
    ):
        by_rest = pool.submit(other.predict, "default", [[1, 2, 3]])
        by_rpc = pool.submit(other.predict_rpc, {"name": "default"}, x=np.zeros((1, 3), "f4"))
        eventually(
            lambda: client.metric("xlapy_queue_depth") == 2 or (by_rest.done() and by_rpc.done())
        )
        client.process.send_signal(signal.SIGTERM)
        assert by_rest.result() == [[2, 3, 4]]
        assert by_rpc.result()[1]["output0"].tolist() == [[1, 1, 1]]
        assert client.process.wait() == 0
        log = client.log()
    assert log.count("has no meaning here") == len(ignored)
    assert f"http://127.0.0.1:{client.rest_port}/" in log and "Traceback" not in log


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "give MODEL, --model_base_path or --model_config_file"),
        ("add.mlir --model_base_path=.", "not both"),
        ("absent.mlir", "cannot read absent.mlir"),
        ("junk", "junk:1:1"),
        ("--model_base_path=absent", "Could not find base path absent"),
        ("--model_base_path=s3://bucket", "no installed package reads s3://"),
        ("--model_config_file=junk", "junk is not a valid ModelServerConfig: 1:1"),
        ("--model_config_file=add.mlir/x", "cannot read"),
        ("add.mlir --backend=cpo", "unknown backend 'cpo'"),
        ("add.mlir --batching_parameters_file=junk", "not --enable_batching"),
        ("add.mlir --enable_batching true --batching_parameters_file=junk", "BatchingParameters"),
        ("add.mlir --enable_batching=perhaps", "not a valid boolean"),
        ("add.mlir --monitoring_config_file=junk", "MonitoringConfig"),
        ("add.mlir --ssl_config_file=junk", "SSLConfig"),
        ("add.mlir --grpc_channel_arguments=x", "KEY=VALUE"),
        ("add.mlir --port=65536", "--port must be at most 65535"),
        ("add.mlir --file_system_poll_wait_seconds=nan", "--file_system_poll_wait_seconds"),
        ("add.mlir --port=0", "nothing to listen on"),
        ("add.mlir --version_policy=quick", "resource_preserving"),
        ("add.mlir --device_memory_bytes=1", "of 1 are free"),
        ("add.mlir --use_alts_credentials", "--use_alts_credentials is not supported"),
        ("add.mlir --port=0 --rest_api_port=1 --ssl_config_file=junk", "REST has no TLS"),
        ("add.mlir --ray --ssl_config_file=junk", "--ssl_config_file is refused"),
        ("--model_base_path=. --file_system_poll_wait_seconds=0", "no version to serve"),
        ("add.mlir --replicas=2", "needs --ray"),
        on_ray("absent.mlir --ray", "cannot read absent.mlir"),
        on_ray("--model_base_path=absent --ray", "Could not find base path absent"),
    ],
)
def test_bad_input(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("xlapy.cli.serve.tune_process", lambda: None)
    (tmp_path / "add.mlir").write_text(adder(1))
    (tmp_path / "junk").write_text("junk")
    with reserved_ports(2) as (port, other):
        ports = f"--port={port}", f"--rest_api_port={other if '--ray' in arguments else 0}"
        quick = "--file_system_poll_wait_seconds=0.01"
        assert cause in refusal("serve", *ports, quick, *arguments.split())


def test_a_model_served_with_tls_gets_no_rest_port_unasked(monkeypatch):
    def refuse(options, model):
        raise XlapyError(f"the REST port is {options.rest_api_port}.")

    monkeypatch.setattr("xlapy.cli.serve.tune_process", lambda: None)
    monkeypatch.setattr("xlapy.serving.server.ModelServer", refuse)
    assert "is 8501." in refusal("serve", "m.onnx")
    assert "is 0." in refusal("serve", "m.onnx", "--ssl_config_file=ssl")


@pytest.mark.parametrize("flags", ["--port={}", on_ray("--ray --rest_api_port={}")])
def test_a_port_that_is_taken(flags, monkeypatch):
    monkeypatch.setattr("xlapy.cli.serve.tune_process", lambda: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal("serve", "--model_base_path=.", *flags.format(port).split())
    assert f"cannot listen on 127.0.0.1:{port}" in message


def test_a_missing_extra_gives_the_install_command():
    script = "import sys; sys.modules['grpc'] = None; from xlapy.cli import main; main()"
    result = shell(sys.executable, "-c", script, "serve", "model.mlir", status=2)
    assert "pip install 'xlapy[serving]'" in result.err
