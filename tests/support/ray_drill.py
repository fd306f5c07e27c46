"""Joins `xlapy serve` to a loopback cluster of two nodes, and kills a replica under load."""

import itertools
import json
import os
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.serving import adder, eventually, publish, serve_command
from xlapy.serving.cluster import APPLICATION
from xlapy.serving.ray_internals import local_cluster

CLIENTS = 4


def running_replicas():
    """The node of each, by its process."""
    from ray import serve

    details = serve.context._get_global_client().get_serve_details()
    (deployment,) = details["applications"][APPLICATION]["deployments"].values()
    return {x["pid"]: x["node_id"] for x in deployment["replicas"] if x["state"] == "RUNNING"}


def listening_addresses(processes):
    """In the kernel's hexadecimal, for the TCP sockets that these processes listen on."""
    links = [link for pid in processes for link in Path(f"/proc/{pid}/fd").iterdir()]
    inodes = {os.path.realpath(link).rpartition("socket:[")[2][:-1] for link in links}
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in inodes}


def drill(client):
    statuses, recovered, done = [], threading.Event(), threading.Event()

    def load(number):
        with client.another() as own:
            for step in itertools.count():
                if done.is_set():
                    return
                # Ray's proxy fails a dead replica's requests in plain text, or hangs up.
                body = json.dumps({"instances": [[number, step, 0]]})
                must_succeed = recovered.is_set()
                try:
                    status, reply = own.raw("POST", "/v1/models/default:predict", body)
                except ConnectionError:
                    own.http.close()
                    status = None
                assert status == 200 or not must_succeed, status
                if status == 200:
                    assert json.loads(reply) == {"predictions": [[number + 1, step + 1, 1]]}
                statuses.append(status)

    def more_answers():
        goal = statuses.count(200) + 50
        eventually(lambda: statuses.count(200) >= goal or any(x.done() for x in loads))

    before = running_replicas()
    assert len(set(before.values())) == 2
    assert all(x.endswith("0100007F") for x in listening_addresses([*before, client.process.pid]))
    with ThreadPoolExecutor(CLIENTS) as pool:
        loads = [pool.submit(load, number) for number in range(CLIENTS)]
        try:
            more_answers()
            os.kill(victim := min(before), signal.SIGKILL)
            more_answers()
            eventually(lambda: len(running_replicas().keys() - {victim}) == 2)
            recovered.set()
            more_answers()
        finally:
            done.set()
    for each in loads:
        each.result()
    assert set(running_replicas().values()) == set(before.values())
    return Counter(statuses)


def main(base):
    publish(base, 1, adder(1))
    with local_cluster([{"xlapy_cpu": 1}] * 2) as cluster:
        import ray

        with serve_command(model_base_path=base, ray_address=cluster.address) as client:
            ray.init(address=cluster.address, log_to_driver=False)
            assert client.states() == {1: "AVAILABLE"}
            assert client.rest("other:predict", {"inputs": 1})[0] == 404
            statuses = drill(client)
        assert client.process.returncode == 0
    print(f"recovered, with these HTTP statuses: {dict(statuses)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
