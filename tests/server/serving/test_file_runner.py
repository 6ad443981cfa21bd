"""A file's way between the threads and the event loop, with a scheduler that the test holds up."""

import asyncio
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tapwise_export.errors import TooLargeError
from tapwise_export.media.processing import Processing
from tapwise_export.media.spec import ProcessingSpec
from tapwise_lowering.ir.dtypes import FLOAT32
from tapwise_lowering.ir.graph import Graph, TensorSpec
from tapwise_server.errors import UnavailableError
from tapwise_server.serving import file_runner
from tapwise_server.serving.scheduler import RequestContext
from tapwise_server.settings import Settings
from tests.support.pictures import photo, saved

PHOTO = photo(8, 24)
SMALL = saved(PHOTO)
ENGINE = SimpleNamespace(device=SimpleNamespace(target=SimpleNamespace(platform="cpu")))


class Rig:
    """Models that give their input back, each run once the test lets it."""

    def __init__(self, fit, **settings):
        x, y = (TensorSpec(name, FLOAT32, (1, 3, 8, 8 if fit == "tile" else 24)) for name in "xy")
        processing = Processing.from_json({"input": {"fit": fit, "overlap": 0}, "output": {"kind": "image"}})
        self.spec = ProcessingSpec.of(processing, Graph((x,), (y,), (), (), {}, (), ()), {})
        self.runner, self.runs = file_runner.FileRunner(self, Settings(**settings)), asyncio.Queue()

    def slot(self, *_):
        return nullcontext()

    async def run(self, model, key, inputs, context):
        self.runs.put_nowait(allowed := asyncio.get_running_loop().create_future())
        await allowed
        return {"y": inputs["x"]}

    async def predict(self, name="model", seconds=60, data=SMALL, encode=lambda prediction: prediction.array):
        model = SimpleNamespace(
            version=SimpleNamespace(model=name), bind=lambda shapes: (None, None), engine=ENGINE
        )
        context = RequestContext(time.monotonic() + seconds)
        async with self.runner.admitted(model, context):
            work = file_runner.Work(model, self.spec, context, encode)
            return (await self.runner.predict(work, [("it", data)]))[0]


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario, 30))


@pytest.mark.parametrize(("fit", "runs"), [("resize", 1), ("tile", 3)])
def test_files_that_wait_for_a_model_hold_no_thread_and_only_that_models_places(monkeypatch, fit, runs):
    monkeypatch.setattr(file_runner, "THREADS", 1)

    async def scenario(rig):
        waiting = [asyncio.create_task(rig.predict()) for _ in range(file_runner.MAX_IN_MEMORY_A_MODEL)]
        for _ in waiting:
            await rig.runs.get()
        with pytest.raises(UnavailableError, match="the deadline passed in the queue"):
            await rig.predict(seconds=0.01)
        other = asyncio.create_task(rig.predict("other"))
        for _ in range(runs):
            (await rig.runs.get()).set_result(None)
        assert np.array_equal(await other, PHOTO)

    run(scenario(Rig(fit)))


def test_a_cancelled_file_drops_its_queued_tiles_and_frees_its_place(monkeypatch):
    monkeypatch.setattr(file_runner, "MAX_IN_MEMORY", 1)

    async def scenario(rig):
        first = asyncio.create_task(rig.predict())
        (await rig.runs.get()).set_result(None)
        queued = await rig.runs.get()
        first.cancel()
        second = asyncio.create_task(rig.predict())
        for _ in range(3):
            (await rig.runs.get()).set_result(None)
        assert np.array_equal(await second, PHOTO)
        assert (first.cancelled(), queued.cancelled(), rig.runs.empty()) == (True, True, True)

    run(scenario(Rig("tile")))


def test_decoding_waits_for_memory_and_a_cancelled_file_keeps_its_share_until_its_thread_ends(monkeypatch):
    large, started, allowed = saved(Image.new("RGB", (3000, 2000))), [], threading.Semaphore(0)
    preprocess = file_runner.preprocess

    def held_up(*arguments, **options):
        started.append(arguments[1] is large)
        assert arguments[1] is not large or allowed.acquire(timeout=20)
        return preprocess(*arguments, **options)

    monkeypatch.setattr(file_runner, "preprocess", held_up)

    async def scenario(rig):
        first, second = (asyncio.create_task(rig.predict(data=large)) for _ in range(2))
        while not started:
            await asyncio.sleep(0.01)
        first.cancel()
        second.cancel()
        with pytest.raises(UnavailableError, match="the deadline passed in the queue"):
            await rig.predict(data=large, seconds=0.1)
        small = asyncio.create_task(rig.predict())
        (await rig.runs.get()).set_result(None)
        assert (np.array_equal(await small, PHOTO), started) == (True, [True, False])
        allowed.release()
        await asyncio.wait([first, second])
        assert (rig.runs.empty(), rig.runner._brief.held) == (True, 0)
        with pytest.raises(TooLargeError, match="--max-request-memory-mb"):
            await rig.predict(data=saved(Image.new("L", (9000, 9000)), compress_level=1)[:999])

    run(scenario(Rig("resize", max_decode_mb=64, max_request_memory_mb=256)))
