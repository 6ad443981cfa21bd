"""Each example, run as its first lines say."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import tapwise
from tests.support.cluster import Cluster
from tests.support.manual import assert_shows
from tests.support.services import need_compiler

EXAMPLES = Path(__file__).parents[2] / "examples"
PHOTO = "voc/JPEGImages/080.jpg"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.fixture(scope="module")
def url(folder):
    with Cluster({}, folder) as cluster:
        yield str(cluster.serve()[1].base_url)


@pytest.fixture(scope="module")
def run(folder, url):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def example(name, *arguments):
        command = ["python" if name.endswith(".py") else "bash", EXAMPLES / name, *arguments]
        environment = os.environ | {"TAPWISE_URL": url, "PATH": path}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        assert done.returncode == 0, done.stderr
        return done.stderr + done.stdout

    return example


@pytest.fixture(scope="module")
def fine_tuned(run):
    return run("fine_tune/run.sh")


def side_by_side(printed, metric):
    """The two versions' scores in the table of `tapwise evaluate`."""
    return map(float, re.search(rf"^{metric} +([\d.]+) +([\d.]+)$", printed, re.MULTILINE).groups())


@pytest.mark.acceptance
def test_the_better_version_is_promoted_and_loads_into_pytorch(fine_tuned, folder, url):
    head_only, all_layers = side_by_side(fine_tuned, "mean_iou")
    assert all_layers > max(head_only, 0.9)
    ours, true = (
        np.asarray(Image.open(folder / name)) for name in ("mask.png", "voc/SegmentationClass/080.png")
    )
    assert (ours == true)[true != 255].mean() > 0.97

    model, tuned = runpy.run_path(EXAMPLES / "fine_tune/model.py")["build"](3), tapwise.load(folder / "tuned")
    with tapwise.Client(url) as client:
        model.load_state_dict(client.state_dict("shapes@3"))
    expected = model.eval()(torch.tensor(tuned.sample_inputs["input"])).detach()
    np.testing.assert_allclose(tuned.run(tuned.sample_inputs)["output"], expected, rtol=1e-4, atol=1e-3)
    assert tuned.processing_spec.output.classes == ("ground", "disc", "box")


@pytest.mark.acceptance
def test_the_page_shows_the_example_and_what_it_prints(fine_tuned):
    """This costs no second training, as following the page would."""
    page, script = (
        (EXAMPLES / "../docs/fine-tuning.md").read_text(),
        (EXAMPLES / "fine_tune/run.sh").read_text(),
    )
    files = dict(re.findall(r"```yaml\n# (\S+)\n(.*?)```", page, re.DOTALL))
    assert {name: yaml.safe_load(text) for name, text in files.items()} == {
        path.name: yaml.safe_load(path.read_text()) for path in EXAMPLES.glob("fine_tune/*.yaml")
    }
    steps = re.findall(r"^\$ (?!tapwise serve)([^\n]*)\n(.*?)(?=^\$ |^```)", page, re.DOTALL | re.MULTILINE)
    assert steps
    for command, shown in steps:
        assert command in script.replace('"', "").replace("$here", "examples/fine_tune")
        assert_shows(fine_tuned, shown)


@pytest.mark.conformance
def test_a_pretrained_model_ends_at_most_two_points_below_pytorch(run):
    head_only, all_layers = side_by_side(run("digits/run.sh"), "accuracy")
    theirs = float(re.search(r"all layers: accuracy (\S+)", run("digits/in_pytorch.py", "digits"))[1])
    assert theirs > 0.9
    assert all_layers > max(head_only, theirs - 0.02)


@pytest.mark.acceptance
def test_curl(run, fine_tuned, folder):
    assert '"state": "succeeded"' in run("curl.sh", "shapes", PHOTO)
    assert (folder / "result.png").read_bytes() == (folder / "mask.png").read_bytes()


@pytest.mark.acceptance
def test_the_files_without_tapwise(run, fine_tuned):
    errors = list(map(float, re.findall(r"is within (\S+)", run("without_tapwise.py", "shapes"))))
    assert (len(errors), max(errors) < 1e-4) == (2, True)


@pytest.mark.acceptance
def test_compiling_for_a_tpu(run, fine_tuned):
    need_compiler("tpu")
    assert (
        len(re.findall(r"tpu:v5e, (?:forward|backward).*?Estimate", run("compile_for_tpu.sh", "tuned"), re.S))
        == 2
    )
