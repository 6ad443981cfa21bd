"""FastAPI around ONNX Runtime, as lean as it can be written: raw bytes in and out, and no checks."""

import json
import os

import numpy as np
import onnxruntime
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

session, app = onnxruntime.InferenceSession(os.environ["MODEL"]), FastAPI()
name, shape = session.get_inputs()[0].name, json.loads(os.environ["SHAPE"])
is_quick = np.prod(shape) < 10_000  # then a thread would cost more than the model


@app.post("/infer")
async def infer(request: Request) -> Response:
    inputs = {name: np.frombuffer(await request.body(), np.float32).reshape(shape)}
    outputs = session.run(None, inputs) if is_quick else await run_in_threadpool(session.run, None, inputs)
    return Response(outputs[0].tobytes(), media_type="application/octet-stream")
