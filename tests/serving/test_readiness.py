"""A version is loaded only once its files are whole, and the ports open only once one is."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests.support.onnx_models import parse_model
from tests.support.serving import PATIENCE, eventually, publish, serve, withdraw
from tests.support.texts import FULL
from xlapy.serving import ServerOptions
from xlapy.serving.config import ModelConfig
from xlapy.serving.core import ServerCore
from xlapy.serving.lifecycle.policy import State
from xlapy.serving.lifecycle.sources import revision_of
from xlapy.serving.ports import reserved_ports
from xlapy.serving.servables.table import TableLoader
from xlapy.serving.server import ModelServer
from xlapy.serving.status import ServingError

HOUR = 3600


def table(base, version, value):
    return publish(base, version, f"k,{value}", "t.csv") / "t.csv"


def append(file, text):
    with file.open("a") as opened:
        opened.write(text)


def value(core, name="default"):
    with core.manager.acquire(name) as handle:
        return handle.servable.servable.entries[b"k"].decode()


class World:
    """A server whose time passes only in its pauses and in `poll`. Each pause runs one `step`."""

    def __init__(self, base):
        self.base, self.now, self.steps, self.core = base, 0, [], None

    def start(self, period=HOUR, **flags):
        flags |= {"model_base_path": str(self.base), "file_system_poll_wait_seconds": period}
        self.core = ServerCore(ServerOptions(**flags))
        return value(self.core)

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < 100 * HOUR, "it waits without end"
        if self.steps:
            self.steps.pop(0)()

    def poll(self, after=HOUR):
        self.now += after
        self.core.poll()
        self.core.manager.wait_until_settled()
        return value(self.core)


@pytest.fixture
def world(tmp_path, monkeypatch):
    (tmp_path / "m").mkdir()
    world = World(tmp_path / "m")
    clock = SimpleNamespace(monotonic=lambda: world.now, sleep=world.sleep)
    for module in ("core", "lifecycle.sources"):
        monkeypatch.setattr(f"xlapy.serving.{module}.time", clock)
    yield world
    if world.core:
        world.core.close()


@pytest.mark.parametrize("policy", ["availability_preserving", "resource_preserving"])
@pytest.mark.parametrize("version", [1, 2])
def test_the_old_contents_serve_until_the_new_stand_still_for_a_poll(world, version, policy):
    old = table(world.base, 1, "old")
    world.start(version_policy=policy)
    file = old if version == 1 else table(world.base, 2, "")
    for written in ("k,n", "k,ne", "k,new"):
        file.write_text(written)
        assert world.poll() == "old"
    assert world.poll(after=HOUR - 1) == "old"
    assert world.poll(after=1) == "new"


def test_a_rollback_leaves_no_gap(world):
    table(world.base, 1, "one")
    table(world.base, 2, "two")
    world.start()
    (world.base / "1/t.csv").write_text("k,unseen")
    withdraw(world.base, 2)
    assert [world.poll(), world.poll()] == ["two", "unseen"]


@pytest.mark.parametrize(
    ("period", "has_older", "first"),
    [(HOUR, True, "old"), (HOUR, False, "0123"), (0, True, "0123"), (0, False, "0123")],
)
def test_a_start_during_a_copy(world, period, has_older, first):
    if has_older:
        table(world.base, 1, "old")
    file = table(world.base, 2, "0")
    world.steps = [lambda digit=digit: append(file, digit) for digit in "123"]
    assert world.start(period) == first


@pytest.mark.parametrize("name", ["default", "added"])
def test_a_reload_waits_for_a_copy(world, tmp_path, name):
    table(world.base, 1, "old")
    world.start()
    file = table(tmp_path / "other", 1, "0")
    world.steps = [lambda digit=digit: append(file, digit) for digit in "123"]
    world.core.reload([ModelConfig(name, str(tmp_path / "other"))])
    assert value(world.core, name) == "0123"


def test_files_that_change_during_their_load_never_serve(world, monkeypatch):
    table(world.base, 1, "old")
    world.start()
    file, load = table(world.base, 2, "ne"), TableLoader.load
    with monkeypatch.context() as patch:
        patch.setattr(TableLoader, "load", lambda self: (load(self), append(file, "w"))[0])
        assert [world.poll(), world.poll()] == ["old", "old"]
    assert "changed while" in str(world.core.status("default", 2)[0].error)
    assert [world.poll(), world.poll()] == ["old", "new"]


def test_weights_beside_a_file_or_behind_a_link_are_watched(tmp_path):
    model = parse_model("g (float[9] x) => (float[9] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(9, "f4"), "w"))
    for folder in ("store", "1"):
        (tmp_path / folder).mkdir()
    file, name = tmp_path / "store/m.onnx", "w" * 200
    onnx.save(model, file, save_as_external_data=True, location=name, size_threshold=0)
    (tmp_path / "1/link").symlink_to(file.parent)
    (tmp_path / "1/loop").symlink_to(".")
    before = revision_of(file)
    file.with_name("server.log").write_text("unrelated")
    assert revision_of(file) == before

    before = revision_of(file), revision_of(tmp_path / "1")
    append(file.with_name(name), "more")
    assert revision_of(file) != before[0] and revision_of(tmp_path / "1") != before[1]


def test_a_model_that_stays_corrupt_ends_the_start_after_its_retries(tmp_path, caplog):
    publish(tmp_path, 1, "one cell", "t.csv")
    flags = {"max_num_load_retries": 2, "load_retry_interval_micros": 30_000}
    refusal = pytest.raises(ServingError, match=r"model default failed to load: .*t\.csv:1")
    with refusal, serve(model_base_path=tmp_path, **flags):
        pass
    assert caplog.text.count("version 1 of default failed to load") == 3


def is_shut(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.parametrize("awaited", ["a version in", "another attempt"])
def test_the_ports_stay_shut_until_every_model_has_a_version(tmp_path, caplog, awaited):
    table(tmp_path / "a", 1, "fine")
    (tmp_path / "b").mkdir()
    if awaited == "another attempt":
        publish(tmp_path / "b", 1, "one cell", "t.csv")
    models = "".join(f"config {{ name: '{x}' base_path: '{tmp_path / x}' }}" for x in "ab")
    (config := tmp_path / "models.txt").write_text(f"model_config_list {{ {models} }}")
    with reserved_ports(2) as ports, ThreadPoolExecutor() as pool:
        flags = {"model_config_file": str(config), "file_system_poll_wait_seconds": 0.02}
        options = ServerOptions(port=ports[0], rest_api_port=ports[1], **flags)
        starting = pool.submit(ModelServer, options)
        eventually(lambda: f"b is available: waiting for {awaited}" in caplog.text)
        were_shut = list(map(is_shut, ports))
        table(tmp_path / "b", 2, "late")
        with starting.result() as server:
            assert were_shut == [True, True] and not any(map(is_shut, ports))
            assert server.core.status("b")[0].state is State.AVAILABLE


@pytest.mark.integration
@pytest.mark.parametrize("on_ray", [False, True] if FULL else [False])
def test_the_command_waits_with_its_port_shut_until_it_is_stopped(tmp_path, on_ray):
    publish(tmp_path, 1, "one cell", "t.csv")
    with reserved_ports(1) as (port,):
        flags = f"--model_base_path={tmp_path}", "--port=0", f"--rest_api_port={port}"
        command = [sys.executable, "-m", "xlapy", "serve", *flags, *["--ray"] * on_ray]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert any("the ports stay shut" in line for line in process.stderr)
                assert is_shut(port)
            finally:
                process.send_signal(signal.SIGTERM)
            log = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0, log
