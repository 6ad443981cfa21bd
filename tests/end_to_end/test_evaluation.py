"""Evaluation as a job and as a command, and the promotion that follows it."""

import json

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score
from typer.testing import CliRunner

import tapwise
from tapwise.cli import app
from tapwise_server.process import Server
from tapwise_server.settings import Settings
from tests.support.pictures import photo
from tests.support.references import Call, noise

NAMES = ["red", "green", "blue"]
COLORS = np.uint8([[255, 0, 0], [0, 255, 0], [0, 0, 255]])
OPTIONS = {
    "formats": [],
    "dynamic": {"x": {0: "batch"}},
    "processing": {"input": {"fit": "resize"}, "output": {"kind": "classes", "classes": NAMES}},
}


@pytest.fixture(scope="module")
def bundles(export_once):
    """The first takes a pixel's darkest channel for its class, and the second its brightest."""
    functions = {"darkest": lambda x: -x, "brightest": lambda x: 2 * x}
    return [export_once(name, Call(f), noise(2, 3, 16, 16), **OPTIONS) for name, f in functions.items()]


@pytest.fixture
def data(tmp_path):
    for number in range(10):
        image = photo(30 + number, 40, number)
        ids = np.asarray(image).argmax(-1).astype(np.uint8)
        for folder, picture in (("images", image), ("masks", ids), ("painted", COLORS[ids])):
            (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.asarray(picture)).save(tmp_path / "data" / folder / f"{number}.png")
    return tmp_path / "data"


def ious(bundle, data):
    said = [bundle.predict(data / f"images/{number}.png").array.ravel() for number in range(10)]
    true = [np.ravel(Image.open(data / f"masks/{number}.png")) for number in range(10)]
    return pytest.approx(jaccard_score(np.concatenate(true), np.concatenate(said), average=None).tolist())


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_local_bundles_side_by_side(bundles, data, monkeypatch):
    monkeypatch.chdir(bundles[0].path.parent)
    arguments = ["evaluate", "darkest", "./brightest", data, "--input", "images"]
    results = json.loads(run(*arguments, "--label", "masks", "--json"))
    for bundle, result in zip(bundles, results, strict=True):
        assert [entry["iou"] for entry in result["metrics"]["classes"]] == ious(bundle, data)
    colors = "#ff0000=red, '0,255,0': green, #0000FF:2"
    lines = [line.split() for line in run(*arguments, "--label", "painted", "--classes", colors).splitlines()]
    assert ["METRIC", "darkest", "./brightest"] in lines
    assert ["mean_iou", *(f"{result['metrics']['mean_iou']:.4f}" for result in results)] in lines
    for more, cause in (
        (["--classes", "0 1"], "--classes: expected a mapping"),
        (["--split", "nope"], "split: should be 'train', 'validation', 'test' or 'all'"),
        (["nowhere"], "there is no file or folder 'nowhere'"),
    ):
        with pytest.raises(tapwise.InputError, match=cause):
            run(*arguments, *more)


def test_a_job_is_checked_when_it_is_submitted_and_holds_its_version(bundles, data, tmp_path):
    settings = Settings(data_dir=tmp_path / "server", port=0, worker=False)
    with Server(settings).in_background() as url, tapwise.Client(url) as client:
        client.push(bundles[0], "m")
        dataset = client.upload_dataset(data)
        for options, cause in (
            ({"split": "test"}, "no labels for test"),
            ({"align": "median"}, "only for a depth model"),
            ({"wrost": 3}, "Did you mean 'worst'"),
        ):
            with pytest.raises(tapwise.RemoteError, match=cause):
                client.evaluate("m", dataset, input="images", label="masks", **options)
        job = client.evaluate("m", dataset, input="images", label="masks")
        assert (job.data["request"]["version"], job.progress["total"]) == (1, 10)
        for delete in (lambda: client.delete("m@1"), lambda: client.delete_dataset(dataset)):
            with pytest.raises(tapwise.RemoteError, match=f"job {job.id} "):
                delete()


@pytest.mark.acceptance
def test_a_candidate_is_compared_and_promoted_and_restarts_change_nothing(bundles, data, tmp_path):
    settings = Settings(data_dir=tmp_path / "server", port=0)

    def serving():
        return Server(settings, [bundles[0].path]).in_background()

    def meant(url):
        with tapwise.Client(url) as client:
            return client.metadata("darkest")["parameters"]["version"]

    with serving() as url, tapwise.Client(url) as client:
        assert "as a candidate" in run("push", bundles[1].path, "--name=darkest", "--candidate", "--url", url)
        arguments = ["darkest", "darkest@2", data, "--input", "images", "--label", "masks", "--url", url]
        results = json.loads(run("evaluate", *arguments, "--json"))
        for number, (bundle, result) in enumerate(zip(bundles, results, strict=True), 1):
            assert [entry["iou"] for entry in result["metrics"]["classes"]] == ious(bundle, data)
            (kept,) = client.scores(f"darkest@{number}")
            assert (kept["metrics"], kept["worst"]) == (result["metrics"], result["worst"])
        assert len(client.versions("darkest")) == 2
    with serving() as url:
        shown = run("models", "show", "darkest", "--url", url)
        assert (meant(url), "candidate" in shown) == ("1", True)
        assert f"mean_iou {results[1]['metrics']['mean_iou']:.4f}" in shown
        assert "darkest now means darkest@2" in run("models", "promote", "darkest@2", "--url", url)
    with serving() as url:
        assert meant(url) == "2"
