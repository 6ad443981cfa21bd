import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch

import tapwise
from tapwise.demo.model import UNet

torch.set_num_threads(2)  # with one thread PyTorch picks other resize kernels


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def export(tmp_path):
    """`tapwise.export` into a new folder, with NumPy or torch arguments."""
    count = iter(range(1000))
    return lambda model, *args, **options: tapwise.export(
        model, args, tmp_path / f"bundle{next(count)}", **options
    )


@pytest.fixture(scope="session")
def unet(tmp_path_factory):
    """The demo model, with statistics that are not the identity, and its bundle."""
    torch.manual_seed(0)
    model = UNet(width=4)
    model(torch.randn(4, 3, 16, 16) * 3 + 1)
    path = tmp_path_factory.mktemp("models") / "unet"
    dynamic = {"x": {0: "batch", 2: "height", 3: "width"}}
    return model.eval(), tapwise.export(model, (torch.randn(2, 3, 16, 16),), path, dynamic=dynamic)
