"""`tapwise compile`, on this machine or on a server's pool."""

import os
import sys
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tapwise.cli import compile_report, options, tables
from tapwise.cli.devices import leased
from tapwise.cli.stages import stages
from tapwise.errors import RemoteError
from tapwise.http.routes import route

if TYPE_CHECKING:
    from tapwise.http.remote import Remote
    from tapwise_export.hardware.targets import Target

_ONLY_A_CHECK = (
    "A cross-compile is a check of fit and cost. A GPU runs only what was compiled on its own model of card. "
    "To deploy, push the bundle to a server: `tapwise push`."
)


def compile_bundle(
    context: typer.Context,
    bundle: Annotated[
        str, typer.Argument(metavar="DIR", help="A bundle's folder or, with --url, NAME[@VERSION].")
    ],
    target: Annotated[
        list[str] | None,
        typer.Option(
            help="The device to compile for: cpu (the default); cuda:t4, a10g, l4, l40s, rtx4090, a100-40, "
            "a100, h100, h200, b200 or FILE; tpu:v4, v5e, v5p or v6e; cuda or tpu for this machine's own. "
            "Repeat it for more."
        ),
    ] = None,
    shapes: options.Shapes = None,
    precision: options.Precision = None,
    backward: Annotated[bool, typer.Option(help="Also compile the backward pass.")] = True,
    tune: Annotated[
        bool,
        typer.Option("--tune", help="Time each kernel's strategies on the device, and keep the quickest."),
    ] = False,
    data_dir: options.DataDir = options.DEFAULT_DATA_DIR,
    url: Annotated[
        str | None, typer.Option(envvar="TAPWISE_URL", help="Compile on this server's workers.")
    ] = None,
    token: options.Token = None,
    json: options.AsJson = False,
) -> None:
    """Compile a bundle for a CPU, GPU or TPU.

    The report gives its memory and its cost. This machine does not need to have the device.

    Example: tapwise compile unet --target cuda:h100 --target tpu:v5e --shape x=8,3,512,512
    """
    from tapwise_export.hardware import targets

    wanted = list(dict.fromkeys(map(targets.from_command_line, target or [])))
    for each in wanted:
        each.check_precision(precision or "full")
    if url:
        job = {"kind": "compile", "shapes": shapes or [], "precision": precision, "backward": backward}
        job |= {"tune": True} if tune else {}
        reports = _on_pool(options.connect(context), bundle, wanted, job)
    else:
        wanted = wanted or [targets.Target("cpu")]
        reports = _here(Path(bundle), wanted, shapes or [], precision or "full", backward, tune, data_dir)
    if json:
        tables.print_json(reports)
    else:
        compile_report.show(reports)
    if any(r["cross_compiled"] and (not url or r["target"].startswith("cuda")) for r in reports):
        print(_ONLY_A_CHECK, file=sys.stderr if json else sys.stdout)


def _here(
    path: Path,
    wanted: Sequence["Target"],
    declared: Sequence[str],
    precision: str,
    backward: bool,
    tune: bool,
    data_dir: Path,
) -> list[Any]:
    from tapwise_export.bundle import Bundle
    from tapwise_export.compiler import shapes
    from tapwise_export.compiler.builder import Builder
    from tapwise_export.compiler.cache import FOLDER, FolderCache
    from tapwise_export.format.storage import private_folder
    from tapwise_export.hardware import devices, machine

    bundle, reports = Bundle(path), []
    sizes = shapes.resolve(bundle.graph, bundle.sample_sizes, declared)
    with ExitStack() as held:
        chosen = [
            held.enter_context(leased(target.platform, "tapwise compile"))
            if target.means_attached
            else devices.without_hardware(target)
            for target in wanted
        ]
        for device in chosen:
            machine.require_compiler(device.target.platform)
        cache = FolderCache(private_folder(data_dir) / FOLDER)
        builders = [Builder(bundle, device, cache, precision, tune=tune) for device in chosen]
        with _interruptible() as thread, stages("Compiling") as show:
            for build in (builder.build_all for builder in builders):
                reports += thread.submit(build, sizes, backward, lambda _, __, stage: show(stage)).result()
    return reports


@contextmanager
def _interruptible() -> Iterator[ThreadPoolExecutor]:
    """XLA heeds no signal while it compiles, so it gets a thread that the process can leave behind."""
    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread
        except (KeyboardInterrupt, SystemExit) as stop:
            os._exit(stop.code if isinstance(stop, SystemExit) and isinstance(stop.code, int) else 130)


def _on_pool(remote: "Remote", source: str, wanted: Sequence["Target"], job: dict[str, Any]) -> list[Any]:
    from tapwise.cli.jobs import wait_for
    from tapwise.http.jobs import Job

    named = [{"target_description": t.description} if t.description else {"target": t.name} for t in wanted]
    with _on_server(remote, source) as model:
        jobs = [Job.submit(remote, {**job, "model": model, **target}) for target in named or [{}]]
        return [report for each in jobs for report in wait_for(remote, each.id)["result"]["executables"]]


@contextmanager
def _on_server(remote: "Remote", source: str) -> Iterator[str]:
    """A version with this content. If the server has none, the bundle is uploaded under a temporary name."""
    from tapwise.http import transfers
    from tapwise.http.jobs import ACTIVE
    from tapwise_export.format import archive, storage

    folder = Path(source).expanduser()
    if not (folder / archive.MANIFEST).is_file() and "/" not in source:
        yield source
        return
    name = storage.folder_name(folder)
    same = []
    with suppress(RemoteError, FileNotFoundError):  # the push says what is wrong, if anything is
        digest = storage.digest(folder / archive.MANIFEST)
        same = [
            v["version"] for v in remote.items(route("models", name, "versions")) if v["digest"] == digest
        ]
    if same:
        yield f"{name}@{same[-1]}"
        return
    transfers.push(remote, folder, temporary := f"trial-{uuid.uuid4().hex[:12]}", {"compile": False})
    try:
        yield temporary
    finally:
        with suppress(RemoteError):
            active = [job for state in ACTIVE for job in remote.items(route("jobs"), state=state)]
            for job in (job for job in active if job["request"].get("model") == temporary):
                with suppress(RemoteError):  # it has just ended
                    remote.call("POST", route("jobs", job["id"], "cancel"))
            remote.call("DELETE", route("models", temporary))
