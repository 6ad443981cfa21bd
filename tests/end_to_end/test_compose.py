"""docker-compose.yml with no Docker engine: its services' own commands and environments, as processes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.cluster import Api, Cluster
from tests.support.references import assert_matches, in_torch, noise
from tests.support.services import KEYS, PASSWORD, eventually, free_ports, program

FILE = Path(__file__).parents[2] / "docker-compose.yml"
SECRETS = {"POSTGRES_PASSWORD": PASSWORD, "TAPWISE_TOKEN": "a-token-for-the-test"}
S3 = {
    "STORE_URL": "s3://tapwise",
    "S3_ACCESS_KEY": KEYS["AWS_ACCESS_KEY_ID"],
    "S3_SECRET_KEY": KEYS["AWS_SECRET_ACCESS_KEY"],
}


def config(variables):
    command = [
        program("docker-compose"),
        "-f",
        FILE,
        "--env-file",
        os.devnull,
        "--profile",
        "*",
        "config",
        "--format=json",
    ]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def services_with(variables):
    done = config(variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.replace("$$", "$"))["services"]


def test_the_file():
    for name in SECRETS:
        assert (
            f"set {name}"
            in config({other: value for other, value in SECRETS.items() if other != name}).stderr
        )
    services = services_with(SECRETS)
    assert sorted(name for name, s in services.items() if "profiles" not in s) == [
        "api",
        "postgres",
        "worker",
    ]
    profiles = {name: s["profiles"] for name, s in services.items() if "profiles" in s}
    assert profiles == {
        "s3": ["s3"],
        "api-gpu": ["gpu"],
        "worker-gpu": ["gpu"],
        "api-tpu": ["tpu"],
        "worker-tpu": ["tpu-training"],  # a TPU has one owner
    }
    for service in services.values():
        assert service["healthcheck"]["test"]
        assert service["user"].split(":")[0] not in ("0", "root")
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
    assert not {"ports", "container_name"} & services["worker"].keys()  # either would stop --scale
    s3 = services["s3"]
    keyless = subprocess.run(
        [*s3["entrypoint"], s3["command"][0].partition(";")[0]],
        env=s3["environment"],
        executable="/bin/sh",
        capture_output=True,
    )
    assert b"set S3_ACCESS_KEY" in keyless.stderr


@pytest.mark.parametrize(
    ("variables", "api_settings", "worker_cards"),
    [
        ({}, ("0", "1", "0.5"), "0"),
        ({"API_GPU": "2,3", "API_DEVICES": "2", "API_DEVICE_MEMORY": "0.7"}, ("2,3", "2", "0.7"), "2,3"),
        ({"WORKER_GPU": "1"}, ("0", "1", "0.5"), "1"),
    ],
)
def test_a_server_and_a_worker_share_a_gpu(variables, api_settings, worker_cards):
    services = services_with(SECRETS | variables)
    api, worker = services["api-gpu"], services["worker-gpu"]
    names = ("CUDA_VISIBLE_DEVICES", "TAPWISE_DEVICES", "TAPWISE_DEVICE_MEMORY")
    assert tuple(api["environment"][name] for name in names) == api_settings
    assert worker["environment"]["CUDA_VISIBLE_DEVICES"] == worker_cards
    # One image, so that their compilers agree, and one volume for their leases.
    assert [api[key] for key in ("image", "volumes", "deploy")] == [
        worker[key] for key in ("image", "volumes", "deploy")
    ]
    (locks,) = {service["environment"]["TAPWISE_LOCK_DIR"] for service in (api, worker)}
    assert Path(locks).is_relative_to(api["volumes"][0]["target"])


def test_the_cpu_worker_compiles_for_the_tpu_server():
    services = services_with(SECRETS | {"TPU_ACCELERATOR_TYPE": "v6e-8"})
    for name in ("worker", "api-tpu"):
        assert "tpu" in services[name]["build"]["args"]["EXTRAS"].split(",")
        assert services[name]["environment"]["TPU_ACCELERATOR_TYPE"] == "v6e-8"


@pytest.mark.parametrize(
    "store",
    [pytest.param("volume", marks=pytest.mark.acceptance), pytest.param("s3", marks=pytest.mark.conformance)],
)
def test_the_services_work_together(store, request, postgres, scalers, tmp_path):
    services, (port,) = services_with(SECRETS | (S3 if store == "s3" else {})), free_ports(1)
    # What Docker would provide: the containers' names, addresses and folders.
    places = {
        "postgres:5432/tapwise": postgres.new_database().partition("@")[2],
        "/var/lib/tapwise/shared": str(tmp_path / "shared"),
        r"^0\.0\.0\.0$": "127.0.0.1",
        "^8000$": str(port),
        "^9000$": "0",
        "http://s3:8333": request.getfixturevalue("s3")["AWS_ENDPOINT_URL"] if store == "s3" else "",
    }

    def environment(name, replica):
        values = services[name]["environment"]
        for inside, here in {**places, "/var/lib/tapwise/data": str(tmp_path / f"{name}{replica}")}.items():
            values = {key: re.sub(inside, here, value) for key, value in values.items()}
        return {**values, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def healthy(name):
        check = services[name]["healthcheck"]["test"][1:]
        return (
            subprocess.run(check, env=os.environ | environment(name, 0), capture_output=True).returncode == 0
        )

    assert not healthy("worker")
    with Cluster({}, tmp_path) as cluster:
        for name, replica in (("api", 0), ("worker", 0), ("worker", 1)):
            cluster.start(services[name]["command"], **environment(name, replica))
        api = Api(f"http://127.0.0.1:{port}", headers={"Authorization": f"Bearer {SECRETS['TAPWISE_TOKEN']}"})
        eventually(lambda: len(api.ok("GET", "workers")["items"]) == 2, ignoring=httpx.TransportError)
        assert (healthy("api"), healthy("worker")) == (True, True)
        api.finished(*api.push(scalers[0][1])["jobs"])
        assert_matches(api.infer("scaler", x := noise(2, 2, 6, 6)), in_torch(scalers[0][0], x))
        assert (tmp_path / "shared/store/executables").exists() == (store == "volume")
        for name in ("api-gpu", "api-tpu"):  # as far as they go with no device
            refused = cluster.start(
                services[name]["command"],
                **environment(name, 0) | {"TAPWISE_PORT": "0", "CUDA_VISIBLE_DEVICES": ""},
            )
            assert (refused.wait(60), "this machine has no" in refused.log.read_text()) == (3, True)
