"""Calls an exported library through its C interface, for the benchmarks and the tests of export."""

import ctypes
import os
import re
import subprocess
from collections.abc import Callable, Mapping
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import ml_dtypes  # noqa: F401 (it teaches NumPy the name bfloat16)
import numpy as np

Arrays = Mapping[str, np.ndarray]
EXAMPLE = Path(__file__).parents[1] / "examples" / "run_exported.c"
INPUT, OUTPUT, UPDATED = range(3)


class Failure(Exception):
    """Has the name of a status, such as BAD_SIZES."""


class _Options(ctypes.Structure):
    _fields_ = [("target", c_char_p), ("threads", c_int), ("gpu", c_int)]


class _Tensor(ctypes.Structure):
    _fields_ = [
        *[("name", c_char_p), ("type", c_char_p), ("role", c_int), ("rank", c_int)],
        *[("shape", c_int64 * 16), ("bytes", c_size_t)],
    ]

    def empty(self) -> np.ndarray:
        return np.empty(self.shape[: self.rank], self.type.decode())


class Library:
    """One that was exported under the default name. The statuses, sizes and tensors are read from its header."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.c, self.model = folder, ctypes.CDLL(folder / "libmodel.so"), c_void_p()
        self.c.model_target.restype = self.c.model_check.restype = c_char_p
        header = (folder / "model.h").read_text()
        self._statuses = re.findall(r"^  MODEL_(?!TENSOR)(\w+)", header, re.M)
        self._count = len(re.findall(r"^  MODEL_TENSOR_", header, re.M))
        fields = re.findall(r"^  (int64_t|double) (\w+);", header, re.M)
        self.fields = [(name, c_int64 if kind == "int64_t" else ctypes.c_double) for kind, name in fields]

    def __del__(self) -> None:
        self.c.model_free(self.model)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.c, f"model_{function}")(*arguments):
            raise Failure(self._statuses[status])

    def load(self, weights: Path | None = None, target: str | None = None, threads: int = 0) -> "Library":
        self.c.model_free(self.model)
        options = _Options(target and target.encode(), threads, 0)
        self.call("load", os.fsencode(weights or self.folder / "model.weights"), byref(options), byref(self.model))
        return self

    @property
    def target(self) -> str:
        return self.c.model_target(self.model).decode()

    def sizes(self, **values: float) -> object:
        return byref(type("Sizes", (ctypes.Structure,), {"_fields_": self.fields})(**values))

    def describe(self, **sizes: float) -> dict[str, _Tensor]:
        tensors = [_Tensor() for _ in range(self._count)]
        for position, tensor in enumerate(tensors):
            self.call("describe", self.sizes(**sizes), position, byref(tensor))
        return {tensor.name.decode(): tensor for tensor in tensors}

    def _holding(self, array: np.ndarray) -> c_void_p:
        memory = c_void_p()
        self.call("allocate", self.model, c_size_t(array.nbytes), byref(memory))
        self.call("copy", self.model, memory, c_void_p(array.ctypes.data), c_size_t(array.nbytes))
        return memory

    def prepare(self, inputs: Arrays, **sizes: float) -> tuple[Callable[[], None], Callable[[], Arrays]]:
        """A function that makes the call, and one that gives what it wrote and frees the memory."""
        described, given, room = self.describe(**sizes), self.sizes(**sizes), c_size_t()
        arrays = {name: tensor.empty() for name, tensor in described.items()}
        for name, array in arrays.items():
            if described[name].role != OUTPUT:
                assert (inputs[name].shape, inputs[name].dtype) == (array.shape, array.dtype), name
                array[...] = inputs[name]
        self.call("workspace_bytes", self.model, given, byref(room))
        # A call may rely on nothing that the workspace holds.
        workspace = self._holding(np.full(room.value, 255, np.uint8))
        tensors = (c_void_p * len(arrays))(*map(self._holding, arrays.values()))

        def finish() -> Arrays:
            for memory, array in zip(map(c_void_p, tensors), arrays.values(), strict=True):
                self.call("copy", self.model, c_void_p(array.ctypes.data), memory, c_size_t(array.nbytes))
                self.c.model_release(self.model, memory)
            self.c.model_release(self.model, workspace)
            return {name: array for name, array in arrays.items() if described[name].role != INPUT}

        return lambda: self.call("run", self.model, given, tensors, workspace, room, None), finish

    def __call__(self, inputs: Arrays, times: int = 1, **sizes: float) -> Arrays:
        run, finish = self.prepare(inputs, **sizes)
        for _ in range(times):
            run()
        return finish()

    def build(self, source: Path = EXAMPLE) -> Path:
        program = self.folder / source.stem
        flags = ["-Wall", "-Wextra", "-Werror", "-I.", "-L.", "-lmodel", "-lpthread", "-Wl,-rpath,$ORIGIN"]
        subprocess.run(["cc", source, *flags, "-o", program], cwd=self.folder, check=True)
        return program

    def run_example(self, inputs: Arrays, *launcher: str, **sizes: int) -> tuple[str, Arrays]:
        """The target and the results of the C program, which gets no PATH and nothing else of this process's."""
        for name, array in inputs.items():
            array.tofile(self.folder / f"{name}.bin")
        numbers = [str(sizes[name]) for name, _ in self.fields]
        command = [*launcher, self.build(), "model.weights", ".", *numbers]
        driver = {
            name: value for name, value in os.environ.items() if name in ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES")
        }
        done = subprocess.run(command, cwd=self.folder, env=driver | {"PATH": ""}, capture_output=True, text=True)
        if done.returncode != 0:
            raise Failure(done.stderr)
        written = {name: tensor.empty() for name, tensor in self.describe(**sizes).items() if tensor.role != INPUT}
        files = {
            name: np.fromfile(self.folder / f"{name}.bin", x.dtype).reshape(x.shape) for name, x in written.items()
        }
        return done.stdout.strip(), files
