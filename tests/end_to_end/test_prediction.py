"""Folders through a model in batches: on the pool, through a server and on this machine."""

import io
import json
import zipfile

import numpy as np
import pytest
import sqlalchemy as sa

import tapwise
from tapwise.http.remote_model import RemoteModel
from tapwise_export.hardware.targets import Target
from tapwise_export.media import cases, provenance
from tapwise_lowering.codegen.cores import core_count
from tapwise_server.jobs import routing, spare_cores
from tapwise_server.jobs.kinds import predicting
from tapwise_server.jobs.services import Services
from tapwise_server.process import Server
from tapwise_server.settings import Settings
from tapwise_server.store.outputs import Outputs
from tests.support.cluster import Api, Cluster, command, job_process
from tests.support.pictures import opened, photo, saved
from tests.support.references import Call, noise
from tests.support.services import eventually

OPTIONS = {
    "formats": [],
    "dynamic": {"x": {0: "batch"}},
    "processing": {"input": {"fit": "resize"}, "output": {"kind": "image"}},
}


@pytest.fixture(scope="module")
def invert(export_once):
    return export_once("invert", Call(lambda x: 1 - x), noise(2, 3, 8, 8), **OPTIONS)


def write_photos(folder, count):
    """With one bad file. Gives the expected results, by name."""
    (folder / "süb").mkdir(parents=True)
    photos = {f"{'süb/' * (number % 2)}{number}.png": photo(8, 8, number) for number in range(count)}
    for name, image in photos.items():
        (folder / name).write_bytes(saved(image))
    (folder / "bad.jpg").write_bytes(b"\xff\xd8\xff cut short")
    return {name: 255 - np.asarray(image) for name, image in photos.items()}


def check(read, expected, model):
    for name, pixels in expected.items():
        assert np.array_equal(opened(read(name)), pixels), name
    entries = [json.loads(line) for line in read(provenance.NAME).splitlines()]
    assert sorted((e["input"], e.get("result"), e["model"]) for e in entries) == sorted(
        [("bad.jpg", None, model), *((name, name, model) for name in expected)]
    )


def files_in(folder):
    return lambda name: (folder / name).read_bytes()


def test_a_folder_is_batched_and_another_models_results_are_not_skipped(invert, export, tmp_path):
    expected, runs = write_photos(tmp_path / "in", 40), []
    bundle = tapwise.load(invert.path)
    bundle.run = lambda inputs, run=bundle.run: runs.append(len(inputs["x"])) or run(inputs)
    summary = bundle.predict_files(tmp_path / "in", out := tmp_path / "out")
    assert (runs, [path.name for path in summary.failed]) == ([32, 32], ["bad.jpg"])
    check(files_in(out), expected, "invert")
    assert len(bundle.predict_files(tmp_path / "in", out).skipped) == 40
    other = export(Call(lambda x: x * 1), noise(2, 3, 8, 8), **OPTIONS)
    other.predict_files(tmp_path / "in/0.png", out / "0.png")
    assert bundle.predict_files(tmp_path / "in", out).written == [out / "0.png"]
    assert len(other.predict_files(tmp_path / "in", out).written) == 40
    check(files_in(out), {name: 255 - pixels for name, pixels in expected.items()}, other.path.name)


def test_jobs_and_infer(invert, tmp_path):
    expected = write_photos(source := tmp_path / "data/store/inbox/monday", 70)
    (source / "link.png").symlink_to(source / "0.png")
    settings = Settings(data_dir=tmp_path / "data", port=0, predict_prefixes="inbox/")
    with (
        Server(settings, [invert.path]).in_background() as url,
        tapwise.Client(url) as client,
        Api(url) as api,
    ):
        job = client.predict_dataset("invert", prefix="inbox/monday")
        assert job.wait() | {"failures": []} == {
            **{"model": "invert", "version": 1, "written": 70, "failed": 1},
            **{"failures": [], "shards": 3, "runs": 3},
        }
        job.download(tmp_path / "out")
        check(files_in(tmp_path / "out"), expected, "invert@1")
        (source / "link.png").unlink()
        api.ok("DELETE", f"jobs/{job.id}/output")
        assert api.get(f"/api/v1/jobs/{job.id}/output").status_code == 404
        assert not list((tmp_path / "data/store/outputs").iterdir())
        for fields, cause in (
            ({"prefix": "inbox/../bundles"}, "is not allowed"),
            ({"prefix": "inbox2"}, "is not allowed"),
            ({}, "either a dataset or a prefix"),
            ({"prefix": "inbox", "format": "nii"}, "cannot be written as nii"),
        ):
            with pytest.raises(tapwise.RemoteError, match=cause):
                client.predict_dataset("invert", **fields)

        remote = RemoteModel(client._remote, "invert")
        assert len(remote.predict_files(source, tmp_path / "out", None, False, lambda *_: None).skipped) == 70
        remote.predict_files(source, tmp_path / "inferred", None, False, lambda *_: None)
        check(files_in(tmp_path / "inferred"), expected, "invert@1")
        (statistics,) = api.ok("GET", "/v2/models/invert/stats")["model_stats"]
        assert 32 in [batch["batch_size"] for batch in statistics["batch_stats"]]


@pytest.mark.acceptance
def test_each_result_exists_once_after_kills_and_the_command_downloads_it(installation, invert, tmp_path):
    expected = write_photos(tmp_path / "in", 600)
    with Cluster(installation | {"TAPWISE_LEASE_SECONDS": "4"}, tmp_path) as cluster:
        _, api = cluster.serve("--no-worker")
        workers = {cluster.worker_id(w): w for w in [cluster.worker("--target=cpu") for _ in range(2)]}
        api.push(invert, "invert", compile=False)
        with tapwise.Client(url := str(api.base_url)) as client:
            job = client.predict_dataset("invert", client.upload_dataset(tmp_path / "in"), shard_size=2)
        helper = eventually(lambda: [j for j in api.jobs() if j["id"] != job.id and j["progress"]["step"]])[0]
        job_process(workers[helper["worker"]]).kill()
        workers[api.job(job.id)["worker"]].kill()
        assert api.finished(job.id)["crashes"] == 1
        output = zipfile.ZipFile(io.BytesIO(api.get(f"/api/v1/jobs/{job.id}/output").content))
        assert sorted(output.namelist()) == sorted([*expected, provenance.NAME])
        check(output.read, expected, "invert@1")
        done = command("predict", "invert", "in", "-o", "out", "--url", url, status=1, cwd=tmp_path)
        assert ("Wrote 600 files" in done.stdout, "error: bad.jpg: " in done.stderr) == (True, True)
        check(files_in(tmp_path / "out"), expected, "invert@1")


@pytest.mark.acceptance
@pytest.mark.skipif(core_count() < 2, reason="no core is spare")
def test_thumbnails_take_a_workers_spare_cores(invert, tmp_path):
    expected = write_photos(tmp_path / "in", 6000)
    settings = Settings(data_dir=tmp_path / "data", port=0)
    with (
        Server(settings, [invert.path]).in_background() as url,
        tapwise.Client(url) as client,
        Api(url) as api,
    ):
        job = client.predict_dataset("invert", client.upload_dataset(tmp_path / "in"))
        job.wait()
        helpers = [api.finished(each["id"]) for each in api.jobs() if each["request"].get("helps") == job.id]
        assert sum(helper["result"]["shards"] for helper in helpers) > 0
        assert {helper["worker"] for helper in helpers} == {job.data["worker"]}
        job.download(tmp_path / "out")
    check(files_in(tmp_path / "out"), expected, "invert@1")


@pytest.mark.acceptance
def test_a_helper_takes_shards_only_if_its_worker_has_the_memory(invert, tmp_path):
    names = sorted(write_photos(tmp_path / "in", 4))
    settings = Settings(data_dir=tmp_path / "data", port=0)
    with (
        Server(settings, [invert.path]).in_background() as url,
        tapwise.Client(url) as client,
        Api(url) as api,
    ):
        services, dataset = Services(settings), client.upload_dataset(tmp_path / "in")
        spec = predicting.prepare({"model": "invert", "dataset": dataset}, services)
        unserved = routing.for_prediction(Target("tpu:v5e"))
        job = services.job_queue.submit(spec._replace(queue=unserved))
        found, _ = cases.group(names, invert.processing_spec.takes, lambda name: b"")
        Outputs(services.store, job.id).plan([found[:2], found[2:]], sa.select(1))
        for resident, shards in ((spare_cores.MAX_BYTES + 1, 0), (1 << 20, 2)):
            request = spec.request | {"helps": job.id, "resident": resident}
            helper = services.job_queue.submit(spec._replace(request=request, queue=routing.SPARE_CORES))
            assert api.finished(helper.id)["result"] == {"helped": job.id, "shards": shards}
