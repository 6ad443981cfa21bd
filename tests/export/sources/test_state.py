"""Models that write to themselves: refused if a result depends on it, and always left as they were."""

import pickle
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from tapwise import ExportError
from tapwise_export import overlap
from tapwise_export.sources.pytorch.source import from_model
from tapwise_export.writers import stablehlo
from tests.support.references import Call, assert_matches, assert_verified, in_torch, noise, run_onnx


class Holder(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.calls, self.cache, self.history = step, 0, None, []
        self.plain, self.notes = torch.zeros(()), SimpleNamespace(table={"calls": 0})
        self.weight = nn.Parameter(torch.ones(()))
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("delay", torch.zeros(8))

    def forward(self, x):
        return self.step(self, x) * self.weight

    def held(self):
        tensors = [x.tolist() for x in (self.plain, *self.state_dict().values())]
        return pickle.dumps((sorted(vars(self)), self.calls, self.cache, self.history, self.notes, tensors))


def buffer(self, x):
    self.count += 1
    return x + self.count


def plain_tensor(self, x):
    self.plain.add_(1)
    return x + self.plain


def warm_up(self, x):
    self.calls += 1
    return x * 2 if self.calls > 500 else x


def period(self, x):
    self.notes.table["calls"] += 1
    return x if self.notes.table["calls"] % 100 else -x


def first_input(self, x):
    if self.cache is None:
        self.cache = x.mean()
    return x - self.cache


def first_size(self, x):
    if self.cache is None:
        self.cache = x.shape[0]
    return x / self.cache


def growing(self, x):
    self.history.append(x)
    return x * (len(self.history) < 10)


def delay_line(self, x):
    self.delay = torch.cat([self.delay[1:], x[:1]])
    return x + self.delay[0]


def decay(self, x):
    self.weight.data.mul_(0.5)
    return x


@pytest.mark.parametrize(
    ("step", "named"),
    [
        (buffer, r"self.count, at test_state.py:\d+: self.count \+= 1"),
        (plain_tensor, r"self.plain, at .*add_"),
        (warm_up, r"self.calls, at .*self.calls \+= 1"),
        (period, r"self.notes.table\['calls'\], at .*\+= 1"),
        (first_input, r"self.cache, at .*x.mean"),
        (first_size, r"self.cache, at .*x.shape"),
        (growing, r"self.history, at .*append"),
        (delay_line, r"self.delay, at .*torch.cat"),
        (decay, r"self.weight, at .*mul_"),
    ],
)
def test_state_that_reaches_a_result_is_refused(export, step, named):
    model = Holder(step)
    before = model.held()
    with pytest.raises(ExportError, match=rf"(?s)earlier calls.*\n  {named}.*an input and an output"):
        export(model, noise(4), dynamic={"x": {0: "n"}})
    assert model.held() == before


def test_state_outside_the_model_is_refused(export):
    counter = iter(range(100))
    with pytest.raises(ExportError, match="called again with the same inputs"):
        export(Call(lambda x: x + next(counter)), noise(4))


def harmless(self, x):
    self.calls += 1
    self.last = x
    if self.cache is None or len(self.cache) != x.shape[0]:
        self.cache = torch.arange(x.shape[0])
    x *= 2
    return x + self.cache


def test_a_cache_a_log_and_a_changed_input_are_exported_and_reported(export):
    model = Holder(harmless)
    before = model.held()
    bundle = export(model, noise(4), dynamic={"x": {0: "n"}}, formats=["onnx"])
    assert model.held() == before
    assert_verified(bundle, ["xla", "onnx", "training"])
    assert "self.calls" in bundle.manifest.formats["xla"].reason
    assert "input 'x' in place" in bundle.manifest.formats["xla"].reason
    x = noise(7)
    for outputs in (bundle.run({"x": x}), run_onnx(bundle, {"x": x})):
        assert_matches(outputs["output"], in_torch(model, x))


def untraceable_cache(self, x):
    if self.cache is None:
        self.cache = torch.tensor(np.exp(self.weight.detach().numpy()))
    return x + self.cache


def clamped_weight(self, x):
    with torch.no_grad():
        self.weight.clamp_(max=0.5)
    return x


@pytest.mark.parametrize("step", [untraceable_cache, clamped_weight])
def test_a_model_that_needs_a_first_call_gets_it_on_a_copy(export, step):
    model = Holder(step)
    before = model.held()
    assert_verified(export(model, noise(4), formats=[], quick=True), ["xla"])
    assert model.held() == before


def test_a_lazy_module_stays_lazy(export):
    model = nn.LazyLinear(2)
    assert_verified(export(model, noise(4), formats=[], quick=True), ["xla"])
    assert model.has_uninitialized_params()


def test_a_counter_in_training_mode_stops_only_training(export):
    model = Holder(lambda self, x: warm_up(self, x) if self.training else x)
    training = export(model, noise(4), formats=[]).manifest.formats["training"]
    assert (training.state, model.calls) == ("absent", 0)
    assert "self.calls" in training.reason


def test_no_check_reads_a_weight_while_a_training_call_has_changed_it(export, monkeypatch):
    """The backward check is held back until the model is in such a call, or has had time to get there."""
    changed, run = threading.Event(), stablehlo.Modules.run_on_cpu

    class Constrained(nn.Linear):
        def forward(self, x):
            if self.training and not torch.compiler.is_exporting():
                self.weight.data.clamp_(-0.01, 0.01)
                changed.set()
                time.sleep(0.3)
            return super().forward(x)

    def held_back(modules, values):
        changed.wait(3 if modules.program.gradients else 0)
        return run(modules, values)

    monkeypatch.setattr(stablehlo.Modules, "run_on_cpu", held_back)
    bundle = export(Constrained(4, 3).eval(), noise(2, 4), formats=["stablehlo"])
    status = bundle.manifest.formats["stablehlo/cpu-backward"]
    assert (changed.is_set(), status.state, status.reason) == (True, "verified", "")


@pytest.mark.parametrize(("writes_at", "waits"), [(2, True), (3, True), (None, False)])
def test_a_call_waits_for_the_checks_if_it_writes_into_an_array_at_any_size(monkeypatch, writes_at, waits):
    def step(self, x):
        self.cache = "seen"
        if not torch.compiler.is_exporting() and len(x) == writes_at:
            self.plain.fill_(1)
        return x

    source, waited = from_model(Holder(step).eval(), noise(2, 4), None, {"x": {0: "batch"}}), []
    source.capture()
    monkeypatch.setattr(overlap, "settle", lambda: waited.append(True))
    source.run(source.sample)
    assert bool(waited) == waits


def test_pytorch_takes_half_of_its_threads_only_beside_a_check():
    seen, freed = [], threading.Event()

    def counts(x):
        seen.append(torch.get_num_threads())
        return x

    source, usual = from_model(Call(counts), noise(2), None, None), torch.get_num_threads()
    with overlap.started(freed.wait, 30):
        source.run(source.sample)
        freed.set()
    overlap.settle()
    source.run(source.sample)
    assert (seen, torch.get_num_threads()) == ([max(1, usual // 2), usual], usual)


@pytest.mark.parametrize(("rate", "is_shared"), [(0.0, True), (0.1, False)])
def test_a_dropout_that_drops_nothing_needs_no_second_graph(rate, is_shared):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(rate)).eval()
    source = from_model(model, noise(2, 4), None, {"input": {0: "batch"}})
    assert (source.capture_training() is source.capture(), source.capture_training().graph.random) == (
        is_shared,
        not is_shared,
    )
