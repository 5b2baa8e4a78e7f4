"""Forms of ONNX's operators that its own node tests leave out."""

from pathlib import Path

import numpy as np
import pellucid as pel
import pytest
import torch
import torchvision
from test_onnx import assert_agrees, floats, write


def run(path: Path, **inputs: np.ndarray) -> np.ndarray:
    return pel.onnx.load(path, device="interp")(inputs)["y"].numpy()


@pytest.mark.parametrize(
    ("layer", "gates", "attributes"),
    [
        ("LSTM", 4, "clip = 0.5, input_forget = 1"),
        ("GRU", 3, "clip = 0.5"),
        ("RNN", 1, 'activations = ["Softsign", "Elu"], activation_alpha = [0.5]'),
        (
            "GRU",
            3,
            'activations = ["HardSigmoid", "LeakyRelu", "Sigmoid", "ScaledTanh"], '
            "activation_alpha = [0.25, 0.125, 1.5], activation_beta = [0.375, 0.75]",
        ),
    ],
)
def test_recurrent_layers_take_their_options(tmp_path: Path, layer: str, gates: int, attributes: str) -> None:
    text = f"""g (float[3, 2, 4] x) => (float[3, 2, 2, 5] y) {{
        y = {layer}<hidden_size = 5, direction = "bidirectional", {attributes}>(x, w, r)
    }}"""
    path = write(tmp_path, text, w=floats(2, 5 * gates, 4), r=floats(2, 5 * gates, 5))
    assert_agrees(pel.onnx.load(path, device="interp"), path, x=floats(3, 2, 4))


@pytest.mark.parametrize("transformation", ["tf_half_pixel_for_nn", "tf_crop_and_resize"])
@pytest.mark.parametrize("size", [(7, 3), (3, 1)])
def test_resize_as_tensorflow_does(tmp_path: Path, transformation: str, size: tuple[int, int]) -> None:
    text = f"""g (float[1, 2, 4, 5] x) => (float[1, 2, ?, ?] y) {{
        y = Resize<coordinate_transformation_mode = "{transformation}", extrapolation_value = 9.0>(x, roi, none, sizes)
    }}"""
    roi = np.float32([0, 0, 0.1, -0.3, 1, 1, 1.2, 0.9])
    path = write(tmp_path, text, 11, roi=roi, none=np.float32([]), sizes=np.array([1, 2, *size]))
    assert_agrees(pel.onnx.load(path, device="interp"), path, x=floats(1, 2, 4, 5))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [False, True])
def test_cubic_grid_sample_pads_each_tap(tmp_path: Path, padding: str, aligned: bool) -> None:
    text = f"""g (float[2, 3, 4, 5] x, float[2, 6, 7, 2] grid) => (float[2, 3, 6, 7] y) {{
        y = GridSample<mode = "cubic", padding_mode = "{padding}", align_corners = {aligned:d}>(x, grid)
    }}"""
    x, grid = floats(2, 3, 4, 5), floats(2, 6, 7, 2)
    expected = torch.nn.functional.grid_sample(torch.tensor(x), torch.tensor(grid), "bicubic", padding, aligned)
    np.testing.assert_allclose(run(write(tmp_path, text, 20), x=x, grid=grid), expected, atol=1e-4)


def test_a_deformable_convolution_with_every_option(tmp_path: Path) -> None:
    text = """g (float[n, 6, 7, 8] x, float[n, 36, 4, 6] offset, float[n, 18, 4, 6] mask) => (float[n, 4, 4, 6] y) {
        y = DeformConv<group = 2, offset_group = 3, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 1, 0]>
            (x, w, offset, b, mask)
    }"""
    x, offset, w, b, mask = floats(2, 6, 7, 8), floats(2, 36, 4, 6), floats(4, 3, 3, 2), floats(4), floats(2, 18, 4, 6)
    expected = torchvision.ops.deform_conv2d(
        *map(torch.tensor, (x, offset, w, b)), (2, 1), (1, 0), (1, 2), torch.tensor(mask)
    )
    got = run(write(tmp_path, text, 19, w=w, b=b), x=x, offset=offset, mask=mask)
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_a_determinant_swaps_rows_and_survives_a_singular_matrix(tmp_path: Path) -> None:
    x = floats(3, 5, 5)
    x[0, 0, 0], x[1, :, 2] = 0, 0
    got = run(write(tmp_path, "g (float[n, 5, 5] x) => (float[n] y) { y = Det(x) }"), x=x)
    np.testing.assert_allclose(got, np.linalg.det(x), rtol=1e-4)


def test_pooled_positions_by_columns(tmp_path: Path) -> None:
    text = """g (float[2, 3, 4, 5] x) => (int64[2, 3, 3, 3] y) {
        a, y = MaxPool<kernel_shape = [2, 3], storage_order = 1>(x)
    }"""
    path = write(tmp_path, text)
    assert_agrees(pel.onnx.load(path, device="interp"), path, x=floats(2, 3, 4, 5))


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormalLike<mean = 3.0, scale = 2.0{}>(x)", 3, 2),
        ("RandomNormal<shape = [1, 4096]{}>()", 0, 1),
        ("RandomUniformLike<low = -1.0, high = 5.0{}>(x)", 2, 3**0.5),
        ("RandomUniform<shape = [1, 4096]{}>()", 0.5, 12**-0.5),
        ("Multinomial<sample_size = 4096{}>(logits)", 0.9, 0.3),
    ],
)
@pytest.mark.parametrize("seed", ["", ", seed = 1.5"])
def test_each_call_draws_anew_unless_there_is_a_seed(
    tmp_path: Path, node: str, mean: float, deviation: float, seed: str
) -> None:
    text = f"g (float[1, n] x) => (float[1, ?] y) {{ a = {node.format(seed)} y = Cast<to = 1>(a) }}"
    model = pel.onnx.load(write(tmp_path, text, logits=np.log(np.float32([[1, 9]]))), device="cpu")
    pel.random.seed(0)
    first, second = (model({"x": floats(1, 4096)})["y"].numpy() for _ in range(2))
    assert np.array_equal(first, second) == bool(seed)
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=0.08 * deviation)
