"""Runs an ONNX file in ONNX Runtime, with NumPy arrays of every dtype."""

import ctypes
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from tapwise_export.errors import ExportError, summary
from tapwise_export.format.storage import Arrays

MissingKernel = ort.capi.onnxruntime_pybind11_state.NotImplemented
VERSIONS = {"onnxruntime": str(ort.__version__)}
RENAMED = "tapwise.renamed_outputs"
"""In a file's metadata: its names → the bundle's, for outputs that are named as inputs."""
_TRIAL_SECONDS = 120
_limit = ContextVar[int | None]("limit", default=None)
_registering = threading.Lock()


@contextmanager
def arena(limit: int) -> Iterator[None]:
    """A session that is made in the block can allocate this many bytes in all.

    ONNX Runtime takes such a limit only through its environment. A session keeps the arena it found there.
    """
    with _registering:
        _register_arena(limit)
        before = _limit.set(limit)
        try:
            yield
        finally:
            _limit.reset(before)
            _register_arena(limit)  # an empty one, so that the session's memory goes with the session


def _register_arena(limit: int) -> None:
    cpu = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(cpu, ort.OrtArenaCfg({"max_mem": limit, "arena_extend_strategy": 1}))


class Session:
    def __init__(self, path: Path, optimized: bool = True, as_named_in_file: bool = False) -> None:
        options = ort.SessionOptions()
        options.add_session_config_entry("session.load_model_format", "ONNX")  # whatever the file's name
        if not optimized:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4  # a failure is raised, so it need not be printed too
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # On a CPU without VNNI, its faster 8-bit products saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
        self._run_options = ort.RunOptions()
        if _limit.get():
            options.add_session_config_entry("session.use_env_allocators", "1")
            # Or the blocks that smaller runs left would count against a larger one.
            self._run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._run_options.log_severity_level = options.log_severity_level
        self._session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        metadata = {} if as_named_in_file else self._session.get_modelmeta().custom_metadata_map
        self._renamed = json.loads(metadata.get(RENAMED, "{}"))
        self._made_from, self._trying = (path, optimized, _limit.get()), threading.Lock()
        self._survives: dict[frozenset[tuple[str, int]], bool] = {}

    def run(self, inputs: Arrays) -> Arrays:
        if not all(map(np.size, inputs.values())):
            self._check_survival(inputs)
        return self._run(inputs)

    def _check_survival(self, inputs: Arrays) -> None:
        """Some kernels, such as Einsum's, divide by an empty axis's size, and that kills the process."""
        empty = frozenset(
            (name, n) for name, x in inputs.items() for n, size in enumerate(x.shape) if not size
        )
        with self._trying:
            if empty not in self._survives:
                self._survives[empty] = self._survives_trial(inputs)
        if not self._survives[empty]:
            raise ExportError("a trial in another process crashed on an input with an empty axis")

    def _survives_trial(self, inputs: Arrays) -> bool:
        """A trial that could not be made raises, and so is not remembered."""
        problem = "an input with an empty axis could not be tried in another process"
        try:
            child = subprocess.run(
                [sys.executable, "-m", __name__],
                input=pickle.dumps((*self._made_from, dict(inputs))),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                capture_output=True,
                timeout=_TRIAL_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise ExportError(f"{problem} within {_TRIAL_SECONDS} s") from None
        if child.returncode > 0 or child.returncode == -signal.SIGKILL:
            cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ExportError(f"{problem}: {cause or 'it was killed'}")
        return child.returncode == 0

    def _run(self, inputs: Arrays) -> Arrays:
        names = [output.name for output in self._session.get_outputs()]
        arrays = {name: np.asarray(array, order="C") for name, array in inputs.items()}
        feeds = {name: _to_ort(array) for name, array in arrays.items()}
        values = self._session.run_with_ort_values(names, feeds, self._run_options)
        return {
            self._renamed.get(name, name): _to_numpy(value) for name, value in zip(names, values, strict=True)
        }


class Reference:
    """A model as the source of expected values. Unfused, since fusions change quantized results."""

    def __init__(self, path: Path, optimized: bool = False) -> None:
        try:
            self._session = Session(path, optimized, as_named_in_file=True)
        except Exception as error:  # its errors share no base class
            problem = summary(error).replace(str(path), path.name)
            advice = " If the model is in half precision, try --widen (widen=True)." * isinstance(
                error, MissingKernel
            )
            raise ExportError(f"ONNX Runtime cannot load the model: {problem}{advice}") from None

    def run(self, inputs: Arrays) -> Arrays:
        try:
            return self._session.run(inputs)
        except Exception as error:
            raise ExportError(f"the model fails in ONNX Runtime: {summary(error)}") from None


def _to_ort(array: NDArray[Any]) -> Any:
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
        array, onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    )


def _to_numpy(value: Any) -> NDArray[Any]:
    """By way of its bytes, since ONNX Runtime's own conversion knows no bfloat16."""
    array = np.empty(value.shape(), onnx.helper.tensor_dtype_to_np_dtype(value.element_type()))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


if __name__ == "__main__":
    _path, _optimized, _bytes, _inputs = pickle.load(sys.stdin.buffer)
    with arena(_bytes) if _bytes else nullcontext():
        _session = Session(_path, _optimized)
    with suppress(Exception):  # the caller's own run raises it
        _session._run(_inputs)
