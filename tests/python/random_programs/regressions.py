"""The smallest program for each fault that the tester found, with the device that showed it."""

REGRESSIONS: dict[str, tuple[str, str]] = {
    "vulkan loads what a loop has stored to shared memory": (
        "vulkan",
        """# grad
        x0 = data(844, "float32", (17, 17), "normal")
        x1 = data(490, "float32", (17, 17), "normal")
        x2 = data(538, "float32", (1, 17, 17), "whole")
        v0 = xp.sum(xp.multiply(nn.attention(x0, x0, x1), x2))
        return v0""",
    ),
    "a copy of filters repeats along an axis that may be empty": (
        "interp:sm_90a",
        """# jit dynamic
        a = 9, 6
        x0 = data(0, "float16", (1, 1, a, 4), "whole")
        x1 = data(1, "float16", (2, 1, 3, 3), "whole")
        v0 = nn.conv2d(x0, x1, None, [3, 1], [0, 1], [1, 1], 1)
        return v0""",
    ),
    "verify sees through a stored write": (
        "interp:x86-avx512",
        """# jit verify
        x0 = data(0, "float32", (1, 2, 1, 1), "normal")
        x1 = data(1, "float32", (2, 2, 1, 1), "normal")
        v0 = nn.conv2d(x0, x1, None, 3, 1)
        return v0""",
    ),
    "verify gives no value to a tensor that the kernel computes again": (
        "interp:sm_90a",
        """# jit verify grad
        x0 = data(987, "bfloat16", (2, 1), "whole")
        x1 = data(621, "bfloat16", (2, 2), "extreme")
        x2 = data(890, "float64", (2, 1), "whole")
        v0 = xp.sum(xp.multiply(nn.attention(x0, x0, x0, x1), x2))
        return v0""",
    ),
    "idle rows do not read what the only row overwrites": (
        "interp:vulkan",
        """# jit
        x0 = data(0, "float16", (6, 6), "whole")
        x1 = data(1, "float16", (6,), "normal")
        v0 = x0[4::3]
        x0[4::3] = x1
        v1 = xp.subtract(v0, xp.mean(v0, axis=-1, keepdims=True))
        return v1""",
    ),
    "verify lets a driver flush subnormals": (
        "vulkan",
        """# jit verify
        x0 = data(739, "float16", (257,), "normal")
        v0 = xp.cumulative_prod(x0, axis=-1)
        return v0""",
    ),
    "verify keeps a copy in step with its source": (
        "interp:sm_90a",
        """# jit verify
        x0 = data(0, "float32", (1, 8, 8, 7), "whole")
        x1 = data(1, "float32", (8, 8, 1, 1), "whole")
        v0 = xp.add(x0, nn.conv2d(x0, x1))
        return v0""",
    ),
    "verify gives no value to a constant that only a definition has": (
        "interp:x86-avx512",
        """# jit captured verify grad
        x1 = data(371, "float32", (2, 1, 1, 32), "whole")
        x2 = data(492, "float32", (2, 1, 1, 1), "whole")
        x3 = data(45, "float32", (2, 1, 1, 32), "whole")
        v0 = xp.sum(xp.multiply(nn.attention(x1, x1, x1, x2, True), x3))
        return v0""",
    ),
    "a head of size one keeps its output apart from its statistics": (
        "interp:x86-avx512",
        """# grad
        x0 = data(0, "float32", (1, 1, 1, 1), "normal")
        x1 = data(1, "float32", (1, 1, 1, 1), "normal")
        x2 = data(2, "float32", (1, 1, 1, 1), "normal")
        x3 = data(3, "float32", (1, 1, 1, 1), "whole")
        v0 = xp.sum(xp.multiply(nn.attention(x0, x1, x0, x2), x3))
        return v0""",
    ),
    "a hidden key has no weight beside scores that are NaN": (
        "interp:x86-avx512",
        """# grad
        x0 = data(0, "float32", (1, 2), "normal")
        x1 = data(1, "float32", (2, 2), "normal")
        x2 = data(2, "float32", (2, 2), "normal")
        v0 = xp.pad(x0, ((1, 0), (0, 0)), value=nan)
        v1 = xp.sum(nn.attention(v0, x1, x2, None, True))
        return v1""",
    ),
    "verify takes attention over the keys that its kernel reads": (
        "interp:x86-avx512",
        """# jit verify
        x0 = data(0, "float32", (1, 2, 1), "normal")
        x1 = data(525, "float32", (1, 2, 1), "whole")
        x2 = data(711, "float32", (1, 2, 1), "whole")
        v0 = xp.repeat(x0, 3, axis=-1)
        v1 = nn.softmax(xp.multiply(xp.matmul(v0, xp.matrix_transpose(v0)), 0.25), -1)
        x2[...] = xp.add(xp.multiply(x2, 0.5), xp.matmul(v1, x1))
        return v0""",
    ),
    "verify follows the kernels of an attention that does not stream": (
        "interp:x86-avx512",
        """# jit dynamic verify
        d = 16, 9
        x0 = data(996, "bfloat16", (2, d), "normal")
        v0 = nn.attention(x0, x0, x0)
        return v0""",
    ),
    "a vector reads no index past the last": (
        "interp:x86-avx512",
        """# lazy
        x0 = data(0, "float32", (4, 4, 9), "normal")
        x1 = data(1, "int32", (4,), 4)
        x2 = data(2, "float32", (4, 9), "whole")
        v0 = xp.sum(xp.multiply(xp.take(x0, x1, axis=0), x2))
        return v0""",
    ),
    "a product for the matrix unit offers its plans": (
        "interp:sm_90a",
        """# jit plans
        x0 = data(0, "bfloat16", (64, 64), "whole")
        v0 = xp.matmul(x0, x0)
        return v0""",
    ),
    "heads of size zero weigh all keys alike": (
        "interp",
        """# lazy
        x0 = data(0, "float32", (2, 0), "normal")
        x1 = data(1, "float32", (2, 3), "normal")
        v0 = nn.attention(x0, x0, x1)
        return v0""",
    ),
    "copysign and atan2 have no slope at zero": (
        "interp",
        """# grad
        x0 = data(0, "float32", (16,), "whole")
        v0 = xp.sum(xp.add(xp.copysign(x0, 2), xp.atan2(x0, x0)))
        return v0""",
    ),
    "batch_norm takes an empty batch": (
        "interp",
        """# lazy
        x0 = data(0, "float32", (0, 1), "whole")
        v0 = nn.batch_norm(x0, None, None, None, None, True)
        return v0""",
    ),
    "zero times infinity is NaN in an outer product": (
        "interp",
        """# lazy
        x0 = data(262, "float32", (1, 64), "extreme")
        x1 = data(443, "float32", (1,), "whole")
        v0 = xp.tensordot(x0, x1, axes=0)
        return v0""",
    ),
    "a tensor that is replaced whole passes back no NaN": (
        "interp",
        """# grad
        x0 = data(966, "float32", (1, 36), "extreme")
        x1 = data(2, "float32", (36, 1), "normal")
        x2 = 0
        x3 = data(412, "float32", (1,), "normal")
        v0 = nn.attention(x1, xp.swapaxes(x0, 1, 0), x1)[-1::2]
        v0[x2] = x3
        v1 = xp.sum(v0)
        return v1""",
    ),
}
