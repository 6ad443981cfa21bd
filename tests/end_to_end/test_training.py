"""Training jobs on real servers and workers."""

import json

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tapwise
from tapwise.cli.job_progress import outcome
from tests.support.cluster import Cluster, command, job_process
from tests.support.models import segmenter, segmenter_bundle
from tests.support.pictures import photo, saved
from tests.support.references import assert_matches, in_torch, noise
from tests.support.services import eventually, need_compiler

X = noise(10, 3, 8, 8)
COLUMNS = {"input": X, "y": (X.sum(1) > 0).astype(np.int64)}
RECIPE = {"label": "y", "loss": "cross_entropy", "batch_size": 5}


@pytest.fixture(scope="module")
def system(tmp_path_factory, export_once):
    """A cluster, its server's API, and a client. The model's first version is compiled."""
    bundle = segmenter_bundle(export_once)
    folder = tmp_path_factory.mktemp("training")
    with Cluster({"TAPWISE_DATA_DIR": str(folder / "data")}, folder) as cluster:
        cluster.worker()
        _, api = cluster.serve("--no-worker")
        with tapwise.Client(str(api.base_url)) as client:
            client.push(bundle, wait=True)
            yield cluster, api, client


@pytest.mark.acceptance
def test_a_killed_and_a_cancelled_job_end_on_the_bits_of_an_undisturbed_one(system):
    cluster, api, client = system
    dataset, recipe = (
        client.upload_dataset(COLUMNS),
        RECIPE | {"steps": 4000, "checkpoint_every": 50, "seed": 3},
    )
    result = client.train("segmenter@1", dataset, **recipe).wait()
    expected = client.state_dict(f"segmenter@{result['version']}")

    job, reached = client.train("segmenter@1", dataset, **recipe), 0
    for is_killed in (True, False):
        api.until(
            job.id,
            lambda j, reached=reached: j["state"] == "running" and j["progress"]["step"] > reached + 100,
        )
        cluster.freeze(child := job_process(cluster.processes[0]))
        reached = job.refresh().progress["step"]
        assert api.delete("/api/v1/models/segmenter/versions/1").status_code == 409
        if is_killed:
            child.kill()
            api.until(job.id, lambda found: found["crashes"])
        else:
            assert (job.cancel().state, api.get(f"/api/v1/jobs/{job.id}/checkpoint").status_code) == (
                "cancelled",
                200,
            )
            eventually(lambda child=child: not child.is_running())
            job.resume()
    version = f"segmenter@{job.wait()['version']}"
    starts = [e["progress"]["step"] for e in job.events() if "compiling" in e["progress"].get("stage", "")]
    assert len({*starts}) == 3, starts
    torch.testing.assert_close(client.state_dict(version), expected, rtol=0, atol=0)

    model, newest = segmenter(), next(client.jobs()).id
    model.load_state_dict(expected)
    assert_matches(client.infer(version, {"input": X[:2]})["output"], in_torch(model, X[:2]))
    assert (next(client.jobs()).id, result["check"]["state"]) == (newest, "verified")  # nothing was compiled
    assert result["loss"] < 0.5


def test_the_command_trains_on_a_folder_from_a_job_file_as_people_save_it(system, tmp_path):
    _, api, client = system
    for number in range(6):
        picture = photo(20, 12 + number, seed=number)
        mask = picture.getchannel(0).point(lambda value: 255 * (value > 127))
        for name, data in (
            (f"images/{number}.JPG", saved(picture, "jpeg")),
            (f"masks/{number}.png", saved(mask, "png")),
        ):
            (path := tmp_path / "my data" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    (tmp_path / "my data/.DS_Store").write_bytes(b"\0")
    text = "model: segmenter@1\ndataset: my data\noptimizer: {name: Adam, lr: 1e-2}\n"
    text += "epochs: 2\nbatch_size: 4\nvalidation: 0.3\n"

    def train(text, status):
        (tmp_path / "job.yaml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
        options = ["--logdir", tmp_path / "runs/1", "--json", "--url", str(api.base_url)]
        return command("train", tmp_path / "job.yaml", *options, status=status)

    assert "foreground in some datasets and ignore in others" in train(text, 1).stderr
    assert "Did you mean 'batch_size'" in train(text.replace("batch_size", "batchsize"), 1).stderr
    done = train(text + "classes: {0: 0, 255: 1}\n", 0)
    job = json.loads(done.stdout)
    assert ("validation loss" in done.stderr, " left" in done.stderr) == (True, True)
    assert set(job["result"]["validation"]) == {"loss", "accuracy", "mean_iou", "dice"}
    assert client.versions("segmenter")[-1].job == job["id"]
    told = [event["progress"] for event in client.job(job["id"]).events() if "loss" in event["progress"]]
    assert (told[-1]["lr"], told[-1]["samples_per_second"] > 0) == (0.01, True)
    drawn = EventAccumulator(str(tmp_path / "runs/1")).Reload().Scalars("validation/loss")
    assert drawn[-1].value == pytest.approx(job["result"]["validation"]["loss"])


def test_only_a_version_that_beats_its_parent_takes_the_bare_name(system):
    client = system[2]
    recipe = RECIPE | {"validation": 0.5, "steps": 20, "publish": "if_better", "freeze_batch_norm": True}
    dataset = client.upload_dataset(COLUMNS)
    better, same = (
        client.train("segmenter@1", dataset, **recipe, optimizer={"lr": lr}).wait() for lr in (0.03, 0)
    )
    assert (better["candidate"], same["candidate"]) == (False, True)
    assert better["validation"]["loss"] < better["parent_validation"]["loss"] == same["validation"]["loss"]
    torch.testing.assert_close(*map(client.state_dict, ("segmenter", f"segmenter@{better['version']}")))
    assert f"`tapwise models promote segmenter@{same['version']}`" in outcome(same)


@pytest.mark.acceptance
def test_a_job_gives_the_model_new_classes(system):
    client, names = system[2], ["low", "007", "high"]
    dataset = client.upload_dataset(COLUMNS | {"y": np.digitize(X.sum(1), [-1, 1])})
    fields = {"head": {"classes": names}, "publish": "candidate", "steps": 2}
    result = client.train("segmenter@1", dataset, **RECIPE, **fields).wait()
    assert (sorted(result["new_weights"]), result["check"]["state"]) == (["3.bias", "3.weight"], "verified")
    assert client.state_dict(f"segmenter@{result['version']}")["3.weight"].shape == (3, 4, 1, 1)


def test_a_nan_publishes_nothing_and_keeps_a_checkpoint(system):
    _, api, client = system
    before, x = client.versions("segmenter"), X.copy()
    x[7] = np.nan
    dataset = client.upload_dataset(COLUMNS | {"input": x})
    job = client.train("segmenter@1", dataset, **RECIPE, steps=4, shuffle=False, checkpoint_every=1)
    with pytest.raises(tapwise.JobError, match=r"NaN at step 2.*checkpoint of step 1 is kept"):
        job.wait()
    assert (client.versions("segmenter"), api.get(f"/api/v1/jobs/{job.id}/checkpoint").status_code) == (
        before,
        200,
    )
    client.delete_dataset(dataset)
    assert dataset not in [each["id"] for each in client.datasets()]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"label": "why"}, "why"),
        ({"freeze": "backbone"}, "matches no parameter"),
        ({"optimizer": {"learning_rate": 1}}, "Did you mean 'optimizer.lr'"),
        ({"device": "tpu:v99"}, "tpu:v99"),
    ],
)
def test_what_can_be_known_is_refused_at_submission(system, fields, message):
    client = system[2]
    with pytest.raises(tapwise.RemoteError, match=message) as caught:
        client.train("segmenter", client.upload_dataset(COLUMNS), **RECIPE | fields, steps=1)
    assert caught.value.status == 400


@pytest.mark.parametrize("device", ["tpu:v5e", "cuda:h100"])
def test_a_step_is_compiled_ahead_for_a_device_that_is_not_here(system, device):
    need_compiler(device.partition(":")[0])
    client = system[2]
    dataset = client.upload_dataset(COLUMNS)
    result = client.train("segmenter", dataset, **RECIPE, steps=1, device=device, compile_only=True).wait()
    assert (result["target"], result["fits"], result["ran"]) == (device, True, False)
    assert 0 < result["peak_memory_bytes"] < result["device_memory_bytes"]
    job = client.train("segmenter", dataset, **RECIPE, steps=1, device=device)
    assert "tapwise worker" in eventually(lambda: job.refresh().data["waiting"])
    job.cancel()
