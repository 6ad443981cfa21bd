"""The parts of JAX that the lowering uses, and that JAX does not promise to keep. Each has a test."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr
from jax.extend.mlir import deserialize_portable_artifact, ir, passmanager, serialize_portable_artifact
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters.mlir import make_ir_context

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
"""The parameter that holds each primitive's function."""
_TRACEBACK_FRAMES = "jax_traceback_in_locations_limit"


def scope_of(equation: Any) -> str:
    """The names of the `jax.named_scope`s around it."""
    return str(equation.source_info.name_stack)


def callee(equation: Any) -> ClosedJaxpr | None:
    """The function behind a call that means nothing once gradients are taken."""
    return equation.params[_CALLS[name]] if (name := equation.primitive.name) in _CALLS else None


def bind(primitive: Any, arrays: Sequence[Any], params: dict[str, Any]) -> Any:
    """Does an equation's op on other arrays."""
    return primitive.bind(*arrays, **primitive.get_bind_params(params))


def stays_on_one_device(context: Any) -> bool:
    """Whether a function is being lowered to run in this process, on one device."""
    module = context.module_context
    return not module.lowering_parameters.for_export and getattr(module.axis_context, "num_devices", 0) == 1


def part_of(
    closed: ClosedJaxpr, arguments: Sequence[Any], equations: Sequence[Any], results: Sequence[Any]
) -> ClosedJaxpr:
    unnamed = closed.jaxpr.debug_info.with_unknown_names()
    inner = closed.jaxpr.replace(invars=arguments, outvars=results, eqns=equations, debug_info=unnamed)
    part: ClosedJaxpr = closed.replace(jaxpr=inner)
    return part


def is_not_differentiable(error: ValueError) -> bool:
    """JAX has no type for this: a loop that runs until its data says stop, or a module made from one."""
    return "lax.while_loop" in str(error) or "No VJP is available" in str(error)


@contextmanager
def read_module(artifact: bytes) -> Iterator[Any]:
    """The top operation of a portable StableHLO artifact."""
    with make_ir_context() as context:
        module = deserialize_portable_artifact(artifact, context)
        yield module.operation


def without_repeats(artifact: bytes) -> bytes:
    """JAX works a symbolic size out again for each op, and whoever loads the module pays for every copy."""
    with make_ir_context() as context:
        module = deserialize_portable_artifact(artifact, context)
        merge = passmanager.PassManager.parse("builtin.module(cse)")
        merge.run(module.operation)
        while _merge_calls(module.operation):  # which that pass leaves. A division of sizes is one.
            merge.run(module.operation)
        weeks = stablehlo.StablehloCompatibilityRequirement.WEEK_4  # as jax.export writes it
        version = stablehlo.get_version_from_compatibility_requirement(weeks)
        return bytes(serialize_portable_artifact(module, version, True))


def _merge_calls(top: Any) -> bool:
    """Whether any call had the same function and operands as an earlier one."""
    calls, first = list[Any](), dict[Any, Any]()

    def note(call: Any) -> Any:
        calls.append(call)
        return ir.WalkResult.ADVANCE

    top.walk(note, op_class=func.CallOp)
    for call in calls:
        kept = first.setdefault((call.block, call.attributes["callee"], *call.operands), call)
        if kept is not call:
            for result, same in zip(call.results, kept.results, strict=True):
                result.replace_all_uses_with(same)
            call.erase()
    return len(first) < len(calls)


@contextmanager
def without_paths() -> Iterator[None]:
    """JAX writes a traceback beside each op, and the exporter's paths would travel with the bundle."""
    before = jax.config.values[_TRACEBACK_FRAMES]
    jax.config.update(_TRACEBACK_FRAMES, 0)
    try:
        yield
    finally:
        jax.config.update(_TRACEBACK_FRAMES, before)
