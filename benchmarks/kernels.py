"""Times resize and pad against their peers, in one process: `python -m benchmarks.kernels`."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import jax
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import contenders
from benchmarks.cases import CASES, Case
from benchmarks.contenders import PEERS, Array, Setup, Timed
from tapwise_export.allocator import keep_freed_memory
from tapwise_export.errors import VerificationError

ROUNDS = 5
SECONDS_A_ROUND = 0.06
PAUSE = 0.05
"""PyTorch's and ONNX Runtime's threads spin after a call, and would slow the next contender."""
TOLERANCE = 1e-5
DIRECTIONS = ("forward", "backward")


@dataclass(frozen=True)
class Row:
    case: str
    op: str
    layout: str
    direction: str
    milliseconds: dict[str, float]

    @property
    def best_peer(self) -> str:
        return min((name for name in self.milliseconds if name in PEERS), key=self.milliseconds.__getitem__)

    def speedup(self, peer: str) -> float:
        return self.milliseconds[peer] / self.milliseconds["Tapwise"]


def median_milliseconds(timed: Timed, seconds: float = SECONDS_A_ROUND, pause: bool = True) -> float:
    time.sleep(PAUSE * pause)
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        timed.call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def runs(timed: Timed, label: str) -> bool:
    """Warm a contender up. torch.compile fails a stride check of its own on some channels-last pads."""
    try:
        timed.call()
    except AssertionError as error:
        print(f"{label} fails, and is left out: {str(error)[:80]}", file=sys.stderr)
        return False
    return True


def transposed_forward(case: Case, grad: Array) -> Array:
    """The gradient, from the matrices of PyTorch's forward pass. Its backward rounds otherwise."""
    rank, result = len(case.shape) - 2, grad.astype(np.float64)
    for axis in range(2, 2 + rank):
        size = case.shape[axis]
        basis = torch.eye(size).reshape(size, *[1] * rank, size)
        if case.op == "pad":
            matrix = F.pad(basis.reshape(size, 1, size), case.arguments["pad"][:2], case.arguments["mode"])
        else:
            matrix = F.interpolate(basis, **{**case.arguments, "size": (*[1] * (rank - 1), grad.shape[axis])})
        result = np.moveaxis(np.tensordot(result, matrix.reshape(size, -1).numpy(), (axis, 1)), -1, axis)
    return result.astype(np.float32)


def prepared(case: Case, device: str, peers: Sequence[str]) -> Iterator[tuple[Row, dict[str, Timed]]]:
    """Each row with no times yet, and its contenders, warm. Tapwise's results are checked."""
    random = np.random.default_rng(0)
    x = random.standard_normal(case.shape, np.float32)
    y = case.call(F, torch.tensor(x)).numpy()
    grad = random.standard_normal(y.shape, np.float32)
    expected = {"forward": y, "backward": transposed_forward(case, grad)}
    for layout in ("contiguous", "channels-last"):
        setup = Setup(case, x, grad, layout == "channels-last", device)
        makers = {
            "Tapwise": contenders.tapwise,
            **{name: PEERS[name] for name in peers},
            "copy": contenders.copy,
        }
        ready = {name: make(setup) for name, make in makers.items()}
        for direction, wanted in expected.items():
            field = {name: both[direction] for name, both in ready.items() if direction in both}
            ours = field["Tapwise"]
            error = np.abs(ours.to_numpy(ours.call()) - wanted).max() / max(1, np.abs(wanted).max())
            if not error <= TOLERANCE:
                raise VerificationError(
                    f"{case.name}, {layout}, {direction}: Tapwise is {error:.1e} from PyTorch"
                )
            field = {name: timed for name, timed in field.items() if runs(timed, f"{name} on {case.name}")}
            yield Row(case.name, case.op, layout, direction, {}), field


def measure(case: Case, device: str, peers: Sequence[str]) -> Iterator[Row]:
    for row, field in prepared(case, device, peers):
        rounds = [{name: median_milliseconds(timed) for name, timed in field.items()} for _ in range(ROUNDS)]
        yield replace(row, milliseconds={name: min(each[name] for each in rounds) for name in field})


def summarise(rows: Sequence[Row]) -> Iterator[str]:
    for direction in DIRECTIONS:
        resizes = [
            r for r in rows if (r.op, r.layout, r.direction) == ("interpolate", "contiguous", direction)
        ]
        if resizes:
            mean = statistics.geometric_mean(row.speedup("PyTorch") for row in resizes)
            yield f"Resizes, {direction}, against contiguous PyTorch: {mean:.2f}×"
    groups = {"All": list(rows), **{f"All, {d}": [r for r in rows if r.direction == d] for d in DIRECTIONS}}
    for name, group in groups.items():
        mean = statistics.geometric_mean(row.speedup(row.best_peer) for row in group)
        yield f"{name}, against the fastest peer of each row: {mean:.2f}×"
    for row in sorted(rows, key=lambda row: row.speedup(row.best_peer)):
        if (ratio := row.speedup(row.best_peer)) < 0.95:
            yield f"Below 0.95×: {row.case}, {row.layout}, {row.direction}: {ratio:.2f}× {row.best_peer}"


def print_cells(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES], help="only these")
    parser.add_argument("--without", action="append", default=[], choices=list(PEERS)[1:], help="skip a peer")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    options = parser.parse_args()
    keep_freed_memory()
    peers = [name for name in PEERS if name not in options.without]
    columns = ["Tapwise", *peers, "copy"]
    print(f"{jax.devices(options.device)[0].device_kind}, {torch.get_num_threads()} threads, ", end="")
    print(f"torch {torch.__version__}, jax {jax.__version__}. Milliseconds.\n")
    print_cells("Case", "Layout", "Direction", *columns, "× fastest peer")
    print_cells(*["---"] * (len(columns) + 4))
    rows = []
    for case in (case for case in CASES if options.case is None or case.name in options.case):
        for row in measure(case, options.device, peers):
            rows.append(row)
            times = (f"{row.milliseconds[c]:.2f}" if c in row.milliseconds else "" for c in columns)
            print_cells(row.case, row.layout, row.direction, *times, f"{row.speedup(row.best_peer):.2f}")
    print("", *summarise(rows), sep="\n")
    if options.json:
        options.json.write_text(json.dumps([asdict(row) for row in rows], indent=1))


if __name__ == "__main__":
    main()
