"""ONNX Runtime as an MLServer runtime. Over HTTP, MLServer takes tensors only as JSON."""

import os
from typing import Any

import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Runtime(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        self._session = onnxruntime.InferenceSession(os.environ["MODEL"])
        return True

    async def predict(self, payload: Any) -> Any:
        output = self._session.run(
            None, {each.name: NumpyCodec.decode_input(each) for each in payload.inputs}
        )[0]
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("output", output)])
