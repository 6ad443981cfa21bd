"""A video through a model, to a video or a folder of frames. Three frames are in memory at most."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.errors import naming
from tapwise_export.format.storage import staged
from tapwise_export.media import formats
from tapwise_export.media.codecs import npy, video
from tapwise_export.media.codecs.video import Frame
from tapwise_export.media.folders import Item
from tapwise_lowering.errors import InputError

Predict = Callable[[NDArray[Any]], bytes]
"""A frame's result, in the item's format and view."""


def convert(item: Item, predict: Predict, max_pixels: int, progress: Callable[[int, int], None]) -> None:
    """The result appears once it is whole."""
    with (
        naming(str(item.source)),
        video.reading(item.source, max_pixels) as reader,
        staged(item.destination) as new,
    ):
        results = _results(reader, predict, progress)
        if formats.is_video(item.destination.name):
            with video.writing(new := new.with_suffix(item.destination.suffix), reader.rate) as writer:
                for frame, data in results:
                    writer.add(Frame(_as_rgb(npy.read(data)), frame.time))
            new.replace(item.destination)
            return
        new.mkdir()
        for number, (_, data) in enumerate(results):
            (new / f"{number:06}{formats.FORMATS[item.format].suffixes[0]}").write_bytes(data)
        item.destination.mkdir(exist_ok=True)
        for file in sorted(new.iterdir()):
            file.replace(item.destination / file.name)


def _results(
    reader: video.Reader, predict: Predict, progress: Callable[[int, int], None]
) -> Iterator[tuple[Frame, bytes]]:
    """The model works on one frame while the next is decoded and the last is written."""
    with ThreadPoolExecutor(1) as thread:
        running = None
        for number, frame in enumerate(reader):
            earlier, running = running, (frame, thread.submit(predict, frame.pixels))
            if earlier:
                yield earlier[0], earlier[1].result()
            progress(number, max(reader.count, number + 1))
        if running:
            yield running[0], running[1].result()


def _as_rgb(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.shape[-1] not in (1, 3, 4):
        raise InputError(
            f"a result of {pixels.shape[-1]} channels makes no video; name a folder for its frames"
        )
    return np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))
