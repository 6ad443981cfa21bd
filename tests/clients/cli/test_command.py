"""The command's options, reports and errors."""

import json
import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest

from tapwise.cli import main
from tests.support import onnx_files
from tests.support.references import assert_matches, in_torch, noise

MODEL = """
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Conv2d(3, 2, 3, padding=1, padding_mode="reflect")

def broken():
    raise RuntimeError("no checkpoint")
"""


@pytest.fixture
def tapwise(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in a folder with a model.py. Returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("tapwise.cli.keep_freed_memory", lambda: None)
    (tmp_path / "model.py").write_bytes(b"\xef\xbb\xbf" + MODEL.replace("\n", "\r\n").encode())

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tapwise", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return run


def test_export_prints_the_errors_and_needs_force_to_replace(tapwise):
    command = ["export", "model.py:build", "-o", "conv", "--input", "input=batch:2, 3, height:8, 8"]
    status, out, _ = tapwise(*command)
    assert status == 0
    assert "input: float32[batch, 3, height, 8]" in out
    assert "(tolerance 0.0001) at batch=3" in out
    assert "--force" in tapwise(*command)[2]
    report = json.loads(tapwise(*command, "--force", "--formats", "onnx", "--json")[1])
    assert report["formats"]["stablehlo"]["state"] == "absent"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.py:build", "--input", "x=1,3,8,8"], "unknown input 'x'; expected 'input'"),
        (["model.py:build", "--input", "input=1,4,8,8"], "to have 3 channels, but got 4"),
        (["model.py:build", "--input", "input=batch,3,8,8"], "got 'batch'"),
        (["model.py:build", "--input", "input=n:1,3,n:8,8"], "n is 1"),
        (["model.py:build", "--input", "1,3,8,8"], "expected something like"),
        (["model.py:build", "--input", "input=99999,99999"], "over the limit"),
        (["model.py:build"], "--input input="),
        (["model.py:build", "--input", "input=1,3,h:8:16..32,8"], "break their own limit h >= 16"),
        (["model.py:build", "--input", "input=float64:1,3,8,8"], "should be the same"),
        (["model.py:build", "--input", "input=1,3,8,8", "--sample", "model.py"], "needs --processing"),
        (["model.py:build", "--input", "input=1,3,8,8", "--weights", "model.py"], "is not a whole"),
        (["model.py:build", "--formats", "tflite"], "unknown format 'tflite'"),
        (["model.py:biuld"], "Did you mean 'build'?"),
        (["model.py:broken"], "RuntimeError: no checkpoint"),
        (["missing.py:build"], "there is no file missing.py"),
        (["no.such.package:build"], "No module named"),
        (["model.py"], "expected file.py:factory"),
    ],
)
def test_a_bad_export_writes_nothing(tapwise, tmp_path, arguments, message):
    status, _, err = tapwise("export", "-o", "out", *arguments)
    assert status == 1
    assert message in err
    assert {path.name for path in tmp_path.iterdir()} <= {"model.py", "__pycache__"}


def test_inspect(tapwise, unet):
    assert "Guard    height >= 8" in tapwise("inspect", unet[1].path)[1]
    assert (
        json.loads(tapwise("inspect", unet[1].path, "--json")[1])["ops"]["aten.upsample_bicubic2d.vec"] == 1
    )
    assert "is not a bundle" in tapwise("inspect", ".")[2]


@pytest.mark.parametrize("saved", [np.array, np.asfortranarray, lambda x: x.astype(">f4")])
def test_run(tapwise, unet, saved):
    x = noise(1, 3, 8, 12)
    np.save("my x.npy", saved(x))
    assert tapwise("run", unet[1].path, "--input", "x=my x.npy", "-o", "out.npz")[0] == 0
    assert_matches(np.load("out.npz")["output"], in_torch(unet[0], x))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: np.save(path, np.zeros((1, 3, 8, 8))), "expected dtype float32, got float64"),
        (lambda path: np.save(path, noise(1, 3, 9, 8)), "height=8 or 12"),
        (lambda path: np.save(path, np.array([{}])), "not a whole .npy file"),
        (lambda path: path.write_text("1,2,3"), "not a whole .npy file"),
        (lambda path: path.write_text(""), "not a whole .npy file"),
        (lambda path: None, "No such file"),
    ],
)
def test_a_bad_run_writes_nothing(tapwise, unet, tmp_path, write, message):
    write(tmp_path / "x.npy")
    status, _, err = tapwise("run", unet[1].path, "--input", "x=x.npy", "-o", "out.npz")
    assert status == 1
    assert message in err
    assert not (tmp_path / "out.npz").exists()


def test_inspect_lists_each_strategy_and_bench_times_both_engines(tapwise, scalers):
    path = scalers[0][1].path
    taps = json.loads(tapwise("inspect", path, "--json")[1])["resizes_and_pads"]
    assert [(tap["shape"], tap["result"]) for tap in taps] == [
        ([2, 2, 6, 6], [2, 2, 8, 8]),
        ([2, 3, 6, 6], [2, 3, 12, 12]),
    ]
    assert f"    tpu   {taps[1]['strategies']['tpu']}\n" in tapwise("inspect", path)[1]
    assert list(taps[0]["strategies"]) == ["cpu", "cuda", "tpu"]
    xla, runtime = json.loads(tapwise("bench", path, "--shape", "batch=3", "--seconds", 0, "--json")[1])
    assert (xla["engine"], runtime["engine"], runtime["sizes"]) == ("xla", "onnxruntime", {"batch": 3})
    assert runtime["error"] < 1e-5


def test_an_onnx_file_has_its_own_dtypes(tapwise, tmp_path):
    path = onnx_files.saved(onnx_files.parsed("(float[n] x) => (float[n] y) { y = Neg(x) }"), tmp_path)
    assert "is float32, and not float16" in tapwise("export", path, "-o", "m", "--input", "x=float16:4")[2]


def test_doctor_says_what_is_missing_and_creates_nothing(tapwise, tmp_path, monkeypatch):
    monkeypatch.setattr("tapwise_export.hardware.machine.version_of", {"jaxlib": "1"}.get)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, out, _ = tapwise("doctor", "--json", "--url", f"127.0.0.1:{closed.getsockname()[1]}")
    found = {each["name"]: each for each in json.loads(out)}
    assert (status, found["cpu compiler"]["found"], found["tpu compiler"]["found"]) == (0, True, False)
    assert 'pip install ".[tpu]"' in found["tpu compiler"]["detail"]
    assert all("tapwise serve" in found[name]["detail"] for name in ("database", "store", "server"))
    assert not (tmp_path / ".tapwise").exists()


def test_help_has_examples_and_completion_and_loads_no_heavy_library(tapwise):
    names = re.findall(r"^  (\w+)  ", tapwise("--help")[1].partition("Commands:")[2], re.MULTILINE)
    assert [name for name in names if "Example" not in tapwise(name, "--help")[1]] == ["demo"]
    assert tapwise("export")[0] == 2
    command = [sys.executable, "-X", "importtime", "-m", "tapwise"]
    imports = subprocess.run([*command, "export", "--help"], capture_output=True, text=True, check=True)
    loaded = {line.split()[-1] for line in imports.stderr.splitlines()}
    assert loaded & {"typer", "jax", "torch", "numpy", "httpx", "sqlalchemy"} == {"typer"}
    asking = {"_TAPWISE_COMPLETE": "complete_bash", "COMP_WORDS": "tapwise do", "COMP_CWORD": "1"}
    assert subprocess.run(command, env=os.environ | asking, capture_output=True).stdout == b"doctor\n"


def test_the_command_and_the_client_start_without_jax():
    """The command chooses JAX's platform first, and a client needs none."""
    modules = "tapwise.cli, tapwise.http.client, tapwise.http.remote_model"
    program = f"import sys, {modules}; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
