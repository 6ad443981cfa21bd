"""kubernetes.yaml with no cluster: its schemas, its settings and its commands."""

from pathlib import Path

import kubernetes_validate
import typer
import yaml

from tapwise.cli import app
from tapwise_server.api import access
from tapwise_server.settings import Settings

OBJECTS = list(yaml.safe_load_all((Path(__file__).parents[2] / "kubernetes.yaml").read_text()))


def test_every_object_fits_its_schema():
    for each in OBJECTS:
        kubernetes_validate.validate(each, kubernetes_validate.latest_version(), strict=True)


def test_the_settings_commands_and_probes_are_tapwises(monkeypatch):
    variables, _, *deployments = OBJECTS
    for name, value in variables["data"].items():
        assert name.removeprefix("TAPWISE_").lower() in Settings.model_fields
        monkeypatch.setenv(name, value)
    settings, commands = Settings.read(), typer.main.get_command(app).commands
    for deployment in deployments:
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        probes = [probe for name, probe in container.items() if name.endswith("Probe")]
        for _, verb, *arguments in (
            container["command"],
            *(p["exec"]["command"] for p in probes if "exec" in p),
        ):
            commands[verb].make_context(verb, arguments)
        assert all(
            access.needed("GET", p["httpGet"]["path"]) == access.ANYONE for p in probes if "httpGet" in p
        )
        ports = [port["containerPort"] for port in container.get("ports", [])]
        assert ports == ([settings.port, settings.grpc_port] if "serve" in container["command"] else [])
