"""Files through a model that runs in this process, between `preprocess` and `postprocess`."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tapwise_export.compiler.alignment import empty_aligned
from tapwise_export.errors import naming, summary
from tapwise_export.format.storage import Arrays, write_bytes
from tapwise_export.media import folders, frames
from tapwise_export.media.batching import FEWEST_FILES, MAX_ROWS, Stages
from tapwise_export.media.postprocess import Progress, Stitcher, postprocess
from tapwise_export.media.prediction import Prediction
from tapwise_export.media.preprocess import Preprocessed, preprocess
from tapwise_export.media.resampling.host import HOST
from tapwise_export.media.resampling.resampler import Resampler
from tapwise_export.media.spec import ProcessingSpec

T = TypeVar("T")
Run = Callable[[Arrays], Arrays]
_BATCH_VALUES = 1 << 23
"""Of a batch's inputs and outputs. The model's own values between them are many times as many."""
_BYTES_A_VALUE = 4

log = logging.getLogger(__name__)


def predict(file: Preprocessed, run: Run, progress: Progress = lambda done, total: None) -> Prediction:
    with naming(file.name):
        if file.tiles is None:
            return postprocess(file, run(file.inputs))
        with ThreadPoolExecutor(1) as thread:  # the next batch runs while the last one is summed
            running = thread.submit(run, file.inputs)
            stitcher = Stitcher(file, progress)
            for batch in range(1, file.tiles.batches):
                outputs = running.result()
                running = thread.submit(lambda batch: run(file.tile_inputs(batch)), batch)
                stitcher.add(outputs)
            stitcher.add(running.result())
        return stitcher.finish()


def rows_for(spec: ProcessingSpec, is_batched: bool, count: int) -> int:
    """How many of `count` files run together. `is_batched` says that the model's rows are independent."""
    if not is_batched or count < FEWEST_FILES or spec.batch > 1 or spec.input.fit == "tile":
        return 1
    values = math.prod(spec.size) * spec.channels * len(spec.inputs)
    values += math.prod(spec.result_shape(spec.size)) if spec.is_spatial else 0
    return 1 << max(1, min(MAX_ROWS, count, _BATCH_VALUES // values)).bit_length() - 1


def batched(
    read: Callable[[T], Preprocessed | None], run: Run, finish: Callable[[T, Prediction], Any], rows: int
) -> Stages[T]:
    """For files that `run` takes `rows` at a time. `postprocess` shares its thread with `finish`."""
    is_refused = False

    def compute(item: T, file: Preprocessed, progress: Progress) -> Callable[[], Prediction]:
        if file.tiles is None:
            with naming(file.name):
                return partial(_finished, file, run(file.inputs))
        prediction = predict(file, run, progress)
        return lambda: prediction

    def compute_all(
        items: Sequence[T], files: Sequence[Preprocessed]
    ) -> list[Callable[[], Prediction]] | None:
        nonlocal is_refused
        if is_refused or (2 * len(files) < rows and not files[0].spec.has_one_shape):
            return None
        padded = [*files, *[files[-1]] * (rows - len(files))]  # so that one executable does for all
        try:
            outputs = run({name: _stacked([f.inputs[name] for f in padded]) for name in files[0].inputs})
        except Exception as error:  # if a file is at fault, its own run will say so
            log.warning("A batch of %d failed, so files now run one at a time: %s", rows, summary(error))
            is_refused = True
            return None
        return [
            partial(_finished, file, {name: y[row : row + 1] for name, y in outputs.items()})
            for row, file in enumerate(files)
        ]

    def key(item: T, file: Preprocessed | None) -> Hashable | None:
        if file is None or (size := sum(x.size for x in file.inputs.values())) * rows > 2 * _BATCH_VALUES:
            return None
        return size, *(x.shape for x in file.inputs.values())

    return Stages(read, compute, lambda item, made: finish(item, made()), _weight, rows, key, compute_all)


def _stacked(rows: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(rows, out=empty_aligned((len(rows), *rows[0].shape[1:]), rows[0].dtype))


def _finished(file: Preprocessed, outputs: Arrays) -> Prediction:
    with naming(file.name):
        return postprocess(file, outputs)


def _weight(file: Preprocessed | None) -> int:
    return 0 if file is None else _BYTES_A_VALUE * (file.picture.values.size + file.fitted.x.size)


def stages(
    spec: ProcessingSpec, run: Run, max_pixels: int, resampler: Resampler = HOST, rows: int = 1
) -> Stages[folders.Item]:
    """For `folders.work`. A video is read and written within its own computing."""

    def read(item: folders.Item) -> Preprocessed | None:
        if item.is_video:
            return None
        file = preprocess(spec, folders.read(item), str(item.source), max_pixels, resampler=resampler)
        return file if item.view == "overlay" else file.without_pixels()

    def save(item: folders.Item, prediction: Prediction) -> None:
        write_bytes(item.destination, prediction.encode(item.format, item.view))

    def compute(item: folders.Item, file: Preprocessed | None, progress: Progress) -> Any:
        if file is None:
            predict_video(item, spec, run, max_pixels, resampler, progress)
        return file and of_files.compute(item, file, progress)

    of_files = batched(read, run, save, rows)
    return replace(of_files, compute=compute, write=lambda item, made: made and of_files.write(item, made))


def predict_video(
    item: folders.Item,
    spec: ProcessingSpec,
    run: Run,
    max_pixels: int,
    resampler: Resampler,
    progress: Progress,
) -> None:
    def of_frame(pixels: NDArray[Any]) -> bytes:
        file = preprocess(spec, pixels, str(item.source), max_pixels, resampler=resampler)
        return predict(file, run).encode(item.format, item.view)

    frames.convert(item, of_frame, max_pixels, progress)
