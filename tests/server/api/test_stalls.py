"""Clients that stop half-way, and tokens that end in mid-answer."""

import json
import socket
from contextlib import suppress

import numpy as np
import pytest

from tests.support.cluster import Api, request_for
from tests.support.references import Call, noise
from tests.support.services import eventually

HEAD = "POST {} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n"


def connect(api, sent=b""):
    connection = socket.create_connection(("127.0.0.1", api.base_url.port), timeout=60)
    connection.sendall(sent)
    return connection


def until_closed(connection):
    received = bytearray()
    with connection, suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 20):
            received += chunk
    return bytes(received)


def begun(path, length, sent):
    return HEAD.format(path, length).encode() + sent


def test_each_kind_of_stall_is_ended(tmp_path, serve):
    _, api = serve(tmp_path, header_seconds=0.5, idle_seconds=0.5)
    silent, half = connect(api), connect(api, b"GET /v2 HTTP/1.1\r\nHo")
    bodies = [
        connect(api, begun(p, 99, b"{")) for p in ("/v2/models/m/infer", "/api/v1/datasets", "/api/v1/jobs")
    ]
    refused = connect(api, begun("/nowhere", 99, b"{"))
    assert b" 404 " in refused.recv(1000)
    refused.sendall(b"more")  # the connection is no longer a silent one
    assert until_closed(silent) == b""
    assert b"--header-seconds" in until_closed(half)
    for answer in map(until_closed, bodies):
        assert (answer[:12], b"--idle-seconds" in answer) == (b"HTTP/1.1 408", True)
    until_closed(refused)
    endless = connect(api, b"GET /v2 HTTP/1.1\r\nLong: " + b"x" * 70_000)
    assert until_closed(endless).startswith(b"HTTP/1.1 431")
    assert not list((tmp_path / "scratch").iterdir())


def test_stalled_bodies_give_up_their_room_and_idle_connections_their_place(tmp_path, serve):
    server, api = serve(tmp_path, max_queue_mb=1, max_connections=3)
    silent = [connect(api) for _ in range(2)]
    stalled = connect(api, begun("/v2/models/m/infer", 2 << 20, bytes(1 << 20)))

    def status():
        return api.post("/v2/models/m/infer", json={"inputs": []}).status_code

    eventually(lambda: server._uvicorn.config.app._calls.budget.held == 1 << 20)
    assert status() == 429
    eventually(lambda: status() == 404, 20)
    assert b"others need its room" in until_closed(stalled)
    assert until_closed(silent[0]) == b""
    silent[1].close()


@pytest.fixture(scope="module")
def large(export_once):
    return export_once("repeats", Call(lambda x: x.repeat(1 << 21)), noise(4), formats=[])


def test_a_half_closed_client_is_answered_and_one_that_never_reads_is_cut(pool, serve, large):
    server, api = serve(pool, large, idle_seconds=0.5)
    body = json.dumps(request_for(x := noise(4)) | {"parameters": {"binary_data_output": True}}).encode()
    request = begun("/v2/models/repeats/infer", len(body), body)
    for sent, ending in (
        (request, np.tile(x, 1 << 21).tobytes()),
        (b"GET /v2/health/live HTTP/1.1\r\n\r\n" * 2, b"true}"),
    ):
        (connection := connect(api, sent)).shutdown(socket.SHUT_WR)
        answer = until_closed(connection)
        assert (answer[:15], answer.endswith(ending)) == (b"HTTP/1.1 200 OK", True)
    connection = connect(api, request)
    connection.recv(1)
    eventually(lambda: not server._uvicorn.server_state.connections, 20)
    assert len(until_closed(connection)) < x.nbytes << 21


def test_a_stream_and_an_upload_end_with_their_token(tmp_path, serve, scalers):
    _, api = serve(tmp_path)
    (job,) = api.push(scalers[0][1])["jobs"]  # no worker takes it
    api.headers["Authorization"] = (
        "Bearer " + api.ok("POST", "tokens", json={"name": "a", "scopes": ["admin"]})["token"]
    )
    bearer = "Bearer " + api.ok("POST", "tokens", json={"name": "b", "scopes": ["train"]})["token"]
    upload = connect(
        api, begun("/api/v1/datasets", 99, b"P").replace(b"Host", f"Authorization: {bearer}\r\nHost".encode())
    )
    with (
        Api(api.base_url, headers={"Authorization": bearer}) as other,
        other.stream("GET", f"/api/v1/jobs/{job}/events") as stream,
    ):
        lines = stream.iter_lines()
        assert next(lines) == "id: 1"
        api.ok("DELETE", "tokens/b")
        api.ok("POST", f"jobs/{job}/cancel")
        rest = "\n".join(lines)
    assert ("cancelled" in rest, "no longer valid" in rest) == (False, True)
    with upload:
        assert upload.recv(100).startswith(b"HTTP/1.1 401")
