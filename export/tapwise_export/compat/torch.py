"""The private and experimental parts of PyTorch, and of transformers, that export uses.

tests/export/compat/test_torch.py has a canary for each.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any
from unittest import mock

import sympy
import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import fake_impls
from torch.export import ExportedProgram
from torch.fx.experimental import _config as fx_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils import _pytree as pytree

__all__ = ["HigherOrderOperator", "OpOverload", "free_unbacked_symbols", "pytree", "statically_known_true"]

COMPILED = "_orig_mod"
"""The attribute under which `torch.compile` keeps a module, and so a part of its weights' names."""
_is_number = sympy.Expr.is_number.fget
_ARITHMETIC = ("add", "sub", "mul", "sym_max", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_")
"""The methods of a size whose results depend on their operands alone, and not on what is known of them."""


def schema_of(op: Any) -> Any:
    return op._schema


def decompositions(ops: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    """For each overload of these ops, whether or not PyTorch's default table has it."""
    return dict(torch._decomp.get_decompositions(ops))


def add_shape_function(op: Any, function: Callable[..., Any]) -> None:
    """One in Python, unless the op has one already."""
    if (meta := torch._C.DispatchKey.Meta) not in op.py_kernels:
        op.py_impl(meta)(function)


def size_oblivious() -> AbstractContextManager[None]:
    """Without this, every stride computation adds a guard that some size is not 1."""
    patch: AbstractContextManager[None] = fx_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    return patch


@contextmanager
def guard_slices() -> Iterator[None]:
    """Before 2.13, PyTorch gives `x[2:]` an unknown size if it cannot prove that x has 2. A guard will do."""
    if torch.__version__ >= "2.13":
        yield
        return
    undecided = fake_impls._compute_slice_index

    def decided(size: Any, index: Any) -> Any:
        if (known := undecided(size, index)) is not None:
            return known
        if index < 0:
            return index + size if index >= -size else 0
        return index if index <= size else size

    with mock.patch.object(fake_impls, "_compute_slice_index", decided):
        yield


@contextmanager
def remembering_numbers() -> Iterator[None]:
    """Tracing a model does the same few thousand sums on its sizes some 100,000 times.

    Each step also asks if a size is a number, and SymPy then walks the whole expression.
    """
    sums: dict[str, Any] = {name: _remembering(getattr(SymNode, name)) for name in _ARITHMETIC}
    with (
        mock.patch.object(sympy.Expr, "is_number", property(cache(_is_number))),
        mock.patch.multiple(SymNode, **sums),
    ):
        yield


def _remembering(work_out: Callable[[SymNode, SymNode], SymNode]) -> Callable[[SymNode, SymNode], SymNode]:
    known: dict[Any, dict[str, Any]] = {}

    def method(a: SymNode, b: SymNode) -> SymNode:
        if get_proxy_mode():  # the sum is being recorded
            return work_out(a, b)
        key = a.expr, b.expr, a.pytype, b.pytype, a.hint, b.hint, a.shape_env
        if (fields := known.get(key)) is None:
            fields = known[key] = vars(work_out(a, b))
        result = SymNode.__new__(SymNode)  # a new one, since a tracer tells sizes apart by identity
        vars(result).update(fields)
        return result

    return method


def with_decomposer(program: ExportedProgram, decompose: Callable[..., ExportedProgram]) -> ExportedProgram:
    """A copy for which the ONNX exporter calls `decompose` with its table, and takes the result."""
    stand_in = copy.copy(program)
    vars(stand_in)["run_decompositions"] = decompose
    return stand_in


def guard_sources(program: ExportedProgram) -> list[str]:
    """As Python over the inputs. An `if` on a size leaves its condition only here, not in the graph."""
    return program._guards_code


def sample_size(size: Any) -> int:
    """A symbolic size's value for the sample, with no guard on it."""
    return size if isinstance(size, int) else int(size.node.hint)


def is_no_grad_region(node: torch.fx.Node) -> bool:
    """Its second argument names the graph of the region."""
    return node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]


def custom_function(grad_fn: Any) -> type | None:
    """The `torch.autograd.Function` behind a node of autograd's graph, if there is one."""
    return getattr(grad_fn, "_forward_cls", None)


def use_own_kernels(config: Any) -> None:
    """A configuration may name another repository, whose kernels transformers would fetch and import."""
    config._attn_implementation = config._experts_implementation = None
