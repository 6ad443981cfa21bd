"""A processing around any function, with no export."""

from tapwise_export.media import folders, inference
from tapwise_export.media.preprocess import preprocess
from tapwise_export.media.processing import Processing
from tapwise_export.media.resampling.host import HOST
from tapwise_export.media.spec import ProcessingSpec
from tapwise_lowering.ir.dtypes import DTYPES
from tapwise_lowering.ir.graph import Graph, TensorSpec


class Around:
    """`inputs` are shapes by name, whose sides may vary. An output's shape may start with its dtype."""

    def __init__(self, model, inputs, outputs, /, **processing):
        self.model, self.calls = model, []
        sides = next(iter(inputs.values()))[2:]
        axes = dict(zip("dhw"[-len(sides) :], sides, strict=True))
        xs = tuple(TensorSpec(name, DTYPES["float32"], (*shape[:2], *axes)) for name, shape in inputs.items())
        ys = tuple(
            TensorSpec(name, DTYPES[shape[0]], shape[1:])
            if shape[0] in DTYPES
            else TensorSpec(name, DTYPES["float32"], shape)
            for name, shape in outputs.items()
        )
        self.spec = ProcessingSpec.of(
            Processing.from_json(processing), Graph(xs, ys, (), (), {}, (), ()), axes
        )

    def run(self, inputs):
        self.calls.append(inputs)
        results = self.model(**inputs)
        return results if isinstance(results, dict) else {"y": results}

    def __call__(self, source, resampler=HOST):
        return inference.predict(preprocess(self.spec, source, "it", resampler=resampler), self.run)

    def files(self, source, output, view=None):
        spec = self.spec
        items, summary = folders.plan(source, output, spec.formats, None, False, spec.takes, view)
        return folders.work(items, summary, inference.stages(spec, self.run, 10**7), lambda *_: None)


def unchanged(shape, kind="tensor", **options):
    """Its result is the tensor that the model got."""
    axes = "dhw"[2 - len(shape) :]
    return Around(lambda x: x, {"x": shape}, {"y": (*shape[:2], *axes)}, input=options, output={"kind": kind})
