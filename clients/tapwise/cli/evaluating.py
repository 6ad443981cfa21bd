"""`tapwise evaluate`: the scores of models on a dataset, from a server's pool or on this machine."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tapwise.cli import datasets, jobs, options, scores
from tapwise.cli.devices import leased
from tapwise.cli.stages import counter
from tapwise.http.routes import version_route
from tapwise_lowering.errors import InputError

_ID = re.compile(r"[0-9a-f]{64}")
_MAPPING_PARTS = re.compile(r"""(?P<quoted>"[^"]*"|'[^']*')|(?P<color>#[0-9a-fA-F]{6})|\s*[:=]\s*""")


def _option(about: str, metavar: str | None = None) -> Any:
    return typer.Option(help=about, metavar=metavar)


def evaluate(
    context: typer.Context,
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="NAME[@VERSION] on a server, or a bundle's folder."),
    ],
    dataset: Annotated[
        str,
        typer.Argument(
            metavar="DATASET", help="A folder, a zip, safetensors or npz file, or a dataset's id."
        ),
    ],
    split: Annotated[
        str | None, _option("train, validation, test or all. Default: validation, or else test, or else all.")
    ] = None,
    holdout: Annotated[
        float | None, _option("Score the rows that a training job with this share as `validation` held out.")
    ] = None,
    seed: Annotated[int | None, _option("For --holdout, that training job's seed. Default: 0.")] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="[NAME=]PATTERN",
            help="The folder or pattern of the input files. Repeat it for several channels or inputs.",
        ),
    ] = None,
    label: Annotated[
        str | None, _option("The folder or pattern of the labels, or their column.", "PATTERN")
    ] = None,
    classes: Annotated[
        str | None, _option("What the values of the masks mean, such as '{0: 0, 255: 1}'.", "MAPPING")
    ] = None,
    ignore_index: Annotated[int | None, _option("A label that does not count, such as 255.")] = None,
    skip_unpaired: Annotated[
        bool, typer.Option("--skip-unpaired", help="Leave out the files that have no partner.")
    ] = False,
    task: Annotated[str | None, _option("For tensors: classes, mask, depth, image or regression.")] = None,
    output: Annotated[str | None, _option("For tensors, the model's output to score.", "NAME")] = None,
    class_axis: Annotated[int | None, _option("For tensors, the output's axis of classes: 1 or -1.")] = None,
    top_k: Annotated[int | None, _option("The k of a classifier's top-k accuracy. Default: 5.")] = None,
    data_range: Annotated[
        float | None, _option("For PSNR and SSIM of float images, white minus black.")
    ] = None,
    align: Annotated[
        str | None, _option("For relative depth, how to fit it to each label: median or disparity.")
    ] = None,
    worst: Annotated[int | None, _option("How many of the worst files to name. Default: 10.")] = None,
    device: Annotated[str | None, _option("cpu, cuda or tpu. Default: the server's GPU, or cpu.")] = None,
    precision: options.Precision = None,
    max_pixels: Annotated[
        int | None,
        typer.Option(
            envvar="TAPWISE_MAX_PIXELS", min=1, help="For a bundle's folder, the largest file's pixels."
        ),
    ] = None,
    data_dir: options.DataDir = options.DEFAULT_DATA_DIR,
    url: options.Url = None,
    token: options.Token = None,
    json: options.AsJson = False,
) -> None:
    """Score models on a labelled dataset, side by side. A bundle's folder needs no server.

    Examples: tapwise evaluate unet@1 unet@2 data; tapwise evaluate ./unet data --split test
    """
    fields = {
        "split": split,
        "holdout": holdout,
        "seed": seed,
        "input": inputs and _inputs(inputs),
        "label": label,
        "classes": classes and _mapping(classes),
        "ignore_index": ignore_index,
        "skip_unpaired": skip_unpaired,
        "task": task,
        "output": output,
        "class_axis": class_axis,
        "top_k": top_k,
        "data_range": data_range,
        "align": align,
        "worst": worst,
    }
    fields = {name: value for name, value in fields.items() if value not in (None, [])}
    local, path = [model for model in models if _is_local(model, context)], Path(dataset).expanduser()
    if not (dataset and path.exists()) and (local or not _ID.fullmatch(dataset)):
        nor = "" if local else ", and it is no dataset's id"
        raise InputError(f"there is no file or folder {dataset!r}{nor}. The dataset is the last argument.")
    served = [model for model in dict.fromkeys(models) if model not in local]
    queued = _submit(context, served, dataset, fields | {"device": device, "precision": precision})
    found = _run_here(
        context, local, path, fields, device or "cpu", precision or "full", max_pixels, data_dir
    )
    found |= {model: jobs.wait_for(options.connect(context), job)["result"] for model, job in queued.items()}
    results = [found[model] for model in dict.fromkeys(models)]
    options.say(context, results, scores.text(results))


def _inputs(given: Sequence[str]) -> list[str] | dict[str, list[str]]:
    matches = [match for text in given if (match := re.fullmatch(r"\s*(\w[\w.]*)\s*=\s*(.+)", text))]
    if not matches:
        return list(given)
    if len(matches) < len(given):
        raise InputError("--input: give the NAME= of an input in every one, or in none")
    named: dict[str, list[str]] = {}
    for match in matches:
        named.setdefault(match[1], []).append(match[2])
    return named


def _mapping(text: str) -> dict[str, str]:
    """As YAML, with or without its braces. Names stay as they were typed."""
    import yaml

    def tidy(match: re.Match[str]) -> str:
        """YAML needs a space after a colon, and would take a colour for a comment."""
        return match["quoted"] or (f'"{match["color"]}"' if match["color"] else ": ")

    inner = _MAPPING_PARTS.sub(tidy, text.strip().removeprefix("{").removesuffix("}"))
    try:
        node: Any = yaml.compose(f"{{{inner}}}")
        pairs = [(key.value, value.value) for key, value in node.value]
    except yaml.YAMLError:
        pairs = []
    if not pairs or not all(isinstance(part, str) and part for pair in pairs for part in pair):
        raise InputError(f"--classes: expected a mapping such as '{{0: 0, 255: 1}}', got {text!r}")
    if len(mapping := dict(pairs)) < len(pairs):
        raise InputError(f"--classes: a key is given twice in {text!r}")
    return mapping


def _is_local(model: str, context: typer.Context) -> bool:
    if "/" in model or model in (".", ".."):
        return True
    names_a_server = getattr(context.get_parameter_source("url"), "name", "") == "COMMANDLINE"
    if names_a_server or not (Path(model) / "manifest.json").is_file():
        return False
    typer.echo(f"{model} is a folder here, so that bundle is scored. A server's is {model}@latest.", err=True)
    return True


def _submit(
    context: typer.Context, models: Sequence[str], dataset: str, fields: Mapping[str, Any]
) -> dict[str, str]:
    """Each model's job."""
    from tapwise.http.jobs import Job

    if not models:
        return {}
    remote, queued = options.connect(context), dict[str, str]()
    numbers = [remote.call("GET", version_route(model)) for model in models]  # before a long upload
    if (path := Path(dataset).expanduser()).exists():
        dataset = datasets.upload_from(remote, path)["id"]
    for model, version in zip(models, numbers, strict=True):
        request = {
            "kind": "evaluate",
            "model": version["name"],
            "version": version["version"],
            "dataset": dataset,
        }
        queued[model] = Job.submit(remote, {**request, **fields}).id
        typer.echo(f"Job {queued[model]} evaluates {version['name']}@{version['version']}.", err=True)
    return queued


def _run_here(
    context: typer.Context,
    folders: Sequence[str],
    dataset: Path,
    fields: Mapping[str, Any],
    device: str,
    precision: str,
    max_pixels: int | None,
    data_dir: Path,
) -> dict[str, dict[str, Any]]:
    if not folders:
        return {}
    from tapwise import library
    from tapwise_export.compiler import cache
    from tapwise_export.errors import naming
    from tapwise_export.format.storage import private_folder
    from tapwise_export.format.validation import validate
    from tapwise_export.hardware import targets
    from tapwise_export.media.formats import MAX_PIXELS
    from tapwise_server.datasets import contents
    from tapwise_server.evaluation import planning
    from tapwise_server.evaluation.options import Options

    chosen, listed, results = validate(Options, fields), contents.of(dataset), {}
    opened = context.with_resource(leased(targets.platform_named(device), "tapwise evaluate"))
    executables = private_folder(data_dir) / cache.FOLDER if opened.card else None
    planned = {}
    for folder in folders:  # all are checked before the first one runs
        bundle = library.load_on(Path(folder).expanduser(), opened, precision, executables)
        outline = bundle.manifest, bundle.graph, bundle.processing_spec, bundle.sample_sizes
        with naming(folder):
            planned[folder] = bundle, planning.plan(chosen, *outline, listed, max_pixels or MAX_PIXELS)
    for folder in list(planned):
        bundle, evaluation = planned.pop(folder)  # so that its weights are freed after its turn
        with naming(folder), tempfile.TemporaryDirectory() as scratch, counter("Samples") as progress:
            result = evaluation.run(bundle.runner, dataset, Path(scratch), progress)
        results[folder] = {"model": folder, "version": None, "dataset": str(dataset), **result}
    return results
