"""`infer` and `backward`: from the request's bytes to the answer's."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

from tapwise_export.compiler.program import Gradients
from tapwise_export.format.manifest import GRAD
from tapwise_export.runtime.engine import Key
from tapwise_lowering.errors import InputError
from tapwise_server import tracing
from tapwise_server.api.protocol import messages
from tapwise_server.api.protocol.messages import Asked, InferenceRequest
from tapwise_server.api.routes import files
from tapwise_server.api.transport import body
from tapwise_server.api.transport.exchange import Answer, Budget, DisconnectWatch, Exchange
from tapwise_server.serving.file_runner import FileRunner
from tapwise_server.serving.metrics import STAGES
from tapwise_server.serving.payloads import Chunks, Tensor
from tapwise_server.serving.scheduler import RequestContext, Scheduler
from tapwise_server.serving.served_model import ServedModel
from tapwise_server.settings import Settings

T = TypeVar("T")
TIMEOUT_HEADER = "Request-Timeout"
_QUICK_BYTES, _QUICK_VALUES = 1 << 14, 1 << 10
"""More JSON than this is read or written on a thread, so that the event loop stays free."""
_MODELS_A_REQUEST = 16
_CODEC_THREADS = 2


class Call(NamedTuple):
    key: Key
    inputs: Mapping[str, Tensor]
    asked: Mapping[str, Asked]
    sources: Mapping[str, str] | None = None
    """For gradients: each output's name → the result that it is."""


class Calls:
    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self._scheduler, self._settings = scheduler, settings
        self.budget = Budget(settings.max_queue_mb << 20)
        self._max_inflated, self._max_tensor = (
            (limit or settings.max_body_mb) << 20
            for limit in (settings.max_inflated_mb, settings.max_tensor_mb)
        )
        self._codec = ThreadPoolExecutor(_CODEC_THREADS, "tapwise-codec")
        self._files = FileRunner(scheduler, settings)

    async def __call__(self, exchange: Exchange, name: str, version: str | None, verb: str) -> None:
        try:
            content = await exchange.read(self._settings.max_body_mb << 20, self.budget)
            arrived = time.monotonic()
            context = RequestContext(arrived + _seconds(exchange, self._settings.deadline_seconds))
            with DisconnectWatch(exchange):
                if encoding := exchange.header(b"content-encoding"):
                    content = await self._aside(body.inflate, content, encoding, self._max_inflated)
                    exchange.hold(content.size, self.budget)
                request = None
                if verb == "backward" or not files.is_file(content, exchange):
                    request = await self._read(content, exchange, context, arrived)
                elif not content.size:
                    raise InputError("the request's body is empty")
                model = await self._scheduler.model(name, version, context)
                try:
                    answer = await self._answer(exchange, model, verb, request, content, context, arrived)
                except Exception:
                    model.metrics.failed(time.monotonic() - arrived)
                    raise
            await exchange.answer(answer, (b"tapwise-engine", context.engine.encode()))
        finally:
            exchange.release(self.budget)

    async def _read(
        self, content: Chunks, exchange: Exchange, context: RequestContext, arrived: float
    ) -> InferenceRequest | None:
        length, depth = exchange.header(messages.LENGTH_KEY), self._settings.max_json_depth
        if content.size <= _QUICK_BYTES or (length is not None and len(length) < 5):
            request = messages.read(content, length, depth)
        else:
            request = await self._aside(messages.read, content, length, depth)
        if request and (microseconds := request.options.timeout):
            context.deadline = min(context.deadline, arrived + microseconds / 1e6)
        return request

    async def _answer(
        self,
        exchange: Exchange,
        model: ServedModel,
        verb: str,
        request: InferenceRequest | None,
        content: Chunks,
        context: RequestContext,
        arrived: float,
    ) -> Answer:
        if request is None and messages.LENGTH_KEY in exchange.headers:
            request = messages.raw_request(model.graph, content.size)
        known = request.checked.get(model.identity) if request and verb == "infer" else None
        if request and known and known.size == content.size:
            results = await self._scheduler.run(model, known.key, known.inputs(content), context)
            ran, answer = time.monotonic(), known.answer(model.version, context.engine, request.id, results)
        elif request is None or (verb == "infer" and any(e.datatype == "BYTES" for e in request.inputs)):
            answer = await files.answer(self._files, model, context, exchange, request, content)
            ran = time.monotonic()
        else:
            ran, answer = await self._of_tensors(model, verb, request, content, context)
        if encoding := exchange.wanted_encoding():
            answer = await self._aside(answer.compressed, encoding)
        now = time.monotonic()
        decoding = max(0, ran - arrived - context.waited - context.computed)
        model.metrics.answered(
            context.engine, decoding, context.waited, context.computed, now - ran, now - arrived
        )
        if tracing.tracer is not None:
            about = {"model": model.version.model, "version": model.version.version, "engine": context.engine}
            tracing.describe({f"tapwise.{name}": value for name, value in about.items()})
            seconds = (decoding, context.waited, context.computed, now - ran)
            for stage, (start, end) in zip(
                STAGES, pairwise(accumulate(seconds, initial=arrived)), strict=False
            ):
                tracing.stage(stage, start, end)
        return answer

    async def _of_tensors(
        self,
        model: ServedModel,
        verb: str,
        request: InferenceRequest,
        content: Chunks,
        context: RequestContext,
    ) -> tuple[float, Answer]:
        """Also when its run ended."""
        decode = partial(
            _forward if verb == "infer" else _backward, model, request, content, self._max_tensor
        )
        is_long = any(entry.data and math.prod(entry.shape) > _QUICK_VALUES for entry in request.inputs)
        call = await self._aside(decode) if is_long else decode()
        results = await self._scheduler.run(model, call.key, call.inputs, context)
        ran = time.monotonic()
        if call.sources:
            results = {name: results[source] for name, source in call.sources.items()}
        encode = partial(
            messages.encode,
            model.version,
            context.engine,
            request.id,
            call.asked,
            results,
            model.labels,
            bool(model.max_rows),
        )
        is_long = any(
            results[name].size > _QUICK_VALUES and (asked.classes or not asked.binary)
            for name, asked in call.asked.items()
        )
        return ran, await self._aside(encode) if is_long else encode()

    async def _aside(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._codec, function, *arguments)


def _seconds(exchange: Exchange, most: float) -> float:
    if (given := exchange.header(b"request-timeout")) is None:
        return most
    try:
        if (seconds := float(given)) > 0:
            return min(seconds, most)
    except ValueError:
        pass
    raise InputError(f"{TIMEOUT_HEADER}: expected seconds above 0, got {given[:40]!r}")


def _forward(model: ServedModel, request: InferenceRequest, tail: Chunks, limit: int) -> Call:
    asked = messages.asked_outputs(request, model.output_dtypes)
    key, _ = model.bind(messages.shapes(request))
    inputs = messages.inputs(request, model.input_dtypes, tail, limit)
    if checked := messages.Checked.of(request, key, asked, model.input_dtypes):
        if len(request.checked) > _MODELS_A_REQUEST:
            request.checked.clear()
        request.checked[model.identity] = checked
    return Call(key, inputs, asked)


def _backward(model: ServedModel, request: InferenceRequest, tail: Chunks, limit: int) -> Call:
    model.engine.require_gradients()
    shapes = messages.shapes(request)
    incoming = {n: shapes.pop(n) for n in list(shapes) if n.startswith(GRAD) and n not in model.input_dtypes}
    _, sizes = model.bind(shapes)
    asked = messages.asked_outputs(request, model.gradients if request.outputs else model.usual_gradients)
    sources = {name: model.gradients[name] for name in asked}
    gradients = Gradients.select(model.graph, model.roles, sizes, incoming, sources.values(), GRAD)
    dtypes = model.input_dtypes | {GRAD + name: dtype for name, dtype in model.output_dtypes.items()}
    return Call(model.key(sizes, gradients), messages.inputs(request, dtypes, tail, limit), asked, sources)
