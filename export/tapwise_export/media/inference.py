"""Files through a model that runs in this process, between `preprocess` and `postprocess`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from numpy.typing import NDArray

from tapwise_export.errors import naming
from tapwise_export.format.storage import Arrays, write_bytes
from tapwise_export.media import folders, frames
from tapwise_export.media.postprocess import Progress, Stitcher, postprocess
from tapwise_export.media.prediction import Prediction
from tapwise_export.media.preprocess import Preprocessed, preprocess
from tapwise_export.media.resampling.host import HOST
from tapwise_export.media.resampling.resampler import Resampler
from tapwise_export.media.spec import ProcessingSpec

Run = Callable[[Arrays], Arrays]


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


def stages(spec: ProcessingSpec, run: Run, max_pixels: int, resampler: Resampler = HOST) -> folders.Stages:
    """For `folders.work`. A video is read and written within its own computing."""

    def read(item: folders.Item) -> Preprocessed | None:
        if item.is_video:
            return None
        file = preprocess(spec, folders.read(item), str(item.source), max_pixels, resampler=resampler)
        return file if item.view == "overlay" else file.without_pixels()

    def compute(item: folders.Item, file: Preprocessed | None, progress: Progress) -> Prediction | None:
        if file is None:
            predict_video(item, spec, run, max_pixels, resampler, progress)
            return None
        return predict(file, run, progress)

    def write(item: folders.Item, prediction: Prediction | None) -> None:
        if prediction:
            write_bytes(item.destination, prediction.encode(item.format, item.view))

    return folders.Stages(read, compute, write)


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
