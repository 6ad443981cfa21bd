"""Inference on files: one as the body, one case as a form, or any number as BYTES inputs."""

import base64
import binascii
import json
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

import numpy as np

from tapwise_export.errors import TooLargeError
from tapwise_export.media import cases, formats, preview
from tapwise_export.media.codecs.decoding import MAX_SLICES
from tapwise_export.media.formats import FORMATS, View
from tapwise_export.media.prediction import Prediction
from tapwise_export.media.spec import ProcessingSpec
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.signature import check_names
from tapwise_server.api.protocol import messages
from tapwise_server.api.transport import forms
from tapwise_server.api.transport.exchange import Answer, Exchange
from tapwise_server.errors import NotAcceptableError
from tapwise_server.serving.file_runner import FileRunner, Work
from tapwise_server.serving.payloads import Chunks
from tapwise_server.serving.scheduler import RequestContext
from tapwise_server.serving.served_model import ServedModel

MAX_FILES = 64
_SNIFFED = 512
_BODY = "the request's body"
_FLAGS = {"true": True, "1": True, "yes": True, "": True, "false": False, "0": False, "no": False}


def is_file(body: Chunks, exchange: Exchange) -> bool:
    """By its first bytes too, since `curl --data-binary` calls everything a form."""
    if messages.LENGTH_KEY in exchange.headers:
        return False
    media_type = (exchange.header(b"content-type") or "").partition(";")[0].strip().lower()
    named = media_type.startswith(("image/", "multipart/")) or media_type in (
        FORMATS[n].media_type for n in ("nii", "npy")
    )
    return named or formats.sniff(body.head(_SNIFFED)) is not None


async def answer(
    runner: FileRunner,
    model: ServedModel,
    context: RequestContext,
    exchange: Exchange,
    request: messages.InferenceRequest | None,
    content: Chunks,
) -> Answer:
    """With no `request`, the content is one case."""
    if model.processing_spec is None:
        raise InputError(f"{model.version}: {formats.NO_PROCESSING}")
    asked = _flags(exchange)
    if request:
        asked = {name: flag or getattr(request.options, name) for name, flag in asked.items()}
    call = _Call(runner, model, model.processing_spec, context, formats.view(**asked))
    async with runner.admitted(model, context):
        if request is None:
            return await call.of_body(content, exchange)
        return await call.of_bytes(request, content)


@dataclass(frozen=True)
class _Call:
    runner: FileRunner
    model: ServedModel
    spec: ProcessingSpec
    context: RequestContext
    view: View | None

    @property
    def offered(self) -> list[str]:
        return formats.offered(self.spec.formats, self.view, self.spec.output.kind, len(self.spec.size))

    async def of_body(self, content: Chunks, exchange: Exchange) -> Answer:
        offered, version, name = self.offered, self.model.version, self.spec.y.name
        files = await self.runner.in_thread(self._case_in, content, exchange.header(b"content-type") or "")
        first = next(iter(files.values()))[0]
        usual = formats.choose(offered, None, None if self.view else formats.sniff(first))
        kinds = [usual, *offered, *["json"] * (self.view is None)]
        accept = exchange.header(b"accept") or ""
        is_preview = accept == preview.MEDIA_TYPE and self.view is None
        kind = usual if is_preview else _negotiate(accept, list(dict.fromkeys(kinds)))

        def encode(prediction: Prediction) -> Sequence[bytes | memoryview]:
            if is_preview:
                return preview.encode(prediction, kind, self.spec.input)
            if kind in offered:
                return [prediction.encode(kind, self.view)]
            # The protocol's JSON, with the finished array as its one tensor.
            asked = {name: messages.Asked(False)}
            return messages.encode(version, self.context.engine, None, asked, {name: prediction.array}).parts

        work = Work(self.model, self.spec, self.context, encode, "overlay" if is_preview else self.view)
        (parts,) = await self.runner.predict(work, [(_BODY, files)])
        headers = [(b"tapwise-model-version", b"%d" % version.version), (b"vary", b"Accept")]
        media_type = preview.MEDIA_TYPE if is_preview else FORMATS[kind].media_type
        return Answer(parts, [(b"content-type", media_type.encode()), *headers])

    def _case_in(self, content: Chunks, content_type: str) -> dict[str, list[bytes]]:
        names = list(self.spec.inputs)
        if not content_type.lower().startswith("multipart/"):
            if len(names) > 1:
                fields = " ".join(f"-F {name}=@FILE" for name in names)
                raise InputError(f"the model has several inputs, so it takes a form, as in `curl {fields}`")
            return {names[0]: [content.joined()]}
        found: dict[str, list[tuple[str, bytes]]] = {}
        for part in forms.parts(content, content_type, MAX_SLICES):
            if not part.filename and formats.sniff(part.data) is None:
                raise InputError(
                    f"the form's field {part.field[:40]!r} is no file; options go in the URL's query"
                )
            found.setdefault(part.field if names[1:] else names[0], []).append((part.filename, part.data))
        check_names("input", found, names)
        return {name: cases.in_order(found[name]) for name in names}

    async def of_bytes(self, request: messages.InferenceRequest, tail: Chunks) -> Answer:
        """A BYTES output with a file for each case. In JSON, a file is base64."""
        name, entries = self.spec.y.name, request.inputs
        if any(entry.datatype != "BYTES" for entry in entries) or len({e.name for e in entries}) < len(
            entries
        ):
            raise InputError(
                f"a BYTES input must be the only one of its name, and beside no tensor; "
                f"got {[e.name for e in entries]}"
            )
        check_names("input", [entry.name for entry in entries], self.spec.inputs)
        asked, wanted = messages.asked_outputs(request, [name]), request.options.format
        if asked[name].classes:
            raise InputError(
                "classification is for tensors. Files get the classes that the processing names."
            )
        files = await self.runner.in_thread(_files_by_input, entries, tail)
        wanted = wanted and formats.choose(self.offered, formats.named(wanted), None)

        def encode(prediction: Prediction) -> bytes:
            data = prediction.encode(wanted, self.view)
            return data if asked[name].binary or self.offered == ["json"] else base64.b64encode(data)

        lead = "case " if entries[1:] else f"input {entries[0].name!r}"
        rows = enumerate(zip(*files.values(), strict=True))
        named = [(f"{lead}[{number}]", dict(zip(files, row, strict=True))) for number, row in rows]
        work = Work(self.model, self.spec, self.context, encode, self.view)
        results = np.array(await self.runner.predict(work, named), object)
        outputs = {name: results.reshape(entries[0].shape)}
        return await self.runner.in_thread(
            messages.encode, self.model.version, self.context.engine, request.id, asked, outputs
        )


def _flags(exchange: Exchange) -> dict[str, bool]:
    query = dict(parse_qsl(exchange.scope["query_string"].decode("latin-1"), keep_blank_values=True))
    given = {name: query.get(name, "false").lower() for name in ("overlay", "colormap")}
    for name, text in given.items():
        if text not in _FLAGS:
            raise InputError(f"{name}: expected true or false, got {text[:40]!r}")
    return {name: _FLAGS[text] for name, text in given.items()}


def _negotiate(accept: str, offered: list[str]) -> str:
    qualities: dict[str, float] = {}
    for entry in (accept.strip() or "*/*").lower().split(","):
        media_range, *parameters = (part.strip() for part in entry.split(";"))
        try:
            qualities[media_range] = next((float(p[2:]) for p in parameters if p.startswith("q=")), 1.0)
        except ValueError:
            raise InputError(f"Accept: {entry.strip()[:80]!r} has a q that is no number") from None

    def rank(kind: str) -> tuple[float, int]:
        exact = FORMATS[kind].media_type
        ranges = enumerate((exact, exact.partition("/")[0] + "/*", "*/*"))
        return next(
            ((qualities[name], -vagueness) for vagueness, name in ranges if name in qualities), (0, 0)
        )

    if rank(best := max(offered, key=rank))[0] > 0:
        return best
    known = ", ".join(FORMATS[kind].media_type for kind in offered)
    raise NotAcceptableError(f"Accept: this model's result can be {known}; got {accept[:200]!r}")


def _files_by_input(entries: Sequence[messages.RequestInput], tail: Chunks) -> dict[str, list[bytes]]:
    sizes = [entry.options.binary_data_size for entry in entries if entry.data is None]
    if sizes and (None in sizes or sum(filter(None, sizes)) != tail.size):
        stated = " + ".join(map(str, sizes))
        raise InputError(
            f"a BYTES input's binary_data_size is {stated}, but {tail.size} bytes follow the JSON"
        )
    files = {entry.name: _files_in(entry, tail) for entry in entries}
    if len(set(map(len, files.values()))) > 1:
        counts = {name: len(own) for name, own in files.items()}
        raise InputError(f"each input needs as many files as the others, got {counts}")
    return files


def _files_in(entry: messages.RequestInput, tail: Chunks) -> list[bytes]:
    if entry.data is not None:
        files = _from_json(entry.data)
    else:
        files = _from_binary(memoryview(tail.take_bytes(entry.options.binary_data_size or 0)))
    if not files or len(files) != math.prod(entry.shape):
        raise InputError(f"input {entry.name!r}: its shape is {entry.shape}, but it holds {len(files)} files")
    return files


def _check_count(count: int) -> None:
    if count > MAX_FILES:
        raise TooLargeError(f"a request may hold at most {MAX_FILES} files")


def _from_json(data: list[Any]) -> list[bytes]:
    flat = [item for row in data for item in (row if isinstance(row, list) else [row])]
    _check_count(len(flat))
    try:
        return [base64.b64decode("".join(str.split(text)), validate=True) for text in flat]
    except (binascii.Error, TypeError, ValueError):
        raise InputError(f"BYTES data in JSON must be base64 text, got {json.dumps(flat)[:60]}") from None


def _from_binary(tail: memoryview) -> list[bytes]:
    files = []
    while len(tail):
        if len(tail) < 4 or (end := 4 + struct.unpack_from("<I", tail)[0]) > len(tail):
            raise InputError(
                "a BYTES input is cut short: each element is a 4-byte length, and that many bytes"
            )
        files.append(bytes(tail[4:end]))
        tail = tail[end:]
        _check_count(len(files))
    return files
