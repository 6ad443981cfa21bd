"""A quick export leaves parts out. A full export of the same model may take its place unasked."""

import json
from dataclasses import replace
from pathlib import Path

from tapwise_export.errors import BundleError, ExportError
from tapwise_export.format.manifest import Status
from tapwise_export.format.stored_bundle import StoredBundle
from tapwise_export.verify.source import Capture
from tapwise_lowering.ir.graph import Graph

LEFT_OUT = Status(
    "not run",
    "left out by --quick (quick=True). To complete the bundle, run the same export again without that",
)


def unfinished_at(path: Path) -> StoredBundle | None:
    """The bundle at `path`, if a quick export made it."""
    try:
        bundle = StoredBundle(path)
    except BundleError:
        return None
    manifest = bundle.manifest
    is_quick = manifest.train_graph is None and manifest.formats["training"].state == LEFT_OUT.state
    return bundle if is_quick else None


def _computation(graph: Graph) -> str:
    """Without the source lines, which any edit of the model's file moves."""
    return json.dumps([replace(node, source="").to_json() for node in graph.nodes], sort_keys=True)


def check_same_model(bundle: StoredBundle, capture: Capture) -> None:
    """Completing a bundle must not change its answers."""
    old, new = bundle.graph, capture.graph
    if old.inputs != new.inputs:
        problem = "its inputs are " + ", ".join(f"{spec.name}: {spec.describe()}" for spec in old.inputs)
    elif _computation(old) != _computation(new):
        problem = "its graph is another"
    else:
        stored = bundle.weights
        changed = (
            name
            for name, array in capture.weights.items()
            if name not in stored or stored[name].tobytes() != array.tobytes()
        )
        problem = next((f"its weight {name!r} differs" for name in changed), "")
    if problem:
        raise ExportError(
            f"{bundle.path} holds a quick export, which this one does not complete: {problem}. "
            "Pass --force (force=True) to replace it."
        )
