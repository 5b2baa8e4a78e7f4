"""Whole ONNX models: on a CPU beside ONNX Runtime and PyTorch, and on a GPU beside torch.compile."""

import functools
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import exports
import numpy as np
import onnxruntime
import pellucid as pel
import torch
import transformers
from exports import Inputs
from timing import OURS, Result, medians, repeat

RUNTIME = "ONNX Runtime"
CALLERS = 8
Runner = Callable[[Inputs], np.ndarray]


def _runners(path: Path) -> dict[str, Runner]:
    """From arrays to an array, as a caller has them."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session, model = onnxruntime.InferenceSession(path, options), pel.onnx.load(path, device="cpu")
    return {OURS: lambda x: next(iter(model(x).values())).numpy(), RUNTIME: lambda x: session.run(None, x)[0]}


def _check(name: str, got: np.ndarray, want: np.ndarray, tolerance: float = 1e-4) -> None:
    error = np.abs(got - want).max() / np.abs(want).max()
    if not error < tolerance:
        raise SystemExit(f"{name}: the largest difference is {error:.2g} of the largest value")


def _latency(name: str, runners: dict[str, Runner], module: torch.nn.Module, inputs: Inputs) -> Result:
    _check(name, runners[OURS](inputs), runners[RUNTIME](inputs))
    contenders = {who: repeat(functools.partial(run, inputs)) for who, run in runners.items()}
    contenders["PyTorch"] = repeat(torch.inference_mode()(functools.partial(module, *exports.as_torch(inputs))))
    seconds = medians(contenders, rounds=5, sample=0.1, pause=0.2)
    return Result(name, "x".join(map(str, next(iter(inputs.values())).shape)), seconds, 1, "calls/s")


def _image(name: str) -> Inputs:
    return exports.ARCHITECTURES[name].draw(np.random.default_rng(0), 1)


def _vision(name: str) -> Iterator[Result]:
    yield _latency(name, _runners(exports.exported(name)), exports.module(name), _image(name))


def _minilm() -> Iterator[Result]:
    runners = _runners(exports.minilm())
    original = transformers.BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    for length in (16, 128):
        inputs = exports.sentences(np.random.default_rng(0), 1, length)
        yield _latency("minilm", runners, exports.FirstOutput(original, list(inputs)).eval(), inputs)


def _requests() -> list[Inputs]:
    rng = np.random.default_rng(0)
    return [exports.sentences(rng, rng.integers(1, 5), rng.integers(8, 65)) for _ in range(200)]


def _serving() -> Iterator[Result]:
    """The latency is given as its inverse, so that more is better here too."""
    runners, requests = _runners(exports.minilm()), _requests()
    _check("serving", runners[OURS](requests[0]), runners[RUNTIME](requests[0]))

    def timed(run: Runner, inputs: Inputs) -> float:
        start = time.perf_counter()
        run(inputs)
        return time.perf_counter() - start

    rounds: dict[str, list[tuple[float, float]]] = {who: [] for who in runners}
    with ThreadPoolExecutor(CALLERS) as pool:
        for _ in range(3):
            for who, run in runners.items():
                time.sleep(0.2)
                start = time.perf_counter()
                latencies = list(pool.map(functools.partial(timed, run), requests))
                rounds[who].append((time.perf_counter() - start, np.percentile(latencies, 99)))
    total, tail = ({who: float(np.median(times, axis=0)[i]) for who, times in rounds.items()} for i in (0, 1))
    yield Result("serving", f"MiniLM, {CALLERS} callers", total, len(requests), "calls/s")
    yield Result("serving", "99th-percentile latency", tail, 1, "1/s")


# A process that holds only NumPy and one engine. Unlike getrusage, VmHWM does not count the parent's memory.
_MEMORY_PROGRAM = """
import pickle, sys
from concurrent.futures import ThreadPoolExecutor
path, threads, callers, requests = pickle.load(sys.stdin.buffer)
if sys.argv[1] == "pellucid":
    import pellucid as pel
    pel.set_threads(threads)
    model = pel.onnx.load(path, device="cpu")
    run = lambda x: [y.numpy().shape for y in model(x).values()]
else:
    import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    run = lambda x: [y.shape for y in session.run(None, x)]
list(ThreadPoolExecutor(callers).map(run, requests))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def _memory() -> Iterator[Result]:
    """The peak of resident memory, given as the number of such processes that fit in a GiB."""
    text = exports.sentences(np.random.default_rng(0), 1, 128)
    for name, path, callers, requests in [
        *((name, exports.exported(name), 1, [_image(name)] * 3) for name in ("resnet50", "vit")),
        ("MiniLM, 128 tokens", exports.minilm(), 1, [text] * 3),
        (f"MiniLM, {CALLERS} callers", exports.minilm(), CALLERS, _requests()),
    ]:
        job = pickle.dumps((str(path), torch.get_num_threads(), callers, requests))
        peaks = {
            who: float(subprocess.check_output([sys.executable, "-c", _MEMORY_PROGRAM, who], input=job))
            for who in (OURS, RUNTIME)
        }
        yield Result("memory", name, peaks, 2**20, "per GiB")


def _on_gpu(name: str, inputs: Inputs) -> Iterator[Result]:
    """The older exporter would write a masked float16 attention, and all that follows it, in float32."""
    module = exports.module(name, "cuda", torch.float16)
    arguments = exports.as_torch(inputs, "cuda", torch.float16)
    with tempfile.TemporaryDirectory() as folder:
        exports.export(module, name, "dynamo", Path(folder) / "model.onnx")
        ours = pel.onnx.load(Path(folder) / "model.onnx", device="cuda")
    our_inputs = {key: pel.asarray(x, device="cuda") for key, x in zip(inputs, arguments, strict=True)}
    if arguments[0].ndim == 4:
        module = module.to(memory_format=torch.channels_last)
        arguments = tuple(x.contiguous(memory_format=torch.channels_last) for x in arguments)
    compiled = torch.compile(module, dynamic=False)
    with torch.inference_mode():
        want = module(*arguments).float().cpu().numpy()
        _check(name, ours(our_inputs)["output"].numpy().astype(np.float32), want, 3e-2)
        contenders = {
            OURS: repeat(lambda: ours(our_inputs), pel.eval),
            "torch.compile": repeat(lambda: compiled(*arguments), lambda _: torch.cuda.synchronize()),
        }
        seconds = medians(contenders, rounds=9, sample=0.03, pause=0)
    yield Result(name, "x".join(map(str, arguments[0].shape)) + ", float16", seconds, 1, "calls/s")


def cases(device: str) -> dict[str, Callable[[], Iterator[Result]]]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rng = np.random.default_rng(0)
    if device == "cuda":
        return {
            "resnet50": lambda: _on_gpu("resnet50", exports.ARCHITECTURES["resnet50"].draw(rng, 64)),
            "bert": lambda: _on_gpu("bert", exports.sentences(rng, 32, 128)),
        }
    if device != "cpu":
        return {}
    vision = {name: functools.partial(_vision, name) for name in ("resnet50", "vit", "mobilenet")}
    return vision | {"minilm": _minilm, "serving": _serving, "memory": _memory}
