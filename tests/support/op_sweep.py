"""Takes the samples of op_db entries through capture and XLA, forward and gradient.

Many samples share one capture, and one compile for each direction.
To run entries and keep a log that a later run resumes:

    python -m tests.support.op_sweep LOG [--samples N] [--kind int64|edges|promotion] [--again] [ENTRY ...]
"""

import argparse
import json
import random
import re
import time
import warnings
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tapwise_export.compiler.local import LocalCompiler
from tapwise_export.compiler.program import Gradients, Program
from tapwise_export.format.manifest import GRAD
from tapwise_export.reference.comparison import TOLERANCES, relative_error
from tapwise_export.sources.pytorch.source import from_model
from tapwise_lowering.errors import TapwiseError
from tests.support.op_db import KINDS, database, has
from tests.support.references import exact_transpose, to_numpy

SAMPLES_A_CAPTURE = 32
FAULTY_AUTOGRAD = ("as_strided_scatter",)
"""Linear ops whose backward in PyTorch is not always the transpose of its forward. That transpose decides."""
ROUNDING_AUTOGRAD = ("logcumsumexp", "native_layer_norm", "special.log_ndtr")
"""Ops whose float32 backward in PyTorch misses the tolerance against its float64 one, which decides."""
UNINITIALISED = ("empty", "new_empty")
"""Ops that start so leave their values undefined, and only shapes and dtypes are compared."""


@dataclass
class Outcome:
    samples: int = 0
    passed: int = 0
    differentiated: int = 0
    refused: list[str] = field(default_factory=list)
    """A TapwiseError for each sample that got one."""
    wrong: list[str] = field(default_factory=list)


class Sample(torch.nn.Module):
    """One call of an op, as a function of the tensors among its arguments."""

    def __init__(self, info, sample, outcome):
        super().__init__()
        leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        slots = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        # Not attributes, which torch.export would search for tensors.
        self.case = SimpleNamespace(
            info=info, sample=sample, leaves=leaves, tree=tree, slots=slots, outcome=outcome
        )

    def tensors(self):
        return [self.case.leaves[slot] for slot in self.case.slots]

    def forward(self, *tensors):
        given = dict(zip(self.case.slots, tensors, strict=True))
        leaves = [given.get(n, leaf) for n, leaf in enumerate(self.case.leaves)]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.case.tree)
        results = [y for y in pytree.tree_leaves(self.case.info.op(first, *args, **kwargs)) if y is not None]
        results = [y if isinstance(y, torch.Tensor) else torch.full((), y) for y in results]
        if self.case.info.name.startswith(UNINITIALISED):  # export refuses results that change between calls
            results = [y.masked_fill(torch.ones_like(y, dtype=torch.bool), 0) for y in results]
        # As pairs of floats, since a bundle differentiates only those.
        return [
            torch.view_as_real(y.resolve_conj()) if isinstance(y, torch.Tensor) and y.is_complex() else y
            for y in results
        ]

    def of_one(self, number, x):
        """The first output, with every other tensor zero."""
        return self(*(x if n == number else torch.zeros_like(t) for n, t in enumerate(self.tensors())))[0]

    def reference(self, wide=False):
        """PyTorch's outputs, a gradient for each that has one, and the inputs' gradients from those."""
        leaves = [t.detach().clone(memory_format=torch.contiguous_format) for t in self.tensors()]
        leaves = [t.double() if wide and t.is_floating_point() else t for t in leaves]
        varied = {
            n: leaves[n].requires_grad_()
            for n, t in enumerate(self.tensors())
            if t.requires_grad and t.is_floating_point()
        }
        outputs = self(*(leaf.clone() for leaf in leaves))
        incoming = {
            n: torch.randn(y.shape, generator=torch.Generator().manual_seed(n)).to(y.dtype)
            for n, y in enumerate(outputs)
            if y.requires_grad
        }
        grads = {}
        if incoming and varied:
            reached = [outputs[n] for n in incoming]
            found = torch.autograd.grad(
                reached, [*varied.values()], [*incoming.values()], materialize_grads=True
            )
            grads = {n: to_numpy(grad.to_dense().clone()) for n, grad in zip(varied, found, strict=True)}
        return [to_numpy(y) for y in outputs], {n: to_numpy(g) for n, g in incoming.items() if grads}, grads

    def fault(self, actual, expected, defined=None):
        """Edges are compared each on its own scale, and their gradients only where PyTorch has numbers."""
        if self.case.sample.name != "edges" or actual.shape != expected.shape or expected.dtype.kind != "f":
            return _fault(actual, expected)
        wrong = ~np.isclose(actual, expected, 1e-4, 1e-5, equal_nan=True)
        if defined is not None:
            wrong &= np.isfinite(expected) & (defined if defined.shape == wrong.shape else True)
        if not wrong.any():
            return None
        places = [to_numpy(t)[wrong][:4] for t in self.tensors() if t.shape == wrong.shape]
        return f"at {places} is {np.asarray(actual)[wrong][:4]}, not {expected[wrong][:4]}"

    def __str__(self):
        return re.sub(r"\s+", " ", self.case.sample.summary())[:300]


class Batch(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = torch.nn.ModuleList(samples)
        self.progress = SimpleNamespace(running=None)

    def tensors(self):
        return [[t.detach() for t in sample.tensors()] for sample in self.samples]

    def forward(self, anchor, tensors):
        outputs = {"anchor": anchor + 1}  # an export needs a tensor in and out, and `eye` takes none
        for n, (sample, own) in enumerate(zip(self.samples, tensors, strict=True)):
            self.progress.running = n
            outputs[f"sample{n}"] = sample(*own)
        self.progress.running = None
        return outputs


def run_entries(names, limit=None, kind="float32"):
    """Yields each name and its outcome. `limit` takes that many of an entry's samples, by a seed."""
    waiting, outcomes = [], {}
    for number, name in enumerate(names, 1):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = _samples(name, limit, kind)
            outcomes[name] = Outcome(len(found))
            waiting += [Sample(database()[name], sample, outcomes[name]) for sample in found]
            if len(waiting) < SAMPLES_A_CAPTURE and number < len(names):
                continue
            captures = max(1, len(waiting) // SAMPLES_A_CAPTURE)
            for part in np.array_split(range(len(waiting)), captures):
                _run([waiting[n] for n in part])
        yield from outcomes.items()
        waiting, outcomes = [], {}


def samples_of(calls):
    """From name → a function, its arguments and its keyword arguments."""
    from torch.testing._internal.opinfo.core import SampleInput

    return [
        Sample(
            SimpleNamespace(name=name, op=op),
            SampleInput(args[0], args=(*args[1:],), kwargs=kwargs),
            Outcome(1),
        )
        for name, (op, args, kwargs) in calls.items()
    ]


def run_calls(calls):
    samples = samples_of(calls)
    for start in range(0, len(samples), 2 * SAMPLES_A_CAPTURE):
        _run(samples[start : start + 2 * SAMPLES_A_CAPTURE])
    return {sample.case.info.name: sample.case.outcome for sample in samples}


def _samples(name, limit, kind):
    torch.manual_seed(0)
    found = list(KINDS[kind](database()[name]))
    return found if limit is None or len(found) <= limit else random.Random(name).sample(found, limit)


def _run(samples):
    """An error drops only the samples that it is about, so that the others are still compared."""
    pending = [samples] if samples else []
    while pending:
        batch = Batch(samples := pending.pop())
        try:
            _compare(batch)
        except Exception as error:
            text = f"{error} {getattr(error, '__notes__', '')}"
            named = {int(n) for n in re.findall(r"(?:in samples\.|output 'sample)(\d+)", text)}
            named = named or ({batch.progress.running} - {None}) or ({0} if len(samples) == 1 else set())
            for n in named:
                outcome, others = samples[n].case.outcome, rf"\n.* in samples\.(?!{n}\b).*"
                faults = outcome.refused if isinstance(error, TapwiseError) else outcome.wrong
                faults.append(re.sub(others, "", text)[:400])
            rest = [sample for n, sample in enumerate(samples) if n not in named]
            middle = 0 if named else len(rest) // 2
            pending += [part for part in (rest[:middle], rest[middle:]) if part]


def _compare(batch):
    tensors = batch.tensors()
    source = from_model(batch, (torch.zeros(1), tensors), None, None)
    capture = source.capture()
    references = []
    for number, sample in enumerate(batch.samples):
        batch.progress.running = number
        references.append(sample.reference())
    batch.progress.running = None
    incoming = {f"sample{n}_{k}": g for n, (_, grads, _) in enumerate(references) for k, g in grads.items()}
    wrt = [f"tensors_{n}_{k}" for n, (_, _, grads) in enumerate(references) for k in grads]

    program = Program(replace(capture.graph, shortcuts=True), capture.roles)
    values = capture.weights | source.sample | {GRAD + name: grad for name, grad in incoming.items()}
    outputs = _as_served(program, values)
    grads = _as_served(replace(program, gradients=Gradients((*incoming,), (*wrt,))), values) if wrt else {}
    for n, (sample, (expected, cotangents, expected_grads)) in enumerate(
        zip(batch.samples, references, strict=True)
    ):
        faults = [
            f"output {k} {f}"
            for k, y in enumerate(expected)
            if (f := sample.fault(outputs[f"sample{n}_{k}"], y))
        ]
        for k, grad in expected_grads.items():
            fault = sample.fault(grads[f"tensors_{n}_{k}"], grad, defined=np.isfinite(expected[0]))
            if fault and sample.case.info.name in FAULTY_AUTOGRAD:
                grad = exact_transpose(partial(sample.of_one, k), to_numpy(tensors[n][k]), cotangents[0])
                fault = _fault(grads[f"tensors_{n}_{k}"], grad)
            if fault and sample.case.info.name in ROUNDING_AUTOGRAD:
                fault = _fault(
                    grads[f"tensors_{n}_{k}"], sample.reference(wide=True)[2][k].astype(grad.dtype)
                )
            faults += [f"gradient {k} {fault}"] if fault else []
        outcome = sample.case.outcome
        outcome.wrong += [f"{'; '.join(faults)}: {sample}"] if faults else []
        outcome.passed += not faults
        outcome.differentiated += bool(expected_grads)


def _as_served(program, values):
    executable = LocalCompiler(one_run=True).compile(program, {})
    results = executable(*(values[spec.name] for spec in program.arguments))
    return dict(zip(program.results, results, strict=True))


def _fault(actual, expected):
    actual = np.asarray(actual)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    error = relative_error(actual, expected)
    if error > TOLERANCES.get(expected.dtype.name, 0):
        differs = ~np.isclose(actual, expected, 1e-4, 1e-4, equal_nan=True)
        return f"is off by {error:.1e}: {actual[differs][:3]}, not {expected[differs][:3]}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("entries", nargs="*")
    parser.add_argument("--again", action="store_true", help="also those that the log has")
    parser.add_argument("--samples", type=int)
    parser.add_argument("--kind", default="float32")
    options = parser.parse_intermixed_args()
    lines = options.log.read_text().splitlines() if options.log.exists() else []
    done = {json.loads(line)["entry"] for line in lines}
    names = [name for name in options.entries or database() if name not in done or options.again]
    names = [name for name in names if has(name, options.kind)]
    started = time.process_time()
    for name, outcome in run_entries(names, options.samples, options.kind):
        seconds, started = time.process_time() - started, time.process_time()
        with options.log.open("a") as log:
            print(json.dumps({"entry": name, "seconds": round(seconds, 2), **asdict(outcome)}), file=log)


if __name__ == "__main__":
    main()
