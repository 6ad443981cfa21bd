"""Reads and writes video a frame at a time, through PyAV. Sound is left out."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media.codecs import extras
from tapwise_export.media.codecs.decoding import reporting_damage
from tapwise_export.media.picture import check_size
from tapwise_lowering.errors import InputError

# Only containers that hold their own frames: a playlist under a video's name would open other files and URLs.
_CONTAINERS = "mov,mp4,matroska,webm,avi"
_CODECS = {".webm": ("libvpx-vp9", {"crf": "24", "b": "0", "deadline": "realtime"}), ".mkv": ("ffv1", {})}
_USUAL_CODEC = "libx264", {"crf": "18", "preset": "veryfast"}
_BT601, _LIMITED_RANGE = 6, 1
"""FFmpeg's numbers for what its conversion from RGB gives. Unless told, a player assumes BT.709 in HD."""


class Frame(NamedTuple):
    pixels: NDArray[np.uint8]
    """RGB, upright."""
    time: Fraction
    """In seconds."""


class Reader:
    def __init__(self, container: Any, limit: int) -> None:
        if not container.streams.video:
            raise InputError("it has no video in it")
        self._container, self._stream, self._limit = container, container.streams.video[0], limit
        check_size((self._stream.height, self._stream.width), limit)
        self.rate = Fraction(self._stream.guessed_rate or 25)
        self.count: int = self._stream.frames or round((container.duration or 0) * self.rate / 10**6)
        """As its header has it, or 0."""

    def __iter__(self) -> Iterator[Frame]:
        number = packets = 0
        with reporting_damage():
            for packet in self._container.demux(self._stream):
                packets += bool(packet.size)
                if packet.is_corrupt:
                    raise ValueError(f"after frame {number}")
                for frame in packet.decode():
                    check_size((frame.height, frame.width), self._limit)
                    time = number / self.rate if frame.pts is None else frame.pts * frame.time_base
                    yield Frame(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)), time)
                    number += 1
            # Only MP4's count is one of packets. AVI's includes dropped frames.
            if not number or ("mp4" in self._container.format.name and packets < self._stream.frames):
                raise ValueError(f"it ends after {number} frames")


class Writer:
    def __init__(self, container: Any, suffix: str, rate: Fraction) -> None:
        codec, options = _CODECS.get(suffix, _USUAL_CODEC)
        self._container, self._stream, self._last = container, container.add_stream(codec, rate, options), -1
        self._tick = 1 / rate if suffix == ".avi" else Fraction(1, 90_000)

    def add(self, frame: Frame) -> None:
        import av

        stream, (height, width) = self._stream, frame.pixels.shape[:2]
        if self._last < 0:
            context = stream.codec_context
            stream.height, stream.width, context.time_base = height, width, self._tick
            if context.name == "ffv1":  # with no loss, so that a mask's colours can be read back
                stream.pix_fmt = "bgr0"
            else:
                stream.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
                context.colorspace, context.color_range = _BT601, _LIMITED_RANGE
        made = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame.pixels), format="rgb24")
        made.pts = self._last = max(round(frame.time / self._tick), self._last + 1)
        made.time_base = self._tick
        self._container.mux(stream.encode(made))

    def flush(self) -> None:
        self._container.mux(self._stream.encode())


@contextmanager
def reading(path: Path, limit: int) -> Iterator[Reader]:
    av = extras.require("av", "video", "a video")
    with reporting_damage():
        container = av.open(
            f"file:{path}", options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore"
        )
    with container:
        yield Reader(container, limit)


@contextmanager
def writing(path: Path, rate: Fraction) -> Iterator[Writer]:
    """The name's suffix chooses the container and the codec."""
    import av

    with av.open(f"file:{path}", "w") as container:
        yield (writer := Writer(container, path.suffix.lower(), rate))
        writer.flush()
