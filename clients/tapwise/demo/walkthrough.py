"""The main job from end to end, in a temporary folder, told as a short story."""

import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch

from tapwise import library
from tapwise.demo.model import UNet
from tapwise.demo.pictures import discs, sketches
from tapwise.http.client import Client
from tapwise_export.hardware.machine import install_command
from tapwise_export.reference.comparison import compare
from tapwise_server.process import Server
from tapwise_server.settings import Settings

Say = Callable[[str], None]


def walk_through(say: Say) -> None:
    torch.manual_seed(0)
    model, x = UNet().eval(), torch.randn(1, 3, 48, 80)
    with tempfile.TemporaryDirectory() as folder:
        say("1. Export a small U-Net that has reflect pads, and bilinear and bicubic resizes.")
        dynamic = {"x": {0: "batch", 2: "height", 3: "width"}}
        bundle = library.export(model, (torch.randn(2, 3, 64, 64),), Path(folder) / "unet", dynamic=dynamic)
        forms = bundle.manifest.formats.items()
        verified = dict.fromkeys(name.partition("/")[0] for name, form in forms if form.state == "verified")
        say(f"   Verified against PyTorch: {', '.join(verified)}.")

        say("\n2. Serve it, and send it a 48×80 picture. That size is new, so a worker compiles it with XLA.")
        # Built without the environment, which may name a real database.
        settings = Settings.model_construct(
            data_dir=Path(folder) / "data", port=0, new_shapes="wait", log_format="text", log_level="warning"
        )
        with Server(settings, [bundle.path]).in_background() as url, Client(url) as client:
            _compare(client, model, x, say)

            say("\n3. Train it on the server, to find a disc in a noisy picture.")
            trained = _train(client, say)

            say(f"\n4. Try {trained} on a new picture. It is a candidate: unet@1 still has the traffic.\n")
            _show(client, ["unet@1", trained], say)

            say(f"\n5. Promote {trained}, and load its weights back into the PyTorch module.")
            client.promote(trained)
            model.load_state_dict(client.state_dict("unet"))
            _compare(client, model, x, say)
    say("\nThe demo's server has stopped, and its files are gone. Next, try a real model:\n")
    for command in _next_commands():
        say(f"   {command}")
    say("\nThen open http://127.0.0.1:8000/#/try, and drop a photo on the page.")


def _train(client: Client, say: Say) -> str:
    x, y = discs(80, 32)
    job = client.train(
        "unet",
        client.upload_dataset({"x": x, "y": y}),
        loss="cross_entropy",
        optimizer={"name": "adamw", "lr": 0.01},
        batch_size=8,
        epochs=5,
        validation=0.2,
        publish="candidate",
    )
    for event in job.events():
        step = event["progress"]["step"]
        if event["state"] == "running" and (measured := event["progress"].get("validation")):
            say(f"   Step {step:2}: loss {measured['loss']:.3f}, mean IoU {measured['mean_iou']:.3f}")
    return f"unet@{job.wait()['version']}"


def _show(client: Client, versions: list[str], say: Say) -> None:
    x, y = discs(1, 32)
    found = {name: client.infer(name, {"x": x})["output"][0].argmax(0) for name in versions}
    for line in sketches({"The disc": y[0], **found}):
        say(f"   {line}")


def _compare(client: Client, model: torch.nn.Module, x: torch.Tensor, say: Say) -> None:
    with torch.no_grad():
        expected = {"output": model(x).numpy()}
    check = compare("the server", client.infer("unet", {"x": x.numpy()}), expected, {})
    say(f"   Largest difference from PyTorch: {check.error:.1e} (the tolerance is {check.tolerance:g}).")


def _next_commands() -> list[str]:
    """`make demo` runs in an environment that the user's shell has not activated."""
    activate = Path(sys.prefix, "bin", "activate")
    is_inactive = shutil.which("tapwise") is None and activate.exists()
    return [
        *[f"source {shlex.quote(str(activate))}"] * is_inactive,
        *[f"{install_command('hf')}    # in Tapwise's folder"] * (find_spec("transformers") is None),
        "tapwise export hf:microsoft/resnet-50 -o resnet",
        "tapwise serve resnet",
    ]
