"""The application as plain ASGI, with none of the extensions of `tapwise serve`."""

import asyncio
import json
import sys

import httpx
import psutil
import pytest
from starlette.testclient import TestClient

import tapwise
from tapwise_server import asgi, logs
from tapwise_server.settings import Settings
from tests.support.cluster import Api, Cluster, request_for, unanswered
from tests.support.references import assert_matches, in_torch, noise
from tests.support.services import eventually


def test_a_stock_uvicorn_starts_it_serves_a_model_and_stops_its_worker(tmp_path, scalers):
    model, bundle = scalers[0]
    with Cluster({"TAPWISE_DATA_DIR": str(tmp_path / "data")}, tmp_path) as cluster:
        command = [
            "uvicorn",
            "--factory",
            "tapwise_server.asgi:create_app",
            "--host",
            "127.0.0.1",
            "--port",
            0,
        ]
        process = cluster.start([sys.executable, "-m", *command], TAPWISE_NEW_SHAPES="wait")
        url = cluster.said(process, r"running on (\S+) ")
        with Api(url) as api, tapwise.Client(url) as client:

            def is_waiting():
                return 'tapwise_queue_depth{model="scaler",waiting_for="load"} 1' in api.get("/metrics").text

            api.push(bundle, compile=False)
            # The model waits for its first compile, which takes far longer than this client stays.
            with unanswered(api, "scaler", json.dumps(request_for(x := noise(2, 2, 6, 6))).encode()):
                eventually(is_waiting)
            eventually(lambda: 'tapwise_responses_total{status="499"} 1' in api.get("/metrics").text)
            assert_matches(api.infer("scaler", x), in_torch(model, x))
            assert_matches(client.infer("scaler", {"x": x})["output"], in_torch(model, x))
            (worker,) = api.ok("GET", "workers")["items"]
        process.terminate()
        process.wait(60)
        assert not psutil.pid_exists(worker["pid"])
        assert "Traceback" not in process.log.read_text()


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "to_stderr", lambda *_, **__: None)  # this process's loggers are pytest's
    return asgi.create_app(Settings(data_dir=tmp_path, worker=False))


def test_without_a_token_only_loopback_is_answered(app):
    """The test client opens no socket: its URL is only what the application is told."""
    with TestClient(app, "http://192.0.2.1") as client:
        refused = client.get("/v2", headers={"Host": "localhost"})
        assert (refused.status_code, "only on loopback" in refused.text) == (403, True)
        made = client.post("http://127.0.0.1/api/v1/tokens", json={"name": "a", "scopes": ["infer"]})
        assert (
            client.get("/v2", headers={"Authorization": f"Bearer {made.json()['token']}"}).status_code == 200
        )


def test_a_root_path_changes_no_routes_scope(app):
    with TestClient(app, "http://127.0.0.1", root_path="/v2") as client:
        token = client.post("/v2/api/v1/tokens", json={"name": "a", "scopes": ["infer"]}).json()["token"]
        client.headers["Authorization"] = f"Bearer {token}"
        paths = ("/v2/v2", "/v2/api/v1/tokens", "/v2/v2/api/v1/tokens")
        assert [client.get(path).status_code for path in paths] == [200, 403, 404]


def test_a_server_that_skips_the_lifespan_is_told_so(app):
    with pytest.raises(RuntimeError, match="must run its lifespan"):
        asyncio.run(
            httpx.ASGITransport(app).handle_async_request(httpx.Request("GET", "http://localhost/v2"))
        )
