"""The registry and the store over HTTP, on SQLite with a folder and on PostgreSQL with S3."""

import errno
import json
import os
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from obstore.store import S3Store

import tapwise
from tapwise_export.format import archive
from tapwise_server.jobs.services import Services
from tapwise_server.process import Server
from tapwise_server.settings import Settings
from tapwise_server.store import backends, bucket, tables
from tapwise_server.store.database import migration_options
from tests.support.archives import files_of, zip_of
from tests.support.cluster import Api, zipped


@pytest.fixture
def api(settings):
    with Server(settings).in_background() as url, Api(url) as client:
        yield client


def stored(settings):
    """Every file in the store and in scratch."""
    files = [path for path in settings.data_dir.glob("s*/**/*") if path.is_file()]
    return files + (
        S3Store.from_url(settings.store_url, client_options={"allow_http": True}).list().collect()
        if settings.store_url
        else []
    )


def test_versions_aliases_downloads_and_collection(api, settings, scalers, tmp_path):
    (_, first), (model, second) = scalers
    pushed = api.push(first, shape="batch=3")
    assert (pushed["version"], pushed["shapes"], api.job(pushed["jobs"][0])["state"]) == (
        1,
        [{"batch": 3}],
        "queued",
    )
    only_first = len(stored(settings))
    api.ok("PUT", "models/scaler/aliases/production", json={"version": 1})
    assert api.push(second, parent="production")["parent"] == 1
    assert api.ok("GET", "models")["items"] == [
        {"name": "scaler", "versions": [1, 2], "aliases": {"production": 1}}
        | {"latest": 2, "candidates": [], "previous": {"latest": 1}}
    ]
    assert api.ok("GET", "/v2/models/scaler@production")["versions"] == ["1", "2"]

    (download := tmp_path / "download").write_bytes(
        api.get("/api/v1/models/scaler/versions/production/bundle").content
    )
    archive.unzip(download, tmp_path / "copy", 1 << 20)
    assert tapwise.load(tmp_path / "copy").manifest == first.manifest
    model.load_state_dict(safetensors.torch.load(api.get("/api/v1/models/scaler/versions/2/weights").content))
    assert (model.conv.weight.detach().numpy() == second.weights["conv.weight"]).all()

    refused = api.delete("/api/v1/models/scaler/versions/1")
    assert (refused.status_code, "scaler@production" in refused.text) == (409, True)
    assert api.ok("POST", "store/collect")["files"] == 0
    api.ok("DELETE", "models/scaler/versions/2")
    assert api.ok("POST", "store/collect")["files"] > 0
    assert len(stored(settings)) == only_first
    assert (
        "has no version '2'; it has 1, production" in api.get("/v2/models/scaler/versions/2").json()["error"]
    )
    assert api.ok("DELETE", "models/scaler@1/aliases/production")["aliases"] == {}
    assert api.ok("DELETE", "models/scaler")["deleted"] == [1]
    api.ok("POST", "store/collect")
    assert (stored(settings), api.ok("GET", "models")["items"]) == ([], [])
    assert api.push(first)["version"] == 3  # a number is never used twice


def test_only_a_promotion_gives_the_name_to_a_candidate(api, services, scalers):
    def publish(**options):
        return services.bundles.publish("scaler", scalers[0][1].path, **options)

    def served():
        return int(api.ok("GET", "/v2/models/scaler")["parameters"]["version"])

    with pytest.raises(tapwise.TapwiseError, match="its first cannot be a candidate"):
        publish(candidate=True)
    publish(), publish(candidate=True)
    assert (served(), api.ok("GET", "models/scaler/versions/latest")["version"]) == (1, 1)
    assert "Promote another first, such as scaler@2" in api.delete("/api/v1/models/scaler/versions/1").text
    publish(), publish(candidate=True)
    assert (served(), api.ok("GET", "models/scaler")["candidates"]) == (3, [2, 4])
    with tapwise.Client(str(api.base_url)) as client:
        promoted = client.promote("scaler@2")
        assert (promoted.latest, promoted.candidate, served()) == (True, False, 2)
        assert (client.promote("scaler@1").version, served()) == (1, 1)
        for number in (1, 3, 3):
            client.alias(f"scaler@{number}", "production")
    assert api.ok("GET", "models/scaler")["previous"] == {"production": 1, "latest": 2}
    assert (api.ok("DELETE", "models/scaler/versions/1")["latest"], served()) == (2, 2)
    assert api.ok("GET", "models/scaler")["previous"] == {"latest": 3}


def test_scores_stay_with_their_version(api, services, scalers):
    version, store = services.bundles.publish("scaler", scalers[0][1].path), services.store
    about = {"dataset": "d", "split": "val", "kind": "evaluate", "worst": [{"input": "a.png"}]}
    for job, value in (("first", 0.25), ("again", 0.5)):
        with store.database.writing() as connection:
            metrics = {"mean_iou": value, "confusion": [[1]]}
            store.scores.record(connection, version, job=job, metrics=metrics, **about)
    (brief,) = api.ok("GET", "models/scaler/versions/1")["scores"]
    (whole,) = api.ok("GET", "models/scaler/versions/1/scores")["items"]
    assert (brief["job"], brief["metrics"]) == ("again", {"mean_iou": 0.5})
    assert (whole["metrics"], whole["worst"]) == (metrics, about["worst"])
    api.ok("DELETE", "models/scaler")
    assert store.scores.of(version) == []


def test_pushes_and_collections_at_once(api, services, scalers):
    def push(number):
        version = api.push(scalers[number % 2][1])["version"]
        if number < 4:
            api.ok("DELETE", f"models/scaler/versions/{version}")
        api.ok("POST", "store/collect")
        return version

    with ThreadPoolExecutor(4) as pool:
        numbers = list(pool.map(push, range(8)))
    assert sorted(numbers) == list(range(1, 9))
    for number in numbers[4:]:
        with services.bundles.opened(services.store.registry.get("scaler", number)) as bundle:
            assert bundle.weights
    first = api.ok("GET", "models/scaler/versions", params={"limit": 3})
    rest = api.ok("GET", "models/scaler/versions", params={"limit": 3, "after": first["next"]})
    assert ([v["version"] for v in first["items"] + rest["items"]], rest["next"]) == (
        sorted(numbers[4:]),
        None,
    )


def test_zip_files_as_other_tools_make_them(api, scalers):
    files = files_of(scalers[0][1].path)
    forms = [
        {f"my model/{name}": content for name, content in files.items()}
        | {"__MACOSX/my model/._manifest.json": b""},
        {name.replace("/", "\\"): content for name, content in files.items()},
        {f"./{name}": content for name, content in files.items()}
        | {"./": b"", "executables/cpu.xla": b"ignored"},
    ]
    digests = {api.ok("POST", "models/scaler/versions", content=zip_of(form))["digest"] for form in forms}
    assert digests == {api.push(scalers[0][1])["digest"]}


def test_a_bad_bundle_is_refused_and_leaves_nothing(api, settings, scalers):
    files, whole = files_of(scalers[0][1].path), zipped(scalers[0][1])
    manifest, link = json.loads(files["manifest.json"]), zipfile.ZipInfo("link")
    link.external_attr = stat.S_IFLNK << 16

    def with_manifest(**changes):
        return zip_of({**files, "manifest.json": json.dumps({**manifest, **changes})})

    cases = [
        (whole[: len(whole) // 2], 400, "not a whole zip file"),
        (whole[:2000] + whole[3000:], 400, "not a whole zip file"),
        (b"", 400, "not a whole zip file"),
        (
            zip_of({**files, "weights.safetensors": files["weights.safetensors"][:-4]}),
            400,
            "weights.safetensors was",
        ),
        (zip_of({n: c for n, c in files.items() if n != "model.onnx"}), 400, "model.onnx is missing"),
        (zip_of({**files, "manifest.json": b"{"}), 400, "manifest.json cannot be read"),
        (zip_of({"readme.txt": b""}), 400, "it has 0 manifest.json files"),
        (with_manifest(format_version=2), 400, "has bundle format 2, and this release reads format 1"),
        (with_manifest(files={**manifest["files"], "../x": "0"}), 400, "'../x', which is outside the bundle"),
        (with_manifest(weights={}), 400, "weights.safetensors cannot be read"),
        (zip_of({**files, "../x": b""}), 400, "outside the bundle"),
        (zip_of({**files, link: b"elsewhere"}), 400, "is a link"),
        (zip_of(files, zipfile.ZIP_BZIP2), 400, "other than by deflate"),
        (zip_of({**files, "model.onnx": bytes(2 << 20)}), 413, "unpacked bundle is over the limit"),
        (bytes(2 << 20), 413, "--max-upload-mb"),
    ]
    for body, status, cause in cases:
        response = api.post("/api/v1/models/scaler/versions", content=body)
        assert (response.status_code, cause in response.json()["error"]) == (status, True), (
            cause,
            response.text,
        )
        assert str(settings.data_dir) not in response.text
    for path, cause in [
        ("a@b/versions", "cannot be a model's name"),
        ("a/versions?shape=width=3", "unknown input or"),
    ]:
        assert cause in api.post(f"/api/v1/models/{path}", content=whole).json()["error"]
    assert (stored(settings), api.ok("GET", "models")["items"], api.jobs()) == ([], [], [])


def test_a_disk_that_fills_while_publishing_leaves_nothing(api, settings, scalers, monkeypatch):
    backend = bucket.Bucket if settings.store_url else backends.Folder
    put, room = backend.put, iter(range(3))

    def filling(*arguments):
        if next(room, None) is None:
            Path("/dev/full").write_bytes(b"0")
        put(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(backend, "put", filling)
        response = api.post("/api/v1/models/scaler/versions", content=zipped(scalers[0][1]))
    assert (response.status_code, os.strerror(errno.ENOSPC) in response.text) == (507, True)
    assert (stored(settings), api.jobs()) == ([], [])
    assert api.push(scalers[0][1])["version"] == 1


def test_a_job_publishes_one_version_however_often_it_runs(services, scalers):
    made = [services.bundles.publish("scaler", bundle.path, parent=None, job="a1") for _, bundle in scalers]
    assert [(version.version, version.job) for version in made] == [(1, "a1")] * 2


def test_the_migrations_give_the_schema_and_a_newer_one_is_refused(services, settings):
    with services.store.database.writing() as connection:
        context = MigrationContext.configure(connection, opts=migration_options())
        assert compare_metadata(context, tables.metadata) == []
        connection.execute(sa.text("UPDATE tapwise_schema SET version_num = '9999'"))
    with pytest.raises(tapwise.InputError, match="is from a newer release"):
        Services(settings)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"database_url": "mysql://me:secret@127.0.0.1/x"}, "expected postgresql://"),
        ({"database_url": "secret"}, "is not a URL"),
        ({"store_url": "s3://bucket"}, "needs credentials"),
        ({"store_url": "gs://bucket"}, "expected a folder"),
        ({"host": "0.0.0.0"}, "set TAPWISE_TOKEN"),
        ({"token": "secret"}, "at least 16 characters"),
        ({"device": "gpu"}, r"TAPWISE_DEVICE.*'cpu', 'cuda' or 'tpu'"),
        ({"device": "tpu"}, "this machine has no tpu device"),
        ({"precision": "tf32"}, "cpu has no tf32"),
    ],
)
def test_bad_settings(tmp_path, given, cause):
    with pytest.raises(tapwise.TapwiseError, match=cause) as caught:
        Server(Settings.read(data_dir=tmp_path, port=0, worker=False, **given))
    assert "secret" not in str(caught.value).replace("to a secret", "")


@pytest.mark.parametrize("token", [None, "0123456789abcdef"])
def test_who_may_call(tmp_path, token):
    with Server(Settings(data_dir=tmp_path, port=0, worker=False, token=token)).in_background() as url:
        headers = [{}, {"Origin": url}, {"Origin": "http://page.test"}, {"Host": "page.test"}]
        headers += [{"Authorization": f"Bearer {value}"} for value in ("wrong", token)]
        statuses = [Api(url).get("/api/v1/models", headers=each).status_code for each in headers]
        assert statuses == ([401] * 5 + [200] if token else [200, 200, 403, 403, 200, 200])
        assert Api(url).ok("GET", "/v2/health/ready")["ready"]
