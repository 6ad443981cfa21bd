"""A training job's events as a TensorBoard event file.

TensorBoard's own writer is large, and tensorboardX imports torch. The file is a series of records, each with
one of TensorFlow's `Event` messages, and only a few of their fields are needed for curves.
"""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

import google_crc32c

from tapwise_server.api.protocol.protobuf import message_classes

_Event = message_classes(
    "tensorboard",
    {
        "Event": "double wall_time 1, int64 step 2, string? file_version 3, Summary? summary 5, "
        "SessionLog? session_log 7",
        "Summary": "Value[] value 1",
        "Value": "string tag 1, float? simple_value 2",
        "SessionLog": "Status status 1",
    },
    {"Status": ["UNSPECIFIED", "START"]},
)["Event"]
_TRAINING_FIGURES = ("lr", "epoch", "samples_per_second")
_CRC_MASK = 0xA282EAD8


class EventFile:
    """Its bytes are its `header`, and then what `records` gives for each of the job's events in turn."""

    def __init__(self, job: str, created_at: float) -> None:
        self.name = f"events.out.tfevents.{int(created_at)}.{job}"
        self.header = _record(created_at, 0, file_version="brain.Event:2") + _start(created_at, 0)
        self._reached = 0

    def records(self, event: Mapping[str, Any]) -> bytes:
        if event["state"] != "running" or "at" not in event:
            return b""
        progress, at, added = event["progress"], event["at"], []
        if (step := progress["step"]) < self._reached:  # the job went back to a checkpoint, or to its start
            added.append(_start(at, step + 1 if step else 0))
        self._reached = step
        for number, scalars in _scalars(progress):
            values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
            added.append(_record(at, number, summary={"value": values}))
        return b"".join(added)


def _scalars(progress: Mapping[str, Any]) -> Iterator[tuple[int, dict[str, float]]]:
    step, losses = progress["step"], progress.get("losses", ())
    for number, loss in enumerate(losses, step - len(losses) + 1):
        yield number, {"train/loss": loss}
    latest = {f"train/{name}": progress[name] for name in _TRAINING_FIGURES if name in progress}
    latest |= {f"train/lr_of_group_{number}": lr for number, lr in enumerate(progress.get("group_lrs", ()))}
    latest |= {f"validation/{name}": value for name, value in progress.get("validation", {}).items()}
    if latest:
        yield step, latest


def _start(at: float, step: int) -> bytes:
    """TensorBoard then drops what it has read from this step on."""
    return _record(at, step, session_log={"status": "START"})


def _record(at: float, step: int, **what: Any) -> bytes:
    data: bytes = _Event(wall_time=at, step=step, **what).SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _CRC_MASK) & 0xFFFFFFFF)
