"""The arrays between generated kernels lie in a workspace that calls take turns with."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from torch import nn

import tapwise
from tapwise_export import allocator
from tapwise_export.allocator import give_back
from tapwise_export.compiler import workspaces
from tapwise_export.compiler.local import LocalCompiler
from tapwise_export.compiler.program import Program
from tapwise_lowering.passes import workspace
from tests.support.references import assert_matches, noise
from tests.support.services import eventually


class Skips(nn.Module):
    """One map lives to the end, one is an output too, and one goes through XLA."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(32, 32, 3, padding=1) for _ in range(8))

    def forward(self, x):
        maps = [x]
        for layer in self.layers:
            y = layer(maps[-1]).relu()
            maps.append(y.sin() if len(maps) == 5 else y)
        return maps[-1] + maps[1], maps[3]


@pytest.fixture(scope="module")
def skips(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Skips().eval(), tmp_path_factory.mktemp("skips") / "skips"
    sample, dynamic = (torch.randn(1, 32, 40, 40),), {"x": {2: "height"}}
    return model, tapwise.export(model, sample, path, dynamic=dynamic, formats=[], quick=True)


@pytest.mark.parametrize("seed", range(20))
def test_arrays_that_live_at_once_never_share_memory(seed):
    random = np.random.default_rng(seed)
    drawn = random.integers([1, 0, 0], [5000, 40, 8], (50, 3)).tolist()
    lives = [workspace.Life(floats, first, first + length) for floats, first, length in drawn]
    total = workspace.place(lives)
    assert max(life.offset + life.floats for life in lives) <= total < sum(life.floats for life in lives) / 2
    for a, b in combinations(lives, 2):
        if set(range(a.first, a.last + 1)) & set(range(b.first, b.last + 1)):
            assert a.offset + a.floats <= b.offset or b.offset + b.floats <= a.offset


def test_a_call_stays_inside_its_workspace_and_reads_nothing_left_there(skips):
    model, bundle = skips
    program, x = Program(bundle.graph, bundle.manifest.weights), noise(1, 32, 40, 40)
    executable = LocalCompiler().compile(program, {"height": 40})
    assert x.size <= executable.memory.workspace <= 4 * x.size
    give_back()
    (used := workspaces.take(executable.memory.workspace + 4096)).fill(np.nan)
    workspaces.put_back(used)
    results = executable(*(bundle.weights[name] for name in program.signature.weights), x)
    for actual, expected in zip(results, model(torch.tensor(x)), strict=True):
        assert_matches(actual, expected.detach().numpy())
    assert np.isfinite(used[: x.size]).all()
    assert np.isnan(used[executable.memory.workspace :]).all()


def test_an_input_is_lent_however_it_lies_and_never_at_another_size(skips):
    _, bundle = skips
    program, x = Program(bundle.graph, bundle.manifest.weights), noise(1, 32, 40, 40)
    executable = LocalCompiler().compile(program, {"height": 40})
    run = executable.bind([bundle.weights[name] for name in program.signature.weights], {})
    assert x.shape in executable.memory.lent.values()
    shifted = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for same in (shifted, np.asfortranarray(x), x[..., ::-1].copy()[..., ::-1], jnp.asarray(x)):
        np.testing.assert_equal(run(same), run(x))
    for other in (x[:, :, :39], x.astype(np.float16)):
        with pytest.raises(TypeError, match=r"expected float32\[1, 32, 40, 40\]"):
            run(other)


def test_what_an_interrupted_call_lent_lives_as_long_as_xla_runs():
    """It rests on XLA borrowing an aligned array, where a copy would let go of it at once."""
    slow = jax.jit(lambda table: lax.fori_loop(0, 10**7, lambda _, y: jnp.sin(y), table.sum() * 1.0))
    slow = slow.lower(np.zeros((2, 2), np.int32)).compile()
    running = []

    def interrupted(table):
        running.append(slow(table))
        raise TimeoutError

    lender, x = workspaces.Lender(interrupted, workspace.Memory(16, {0: (3,)}), ()), noise(3)
    lent = weakref.ref(x)
    with suppress(TimeoutError):
        lender(x)
    del x, lender
    gc.collect(1)
    assert lent() is not None or running[0].is_ready()
    running.pop().block_until_ready()
    assert eventually(lambda: gc.collect() >= 0 and lent() is None)


def test_calls_at_once_and_at_other_shapes_do_not_meet(skips):
    _, bundle = skips
    inputs = [{"x": noise(1, 32, height, 40) + n} for n in range(3) for height in (40, 57)]
    expected = [bundle.run(each) for each in inputs]
    with ThreadPoolExecutor(6) as threads:
        for actual, alone in zip(threads.map(bundle.run, inputs * 20), expected * 20, strict=True):
            np.testing.assert_equal(actual, alone)


def test_a_workspace_is_kept_until_memory_is_given_back_or_its_model_goes(skips):
    bundle, inputs = tapwise.load(skips[1].path), {"x": noise(1, 32, 40, 40)}
    for _ in range(3):
        bundle.run(inputs)
    allocator.give_back()
    assert len(workspaces.take(1)) == 1
    bundle.run(inputs)
    workspaces.put_back(kept := workspaces.take(1))
    assert len(kept) > inputs["x"].size
    del bundle
    gc.collect()
    assert len(workspaces.take(1)) == 1
