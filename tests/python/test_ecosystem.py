"""What other libraries and tools see of the package."""

import inspect

import array_api_compat
import einops
import einops.array_api
import numpy as np
import pellucid as pel
import pytest

VALUES = np.arange(48, dtype=np.float32).reshape(2, 4, 6)


def test_array_api_compat_finds_the_namespace_and_the_device():
    x = pel.asarray(VALUES, device="cpu")
    assert array_api_compat.is_array_api_obj(x) and array_api_compat.array_namespace(x, 2.0) is pel
    assert array_api_compat.size(x) == 48
    assert array_api_compat.to_device(x, array_api_compat.device(x)).tolist() == VALUES.tolist()

    def standardised(x):
        xp = array_api_compat.array_namespace(x)
        centred = (x - xp.mean(x, axis=-1, keepdims=True)) / xp.std(x, axis=-1, correction=1, keepdims=True)
        return xp.clip(xp.matrix_transpose(centred) @ xp.ones((4, 3), dtype=x.dtype, device=x.device), max=2.0)

    np.testing.assert_allclose(standardised(x).numpy(), standardised(VALUES), rtol=1e-6)


def test_einops_takes_tensors():
    def recipes(module, x):
        packed, shapes = module.pack([x, x[:, 0]], "b * w")
        return [
            module.rearrange(x, "b (h p) (w q) -> b (h w) (p q)", p=2, q=3),
            module.rearrange([x, x], "n b h w -> h (n b w)"),
            module.reduce(x, "b h (w 2) -> w b", "max"),
            module.reduce(x, "b ... -> b ()", "mean"),
            module.repeat(x, "b h w -> b (h 2) c w", c=3),
            packed,
            *module.unpack(packed, shapes, "b * w"),
        ]

    for got, want in zip(
        recipes(einops.array_api, pel.asarray(VALUES, device="cpu")), recipes(einops, VALUES), strict=True
    ):
        np.testing.assert_array_equal(got.numpy(), want, strict=True)


def test_functions_take_the_standards_keywords():
    strict = pytest.importorskip("array_api_strict")
    wrong = []
    for name in strict.__all__:
        theirs = getattr(strict, name)
        if not inspect.isfunction(theirs) or "array_api_strict" in name:
            continue
        ours = getattr(pel, name, None)
        text = str(inspect.signature(ours)) if inspect.isfunction(ours) else getattr(ours, "__doc__", "")
        keywords = [p.name for p in inspect.signature(theirs).parameters.values() if p.kind in (1, 3)]
        wrong += [name] * (ours is None) + [f"{name}({key})" for key in keywords if ours and f"{key}:" not in text]
    assert wrong == []


def public_names():
    for module in (pel, pel.nn, pel.optim, pel.random, pel.onnx, pel.models, pel.distributed):
        for name in getattr(module, "__all__", None) or dir(module):
            value = getattr(module, name)
            if not name.startswith("_") and callable(value) and value.__module__.startswith("pellucid"):
                yield f"{module.__name__}.{name}", value


def test_every_public_function_and_class_has_a_docstring():
    def words(name, value):
        """Without the signatures, which a compiled function's docstring begins with."""
        lines = (value.__doc__ or "").splitlines()
        return [line for line in lines if line.strip() and not line.startswith(value.__name__ + "(")]

    assert [name for name, value in public_names() if not words(name, value)] == []


def test_a_repr_shows_the_values_of_a_tensor_and_the_parts_of_a_module():
    assert repr(pel.asarray([[1, 2]], pel.int8, "cpu")) == "Tensor([[1, 2]], dtype=int8, device='CPU')"
    assert len(repr(pel.zeros((1000, 1000), device="cpu"))) < 500
    assert "Linear" in repr(pel.nn.Linear(3, 2)) and " at 0x" not in repr(pel.nn.Linear(3, 2))
