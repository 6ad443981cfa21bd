"""Every operation of the document, with a request that must succeed and with Schemathesis's own."""

import re
import zipfile

import pytest
import schemathesis
import sqlalchemy as sa
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.specs.openapi import checks

from tapwise_server.settings import Settings
from tapwise_server.store import tables
from tapwise_server.store.checkpoints import Checkpoints
from tapwise_server.store.outputs import Outputs
from tapwise_server.store.store import Store
from tests.support.cluster import request_for, zipped
from tests.support.references import noise
from tests.support.training import tensors

CHECKS = [checks.status_code_conformance, checks.content_type_conformance, checks.response_schema_conformance]
LAST = ("DELETE", "POST /api/v1/tokens")
"""These take away what the others need, or lock them out."""
TOKEN = "a-token-for-this-test"


@pytest.fixture
def served(pool, serve, scalers):
    """A client, the document's operations by label, and what exists to name in their paths."""
    server, api = serve(pool, scalers[0][1], token=TOKEN)
    api.headers["Authorization"] = f"Bearer {TOKEN}"
    dataset = api.ok("POST", "datasets", content=tensors(x=noise(2, 2, 6, 6)))["id"]
    job = api.finished(api.jobs()[-1]["id"])["id"]
    real = {"name": "scaler", "version": str(server.versions[0].version), "dataset": dataset, "job": job}
    results = schemathesis.openapi.from_dict(api.ok("GET", "/openapi.json")).get_all_operations()
    return api, {result.ok().label: result.ok() for result in results}, real


def test_every_operation_succeeds_with_an_answer_that_the_document_describes(served, pool, scalers, tmp_path):
    (api, operations, real), called = served, set()

    def call(label, path=None, **options):
        method, template = label.split()
        response = api.request(method, template.format(**(path := real | (path or {}))), **options)
        assert response.status_code == 200, (label, response.text)
        operations[label].Case(path_parameters=path).validate_response(response, checks=CHECKS)
        called.add(label)
        return response

    forward, grad = request_for(noise(2, 2, 6, 6)), request_for(noise(2, 3, 12, 12))["inputs"][0]
    backward = {"inputs": [*forward["inputs"], grad | {"name": "grad.output"}]}
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        call(f"POST {model}/infer", json=forward)
        call(f"POST {model}/backward", json=backward)
    call("POST /api/v1/datasets", content=tensors(x=noise(1)))
    call("POST /api/v1/tokens", json={"name": "spare", "scopes": ["infer"]})
    spare = {"name": "spare", "version": 1, "alias": "live"}
    for _ in range(2):
        call(
            "POST /api/v1/models/{name}/versions",
            spare,
            content=zipped(scalers[1][1]),
            params={"compile": False},
        )
    call("PUT /api/v1/models/{name}/aliases/{alias}", spare, json={"version": 2})
    call("POST /api/v1/models/{name}/versions/{version}/promote", spare)

    waiting = {"kind": "compile", "model": "scaler", "target": "tpu"}  # for a device that no worker has
    real["job"] = call("POST /api/v1/jobs", json=waiting).json()["id"]
    for verb in ("cancel", "resume", "cancel"):
        call(f"POST /api/v1/jobs/{{job}}/{verb}")
    store = Store(Settings(data_dir=pool))
    Checkpoints(store, real["job"], sa.select(1)).save({"weight": noise(2)}, {"step": 1}, ["last"])
    (outputs := Outputs(store, real["job"])).plan([["a.png"]], sa.select(1))
    store.database.write(tables.shards.update().values(holder="a", delivery=1))
    with zipfile.ZipFile(shard := tmp_path / "shard", "w") as archive:
        archive.writestr("manifest", b"")
    outputs.publish(0, ("a", 1), shard, {})
    store.database.write(
        tables.jobs.update().filter_by(id=real["job"]).values(kind="train")
    )  # for its curves
    with store.database.writing() as connection:
        about = {"dataset": real["dataset"], "split": "all", "kind": "evaluate", "job": real["job"]}
        store.scores.record(connection, store.registry.get("scaler"), metrics={"psnr": 30.0}, **about)
    store.database.engine.dispose()

    for label in operations:
        if label.startswith("GET"):
            call(label)
    for verb in ("index", "models/{name}/unload", "models/{name}/load"):
        call(f"POST /v2/repository/{verb}")
    for owned in (
        "models/{name}/aliases/{alias}",
        "models/{name}/versions/{version}",
        "models/{name}",
        "tokens/{name}",
    ):
        call(f"DELETE /api/v1/{owned}", spare)
    call("DELETE /api/v1/jobs/{job}/checkpoint")
    call("DELETE /api/v1/jobs/{job}/output")
    call("DELETE /api/v1/datasets/{dataset}")
    call("POST /api/v1/store/collect")
    assert called == set(operations)


@pytest.mark.parametrize("examples", [4, pytest.param(150, marks=pytest.mark.conformance)])
def test_no_request_gets_a_500_or_an_answer_that_the_document_lacks(served, examples):
    api, operations, real = served

    def call(case):
        for known in (
            {name: real.get(name, "a") for name in case.path_parameters or {}},
            case.path_parameters,
        ):
            case.path_parameters = known
            response = case.call(base_url=str(api.base_url), headers={"Authorization": f"Bearer {TOKEN}"})
            assert response.status_code not in (401, 500), (case, response.text)
            case.validate_response(response, checks=CHECKS)

    options = {"derandomize": True, "database": None, "deadline": None, "phases": [Phase.generate]}
    for operation in sorted(operations.values(), key=lambda each: each.label.startswith(LAST)):
        valid, invalid = (operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode)
        test = given(case=valid | invalid)(lambda case: call(case))
        settings(max_examples=examples, suppress_health_check=list(HealthCheck), **options)(test)()
        api.post("/v2/repository/models/scaler/load")


def test_the_page_loads_nothing_from_the_network(tmp_path, serve):
    _, api = serve(tmp_path)
    links = re.findall(r'(?:src|href)="([^"]+)"', page := api.get("/docs").text)
    assert (len(links), "://" in page) == (3, False)
    assert [api.get(link).status_code for link in links] == [200] * 3
