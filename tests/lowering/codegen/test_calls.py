"""How XLA calls the kernels: its C structs, its threads, and stored executables."""

import ctypes
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tapwise
from tapwise_export.compiler import serialization
from tapwise_export.compiler.builder import Builder
from tapwise_export.compiler.cache import FolderCache
from tapwise_export.compiler.local import compile_for
from tapwise_export.compiler.program import Program
from tapwise_export.errors import BundleError
from tapwise_export.hardware.devices import CPU
from tapwise_lowering import boundary, lower, microbatches, ops
from tapwise_lowering.codegen import cores, host, isa, machine, xla_ffi
from tapwise_lowering.errors import InputError
from tapwise_lowering.options import Options
from tests.support.references import assert_matches, in_torch, noise
from tests.support.services import eventually, program


def test_the_structs_are_those_of_jaxlibs_header(tmp_path):
    """A C++ compiler checks each offset and size."""
    structs = [
        each for each in vars(xla_ffi).values() if isinstance(each, type) and hasattr(each, "_fields_")
    ]
    facts = {
        "XLA_FFI_API_MAJOR": xla_ffi.VERSION[0],
        "XLA_FFI_API_MINOR": xla_ffi.VERSION[1],
        "XLA_FFI_Extension_Metadata": xla_ffi.METADATA,
        "XLA_FFI_DataType_S32": xla_ffi.S32,
        "XLA_FFI_Error_Code_RESOURCE_EXHAUSTED": xla_ffi.RESOURCE_EXHAUSTED,
    }
    for struct in structs:
        name = struct.__name__
        for field, _ in struct._fields_:
            facts[f"offsetof({name}, {field})"] = getattr(struct, field).offset
            facts[f"sizeof((({name}*)0)->{field})"] = getattr(struct, field).size
        if name.endswith("_Args"):  # these are filled in here, so they must be whole
            facts[f"sizeof({name})"] = ctypes.sizeof(struct)
    assert len(facts) > 100
    lines = [
        '#include "xla/ffi/api/c_api.h"',
        *(f"static_assert({c} == {ours});" for c, ours in facts.items()),
    ]
    (tmp_path / "check.cc").write_text("\n".join(lines))
    command = [
        program("g++"),
        "-std=c++17",
        "-fsyntax-only",
        "-I",
        jax.ffi.include_dir(),
        tmp_path / "check.cc",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert xla_ffi.installed_version() == xla_ffi.VERSION


@pytest.fixture(scope="module")
def gradient():
    """With sums that many tasks share, and numbers that XLA's threads flush to zero."""
    arrays = noise(6000, 40), noise(40, 24) / 6
    arrays[0][::3] *= 1e-39

    def function(x, weight):
        def loss(weight):
            y = x @ weight
            return jnp.square(jnp.tanh(y - y.mean(0))).sum(), y

        return lower.value_and_grad(loss, weight, Options("cpu"))

    traced = boundary.trace(function, *arrays)
    return compile_for("cpu", traced), arrays


def bits(results):
    return [np.asarray(each).tobytes() for each in results]


def test_calls_from_many_threads_give_the_same_bits(gradient):
    compiled, arrays = gradient
    with ThreadPoolExecutor(40) as threads:
        results = [*threads.map(lambda _: bits(compiled(*arrays)), range(200))]
    assert all(each == results[0] for each in results)


def test_microbatches_give_the_same_bits_and_leave_every_thread_its_cores(gradient):
    compiled, arrays = gradient
    allowed, expected = os.sched_getaffinity(0), bits(compiled(*arrays))
    for count in (2, 3, 7):
        results = microbatches.run(
            lambda _: (bits(compiled(*arrays)), os.sched_getaffinity(0)), np.arange(count), count
        )
        assert [*results] == [(expected, allowed)] * count

    def of_xla():
        names = Path("/proc/self/task").glob("*/comm")
        return [os.sched_getaffinity(int(name.parent.name)) for name in names if "Eigen" in name.read_text()]

    assert eventually(lambda: {*map(frozenset, of_xla())} == {frozenset(allowed)}, ignoring=OSError)


def test_a_batch_that_fails_keeps_no_share_of_the_cores():
    with pytest.raises(ZeroDivisionError):
        list(microbatches.run(lambda rows: time.sleep(0.01) or 1 // int(rows[0]), np.arange(64), 64))
    unfinished = machine.function(cores.Microbatches(host.kernels().isa))
    assert eventually(lambda: unfinished(0) == 0)


RESTARTED = """
import os, pickle, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np
from tapwise_export.compiler import serialization
from tapwise_lowering.codegen import machine
del machine.Module
parts, arrays = pickle.load(sys.stdin.buffer)
results = serialization.loaded(parts, jax.devices("cpu")[:1])(*arrays)
pickle.dump([np.asarray(each) for each in results], sys.stdout.buffer)
"""


def test_a_new_process_on_one_core_compiles_nothing_and_gives_the_same_bits(gradient):
    compiled, arrays = gradient
    stored = pickle.dumps((serialization.serialized(compiled), arrays))
    command, environment = [sys.executable, "-c", RESTARTED], os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, input=stored, capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()
    assert bits(pickle.loads(done.stdout)) == bits(compiled(*arrays))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    layers = torch.nn.Conv2d(24, 32, 3), torch.nn.GELU(), torch.nn.Upsample(scale_factor=2, mode="bilinear")
    model, path = torch.nn.Sequential(*layers).eval(), tmp_path_factory.mktemp("small") / "small"
    x = torch.randn(2, 24, 9, 9)
    return model, tapwise.export(model, (x,), path, dynamic={"input": {0: "batch"}}, formats=[])


def report(bundle, folder, precision="full"):
    program = Program(bundle.graph, bundle.manifest.weights, precision=precision)
    made = Builder(bundle, CPU, FolderCache(folder), precision).build(program, {"batch": 2})
    assert made.verdict.checked
    return made


def test_the_report_says_what_computes_the_model(exported, tmp_path, monkeypatch):
    build = partial(report, exported[1], tmp_path)
    usual = build()
    assert usual.kernels.endswith(f" generated for {isa.available()[0].name}")
    assert "; plain XLA for 1 × bfloat16 convolution" in build("bf16").kernels
    monkeypatch.setattr(xla_ffi, "installed_version", lambda: (0, 99))
    plain = build()
    assert (
        plain.kernels
        == "plain XLA, because jaxlib's FFI version is 0.99, and the kernels are written for 0.3"
    )
    assert (plain.convolutions[0]["strategy"], plain.key == usual.key) == ("xla", False)
    monkeypatch.setattr(isa, "available", tuple)
    assert host.kernels().description.startswith("plain XLA, because none are generated for this ")
    monkeypatch.setenv(host.VARIABLE, "sse2")
    with pytest.raises(InputError, match="TAPWISE_CPU_KERNELS is 'sse2'; this machine has xla"):
        build()


def test_portable_files_hold_no_custom_call(exported):
    for direction in ("forward", "backward"):
        assert "custom_call" not in exported[1].stablehlo(direction=direction)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_large_pad_is_generated_in_a_users_own_function_unless_that_is_exported(mode, channels_last):
    x, amounts = noise(2, 9, 120, 131), (3, 5, 1, 2)
    expected = torch.nn.functional.pad(torch.tensor(x), amounts, mode).numpy()
    if channels_last:
        x, expected = (np.moveaxis(each, 1, -1).copy() for each in (x, expected))
    function = jax.jit(partial(ops.pad, pad=amounts, mode=mode, channels_last=channels_last))
    assert function.lower(x).as_text().count("custom_call @tapwise_") == 1
    assert_matches(function(x), expected, 0)
    assert "custom_call" not in jax.export.export(function)(x).mlir_module()


def test_a_packed_weight_replaces_its_original_and_outlives_its_file(exported, tmp_path):
    model, x = exported[0], noise(3, 24, 9, 9)
    subprocess.run(["cp", "-r", exported[1].path, tmp_path / "copy"], check=True)
    moved, changed = (tapwise.load(tmp_path / "copy") for _ in range(2))
    (replica,), _ = moved.runner.engine.replicas, changed.runner
    weights = (tmp_path / "copy").rename(tmp_path / "moved") / "weights.safetensors"
    assert_matches(moved.run({"input": x})["output"], in_torch(model, x))
    assert [*replica.weights] == ["0.bias"]
    os.utime(weights, (0, 0))
    with pytest.raises(BundleError, match="was written to since the model was loaded"):
        changed.run({"input": x})
