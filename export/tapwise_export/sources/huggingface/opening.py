"""Opens `hf:ORG/NAME`: a PyTorch module that also says what its inputs and its processing are."""

from dataclasses import replace

from tapwise_export.sources.huggingface import hub_inputs, image_processor
from tapwise_export.sources.huggingface.pretrained import load_model
from tapwise_export.sources.options import Options, as_arguments
from tapwise_export.sources.pytorch import opening as pytorch
from tapwise_export.verify.source import Source


def open_source(name: str, options: Options) -> Source:
    model = load_model(name, options.classes, reports=options.weights is None)
    arguments = [*as_arguments(options.args), *options.kwargs.values()]
    given = [*(getattr(argument, "shape", ()) for argument in arguments), *options.shapes.values()]
    shape = tuple(given[0]) if given else ()
    first_axes = list(next(iter((options.dynamic or {}).values()), ()))
    processing = image_processor.processing_for(name, model, options.processing, shape, first_axes)
    if not given:
        sample, axes = hub_inputs.default(name, model, processing)
        options = replace(
            options, kwargs=sample, dynamic=axes if options.dynamic is None else options.dynamic
        )
    source = pytorch.open_source(model, replace(options, processing=processing))
    source.processing = processing
    return source
