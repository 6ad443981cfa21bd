"""The manual's task pages, followed as a reader follows them.

In a page, a code block that begins with a comment such as `# job.yaml` is a file to save. A `console` block
holds commands, each after `$ `, and the lines that they print. Those lines must appear in order, and `...`
stands for any text. Decimal numbers may differ, so a page that promises a value asserts it, or rounds it to a
whole number.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.support.cluster import Cluster
from tests.support.manual import assert_shows
from tests.support.services import need_compiler

pytestmark = pytest.mark.acceptance
ROOT = Path(__file__).parents[2]
ADDRESS = "127.0.0.1:8000"


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Runs a `tapwise serve` command on a free port. Pages with the same command share its server."""
    started = {}
    with ExitStack() as clusters:

        def address_and_log(command):
            if command not in started:
                cluster = clusters.enter_context(Cluster({}, tmp_path_factory.mktemp("server")))
                process, api = cluster.serve(*shlex.split(command)[2:])
                started[command] = api.base_url.netloc.decode(), process.log.read_text()
            return started[command]

        yield address_and_log


def follow(page, folder, serve):
    (folder / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    address, commands = ADDRESS, 0
    for block in MarkdownIt().parse((ROOT / "docs" / page).read_text()):
        if block.type == "fence" and (name := re.match(r"# (\w+\.\w+)\n", block.content)):
            (folder / name[1]).write_text(block.content.replace(ADDRESS, address))
        if block.info != "console":
            continue
        for step in re.split(r"^\$ ", block.content, flags=re.MULTILINE)[1:]:
            command, _, shown = step.partition("\n")
            if command.startswith("tapwise serve"):
                address, printed = serve(command)
                environment["TAPWISE_URL"] = f"http://{address}"
            else:
                done = subprocess.run(
                    ["bash", "-o", "pipefail", "-c", command.replace(ADDRESS, address)],
                    cwd=folder,
                    env=environment,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
                printed = done.stdout
                assert done.returncode == (1 if shown.startswith("error:") else 0), f"{command}\n{printed}"
            print(f"$ {command}\n{printed}")
            assert_shows(printed.replace(address, ADDRESS), shown)
            commands += 1
    assert commands, f"{page} has no commands"


def test_serving_a_hugging_face_model(tmp_path, serve):
    shutil.copy(files("sklearn.datasets.images") / "china.jpg", tmp_path / "photo.jpg")
    follow("hugging-face.md", tmp_path, serve)


def test_running_a_ct_model_on_dicom(tmp_path, serve):
    follow("ct-scans.md", tmp_path, serve)


def test_deploying_on_virtual_devices(tmp_path, serve):
    need_compiler("cuda")
    follow("gpu.md", tmp_path, serve)


def test_moving_from_triton_or_torch_xla(tmp_path, serve):
    follow("migrating.md", tmp_path, serve)
