"""Writes the fuzzers' first inputs into a folder for each parser. The fuzzer itself adds those for `ir` and `cache`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx.parser
import pellucid as pel

BPE = {
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "Ġ": 3}, "merges": ["a b"], "unk_token": "a"},
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}]},
    "pre_tokenizer": {
        "type": "Sequence",
        "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": r"\s+(?!\S)|\p{L}+"}, "behavior": "MergedWithNext", "invert": False},
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "use_regex": False},
        ],
    },
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"ids": [4]}},
    },
    "added_tokens": [{"id": 4, "content": "<s>", "lstrip": True, "rstrip": True, "single_word": True}],
}
WORDPIECE = {
    "model": {"vocab": {"a": 0, "##b": 1, "?": 2}, "unk_token": "?", "max_input_chars_per_word": 9},
    "normalizer": {"type": "BertNormalizer"},
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "cls": ["a", 0], "sep": ["?", 2]},
    "decoder": {"type": "WordPiece", "prefix": "##"},
}

GRAPH = """<ir_version: 9, opset_import: ["": 20, "local": 1]>
g (float[n, 2, 4, 4] x, float[2, 4] m) => (y)
<float[2, 2, 1, 1] w = {1, 2, 3, 4}, float[2] v = {1, 2}, int64[1] i = {1}, int64[2] k = {2, 4}, int64 one = {1}>
{ %s }"""
FUNCTION = '<domain: "local", opset_import: ["": 20]> f<s: float = 0.5>(a) => (b) { b = Elu<alpha: float = @s>(a) }'
NODES = [
    "y = Conv<strides = [2, 1], pads = [1, 0, 0, 1], dilations = [1, 2], group = 1>(x, w, v)",
    "y = ConvTranspose<strides = [2, 2], output_padding = [1, 1]>(x, w)",
    "y, z = MaxPool<kernel_shape = [2, 3], strides = [1, 2], ceil_mode = 1>(x)",
    'y = AveragePool<kernel_shape = [2, 2], auto_pad = "SAME_UPPER">(x)',
    "a = BatchNormalization(x, v, v, v, v) b = LRN<size = 3>(a) y = InstanceNormalization(b, v, v)",
    "a = Gemm<transB = 1>(m, m, v) b = Softmax<axis = 0>(a) y = LayerNormalization<axis = 1>(b, v)",
    "s = Shape<start = 1>(x) a = Gather(s, i) b = Concat<axis = 0>(a, i, k) y = Expand(m, b)",
    "b = Transpose<perm = [1, 0, 3, 2]>(x) y = Flatten<axis = 2>(b)",
    "a = Slice(m, i, i, i, i) b = Unsqueeze(m, i) c = Squeeze(b, i) d = Reshape(c, k) y = Tile(d, k)",
    "a, b = Split<axis = 1, num_outputs = 2>(m) c, d = TopK(a, i) y = GatherElements<axis = 1>(m, d)",
    'y = Pad<mode = "reflect">(x, k, , i)',
    'y = Resize<mode = "linear", axes = [2, 3]>(x, , , k)',
    "a = SpaceToDepth<blocksize = 2>(x) y = DepthToSpace<blocksize = 2>(a)",
    "a = ReduceSum(x, i) b = CumSum(a, one) c = ArgMax<axis = 2>(b) y = OneHot<axis = 1>(c, one, v)",
    'a = Einsum<equation = "...ij,kj->...ik">(x, m) y = Trilu(a, one)',
    "a = GatherND(m, i) b = ScatterND(m, i, a) c = ConstantOfShape(k) r = Range(one, one, one) y = Add(b, c)",
    "a = Unsqueeze(m, i) c = Constant<value_ints = [1, 4, 4]>() u = ConstantOfShape(c) y = RNN(a, u, u)",
    "c = Cast<to = 9>(i) y = If(c) <then_branch = t () => (a) { a = Neg(m) }, else_branch = e () => (m) {}>",
    'y = Conv<auto_pad = "SAME_LOWER", dilations = [3, 3]>(x, x)',
    "y = ConvTranspose<output_shape = [9, 9], dilations = [3, 1], group = 1>(x, x)",
    "a = LpPool<kernel_shape = [2, 2], p = 3, pads = [1, 1, 1, 1]>(x) y = GlobalLpPool<p = 1>(a)",
    "a = Cast<to = 7>(x) y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(x, a)",
    "a = Cast<to = 7>(m) y = GatherND<batch_dims = 0>(x, a)",
    "a = Cast<to = 7>(m) b = ScatterElements<axis = 1>(m, a, m) y = EyeLike<k = 1>(b)",
    "a = CenterCropPad(m, k) y = ReverseSequence<time_axis = 1, batch_axis = 0>(a, i)",
    "a = Unsqueeze(m, i) b = CausalConvWithState<dilation = 2>(a, a) y = HannWindow(one)",
    "a = Cast<to = 7>(v) y = RoiAlign<output_height = 2, output_width = 1, sampling_ratio = 2>(x, m, a)",
    "a = Transpose<perm = [0, 2, 3, 1]>(x) b = GridSample(x, a) y = DFT(a, one, one)",
    "y = STFT(m, one, v)",
    "a = GroupNormalization<num_groups = 2>(x, v, v) b = Hardmax<axis = 1>(a) y = LpNormalization<p = 1>(b)",
    "a = QuantizeLinear<axis = 0>(m, v) y = DequantizeLinear<axis = 0>(a, v)",
    "a = Mod<fmod = 0>(k, i) b = Div(a, i) c = Mul(b, k) d = Neg(c) y = ReduceProd(d)",
    "y = Scan<num_scan_inputs = 1, scan_input_axes = [1], body = b (a) => (c) { c = Neg(a) }>(m)",
    "y = local.f<s = 0.25>(m)",
]


def with_extremes(model: onnx.ModelProto) -> Iterator[bytes]:
    """The model, and then each of its integers at each extreme. Changing bytes seldom makes a number longer."""
    yield model.SerializeToString()
    used = {name for node in model.graph.node for name in node.input}
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    lists = [each.ints for each in attributes] + [x.int64_data for x in model.graph.initializer if x.name in used]
    extents = [extent for x in model.graph.input if x.name in used for extent in x.type.tensor_type.shape.dim]
    fields = [(each, "i") for each in attributes if each.HasField("i")] + [(each, "dim_value") for each in extents]
    for extreme in (0, -1, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63)):
        for numbers in lists:
            for i, old in enumerate(numbers):
                numbers[i] = extreme
                yield model.SerializeToString()
                numbers[i] = old
        for owner, name in fields:
            whole = owner.SerializeToString()
            setattr(owner, name, extreme)
            yield model.SerializeToString()
            owner.ParseFromString(whole)


def main(folder: Path) -> None:
    for parser in ("safetensors", "npy", "onnx", "tokenizer", "ir", "plans", "cache"):
        (folder / parser).mkdir(parents=True, exist_ok=True)
    arrays = {"a": np.ones((2, 3), "<f4"), "b": np.ones((2, 2), ">i2").T, "c": np.array(True), "d": np.ones((0, 4))}
    tensors = {name: pel.asarray(array, device="interp") for name, array in arrays.items()}
    pel.save(folder / "safetensors/seed", tensors, metadata={"format": "pt"})
    for name, array in arrays.items():
        np.save(folder / "npy" / name, array)
    for i, nodes in enumerate(NODES):
        model = onnx.parser.parse_model(GRAPH % nodes + (FUNCTION if "local" in nodes else ""))
        if i % 2 == 0:
            weight = model.graph.initializer[0]
            weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight), "w"))
        for j, encoded in enumerate(with_extremes(model)):
            (folder / f"onnx/seed-{i}-{j}").write_bytes(encoded)
    for name, tokenizer in {"bpe": BPE, "wordpiece": WORDPIECE}.items():
        (folder / "tokenizer" / name).write_text(json.dumps(tokenizer))
    (folder / "plans/seed").write_text("pellucid plans 1\ndevice\tpolicy\tkey\tname\tplan\nend\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
