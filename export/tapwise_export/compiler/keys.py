"""An executable's name in a cache: a hash of all that went into it."""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import tapwise_lowering
from tapwise_export.compiler.local import OPTIONS, options_for
from tapwise_export.compiler.program import Program
from tapwise_export.hardware import machine, tpus
from tapwise_export.hardware.devices import Device
from tapwise_export.hardware.targets import Target
from tapwise_lowering import boundary
from tapwise_lowering.codegen import host
from tapwise_lowering.ir.graph import Graph
from tapwise_lowering.rules import plugins


def _hash(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def graph_key(graph: Graph) -> str:
    """The same for one model wherever its source file lay."""
    data = graph.to_json()
    return _hash({**data, "nodes": [{**node, "source": ""} for node in data["nodes"]]})


@cache
def _lowering_hash() -> str:
    """A checkout's lowering changes while its version number stays."""
    files = sorted(Path(tapwise_lowering.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def _cudnn() -> str:
    """An executable names its convolutions' algorithms by numbers, which belong to one release."""
    return " ".join(filter(None, (machine.version_of(f"nvidia-cudnn-cu{major}") for major in (13, 12))))


def toolchain(platform: str) -> dict[str, str]:
    """What must be the same where an executable is made and where it runs."""
    return {
        "tapwise": f"{machine.version_of('tapwise')}+{_lowering_hash()}",
        "jax": str(machine.version_of("jax")),
        "jaxlib": str(machine.version_of("jaxlib")),
        "compiler": machine.require_compiler(platform),
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
        **({"cpu": machine.cpu_id(), "kernels": host.kernels().description} if platform == "cpu" else {}),
        **({"cudnn": _cudnn()} if platform == "cuda" else {}),
        **({"LIBTPU_INIT_ARGS": tpus.libtpu_flags()} if platform == "tpu" else {}),
    }


def executable_key(program: Program, sizes: Mapping[str, int], target: Target) -> str:
    """The weights' values are no part of it, so a fine-tuned version shares its parent's executables."""
    return at_sizes(program_key(program, target), sizes)


def at_sizes(program: str, sizes: Mapping[str, int]) -> str:
    """An executable's key from its program's, which is the slow part to compute."""
    return _hash([program, dict(sizes)])


def program_key(program: Program, target: Target) -> str:
    return _hash(
        {
            "graph": graph_key(program.graph),
            "added rules": plugins.fingerprints(program.graph.nodes),
            "arguments": [spec.to_json() for spec in program.arguments],
            "results": program.results,
            "precision": program.precision,
            "target": target.name,
            "devices": 1,
            "options": OPTIONS[target.platform],
            "toolchain": toolchain(target.platform),
        }
    )


def step_key(traced: Any, device: Device) -> str:
    """By the very text that XLA would compile, so no setting of a job can be left out of it."""
    platform, module = device.target.platform, boundary.to_stablehlo(traced)
    return _hash(
        {
            "text": module.as_text(),
            "trees": [str(traced.in_tree), str(module.out_tree)],
            "target": device.target.name,
            "devices": device.count,
            "options": options_for(platform),
            "toolchain": toolchain(platform),
        }
    )
