"""ONNX models against ONNX Runtime, bad models and inputs, and the commands that take them."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
import pellucid as pel
import pytest
import tokenizers
import torch
import transformers
from checkpoints import PROGRAM, run_program
from huggingface_hub import hf_hub_download

import onnx
from onnx import numpy_helper

RANDOM = np.random.default_rng(0)


def floats(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, dtype=np.float32)


def write(folder: Path, text: str, opset: int = 17, **weights: np.ndarray) -> Path:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def assert_agrees(model: pel.onnx.Model, path: Path | str, **inputs: np.ndarray) -> None:
    expected = onnxruntime.InferenceSession(path).run(None, inputs)
    for got, reference in zip(model(inputs).values(), expected, strict=True):
        assert got.shape == reference.shape
        np.testing.assert_allclose(got.numpy(), reference, rtol=0, atol=1e-4 * np.abs(reference).max(initial=0))


MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["A man is playing a guitar.", "", "Señor Müller's 3 naïve cafés!", "The weather is lovely today, " * 9]


def hidden_states(path: str, sentence: str) -> tuple[dict[str, np.ndarray], np.ndarray]:
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    ids = np.array([tokenizer.encode(sentence).ids])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return inputs, onnxruntime.InferenceSession(path).run(None, inputs)[0]


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


def test_quantised_minilm_agrees() -> None:
    path = hf_hub_download(MINILM, "onnx/model_quantized.onnx")
    inputs, expected = hidden_states(path, SENTENCES[0])
    assert cosine(pel.onnx.load(path, device="cpu")(inputs)["last_hidden_state"].numpy(), expected) >= 0.999


def test_the_example_in_cpp_embeds_sentences() -> None:
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    command = [Path(PROGRAM).parent / "examples" / "embed_sentences", path, hf_hub_download(MINILM, "tokenizer.json")]
    lines = subprocess.check_output(command, input="\n".join(SENTENCES), encoding="utf-8").splitlines()
    for line, sentence in zip(lines, SENTENCES, strict=True):
        mean = hidden_states(path, sentence)[1].mean(axis=(0, 1))
        np.testing.assert_allclose(np.array(line.split(), float), mean / np.linalg.norm(mean), atol=1e-5)


def test_minilm_agrees_and_compiles_once_for_all_shapes() -> None:
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    model = pel.onnx.load(path, device="cpu")
    assert [(info.name, info.dtype) for info in model.inputs][0] == ("input_ids", pel.int64)

    def check(batch: int, length: int) -> None:
        ids = RANDOM.integers(1000, 20000, (batch, length))
        mask = (np.arange(length) < RANDOM.integers(1, length + 1, (batch, 1))).astype(np.int64)
        assert_agrees(model, path, input_ids=ids, attention_mask=mask, token_type_ids=ids % 2)

    check(2, 9)
    with pel.forbid_compilation():
        check(1, 1)
        check(3, 40)


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "config",
    [
        transformers.BertConfig(vocab_size=99, **SMALL),
        transformers.ViTConfig(image_size=32, patch_size=8, **SMALL),
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
    ],
    ids=lambda config: config.model_type,
)
@pytest.mark.parametrize("dynamo", [False, True], ids=["script", "dynamo"])
def test_exports_from_pytorch_need_one_capture(
    tmp_path: Path, config: transformers.PretrainedConfig, dynamo: bool
) -> None:
    is_text, path = config.model_type == "bert", tmp_path / "model.onnx"
    first, *others = (RANDOM.integers(0, 99, (n, 4 + n)) if is_text else floats(n, 3, 32, 32) for n in (2, 3, 1))
    module = FirstOutput(transformers.AutoModel.from_config(config)).eval()
    axes = {"x": {0: "batch", 1: "length"} if is_text else {0: "batch"}}
    dynamic = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    torch.onnx.export(module, (torch.from_numpy(first),), path, input_names=["x"], dynamo=dynamo, **dynamic)
    model = pel.onnx.load(path, device="cpu")
    pel.record_decisions(capacity=4096)
    assert_agrees(model, path, x=first)
    decisions = pel.decisions()
    pel.stop_recording_decisions()
    assert not [decision for decision in decisions if decision.site == "onnx"]
    streams = any(decision.site == "tile" and decision.op.startswith("attention") for decision in decisions)
    assert streams == (config.model_type != "resnet")
    with pel.forbid_compilation():
        for x in others:
            assert_agrees(model, path, x=x)


def test_a_convolutional_network_serves_every_batch_from_several_threads(tmp_path: Path, device: str) -> None:
    text = """net (float[n, 3, 12, 12] x) => (float[n, 5] y) {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)
        b = BatchNormalization(a, scale, shift, shift, scale)
        c = Relu(b)
        d = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(c)
        e = Conv<group = 4, auto_pad = "SAME_UPPER">(d, depthwise)
        f = Add(e, c)
        g = GlobalAveragePool(f)
        h = Flatten(g)
        y = Gemm<transB = 1>(h, head)
    }"""
    weights = {"w": floats(4, 3, 3, 3), "depthwise": floats(4, 1, 2, 2), "head": floats(5, 4)}
    path = write(tmp_path, text, scale=np.abs(floats(4)), shift=floats(4), **weights)
    model = pel.onnx.load(path, device=device)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda x: assert_agrees(model, path, x=x), [floats(n, 3, 12, 12) for n in (1, 2, 3)]))
    x = pel.asarray(floats(2, 3, 12, 12), device=device)
    doubled = pel.jit(lambda x: model({"x": x})["y"] * 2)
    np.testing.assert_allclose(doubled(x).numpy(), 2 * model({"x": x})["y"].numpy(), atol=1e-4)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "y = Softmax<axis = 1>(x)"),
        (13, "y = Softmax<axis = 1>(x)"),
        (7, "y = Clip<min = -0.5, max = 0.25>(x)"),
        (7, 'y = Upsample<mode = "linear", scales = [1.0, 1.0, 2.0, 1.5]>(x)'),
        (9, "y = Slice<starts = [1], ends = [-1], axes = [3]>(x)"),
        (10, "y = Pad<pads = [0, 0, 1, -1, 0, 0, 0, 2], value = 3.0>(x)"),
        (11, "a = ReduceSum<axes = [1]>(x) b = Squeeze<axes = [1]>(a) y = Unsqueeze<axes = [0]>(b)"),
        (11, "a, y = Split<axis = -1, split = [1, 3]>(x)"),
        (17, "s = Shape(x) t = Slice(s, last, far, zero, back) y = Reshape(x, t)"),
        (17, "s = Shape<start = -1>(x) y = Slice(x, zero, s, zero)"),
        (17, "y = Slice(x, far, far, last, back)"),
    ],
)
def test_operators_mean_what_their_opset_says(tmp_path: Path, opset: int, body: str) -> None:
    constants = {"last": [-1], "back": [-1], "zero": [0], "far": [-(2**63)]}
    text = f"g (float[n, 2, h, 4] x) => (float[?, ?, ?, ?] y) {{ {body} }}"
    path = write(tmp_path, text, opset, **{name: np.array(value) for name, value in constants.items() if name in body})
    model = pel.onnx.load(path, device="interp")
    for shape in [(5, 2, 3, 4), (1, 2, 2, 4)]:
        assert_agrees(model, path, x=floats(*shape))


def test_a_model_can_be_differentiated(tmp_path: Path) -> None:
    x, w = floats(2, 3), floats(3, 4)
    path = write(tmp_path, "g (float[n, 3] x) => (float[n, 4] y) { a = MatMul(x, w) y = LogSoftmax(a) }", w=w)
    model = pel.onnx.load(path, device="interp")
    gradient = pel.grad(lambda x: pel.sum(model({"x": x})["y"]))(pel.asarray(x, device="interp"))
    expected = torch.func.grad(lambda x: torch.log_softmax(x @ torch.from_numpy(w), -1).sum())(torch.from_numpy(x))
    np.testing.assert_allclose(gradient.numpy(), expected.numpy(), atol=1e-5)


def test_local_functions_take_attributes_and_defaults(tmp_path: Path) -> None:
    text = """g (float[3] x) => (float[3] y) { a = local.leak<slope = 0.25>(x) y = local.leak(a) }
        <domain: "local", opset_import: ["": 17]>
        leak<slope: float = 0.5>(x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }"""
    y = pel.onnx.load(write(tmp_path, text), device="interp")({"x": np.float32([-8, 0, 8])})["y"]
    assert y.tolist() == [-1, 0, 8]


def test_one_error_lists_all_that_is_not_supported(tmp_path: Path) -> None:
    text = """g (float[2, 2] x, int64[1, 2] i) => (float[2, 2] y) {
        a = ImageDecoder(x) b = local.Mine(x) c = Cast<to = 8>(x) y = Pad<mode = "mirror">(a)
    }"""
    with pytest.raises(pel.ValueError, match="not supported: .*ImageDecoder.*local.Mine.*Cast with to=.*mode=.mirror"):
        pel.onnx.load(write(tmp_path, text))
    with pytest.raises(pel.ValueError, match="opset 6"):
        pel.onnx.load(write(tmp_path, "g (float[2] x) => (float[2] y) { y = Relu(x) }", opset=6))


ADD = "g (float[n, 2] a, float[n, 2] b) => (float[n, 2] y) { y = Add(a, b) }"


def test_wrong_inputs_name_what_was_expected(tmp_path: Path) -> None:
    path, a = write(tmp_path, ADD), floats(3, 2)
    for inputs, dims, message in [
        ({"a": a}, {}, r"b. is missing.*b: float32\[n, 2\]"),
        ({"a": a, "b": a, "c": a}, {}, "c. is no input"),
        ({"a": a, "b": a.astype(np.float64)}, {}, r"b: float32\[n, 2\], but got float64"),
        ({"a": a, "b": a.T}, {}, r"but got the shape \[2, 3\]"),
        ({"a": a, "b": a[:2]}, {}, "n is 3 in the input .a., but 2 in .b."),
        ({"a": a, "b": a}, {"n": 4}, r"a: float32\[4, 2\]"),
        ({"a": a, "b": a}, {"n": pel.Dim("n", max=2)}, r"n is 3.*\[0, 2\]"),
        ({"a": a, "b": a}, {"m": 4}, "The named ones are: n"),
    ]:
        with pytest.raises(pel.Error, match=message):
            pel.onnx.load(path, device="interp", dims=dims)(inputs)


def test_bounds_that_no_extent_can_have_are_refused_at_once(tmp_path: Path) -> None:
    for dim, message in [
        (pel.Dim("n", multiple_of=0), "n cannot be a multiple of 0"),
        (pel.Dim("n", min=3, max=2), r"n cannot be a multiple of 1 in \[3, 2\]"),
        (-1, "n cannot be as low as -1"),
    ]:
        with pytest.raises(pel.ValueError, match=message):
            pel.onnx.load(write(tmp_path, ADD), device="interp", dims={"n": dim})


def test_a_file_that_is_cut_short_is_an_error(tmp_path: Path) -> None:
    path = write(tmp_path, "g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=floats(2))
    whole = path.read_bytes()
    for length in range(whole.rindex(b"y")):
        path.write_bytes(whole[:length])
        with pytest.raises(pel.FileError, match="model.onnx is not a valid ONNX model"):
            pel.onnx.load(path, device="interp")


def test_external_data_may_be_linked_but_not_named_outside_the_folder(tmp_path: Path) -> None:
    blobs, snapshot, w = tmp_path / "blobs", tmp_path / "snapshot", floats(20000)
    blobs.mkdir()
    snapshot.mkdir()
    model = onnx.load(write(tmp_path, "g (float[1] x) => (float[20000] y) { y = Mul(x, w) }", w=w))
    onnx.save(model, blobs / "1", save_as_external_data=True, location="weights")
    (blobs / "weights").rename(blobs / "2")
    (snapshot / "model.onnx").symlink_to("../blobs/1")
    (snapshot / "weights").symlink_to("../blobs/2")
    y = pel.onnx.load(snapshot / "model.onnx", device="cpu")({"x": np.float32([2])})["y"]
    np.testing.assert_array_equal(y.numpy(), 2 * w)

    (snapshot / "short").write_bytes(w.tobytes()[:-1])
    for location, message in [("../blobs/2", "not inside"), (os.fspath(blobs / "2"), "not inside"), ("short", "short")]:
        model.graph.initializer[0].external_data[0].value = location
        (snapshot / "other.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(pel.FileError, match=message):
            pel.onnx.load(snapshot / "other.onnx")


@pytest.mark.parametrize("count", [2, 20000])
def test_what_stands_in_for_external_data_is_named_and_not_read_as_weights(count: int, tmp_path: Path) -> None:
    w = np.frombuffer(b"<\0\0\0" * count, np.float32)  # They begin as a web page does.
    path = write(tmp_path, "g (float[1] x) => (y) { y = Identity(w) }", w=w)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    assert pel.onnx.load(path, device="cpu")({"x": floats(1)})["y"].numpy().tobytes() == w.tobytes()
    (tmp_path / "weights").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 8\n")
    with pytest.raises(pel.FileError, match="weights is a Git LFS pointer"):
        pel.onnx.load(path, device="cpu")
    torch.save({}, tmp_path / "weights")
    with pytest.raises(pel.FileError, match="weights is a pickle or a zip archive"):
        pel.onnx.load(path, device="cpu")


def test_without_mmap_the_file_may_be_overwritten(tmp_path: Path) -> None:
    w = floats(20000)
    path = write(tmp_path, "g (float[1] x) => (float[20000] y) { y = Mul(x, w) }", w=w)
    model = pel.onnx.load(path, device="cpu", mmap=False)
    path.write_bytes(b"")
    np.testing.assert_array_equal(model({"x": np.float32([2])})["y"].numpy(), 2 * w)


def test_another_kind_of_file_is_named_for_what_it_is(tmp_path: Path) -> None:
    torch.save({}, tmp_path / "model.onnx")
    with pytest.raises(pel.FileError, match="is a pickle or a zip archive.* not an ONNX model"):
        pel.onnx.load(tmp_path / "model.onnx")
    with pytest.raises(pel.FileError, match="null byte"):
        pel.onnx.load(tmp_path / "model.onnx\0.old")


def test_an_input_of_too_many_axes_is_refused_at_once(tmp_path: Path) -> None:
    def with_axes(count: int) -> Path:
        return write(tmp_path, f"g (float[{', '.join(f'n{i}' for i in range(count))}] x) => (y) {{ y = Neg(x) }}")

    assert len(pel.onnx.load(with_axes(16), device="interp").inputs[0].shape) == 16
    with pytest.raises(pel.ValueError, match="not supported: tensors of more than 16 axes"):
        pel.onnx.load(with_axes(17), device="interp")


def test_a_small_file_cannot_ask_for_any_amount_of_memory(tmp_path: Path) -> None:
    head, name = '<domain: "local", opset_import: ["": 17, "local": 1]>', "y" * 100_000
    text = f"g (float[1] x) => (float[1] y) {{ y = local.f16(x) }} {head} f0(x) => ({name}) {{ {name} = Relu(x) }}"
    for i in range(16):
        text += f" {head} f{i + 1}(x) => (y) {{ a = local.f{i}(x) y = local.f{i}(a) }}"
    with pytest.raises(pel.FileError, match="functions expand to more than"):
        pel.onnx.load(write(tmp_path, text))
    (tmp_path / "model.onnx").write_bytes(b"\x08\x00" * 5_000_000)
    with pytest.raises(pel.FileError, match="more than 4000000 fields"):
        pel.onnx.load(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (f"y = LRN<size = {-(2**63)}>(x)", "size cannot be"),
        ("i = Cast<to = 7>(long) y = GatherND(x, i)", "more entries than"),
        ("y = Conv(x, long)", "a weight cannot have"),
        ("y = CausalConvWithState(x, long)", "more than 1024 taps"),
        ("t = Transpose(long) y = RNN(t, x, x)", "does not unroll"),
    ],
)
def test_an_absurd_size_is_refused_before_anything_is_made_of_it(node: str, message: str, tmp_path: Path) -> None:
    text = f"g (float[1, 1, 1] x) => (y) {{ long = ConstantOfShape(shape) {node} }}"
    model = pel.onnx.load(write(tmp_path, text, shape=np.array([1, 1, 2**40])), device="interp")
    with pytest.raises(pel.ValueError, match=message):
        pel.jit(model)({"x": pel.ones((1, 1, 1), device="interp")})


@pytest.mark.parametrize("name", ["int", "a */\n#error b", "../" + "é" * 300])
def test_names_become_neither_code_nor_paths(name: str, tmp_path: Path) -> None:
    model = onnx.load(write(tmp_path, "g (float[n] x) => (float[n] y) { y = Neg(x) }"))
    node, (x,), (y,) = model.graph.node[0], model.graph.input, model.graph.output
    node.name = node.output[0] = y.name = x.type.tensor_type.shape.dim[0].dim_param = name
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.float32([1, 2]))
    options = ["--device", "cpu", "--input", f"x={tmp_path}/x.npy", "--output", tmp_path / "out"]
    assert run_program("run", tmp_path / "model.onnx", *options).returncode == 0
    assert [np.load(path).tolist() for path in (tmp_path / "out").iterdir()] == [[-1, -2]]


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def test_weights_past_2_gib_are_read_from_the_model_and_from_beside_it(tmp_path: Path) -> None:
    """Both files are mostly holes. No protocol buffer library writes the first, so its fields are joined here."""
    rows, last = 2**19 + 9, floats(1024)
    text = "g (int64 i) => (float[1024] y) { a = Gather(inside, i) y = Add(a, beside) }"
    model = onnx.load(write(tmp_path, text))
    beside = model.graph.initializer.add(name="beside", data_type=1, dims=[1024], data_location=1)
    beside.external_data.add(key="location", value="weights")
    beside.external_data.add(key="offset", value=str(2**32))
    with (tmp_path / "weights").open("wb") as file:
        file.seek(2**32)
        file.write(last.tobytes())

    size = rows * last.nbytes
    head = onnx.TensorProto(name="inside", data_type=1, dims=[rows, 1024]).SerializeToString() + b"\x4a" + varint(size)
    head = model.graph.SerializeToString() + b"\x2a" + varint(len(head) + size) + head
    model.ClearField("graph")
    head = model.SerializeToString() + b"\x3a" + varint(len(head) + size) + head
    while len(head) % 4 != 0:
        head = b"\x12\x01x" + head  # The producer's name, again and again, until the weight is aligned.
    with (tmp_path / "model.onnx").open("wb") as file:
        file.write(head)
        file.seek(size - last.nbytes, os.SEEK_CUR)
        file.write(last.tobytes())
    y = pel.onnx.load(tmp_path / "model.onnx", device="cpu")({"i": np.array(rows - 1)})["y"]
    np.testing.assert_array_equal(y.numpy(), 2 * last)


@pytest.mark.parametrize(
    ("version", "order", "dtype"), [((1, 0), "C", "<f4"), ((2, 0), "F", ">f4"), ((3, 0), "F", "<f4")]
)
def test_run_reads_and_writes_npy(tmp_path: Path, version: tuple[int, int], order: str, dtype: str) -> None:
    a, file = floats(3, 2), tmp_path / "a.npy"
    with file.open("wb") as stream:
        np.lib.format.write_array(stream, np.asarray(a, dtype, order=order), version)
    command = [
        "run",
        write(tmp_path, ADD),
        "--input",
        f"a={file}",
        "--input",
        f"b={file}",
        "--output",
        tmp_path / "out",
    ]
    result = run_program(*command, "--device", "cpu")
    assert result.stdout == f"{tmp_path}/out/y.npy: float32[3, 2]\n", result.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "out/y.npy"), a + a, strict=True)

    file.write_bytes(file.read_bytes()[:-1])
    result = run_program(*command)
    assert result.returncode == 1 and "a.npy is cut short" in result.stderr


def test_the_other_commands_take_an_onnx_file(tmp_path: Path) -> None:
    model = [write(tmp_path, ADD), "--shape", "a=5x2", "--json"]
    bench = json.loads(run_program("bench", *model, "--seconds", 0).stdout)
    assert [(each["name"], each["kernels_launched"]) for each in bench["workloads"]] == [("run", 1)]
    assert json.loads(run_program("verify", *model).stdout)["workloads"][0]["launches"][0]["elements"] == 10
    assert run_program("explain", *model).returncode == 0
    assert run_program("compile", *model, "--target", "sm_90a", "--output", tmp_path / "out").returncode == 0
    assert len(list((tmp_path / "out").glob("*.cu"))) == 1
