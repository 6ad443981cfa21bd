"""What months do to an installation: restarts, damaged files, a slow store, and old rows."""

import errno
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import safetensors.numpy
import sqlalchemy as sa

import tapwise
from tapwise_server.errors import DamagedError, StoreError
from tapwise_server.jobs import retention
from tapwise_server.jobs.services import Services
from tapwise_server.serving import folders
from tapwise_server.settings import Settings
from tapwise_server.store import backends, tables
from tapwise_server.store.bucket import Bucket
from tapwise_server.store.scratch import Scratch
from tests.support.references import noise
from tests.support.services import KEYS


@pytest.fixture
def released(tmp_path):
    """A data folder at revision 0002."""
    with tarfile.open(Path(__file__).parents[2] / "released/0.1.0-7876861/data.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "data"


def started(services, bundle):
    (folder,) = folders.open_folders([bundle.path], [])
    return folders.register(folder, services)[0].version


def test_only_a_changed_folder_changes_what_its_name_means(services, scalers, tmp_path, caplog):
    (_, first), (_, second) = scalers

    def push(bundle):
        services.bundles.publish("scaler", shutil.copytree(bundle.path, tmp_path / "copy"))
        shutil.rmtree(tmp_path / "copy")

    assert started(services, first) == 1
    push(second)
    assert started(services, first) == 2
    assert [started(services, bundle) for bundle in (second, first, first)] == [2, 1, 1]
    assert services.store.registry.get("scaler").version == 1  # also for a server with no folder
    assert "scaler now means scaler@1, which its folder holds. It meant version 2." in caplog.text
    push(second)
    assert started(services, first) == 3
    services.store.registry.delete("scaler", 1)
    assert started(services, first) == 3
    services.store.registry.delete("scaler")
    assert started(services, first) == 4


def test_the_migration_remembers_a_served_folder_and_keeps_every_row(released):
    engine = sa.create_engine(f"sqlite:///{released}/tapwise.db")
    with engine.begin() as connection:
        assert connection.scalar(sa.text("SELECT version_num FROM tapwise_schema")) == "0002"
        connection.execute(sa.text("UPDATE tapwise_jobs SET idempotency_key = 'serve x' WHERE number = 1"))
        jobs = connection.scalar(sa.text("SELECT count(*) FROM tapwise_jobs"))
    engine.dispose()
    services = Services(Settings(data_dir=released))
    with services.bundles.opened(services.store.registry.get("scaler", 1)) as bundle:
        shutil.copytree(bundle.path, released.parent / "scaler")
    assert started(services, tapwise.load(released.parent / "scaler")) == 2
    assert not any(retention.apply(services).values())
    assert len(services.job_queue.newest(100)) == jobs + 1
    for dataset in services.datasets.after("", 10):
        services.datasets.check(dataset.id)


def test_retention_keeps_what_versions_and_resumable_jobs_need(released):
    days = dict.fromkeys(("keep_jobs_days", "keep_events_days", "keep_executables_days"), 1)
    services = Services(Settings(data_dir=released, **days))
    database, version = services.store.database, services.store.registry.get("scaler", 2)
    (failed,) = services.job_queue.newest(10, state="failed")
    database.write(tables.executables.delete())
    report = {
        "sha256": "",
        "target": "cpu",
        "direction": "forward",
        "precision": "full",
        "cross_compiled": False,
    }
    report |= dict.fromkeys(("toolchain", "compile_seconds", "size_bytes", "peak_memory_bytes", "flops"))
    report |= {"estimated_seconds": None, "strategies": [], "ran": True, "checked": True, "note": ""}
    for key, rows, used_at in (("sample", 2, 0), ("old", 7, 0), ("recent", 9, database.now)):
        row = {
            "key": key,
            "graph": version.graph,
            "report": report | {"key": key, "shapes": {"x": [rows, 2, 6, 6]}},
        }
        database.write(tables.executables.insert().values(**row, used_at=used_at))
    database.write(tables.jobs.update().values(finished_at=database.now))
    assert retention.apply(services) | {"files": 0} == {"jobs": 0, "events": 0, "executables": 0, "files": 0}

    database.write(tables.jobs.update().values(finished_at=0))
    removed = retention.apply(services)
    assert (removed["jobs"] > 0, removed["events"] > 0, removed["executables"]) == (True, True, 0)
    assert {job.id for job in services.job_queue.newest(10)} == {version.job, failed.id}
    assert [event.data["state"] for event in services.job_queue.events(failed.id, 0, 99)] == ["failed"]

    database.write(tables.checkpoints.delete())
    removed = retention.apply(services)
    assert (removed["jobs"], removed["executables"]) == (1, 1)
    assert {report.key for report in services.executables.of_graph(version.graph)} == {"sample", "recent"}


def test_damaged_files_are_refused_and_uploading_them_again_mends_them(tmp_path, serve, scalers):
    server, api = serve(data := tmp_path / "data")
    datasets = server.models._services.datasets
    safetensors.numpy.save_file({"x": noise(500, 4)}, file := tmp_path / "columns.safetensors")
    with tapwise.Client(str(api.base_url)) as client:
        for suffix in ("", ".json"):
            stored = data / "store/datasets" / ((dataset := client.upload_dataset(file)) + suffix)
            stored.write_bytes(stored.read_bytes().replace(b"500", b"400"))
            with pytest.raises(DamagedError, match=r"does not match its SHA-256.*same file again mends it"):
                datasets.check(dataset) if suffix else datasets.fetch(dataset, tmp_path)
            (tmp_path / dataset).unlink(missing_ok=True)
            datasets.check(client.upload_dataset(file))
    api.push(bundle := scalers[0][1])
    for digest in (
        bundle.manifest.files["weights.safetensors"],
        api.ok("GET", "models/scaler/versions/1")["digest"],
    ):
        (stored := data / "store/bundles" / digest).write_bytes(stored.read_bytes()[:-1])
        refused = api.get("/api/v1/models/scaler/versions/1/bundle")
        assert (refused.status_code, "damaged" in refused.text) == (500, True)
        api.push(bundle)
        assert api.get("/api/v1/models/scaler/versions/1/bundle").status_code == 200


def test_a_failed_write_says_what_and_where(tmp_path):
    with pytest.raises(OSError, match=f"cannot write a checkpoint to {tmp_path}: No space") as caught:  # noqa: SIM117
        with Scratch(tmp_path).folder("a checkpoint"):
            Path("/dev/full").write_bytes(b"0")
    assert caught.value.errno == errno.ENOSPC


def test_the_store_is_never_called_in_a_write_transaction(tmp_path, serve, scalers, monkeypatch):
    server, api = serve(tmp_path)
    database, called = server.models._services.store.database, set()

    def watched(name, method):
        def call(*arguments):
            with database.engine.begin() as connection:
                connection.exec_driver_sql("PRAGMA busy_timeout=2000")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            called.add(name)
            return method(*arguments)

        return call

    for name in ("put", "chunks", "fetch", "delete"):
        monkeypatch.setattr(backends.Folder, name, watched(name, getattr(backends.Folder, name)))
    api.push(scalers[0][1])
    api.ok("DELETE", "models/scaler")
    assert (api.ok("POST", "store/collect")["files"] > 0, called >= {"put", "delete"}) == (True, True)


def test_a_file_that_is_stored_while_it_is_being_deleted_stays(services, tmp_path, monkeypatch):
    files, deleting, go_on = services.store.files, threading.Event(), threading.Event()
    (source := tmp_path / "file").write_bytes(b"content")
    delete = files.backend.delete

    def slowly(name):
        deleting.set()
        go_on.wait(60)
        return delete(name)

    def add(owner):
        with files.adding({"bundles/x": source}) as (connection, keep):
            if owner:
                keep(connection, owner)

    monkeypatch.setattr(files.backend, "delete", slowly)
    with ThreadPoolExecutor(2) as threads:
        dropped = threads.submit(add, None)
        assert deleting.wait(60)
        kept = threads.submit(add, "an owner")
        threading.Timer(0.3, go_on.set).start()
        assert (dropped.result(), kept.result()) == (None, None)
    assert b"".join(files.backend.chunks("bundles/x")) == b"content"


def test_a_403_for_a_missing_key_is_no_outage(monkeypatch):
    class NoListPermission(BaseHTTPRequestHandler):
        keys, is_allowed = set(), True

        def answer(self):
            if self.command == "PUT":
                self.keys.add(self.path)
            self.send_response(200 if self.is_allowed and self.path in self.keys else 403)
            for header in {
                "Content-Length": 0,
                "ETag": '"0"',
                "Last-Modified": self.date_time_string(),
            }.items():
                self.send_header(*header)
            self.end_headers()

        do_GET = do_HEAD = do_PUT = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), NoListPermission) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            for name, value in {**KEYS, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}.items():
                monkeypatch.setenv(name, value)
            bucket = Bucket("s3://bucket")
            assert bucket.delete("bundles/x") is None
            with pytest.raises(FileNotFoundError):
                next(bucket.chunks("bundles/x"))
            NoListPermission.is_allowed = False
            with pytest.raises(StoreError, match="failed to read bundles/x"):
                next(bucket.chunks("bundles/x"))
        finally:
            server.shutdown()
