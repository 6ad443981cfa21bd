"""The main job from end to end, in a temporary folder."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import httpx
import numpy as np
import torch

from tapwise import library
from tapwise.demo.model import UNet
from tapwise_export.comparison import compare
from tapwise_server.process import Server
from tapwise_server.settings import Settings


def walk_through(say: Callable[[str], None]) -> None:
    torch.manual_seed(0)
    model = UNet().eval()
    with tempfile.TemporaryDirectory() as folder:
        say("Exporting a small U-Net with reflect pads, and bilinear and bicubic resizes")
        bundle = library.export(
            model,
            (torch.randn(2, 3, 64, 64),),
            Path(folder) / "unet",
            dynamic={"x": {0: "batch", 2: "height", 3: "width"}},
            progress=lambda stage: say(f"  {stage}"),
        )
        say("Compiling it with XLA")
        # Built without the environment, which may name a real database.
        settings = Settings.model_construct(data_dir=Path(folder) / "data", port=0)
        with Server(settings, [bundle.path]).in_background() as url:
            x = torch.randn(1, 3, 48, 80)
            say(f"Calling {url}/v2/models/unet/infer with a new shape, {list(x.shape)}")
            request = {
                "inputs": [{"name": "x", "shape": x.shape, "datatype": "FP32", "data": x.flatten().tolist()}]
            }
            response = httpx.post(f"{url}/v2/models/unet/infer", json=request, timeout=300, trust_env=False)
    (output,) = response.raise_for_status().json()["outputs"]
    answer = np.array(output["data"], np.float32).reshape(output["shape"])
    with torch.no_grad():
        check = compare("the server", {"output": answer}, {"output": model(x).numpy()}, {})
    say(f"Largest difference from PyTorch: {check.error:.1e} (tolerance {check.tolerance:g})")
