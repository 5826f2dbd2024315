"""MLServer's custom runtime."""

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse
from runtime import Runtime


class Model(MLModel):
    async def load(self):
        self._run = Runtime(self.settings.parameters.uri)
        return True

    async def predict(self, payload):
        signal = self._run(NumpyCodec.decode_input(payload.inputs[0]))
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("signal", signal)])

    async def predict_stream(self, payloads):
        async for payload in payloads:
            yield await self.predict(payload)
