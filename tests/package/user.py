"""A user's program, which scripts/check-packages runs and type-checks against an installed wheel."""

import sys
from importlib import metadata

import numpy as np
import pellucid as pel

assert pel.__file__.startswith(sys.prefix), pel.__file__
assert {each.name for each in metadata.distributions()} == {"numpy", "pellucid"}
assert [each.name for each in metadata.entry_points(group="torch_dynamo_backends")] == ["pellucid"]

x: pel.Tensor = pel.asarray([[1.0, 2.0]], dtype=pel.float32, device="cpu")
np.testing.assert_allclose(pel.nn.softmax(x.T @ x, axis=-1).numpy()[0], [1 / (1 + np.e), 1 / (1 + 1 / np.e)], rtol=1e-6)
# The checker reports an unused comment unless the stubs tell it that this is wrong.
axes: str = x.ndim  # type: ignore[assignment]

print(pel.models.load(sys.argv[1], device="cpu").generate(sys.argv[2], max_tokens=8))
