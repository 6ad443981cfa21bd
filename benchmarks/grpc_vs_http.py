"""A 1 MB tensor over gRPC and over binary HTTP, with tritonclient: `python -m benchmarks.grpc_vs_http`.

The model is a ReLU, so that the transport is all of the cost. The two take turns, on one server.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np

import tapwise
from benchmarks.processes import free_port, serving

X = np.random.default_rng(0).standard_normal((1, 1 << 18), np.float32)


def answers_a_second(protocol: str, address: str, clients: int, seconds: float) -> float:
    triton, end = import_module(f"tritonclient.{protocol}"), time.perf_counter() + seconds

    def client(_: int) -> int:
        count, tensor = 0, triton.InferInput("input", X.shape, "FP32").set_data_from_numpy(X)
        with triton.InferenceServerClient(address) as connection:
            while not count or time.perf_counter() < end:
                y, count = connection.infer("relu", [tensor]).as_numpy("output"), count + 1
        if not np.array_equal(y, X.clip(0)):
            raise SystemExit(f"an answer over {protocol} was wrong")
        return count

    with ThreadPoolExecutor(clients) as threads:
        return sum(threads.map(client, range(clients))) / (time.perf_counter() - end + seconds)


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="Of each of five turns.")
    seconds, port = parser.parse_args().seconds, free_port()
    with tempfile.TemporaryDirectory() as name:
        bundle = tapwise.export(torch.nn.ReLU(), (X,), Path(name) / "relu", formats=[])
        with serving(Path(name), bundle.path, f"--grpc-port={port}") as (_, url):
            addresses = {"http": url.removeprefix("http://"), "grpc": f"127.0.0.1:{port}"}
            print("| Clients | HTTP, a second | gRPC, a second | gRPC / HTTP |\n|---|---|---|---|")
            for clients in (1, 4):
                turns = [
                    [answers_a_second(*way, clients, seconds) for way in addresses.items()] for _ in range(5)
                ]
                http, grpc = map(statistics.median, zip(*turns, strict=True))
                print(f"| {clients} | {http:,.0f} | {grpc:,.0f} | {grpc / http:.2f} |")


if __name__ == "__main__":
    main()
