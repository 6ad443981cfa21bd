"""What a job changes in a graph, and which weights it learns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.graph import Graph

_BATCH_NORM, _TRAINING_ARGUMENT = "aten._native_batch_norm_legit_functional.default", 5


def with_frozen_batch_norm(graph: Graph) -> Graph:
    """As calling `eval()` on those modules alone."""
    at = _TRAINING_ARGUMENT
    nodes = tuple(
        replace(node, args=(*node.args[:at], False, *node.args[at + 1 :])) if node.op == _BATCH_NORM else node
        for node in graph.nodes
    )
    kept = {name: ref for name, ref in graph.updates.items() if not name.endswith("num_batches_tracked")}
    return replace(graph, nodes=nodes, updates=kept)


def weights_behind(graph: Graph, outputs: Collection[str]) -> set[str]:
    """PyTorch gives any other weight no gradient, and so no weight decay either."""
    named = zip(graph.outputs, graph.output_values, strict=True)
    needed = {ref.name for spec, ref in named if spec.name in outputs}
    for node in reversed(graph.nodes):
        if node.name in needed:
            needed.update(ref.name for ref in node.refs())
    return {name for value, name in graph.weights.items() if value in needed}


def matched_by(field: str, patterns: Sequence[str], parameters: Mapping[str, Sequence[str]]) -> set[str]:
    """`parameters` has each one's aliases. A pattern names parameters, or the modules that hold them."""
    found: set[str] = set()
    for pattern in patterns:
        forms = (pattern, pattern.removesuffix(".") + ".*")
        matched = {
            name
            for name, aliases in parameters.items()
            if any(fnmatchcase(each, form) for each in (name, *aliases) for form in forms)
        }
        if not matched:
            parts = [name.split(".") for name in parameters]
            known = dict.fromkeys(".".join(each[:n]) for each in parts for n in range(1, len(each) + 1))
            close = get_close_matches(pattern.strip("*."), known, 1)
            tops = ", ".join(list(dict.fromkeys(each[0] for each in parts))[:20])
            hint = f"Did you mean {close[0]!r}?" if close else f"Their names start with {tops}."
            raise InputError(f"{field}: {pattern!r} matches no parameter. {hint}")
        found |= matched
    return found
