"""The ONNX metadata entry `ticktrim`, in which a model's file says what its graph cannot."""

from dataclasses import dataclass, fields, replace

import msgspec
import onnx
from msgspec import UNSET, UnsetType

from ticktrim.errors import InputError
from ticktrim.graph.signature import InputLayout, Meaning

METADATA_KEY = "ticktrim"


@dataclass(frozen=True)
class Metadata(Meaning):
    """The entry's JSON. A field that is `UNSET` is left out of it."""

    layout: InputLayout | None = None
    missing: bool | UnsetType = UNSET  # whether NaN in a tick means "missing"
    carried: bool | UnsetType = UNSET  # whether a stream's recurrent layers run on from tick to tick

    @property
    def meaning(self) -> Meaning:
        return Meaning(**{field.name: getattr(self, field.name) for field in fields(Meaning)})

    def with_meaning(self, meaning: Meaning) -> "Metadata":
        return replace(self, **vars(meaning))


def read_metadata(model: onnx.ModelProto) -> Metadata:
    text = {entry.key: entry.value for entry in model.metadata_props}.get(METADATA_KEY, "{}")
    try:
        return msgspec.json.decode(text, type=Metadata)
    except msgspec.DecodeError as error:
        raise InputError(f"the model's `{METADATA_KEY}` metadata is wrong ({error}): correct it") from None


def write_metadata(model: onnx.ModelProto, metadata: Metadata) -> None:
    entries = {entry.key: entry.value for entry in model.metadata_props}
    entries[METADATA_KEY] = msgspec.json.encode(metadata).decode()
    onnx.helper.set_model_props(model, entries)
