"""Opens a PyTorch module, an exported program or a .pt2 file."""

import inspect
from pathlib import Path
from typing import Any

import torch

from tapwise_export.format.storage import Arrays
from tapwise_export.sources import samples
from tapwise_export.sources.errors import as_export_error
from tapwise_export.sources.loading import existing_file
from tapwise_export.sources.options import Options
from tapwise_export.sources.pytorch import checkpoints
from tapwise_export.sources.pytorch.source import TorchSource, from_model
from tapwise_export.sources.pytorch.tracing import tracing
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.signature import check_names


def open_source(model: Any, options: Options) -> TorchSource:
    if isinstance(model, str):
        with as_export_error(f"{model} could not be loaded"), tracing():
            model = torch.export.load(existing_file(model))
    args, kwargs, dynamic = options.args, options.kwargs, options.dynamic
    if options.named is not None:
        module = model.module() if isinstance(model, torch.export.ExportedProgram) else model
        parameters = list(inspect.signature(module.forward).parameters.values())
        inputs, dynamic = samples.from_named(options, parameters[0].name if parameters else "x")
        if inputs or module is model:  # a program brings its own sample
            args, kwargs = _as_call(inputs, parameters)
    if options.weights is not None:
        file = Path(options.weights).expanduser()
        count = len(options.classes) if options.classes else None
        model = checkpoints.with_weights(model, file, options.weights_prefix, options.trust_pickle, count)
    return from_model(model, args, kwargs, dynamic)


def _as_call(inputs: Arrays, parameters: list[inspect.Parameter]) -> tuple[tuple[Any, ...], Arrays]:
    """Named inputs as the arguments of the model's forward."""
    named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not inputs:
        raise InputError(
            f"give the shape of each input, as in --input {(named or ['x'])[0]}=batch:2,3,224,224"
        )
    # A model with **kwargs takes any name, but a first input that is missing is surely misspelt.
    if not any(p.kind is p.VAR_KEYWORD for p in parameters) or (named and inputs.keys().isdisjoint(named)):
        check_names("input", inputs, named, complete=False)
    rest = dict(inputs)
    args = []
    for parameter in parameters:
        if parameter.name not in rest or parameter.kind is parameter.KEYWORD_ONLY:
            break
        args.append(rest.pop(parameter.name))
    return tuple(args), rest
