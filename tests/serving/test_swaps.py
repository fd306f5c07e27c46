"""Versions come and go under load, in a process whose memory can be watched."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import numpy_helper

from benchmarks.serving import resident_bytes
from tests.support.onnx_models import parse_model
from tests.support.serving import (
    batching,
    eventually,
    monitoring,
    publish,
    serve_command,
    withdraw,
)

pytestmark = pytest.mark.integration

CLIENTS = 32
WEIGHT_BYTES = 16 << 20
#: A number publishes that version, and its negative withdraws it. Version 9 is corrupt.
STEPS = [2, 3, -3, 4, 5, 6, -6, -5, 7, 8, 9, 10, -10, 11, 12, 13, -13, 14, 15, 16, 17]


def model(version):
    """Gives each id plus `version / 32`, out of a large table."""
    made = parse_model("g (int64[n] id) => (float[n] y) { y = Gather(table, id) }")
    table = np.zeros(WEIGHT_BYTES // 4, np.float32)
    table[: 1 << 16] = np.arange(1 << 16) + version / 32
    made.graph.initializer.append(numpy_helper.from_array(table, "table"))
    return made.SerializeToString()


def load(client, number, done, seen):
    """Notes the versions that answer. Any error or foreign row fails."""
    with client.another() as own:
        for step in itertools.count():
            ids = 2000 * number + step % 1000 + np.arange(1 + (number + step) % 3)
            if number % 2:
                values, version = np.array(own.predict("default", ids), np.float32), None
            else:
                version, outputs = own.predict_rpc({"name": "default"}, id=ids)
                values = outputs["y"]
            (answered,) = set((values - ids) * 32)
            assert answered in (1, *STEPS) and version in (None, answered)
            seen.add(answered)
            if done.wait(0.02):
                break


def test_twenty_swaps_lose_no_request_mix_no_rows_and_leak_nothing(tmp_path):
    base, present = tmp_path / "model", {1}
    publish(base, 1, model(1), "m.onnx")
    sizes = (
        "max_batch_size { value: 16 } allowed_batch_sizes: [16] batch_timeout_micros {value: 500}"
    )
    flags = {"file_system_poll_wait_seconds": 0.02, **batching(tmp_path, sizes)}
    done, seen = threading.Event(), set()

    def memory():
        """Once only the latest version is loaded."""
        eventually(lambda: set(client.states().values()) <= {"AVAILABLE", "END"})
        return resident_bytes(client.process.pid), client.metric("xlapy_device_memory_bytes")

    def wait_for(condition):
        eventually(lambda: any(each.done() and each.result() for each in loads) or condition())

    with (
        serve_command(model_base_path=base, **flags, **monitoring(tmp_path)) as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        loads = [pool.submit(load, client, number, done, seen) for number in range(CLIENTS)]
        try:
            wait_for(lambda: client.metric("xlapy_request_seconds_count") > 10 * CLIENTS)
            before = memory()
            for step in STEPS:
                if step < 0:
                    withdraw(base, -step)
                else:
                    publish(base, step, model(step)[: 1000 if step == 9 else None], "m.onnx")
                present ^= {abs(step)}
                if step == 9:
                    eventually(lambda: client.states().get(9) == "END")
                latest = max(present - {9})
                wait_for(lambda latest=latest: client.serving() == {latest})
                seen.discard(latest)
                wait_for(lambda latest=latest: latest in seen)
        finally:
            done.set()
        for each in loads:
            each.result()
        after = memory()
        requests, batches = (
            client.metric(f"xlapy_{x}_count") for x in ("request_seconds", "batch_size")
        )
        print(f"{requests:.0f} requests in {batches:.0f} batches; memory {before} then {after}")
        assert "Traceback" not in client.log()
    assert seen == {1, *map(abs, STEPS)} - {9}
    assert after[0] - before[0] < WEIGHT_BYTES / 2
    assert abs(after[1] - before[1]) < 4096
