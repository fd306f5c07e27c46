"""Clients that stop halfway lose their connections. Each wait here is far short of an idle one."""

import contextlib
import socket
import threading

import grpc
import pytest

from tests.support.serving import PATIENCE, eventually, publish, serve
from xlapy.serving.options import IDLE_SECONDS

STATUS = b"GET /v1/models/default HTTP/1.1\r\nHost: x\r\n\r\n"
POST = b"POST /v1/models/%b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b"
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
#: An empty SETTINGS frame, its acknowledgement, and the start of a HEADERS frame of 99 bytes.
HALF_A_FRAME = bytes.fromhex("000000040000000000 000000040100000000 000063010400000001 83")
WAIT = min(PATIENCE, IDLE_SECONDS / 10)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    publish(base := tmp_path_factory.mktemp("model"), 1, "k," + "v" * 100_000, "t.csv")
    quick_pings = "grpc.http2.ping_timeout_ms=1000,grpc.keepalive_timeout_ms=1000"
    flags = {"rest_api_timeout_in_ms": 1000, "grpc_channel_arguments": quick_pings}
    with serve(model_base_path=base, **flags) as client:
        yield client


def read_to_the_end(connection):
    received = 0
    with contextlib.suppress(ConnectionError):
        while data := connection.recv(1 << 20):
            received += len(data)
    return received


def test_connections_that_fall_silent_are_closed(client):
    unfinished = [
        (client.rest_port, b""),
        (client.rest_port, b"\r\n"),
        (client.rest_port, STATUS[:30]),
        (client.rest_port, STATUS + STATUS[:30]),
        (client.rest_port, POST % (b"default:predict", 99, b"{")),
        (client.rest_port, POST % (b"answered:early", 99, b"{")),
        (client.port, b""),
        (client.port, PREFACE[:9]),
        (client.port, PREFACE + HALF_A_FRAME),
    ]
    with contextlib.ExitStack() as stack:
        connections = []
        for port, data in unfinished:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), WAIT))
            connection.sendall(data)
            connections.append(connection)
        for connection in connections:
            read_to_the_end(connection)  # It raises a TimeoutError if the connection stays.
            assert not connection.recv(1)


def test_a_head_that_trickles_is_cut_off_and_an_idle_connection_is_not(client):
    def connect():
        idle.http.close()
        with contextlib.suppress(ConnectionError):  # A loaded machine may be too slow to ask.
            return idle.serving()

    with client.another() as idle:
        eventually(connect)
        with socket.create_connection(("127.0.0.1", client.rest_port), WAIT) as connection:
            connection.sendall(STATUS[:-2] + b"Slow: ")
            with pytest.raises(ConnectionError):
                eventually(lambda: connection.sendall(b"x"))
        assert idle.serving() == {1}


def test_a_client_that_reads_no_reply_is_dropped(client):
    body = b'{"inputs": [%b"k"]}' % (b'"k",' * 200)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", client.rest_port))
        connection.sendall(POST % (b"default:predict", len(body), body))
        with pytest.raises(ConnectionError):
            eventually(lambda: connection.sendall(b"\n"))


def test_a_grpc_call_whose_request_never_comes_is_ended(tmp_path):
    publish(tmp_path, 1, "k,v", "t.csv")
    patient = "grpc.server_handshake_timeout_ms=999999,grpc.keepalive_time_ms=999999"
    flags, done = (
        {"rest_api_timeout_in_ms": 1, "grpc_channel_arguments": patient},
        threading.Event(),
    )
    methods = "tensorflow.serving.PredictionService/Predict", "grpc.health.v1.Health/Check"
    with serve(model_base_path=tmp_path, **flags) as client:
        never = iter(lambda: done.wait(WAIT) or True, True)
        calls = [client.channel.stream_unary(f"/{each}").future(never) for each in methods]
        outcomes = [(call.code(), "was not whole" in call.details()) for call in calls]
        done.set()
    assert outcomes == [(grpc.StatusCode.DEADLINE_EXCEEDED, True)] * 2
