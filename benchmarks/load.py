"""Load on loopback, from wrk: each client sends its next request as soon as it has an answer."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

LENGTH = "Inference-Header-Content-Length"
_SCRIPT = """
function init(arguments) wrk.method, wrk.body = "POST", io.open(arguments[1], "rb"):read("*a") end
function done(s, latency)
  local lost = s.errors.connect + s.errors.read + s.errors.write + s.errors.timeout
  print(string.format("[%d, %d, %d, %d, %d, %d]",
    s.requests, s.duration, latency:percentile(50), latency:percentile(99), s.errors.status, lost))
end
"""


class Request(NamedTuple):
    url: str
    body: bytes
    headers: Mapping[str, str]


class Load(NamedTuple):
    a_second: float
    median_ms: float
    p99_ms: float
    refused: int
    lost: int

    def __str__(self) -> str:
        times = (f"{ms:,.2f}" if ms < 100 else f"{ms:,.0f}" for ms in (self.median_ms, self.p99_ms))
        return " / ".join([f"{self.a_second:,.{int(self.a_second < 100)}f}", *times])


def encoded(url: str, inputs: Mapping[str, NDArray[Any]], binary: bool, **fields: Any) -> Request:
    """Float32 tensors in the inference protocol."""
    entries = [
        {"name": name, "shape": x.shape, "datatype": "FP32"}
        | ({"parameters": {"binary_data_size": x.nbytes}} if binary else {"data": x.ravel().tolist()})
        for name, x in inputs.items()
    ]
    if not binary:
        return Request(
            url, json.dumps({"inputs": entries, **fields}).encode(), {"Content-Type": "application/json"}
        )
    head = json.dumps({"inputs": entries, "parameters": {"binary_data_output": True}, **fields}).encode()
    return Request(url, b"".join([head, *(x.tobytes() for x in inputs.values())]), {LENGTH: str(len(head))})


def apply(request: Request, clients: int, seconds: int) -> Load:
    if not shutil.which("wrk"):
        raise SystemExit("This needs wrk, which Debian and Ubuntu have under that name.")
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder) / "post.lua").write_text(_SCRIPT)
        (body := Path(folder) / "body").write_bytes(request.body)
        command = ["wrk", "-t1", f"-c{clients}", f"-d{seconds}s", "--timeout=60s", f"--script={script}"]
        command += [f"--header={name}: {value}" for name, value in request.headers.items()]
        output = subprocess.check_output([*command, request.url, "--", str(body)], text=True)
    requests, microseconds, median, p99, refused, lost = json.loads(output.splitlines()[-1])
    return Load(requests / microseconds * 1e6, median / 1e3, p99 / 1e3, refused, lost)
