"""Versions and configs that change under a running server."""

import struct
import sys
import threading

import grpc
import numpy as np
import pytest

from tests.support.serving import PATIENCE, adder, eventually, publish, rewrite, serve, withdraw
from xlapy import serving
from xlapy.serving.plugins import Plugins
from xlapy.serving.protocol.messages import TYPES
from xlapy.serving.protocol.tensor_proto import fill_proto

ZEROS = [[0, 0, 0]]


def amount(client, model="default"):
    return client.predict(model, ZEROS)[0][0]


def error_of(client, version, model="default"):
    entries = client.rest(f"{model}/versions/{version}")[1].get("model_version_status")
    return entries and entries[0]["status"]["error_message"]


@pytest.mark.parametrize("policy", ["availability_preserving", "resource_preserving"])
def test_a_half_copied_version_shows_its_error_and_loads_once_whole(tmp_path, policy):
    publish(tmp_path, 1, adder(1))
    (tmp_path / "notes").mkdir()
    with serve(model_base_path=tmp_path, version_policy=policy) as client:
        folder = publish(tmp_path, 2, adder(2)[:200])
        assert "2/model.mlir:" in eventually(lambda: error_of(client, 2))
        if policy == "resource_preserving":
            eventually(lambda: client.serving() == {1})
        assert amount(client) == 1
        rewrite(folder / "model.mlir", adder(2))
        eventually(lambda: client.states() == {2: "AVAILABLE", 1: "END"})
        assert (amount(client), error_of(client, 2)) == (2, "")


def test_a_restart_serves_the_newest_sound_version(tmp_path, monkeypatch):
    monkeypatch.setattr("xlapy.serving.core._PAUSE_WITHOUT_POLLS", 0.01)
    publish(tmp_path, 1, adder(1))
    publish(tmp_path, 2, adder(2))
    publish(tmp_path, 3, "", "model.onnx.partial")
    with serve(model_base_path=tmp_path, file_system_poll_wait_seconds=0) as client:
        assert client.states() == {3: "END", 2: "AVAILABLE"}
        assert "holds none" in error_of(client, 3)


def test_new_contents_replace_a_version_only_if_they_load(tmp_path):
    publish(tmp_path, 1, adder(1))
    file = publish(tmp_path, 2, adder(2)) / "model.mlir"
    with serve(model_base_path=tmp_path) as client:
        rewrite(file, "nonsense")
        eventually(lambda: error_of(client, 2))
        client.server.core.poll()
        assert (client.states(), amount(client)) == ({2: "AVAILABLE"}, 2)
        rewrite(file, adder(5))
        eventually(lambda: amount(client) == 5)


def test_a_base_path_that_vanishes_changes_nothing(tmp_path):
    publish(tmp_path / "base", 1, adder(1))
    with serve(model_base_path=tmp_path / "base") as client:
        (tmp_path / "base").rename(tmp_path / "elsewhere")
        assert client.server.core.poll() == {}
        assert amount(client) == 1


def test_a_version_that_does_not_fit_is_refused(tmp_path):
    publish(tmp_path, 1, adder(1))
    with serve(model_base_path=tmp_path, device_memory_bytes=10_000) as client:
        publish(tmp_path, 2, adder(2, "100x100"))
        assert "of 10,000 are free" in eventually(lambda: error_of(client, 2))
        assert amount(client) == 1


def test_a_warm_up_request_that_fails_stops_the_version(tmp_path, caplog):
    def publish_warmed(version, shape, cut=None):
        entry = TYPES["PredictionLog"]()
        fill_proto(entry.predict_log.request.inputs["x"], "x", np.zeros(shape, np.float32))
        data = entry.SerializeToString()
        extra = publish(tmp_path, version, adder(version)) / "assets.extra"
        extra.mkdir()
        record = struct.pack("<QI", len(data), 0) + data + bytes(4)
        (extra / "tf_serving_warmup_requests").write_bytes(record[:cut])

    publish_warmed(1, (5, 3))
    publish_warmed(2, (5, 4))
    publish_warmed(3, (5, 3), cut=20)
    with serve(model_base_path=tmp_path, max_compiled_shapes=1) as client:
        assert "truncated" in error_of(client, 3)
        assert "record 0: it failed" in error_of(client, 2)
        assert "record 0: input 'x' must be" in caplog.text
        assert client.predict("default", ZEROS * 5) == [[1, 1, 1]] * 5
    with serve(model_base_path=tmp_path, enable_model_warmup=False) as client:
        assert client.serving() == {3}


class Careless(serving.Loader):
    def load(self):
        return int("secret")


def test_no_client_reads_what_is_in_a_file_that_fails_to_load(tmp_path, caplog):
    publish(tmp_path / "m", 1, "a,b", "t.csv")
    publish(tmp_path / "m", 2, "secret,1\nsecret,2", "t.csv")
    publish(tmp_path / "m", 3, adder(1).replace("dense<1.0>", "dense<secret>"))
    (publish(tmp_path / "m", 4, "a,b", "t.csv") / "batching_params.pbtxt").write_text("secret: 1")
    publish(tmp_path / "m", 5, "", "careless")
    publish(tmp_path / "bad", 1, "secret")
    plugins = Plugins()
    plugins.kinds["careless"] = serving.Kind(
        "careless", lambda *_: Careless(), lambda path: (path / "careless").exists()
    )
    flags = {"enable_batching": True, "enable_per_model_batching_parameters": True}
    flags |= {"model_base_path": tmp_path / "m", "model_root": (str(tmp_path),)}
    with serve(plugins=plugins, **flags) as client:
        request = TYPES["GetModelStatusRequest"](model_spec={"name": "default"})
        method = "tensorflow.serving.ModelService/GetModelStatus"
        by_rpc = client.rpc(method, request, "GetModelStatusResponse")
        with pytest.raises(grpc.RpcError) as caught:
            client.reload({"name": "bad", "base_path": str(tmp_path / "bad")})
        told = [str(client.rest("default")), str(by_rpc), caught.value.details()]
    assert "secret" not in "".join(told).replace(str(tmp_path), "")
    for place in ("2/t.csv:2", "3/model.mlir:", "batching_params.pbtxt", "ValueError"):
        assert place in told[0] and place in told[1]
    assert "bad/1/model.mlir:1:1" in told[2]
    assert all("secret" in x for x in caplog.messages if "version 3 of default failed" in x)


@pytest.fixture
def root(tmp_path):
    for name, version in (("a", 1), ("a", 2), ("b", 7)):
        publish(tmp_path / "models" / name, version, adder(version))
    publish(tmp_path / "models/corrupt", 2, "nonsense")
    publish(tmp_path / "private", 1, adder(1))
    (tmp_path / "models/link").symlink_to(tmp_path / "private")
    return tmp_path / "models"


def test_reload_requests(root):
    def model(name, folder=None, **fields):
        return {"name": name, "base_path": str(root / (folder or name)), **fields}

    with serve(model_name="a", model_base_path=root / "a", model_root=(str(root),)) as client:
        refused = [
            ("PERMISSION_DENIED", [model("b", "../private")]),
            ("PERMISSION_DENIED", [model("b", "link")]),
            ("PERMISSION_DENIED", [model("b", backend="reference")]),
            ("INVALID_ARGUMENT", [model("b"), model("b")]),
            ("INVALID_ARGUMENT", [model("b", model_platform="torch")]),
            ("INVALID_ARGUMENT", [model("b"), model("corrupt")]),
            ("INVALID_ARGUMENT", [model("a", "corrupt")]),
            ("NOT_FOUND", [model("b", "missing")]),
            ("NOT_FOUND", [model("a", model_version_policy={"specific": {"versions": [9]}})]),
            ("FAILED_PRECONDITION", [model("a", version_labels={"stable": 1})]),
        ]
        for code, models in refused:
            with pytest.raises(grpc.RpcError) as caught:
                client.reload(*models)
            assert caught.value.code().name == code, caught.value.details()
            assert (client.serving("a"), amount(client, "a"), client.serving("b")) == (
                {2},
                2,
                set(),
            )

        both = model("a", model_version_policy={"latest": {"num_versions": 2}})
        client.reload(both, model("b"))
        client.reload({**both, "version_labels": {"stable": 1}}, model("b"))
        assert [amount(client, x) for x in ("a", "a/labels/stable", "b")] == [2, 1, 7]
        client.reload(model("b", "a"))
        assert (client.serving("a"), amount(client, "b")) == (set(), 2)


def test_the_default_root_is_the_base_path(root):
    with serve(model_base_path=root / "a") as client, pytest.raises(grpc.RpcError, match="outside"):
        client.reload({"name": "b", "base_path": str(root / "b")})


def test_the_config_file_is_reloaded_unless_it_is_bad(root, caplog):
    def config(name, extra=""):
        return f"model_config_list {{ config {{ name: 'm' base_path: '{root / name}' {extra} }} }}"

    file = root / "models.txt"
    file.write_text(config("a", "version_labels { key: 'next' value: 7 }"))
    flags = {"allow_version_labels_for_unavailable_models": True}
    with serve(model_config_file=file, model_config_file_poll_wait_seconds=0.02, **flags) as client:
        for text, cause in ((config("b")[:-3], "not a valid"), ("", "no model_config_list")):
            file.write_text(text)
            eventually(lambda cause=cause: cause in caplog.text)
            assert amount(client, "m") == 2
        file.write_text(config("b", "backend: 'reference' version_labels { key: 'next' value: 7 }"))
        eventually(lambda: client.serving("m") == {7})
        assert amount(client, "m/labels/next") == 7
        assert "reference" in client.server.core.devices


class Gated(serving.Servable, serving.Loader):
    """A kind from another package. Version 2 loads, and a true input returns, when `gate` opens."""

    def __init__(self, path, plugin):
        self.path, self.plugin, self.gate = path, plugin, plugin.gate
        tensors = {"x": serving.TensorSpec(np.bool_, ())}
        self.signatures = {"serving_default": serving.SignatureDef(tensors, tensors)}

    def load(self):
        if self.path.name == "2":
            self.gate.wait()
        return self

    def unload(self):
        self.plugin.unloaded.append(self.path.name)

    def predict(self, signature, inputs):
        if inputs["x"]:
            self.plugin.running.set()
            self.gate.wait()
        return inputs


class GatedPlugin:
    def __init__(self):
        self.gate, self.running, self.unloaded = threading.Event(), threading.Event(), []

    @serving.hookimpl
    def xlapy_servable_kinds(self):
        return [serving.Kind("gated", lambda path, _: Gated(path, self))]

    @serving.hookimpl
    def xlapy_sources(self):
        return {"test": lambda url: serving.FileSystemSource(self.base / url.split("://")[1])}


@pytest.fixture
def gated(tmp_path, monkeypatch):
    monkeypatch.setattr("xlapy.serving.options._SHORTEST_SILENCE", PATIENCE)
    plugin, plugins = GatedPlugin(), Plugins()
    plugin.base = tmp_path
    plugins.register(plugin)
    publish(tmp_path / "m", 1, "")
    flags = {"model_platform": "gated", "rest_api_timeout_in_ms": 100}
    with serve(plugins=plugins, model_base_path="test://m", **flags) as client:
        yield client, plugin
        plugin.gate.set()


def test_requests_are_answered_while_a_version_loads(gated):
    client, plugin = gated
    publish(plugin.base / "m", 2, "")
    eventually(lambda: client.states() == {2: "LOADING", 1: "AVAILABLE"})
    assert client.predict_rpc({"name": "default"}, x=np.array(False))[0] == 1
    plugin.gate.set()
    eventually(lambda: client.states() == {2: "AVAILABLE", 1: "END"})


def test_a_version_outlives_a_request_that_timed_out(gated):
    client, plugin = gated
    while not plugin.running.is_set():  # One that times out in the queue never runs.
        status, reply = client.rest("default:predict", {"inputs": True})
        assert status == 504 and "--rest_api_timeout_in_ms" in reply["error"]
    withdraw(plugin.base / "m", 1)
    eventually(lambda: client.server.core.status("default")[0].state.name == "UNLOADING")
    assert client.server.core.manager.wait_until_idle() and not plugin.unloaded
    plugin.gate.set()
    eventually(lambda: plugin.unloaded == ["1"])


def test_plugins_are_found_by_entry_point_and_a_broken_one_is_reported(
    tmp_path, monkeypatch, caplog
):
    record = tmp_path / "acme-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    (record / "entry_points.txt").write_text(
        "[xlapy.serving]\nbad = acme_absent\ngood = acme_kind\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "acme_kind", GatedPlugin())
    assert "gated" in Plugins.installed().kinds
    assert "the plugin bad is broken" in caplog.text
