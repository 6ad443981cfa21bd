"""Runs a bundle's ONNX and StableHLO files with no Tapwise: python without_tapwise.py BUNDLE

It needs onnxruntime, safetensors and jax. The bundle's sample has the outputs to expect.
"""

import json
import os
import sys
from pathlib import Path

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu"}

import jax
import numpy as np
import onnxruntime
from jax.extend import mlir as extended
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager
from safetensors.numpy import load_file


def at_shapes(artifact: bytes, arrays: list[np.ndarray]) -> bytes:
    """A module may be symbolic in its dynamic axes, and a compiler wants sizes."""
    with mlir.make_ir_context() as context, ir.Location.unknown():
        module = extended.deserialize_portable_artifact(artifact, context)
        types = (ir.RankedTensorType.get(a.shape, mlir.dtype_to_ir_type(a.dtype)) for a in arrays)
        stablehlo.register_stablehlo_passes()
        refine = f"builtin.module(stablehlo-refine-arguments{{types='{','.join(map(str, types))}'}})"
        PassManager.parse(refine).run(module.operation)
        return extended.refine_polymorphic_shapes(
            str(module).encode(), enable_shape_assertions=True, validate_static_shapes=True
        )


def main(bundle: Path) -> None:
    manifest = json.loads((bundle / "manifest.json").read_text())
    sample = load_file(bundle / "sample.safetensors")
    inputs = {spec["name"]: sample[f"input.{spec['name']}"] for spec in manifest["signature"]["inputs"]}
    expected = sample[f"output.{manifest['signature']['outputs'][0]['name']}"]

    output = onnxruntime.InferenceSession(bundle / "model.onnx").run(None, inputs)[0]
    print(f"ONNX Runtime is within {np.abs(output - expected).max():.1e}")

    file = next(f for f in manifest["stablehlo"] if (f["platform"], f["direction"]) == ("cpu", "forward"))
    tensors = load_file(bundle / "weights.safetensors") | inputs
    arrays, device = [tensors[name] for name in file["arguments"]], jax.devices()[0]
    with jax.enable_x64(True):
        executable = device.client.compile_and_load(
            at_shapes((bundle / file["path"]).read_bytes(), arrays), [device]
        )
        output = np.asarray(executable.execute(jax.device_put(arrays))[0])
    print(f"StableHLO is within {np.abs(output - expected).max():.1e}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
