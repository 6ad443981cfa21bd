"""Compiles one program for one device to bytes, and loads such bytes."""

import hashlib
import pickle
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax

from tapwise_export.compiler import keys, local, serialization
from tapwise_export.compiler.footprint import beside_weights, check_limit, largest_value, nbytes, weight_bytes
from tapwise_export.compiler.program import Program
from tapwise_export.compiler.report import Report, Verdict
from tapwise_export.compiler.runnable import Executable
from tapwise_export.compiler.tuner import MAX_CANDIDATES, Tuner
from tapwise_export.errors import (
    BrokenExecutableError,
    CompileError,
    DoesNotFitError,
    gibibytes,
    is_out_of_memory,
    out_of_memory,
    summary,
)
from tapwise_export.hardware.devices import Device
from tapwise_export.hardware.targets import Target
from tapwise_lowering import boundary, microbatches
from tapwise_lowering.codegen import machine
from tapwise_lowering.ir.dtypes import dtype_named
from tapwise_lowering.ir.signature import shape_at
from tapwise_lowering.passes.equations import multiply_adds

_PARTS = ("main", "prepare")
_FUSED_ATTENTION = 'custom_call_target="__cudnn$fmha'
_LACKS = {"tpu": "float64"}
"""XLA would emulate it with a pair of float32, and lose bits and range in silence."""


def check_dtypes(program: Program, target: Target) -> None:
    if target.platform not in _LACKS:
        return
    lacking = dtype_named(_LACKS[target.platform])
    users = [repr(spec.name) for spec in program.arguments if spec.dtype == lacking]
    nodes = (node for node in program.graph.nodes if node.dtype is not None and node.dtype == lacking)
    users += [f"{node.op} {node.origin()}" for node in nodes]
    if users:
        more = f" and {len(users) - 1} more" if len(users) > 1 else ""
        raise CompileError(
            f"{target.name} has no {lacking}, which the model uses for {users[0]}{more}. "
            "Export it in float32, or compile for cpu or cuda."
        )


@machine.compiling()
def compile_program(
    program: Program, sizes: Mapping[str, int], device: Device, tune: bool = False, plain: bool = False
) -> tuple[bytes, Report]:
    """A `plain` one has no fast math, no fused attention and no autotuned kernel."""
    target, started = device.target, time.perf_counter()
    shapes = {spec.name: list(shape_at(spec, sizes)) for spec in program.graph.inputs}
    what = f"the {program.direction} pass at " + ", ".join(f"{n}={shape}" for n, shape in shapes.items())
    remedy = "Declare a smaller shape" + ", or leave the backward pass out with --no-backward" * bool(
        program.gradients
    )
    # Before compiling too, since a compiler can take hours over an absurd shape.
    ends = [*program.arguments, *(() if program.gradients else program.graph.outputs)]
    _check_fit(at_the_ends := sum(nbytes(spec, sizes) for spec in ends), device, what, remedy)
    lowered = program.lower(
        sizes,
        target.platform,
        fast_math=program.graph.shortcuts and not plain,
        fuses_attention=device.fuses_attention and not plain,
        pick=Tuner(device) if tune else None,
        plans=MAX_CANDIDATES if tune else 1,
    )
    check_limit(largest_value(lowered.traced.jaxpr, program), device.limit, what)
    autotuned = device.can_autotune and not plain and local.may_autotune(program, lowered)
    compile_part = partial(compile_traced, device, what, remedy, autotuned=autotuned)
    compiled = local.build(lowered, device.handle, compile_part)
    seconds, count = time.perf_counter() - started, lowered.microbatches
    prepared = sum(value.size * value.dtype.itemsize for value in lowered.prepare.out_avals)
    if (peak := peak_memory(compiled.main)) is not None:  # with all the weights, as when they are prepared
        peak += lowered.memory.nbytes if lowered.memory else 0
        peak += weight_bytes(program) - sum(nbytes(program.arguments[n], {}) for n in lowered.direct)
    if peak is not None and count > 1:
        # One microbatch on each core, beside the whole batch's inputs and outputs.
        each = max(peak - prepared - weight_bytes(program), 0)
        peak = prepared + at_the_ends + each * microbatches.at_once(count)
        _check_fit(peak, device, what, remedy)
    check_limit(beside_weights(peak, program) - prepared, device.limit, what)
    parts = {name: serialization.serialized(part) for name in _PARTS if (part := getattr(compiled, name))}
    payload = pickle.dumps(vars(compiled) | parts)
    flops, survey = _known((compiled.main.cost_analysis() or {}).get("flops")), lowered.survey()
    if survey.generated:  # XLA knows nothing of their work
        flops = (flops or 0) + 2 * multiply_adds(lowered.traced.jaxpr) or None
    key = keys.executable_key(program, sizes, target)
    return payload, replace(
        new_report(key, payload, device, program.direction, program.precision, seconds, peak),
        shapes=shapes,
        flops=flops and flops * count,
        estimated_seconds=estimated_seconds(compiled.main),
        strategies=[asdict(choice) for choice in survey.strategies],
        convolutions=[asdict(choice) for choice in survey.convolutions],
        kernels=survey.kernels,
        pieces=count,
        prepared_bytes=prepared,
        tuned=tune,
        autotuned=autotuned,
        fused_attention=compiled.main.as_text().count(_FUSED_ATTENTION) if device.fuses_attention else 0,
    )


def new_report(
    key: str, payload: bytes, device: Device, direction: str, precision: str, seconds: float, peak: int | None
) -> Report:
    """What is known of every executable, before it has run."""
    return Report(
        key=key,
        sha256=hashlib.sha256(payload).hexdigest(),
        target=device.target.name,
        direction=direction,
        shapes={},
        precision=precision,
        cross_compiled=not device.attached,
        toolchain=keys.toolchain(device.target.platform),
        compile_seconds=seconds,
        size_bytes=len(payload),
        peak_memory_bytes=peak,
        flops=None,
        estimated_seconds=None,
        strategies=[],
        verdict=Verdict(ran=False, checked=False, note=f"no {device.target.name} device was at hand"),
    )


def compile_traced(device: Device, what: str, remedy: str, traced: Any, **how: Any) -> Any:
    """`local.compile_for` the device. `what` names it in an error, and `remedy` is for one too large."""
    try:
        compiled = local.compile_for(device.target.platform, traced, **how)
    except jax.errors.JaxRuntimeError as error:
        if is_out_of_memory(error):
            if device.can_autotune:  # such a compile uses the card's memory itself
                raise out_of_memory(f"compiling {what}", error) from None
            raise _does_not_fit(device, what, summary(error, lines=1), remedy) from None
        raise CompileError(f"XLA cannot compile {what} for {device.target.name}: {summary(error)}") from None
    _check_fit(peak_memory(compiled) or 0, device, what, remedy)
    return compiled


def check_hash(payload: bytes, report: Report) -> None:
    if hashlib.sha256(payload).hexdigest() != report.sha256:
        raise BrokenExecutableError("its file was changed or cut short")


def load(payload: bytes, report: Report, device: Device, replica: int = 0) -> Executable:
    """Only for bytes that Tapwise itself compiled: they are a pickle of native code."""
    check_hash(payload, report)
    if not report.is_loadable:
        raise BrokenExecutableError("it was compiled without the card, so its kernels are not tuned")
    with loading():
        fields = pickle.loads(payload)
        for name in filter(fields.get, _PARTS):
            fields[name] = boundary.call(serialization.loaded, fields[name], [device.handles[replica]])
        return Executable(**fields)


@contextmanager
def loading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # unpickling fails in any way
        if is_out_of_memory(error):
            raise out_of_memory("an executable", error) from None
        raise BrokenExecutableError(f"it does not load: {summary(error, lines=1)}") from error


def estimated_seconds(compiled: Any) -> float | None:
    seconds = (compiled.cost_analysis() or {}).get("optimal_seconds")
    if seconds is None:
        return None
    # The TPU compiler knows no cost for this op of its own, which moves no data.
    return _known(seconds + compiled.as_text().count('custom_call_target="ConcatBitcast"'))


def _known(figure: float | None) -> float | None:
    """XLA adds −1 for each op whose cost it does not know."""
    return float(figure) if figure is not None and figure > 0 else None


def peak_memory(compiled: Any) -> int | None:
    stats = compiled.memory_analysis()
    if stats is None:
        return None
    parts = (
        getattr(stats, f"{name}_size_in_bytes") for name in ("argument", "output", "temp", "generated_code")
    )
    return int(sum(parts) - stats.alias_size_in_bytes)


def _check_fit(needed: int, device: Device, what: str, remedy: str) -> None:
    if (memory := device.memory) is not None and needed > memory:
        figures = f"it needs at least {gibibytes(needed)} of the device's {gibibytes(memory)}"
        raise _does_not_fit(device, what, figures, remedy)


def _does_not_fit(device: Device, what: str, figures: str, remedy: str) -> DoesNotFitError:
    return DoesNotFitError(f"{what} does not fit {device.target.name}: {figures.rstrip('.')}. {remedy}.")
