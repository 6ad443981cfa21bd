import os
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from filelock import FileLock

import tapwise
from tapwise.demo.model import UNet
from tests.support import services
from tests.support.models import Scaler

for _name in [name for name in os.environ if name.startswith(("TAPWISE_", "AWS_"))]:
    if not _name.startswith("TAPWISE_TEST_"):  # no test may reach a real database or store
        del os.environ[_name]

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
def export_once(tmp_path_factory):
    """`tapwise.export` to a path of that name, by whichever of the run's processes asks first."""
    root = tmp_path_factory.getbasetemp()
    root = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "shared"
    root = Path(os.environ.get("TAPWISE_TEST_BUNDLES") or root)  # a folder that keeps them between runs

    def export(name, model, *args, **options):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            return tapwise.load(path) if path.exists() else tapwise.export(model, args, path, **options)

    return export


@pytest.fixture(scope="session")
def unet(export_once):
    """The demo model, with statistics that are not the identity, and its bundle."""
    torch.manual_seed(0)
    model = UNet(width=4)
    model(torch.randn(4, 3, 16, 16) * 3 + 1)
    dynamic = {"x": {0: "batch", 2: "height", 3: "width"}}
    return model.eval(), export_once("unet", model, torch.randn(2, 3, 16, 16), dynamic=dynamic)


@pytest.fixture(scope="session")
def scalers(export_once):
    """Two small models of one graph and other weights, each with its bundle."""
    made = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        model, x = Scaler().eval(), torch.randn(2, 2, 6, 6)
        made.append((model, export_once(f"{seed}/scaler", model, x, dynamic={"x": {0: "batch"}})))
    return made


@pytest.fixture(scope="session")
def postgres():
    with services.Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with services.s3(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture(params=["sqlite-folder", "postgres-s3"])
def installation(request, tmp_path):
    """The environment of a new, empty installation."""
    environment = {"TAPWISE_DATA_DIR": str(tmp_path / "data")}
    if request.param == "postgres-s3":
        environment |= request.getfixturevalue("s3")
        environment["TAPWISE_STORE_URL"] = f"s3://tapwise/{services.unique()}"
        environment["TAPWISE_DATABASE_URL"] = request.getfixturevalue("postgres").new_database()
    return environment
