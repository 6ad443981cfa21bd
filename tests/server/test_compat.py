"""The canary for uvicorn's private parts: each extension still does what it is there for."""

import asyncio
import http.client
import socket
import threading
from contextlib import closing

import pytest
import uvicorn

from tapwise_server.compat import Connection, Listener

HEADERS = [(b"content-type", b"text/plain"), (b"content-length", b"4")]


class Probe:
    """Answers `/at-once` in one write and `/asgi` by the standard way, and `/watch` never."""

    def __init__(self):
        self.buffered, self.at_once, self.whole = [], [], []
        self.watching, self.lost, self.stopping = (threading.Event() for _ in range(3))

    async def __call__(self, scope, receive, send):
        connection = Connection.of(scope)
        self.buffered.append(connection.cycle.body)
        if scope["path"] == "/whole":
            self.whole.append(connection.whole_body(scope))
            connection.answer_at_once(scope, HEADERS, [b"pong"])
            return
        while (await receive())["more_body"]:
            pass
        if scope["path"] == "/watch":
            assert connection.watch(self.lost.set)
            self.watching.set()
            await asyncio.to_thread(self.lost.wait, 60)
            return
        if scope["path"] == "/at-once":
            self.at_once.append(connection.answer_at_once(scope, HEADERS, [b"po", memoryview(b"ng")]))
            if self.at_once[-1]:
                return
        await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        await send({"type": "http.response.body", "body": b"pong"})


@pytest.fixture
def probe():
    app, listening = Probe(), socket.create_server(("127.0.0.1", 0))
    app.address = listening.getsockname()
    config = app.config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", date_header=False)
    server = Listener(config, listening, app.stopping.set)
    (thread := threading.Thread(target=server.run)).start()
    yield app
    server.should_exit = True
    thread.join()
    assert (app.stopping.is_set(), listening.fileno()) == (True, -1)


def test_an_answer_in_one_write_is_uvicorns_own_and_keeps_the_connection(probe):
    def answer(path, **headers):
        client.request("GET", path, headers=headers)
        response = client.getresponse()
        return response.status, response.getheaders(), response.read()

    with closing(http.client.HTTPConnection(*probe.address, timeout=60)) as client:
        expected, first = answer("/asgi"), client.sock
        assert [answer("/at-once"), answer("/at-once"), answer("/asgi")] == [expected] * 3
        assert client.sock is first
        assert ("connection", "close") in answer("/at-once", Connection="close")[1]
    assert probe.at_once == [True, True, False]


@pytest.mark.parametrize(("sent", "taken"), [(b"ping", b"ping"), (b"pi", None)])
def test_a_body_is_taken_at_once_only_if_all_of_it_has_come(probe, sent, taken):
    with socket.create_connection(probe.address, timeout=60) as client:
        client.sendall(b"POST /whole HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4\r\n\r\n" + sent)
        assert client.recv(1024).endswith(b"pong")
    assert probe.whole == [taken]


def test_a_body_is_not_copied_and_a_client_that_goes_is_noticed(probe):
    with socket.create_connection(probe.address) as client:
        client.sendall(b"POST /watch HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4\r\n\r\nping")
        assert probe.watching.wait(60)
        assert not probe.lost.is_set()
    assert probe.lost.wait(60)
    assert [(type(body), body) for body in probe.buffered] == [(bytes, b"ping")]


@pytest.mark.parametrize("path", ["/asgi", "/at-once"])
def test_a_connection_that_is_silent_after_its_answers_is_closed(probe, path):
    probe.config.timeout_keep_alive = 0.1
    with socket.create_connection(probe.address, timeout=10) as client, client.makefile("rb") as answers:
        client.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode() * 2)
        assert answers.read().count(b"pong") == 2
