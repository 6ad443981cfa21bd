"""Tapwise installed into a clean environment, outside the checkout."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = [
    pytest.param("wheel", marks=pytest.mark.acceptance),
    pytest.param("git", marks=pytest.mark.conformance),
]


@pytest.mark.parametrize("source", SOURCES)
def test_the_demo_runs_from_a_clean_installation(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([sys.executable, "-m", "venv", "clean"], check=True)
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["clean/bin/pip", "wheel", "--quiet", "--no-deps", ROOT], check=True)
        (wanted,) = tmp_path.glob("tapwise-*.whl")
        shipped = set(zipfile.ZipFile(wanted).namelist())
        pages = {str(file.relative_to(ROOT / "server")) for file in ROOT.glob("server/*/console/static/*")}
        assert {"tapwise/py.typed", "tapwise_server/console/static/index.html", *pages} <= shipped
    install = [
        "clean/bin/pip",
        "install",
        "--quiet",
        "--no-compile",
        "--constraint",
        ROOT / "constraints.txt",
    ]
    subprocess.run([*install, wanted], check=True)
    output = subprocess.check_output(["clean/bin/tapwise", "demo"], text=True)
    print(output)
    differences, scores = (
        list(map(float, re.findall(rf"{label} (\S+)", output))) for label in ("from PyTorch:", "mean IoU")
    )
    assert (len(differences), max(differences) < 1e-5) == (2, True)
    assert scores[0] < 0.5 < 0.8 < scores[-1]
