"""The interface of `onnx.backend.base.Backend`, for ONNX's own test runner. A device is any of Pellucid's."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pellucid import _core


@dataclass(frozen=True)
class PreparedModel:
    model: _core._onnx.Model

    def run(self, inputs: Mapping[str, Any] | Sequence[Any], **_: Any) -> tuple[Any, ...]:
        """The outputs as NumPy arrays, for inputs by name or in the model's order."""
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(self.model.inputs):
                raise _core.ValueError(f"the model takes {self.model.inputs}, but got {len(inputs)} inputs")
            inputs = {info.name: value for info, value in zip(self.model.inputs, inputs, strict=True)}
        outputs = self.model(dict(inputs))
        return tuple(outputs[info.name].numpy() for info in self.model.outputs)


def prepare(model: Any, device: str = "CPU", **_: Any) -> PreparedModel:
    """Loads an `onnx.ModelProto`, which must hold its own weights."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model.SerializeToString())
        return PreparedModel(_core._onnx.load(os.fsencode(path), device, {}, mmap=True))


def run_model(model: Any, inputs: Mapping[str, Any] | Sequence[Any], device: str = "CPU", **_: Any) -> tuple[Any, ...]:
    return prepare(model, device).run(inputs)


def supports_device(device: str) -> bool:
    try:
        _core.device(device)
    except _core.Error:
        return False
    return True
