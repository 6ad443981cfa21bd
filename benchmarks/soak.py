"""1,000,000 mixed requests, with swaps, kills, stalled clients and photos: `python -m benchmarks.soak`.

Every answer is checked against PyTorch's for that request and that version. Then it overloads the server.
Health is asked all along, from a process of its own. Jobs keep coming, and retention keeps them for 30 s.
"""

import argparse
import gzip
import http.client
import io
import itertools
import json
import multiprocessing
import random
import socket
import sqlite3
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

import tapwise
from benchmarks import load
from benchmarks.processes import serving, working

CLIENTS = 16
KINDS = {
    "binary": 50,
    "photo": 5,
    "json": 15,
    "gzip": 5,
    "backward": 10,
    "bad shape": 4,
    "cut": 4,
    "metadata": 7,
}
PATH = "/v2/models/m@live"
LIMITS = ["--max-queue=64", "--header-seconds=5", "--idle-seconds=5", f"--keep-jobs-days={30 / 86400}"]
STALLS = (b"", b"POST /v2/mo", f"POST {PATH}/infer HTTP/1.1\r\nContent-Length: 9999\r\n\r\n{{".encode())


class Case:
    """An input, and each version's results for it."""

    def __init__(self, models: list[Any], rows: int, side: int) -> None:
        import torch

        x = torch.randn(rows, 3, side, side, requires_grad=True)
        grad = torch.randn(rows, 3, 2 * side, 2 * side)
        self.x, self.grad = x.detach().numpy(), grad.numpy()
        self.outputs = [model(x).detach().numpy() for model in models]
        self.grads = [torch.autograd.grad(model(x), x, grad)[0].numpy() for model in models]


def ask_photo(connection: http.client.HTTPConnection, number: int) -> str:
    """Each has its own pixels, which the model inverts."""
    pixels = np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    connection.request("POST", "/v2/models/invert/infer", file.getvalue())
    content = (response := connection.getresponse()).read()
    if response.status != 200:
        return f"{response.status} unexpected"
    return (
        "200 photo" if np.array_equal(np.asarray(Image.open(io.BytesIO(content))), 255 - pixels) else "wrong"
    )


def stall(address: str, sent: bytes) -> bool:
    """Whether the server ended it."""
    host, _, port = address.partition(":")
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        connection.sendall(sent)
        try:
            while connection.recv(1 << 16):
                pass
        except TimeoutError:
            return False
    return True


def database_bytes(path: Path) -> int:
    with closing(sqlite3.connect(path)) as connection:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return int(connection.execute(query).fetchone()[0])


def ask(connection: http.client.HTTPConnection, kind: str, case: Case, name: str) -> str:
    """What became of it: its status, or `wrong`."""
    inputs, path = {"input": case.x[:, :2] if kind == "bad shape" else case.x}, f"{PATH}/infer"
    if kind == "backward":
        inputs, path = inputs | {"grad.output": case.grad}, f"{PATH}/backward"
    _, body, headers = load.encoded("", inputs, kind != "json", id=name)
    if kind == "gzip":
        body, headers = gzip.compress(body, 1), {**headers, "Content-Encoding": "gzip"}
    if kind == "metadata":
        connection.request("GET", PATH)
    else:
        connection.request("POST", path, body[:-1] if kind == "cut" else body, headers)
    response = connection.getresponse()
    content, expected_status = response.read(), 400 if kind in ("bad shape", "cut") else 200
    if response.status != 200 or kind == "metadata":
        return f"{response.status}" + " unexpected" * (response.status != expected_status)
    answer = json.loads(content[: (start := int(response.getheader(load.LENGTH, len(content))))])
    expected = (case.grads if kind == "backward" else case.outputs)[int(answer["model_version"]) - 1].ravel()
    values = answer["outputs"][0].get("data") or np.frombuffer(content[start:][: expected.nbytes], np.float32)
    is_right = expected_status == 200 and answer["id"] == name and np.abs(values - expected).max() < 1e-4
    return f"200 from version {answer['model_version']}" if is_right else "wrong"


def _probe(address: str, pipe: Connection) -> None:
    times = []
    pipe.send("started")
    while not pipe.poll(0.02):
        started_at = time.perf_counter()
        connection = http.client.HTTPConnection(address)  # a new one each time, as an orchestrator's
        connection.request("GET", "/v2/health/ready", headers={"Connection": "close"})
        times.append((json.loads(connection.getresponse().read())["ready"], time.perf_counter() - started_at))
    pipe.send(times)


@contextmanager
def health(address: str, during: str) -> Iterator[None]:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=_probe, args=(address, theirs), daemon=True).start()
    ours.recv()
    yield
    ours.send("stop")
    ready, seconds = zip(*ours.recv(), strict=True)
    figures = np.percentile(seconds, [50, 99, 100]) * 1e3
    print(
        f"Health {during}: {sum(ready)} of {len(ready)} ready;",
        "p50 {:.1f}, p99 {:.1f}, worst {:.1f} ms".format(*figures),
    )


def mixed(
    address: str,
    cases: list[Case],
    total: int,
    server: psutil.Process,
    database: Path,
    events: dict[int, Any],
) -> bool:
    numbers, outcomes, resident, lock = itertools.count(1), Counter[str](), [], threading.Lock()

    stored = []

    def client(seed: int) -> None:
        chooser = random.Random(seed)
        with closing(http.client.HTTPConnection(address)) as connection:
            while (number := next(numbers)) <= total:
                (kind,) = chooser.choices(list(KINDS), list(KINDS.values()))
                if kind == "photo":
                    outcome = ask_photo(connection, number)
                else:
                    outcome = ask(connection, kind, chooser.choice(cases), str(number))
                with lock:
                    outcomes[outcome] += 1
                if number % (total // 10) == 0:
                    resident.append(server.memory_info().rss / 2**20)
                    stored.append(database_bytes(database) >> 10)
                if number in events:
                    connection.close()  # an event may outlast the server's keep-alive
                    events[number]()

    started_at = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as threads:
        list(threads.map(client, range(CLIENTS)))
    print(f"{total:,} requests in {time.perf_counter() - started_at:.0f} s:", dict(sorted(outcomes.items())))
    print("Resident MiB after each tenth:", *(f"{size:.0f}" for size in resident))
    print("Database KiB after each tenth:", *stored)
    return not any(name == "wrong" or "unexpected" in name for name in outcomes)


def main() -> None:
    import torch

    from benchmarks.serving import tiny

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=3, help="Of workers. A short run has room for one.")
    kills, total, models = (
        parser.parse_args().kills,
        parser.parse_args().requests,
        [tiny()[0] for _ in range(2)],
    )
    with ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory()))
        server, url = held.enter_context(serving(folder, "--no-worker", *LIMITS))
        workers, client = held.enter_context(working(folder, 2, "--target=cpu")), tapwise.Client(url)
        dynamic, address = {"input": {0: "batch", 2: "height", 3: "width"}}, url.removeprefix("http://")
        for number, model in enumerate(models):
            bundle = tapwise.export(
                model, (torch.randn(2, 3, 8, 8),), folder / str(number), dynamic=dynamic, formats=[]
            )
            client.alias(client.push(bundle, "m", wait=True), "live")
        invert = torch.nn.Conv2d(3, 3, 1)
        invert.load_state_dict({"weight": -torch.eye(3)[..., None, None], "bias": torch.ones(3)})
        processing = {"input": {"fit": "resize"}, "output": {"kind": "image"}}
        sample = (torch.rand(1, 3, 8, 8),)
        client.push(
            tapwise.export(invert.eval(), sample, folder / "invert", formats=[], processing=processing),
            wait=True,
        )
        cases, late = [Case(models, 1 + n % 3, 8 + 4 * (n % 2)) for n in range(600)], Case(models, 1, 20)

        def kill_a_worker(height: int) -> None:
            workers.update(held.enter_context(working(folder, 1, "--target=cpu")))
            job = client.compile(
                "m", shapes=[f"batch=1,height={height},width={side}" for side in range(14, 21)]
            )
            while not job.refresh().data["worker"]:
                time.sleep(0.01)
            workers[job.data["worker"]].kill()
            cases.extend([late] * 20)  # a shape that nobody has yet compiled
            job.wait()
            print(f"A worker was killed; its job ended after {job.data['crashes']} crash")

        events: dict[int, Any] = {
            n: lambda n=n: client.alias(f"m@{1 + n // 500 % 2}", "live") for n in range(500, total, 500)
        }
        stallers, stalls = held.enter_context(ThreadPoolExecutor(64)), list[Future[bool]]()
        for n in range(100, total, 1000):
            events[n] = lambda n=n: stalls.append(stallers.submit(stall, address, STALLS[n // 1000 % 3]))
        events |= {n: lambda: client.compile("m") for n in range(200, total, 5000)}
        events |= {total * n // (kills + 1) + 1: partial(kill_a_worker, 13 + n) for n in range(1, kills + 1)}
        with health(address, "under that load and its compiles"):
            is_clean = mixed(address, cases, total, server, folder / "data/tapwise.db", events)
        ended = [each.result() for each in stalls]
        print(f"{sum(ended)} of {len(ended)} stalled clients were ended")
        large = {"input": np.zeros((1, 3, 128, 128), np.float32)}
        client.infer("m@live", large)
        with health(address, "under overload"):
            found = load.apply(load.encoded(f"{url}{PATH}/infer", large, binary=True), 256, 10)
        print(
            f"256 clients on a queue of 64: {found.a_second:,.0f} answers a second, "
            f"{found.refused:,} refused, {found.lost} lost"
        )
        metrics = http.client.HTTPConnection(address)
        metrics.request("GET", "/metrics")
        counts = [
            line
            for line in metrics.getresponse().read().decode().splitlines()
            if line.startswith("tapwise_responses_total")
        ]
        print(*counts, sep="\n")
    if not (is_clean and all(ended)) or any('"500"' in line for line in counts):
        raise SystemExit("some answers were wrong")


if __name__ == "__main__":
    main()
