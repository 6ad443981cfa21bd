"""Does before a version's first photo what is done only once: importing codecs, and generating resizes."""

import io
import logging

import numpy as np
from PIL import Image

from tapwise_export.media.postprocess import postprocess
from tapwise_export.media.preprocess import preprocess
from tapwise_export.media.spec import ProcessingSpec
from tapwise_lowering.ir import signature
from tapwise_lowering.ir.graph import Graph

_SIZE = (96, 64)

log = logging.getLogger(__name__)


def warm_up_photos(spec: ProcessingSpec, graph: Graph) -> None:
    """Takes a blank JPEG through the processing on the CPU, with zeros in place of the model's outputs."""
    if len(spec.size) != 2 or len(spec.inputs) > 1 or spec.input.fit == "tile":
        return
    Image.new("RGB", _SIZE).save(photo := io.BytesIO(), "jpeg")
    try:
        file = preprocess(spec, photo.getvalue(), "a blank photo")
        sizes = signature.bind(graph, {name: array.shape for name, array in file.inputs.items()})
        outputs = {y.name: np.zeros(signature.shape_at(y, sizes), y.dtype) for y in graph.outputs}
        postprocess(file, outputs).encode()
    except Exception as error:  # not every model takes such a photo, and its first request then does the work
        log.debug("No warm-up for photos: %s", error)
